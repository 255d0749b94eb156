//! A stage that logs what passes it.

use std::fmt::Debug;
use std::io;

use super::context::Context;
use super::handler::{Ending, Handler, Next};
use super::outbound::{Emitter, Outbound};
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::events::UserEvent;

/// A stage that logs every event and message at its place in the pipeline, and changes nothing.
///
/// It emits `tracing` events at the debug level, with the fields `stage` and `channel`. Messages are
/// logged whole, so keep it away from secrets.
///
/// ```
/// use loopgroup::pipeline::{Logging, Pipeline};
/// # use loopgroup::{codec::LinesCodec, net::TcpChannel};
///
/// # async fn serve(channel: TcpChannel) -> std::io::Result<()> {
/// Pipeline::new(channel)
///     .codec(LinesCodec::new(80))
///     .duplex(Logging::new("lines"))
///     .run(async |line, ctx| ctx.write(line).await)
///     .await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Logging {
    stage: &'static str,
}

impl Logging {
    /// `stage` tells this stage's events from those of others.
    pub fn new(stage: &'static str) -> Self {
        Self { stage }
    }
}

impl<M: Debug, Reply> Handler<M, Reply> for Logging {
    type Out = M;

    async fn on_message(
        &mut self,
        message: M,
        ctx: &Context<Reply>,
        next: &mut impl Next<M>,
    ) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "read {message:?}");
        next.send(message).await
    }

    async fn on_active(&mut self, ctx: &Context<Reply>) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "active: {:?}", ctx.info());
        Ok(())
    }

    async fn on_idle(
        &mut self,
        idle: Idle,
        ctx: &Context<Reply>,
        _: &mut impl Next<M>,
    ) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "idle: {idle:?}");
        Ok(())
    }

    async fn on_event(
        &mut self,
        event: &mut UserEvent,
        ctx: &Context<Reply>,
        _: &mut impl Next<M>,
    ) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "event: {event:?}");
        Ok(())
    }

    async fn on_end(
        &mut self,
        ending: Ending,
        ctx: &Context<Reply>,
        _: &mut impl Next<M>,
    ) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "end of input: {ending:?}");
        Ok(())
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<Reply>) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "error: {error}");
        Err(error)
    }

    fn on_inactive(&mut self, ctx: &Context<Reply>) {
        log!(debug, stage = self.stage, channel = %ctx.info().id(), "inactive");
    }
}

impl<M: Debug> Outbound<M> for Logging {
    type In = M;

    fn on_write(&mut self, message: M, next: &mut Emitter<'_, M>) -> io::Result<()> {
        log!(debug, stage = self.stage, channel = %next.info().id(), "write {message:?}");
        next.write(message)
    }
}
