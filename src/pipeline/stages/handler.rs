//! The inbound stages that users write.

use std::io;

use super::context::Context;
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::events::UserEvent;

/// Seals `Stages` and `Next`. With no `M`, a user could implement `Next` for a message of their own
/// on one of this crate's types.
pub trait Sealed<M = ()> {}

/// An inbound stage. It receives messages of type `In`, writes replies of type `Reply`, and passes
/// any number of messages on.
///
/// Its methods run on the channel's loop, one at a time, so nothing need be `Send`. Any error that
/// a handler, the codec or the final closure returns goes to [`on_error`](Self::on_error). If
/// several handlers fail at one event, the first error goes there and the others are logged.
///
/// ```
/// use loopgroup::pipeline::{Context, Handler, Next};
/// use std::io;
///
/// /// Takes the first line as a name, and tags all later lines with it.
/// #[derive(Default)]
/// struct Login(Option<String>);
///
/// impl Handler<String, String> for Login {
///     type Out = (String, String);
///
///     async fn on_active(&mut self, ctx: &Context<String>) -> io::Result<()> {
///         ctx.write("name?").await
///     }
///
///     async fn on_message(
///         &mut self,
///         line: String,
///         _: &Context<String>,
///         next: &mut impl Next<Self::Out>,
///     ) -> io::Result<()> {
///         match &self.0 {
///             Some(name) => next.send((name.clone(), line)).await?,
///             None => self.0 = Some(line),
///         }
///         Ok(())
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not fit here: it is not a `Handler<{In}, {Reply}>`",
    label = "the stages before this one pass on `{In}`, and take replies of type `{Reply}`"
)]
#[expect(
    async_fn_in_trait,
    reason = "a pipeline stays on its loop, so no caller needs `Send`"
)]
pub trait Handler<In, Reply> {
    /// What it passes on.
    type Out;

    /// Handles one message. Nothing more is read until this returns.
    async fn on_message(
        &mut self,
        message: In,
        ctx: &Context<Reply>,
        next: &mut impl Next<Self::Out>,
    ) -> io::Result<()>;

    /// Called once, before any message, even if an earlier handler's has failed.
    async fn on_active(&mut self, ctx: &Context<Reply>) -> io::Result<()> {
        let _ = ctx;
        Ok(())
    }

    /// Called for each [idle event](crate::pipeline::Pipeline::idle_event), between messages.
    ///
    /// So a handler that awaits for long holds these back. Nothing is read meanwhile, and so
    /// [`Idle::Reader`] and [`Idle::All`] wait too: when the handlers are free, input that is
    /// backlogged counts as read then, and only if there is none is the event raised. While a channel that is closing waits
    /// for [late replies](Context#replying-later), only [`Idle::Writer`] goes on. That comes after
    /// [`on_end`](Self::on_end), so a handler should then hold no message back.
    async fn on_idle(
        &mut self,
        idle: Idle,
        ctx: &Context<Reply>,
        next: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        let _ = (idle, ctx, next);
        Ok(())
    }

    /// Called for each [event](Context::send_event) and each [timer](Context::set_timer), on every
    /// handler from the first until one [takes](UserEvent::take) it. One that none takes is dropped.
    ///
    /// Events come in the order in which they were sent or fell due, between messages: ahead of the
    /// next one, unless more than 1,024 come in a row. So a handler that awaits holds them back, and
    /// a [pause](Context::pause_reading) does not. One from a handle counts as sent when the pipeline
    /// next waits. Those that are left when the input ends come before [`on_end`](Self::on_end). If
    /// that is not called, they are dropped.
    ///
    /// ```
    /// use loopgroup::pipeline::{Context, Handler, Next, TimerId, UserEvent};
    /// use std::{io, time::Duration};
    ///
    /// /// Gives the peer five seconds for its first line.
    /// struct FirstLineTimeout(Option<TimerId>);
    /// struct Expired;
    ///
    /// impl Handler<String, String> for FirstLineTimeout {
    ///     type Out = String;
    ///
    ///     async fn on_active(&mut self, ctx: &Context<String>) -> io::Result<()> {
    ///         self.0 = Some(ctx.set_timer(Duration::from_secs(5), Expired));
    ///         Ok(())
    ///     }
    ///
    ///     async fn on_message(&mut self, line: String, ctx: &Context<String>, next: &mut impl Next<String>) -> io::Result<()> {
    ///         if let Some(timer) = self.0.take() {
    ///             ctx.cancel_timer(timer);
    ///         }
    ///         next.send(line).await
    ///     }
    ///
    ///     async fn on_event(&mut self, event: &mut UserEvent, ctx: &Context<String>, _: &mut impl Next<String>) -> io::Result<()> {
    ///         match event.take() {
    ///             Some(Expired) => ctx.write_and_close("too late"),
    ///             None => Ok(()),
    ///         }
    ///     }
    /// }
    /// ```
    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<Reply>,
        next: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        let _ = (event, ctx, next);
        Ok(())
    }

    /// Called once when no more input will be handled, while replies can still be written. This is
    /// the place to pass on messages that were held back, or to say goodbye.
    ///
    /// It runs within the [close timeout](crate::pipeline::Pipeline::close_timeout). If it waits for a peer
    /// that takes no output, input is thrown away meanwhile, and it is then too late to ask for a
    /// [switch of protocol](Context::switch_protocol).
    ///
    /// It is not called once the channel is closing for another reason: a `close` through a
    /// [context](Context::close), a [handle](crate::pipeline::ChannelHandle::close) or a
    /// [set](crate::pipeline::ChannelSet::close_all), a timeout, a reset, or an error that no handler has
    /// taken. For work that must follow every end, use [`on_inactive`](Self::on_inactive).
    async fn on_end(
        &mut self,
        ending: Ending,
        ctx: &Context<Reply>,
        next: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        let _ = (ending, ctx, next);
        Ok(())
    }

    /// Offered each error, from the first handler to the last, until one takes it by returning `Ok`.
    ///
    /// The pipeline then goes on with the next message. If none takes it, the channel closes and
    /// [`run`](crate::pipeline::Pipeline::run) returns it. After a timeout, a failure of the transport or input
    /// that the codec cannot get past, the channel closes either way. For a timeout or a failure
    /// of the transport, this call has the [close timeout](crate::pipeline::Pipeline::close_timeout) to return.
    ///
    /// If the handlers had written part of a reply when the error or the timeout came, that is
    /// delivered and the connection is then reset. To end with a last message and an EOF instead, pass
    /// it to [`write_and_close`](Context::write_and_close).
    async fn on_error(&mut self, error: io::Error, ctx: &Context<Reply>) -> io::Result<()> {
        let _ = ctx;
        Err(error)
    }

    /// Called exactly once if `on_active` was, and last, when writing is no longer possible.
    ///
    /// It is not `async`, so that it can also be called when the pipeline panics or is dropped.
    /// [`close_reason`](crate::net::ChannelInfo::close_reason) tells why the channel has closed, unless
    /// it goes on with another protocol or was only borrowed.
    fn on_inactive(&mut self, ctx: &Context<Reply>) {
        let _ = ctx;
    }
}

/// The rest of the pipeline, as a [`Handler`] sees it. This trait is sealed.
#[expect(
    async_fn_in_trait,
    reason = "a pipeline stays on its loop, so no caller needs `Send`"
)]
pub trait Next<M>: Sealed<M> {
    /// Has the following stages handle `message`, and returns when they are done with it.
    ///
    /// # Errors
    ///
    /// Returns their error, which has not been offered to any `on_error` yet.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops the following stages where they wait. What they have written stays
    /// queued, and the message is not delivered again.
    async fn send(&mut self, message: M) -> io::Result<()>;
}

/// Why a pipeline handles no more input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ending {
    /// The peer has sent EOF.
    Eof,
    /// The group or the server is [shutting down](crate::shutting_down).
    Shutdown,
    /// A stage has asked to [switch protocol](Context::switch_protocol).
    Switch,
    /// The decoder cannot get past an error, which a handler has taken.
    BadInput,
    /// The channel has reached its [maximum age](crate::pipeline::Pipeline::max_age).
    MaxAge,
    /// The connection is about to [move](crate::pipeline::Pipeline::run_movable) to the next process, so this is no goodbye.
    Move,
}
