//! How a task learns that it should finish.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use futures_core::FusedFuture;
use pin_project_lite::pin_project;

use super::scope::Scope;
use crate::event_loop::{LatchWait, budget, local};

/// Resolves when a [graceful shutdown](crate::EventLoopGroup::shutdown_gracefully) wants this task to finish.
///
/// | The task | Is told |
/// | --- | --- |
/// | A server's handler | As its group or its [server alone](crate::Server::shutdown_gracefully) begins to shut down, or at its turn if that is [paced](crate::GroupBuilder::shutdown_pace) |
/// | Any that a handler has spawned, and any of tokio's on a group | The same, but only by its group |
/// | Any other | Once the group's connections have ended, so that it can work for them until then |
///
/// To pass a handler's notice on to another task, call this in the handler and move the future there.
/// To stop waiting for something else at that moment, use [`until_shutdown`].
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
    let wait = Scope::current().map(|scope| scope.batches.for_caller());
    ShuttingDown {
        wait,
        put_off: false,
    }
}

/// The future of [`shutting_down`]. Once resolved, it resolves again whenever it is polled.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct ShuttingDown {
    /// `None` until the first use, unless this was made in a server's handler.
    wait: Option<LatchWait>,
    /// Whether the last poll yielded although the shutdown had begun.
    put_off: bool,
}

impl ShuttingDown {
    /// Whether the task has been told.
    ///
    /// # Panics
    ///
    /// Panics if this is its first use and the calling thread runs no loop.
    #[inline]
    pub fn has_begun(&mut self) -> bool {
        self.bind().is_set()
    }

    /// As [`until_shutdown`], but it stays registered from one call to the next.
    ///
    /// ```
    /// use futures::{AsyncReadExt, AsyncWriteExt};
    ///
    /// async fn echo(mut channel: loopgroup::net::TcpChannel) -> std::io::Result<()> {
    ///     let (mut shutting_down, mut buf) = (loopgroup::shutting_down(), [0; 1024]);
    ///     while let Some(len @ 1..) = shutting_down.race(channel.read(&mut buf)).await.transpose()? {
    ///         channel.write_all(&buf[..len]).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    ///
    /// Its panics and cancel safety are those of [`until_shutdown`].
    pub async fn race<F: IntoFuture>(&mut self, future: F) -> Option<F::Output> {
        let mut future = pin!(future.into_future());
        poll_fn(|cx| self.poll_race(cx, future.as_mut())).await
    }

    fn poll_race<F: Future>(
        &mut self,
        cx: &mut Context<'_>,
        future: Pin<&mut F>,
    ) -> Poll<Option<F::Output>> {
        if !self.has_begun()
            && let Poll::Ready(output) = future.poll(cx)
        {
            return Poll::Ready(Some(output));
        }
        Pin::new(self).poll(cx).map(|()| None)
    }

    #[inline]
    fn bind(&mut self) -> &mut LatchWait {
        self.wait.get_or_insert_with(of_current_group)
    }

    /// The wait for the shutdown. Outside a server's handler, that of the current loop's group.
    pub(crate) fn into_wait(self) -> LatchWait {
        self.wait.unwrap_or_else(of_current_group)
    }
}

fn of_current_group() -> LatchWait {
    let local = local::require("`shutting_down`");
    local.handle.notices().for_caller()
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

/// Awaits `future`, or gives `None` once [`shutting_down`] resolves.
///
/// The shutdown is looked at first, so a loop around this ends even if its input is always ready.
/// Called in a server's child handler it also hears of that server's own drain, wherever it is
/// then awaited. Under [`block_on`](crate::block_on), whose loop has no graceful shutdown, it just
/// awaits `future`.
///
/// ```
/// use loopgroup::{EventLoopGroup, time, until_shutdown};
/// use std::time::Duration;
///
/// let group = EventLoopGroup::new(1)?;
/// group.spawn(async {
///     let mut ticks = time::interval(Duration::from_secs(60));
///     while until_shutdown(ticks.tick()).await.is_some() {
///         println!("a shutdown does not interrupt this part");
///     }
/// });
/// assert!(loopgroup::block_on(group.shutdown_gracefully()).is_clean());
/// # std::io::Result::Ok(())
/// ```
///
/// Each call that has to wait takes a lock that the whole group shares. To do so once for all of a
/// connection's messages, use [`ShuttingDown::race`].
///
/// # Panics
///
/// The future panics if it is first polled on a thread that runs no loop.
///
/// # Cancel safety
///
/// At the shutdown `future` is left unfinished, so it should be one that is safe to drop.
pub fn until_shutdown<F: IntoFuture>(future: F) -> UntilShutdown<F::IntoFuture> {
    UntilShutdown {
        future: future.into_future(),
        shutting_down: shutting_down(),
    }
}

pin_project! {
    /// The future of [`until_shutdown`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless awaited"]
    pub struct UntilShutdown<F> {
        #[pin]
        future: F,
        shutting_down: ShuttingDown,
    }
}

impl<F: Future> Future for UntilShutdown<F> {
    type Output = Option<F::Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.shutting_down.poll_race(cx, this.future)
    }
}
