//! tokio's I/O traits, and with the `tokio-runtime` feature its runtime too.
//!
//! # tokio on the loops
//!
//! With the `tokio-runtime` feature, `GroupBuilder::with_tokio`, `Runner::with_tokio` and this
//! module's `block_on` give each loop a current-thread runtime that shares its thread. Any crate
//! written for tokio then works there unchanged: its tasks, timers, sockets, signals and processes.
//! This crate's tasks, timers, channels and `shutting_down()` work inside tokio's tasks too.
//!
//! | Subject | On such a loop |
//! | --- | --- |
//! | `tokio::spawn` | The task stays on this loop. A drain cannot tell it from a library's endless tasks. It waits for them all after the loops' own, and drops those that are left once they have been idle for a second, or have run for 3 s with their number not falling. Neither wait is longer than a fifth of the timeout. To have a task waited for however long it takes, start it with [`spawn_local`](crate::task::spawn_local). |
//! | Counting them | [`Metrics::tokio_tasks`](crate::Metrics::tokio_tasks), [`ShutdownReport::dropped_tokio_tasks`](crate::ShutdownReport::dropped_tokio_tasks) and task dumps. A stall in one is reported as in "a task of tokio's". |
//! | `shutting_down()` in one | On a group it resolves with the handlers' own, since a connection may wait for the task. For one server's drain, call it in the handler and move the future in. |
//! | tokio's `spawn_blocking`, `tokio::fs` | Use the runtime's own threads, which leave after a quarter of a second with no job. While there are any, a drain keeps tokio's tasks running for up to a fifth of its timeout, so that one which is writing a file can finish. After it has dropped the tasks it waits for the jobs, for the rest of its time, and reports those that go on as cut. `block_on` waits 15 s for them, and then warns. |
//! | Destructors | Those of a child handler's captures, of `LoopLocal` values and of what the set-up returned run in tokio's context. So do [our blocking jobs](crate::task::spawn_blocking). |
//! | `block_in_place` | Panics with "cannot call `block_in_place` from a `current_thread` runtime", or in older versions "can call blocking only when running on the multi-threaded runtime". Use `spawn_blocking`. |
//! | `Handle::block_on`, `Runtime::block_on` | Panic with "Cannot start a runtime from within a runtime". Use `.await`. |
//! | Paused time | The two clocks are apart. [`time::pause`](crate::time::pause) leaves tokio's timers in real time, and jumps whenever the loop's own tasks wait, even for one of tokio's. |
//!
//! It needs epoll or kqueue. Elsewhere, as on Windows, building the group fails as `Unsupported`.
//!
//! # tokio's I/O traits
//!
//! With the `tokio` feature the stream channels, references to them and their halves implement tokio's
//! `AsyncRead` and `AsyncWrite` themselves. [`Io`] does the same for any other stream.
//!
//! A channel then has both families of traits, so import only one `AsyncReadExt` or `AsyncWriteExt`
//! where you call its methods. Any crate in your build can turn the feature on.
//!
//! ```
//! use loopgroup::net::{TcpChannel, TcpListener};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # loopgroup::block_on(async {
//! let listener = TcpListener::bind("127.0.0.1:0").await?;
//! let mut client = TcpChannel::connect(listener.local_addr()?).await?;
//! client.write_u32(7).await?;
//! assert_eq!(listener.accept().await?.0.read_u32().await?, 7);
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};
use tokio::io::ReadBuf;

use super::adapter::define_io;
#[cfg(unix)]
use crate::net::UnixChannel;
use crate::net::buffers;
use crate::net::{ReadHalf, TcpChannel, WriteHalf};

define_io! {
    /// Gives a `futures` stream, such as a TLS one, tokio's I/O traits. It also works the other
    /// way, and gives a tokio stream those of `futures`. Writes stay vectored, and an operation
    /// that is `Interrupted` is tried again.
    tokio::io::AsyncWrite
}

impl<T: AsyncRead> tokio::io::AsyncRead for Io<T> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_stream(cx, |stream, cx| poll_read(stream, cx, buf))
    }
}

impl<T: tokio::io::AsyncRead> AsyncRead for Io<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buf = ReadBuf::new(buf);
        ready!(self.poll_stream(cx, |stream, cx| stream.poll_read(cx, &mut buf)))?;
        Poll::Ready(Ok(buf.filled().len()))
    }
}

/// Implements tokio's trait through that of `futures`, for a channel.
macro_rules! implement {
    (read $name:ty) => {
        impl tokio::io::AsyncRead for $name {
            #[inline]
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                poll_read(self, cx, buf)
            }
        }
    };

    (write $name:ty) => {
        impl tokio::io::AsyncWrite for $name {
            #[inline]
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
                AsyncWrite::poll_write(self, cx, buf)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                AsyncWrite::poll_write_vectored(self, cx, bufs)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                AsyncWrite::poll_flush(self, cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                AsyncWrite::poll_close(self, cx)
            }
        }
    };

    (channel $name:ident) => {
        implement!(read $name);
        implement!(read &$name);
        implement!(read ReadHalf<$name>);
        implement!(write $name);
        implement!(write &$name);
        implement!(write WriteHalf<$name>);
    };
}

implement!(channel TcpChannel);
#[cfg(unix)]
implement!(channel UnixChannel);

#[inline]
fn poll_read(
    reader: Pin<&mut impl AsyncRead>,
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    if buf.initialized().len() < buf.capacity() {
        return buffers::poll_read(reader, cx, buf.remaining(), |bytes| buf.put_slice(bytes));
    }
    reader
        .poll_read(cx, buf.initialize_unfilled())
        .map_ok(|len| buf.advance(len))
}

/// [`block_on`](crate::block_on), on a loop that [shares its thread with tokio](self#tokio-on-the-loops).
/// In a test it takes the place of `#[tokio::test]`.
///
/// ```
/// use std::time::Duration;
///
/// let answer = loopgroup::interop::tokio1::block_on(async {
///     tokio::time::sleep(Duration::from_millis(1)).await;
///     tokio::spawn(loopgroup::task::spawn_local(async { 42 })).await
/// });
/// assert_eq!(answer??, 42);
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// Panics if the calling thread already runs a loop or a tokio runtime, if the system cannot give it
/// a selector, or if `future` panics.
#[cfg(feature = "tokio-runtime")]
#[track_caller]
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    use crate::event_loop::{TaskInfo, local};

    local::forbid("`block_on`", "`.await` the future instead");
    match crate::task::try_block_on(Some(TaskInfo::for_tokio()), None, future) {
        Ok(output) => output,
        Err(error) => panic!("{error}"),
    }
}
