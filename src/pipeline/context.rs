//! A stage's access to its channel.

use std::rc::Rc;
use std::{fmt, io};

use super::failure::TryWriteError;
use super::handle::ChannelHandle;
use super::life::LifeEvent;
use super::mailbox_reader::MailboxReader;
use super::outbound::Position;
use super::outbox::Outbox;
use crate::net::ChannelInfo;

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
    /// The pipeline's own contexts do not keep it open.
    holds: bool,
}

impl<Reply: 'static> Context<Reply> {
    /// A handle that writes from this position, from any thread.
    pub fn handle(&self) -> ChannelHandle<Reply> {
        ChannelHandle::new(
            self.position
                .mailbox
                .get_or_init(|| MailboxReader::open(&self.outbox, &self.position))
                .clone(),
        )
    }
}

impl<Reply> Context<Reply> {
    pub(super) fn new(outbox: &Rc<Outbox>, position: Rc<Position<Reply>>) -> Self {
        Self {
            outbox: outbox.clone(),
            position,
            holds: false,
        }
    }

    /// The channel's id, peer address, loop and attributes.
    pub fn info(&self) -> &ChannelInfo {
        &self.outbox.info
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
        let (stages, info) = (&self.position.stages, &self.outbox.info);
        self.outbox.put(|queue| stages.put(message, info, queue))
    }

    /// Whether a write would be taken at once. It turns false when the queue passes the high
    /// [watermark](super::Pipeline::watermarks), and true again when it is down to the low one.
    pub fn is_writable(&self) -> bool {
        self.outbox.is_writable() && !self.is_closed()
    }

    /// Waits until all that is queued now has gone to the transport, and that has been flushed.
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
        self.outbox.flush().await
    }

    /// Closes the channel once what has been written is sent. No further message is decoded, and
    /// later writes fail.
    pub fn close(&self) {
        self.outbox.note(LifeEvent::CloseAsked);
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
        self.outbox.note(LifeEvent::ContextCloned);
        Self {
            outbox: self.outbox.clone(),
            position: self.position.clone(),
            holds: true,
        }
    }
}

impl<Reply> Drop for Context<Reply> {
    fn drop(&mut self) {
        if self.holds {
            self.outbox.note(LifeEvent::CloneDropped);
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
