//! Putting a pipeline together.

use std::cell::RefCell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use futures_core::TryStream;
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::driver::datagrams::{DatagramTransport, UdpTransport};
use super::driver::messages::MessageTransport;
use super::driver::moving::{MoveWatch, unexpected_switch};
use super::driver::run::PipelineDriver;
use super::driver::transport::PipelineTransport;
use super::handles::handle::ChannelHandle;
use super::input::checked_max_unread;
use super::stages::chain::{Head, Stages, WithHandler, WithOutbound};
use super::stages::context::Context;
use super::stages::dynamic::{BoxStages, ClosureStage, DynNext};
use super::stages::handler::Handler;
use super::stages::outbound::{Emitter, Outbound, OutboundStage};
use super::state::deadlines::{DeadlineKind, Idle};
use super::state::shared::{StateOwner, TransportKind};
use crate::bootstrap::MoveNotice;
use crate::codec::{Decoder, Encoder};
use crate::event_loop::LatchWait;
use crate::group::{EventLoopGroup, OffloadTarget};
use crate::io_error::BoxError;
use crate::net::{Channel, MessageChannel, Peekable};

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
    /// It is dropped before the transport, whose drop then knows whether output has been lost.
    state: StateOwner,
    transport: T,
    close_on_shutdown: bool,
    stages: S,
}

impl Pipeline<()> {
    /// A pipeline whose stages get a transport's messages whole, and write such messages. It needs
    /// no codec.
    ///
    /// `size_of` tells about how many bytes a written message holds, for the
    /// [watermarks](Self::watermarks). The size of what comes in is the transport's to limit. An error
    /// from the transport ends the pipeline, and there is no switch of protocol. Only a whole message
    /// counts as activity, and [`closing`](super::Context::closing) reads 16 ahead.
    ///
    /// For a WebSocket, the `websocket` feature is lighter and does more. Over another crate's, the stages see
    /// its pings and its `Close` too, which need no answer.
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, net::{Channel, MessageChannel}};
    /// use loopgroup::pipeline::{Framed, Pipeline, TestChannel};
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     // Any `Stream` and `Sink` will do, such as async-tungstenite's `WebSocketStream`.
    ///     let info = stream.info().clone();
    ///     let transport = Framed::new(stream, LinesCodec::new(80));
    ///     Pipeline::messages(MessageChannel::new(transport, info), String::len)
    ///         .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
    ///         .await
    /// })?;
    /// channel.push("hello\n");
    /// assert_eq!(channel.take(), "HELLO\n");
    /// # std::io::Result::Ok(())
    /// ```
    pub fn messages<T, M: 'static>(
        channel: MessageChannel<T>,
        size_of: fn(&M) -> usize,
    ) -> Pipeline<
        impl PipelineTransport + use<T, M>,
        impl Stages<Message = T::Ok, Reply = M> + use<T, M>,
    >
    where
        T: TryStream<Ok: 'static, Error: Into<BoxError>> + Sink<M, Error: Into<BoxError>> + Unpin,
    {
        let state = StateOwner::new(channel.info().clone());
        state.extras().kind.set(TransportKind::Messages);
        let transport = MessageTransport::new(channel, size_of);
        let head = Head(transport.stage.clone());
        Pipeline::over(state, transport, head)
    }

    /// A pipeline over a UDP socket, with the codecs and the handlers that serve streams.
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, net::UdpChannel, pipeline::Pipeline};
    ///
    /// async fn serve(socket: UdpChannel) -> std::io::Result<()> {
    ///     Pipeline::datagrams(socket, LinesCodec::new(512).allow_unterminated())
    ///         .run(async |line, ctx| {
    ///             println!("{:?} says {line:?}", ctx.peer_addr());
    ///             ctx.write(line.to_uppercase()).await
    ///         })
    ///         .await
    /// }
    /// ```
    ///
    /// - **Frames.** Each datagram is the whole input of a new clone of `codec`, so it may hold
    ///   several frames but not part of one. An empty one is [an empty frame](Decoder::decode_empty) if the
    ///   codec has such, as `BytesCodec` does. Each message that reaches
    ///   the codec on its way out becomes one datagram. Outbound stages are flushed after every write,
    ///   and get no `on_close`.
    /// - **Peers.** A context writes to the [sender](super::Context::peer_addr) of the message in
    ///   hand. Its clones, handles, events and timers remember that sender. To write to another,
    ///   or with no message in hand, use [`Context::to`](super::Context::to) or
    ///   [`ChannelHandle::to`](super::ChannelHandle::to). A connected socket needs neither. So a
    ///   greeting from `on_active` fails, and an error there ends the pipeline.
    /// - **Addresses.** A reply leaves from [the address that was asked](super::Context::local_addr).
    /// - **Batches.** On Linux one system call receives up to 32 datagrams, and one sends their replies, with
    ///   segmentation offload where the kernel has it. A shutdown still handles those that have reached the socket.
    /// - **Errors.** A decoder's error costs the rest of its datagram. That error, a handler's, or
    ///   one that the system reports on receiving goes to [`on_error`](super::Handler::on_error),
    ///   and the pipeline goes on. If no handler takes it, it is counted and logged: the first as a warning,
    ///   and later ones at the debug level. A datagram that
    ///   the system will not send is logged and [counted](crate::net::ChannelInfo::datagram_metrics), and fails its
    ///   [`write_and_flush`](super::Context::write_and_flush).
    /// - **One socket.** All peers share the handlers, so one that awaits holds up the others. A
    ///   close, an abort, a pause and the timeouts are the socket's: a handler that closes on one
    ///   peer's word ends it for all. A `ChannelSet` sees all of a socket's handles as one member, so to
    ///   write to many peers, keep their handles in a map of your own.
    pub fn datagrams<D, C>(
        channel: D,
        codec: C,
    ) -> Pipeline<
        impl PipelineTransport + use<D, C>,
        impl Stages<Message = C::Item, Reply = C::In> + use<D, C>,
    >
    where
        D: UdpTransport,
        C: Decoder + Encoder + Clone + 'static,
    {
        let state = StateOwner::new(channel.info().clone());
        state.extras().kind.set(TransportKind::Datagrams);
        let transport = DatagramTransport::new(channel, codec);
        let head = Head(transport.stage.clone());
        Pipeline::over(state, transport, head)
    }
}

impl<T: Channel + AsyncRead + AsyncWrite + Unpin> Pipeline<T> {
    /// A pipeline over one of this crate's channels, or a wrapper around one.
    ///
    /// Any other stream goes in a [`WithInfo`](crate::net::WithInfo). Nothing tells what the peer of
    /// such a stream has received, so unless that closes too, closing takes a quarter of a second.
    pub fn new(channel: T) -> Self {
        Self::over(StateOwner::new(channel.info().clone()), channel, ())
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
        self.map_stages(|()| Head(Rc::new(RefCell::new(codec))))
    }
}

impl<T, S> Pipeline<T, S> {
    pub(crate) fn over(state: StateOwner, transport: T, stages: S) -> Self {
        Self {
            state,
            transport,
            close_on_shutdown: true,
            stages,
        }
    }

    /// Closes the channel with a `TimedOut` error when no byte has moved either way for `limit`,
    /// even if a handler is awaiting something. There is none by default. Like every deadline, it
    /// counts from the start of [`run`](Self::run). If output is stuck or a reply is unfinished, the
    /// connection is reset.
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

    /// Resets the connection, with a `TimedOut` error, when output is waiting and the peer has taken
    /// none for `limit`, whatever it sends. `None` turns that off.
    ///
    /// This [sets the connection's own timeout](crate::net::ChannelInfo::set_write_stall_timeout),
    /// which is 60 s by default on one that a server has accepted.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn write_stall_timeout(self, limit: impl Into<Option<Duration>>) -> Self {
        self.state.info.set_write_stall_timeout(limit);
        self
    }

    /// Closes the channel at `age`, so that its client connects anew and may get another loop or server.
    /// There is none by default. Each closes up to a tenth early, so that a crowd does not come back at once.
    ///
    /// It closes as at a shutdown: the message in hand is finished and replies are delivered, but
    /// later input is not handled. [`Handler::on_end`] can tell the client so. A peer that takes no
    /// output from then on is reset at the [close timeout](Self::close_timeout).
    pub fn max_age(self, age: Duration) -> Self {
        let age = self.state.info.id().lifetime(age);
        self.state.deadlines().set(DeadlineKind::MaxAge, Some(age));
        self
    }

    /// How long a channel that is closing waits, with no byte going out, for [`Handler::on_end`],
    /// for replies that are under way and for its peer to take them. The connection is then reset. The
    /// default is 30 s.
    ///
    /// The handlers may take as long as they need over the message in hand, but not if its output is
    /// stuck: a handler that waits in a write or a flush has only this long too.
    pub fn close_timeout(self, limit: Duration) -> Self {
        self.state.deadlines().close_timeout = limit;
        self
    }

    /// Whether the pipeline closes, after the message in hand, when a [shutdown](crate::shutting_down)
    /// begins. By default it does.
    ///
    /// Turn this off for a connection to a backend, whose answers your own handlers need in order
    /// to finish. A shutdown then waits for the pipeline's task like any other, so close it yourself,
    /// or run it as a [background](crate::task::Builder::background) task.
    pub fn close_on_shutdown(mut self, close: bool) -> Self {
        self.close_on_shutdown = close;
        self
    }

    /// Writers wait from when more than `high` bytes are queued until only `low` are. By default `low`
    /// is 32 KiB and `high` 64 KiB. The queue can pass `high` by one message for each writer, since
    /// all that have waited get their turn, and by what [waits behind a handle](ChannelHandle::set_byte_limit).
    /// Unless `high` is lowered, up to 64 KiB of broadcasts that travel together count as one message.
    ///
    /// # Panics
    ///
    /// Panics if `low` is above `high`.
    #[track_caller]
    pub fn watermarks(self, low: usize, high: usize) -> Self {
        assert!(
            low <= high,
            "the low watermark is {low}: it must be at most the high one, {high}"
        );
        self.state.queue.borrow_mut().extras().watermarks = Some((low, high));
        self
    }

    /// Closes the channel with an error when the decoder has found no frame in more than this many
    /// bytes. The default is 64 MiB.
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is 4 GiB or more.
    #[track_caller]
    pub fn max_unread(self, bytes: usize) -> Self {
        let limit = checked_max_unread(bytes);
        self.state.with_input(|input| input.limit = limit);
        self
    }

    #[track_caller]
    fn watch(self, kind: DeadlineKind, limit: Duration) -> Self {
        assert!(
            !limit.is_zero(),
            "a pipeline's timeout or idle period is zero: it must be at least 1ns"
        );
        self.state.deadlines().set(kind, Some(limit));
        self
    }

    fn map_stages<N>(self, wrap: impl FnOnce(S) -> N) -> Pipeline<T, N> {
        Pipeline {
            state: self.state,
            transport: self.transport,
            close_on_shutdown: self.close_on_shutdown,
            stages: wrap(self.stages),
        }
    }
}

impl<T, S: Stages> Pipeline<T, S> {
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
        self.map_stages(|earlier| WithHandler::new(earlier, handler, ctx))
    }

    /// Adds an outbound stage. What later stages write passes through it.
    pub fn outbound<O>(
        self,
        stage: O,
    ) -> Pipeline<T, impl Stages<Message = S::Message, Reply = O::In> + use<T, S, O>>
    where
        O: Outbound<S::Reply, In: 'static> + 'static,
    {
        let outbound = Rc::new(OutboundStage::new(stage, self.stages.outbound()));
        self.map_stages(|earlier| WithOutbound { earlier, outbound })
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

    /// Adds a closure as an inbound stage. It is called as [`Handler::on_message`] is.
    ///
    /// Each message that it passes on costs an allocation, which a [`Handler`]'s does not.
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, pipeline::{Pipeline, TestChannel}};
    /// use std::io;
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     Pipeline::new(stream)
    ///         .codec(LinesCodec::new(80))
    ///         .handler_fn(async |line, _ctx, next| {
    ///             next.send(line.parse::<u32>().map_err(io::Error::other)?).await
    ///         })
    ///         .outbound_fn(|number: u32, next| next.write(number.to_string()))
    ///         .run(async |number, ctx| ctx.write(number / 2).await)
    ///         .await
    /// })?;
    /// channel.push("84\n");
    /// assert_eq!(channel.take(), "42\n");
    /// # io::Result::Ok(())
    /// ```
    pub fn handler_fn<Out: 'static, F>(
        self,
        closure: F,
    ) -> Pipeline<T, impl Stages<Message = Out, Reply = S::Reply> + use<T, S, Out, F>>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>, &mut DynNext<'_, Out>) -> io::Result<()>,
    {
        self.handler(ClosureStage(closure, PhantomData))
    }

    /// Adds a stage that calls `work` on another group, for each message, and passes the result on. Work
    /// that computes or blocks there does not hold up the other connections of this loop.
    ///
    /// Messages keep their order, since reading pauses meanwhile. Each goes to the group's loop that has
    /// the fewest. An error or a panic in `work` is this stage's error, and so is a group that has stopped.
    ///
    /// ```
    /// use loopgroup::{EventLoopGroup, codec::LinesCodec, net::TcpChannel, pipeline::Pipeline};
    ///
    /// # fn hash_password(line: &str) -> String { line.into() }
    /// async fn serve(channel: TcpChannel, heavy: EventLoopGroup) -> std::io::Result<()> {
    ///     Pipeline::new(channel)
    ///         .codec(LinesCodec::new(1024))
    ///         .offload(&heavy, |line| Ok(hash_password(&line)))
    ///         .run(async |hash, ctx| ctx.write(hash).await)
    ///         .await
    /// }
    /// ```
    #[track_caller]
    pub fn offload<Out, F>(
        self,
        group: &EventLoopGroup,
        work: F,
    ) -> Pipeline<T, impl Stages<Message = Out, Reply = S::Reply> + use<T, S, Out, F>>
    where
        S::Message: Send + 'static,
        Out: Send + 'static,
        F: FnOnce(S::Message) -> io::Result<Out> + Clone + Send + 'static,
    {
        let target = OffloadTarget::new(group);
        self.handler_fn(async move |message, _, next| {
            let work = work.clone();
            let output = target.start(async || work(message)).await??;
            next.send(output).await
        })
    }

    /// Adds a closure as an outbound stage. It is called as [`Outbound::on_write`] is, and
    /// [`handler_fn`](Self::handler_fn) has an example.
    pub fn outbound_fn<In: 'static, F>(
        self,
        closure: F,
    ) -> Pipeline<T, impl Stages<Message = S::Message, Reply = In> + use<T, S, In, F>>
    where
        F: FnMut(In, &mut Emitter<'_, S::Reply>) -> io::Result<()> + 'static,
    {
        self.outbound(ClosureStage(closure, PhantomData))
    }

    /// Boxes the codec and the stages so far, so that the pipeline's type tells only what they pass
    /// on and take. The branches of an `if` or the turns of a loop can then add different ones.
    ///
    /// Each call costs every message two allocations on its way in, and nothing on its way out.
    ///
    /// ```
    /// use loopgroup::codec::LinesCodec;
    /// use loopgroup::pipeline::{Logging, Pipeline, TestChannel};
    /// use std::io;
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     let mut pipeline = Pipeline::new(stream).codec(LinesCodec::new(80)).boxed();
    ///     for name in "log shout quote".split(' ') {
    ///         pipeline = match name {
    ///             "log" => pipeline.duplex(Logging::new("lines")).boxed(),
    ///             "shout" => pipeline.handler_fn(async |line, _, next| next.send(line.to_uppercase()).await).boxed(),
    ///             "quote" => pipeline.outbound_fn(|line: String, next| next.write(format!("> {line}"))).boxed(),
    ///             _ => return Err(io::Error::other(format!("there is no stage named {name}"))),
    ///         };
    ///     }
    ///     pipeline.run(async |line, ctx| ctx.write(line).await).await
    /// })?;
    /// channel.push("hello\n");
    /// assert_eq!(channel.take(), "> HELLO\n");
    /// # io::Result::Ok(())
    /// ```
    pub fn boxed(self) -> Pipeline<T, BoxStages<S::Message, S::Reply>>
    where
        S: Stages<Message: 'static> + 'static,
    {
        self.map_stages(BoxStages::new)
    }

    /// A handle that writes through the stages added so far, from any thread.
    pub fn handle(&self) -> ChannelHandle<S::Reply> {
        self.context().handle()
    }

    fn context(&self) -> Context<S::Reply> {
        Context::new(&self.state, self.stages.outbound())
    }
}

impl<T: PipelineTransport, S: Stages> Pipeline<T, S> {
    /// Handles messages until the channel closes, with `closure` as the last stage.
    ///
    /// # Errors
    ///
    /// Returns the first error that no handler [took](Handler::on_error). What had been written
    /// before it is still sent, if the peer takes it. An EOF follows if the error came between replies.
    /// A reset follows if the handlers had written during the message in hand, unless they have also
    /// [closed](Context::close) the channel.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the transport. If output is queued, a message is in hand or a late
    /// reply is under way, the connection is reset.
    pub fn run<F>(self, closure: F) -> impl Future<Output = io::Result<()>> + use<T, S, F>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        self.drive(closure, |switched| match switched {
            None => Ok(()),
            Some(_) => Err(unexpected_switch()),
        })
    }

    /// Like [`run`](Self::run), but at a [restart](crate::Runner) the connection moves to the new process, and its
    /// peer sees only a pause.
    ///
    /// Between two messages the handlers get [`Ending::Move`](super::Ending::Move), what has been written or waits behind
    /// a handle is sent, and the pipeline ends. `save` then gives the state to go on from, and this returns `Ok`. In the new
    /// process the server's child handler is called as for a new client. It finds that state in
    /// [`moved_state`](crate::net::ChannelInfo::moved_state), and reads the input that had not been decoded.
    ///
    /// ```
    /// use loopgroup::net::{Channel, TcpChannel};
    /// use loopgroup::{codec::LinesCodec, pipeline::Pipeline};
    /// use std::cell::RefCell;
    ///
    /// /// Answers each line with the one before.
    /// async fn serve(channel: TcpChannel) -> std::io::Result<()> {
    ///     let state = channel.info().moved_state().unwrap_or_default();
    ///     let last = RefCell::new(String::from_utf8_lossy(&state).into_owned());
    ///     Pipeline::new(channel)
    ///         .codec(LinesCodec::new(1024))
    ///         .run_movable(|| last.take().into(), async |line, ctx| ctx.write(last.replace(line)).await)
    ///         .await
    /// }
    /// ```
    ///
    /// Your next version must read this state, so give it a version of its own. Only the state, the input and the
    /// addresses from a PROXY header travel. Handles, places in sets, timers, attributes, counters and the codec start
    /// anew, and `on_active` is called again. The move waits while the decoder [holds input](Decoder::undecoded_bytes).
    ///
    /// A plain TCP or Unix connection that a server has accepted can move, also with a WebSocket on it. Any other, such as
    /// one over TLS, drains as under `run`. Its errors, panics and cancel safety are those of `run` too.
    pub fn run_movable<F, V>(
        mut self,
        save: V,
        closure: F,
    ) -> impl Future<Output = io::Result<()>> + use<T, S, F, V>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
        V: FnOnce() -> Vec<u8>,
    {
        let mut watch = MoveWatch {
            state: Rc::clone(&self.state),
            notice: (self.transport.bare_socket()).and_then(|_| MoveNotice::of(&self.state.info)),
            packs_half_frames: self.transport.packs_half_frames(),
            shutdown: self.take_shutdown(),
        };
        let mut driver = Box::pin(self.drive(closure, Ok));
        async move {
            let Some(transport) = poll_fn(|cx| watch.poll(cx, driver.as_mut())).await? else {
                return Ok(());
            };
            Box::pin(watch.send(transport, save)).await
        }
    }

    /// The wait for a shutdown, if the pipeline is to close at one. Only the first caller gets it.
    fn take_shutdown(&mut self) -> Option<LatchWait> {
        std::mem::take(&mut self.close_on_shutdown).then(|| crate::shutting_down().into_wait())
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
    ) -> impl Future<Output = io::Result<Option<Peekable<T>>>> + use<T, S, F>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        self.drive(closure, Ok)
    }

    fn drive<F, R, E>(
        mut self,
        closure: F,
        end: E,
    ) -> impl Future<Output = io::Result<R>> + use<T, S, F, R, E>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
        E: FnOnce(Option<Peekable<T>>) -> io::Result<R>,
    {
        let shutdown = self.take_shutdown();
        PipelineDriver::new(self.state, self.transport, shutdown, self.stages, closure).run(end)
    }
}

impl<T, S> fmt::Debug for Pipeline<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipeline").field(&self.state.info).finish()
    }
}
