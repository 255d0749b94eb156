//! A pool's idle connections, and the tasks that drop them when they break or expire.

use std::future::poll_fn;
use std::hash::Hash;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_io::AsyncRead;

use super::state::{Destination, IdleConnection, PoolState, Pooled};
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::net::Channel;
use crate::time;

/// The longest that a connection lies idle unwatched. A busy pool hands it out again sooner, and so
/// spares it a task, a timer and a second waker.
const WATCH_DELAY: Duration = Duration::from_millis(10);

/// A connection that can tell a [`Pool`](crate::Pool) when it is no longer fit for a request.
///
/// Every stream [channel](Channel) is one, and so is a [`Framed`](crate::pipeline::Framed) over one. A type
/// of your own can ask the stream that it holds:
///
/// ```
/// use loopgroup::{Reusable, net::TcpChannel};
/// use std::task::{Context, Poll};
///
/// struct Session(TcpChannel);
///
/// impl Reusable for Session {
///     fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
///         self.0.poll_broken(cx)
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "implement `Reusable` for a type of your own that holds the connection"
)]
pub trait Reusable: 'static {
    /// Resolves once the connection, which lies idle, has closed or failed, or has been sent
    /// something that no request asked for.
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

impl<S: Channel + AsyncRead + Unpin + 'static> Reusable for S {
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(self).poll_read(cx, &mut [0]).map(drop)
    }
}

/// Adds a connection to its destination's idle ones.
pub(super) fn keep<K: Hash + Eq + Clone + 'static, C: Reusable>(
    pool: &Rc<PoolState<K, C>>,
    destination: &Rc<Destination<K, C>>,
    pooled: Pooled<C>,
) {
    let expires = after(time::now(), pooled.shorten(pool.limits.idle))
        .min(after(pooled.born, pooled.shorten(pool.limits.age)));
    let idle = IdleConnection {
        pooled,
        expires,
        watcher: None,
    };
    pool.update(destination, |it| it.idle.insert(pool.next_serial(), idle));
    let starter = &destination.watch_starter;
    let running = starter.take().filter(|task| !task.is_finished());
    starter.set(running.or_else(|| {
        let start = start_watching(Rc::downgrade(pool), Rc::downgrade(destination));
        Some(pool.spawn("a pool's next watch", start).abort_on_drop())
    }));
}

/// Gives each of a destination's idle connections a watcher, after the delay or at a shutdown.
async fn start_watching<K, C>(pool: Weak<PoolState<K, C>>, destination: Weak<Destination<K, C>>)
where
    K: Hash + Eq + Clone + 'static,
    C: Reusable,
{
    let shutting_down = local::require("a `Pool`").handle.notices().tasks.wait();
    let _ = time::timeout(WATCH_DELAY, shutting_down).await;
    let Some((spawner, held)) = pool.upgrade().zip(destination.upgrade()) else {
        return;
    };
    let idle = &mut held.state.borrow_mut().idle;
    let newest_first = idle.iter_mut().rev();
    for (&serial, idle) in newest_first.take_while(|(_, it)| it.watcher.is_none()) {
        let watched = watch(pool.clone(), destination.clone(), serial, idle.expires);
        let watcher = spawner.spawn("an idle pooled connection", watched);
        idle.watcher = Some(watcher.abort_on_drop());
    }
}

/// Drops an idle connection when it breaks or expires, or when a shutdown tells the tasks.
async fn watch<K, C>(
    pool: Weak<PoolState<K, C>>,
    destination: Weak<Destination<K, C>>,
    serial: u64,
    expires: Instant,
) where
    K: Hash + Eq + Clone,
    C: Reusable,
{
    let mut shutting_down = local::require("a `Pool`").handle.notices().tasks.wait();
    let mut expiry = pin!(time::sleep_until(expires));
    poll_fn(|cx| {
        let Some((pool, destination)) = pool.upgrade().zip(destination.upgrade()) else {
            return Poll::Ready(());
        };
        // The connection is taken out while it is asked, since the user's code may use the pool.
        if let Some(mut idle) = pool.update(&destination, |it| it.idle.remove(&serial))
            && shutting_down.poll_set(cx.waker()).is_pending()
            && expiry.as_mut().poll(cx).is_pending()
            && idle.pooled.connection.poll_broken(cx).is_pending()
        {
            pool.update(&destination, |it| it.idle.insert(serial, idle));
            return Poll::Pending;
        }
        pool.remove_if_unused(&destination);
        Poll::Ready(())
    })
    .await;
}
