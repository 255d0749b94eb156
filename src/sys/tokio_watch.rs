//! Has tokio's reactor watch a selector, so that one thread can wait for both.

pub(crate) use system::TokioWatch;

#[cfg(all(
    any(
        target_os = "linux",
        target_os = "android",
        target_os = "freebsd",
        target_vendor = "apple"
    ),
    not(mio_unsupported_force_poll_poll)
))]
mod system {
    use std::io;
    use std::os::fd::{AsRawFd, RawFd};
    use std::task::{Context, Poll};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    use crate::sys::selector::Selector;

    /// An epoll or kqueue descriptor is readable while it has events. Drop this before the selector.
    pub(crate) struct TokioWatch(AsyncFd<RawFd>);

    impl TokioWatch {
        pub(crate) fn check_support() -> io::Result<()> {
            Ok(())
        }

        #[allow(
            deprecated,
            reason = "its successor is `unsafe`, and missing from older tokio"
        )]
        pub(crate) fn new(selector: &Selector) -> io::Result<Self> {
            let descriptor = match selector {
                Selector::Mio(selector) => selector.poll.as_raw_fd(),
                #[cfg(all(feature = "io-uring", target_os = "linux"))]
                Selector::Uring(selector) => selector.mio.poll.as_raw_fd(),
                #[cfg(feature = "sim")]
                Selector::Sim(_) => unreachable!("a simulation refuses tokio"),
            };
            AsyncFd::with_interest(descriptor, Interest::READABLE).map(Self)
        }

        /// Resolves once for each batch of events, so the caller must then ask the selector.
        pub(crate) fn poll_events(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            let ready = self.0.poll_read_ready(cx);
            ready.map_ok(|mut guard| guard.clear_ready())
        }
    }
}

#[cfg(not(all(
    any(
        target_os = "linux",
        target_os = "android",
        target_os = "freebsd",
        target_vendor = "apple"
    ),
    not(mio_unsupported_force_poll_poll)
)))]
mod system {
    use std::io;
    use std::task::{Context, Poll};

    use crate::sys::selector::Selector;

    pub(crate) enum TokioWatch {}

    impl TokioWatch {
        pub(crate) fn check_support() -> io::Result<()> {
            Err(unsupported())
        }

        pub(crate) fn new(_: &Selector) -> io::Result<Self> {
            Err(unsupported())
        }

        pub(crate) fn poll_events(&self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            match *self {}
        }
    }

    fn unsupported() -> io::Error {
        let cause = "tokio can share a loop's thread only where the selector is epoll or kqueue";
        io::Error::new(io::ErrorKind::Unsupported, cause)
    }
}
