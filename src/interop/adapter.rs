//! What `hyper1::Io` and `tokio1::Io` have in common, which is all but the other crate's `poll_read`.
//!
//! They cannot be one type: it would implement `AsyncRead` twice, once for each crate's streams.

use std::io;
use std::task::{Context, Poll};

/// Turns `Interrupted` into another try. hyper, tokio and `futures` all take it for a failure.
///
/// The try waits for the task's next poll, so a stream that says so for ever cannot keep the thread.
#[inline]
pub(super) fn retry_interrupted<T>(
    polled: Poll<io::Result<T>>,
    cx: &Context<'_>,
) -> Poll<io::Result<T>> {
    match polled {
        Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::Interrupted => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        polled => polled,
    }
}

/// Defines `Io`, with writing in both directions between `futures` and the trait `$write`.
macro_rules! define_io {
    ($(#[$doc:meta])* $write:path) => {
        pin_project_lite::pin_project! {
            $(#[$doc])*
            #[derive(Debug)]
            pub struct Io<T> {
                #[pin]
                stream: T,
            }
        }

        impl<T> Io<T> {
            /// Wraps `stream`.
            pub fn new(stream: T) -> Self {
                Self { stream }
            }

            /// The stream.
            pub fn get_ref(&self) -> &T {
                &self.stream
            }

            /// The stream.
            pub fn get_mut(&mut self) -> &mut T {
                &mut self.stream
            }

            /// Gives the stream back. Nothing is buffered here, so nothing is lost.
            pub fn into_inner(self) -> T {
                self.stream
            }

            /// Every operation on the stream goes through here.
            #[inline]
            fn poll_stream<R>(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                operation: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
            ) -> Poll<io::Result<R>> {
                $crate::interop::adapter::retry_interrupted(operation(self.project().stream, cx), cx)
            }
        }

        impl<T: $crate::net::Channel> $crate::net::Channel for Io<T> {
            fn info(&self) -> &$crate::net::ChannelInfo {
                self.stream.info()
            }
        }

        impl<T: futures_io::AsyncWrite> $write for Io<T> {
            $crate::interop::adapter::define_io!(@write poll_shutdown => poll_close);

            /// `futures` has no way to ask. A stream that cannot gather writes one slice at a time.
            fn is_write_vectored(&self) -> bool {
                true
            }
        }

        impl<T: $write> futures_io::AsyncWrite for Io<T> {
            $crate::interop::adapter::define_io!(@write poll_close => poll_shutdown);
        }
    };

    (@write $close:ident => $inner_close:ident) => {
        #[inline]
        fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
            self.poll_stream(cx, |stream, cx| stream.poll_write(cx, buf))
        }

        fn poll_write_vectored(
            self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bufs: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            self.poll_stream(cx, |stream, cx| stream.poll_write_vectored(cx, bufs))
        }

        fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_stream(cx, |stream, cx| stream.poll_flush(cx))
        }

        fn $close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            self.poll_stream(cx, |stream, cx| stream.$inner_close(cx))
        }
    };
}

pub(super) use define_io;
