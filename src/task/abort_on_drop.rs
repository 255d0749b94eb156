//! A handle that takes its task with it.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::id::Id;
use super::join::{AbortHandle, JoinHandle};
use super::join_error::JoinError;

const HELD: &str = "only `detach` takes the handle";

impl<T> JoinHandle<T> {
    /// Turns this into a handle that aborts the task when it is dropped.
    ///
    /// ```
    /// use futures::channel::oneshot;
    ///
    /// # loopgroup::block_on(async {
    /// let (alive, ended) = oneshot::channel::<()>();
    /// let heartbeat = loopgroup::task::spawn_local(async move {
    ///     let _alive = alive;
    ///     std::future::pending::<()>().await
    /// });
    /// drop(heartbeat.abort_on_drop());
    /// assert!(ended.await.is_err());
    /// # });
    /// ```
    pub fn abort_on_drop(self) -> AbortOnDropHandle<T> {
        AbortOnDropHandle(Some(self))
    }
}

/// A [`JoinHandle`] that aborts its task when it is dropped. Made by [`JoinHandle::abort_on_drop`].
///
/// The drop does not wait: the task's own loop drops the future, in a later poll.
///
/// # Panics
///
/// Panics if it is polled again after it has given the task's result.
///
/// # Cancel safety
///
/// Awaiting `&mut handle` is cancel safe. Dropping a future that owns the handle aborts the task.
#[must_use = "dropping the handle aborts the task"]
pub struct AbortOnDropHandle<T>(Option<JoinHandle<T>>);

impl<T> AbortOnDropHandle<T> {
    /// Gives back the plain handle, whose drop lets the task go on.
    pub fn detach(mut self) -> JoinHandle<T> {
        self.0.take().expect(HELD)
    }

    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        self.handle().abort();
    }

    /// As [`JoinHandle::abort_handle`].
    #[must_use]
    pub fn abort_handle(&self) -> AbortHandle {
        self.handle().abort_handle()
    }

    /// As [`JoinHandle::id`].
    #[must_use]
    pub fn id(&self) -> Id {
        self.handle().id()
    }

    /// As [`JoinHandle::is_finished`].
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.handle().is_finished()
    }

    fn handle(&self) -> &JoinHandle<T> {
        self.0.as_ref().expect(HELD)
    }
}

impl<T> Future for AbortOnDropHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(self.0.as_mut().expect(HELD)).poll(cx)
    }
}

impl<T> Drop for AbortOnDropHandle<T> {
    fn drop(&mut self) {
        if let Some(handle) = self.0.take_if(|handle| !handle.is_finished()) {
            handle.abort();
        }
    }
}

impl<T> fmt::Debug for AbortOnDropHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AbortOnDropHandle")
            .field(self.handle())
            .finish()
    }
}
