//! Whether a served connection has work in hand, which hyper does not tell.

use std::io::IoSlice;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use atomic_waker::AtomicWaker;
use bytes::Buf;
use hyper::body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

/// A connection is idle while nothing has a [`Hold`] on it.
#[derive(Default)]
pub(super) struct Activity {
    holds: AtomicUsize,
    /// Only the connection's own task touches this.
    requested: AtomicBool,
    /// Orders a release against the check that follows a registration. Nothing else is published
    /// through `holds`, so its accesses are relaxed.
    watcher: AtomicWaker,
}

impl Activity {
    pub(super) fn hold(self: &Arc<Self>) -> Hold {
        self.holds.fetch_add(1, Ordering::Relaxed);
        Hold(self.clone())
    }

    #[inline]
    pub(super) fn note_request(&self) {
        self.requested.store(true, Ordering::Relaxed);
    }

    /// Whether a request has arrived since the last call.
    pub(super) fn take_request(&self) -> bool {
        self.requested.swap(false, Ordering::Relaxed)
    }

    pub(super) fn poll_idle(&self, cx: &Context<'_>) -> Poll<()> {
        self.watcher.register(cx.waker());
        match self.holds.load(Ordering::Relaxed) {
            0 => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }

    /// Spares the watching task a wake-up from the holds that it is about to release itself.
    pub(super) fn stop_watching(&self) {
        self.watcher.take();
    }
}

pub(super) struct Hold(Arc<Activity>);

impl Hold {
    /// Keeps the connection busy for the rest of its life.
    pub(super) fn keep_forever(&self) {
        self.0.holds.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn over<T>(&self, inner: T) -> Held<T> {
        Held {
            inner,
            hold: self.0.hold(),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.0.holds.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.watcher.wake();
        }
    }
}

pin_project! {
    /// A response body, or a chunk of one, that keeps its connection busy while it exists.
    ///
    /// Chunks count by themselves because HTTP/2 queues them behind flow control, where they can
    /// wait long after their body has ended.
    pub(super) struct Held<T> {
        #[pin]
        inner: T,
        hold: Hold,
    }
}

impl<B: Body> Body for Held<B> {
    type Data = Held<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let this = self.project();
        let frame = ready!(this.inner.poll_frame(cx)?);
        Poll::Ready(frame.map(|frame| Ok(frame.map_data(|chunk| this.hold.over(chunk)))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<B: Buf> Buf for Held<B> {
    fn remaining(&self) -> usize {
        self.inner.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.inner.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.inner.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.inner.advance(count);
    }
}
