//! A stage's access to its channel.

use std::rc::Rc;
use std::{fmt, io};

use super::mailbox::Mailbox;
use super::outbound::Position;
use super::outbox::{Outbox, Phase};
use super::{ChannelHandle, TryWriteError};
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
                .get_or_init(|| Mailbox::open(&self.outbox, &self.position))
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
        self.outbox.phase() >= Phase::Closing
    }

    #[inline]
    fn put(&self, message: Reply) -> io::Result<()> {
        if self.is_closed() {
            return Err(self.outbox.closed_error());
        }
        self.outbox.put(&self.position.stages, message)
    }

    /// Whether a write would be taken at once. It turns false when the queue passes the high
    /// [watermark](super::Pipeline::watermarks), and true again when it is down to the low one.
    pub fn is_writable(&self) -> bool {
        self.outbox.is_writable() && !self.is_closed()
    }

    /// Waits until nothing is queued and the transport has been flushed. That happens without this
    /// call too: use it to know, or to send a reply before starting a long computation.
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
        self.outbox.close();
    }

    /// Ends the pipeline after the message in hand, and leaves the channel open for another
    /// protocol. [`run_until_switch`](super::Pipeline::run_until_switch) then returns it.
    /// The channel's handles and its places in sets end with the old pipeline.
    pub fn switch_protocol(&self) {
        self.outbox.switch();
    }

    /// Resolves when the pipeline handles no more input: at EOF, a shutdown, a close or a failure.
    /// A task that holds a clone and would go on for ever should end then.
    ///
    /// # Cancel safety
    ///
    /// This future changes nothing, and may be dropped at any time.
    pub async fn closing(&self) {
        self.outbox
            .until(|| self.outbox.phase() > Phase::Open)
            .await;
    }
}

impl<Reply> Clone for Context<Reply> {
    fn clone(&self) -> Self {
        self.outbox.hold();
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
            self.outbox.release();
        }
    }
}

impl<Reply> fmt::Debug for Context<Reply> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("channel", self.info())
            .field("phase", &self.outbox.phase())
            .finish()
    }
}
