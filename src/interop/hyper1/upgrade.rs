//! An upgraded channel, which a task of the user's has and a server's drain can still close.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_io::{AsyncRead, AsyncWrite};

use crate::event_loop::{Cut, cancel};
use crate::net::{Channel, CloseReason};
use crate::panic;
use crate::sync::{Mutex, lock};
use crate::task::Scope;

/// What HTTP can be served on.
pub(super) trait ServedChannel:
    AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static
{
}

impl<C: AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static> ServedChannel for C {}

/// Who waits on an [`UpgradedChannel`].
#[derive(Clone, Copy)]
pub(super) enum Waiting {
    Reader,
    Writer,
    Connection,
}

/// The channel moves here once a request offers an upgrade, so other connections take no lock.
#[derive(Default)]
pub(super) struct UpgradedChannel(Mutex<UpgradeState>);

#[derive(Default)]
struct UpgradeState {
    channel: Option<Box<dyn ServedChannel>>,
    closed: bool,
    /// By [`Waiting`].
    wakers: [Option<Waker>; 3],
}

impl UpgradedChannel {
    /// Polls an operation. The first call brings the channel as `arriving`.
    pub(super) fn poll<T>(
        &self,
        arriving: Option<impl ServedChannel>,
        who: Waiting,
        cx: &mut Context<'_>,
        operation: impl FnOnce(&mut dyn ServedChannel, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut state = lock(&self.0);
        if !state.closed
            && let Some(channel) = arriving
        {
            state.channel = Some(Box::new(channel));
        }
        let Some(channel) = &mut state.channel else {
            let problem = "the connection was closed at its server's shutdown timeout";
            return Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionAborted, problem)));
        };
        let polled = operation(&mut **channel, cx);
        if polled.is_pending() {
            state.wakers[who as usize] = Some(cx.waker().clone());
        }
        polled
    }

    pub(super) fn take(&self) -> Option<Box<dyn ServedChannel>> {
        lock(&self.0).channel.take()
    }

    /// Drops the channel, and then wakes all who wait.
    pub(super) fn close(&self) {
        drop(self.take());
        let mut state = lock(&self.0);
        state.closed = true;
        let (arrived_since, wakers) = (state.channel.take(), std::mem::take(&mut state.wakers));
        drop(state);
        drop(arrived_since);
        wakers.into_iter().flatten().for_each(panic::wake);
    }

    /// Waits for whoever has the upgrade to drop it. If a server's drain cuts this wait short, the
    /// channel is closed. Dropped for any other reason, it leaves the channel alone.
    pub(super) async fn wait_until_dropped(&self) {
        struct CloseIfCut<'a>(&'a UpgradedChannel, Option<Arc<Scope>>);

        impl Drop for CloseIfCut<'_> {
            fn drop(&mut self) {
                let is_cut =
                    |it: &Scope| it.members.is_aborted() || cancel::current_cut() > Cut::Nothing;
                if self.1.as_deref().is_some_and(is_cut) {
                    self.0
                        .take()
                        .inspect(|channel| channel.info().abandon(CloseReason::Cut));
                    self.0.close();
                }
            }
        }

        let _guard = CloseIfCut(self, Scope::current());
        poll_fn(|cx| {
            let mut state = lock(&self.0);
            if state.closed {
                return Poll::Ready(());
            }
            state.wakers[Waiting::Connection as usize] = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }
}
