//! Putting a pipeline together.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_io::{AsyncRead, AsyncWrite};

use super::context::Context;
use super::deadlines::{DeadlineKind, Deadlines, Idle};
use super::dispatch::{Chain, Handlers};
use super::driver::PipelineDriver;
use super::handle::ChannelHandle;
use super::handler::Handler;
use super::input::{Input, byte_limit};
use super::not_send::NotSend;
use super::outbound::{Outbound, OutboundStage, Position};
use super::outbox::{Carries, Outbox};
use super::stages::{Head, Stages, WithHandler, WithOutbound};
use super::switched::Switched;
use super::transport::{PipelineIo, Timing};
use crate::codec::{DEFAULT_MAX_UNREAD, Decoder, Encoder};
use crate::event_loop::Latch;
use crate::net::{AsChannel, Channel, ChannelInfo};

/// A transport, and the stages that its messages pass through.
///
/// Add a [`codec`](Self::codec), then any stages, and [`run`](Self::run) it with a closure that
/// takes what the last stage passes on. Settings may come at any point. The [module](super) has an
/// example.
///
/// A pipeline is not `Send`. Run it in a child handler, or in a task from
/// [`spawn_with`](crate::EventLoop::spawn_with) or [`spawn_local`](crate::task::spawn_local).
///
/// # Stages must fit
///
/// Each takes what the one before it passes on, and writes what that one accepts:
///
/// ```
/// # use loopgroup::{codec::*, net::TcpChannel, pipeline::*};
/// # use std::io;
/// /// Lines in and out, numbers for the stages after it.
/// struct Numbers;
/// # impl Handler<String, String> for Numbers {
/// #     type Out = u32;
/// #     async fn on_message(&mut self, line: String, _: &Context<String>, next: &mut impl Next<u32>) -> io::Result<()> {
/// #         next.send(line.parse().map_err(io::Error::other)?).await
/// #     }
/// # }
/// # impl Outbound<String> for Numbers {
/// #     type In = u32;
/// #     fn on_write(&mut self, number: u32, next: &mut Emitter<'_, String>) -> io::Result<()> {
/// #         next.write(number.to_string())
/// #     }
/// # }
///
/// # async fn serve(channel: TcpChannel) -> io::Result<()> {
/// Pipeline::new(channel)
///     .codec(LinesCodec::new(80))
///     .handler(Numbers)
///     .outbound(Numbers)
///     .run(async |number: u32, ctx| ctx.write(number / 2).await)
///     .await
/// # }
/// ```
///
/// Over a codec of `Bytes`, the compiler would say "`Numbers` does not fit here: it is not a
/// `Handler<Bytes, Bytes>`".
#[must_use = "a pipeline does nothing until it is run"]
pub struct Pipeline<T, S = ()> {
    base: Base<T>,
    stages: S,
}

struct Base<T> {
    transport: T,
    gauge: AsChannel<T>,
    outbox: Unstarted,
    timing: Option<Box<Timing>>,
    max_unread: u32,
    close_on_shutdown: bool,
}

/// A pipeline that is dropped before it is run must still close its handles.
struct Unstarted {
    outbox: Rc<Outbox>,
    handed_over: bool,
}

impl Drop for Unstarted {
    fn drop(&mut self) {
        if !self.handed_over {
            self.outbox.abandon();
        }
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin> Pipeline<T> {
    /// A pipeline over one of this crate's channels, or a wrapper around one.
    pub fn new(channel: T) -> Self
    where
        T: Channel,
    {
        let outbox = Outbox::new(channel.info().clone(), Carries::Bytes);
        Self::with_outbox(channel, outbox)
    }

    pub(super) fn with_outbox(channel: T, outbox: Rc<Outbox>) -> Self
    where
        T: Channel,
    {
        Self::over(channel, outbox, AsChannel::of_channel())
    }

    /// A pipeline over any stream, which takes its id, peer and attributes from `info`.
    ///
    /// Such a stream cannot tell what its peer has received. So if the peer does not close too,
    /// closing takes a quarter of a second.
    pub fn with_info(stream: T, info: ChannelInfo) -> Self {
        Self::over(
            stream,
            Outbox::new(info, Carries::Bytes),
            AsChannel::unknown(),
        )
    }

    fn over(transport: T, outbox: Rc<Outbox>, gauge: AsChannel<T>) -> Self {
        let outbox = Unstarted {
            outbox,
            handed_over: false,
        };
        Self {
            base: Base {
                transport,
                gauge,
                outbox,
                timing: None,
                max_unread: DEFAULT_MAX_UNREAD,
                close_on_shutdown: true,
            },
            stages: (),
        }
    }

    /// Sets the first stage, which turns bytes into messages and replies into bytes. A separate
    /// decoder and encoder go in as a pair, such as `(decoder, BytesCodec::new())` if nothing is written,
    /// and one codec inside another as a
    /// [`Stacked`](crate::codec::Stacked).
    pub fn codec<C>(
        self,
        codec: C,
    ) -> Pipeline<T, impl Stages<Message = C::Item, Reply = C::In> + use<T, C>>
    where
        C: Decoder + Encoder + 'static,
    {
        self.map_stages(|()| Head(Position::new(RefCell::new(codec))))
    }
}

impl<T, S> Pipeline<T, S> {
    /// Closes the channel with a `TimedOut` error when no byte has moved either way for `limit`,
    /// even if a handler is awaiting something. There is none by default. Like every deadline, it
    /// counts from the start of [`run`](Self::run).
    ///
    /// Bytes that the system is still delivering count as moving. They are looked at once in each
    /// `limit`, so a peer that stops in mid-download can last up to twice as long.
    ///
    /// Your own writes count, heartbeats and broadcasts too. To drop a peer that has fallen silent,
    /// close the channel on [`Idle::Reader`].
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn idle_timeout(self, limit: Duration) -> Self {
        self.watch(DeadlineKind::IdleTimeout, limit)
    }

    /// Calls the handlers' [`on_idle`](Handler::on_idle) each time that the channel has been idle,
    /// in the given way, for another `period`. Each kind can have its own, and a handler can
    /// [change it](Context::set_idle_event).
    ///
    /// # Panics
    ///
    /// Panics if `period` is zero.
    #[track_caller]
    pub fn idle_event(self, kind: Idle, period: Duration) -> Self {
        self.watch(DeadlineKind::Event(kind), period)
    }

    /// Closes the channel with a `TimedOut` error when output is waiting and the peer has taken
    /// none for `limit`, whatever it sends. There is none by default. As with
    /// [`idle_timeout`](Self::idle_timeout), that can take up to twice as long to notice. Output that
    /// the system has taken counts as waiting only once the channel is closing.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn write_stall_timeout(self, limit: Duration) -> Self {
        self.watch(DeadlineKind::WriteStall, limit)
    }

    /// Closes the channel at `age`, so that its client connects anew and may get another loop or server.
    /// There is none by default. Each closes up to a tenth early, so that a crowd does not come back at once.
    ///
    /// It closes as at a shutdown: the message in hand is finished and replies are delivered, but
    /// later input is not handled. [`Handler::on_end`] can tell the client so.
    pub fn max_age(mut self, age: Duration) -> Self {
        let age = self.base.outbox.outbox.info.id().lifetime(age);
        (self.deadlines()).set(DeadlineKind::MaxAge, age, crate::time::now());
        self
    }

    /// How long a channel that is closing waits, with no byte going out, for [`Handler::on_end`],
    /// for replies that are under way and for its peer to take them. It counts from when the
    /// handlers are done with the message in hand. The default is 30 s.
    pub fn close_timeout(mut self, limit: Duration) -> Self {
        self.deadlines().close_timeout = limit;
        self
    }

    /// Whether the pipeline closes, after the message in hand, when a [shutdown](crate::shutting_down)
    /// begins. By default it does.
    ///
    /// Turn this off for a connection to a backend, whose answers your own handlers need in order
    /// to finish. A shutdown then waits for the pipeline's task like any other, so close it yourself,
    /// or run it as a [background](crate::task::Builder::background) task.
    pub fn close_on_shutdown(mut self, close: bool) -> Self {
        self.base.close_on_shutdown = close;
        self
    }

    /// Writers wait from when more than `high` bytes are queued until only `low` are. By default `low`
    /// is 32 KiB and `high` 64 KiB. The queue can pass `high` by one message for each writer, since
    /// all that have waited get their turn.
    ///
    /// # Panics
    ///
    /// Panics if `low` is above `high`, or `high` is 4 GiB or more.
    #[track_caller]
    pub fn watermarks(self, low: usize, high: usize) -> Self {
        assert!(
            low <= high,
            "the low watermark is {low}: it must be at most the high one, {high}"
        );
        self.base
            .outbox
            .outbox
            .watermarks
            .set((low as u32, byte_limit("the high watermark", high)));
        self
    }

    /// Closes the channel with an error when the decoder has found no frame in more than this many
    /// bytes. The default is 64 MiB.
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is 4 GiB or more.
    #[track_caller]
    pub fn max_unread(mut self, bytes: usize) -> Self {
        self.base.max_unread = byte_limit("max_unread", bytes);
        self
    }

    #[track_caller]
    fn watch(mut self, kind: DeadlineKind, limit: Duration) -> Self {
        assert!(
            !limit.is_zero(),
            "a pipeline's timeout or idle period is zero: it must be at least 1ns"
        );
        self.deadlines().set(kind, limit, crate::time::now());
        self
    }

    pub(super) fn map_stages<N>(self, wrap: impl FnOnce(S) -> N) -> Pipeline<T, N> {
        Pipeline {
            base: self.base,
            stages: wrap(self.stages),
        }
    }

    fn deadlines(&mut self) -> &mut Deadlines {
        &mut self.base.timing.get_or_insert_with(Timing::new).deadlines
    }
}

impl<T: AsyncRead + AsyncWrite + Unpin, S: Stages> Pipeline<T, S> {
    /// Adds an inbound stage.
    ///
    /// The stages form one nested type. With more than about ten handlers, the compiler asks for
    /// `#![recursion_limit = "256"]` in your crate, which is enough for twenty. A
    /// [boxed](Self::boxed) pipeline starts the count again.
    pub fn handler<H>(
        self,
        handler: H,
    ) -> Pipeline<T, impl Stages<Message = H::Out, Reply = S::Reply> + use<T, S, H>>
    where
        H: Handler<S::Message, S::Reply>,
    {
        let ctx = self.context();
        self.map_stages(|earlier| WithHandler {
            earlier,
            handler,
            ctx,
            active: false,
        })
    }

    /// Adds an outbound stage. What later stages write passes through it.
    pub fn outbound<O>(
        self,
        stage: O,
    ) -> Pipeline<T, impl Stages<Message = S::Message, Reply = O::In> + use<T, S, O>>
    where
        O: Outbound<S::Reply, In: 'static> + 'static,
    {
        let position = Position::new(OutboundStage::new(stage, self.stages.position()));
        self.map_stages(|earlier| WithOutbound { earlier, position })
    }

    /// Adds a stage that does both. Its own writes do not pass through its outbound side.
    ///
    /// Later stages write while it is in the middle of passing a message on, so each side gets a
    /// clone. State that they share goes in an `Rc`.
    pub fn duplex<D>(
        self,
        stage: D,
    ) -> Pipeline<T, impl Stages<Message = D::Out, Reply = D::In> + use<T, S, D>>
    where
        D: Handler<S::Message, S::Reply> + Outbound<S::Reply, In: 'static> + Clone + 'static,
    {
        self.handler(stage.clone()).outbound(stage)
    }

    /// A handle that writes through the stages added so far, from any thread.
    pub fn handle(&self) -> ChannelHandle<S::Reply> {
        self.context().handle()
    }

    fn context(&self) -> Context<S::Reply> {
        Context::new(&self.base.outbox.outbox, self.stages.position())
    }

    /// Handles messages until the channel closes, with `closure` as the last stage.
    ///
    /// # Errors
    ///
    /// Returns the first error that no handler [took](Handler::on_error). What had been written
    /// before it is still sent, if the peer takes it.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the transport, with whatever is queued.
    pub fn run<F>(self, closure: F) -> impl Future<Output = io::Result<()>> + use<T, S, F>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        self.drive(closure, |switched| match switched {
            None => Ok(()),
            Some(_) => Err(io::Error::other(
                "`switch_protocol` needs the pipeline to be run by `run_until_switch`",
            )),
        })
    }

    /// Like [`run`](Self::run), but if a stage calls [`Context::switch_protocol`] this returns the
    /// transport, with the bytes that have not been decoded. Its output has been flushed by then.
    /// `None` means that the channel has closed instead.
    ///
    /// ```
    /// use loopgroup::codec::{BytesCodec, LinesCodec};
    /// use loopgroup::pipeline::{Pipeline, TestChannel};
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     let greeted = Pipeline::new(stream).codec(LinesCodec::new(80)).run_until_switch(async |_, ctx| {
    ///         ctx.switch_protocol();
    ///         ctx.write("OK").await
    ///     });
    ///     let Some(stream) = greeted.await? else { return Ok(()) };
    ///     Pipeline::new(stream).codec(BytesCodec::new()).run(async |bytes, ctx| ctx.write(bytes).await).await
    /// })?;
    /// channel.push("BINARY\n\x01\x02");
    /// assert_eq!(channel.take(), "OK\n\x01\x02");
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// Its errors, panics and cancel safety are those of [`run`](Self::run). It also fails if the
    /// decoder [holds input](Decoder::undecoded_bytes) that the next protocol would miss.
    pub fn run_until_switch<F>(
        self,
        closure: F,
    ) -> impl Future<Output = io::Result<Option<Switched<T>>>> + use<T, S, F>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        self.drive(closure, Ok)
    }

    fn drive<F, R, E>(
        self,
        closure: F,
        end: E,
    ) -> impl Future<Output = io::Result<R>> + use<T, S, F, R, E>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
        E: FnOnce(Option<Switched<T>>) -> io::Result<R>,
    {
        let Base {
            transport,
            gauge,
            outbox: mut unstarted,
            timing,
            max_unread,
            close_on_shutdown,
        } = self.base;
        let shutdown = if close_on_shutdown {
            crate::shutting_down().into_wait()
        } else {
            Arc::<Latch>::default().wait()
        };
        let outbox = unstarted.outbox.clone();
        unstarted.handed_over = true;
        let driver = PipelineDriver {
            handlers: Handlers {
                input: Input::new(max_unread),
                chain: Chain {
                    stages: self.stages,
                    outbox: outbox.clone(),
                },
                closure,
            },
            io: PipelineIo {
                transport,
                gauge,
                outbox,
                timing,
                shutdown,
            },
        };
        NotSend {
            future: driver.run(end),
        }
    }
}

impl<T, S> fmt::Debug for Pipeline<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipeline")
            .field(&self.base.outbox.outbox.info)
            .finish()
    }
}
