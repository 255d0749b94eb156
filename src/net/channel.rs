//! The trait by which a protocol reaches the connection under any number of wrappers.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

use super::buffers;
use super::info::ChannelInfo;
use super::moving::BareSocket;
use super::stream::StreamSocket;
use crate::event_loop::budget;
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;

/// A channel, or a wrapper around one.
///
/// A wrapper only has to reach the channel inside. The connection's ending, stall timeout and counters
/// then hold for pipelines, HTTP and relays that run over the wrapper.
///
/// ```
/// use loopgroup::net::{Channel, ChannelInfo};
///
/// struct Compressed<C>(C);
///
/// impl<C: Channel> Channel for Compressed<C> {
///     fn info(&self) -> &ChannelInfo {
///         self.0.info()
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Channel`",
    note = "implement `Channel` for a wrapper of your own, or put any stream in a `net::WithInfo`"
)]
pub trait Channel {
    /// The channel's id, addresses, loop, attributes and counters.
    fn info(&self) -> &ChannelInfo;

    /// The TCP socket that reads and writes reach unchanged, if there is one. [Files](super::send_file)
    /// and [relays](super::relay) then use it directly, and otherwise they copy.
    ///
    /// A wrapper may pass this on while it changes, counts and holds no bytes in either direction.
    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        None
    }

    /// The socket, if it can leave its loop with nothing lost. Dropping `self` must drop it.
    #[doc(hidden)]
    fn as_bare_socket(&self) -> Option<BareSocket<'_>> {
        self.as_plain_tcp()?.0.bare()
    }
}

/// The socket of a [`TcpChannel`](super::TcpChannel), as [`Channel::as_plain_tcp`] passes it on.
#[derive(Clone, Copy)]
pub struct PlainTcp<'a>(pub(super) &'a StreamSocket<TcpStream>);

impl PlainTcp<'_> {
    /// Receives what the system holds, and returns how much of `room` that has initialised. It is zero if
    /// a read is called for instead, which also tells of EOF or waits.
    #[cfg(feature = "hyper")]
    pub(crate) fn try_receive(
        self,
        cx: &Context<'_>,
        room: &mut [std::mem::MaybeUninit<u8>],
    ) -> io::Result<usize> {
        match self.0.poll_take_directly(cx, |socket| socket.recv(room)) {
            Poll::Ready(Err(error))
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                Ok(0)
            }
            Poll::Ready(received) => received.inspect(|len| budget::spend_on_bytes(*len)),
            Poll::Pending => Ok(0),
        }
    }
}

impl fmt::Debug for PlainTcp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlainTcp").field(self.0.info()).finish()
    }
}

macro_rules! through_pointer {
    ($($pointer:ty),+) => {$(
        impl<C: Channel + ?Sized> Channel for $pointer {
            fn info(&self) -> &ChannelInfo {
                (**self).info()
            }

            fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
                (**self).as_plain_tcp()
            }

            fn as_bare_socket(&self) -> Option<BareSocket<'_>> {
                None
            }
        }
    )+};
}

through_pointer!(&C, &mut C, Box<C>, Pin<&mut C>, Pin<Box<C>>);

/// The methods of a wrapper's `AsyncWrite`, which passes each on to one of its fields.
macro_rules! write_through {
    ($field:tt) => {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write(cx, buf)
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bufs: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write_vectored(cx, bufs)
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_flush(cx)
        }

        fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_close(cx)
        }
    };
}

pub(crate) use write_through;

/// Closes a channel, and waits until its peer has everything that was written.
///
/// A plain drop does the same without the wait, so call this before the loop or the process ends,
/// or to hear the outcome. It also has a wrapper write its last bytes, such as TLS's close_notify.
///
/// ```
/// use futures::AsyncWriteExt;
/// use loopgroup::net::{TcpChannel, close_gracefully};
///
/// async fn upload(mut channel: TcpChannel, data: &[u8]) -> std::io::Result<()> {
///     channel.write_all(data).await?;
///     close_gracefully(channel).await
/// }
/// ```
///
/// # Errors
///
/// Fails if EOF cannot be sent, or if the peer takes no output for the channel's
/// [stall timeout](ChannelInfo::set_write_stall_timeout). With none, that is 60 s.
///
/// # Cancel safety
///
/// Dropping the future drops the channel.
pub async fn close_gracefully<C>(mut channel: C) -> io::Result<()>
where
    C: Channel + AsyncRead + AsyncWrite + Unpin,
{
    let (info, mut has_input_ended) = (channel.info().clone(), false);
    if info.stall_timeout().is_none() {
        info.limit_ending(DEFAULT_STALL_TIMEOUT);
    }
    poll_fn(|cx| {
        let closed = Pin::new(&mut channel).poll_close(cx);
        // A wrapper may have to flush first, and the peer may not read until it has written.
        while closed.is_pending() && !has_input_ended {
            ready!(budget::poll_spend(cx));
            has_input_ended = !matches!(ready!(buffers::poll_discard(&mut channel, cx)), Ok(1..));
        }
        closed
    })
    .await?;
    drop(channel);
    info.ending().await
}

/// Any stream as a [`Channel`], for a pipeline, a relay or HTTP to run over.
///
/// If the stream is another crate's wrapper around a channel, give it a clone of that channel's info,
/// and all of the connection's guarantees hold. Otherwise give it a [new](ChannelInfo::new) one: it then
/// has counters and a stall timeout too, and ends as the stream itself does when it is dropped.
///
/// ```
/// use futures::io::BufReader;
/// use loopgroup::net::{Channel, TcpChannel, WithInfo};
///
/// fn buffered(channel: TcpChannel) -> WithInfo<BufReader<TcpChannel>> {
///     let info = channel.info().clone();
///     WithInfo::new(BufReader::new(channel), info)
/// }
/// ```
#[derive(Debug)]
pub struct WithInfo<S> {
    stream: S,
    info: ChannelInfo,
    /// False if a channel beneath the stream keeps the counters and the stall deadline.
    tracks: bool,
}

impl<S> WithInfo<S> {
    /// Joins `stream` and `info`.
    pub fn new(stream: S, info: ChannelInfo) -> Self {
        let tracks = info.begin_tracking();
        Self {
            stream,
            info,
            tracks,
        }
    }

    /// The stream.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    /// The stream.
    pub fn into_inner(self) -> S {
        self.stream
    }
}

impl<S: Unpin> WithInfo<S> {
    /// Polls an operation, and gives its result and the info to `track` if this keeps the counters.
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
        track: impl FnOnce(&ChannelInfo, &mut Context<'_>, Poll<io::Result<T>>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if !self.tracks {
            return operation(Pin::new(&mut self.stream), cx);
        }
        if let Poll::Ready(error) = self.info.poll_abandoned(cx.waker()) {
            return Poll::Ready(Err(error));
        }
        let polled = operation(Pin::new(&mut self.stream), cx);
        track(&self.info, cx, polled)
    }
}

impl<S> Channel for WithInfo<S> {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithInfo<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let room = buf.len();
        self.poll(
            cx,
            |stream, cx| stream.poll_read(cx, buf),
            |info, _, read| read.map(|read| info.track_read(room, read)),
        )
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WithInfo<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.info.check_writable()?;
        self.poll(
            cx,
            |stream, cx| stream.poll_write(cx, buf),
            |info, cx, written| info.track_write(cx, buf.len(), written),
        )
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.info.check_writable()?;
        let len = bufs.iter().map(|buf| buf.len()).sum();
        self.poll(
            cx,
            |stream, cx| stream.poll_write_vectored(cx, bufs),
            |info, cx, written| info.track_write(cx, len, written),
        )
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, S::poll_flush, ChannelInfo::track_flush)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.info.check_writable()?;
        self.poll(cx, S::poll_close, ChannelInfo::track_flush)
    }
}
