//! A stage's access to its channel.

use std::any::Any;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use futures_channel::oneshot;

use crate::io_error::invalid;
use crate::net::{ChannelInfo, FileRegion, FileSender};
use crate::pipeline::handles::errors::TryWriteError;
use crate::pipeline::handles::handle::ChannelHandle;
use crate::pipeline::handles::mailbox::PauseRequest;
use crate::pipeline::state::deadlines::{DeadlineKind, Idle};
use crate::pipeline::state::events::TimerId;
use crate::pipeline::state::life::LifeEvent;
use crate::pipeline::state::mail::mailbox_for;
use crate::pipeline::state::queue::Put;
use crate::pipeline::state::shared::{HandlerCall, PipelineState, TransportKind};
use crate::sys::udp::Route;
use crate::time;

/// A stage's access to its channel. It writes messages of type `Reply`, through the outbound
/// stages that come before its own.
///
/// # Replying later
///
/// Clone it for a local task that will reply. A clone stands for a reply that is under way: after
/// the peer's EOF or at a shutdown, the channel stays open until all clones have been dropped, or
/// for the [close timeout](crate::pipeline::Pipeline::close_timeout). If an error or a timeout ends
/// the pipeline first, the peer gets a reset behind what was written. To keep a way to write for as
/// long as the channel happens to live, take a [`handle`](Self::handle) instead.
///
/// ```
/// use loopgroup::pipeline::{Pipeline, TestChannel};
/// use loopgroup::{codec::LinesCodec, task, time};
/// use std::time::Duration;
///
/// let mut channel = TestChannel::new(async |stream| {
///     Pipeline::new(stream)
///         .codec(LinesCodec::new(80))
///         .run(async |line, ctx| {
///             let ctx = ctx.clone();
///             task::spawn_local(async move {
///                 time::sleep(Duration::from_secs(5)).await;
///                 ctx.write(line).await
///             });
///             Ok(())
///         })
///         .await
/// })?;
/// channel.push("later\n");
/// channel.push_eof();
/// channel.advance(Duration::from_secs(5));
/// assert_eq!(channel.take(), "later\n");
/// # std::io::Result::Ok(())
/// ```
pub struct Context<Reply> {
    pub(crate) state: Rc<PipelineState>,
    stages: Rc<dyn Put<Reply>>,
    kind: ContextKind,
}

enum ContextKind {
    /// The pipeline's own contexts do not keep it open.
    Own,
    Clone,
    /// A clone that writes its datagrams to this peer.
    CloneFor(Box<Route>),
}

impl<Reply: 'static> Context<Reply> {
    /// A handle that writes from this position, from any thread.
    pub fn handle(&self) -> ChannelHandle<Reply> {
        ChannelHandle::new(mailbox_for(&self.state, &self.stages), self.route())
    }
}

impl<Reply> Context<Reply> {
    pub(crate) fn new(state: &Rc<PipelineState>, stages: Rc<dyn Put<Reply>>) -> Self {
        let (state, kind) = (state.clone(), ContextKind::Own);
        Self {
            state,
            stages,
            kind,
        }
    }

    /// The channel's id, addresses, loop and attributes.
    pub fn info(&self) -> &ChannelInfo {
        &self.state.info
    }

    /// Whom this context writes to, if that is known: a stream's peer, or in a
    /// [datagram pipeline](crate::pipeline::Pipeline::datagrams) the sender of the message in hand.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        (self.route().map(|it| it.peer)).or_else(|| self.info().peer_addr())
    }

    /// This side's address, if that is known. In a datagram pipeline on a wildcard address it is
    /// [the one that was asked](crate::net::UdpChannel::recv_from_to), and replies leave from it.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        let (bound, route) = (self.info().local_addr()?, self.route());
        Some((route.and_then(|it| it.local)).map_or(bound, |ip| (ip, bound.port()).into()))
    }

    /// A clone that writes to `peer`. Its writes fail unless this is a
    /// [datagram pipeline](crate::pipeline::Pipeline::datagrams).
    #[must_use]
    pub fn to(&self, peer: SocketAddr) -> Self {
        self.clone_for(Some(Route::to(peer, self.route())))
    }

    #[inline]
    fn route(&self) -> Option<Route> {
        match &self.kind {
            ContextKind::Own => self.state.route(),
            ContextKind::Clone => None,
            ContextKind::CloneFor(peer) => Some(**peer),
        }
    }

    fn clone_for(&self, peer: Option<Route>) -> Self {
        self.state.extras().clones.update(|clones| clones + 1);
        Self {
            state: self.state.clone(),
            stages: self.stages.clone(),
            kind: peer.map_or(ContextKind::Clone, |peer| {
                ContextKind::CloneFor(Box::new(peer))
            }),
        }
    }

    /// Queues a message, behind all that has been written through contexts and handles. If the channel
    /// is not [writable](Self::is_writable), it first waits until
    /// the queue has come down to the low [watermark](crate::pipeline::Pipeline::watermarks).
    ///
    /// # Errors
    ///
    /// Fails if the channel has been closed, or if an outbound stage or the encoder refuses the
    /// message.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, nothing of the message has been queued.
    #[inline]
    pub async fn write(&self, message: impl Into<Reply>) -> io::Result<()> {
        if !self.state.is_writable() {
            // Boxed, so that the future of every write does not grow by this rare wait.
            Box::pin(self.state.wait_writable()).await;
        }
        self.put(message.into())
    }

    /// [Writes](Self::write) a message, and waits until it has gone to the transport and that has
    /// been [flushed](Self::flush). A socket has then taken it, which is not to say that the peer has.
    ///
    /// To go on with the next message meanwhile, await this on a clone in a local task.
    ///
    /// # Errors
    ///
    /// Fails as `write` does, or if the channel ends before all of the message has gone.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the message is sent whole or not at all.
    pub async fn write_and_flush(&self, message: impl Into<Reply>) -> io::Result<()> {
        self.write(message).await?;
        self.flush().await
    }

    /// [Sends part of a file](crate::net::send_file) behind what has been written, and waits until it
    /// has gone. What is written meanwhile follows it.
    ///
    /// Its bytes go out as they are, past the outbound stages and the encoder, which are flushed first.
    ///
    /// # Errors
    ///
    /// Fails if the channel is closed, is no stream or is a WebSocket, or the range is reversed. An error of the
    /// file's, such as its ending early, resets the connection, since the peer is owed the bytes.
    ///
    /// # Cancel safety
    ///
    /// Once this future has been polled, the file is sent even if it is dropped.
    pub async fn write_file(&self, region: FileRegion) -> io::Result<()> {
        if self.state.kind() != TransportKind::Bytes {
            return Err(invalid("only a pipeline over a stream can write a file"));
        } else if !self.stages.takes_files() {
            return Err(invalid("a WebSocket takes only messages, and no file"));
        }
        self.state.write_all_mail();
        let file = FileSender::new(region)?;
        self.state.put_file(&*self.stages, file)?;
        self.note_call(HandlerCall::Replying);
        self.flush().await
    }

    /// Queues a message however full the queue is, and [closes](Self::close) the channel behind it.
    /// Only the outbound stages' trailers follow it.
    ///
    /// # Errors
    ///
    /// Fails as [`write`](Self::write) does. The channel closes all the same.
    pub fn write_and_close(&self, message: impl Into<Reply>) -> io::Result<()> {
        let message = message.into();
        if self.is_closed() {
            return Err(self.state.closed_error());
        }
        // Closing first keeps handles on other threads from getting a message in behind this one.
        self.close();
        self.state.write_all_mail();
        self.state.put(&*self.stages, message, self.route())
    }

    /// Queues a message if the channel [is writable](Self::is_writable), and never waits.
    ///
    /// # Errors
    ///
    /// Gives the message back if the queue is full or the channel is closed. Also fails if an
    /// outbound stage or the encoder refuses it.
    pub fn try_write(&self, message: impl Into<Reply>) -> Result<(), TryWriteError<Reply>> {
        let message = message.into();
        if self.is_closed() {
            Err(TryWriteError::Closed(message, self.state.closed_error()))
        } else if self.state.is_writable() {
            self.put(message).map_err(TryWriteError::Refused)
        } else {
            Err(TryWriteError::Full(message))
        }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        !self.state.life().takes_writes()
    }

    #[inline]
    fn put(&self, message: Reply) -> io::Result<()> {
        self.state.write_all_mail();
        if self.is_closed() {
            return Err(self.state.closed_error());
        }
        self.state.put(&*self.stages, message, self.route())?;
        self.note_call(HandlerCall::Replying);
        Ok(())
    }

    /// Only the handlers have the pipeline's own contexts, so what is done with one is part of their call.
    #[inline]
    fn note_call(&self, call: HandlerCall) {
        if let ContextKind::Own = self.kind {
            self.state.call.set(call);
        }
    }

    /// Whether a write would be taken at once. It turns false when the queue passes the high
    /// [watermark](crate::pipeline::Pipeline::watermarks), and true again when it is down to the low one.
    pub fn is_writable(&self) -> bool {
        self.state.is_writable() && !self.is_closed()
    }

    /// Waits until all that is queued now, and what the stages before this one hold back, has gone
    /// to the transport, and that has been flushed.
    ///
    /// What others queue meanwhile is not waited for. Output goes without this call too: use it to
    /// know, or to send a reply before starting a long computation.
    ///
    /// # Errors
    ///
    /// Fails if the channel closes with its output undelivered.
    ///
    /// # Cancel safety
    ///
    /// This future only waits. The output goes out even if it is dropped.
    pub async fn flush(&self) -> io::Result<()> {
        let (promise, result) = oneshot::channel();
        self.state.flush(&*self.stages, promise);
        let closed = |_| Err(self.state.closed_error());
        result.await.unwrap_or_else(closed)
    }

    /// Closes the channel once what has been written is sent. No further message is decoded, and
    /// later writes fail.
    pub fn close(&self) {
        // A handler that closes has written all of its reply.
        self.note_call(HandlerCall::Begun);
        self.state.close();
    }

    /// Ends the connection: what is queued is dropped, and a TCP peer gets a reset.
    ///
    /// A handler's call that is in progress is dropped where it next waits. Then
    /// [`on_error`](crate::pipeline::Handler::on_error) is offered a `ConnectionAborted` error, which `run`
    /// returns unless it is taken. Once a close has sent its EOF, or the connection has failed, this
    /// does nothing.
    pub fn abort(&self) {
        self.state.abort();
    }

    /// Hands the handlers no more messages, from after the one in hand until
    /// [`resume_reading`](Self::resume_reading). The peer feels backpressure.
    ///
    /// Writes, events, timers and timeouts go on, and a shutdown still closes the channel. As while
    /// a handler waits, there is no [`Idle::Reader`] or [`Idle::All`] event, and the peer's end is
    /// not noticed, except by [`closing`](Self::closing). Pauses are not counted: one resume ends all.
    pub fn pause_reading(&self) {
        self.set_paused(true);
    }

    /// Ends a [pause](Self::pause_reading), if there is one.
    pub fn resume_reading(&self) {
        self.set_paused(false);
    }

    fn set_paused(&self, pauses: bool) {
        self.state.extras().pause.set(PauseRequest::now(pauses));
        self.state.wake_driver();
    }

    /// Queues a value for the [`on_event`](crate::pipeline::Handler::on_event) of every handler, earlier ones
    /// and this one too.
    ///
    /// # Errors
    ///
    /// Fails once the channel is closed, or its input has ended and the handlers are being told so.
    pub fn send_event(&self, event: impl Any) -> io::Result<()> {
        if !self.state.life().takes_events() {
            return Err(self.state.closed_error());
        }
        self.state.events().send(Box::new(event), self.route(), 0);
        self.state.wake_driver();
        Ok(())
    }

    /// [Sends](Self::send_event) `event` after `delay`, unless the timer is cancelled or the
    /// handlers take no more events by then. A timer does not keep the channel open.
    pub fn set_timer(&self, delay: Duration, event: impl Any) -> TimerId {
        if !self.state.life().takes_events() {
            return TimerId::new(time::now());
        }
        self.state.wake_driver();
        let mut events = self.state.events();
        events.set_timer(delay, Box::new(event), self.route())
    }

    /// Makes sure that a timer's event does not come, even if it is due. Returns `false` if it had
    /// come or been cancelled already.
    pub fn cancel_timer(&self, timer: TimerId) -> bool {
        let event = self.state.events().cancel(timer);
        event.is_some()
    }

    /// Sets an [idle event](crate::pipeline::Pipeline::idle_event)'s period anew, counting from now. `None` or
    /// zero turns the event off.
    pub fn set_idle_event(&self, kind: Idle, period: impl Into<Option<Duration>>) {
        self.set_period(DeadlineKind::Event(kind), period.into());
    }

    /// Sets the [idle timeout](crate::pipeline::Pipeline::idle_timeout) anew, counting from now. `None` or
    /// zero turns it off.
    pub fn set_idle_timeout(&self, limit: impl Into<Option<Duration>>) {
        self.set_period(DeadlineKind::IdleTimeout, limit.into());
    }

    fn set_period(&self, kind: DeadlineKind, period: Option<Duration>) {
        let period = period.filter(|period| !period.is_zero());
        self.state.deadlines().set(kind, period);
        self.state.wake_driver();
    }

    /// Ends the pipeline after the message in hand, and leaves the channel open for another
    /// protocol. [`run_until_switch`](crate::pipeline::Pipeline::run_until_switch) then returns it.
    /// The channel's handles and its places in sets end with the old pipeline. A clone of a context
    /// that is still alive delays the switch, as it would a close.
    pub fn switch_protocol(&self) {
        self.state.note(LifeEvent::SwitchAsked);
    }

    /// Resolves at the peer's EOF, a shutdown, a timeout, a close or a failure. A long poll should
    /// end then, and so should a task that holds a clone and would go on for ever.
    ///
    /// Once this has been awaited, the pipeline looks for the peer's end even while a handler waits.
    /// It reads up to 64 KiB ahead for that. Messages that came before the EOF are still handled.
    ///
    /// # Cancel safety
    ///
    /// This future changes nothing, and may be dropped at any time.
    pub async fn closing(&self) {
        self.state.closing().await;
    }
}

impl<Reply> Clone for Context<Reply> {
    fn clone(&self) -> Self {
        self.clone_for(self.route())
    }
}

impl<Reply> Drop for Context<Reply> {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.kind, ContextKind::Own) {
            self.state.extras().clones.update(|clones| clones - 1);
            if !self.state.life().is_open() {
                self.state.wake_driver();
            }
        }
    }
}

impl<Reply> fmt::Debug for Context<Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("channel", self.info())
            .field("phase", &self.state.life().phase)
            .finish()
    }
}
