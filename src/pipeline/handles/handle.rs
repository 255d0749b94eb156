//! Writing to a pipeline from any thread.

use std::any::Any;
use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use futures_channel::oneshot;

use super::errors::{TryWriteError, closed_error, repeat};
use super::mailbox::{
    CloseRequest, MailBody, MailOptions, Mailbox, NoRoom, SenderKind, WritePromise,
};
use crate::net::{ChannelInfo, Closed};
use crate::sys::udp::Route;

/// Writes to a pipeline's channel, sends it events, and pauses or closes it, from any thread.
///
/// It comes from [`Context::handle`](crate::pipeline::Context::handle), and is `Send + Sync` if `M` is
/// `Send`. A handle does not keep its channel open, and fails once its pipeline has ended.
///
/// Messages reach the outbound stages in the order in which they were taken, whichever threads,
/// handles and contexts wrote them. While the channel is not writable, up to 4 MiB of them wait:
/// [`set_byte_limit`](Self::set_byte_limit) says how they are weighed, and changes that.
///
/// A handle keeps the channel's [attributes](crate::net::Attributes) alive. If it is one of them
/// itself, it is removed when the pipeline ends. An attribute that only contains a handle is not:
/// remove that yourself, in [`on_inactive`](crate::pipeline::Handler::on_inactive) or after `run`.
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
    pub(crate) mailbox: Arc<Mailbox<M>>,
    /// Where its datagrams go.
    peer: Option<Box<Route>>,
}

impl<M> ChannelHandle<M> {
    pub(crate) fn new(mailbox: Arc<Mailbox<M>>, peer: Option<Route>) -> Self {
        let peer = peer.map(Box::new);
        Self { mailbox, peer }
    }

    /// The channel's id, addresses, loop and attributes.
    pub fn info(&self) -> &ChannelInfo {
        &self.mailbox.info
    }

    /// A handle that writes to `peer`. Its writes fail unless this is a
    /// [datagram pipeline](crate::pipeline::Pipeline::datagrams).
    #[must_use]
    pub fn to(&self, peer: SocketAddr) -> Self {
        Self::new(self.mailbox.clone(), Some(Route::to(peer, self.peer())))
    }

    fn peer(&self) -> Option<Route> {
        self.peer.as_deref().copied()
    }

    /// Writes a message, and waits until it is in the channel's write queue. So the writer is held
    /// back at the same [watermark](crate::pipeline::Pipeline::watermarks) as one on the loop.
    ///
    /// Until the pipeline is run, this returns as soon as the message is in the mailbox, and a
    /// refusal by the encoder is reported as for [`try_write`](Self::try_write). So a greeting can be written before `run`.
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
        self.post(MailBody::Own(message.into()), false).await
    }

    /// Writes a message, and waits until it has gone to the transport and that has been flushed. A
    /// socket has then taken it, which is not to say that the peer has.
    ///
    /// Unlike [`write`](Self::write) this waits for the pipeline to be run, so do not await it in the
    /// task that is yet to do that.
    ///
    /// # Errors
    ///
    /// Fails as `write` does, or if the channel ends before all of the message has gone.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the message is sent whole or not at all.
    pub async fn write_and_flush(&self, message: impl Into<M>) -> io::Result<()> {
        self.post(MailBody::Own(message.into()), true).await
    }

    /// Waits as [`write_and_flush`](Self::write_and_flush) does, for all that this handle and its
    /// clones have written so far. On a channel that is closing, it waits until that has closed.
    ///
    /// # Errors
    ///
    /// Fails if the channel ends with its output undelivered, or if an outbound stage or the encoder
    /// has refused a message that nobody waited for, since the last flush.
    ///
    /// # Cancel safety
    ///
    /// This future only waits. The output goes out even if it is dropped.
    pub async fn flush(&self) -> io::Result<()> {
        self.post(MailBody::Flush, true).await
    }

    /// Waits for room in the mailbox, posts `body`, and waits for the pipeline's answer.
    async fn post(&self, body: MailBody<M>, until_flushed: bool) -> io::Result<()> {
        let only_flushes = matches!(body, MailBody::Flush);
        let (promise, result) = oneshot::channel();
        let is_posted = loop {
            match self.mailbox.try_reserve(SenderKind::Writer) {
                Ok(permit) if until_flushed || permit.has_started() => {
                    permit.post(body, Some(self.awaited(promise, until_flushed)));
                    break true;
                }
                // No answer would come before the pipeline is run.
                Ok(permit) => {
                    permit.post(body, self.unawaited());
                    return Ok(());
                }
                Err(NoRoom::Closed) => break false,
                Err(NoRoom::Full { .. }) => {}
            }
            self.mailbox.wait_for_room(SenderKind::Writer).await;
        };
        let closed = || Err(self.mailbox.closed_error());
        match is_posted {
            true => result.await.unwrap_or_else(|_| closed()),
            false if only_flushes => self.closed().await,
            false => closed(),
        }
    }

    /// Puts a message in the mailbox, and never waits. If the encoder then refuses it, that is
    /// logged, and fails the next [`flush`](Self::flush).
    ///
    /// # Errors
    ///
    /// Gives the message back if the mailbox is full or the channel is closed.
    pub fn try_write(&self, message: impl Into<M>) -> Result<(), TryWriteError<M>> {
        let message = message.into();
        match self.mailbox.try_reserve(SenderKind::Writer) {
            Ok(permit) => permit.post(MailBody::Own(message), self.unawaited()),
            Err(refusal) => return Err(self.give_back(message, refusal)),
        }
        Ok(())
    }

    /// The options of mail whose writer waits for the result.
    fn awaited(&self, promise: WritePromise, until_flushed: bool) -> Box<MailOptions> {
        let (promise, peer) = (Some(promise), self.peer());
        Box::new(MailOptions {
            promise,
            until_flushed,
            peer,
        })
    }

    /// The options of mail whose writer does not wait. Only a datagram needs any.
    pub(super) fn unawaited(&self) -> Option<Box<MailOptions>> {
        let peer = Some(self.peer()?);
        Some(Box::new(MailOptions {
            peer,
            ..MailOptions::default()
        }))
    }

    fn give_back<T>(&self, item: T, refusal: NoRoom) -> TryWriteError<T> {
        match refusal {
            NoRoom::Closed => TryWriteError::Closed(item, self.mailbox.closed_error()),
            NoRoom::Full { .. } => TryWriteError::Full(item),
        }
    }

    /// Whether the channel is open and its mailbox has room.
    pub fn is_writable(&self) -> bool {
        self.mailbox.try_reserve(SenderKind::Writer).is_ok()
    }

    /// Sets how many bytes may wait in the mailbox, for this handle and all others from the same
    /// place in the pipeline. It is full from that size on, so the last message may pass the limit.
    /// The default is 4 MiB, and `usize::MAX` turns the limit off.
    ///
    /// `size_of` tells how many bytes a message holds, and a few dozen are added for its place. It
    /// runs while the mailbox is locked. The [write queue](crate::pipeline::Pipeline::watermarks) is
    /// not counted.
    ///
    /// Without this call, a `String`, `Vec<u8>`, `Bytes`, `BytesMut`, `Arc<str>`, `Arc<[u8]>` or
    /// `Arc<String>` counts as its length. Any other type is weighed by what it encodes to: messages
    /// that pile up are encoded as they come, until the write queue holds 4 MiB. Those that the loop
    /// has not seen yet count as much as the last ones did, and at most 1,024 fit. So give a
    /// `size_of` for the slow members of a set to share one copy of such a message.
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is zero.
    #[track_caller]
    pub fn set_byte_limit(&self, bytes: usize, size_of: fn(&M) -> usize) {
        self.mailbox.set_limit(checked_limit(bytes), size_of);
    }

    /// Queues a value for the handlers' [`on_event`](crate::pipeline::Handler::on_event), and waits only while
    /// the mailbox holds 1,024 events, or 4 MiB of the types that it [can weigh](Self::set_byte_limit).
    /// Events do not wait behind its writes.
    ///
    /// # Errors
    ///
    /// Fails once the channel is closed, or its input has ended and the handlers are being told so.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the event has not been sent.
    pub async fn send_event(&self, mut event: impl Any + Send) -> io::Result<()> {
        loop {
            match self.try_send_event(event) {
                Err(TryWriteError::Full(returned)) => event = returned,
                result => return Ok(result?),
            }
            self.mailbox.wait_for_room(SenderKind::Event).await;
        }
    }

    /// As [`send_event`](Self::send_event), but never waits.
    ///
    /// # Errors
    ///
    /// Gives the event back if the mailbox is full of them, or the handlers take no more.
    pub fn try_send_event<E: Any + Send>(&self, event: E) -> Result<(), TryWriteError<E>> {
        match self.mailbox.try_reserve(SenderKind::Event) {
            Ok(permit) => permit.post_event(event, self.peer()),
            Err(refusal) => return Err(self.give_back(event, refusal)),
        }
        Ok(())
    }

    /// [Pauses reading](crate::pipeline::Context::pause_reading) when the pipeline next waits, so it may
    /// first handle some of what it has read.
    pub fn pause_reading(&self) {
        self.mailbox.request_pause(true);
    }

    /// Ends a pause, whoever began it.
    pub fn resume_reading(&self) {
        self.mailbox.request_pause(false);
    }

    /// Closes the channel, starting now, once everything written so far is sent. Returns
    /// [`closed`](Self::closed).
    pub fn close(&self) -> Closed<io::Result<()>> {
        self.mailbox.request_close(CloseRequest::Close, None);
        self.closed()
    }

    /// Puts a last message in the mailbox however full that is, and [closes](Self::close) the channel
    /// behind it, starting now.
    ///
    /// # Errors
    ///
    /// The future fails as `closed` does, or if the message came too late or was refused.
    pub fn write_and_close(&self, message: impl Into<M>) -> Closed<io::Result<()>> {
        let (promise, result) = oneshot::channel();
        let last = (message.into(), self.awaited(promise, false));
        self.mailbox.request_close(CloseRequest::Close, Some(last));
        let (closed, too_late) = (self.closed(), closed_error(self.info()));
        Closed::when(async move {
            closed.await?;
            result.await.unwrap_or(Err(too_late))
        })
    }

    /// [Aborts](crate::pipeline::Context::abort) the connection, starting now, and drops what waits in the
    /// mailbox too.
    pub fn abort(&self) {
        self.mailbox.request_close(CloseRequest::Abort, None);
    }

    /// Resolves when the pipeline will send nothing more.
    ///
    /// # Errors
    ///
    /// Gives the reason if it failed or was dropped, so that some output may not have been sent.
    pub fn closed(&self) -> Closed<io::Result<()>> {
        let (group, id) = (self.mailbox.group.clone(), self.info().id());
        Closed::when(async move {
            group.closed.wait().await;
            (group.failure.get()).map_or(Ok(()), |failure| Err(repeat(failure, id)))
        })
    }

    /// Whether [`closed`](Self::closed) has resolved.
    pub fn is_closed(&self) -> bool {
        self.mailbox.group.closed.is_set()
    }
}

#[track_caller]
pub(super) fn checked_limit(bytes: usize) -> usize {
    assert!(
        bytes > 0,
        "a mailbox's byte limit is 0: it must be at least 1"
    );
    bytes
}

impl<M> Clone for ChannelHandle<M> {
    fn clone(&self) -> Self {
        Self::new(self.mailbox.clone(), self.peer())
    }
}

impl<M> fmt::Debug for ChannelHandle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ChannelHandle").field(self.info()).finish()
    }
}
