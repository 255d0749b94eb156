//! How a task learns that it should finish.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::FusedFuture;

use super::scope::Scope;
use crate::event_loop::{LatchWait, budget, local};

/// Resolves when the group of the loop that polls it begins to shut down.
///
/// Called in a server's child handler, it also resolves when that
/// [server alone](crate::Server::shutdown_gracefully) does. To pass that on to another task, call
/// it in the handler and move the future there. To stop waiting for something else at that
/// moment, use [`until_shutdown`](crate::until_shutdown).
///
/// ```
/// let group = loopgroup::EventLoopGroup::new(1)?;
/// let task = group.spawn(async {
///     loopgroup::shutting_down().await;
///     "saved everything"
/// });
/// loopgroup::block_on(group.shutdown_gracefully());
/// assert_eq!(loopgroup::block_on(task)?, "saved everything");
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// The future panics if it is first polled on a thread that runs no loop.
pub fn shutting_down() -> ShuttingDown {
    let wait = Scope::current().map(|scope| scope.shutting_down.wait());
    ShuttingDown {
        wait,
        put_off: false,
    }
}

/// The future of [`shutting_down`]. Once resolved, it resolves again whenever it is polled.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct ShuttingDown {
    wait: Option<LatchWait>,
    put_off: bool,
}

impl ShuttingDown {
    /// Whether the shutdown has begun.
    ///
    /// # Panics
    ///
    /// Panics if this is its first use and the calling thread runs no loop.
    #[inline]
    pub fn has_begun(&mut self) -> bool {
        self.bind().is_set()
    }

    #[inline]
    fn bind(&mut self) -> &mut LatchWait {
        self.wait.get_or_insert_with(of_current_group)
    }

    /// Binds it now.
    pub(crate) fn into_wait(self) -> LatchWait {
        self.wait.unwrap_or_else(of_current_group)
    }
}

fn of_current_group() -> LatchWait {
    let local = local::require("`shutting_down`");
    local.handle.shutting_down().wait()
}

impl Future for ShuttingDown {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.bind().poll_set(cx.waker()));
        // A task that keeps asking must still yield. But it is put off only once in a row, or a
        // busy channel that is polled first could use up the budget every time.
        self.put_off = !self.put_off && budget::poll_spend(cx).is_pending();
        if self.put_off {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}

/// It may always be polled again, so a `select!` in a loop takes its branch every time.
impl FusedFuture for ShuttingDown {
    fn is_terminated(&self) -> bool {
        false
    }
}
