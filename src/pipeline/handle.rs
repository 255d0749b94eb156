//! Writing to a pipeline from any thread.

use std::sync::Arc;
use std::{fmt, io};

use futures_channel::oneshot;

use super::failure::{TryWriteError, repeat};
use super::mailbox::{CloseRequest, Mailbox, NotPosted, QueuedWrite};
use crate::net::{ChannelInfo, Closed};

/// Writes to a pipeline's channel, and closes it, from any thread.
///
/// It comes from [`Context::handle`](super::Context::handle), and is `Send + Sync` if `M` is
/// `Send`. Messages written through a handle and its clones reach the peer in the order in which
/// they were taken, whichever threads wrote them. They wait for the loop in a mailbox that holds
/// 1,024. A handle does not keep its channel open, and fails once its pipeline has ended.
/// A write through a context does not pass the mailbox, and can overtake what waits there.
///
/// A handle keeps the channel's [attributes](crate::net::Attributes) alive. If it is one of them
/// itself, it is removed when the pipeline ends. An attribute that only contains a handle is not:
/// remove that yourself, in [`on_inactive`](super::Handler::on_inactive) or after `run`.
///
/// ```
/// use loopgroup::{codec::LinesCodec, pipeline::{Pipeline, TestChannel}};
///
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let mut channel = TestChannel::new(async move |stream| {
///     let pipeline = Pipeline::new(stream).codec(LinesCodec::new(80));
///     sender.send(pipeline.handle()).unwrap();
///     pipeline.run(async |_, _| Ok(())).await
/// })?;
/// let handle = receiver.recv().unwrap();
/// std::thread::spawn(move || handle.try_write("from afar")).join().unwrap()?;
/// assert_eq!(channel.take(), "from afar\n");
/// # std::io::Result::Ok(())
/// ```
pub struct ChannelHandle<M> {
    pub(super) mailbox: Arc<Mailbox<M>>,
}

impl<M> ChannelHandle<M> {
    pub(super) fn new(mailbox: Arc<Mailbox<M>>) -> Self {
        Self { mailbox }
    }

    /// The channel's id, peer address, loop and attributes.
    pub fn info(&self) -> &ChannelInfo {
        &self.mailbox.info
    }

    /// Writes a message, and waits until it is in the channel's write queue. So the writer is held
    /// back at the same [watermark](super::Pipeline::watermarks) as one on the loop.
    ///
    /// Until the pipeline is run, this returns as soon as the message is in the mailbox, and a
    /// refusal by the encoder is only logged. So a greeting can be written before `run`.
    ///
    /// # Errors
    ///
    /// Fails if the channel is closed or its loop has stopped, or if an outbound stage or the
    /// encoder refuses the message.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the message is sent whole or not at all.
    pub async fn write(&self, message: impl Into<M>) -> io::Result<()> {
        let (receipt, result) = oneshot::channel();
        let mut waiting = QueuedWrite {
            message: message.into(),
            receipt: Some(receipt),
        };
        loop {
            match self.mailbox.post(waiting) {
                Ok(false) => return Ok(()),
                Ok(true) => {
                    return result
                        .await
                        .unwrap_or_else(|_| Err(self.mailbox.closed_error()));
                }
                Err(NotPosted::Closed(_)) => return Err(self.mailbox.closed_error()),
                Err(NotPosted::Full { write, .. }) => {
                    waiting = write;
                    self.mailbox.change(true).await;
                }
            }
        }
    }

    /// Puts a message in the mailbox, and never waits. If the encoder then refuses it, that is
    /// logged.
    ///
    /// # Errors
    ///
    /// Gives the message back if the mailbox is full or the channel is closed.
    pub fn try_write(&self, message: impl Into<M>) -> Result<(), TryWriteError<M>> {
        self.mailbox
            .post(QueuedWrite {
                message: message.into(),
                receipt: None,
            })
            .map_err(|refusal| match refusal {
                NotPosted::Closed(message) => {
                    TryWriteError::Closed(message, self.mailbox.closed_error())
                }
                NotPosted::Full { write, .. } => TryWriteError::Full(write.message),
            })
            .map(drop)
    }

    /// Whether the channel is open and its mailbox has room.
    pub fn is_writable(&self) -> bool {
        self.mailbox.has_room()
    }

    /// Closes the channel, starting now, once everything written so far is sent. Returns
    /// [`closed`](Self::closed).
    pub fn close(&self) -> Closed<io::Result<()>> {
        self.mailbox.request(CloseRequest::Close);
        self.closed()
    }

    /// Resolves when the pipeline will send nothing more.
    ///
    /// # Errors
    ///
    /// Gives the reason if it failed or was dropped, so that some output may not have been sent.
    pub fn closed(&self) -> Closed<io::Result<()>> {
        let (closed, failure) = (self.mailbox.closed.wait(), self.mailbox.failure.clone());
        let id = self.info().id();
        Closed::when(async move {
            closed.await;
            failure
                .get()
                .map_or(Ok(()), |failure| Err(repeat(failure, id)))
        })
    }

    /// Whether [`closed`](Self::closed) has resolved.
    pub fn is_closed(&self) -> bool {
        self.mailbox.closed.is_set()
    }
}

impl<M> Clone for ChannelHandle<M> {
    fn clone(&self) -> Self {
        Self::new(self.mailbox.clone())
    }
}

impl<M> fmt::Debug for ChannelHandle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelHandle").field(self.info()).finish()
    }
}
