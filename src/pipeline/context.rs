//! A stage's access to its channel.

use std::any::Any;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use futures_channel::oneshot;

use super::controls::{NewPeriod, PauseRequest};
use super::deadlines::{DeadlineKind, Idle};
use super::events::TimerId;
use super::failure::TryWriteError;
use super::handle::ChannelHandle;
use super::life::LifeEvent;
use super::mailbox_reader::MailboxReader;
use super::outbound::Position;
use super::outbox::{Carries, Outbox};
use crate::io_error::invalid;
use crate::net::{ChannelInfo, FileRegion, FileSender};
use crate::time;

/// A stage's access to its channel. It writes messages of type `Reply`, through the outbound
/// stages that come before its own.
///
/// # Replying later
///
/// Clone it for a local task that will reply. A clone stands for a reply that is under way: after
/// the peer's EOF or at a shutdown, the channel stays open until all clones have been dropped, or
/// for the [close timeout](super::Pipeline::close_timeout). To keep a way to write for as long as
/// the channel happens to live, take a [`handle`](Self::handle) instead.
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
    outbox: Rc<Outbox>,
    position: Rc<Position<Reply>>,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// The pipeline's own contexts do not keep it open.
    Own,
    Clone,
    /// A clone that stands for one of the controls' `kept_peers`.
    CloneFor(u32),
}

impl<Reply: 'static> Context<Reply> {
    /// A handle that writes from this position, from any thread.
    pub fn handle(&self) -> ChannelHandle<Reply> {
        let open = || MailboxReader::open(&self.outbox, &self.position);
        let mailbox = self.position.mailbox.get_or_init(open);
        ChannelHandle::new(mailbox.clone(), self.datagram_peer())
    }
}

impl<Reply> Context<Reply> {
    pub(super) fn new(outbox: &Rc<Outbox>, position: Rc<Position<Reply>>) -> Self {
        Self {
            outbox: outbox.clone(),
            position,
            role: Role::Own,
        }
    }

    /// The channel's id, addresses, loop and attributes.
    pub fn info(&self) -> &ChannelInfo {
        &self.outbox.info
    }

    /// Whom this context writes to, if that is known: a stream's peer, or in a
    /// [datagram pipeline](super::Pipeline::datagrams) the sender of the message in hand.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.datagram_peer().or_else(|| self.info().peer_addr())
    }

    /// A clone that writes to `peer`. Its writes fail unless this is a
    /// [datagram pipeline](super::Pipeline::datagrams).
    #[must_use]
    pub fn to(&self, peer: SocketAddr) -> Self {
        self.clone_for(Some(peer))
    }

    #[inline(never)]
    fn datagram_peer(&self) -> Option<SocketAddr> {
        let controls = self.outbox.controls_if_any()?;
        match self.role {
            Role::Own => controls.peer.get(),
            Role::Clone => None,
            Role::CloneFor(key) => controls.kept_peers.borrow()[key as usize],
        }
    }

    #[inline]
    fn has_own_peer(&self) -> bool {
        self.outbox.carries == Carries::Datagrams || matches!(self.role, Role::CloneFor(_))
    }

    fn clone_for(&self, peer: Option<SocketAddr>) -> Self {
        let key = self.outbox.controls().kept_peers.borrow_mut().insert(peer);
        self.clone_as(Role::CloneFor(key as u32))
    }

    #[inline(never)]
    fn end_clone(&self) {
        if let Role::CloneFor(key) = self.role {
            let peers = &self.outbox.controls().kept_peers;
            peers.borrow_mut().remove(key as usize);
        }
        self.outbox.note(LifeEvent::CloneDropped);
    }

    fn clone_as(&self, role: Role) -> Self {
        self.outbox.note(LifeEvent::ContextCloned);
        Self {
            outbox: self.outbox.clone(),
            position: self.position.clone(),
            role,
        }
    }

    /// Queues a message. If the channel is not [writable](Self::is_writable), it first waits
    /// until the queue has come down to the low [watermark](super::Pipeline::watermarks).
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
        if !self.outbox.is_writable() {
            // Boxed, so that the future of every write does not grow by this rare wait.
            Box::pin(self.outbox.resumption()).await;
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
    /// Fails if the channel is closed or is no stream, or the range is reversed. An error of the
    /// file's, such as its ending early, ends the connection too, since the peer is owed the bytes.
    ///
    /// # Cancel safety
    ///
    /// Once this future has been polled, the file is sent even if it is dropped.
    pub async fn write_file(&self, region: FileRegion) -> io::Result<()> {
        if self.outbox.carries != Carries::Bytes {
            return Err(invalid("only a pipeline over a stream can write a file"));
        }
        (self.outbox).put_file(&self.position.stages, FileSender::new(region)?)?;
        self.flush().await
    }

    /// Queues a message however full the queue is, and [closes](Self::close) the channel behind it.
    /// Only what already waits in a [handle](ChannelHandle)'s mailbox can follow it.
    ///
    /// # Errors
    ///
    /// Fails as [`write`](Self::write) does. The channel closes all the same.
    pub fn write_and_close(&self, message: impl Into<Reply>) -> io::Result<()> {
        let result = self.put(message.into());
        self.close();
        result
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
            Err(TryWriteError::Closed(message, self.outbox.closed_error()))
        } else if self.outbox.is_writable() {
            self.put(message).map_err(TryWriteError::Refused)
        } else {
            Err(TryWriteError::Full(message))
        }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        !self.outbox.life().takes_writes()
    }

    #[inline]
    fn put(&self, message: Reply) -> io::Result<()> {
        if self.is_closed() {
            return Err(self.outbox.closed_error());
        }
        let stages = &self.position.stages;
        if self.has_own_peer() {
            return self.outbox.put_for(self.datagram_peer(), stages, message);
        }
        self.outbox.put(stages, message)
    }

    /// Whether a write would be taken at once. It turns false when the queue passes the high
    /// [watermark](super::Pipeline::watermarks), and true again when it is down to the low one.
    pub fn is_writable(&self) -> bool {
        self.outbox.is_writable() && !self.is_closed()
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
        let (receipt, result) = oneshot::channel();
        self.outbox.flush(&self.position.stages, receipt);
        let closed = |_| Err(self.outbox.closed_error());
        result.await.unwrap_or_else(closed)
    }

    /// Closes the channel once what has been written is sent. No further message is decoded, and
    /// later writes fail.
    pub fn close(&self) {
        self.outbox.note(LifeEvent::CloseAsked);
    }

    /// Ends the connection: what is queued is dropped, and a TCP peer gets a reset.
    ///
    /// A handler's call that is in progress is dropped where it next waits. Then
    /// [`on_error`](super::Handler::on_error) is offered a `ConnectionAborted` error, which `run`
    /// returns unless it is taken, and the socket is closed behind that call. Once a close has sent
    /// its EOF, or the connection has failed, this does nothing.
    ///
    /// A channel type of your own must pass on [`reset_on_drop`](crate::net::Channel::reset_on_drop), or
    /// the peer sees an ordinary close.
    pub fn abort(&self) {
        self.outbox.abort();
    }

    /// Hands the handlers no more messages, from after the one in hand until
    /// [`resume_reading`](Self::resume_reading). The peer feels backpressure.
    ///
    /// Writes, events, timers and timeouts go on, and a shutdown still closes the channel. As while
    /// a handler waits, there is no [`Idle::Reader`] or [`Idle::All`] event, and the peer's end is
    /// not noticed, except by [`closing`](Self::closing). Pauses are not counted: one resume ends all.
    pub fn pause_reading(&self) {
        self.outbox
            .control(|it| it.note_pause(PauseRequest::now(true)));
    }

    /// Ends a [pause](Self::pause_reading), if there is one.
    pub fn resume_reading(&self) {
        self.outbox
            .control(|it| it.note_pause(PauseRequest::now(false)));
    }

    /// Queues a value for the [`on_event`](super::Handler::on_event) of every handler, earlier ones
    /// and this one too.
    ///
    /// # Errors
    ///
    /// Fails once the channel is closed, or its input has ended and the handlers are being told so.
    pub fn send_event(&self, event: impl Any) -> io::Result<()> {
        if !self.outbox.takes_events() {
            return Err(self.outbox.closed_error());
        }
        let (event, peer) = (Box::new(event), self.datagram_peer());
        (self.outbox).control(|it| it.events.borrow_mut().send(event, peer));
        Ok(())
    }

    /// [Sends](Self::send_event) `event` after `delay`, unless the timer is cancelled or the
    /// handlers take no more events by then. A timer does not keep the channel open.
    pub fn set_timer(&self, delay: Duration, event: impl Any) -> TimerId {
        if !self.outbox.takes_events() {
            return TimerId::new(time::now());
        }
        let (event, peer) = (Box::new(event), self.datagram_peer());
        (self.outbox).control(|it| it.events.borrow_mut().set_timer(delay, event, peer))
    }

    /// Makes sure that a timer's event does not come, even if it is due. Returns `false` if it had
    /// come or been cancelled already.
    pub fn cancel_timer(&self, timer: TimerId) -> bool {
        let event = (self.outbox).control(|it| it.events.borrow_mut().cancel(timer));
        event.is_some()
    }

    /// Sets an [idle event](super::Pipeline::idle_event)'s period anew, counting from now. `None` or
    /// zero turns the event off.
    pub fn set_idle_event(&self, kind: Idle, period: impl Into<Option<Duration>>) {
        self.set_period(DeadlineKind::Event(kind), period.into());
    }

    /// Sets the [idle timeout](super::Pipeline::idle_timeout) anew, counting from now. `None` or
    /// zero turns it off.
    pub fn set_idle_timeout(&self, limit: impl Into<Option<Duration>>) {
        self.set_period(DeadlineKind::IdleTimeout, limit.into());
    }

    fn set_period(&self, kind: DeadlineKind, period: Option<Duration>) {
        let (period, from) = (period.filter(|period| !period.is_zero()), time::now());
        (self.outbox).control(|it| it.change_period(NewPeriod { kind, period, from }));
    }

    /// Ends the pipeline after the message in hand, and leaves the channel open for another
    /// protocol. [`run_until_switch`](super::Pipeline::run_until_switch) then returns it.
    /// The channel's handles and its places in sets end with the old pipeline. A clone of a context
    /// that is still alive delays the switch, as it would a close.
    pub fn switch_protocol(&self) {
        self.outbox.note(LifeEvent::SwitchAsked);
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
        self.outbox.closing().await;
    }
}

impl<Reply> Clone for Context<Reply> {
    fn clone(&self) -> Self {
        match self.has_own_peer() {
            true => self.clone_for(self.datagram_peer()),
            false => self.clone_as(Role::Clone),
        }
    }
}

impl<Reply> Drop for Context<Reply> {
    #[inline]
    fn drop(&mut self) {
        if self.role != Role::Own {
            self.end_clone();
        }
    }
}

impl<Reply> fmt::Debug for Context<Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("channel", self.info())
            .field("phase", &self.outbox.life().phase())
            .finish()
    }
}
