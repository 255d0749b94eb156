//! Sending a file.

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_io::AsyncWrite;
use socket2::{SockRef, Socket};

use super::channel::{Channel, PlainTcp};
use super::close_reason::CloseReason;
use super::info::ChannelInfo;
use crate::event_loop::budget;
use crate::io_error::invalid;
use crate::sys::zero_copy;
use crate::task::unblock;

/// The most that one step sends or reads. Those on the loop are short, for the other tasks' sake.
const SENT_OFF_LOOP: usize = 16 << 20;
const SENT_ON_LOOP: usize = 1 << 20;
const READ_AT_ONCE: usize = 256 * 1024;

/// A range of a file, for [`send_file`] or a pipeline's
/// [`write_file`](crate::pipeline::Context::write_file).
///
/// Clones share the file, and its own position is not used.
#[derive(Clone, Debug)]
pub struct FileRegion {
    file: Arc<File>,
    range: Range<u64>,
    on_loop: bool,
}

impl FileRegion {
    /// These bytes of `file`. For all of them, the range is `0..file.metadata()?.len()`. That call
    /// may block, as opening a file does, so make both in [`spawn_blocking`](crate::task::spawn_blocking).
    pub fn new(file: impl Into<Arc<File>>, range: Range<u64>) -> Self {
        Self {
            file: file.into(),
            range,
            on_loop: false,
        }
    }

    /// Lets the file be read on the loop, and not on a blocking thread. That is cheaper for one that
    /// is known to be in memory. For any other, the whole loop waits for the disk.
    #[must_use]
    pub fn read_on_loop(mut self) -> Self {
        self.on_loop = true;
        self
    }
}

/// Sends part of a file after what has been written to `channel`, and flushes.
///
/// On Linux a [plain TCP](Channel::as_plain_tcp) channel gets it by `sendfile`, with no copy.
/// Otherwise it is read and written 256 KiB at a time. Either way the disk is waited for on a
/// blocking thread, unless the region [may block the loop](FileRegion::read_on_loop).
///
/// ```
/// use loopgroup::net::{FileRegion, TcpChannel, send_file};
/// use loopgroup::task::spawn_blocking;
/// use std::{fs::File, io};
///
/// async fn download(mut channel: TcpChannel) -> io::Result<()> {
///     let open = || {
///         let file = File::open("video.mp4")?;
///         let len = file.metadata()?.len();
///         io::Result::Ok(FileRegion::new(file, 0..len))
///     };
///     send_file(&mut channel, spawn_blocking(open).await??).await
/// }
/// ```
///
/// # Errors
///
/// Fails as the channel or the file does, with `UnexpectedEof` if the file ends before the range
/// does, and with `InvalidInput` if the range is reversed. Only that last leaves the channel usable.
/// After any other error it has been [given up](ChannelInfo::abort), so that the peer does not take
/// a part of the file for the whole.
///
/// # Cancel safety
///
/// Dropping the future, once it has been polled, gives the channel up too.
pub async fn send_file<C>(channel: &mut C, region: FileRegion) -> io::Result<()>
where
    C: Channel + AsyncWrite + Unpin,
{
    /// Its drop gives the connection up for this reason. There is none once the file has been sent.
    struct Unfinished(ChannelInfo, Option<CloseReason>);

    impl Drop for Unfinished {
        fn drop(&mut self) {
            self.1.inspect(|reason| self.0.abandon(*reason));
        }
    }

    let mut sender = FileSender::new(region)?;
    let mut unfinished = Unfinished(channel.info().clone(), Some(CloseReason::Cut));
    while !sender.is_done() {
        let sent = poll_fn(|cx| sender.poll_send(cx, channel)).await;
        sent.inspect_err(|_| unfinished.1 = Some(CloseReason::Failed))?;
    }
    unfinished.1 = None;
    poll_fn(|cx| Pin::new(&mut *channel).poll_flush(cx)).await
}

/// Sends a region in steps, by `sendfile` if it can and otherwise by copying.
pub(crate) struct FileSender {
    /// What has been neither sent nor read.
    region: FileRegion,
    /// What has been read from the file, and not written yet.
    read: Bytes,
    job: Option<Pin<Box<dyn Future<Output = io::Result<FileStep>> + Send>>>,
    /// The socket for the blocking thread. A job that has not begun does not keep it open.
    duplicate: Option<Arc<Socket>>,
    must_copy: bool,
}

enum FileStep {
    Sent(usize),
    Read(Vec<u8>),
    /// The file cannot be sent as it is.
    MustCopy,
    /// The socket had no room after all.
    Again,
}

impl FileSender {
    pub(crate) fn new(region: FileRegion) -> io::Result<Self> {
        if region.range.start > region.range.end {
            let range = region.range;
            return Err(invalid(format!(
                "the range {range:?} of a file is reversed"
            )));
        }
        Ok(Self {
            region,
            read: Bytes::new(),
            job: None,
            duplicate: None,
            must_copy: !zero_copy::IS_SUPPORTED,
        })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.region.range.is_empty() && self.read.is_empty()
    }

    pub(crate) fn waits_for_disk(&self) -> bool {
        self.job.is_some()
    }

    /// Resolves when the transport has taken some of what is left, of which there must be some.
    pub(crate) fn poll_send<T: Channel + AsyncWrite + Unpin>(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut T,
    ) -> Poll<io::Result<()>> {
        while self.read.is_empty() {
            let step = match (&mut self.job, transport.as_plain_tcp()) {
                (Some(job), _) => ready!(job.as_mut().poll(cx)),
                (None, Some(tcp)) if !self.must_copy => ready!(self.poll_zero_copy(cx, tcp)),
                (None, _) => ready!(self.poll_read(cx)),
            };
            self.job = None;
            match step? {
                FileStep::Sent(count) => {
                    budget::spend_on_bytes(count);
                    return Poll::Ready(self.advance(count));
                }
                FileStep::Read(bytes) => {
                    self.advance(bytes.len())?;
                    self.read = bytes.into();
                }
                FileStep::MustCopy => self.must_copy = true,
                FileStep::Again => {}
            }
        }
        ready!(budget::poll_spend(cx));
        let count = ready!(Pin::new(transport).poll_write(cx, &self.read))?;
        self.read.advance(count);
        Poll::Ready(match count {
            0 => Err(ErrorKind::WriteZero.into()),
            _ => Ok(()),
        })
    }

    fn advance(&mut self, count: usize) -> io::Result<()> {
        let range = &mut self.region.range;
        range.start += count as u64;
        if count == 0 {
            let missing = range.end - range.start;
            let problem = format!("the file has ended {missing} bytes before the end of its range");
            return Err(io::Error::new(ErrorKind::UnexpectedEof, problem));
        }
        Ok(())
    }

    /// The file, the offset, and a length of at most `most`.
    fn next(&self, most: usize) -> (Arc<File>, u64, usize) {
        let FileRegion { file, range, .. } = &self.region;
        let len = (range.end - range.start).min(most as u64);
        (file.clone(), range.start, len as usize)
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<FileStep>> {
        let (file, offset, len) = self.next(READ_AT_ONCE);
        let read = move || {
            let mut bytes = vec![0; len];
            let count = zero_copy::read_at(&file, &mut bytes, offset)?;
            bytes.truncate(count);
            Ok(FileStep::Read(bytes))
        };
        if self.region.on_loop {
            budget::spend_on_bytes(len);
            return Poll::Ready(read());
        }
        self.poll_new_job(cx, read)
    }

    fn poll_zero_copy(
        &mut self,
        cx: &mut Context<'_>,
        tcp: PlainTcp<'_>,
    ) -> Poll<io::Result<FileStep>> {
        let (tcp, info) = (tcp.0, tcp.0.info().clone());
        let send = move |socket: SockRef<'_>, (file, offset, len): (Arc<File>, u64, usize)| {
            let count = match zero_copy::send_file(socket, &file, offset, len) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    return Ok(FileStep::MustCopy);
                }
                sent => sent.map_err(|error| info.note_error(error))?,
            };
            info.note_spliced(count);
            Ok(FileStep::Sent(count))
        };
        if self.region.on_loop {
            return tcp.poll_send_directly(cx, |socket| send(socket, self.next(SENT_ON_LOOP)));
        }
        ready!(tcp.poll_send_directly(cx, zero_copy::check_room))?;
        let socket = match &self.duplicate {
            Some(socket) => socket.clone(),
            None => match SockRef::from(tcp.source().get_ref()).try_clone() {
                Ok(socket) => self.duplicate.insert(Arc::new(socket)).clone(),
                // A copy needs no descriptor.
                Err(_) => return Poll::Ready(Ok(FileStep::MustCopy)),
            },
        };
        let part = self.next(SENT_OFF_LOOP);
        let socket = Arc::downgrade(&socket);
        self.poll_new_job(cx, move || {
            match socket.upgrade().map(|it| send(SockRef::from(&*it), part)) {
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Ok(FileStep::Again),
                step => step.unwrap_or(Ok(FileStep::Again)),
            }
        })
    }

    fn poll_new_job(
        &mut self,
        cx: &mut Context<'_>,
        job: impl FnOnce() -> io::Result<FileStep> + Send + 'static,
    ) -> Poll<io::Result<FileStep>> {
        self.job.insert(Box::pin(unblock(job))).as_mut().poll(cx)
    }
}
