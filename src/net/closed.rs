//! The future that the `close` methods return.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

/// Resolves when a [server](crate::Server::close), a [pipeline](crate::pipeline::ChannelHandle::close)
/// or a [set of them](crate::pipeline::ChannelSet::close_all) has closed.
///
/// It only waits, so it need not be awaited and may be dropped at any time.
pub struct Closed<T = ()>(Pin<Box<dyn Future<Output = T> + Send + Sync>>);

impl<T> Closed<T> {
    pub(crate) fn when(closed: impl Future<Output = T> + Send + Sync + 'static) -> Self {
        Self(Box::pin(closed))
    }
}

impl<T> Future for Closed<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for Closed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Closed").finish_non_exhaustive()
    }
}
