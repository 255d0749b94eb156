//! Channels that are made from other streams. Each file stands alone, except that [`throttled`] waits in the
//! queues of [`rate_limit`]. [`boxed`] is the shortest, and shows what a wrapper has to pass on.

pub(super) mod boxed;
pub(super) mod messages;
pub(super) mod peekable;
pub(super) mod rate_limit;
pub(super) mod throttled;
pub(super) mod with_info;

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
