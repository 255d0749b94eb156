//! One loop's connections to other servers, kept for the next request.
//!
//! Each destination hands out as many permits as it may have connections, first come first served. A
//! permit's holder takes an idle connection, or makes one if there is none. So a failed or abandoned
//! attempt only passes its permit on.
//!
//! This file has the pool, its builder and its leases. [`state`] has what they share: the destinations, the
//! permits and the counters. [`idle`] watches the connections that nobody has leased.

mod idle;
mod state;

use std::future::poll_fn;
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use std::{fmt, io};

pub use idle::Reusable;
#[cfg(feature = "prometheus")]
pub(crate) use state::PoolCounters;
pub use state::PoolMetrics;

use super::latches::until;
use crate::event_loop::clock::after;
use crate::event_loop::{budget, local};
use crate::io_error::timed_out;
use crate::time;
use state::{Connecting, Destination, PoolLimits, PoolPermit, PoolState, Pooled};

/// One loop's connections to other servers, by destination. It takes no lock, and clones share it.
///
/// Give each loop its own, in a [`LoopLocal`](crate::LoopLocal). Its limits are then for each loop.
///
/// ```
/// use futures::{AsyncReadExt, AsyncWriteExt};
/// use loopgroup::{Pool, net::TcpChannel};
/// use std::{io, time::Duration};
///
/// fn new_pool() -> Pool<String, TcpChannel> {
///     Pool::builder(async |addr: String| TcpChannel::connect(addr).await)
///         .max_connections(32)
///         .acquire_timeout(Duration::from_secs(5))
///         .build()
/// }
///
/// async fn ping(pool: &Pool<String, TcpChannel>) -> io::Result<()> {
///     let mut redis = pool.acquire("localhost:6379").await?;
///     redis.write_all(b"PING\r\n").await?;
///     redis.read_exact(&mut [0; 7]).await?;
///     // Only now is it fit for the next request. Dropped any earlier, it is closed.
///     redis.release();
///     Ok(())
/// }
/// ```
///
/// Within 10 ms an idle connection is watched, and dropped when it [breaks](Reusable), at its timeout or age, or
/// once a shutdown of the loop's group is done with its connections. Tasks can still acquire after that.
/// A server may close a connection while a request is on its way, which no pool can know: if the
/// lease [is reused](Lease::is_reused) and the request is safe to repeat, try again.
pub struct Pool<K, C>(Rc<PoolState<K, C>>);

/// The limits of a [`Pool`], from [`Pool::builder`]. `usize::MAX` turns a count off, and `None` a time.
///
/// | Limit | Default |
/// | --- | --- |
/// | [`max_connections`](Self::max_connections) | 1,024 for each destination |
/// | [`max_waiters`](Self::max_waiters) | 100,000 for each destination |
/// | [`acquire_timeout`](Self::acquire_timeout) | 60 s |
/// | [`idle_timeout`](Self::idle_timeout) | 60 s |
/// | [`max_age`](Self::max_age) | None |
///
/// Each connection's idle timeout and age are shortened by up to a tenth, so that those which were
/// made together do not all expire together.
#[must_use = "a builder does nothing until it builds"]
pub struct PoolBuilder<K, C> {
    connect: Box<dyn Fn(K) -> Connecting<C>>,
    limits: PoolLimits,
}

impl<K, C> PoolBuilder<K, C> {
    /// The most connections to one destination, idle ones included. Further callers wait their turn.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn max_connections(mut self, limit: usize) -> Self {
        assert!(
            limit > 0,
            "a pool's max_connections is 0: it must be at least 1"
        );
        self.limits.connections = limit;
        self
    }

    /// The most callers that wait for one destination. Further ones fail with `ResourceBusy`.
    pub fn max_waiters(mut self, limit: usize) -> Self {
        self.limits.waiters = limit;
        self
    }

    /// How long [`acquire`](Pool::acquire) may take, waiting and connecting together.
    ///
    /// # Panics
    ///
    /// Panics if `timeout` is zero.
    #[track_caller]
    pub fn acquire_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into().unwrap_or(Duration::MAX);
        assert!(
            !timeout.is_zero(),
            "a pool's acquire_timeout is zero: it must be at least 1ns"
        );
        self.limits.acquire = timeout;
        self
    }

    /// How long a connection is kept unused. Set it below the server's own. With zero, none is reused.
    pub fn idle_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.limits.idle = timeout.into().unwrap_or(Duration::MAX);
        self
    }

    /// How long after it was made a connection is still handed out. A lease is never cut.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.limits.age = age.into().unwrap_or(Duration::MAX);
        self
    }

    /// Makes the pool, on the current loop.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[must_use]
    #[track_caller]
    pub fn build(self) -> Pool<K, C> {
        Pool(PoolState::new(self.connect, self.limits))
    }
}

impl<K: Hash + Eq + Clone + 'static, C: Reusable> Pool<K, C> {
    /// Begins a pool that makes its connections with `connect`.
    pub fn builder(connect: impl AsyncFn(K) -> io::Result<C> + 'static) -> PoolBuilder<K, C> {
        let connect = Rc::new(connect);
        PoolBuilder {
            connect: Box::new(move |key| {
                let connect = connect.clone();
                Box::pin(async move { connect(key).await })
            }),
            limits: PoolLimits {
                connections: 1024,
                waiters: 100_000,
                acquire: Duration::from_secs(60),
                idle: Duration::from_secs(60),
                age: Duration::MAX,
            },
        }
    }

    /// Leases the connection to `destination` that was used last, or else a new one.
    ///
    /// A connection that is released while the caller's own is being made is taken in its place. That
    /// connect then goes on until the acquire timeout, and leaves its connection in the pool.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does, with `TimedOut` at the acquire timeout, and with `ResourceBusy` if too
    /// many wait already. The last two show the destination, so keep passwords out of its `Debug`.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops a connect that is under way, and gives its turn to the next caller.
    pub async fn acquire(&self, destination: impl Into<K>) -> io::Result<Lease<K, C>>
    where
        K: fmt::Debug,
    {
        let (key, limits) = (destination.into(), &self.0.limits);
        let (deadline, mut has_turn) = (after(time::now(), limits.acquire), false);
        let lease = async {
            let permit = PoolPermit::ask(&self.0, &key)?;
            poll_fn(|cx| permit.poll_granted(cx)).await;
            has_turn = true;
            match self.take_idle(&permit.destination).await {
                Some(idle) => Ok(Lease::new(permit, idle, true)),
                None => self.connect(permit, deadline).await,
            }
        };
        let lease = time::timeout_at(deadline, lease).await.unwrap_or_else(|_| {
            let cause = match has_turn {
                true => "the connect had not finished".to_owned(),
                false => format!("its max_connections of {} were in use", limits.connections),
            };
            Err(timed_out(format!(
                "the pool had no connection to {key:?} within its acquire_timeout of {:?}: {cause}",
                limits.acquire
            )))
        });
        match &lease {
            Ok(lease) => self.0.counters.reused.add(lease.is_reused.into()),
            Err(_) => self.0.counters.failed.add(1),
        }
        lease
    }

    /// Takes the newest idle connection that is still fit, for a caller that holds a permit.
    async fn take_idle(&self, from: &Destination<K, C>) -> Option<Pooled<C>> {
        if !from.state.borrow().idle.is_empty() {
            // The next turn asks the selector, and so learns of a close that has just arrived.
            local::next_turn().await;
        }
        loop {
            let (_, mut idle) = self.0.update(from, |it| it.idle.pop_last())?;
            // A read that is put off for the task's budget would pass for a quiet connection.
            let check = |cx: &mut Context<'_>| {
                ready!(budget::poll_tokio_has_some(cx));
                Poll::Ready(budget::apart(|| idle.pooled.connection.poll_broken(cx)).0)
            };
            if time::now() < idle.expires && poll_fn(check).await.is_pending() {
                return Some(idle.pooled);
            }
        }
    }

    /// Makes a connection, unless one is released first.
    async fn connect(
        &self,
        permit: PoolPermit<K, C>,
        deadline: Instant,
    ) -> io::Result<Lease<K, C>> {
        let mut connecting = (self.0.connect)(permit.destination.key.clone());
        loop {
            let second = permit.ask_for_released(&self.0);
            let connected = poll_fn(|cx| match second.poll_granted(cx) {
                Poll::Ready(()) => Poll::Ready(None),
                Poll::Pending => connecting.as_mut().poll(cx).map(Some),
            });
            if let Some(connection) = connected.await {
                let new = self.0.note_connected(connection?);
                return Ok(Lease::new(permit, new, false));
            }
            if let Some(idle) = self.take_idle(&permit.destination).await {
                self.finish_in_background(connecting, permit, deadline);
                return Ok(Lease::new(second, idle, true));
            }
        }
    }

    /// Goes on with a connect that its caller no longer needs, and keeps the connection for the next.
    fn finish_in_background(
        &self,
        connecting: Connecting<C>,
        permit: PoolPermit<K, C>,
        deadline: Instant,
    ) {
        let dropped = self.0.dropped.wait();
        let shutdown = self.0.event_loop.notices().tasks.wait();
        let connected = until(dropped, until(shutdown, connecting));
        self.0.spawn("a pool's spare connect", async move {
            let Ok(Some(Some(connected))) = time::timeout_at(deadline, connected).await else {
                return;
            };
            match (connected, permit.pool.upgrade()) {
                (Ok(new), Some(pool)) => {
                    Lease::new(permit, pool.note_connected(new), false).release()
                }
                (Ok(_), None) => {}
                (Err(error), _) => log!(debug, "a pool's spare connect failed: {error}"),
            }
        });
    }

    /// Reads the pool's counters.
    pub fn metrics(&self) -> PoolMetrics {
        self.0.counters.read()
    }

    #[cfg(feature = "prometheus")]
    pub(crate) fn counters(&self) -> (&crate::EventLoop, &std::sync::Arc<PoolCounters>) {
        (&self.0.event_loop, &self.0.counters)
    }
}

/// A connection from a [`Pool`]. Dropping it closes the connection, since an exchange may be half
/// done. [`release`](Self::release) gives it back. For a wrapper that takes a stream, lend it as `&mut *lease`.
#[must_use = "dropping a lease closes its connection"]
pub struct Lease<K: Hash + Eq + Clone, C> {
    /// This field is dropped first, so the connection is closed before the permit lets another be made.
    pooled: Pooled<C>,
    is_reused: bool,
    permit: PoolPermit<K, C>,
}

impl<K: Hash + Eq + Clone + 'static, C: Reusable> Lease<K, C> {
    fn new(permit: PoolPermit<K, C>, pooled: Pooled<C>, is_reused: bool) -> Self {
        Self {
            pooled,
            is_reused,
            permit,
        }
    }

    /// Whether the connection has lain in the pool, and was not made for this lease.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Gives the connection back, for the next request. Call it only between exchanges. If the
    /// pool has been dropped or its loop has ended, the connection is closed.
    pub fn release(self) {
        let pool = self.permit.pool.upgrade();
        if let Some(pool) = pool.filter(|it| it.event_loop.in_event_loop()) {
            idle::keep(&pool, &self.permit.destination, self.pooled);
        }
    }

    /// Takes the connection out of the pool and its limit, as for a tunnel.
    pub fn into_inner(self) -> C {
        self.pooled.connection
    }
}

impl<K: Hash + Eq + Clone, C> Deref for Lease<K, C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.pooled.connection
    }
}

impl<K: Hash + Eq + Clone, C> DerefMut for Lease<K, C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.pooled.connection
    }
}

impl<K: Hash + Eq + Clone, C: fmt::Debug> fmt::Debug for Lease<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease")
            .field(&self.pooled.connection)
            .finish()
    }
}

impl<K, C> Clone for Pool<K, C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, C> fmt::Debug for Pool<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.0.limits).finish()
    }
}

impl<K, C> fmt::Debug for PoolBuilder<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoolBuilder").field(&self.limits).finish()
    }
}
