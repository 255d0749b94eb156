//! Running a future until a shutdown begins.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::shutting_down::{ShuttingDown, shutting_down};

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

impl ShuttingDown {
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
}
