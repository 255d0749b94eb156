//! The trait by which a protocol reaches the connection under any number of wrappers.

use std::fmt;
use std::future::poll_fn;
use std::io;
use std::net::TcpStream;
use std::pin::Pin;
use std::task::ready;

use futures_io::{AsyncRead, AsyncWrite};

use super::buffers;
use super::info::ChannelInfo;
use super::moving::BareSocket;
use super::stream::StreamSocket;
use crate::event_loop::budget;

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
        cx: &std::task::Context<'_>,
        room: &mut [std::mem::MaybeUninit<u8>],
    ) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        use std::task::Poll;

        match self.0.poll_take_directly(cx, |socket| socket.recv(room)) {
            Poll::Ready(Err(error)) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(0),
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
/// [stall timeout](ChannelInfo::set_write_stall_timeout). For a channel that you have connected, and
/// that has none, that is 60 s.
///
/// # Cancel safety
///
/// Dropping the future drops the channel.
pub async fn close_gracefully<C>(mut channel: C) -> io::Result<()>
where
    C: Channel + AsyncRead + AsyncWrite + Unpin,
{
    let (info, mut has_input_ended) = (channel.info().clone(), false);
    info.prepare_to_await_ending();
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
