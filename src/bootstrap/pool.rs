//! One loop's connections to other servers, kept for the next request.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::pool_state::{
    Connect, IdleConnection, IdleCount, PoolLimits, PoolMetrics, PoolPermit, PoolState, watch,
};
use super::reusable::Reusable;
use crate::event_loop::clock::after;
use crate::event_loop::{TaskInfo, budget, local};
use crate::io_error::timed_out;
use crate::task::NewTask;
use crate::time;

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
/// An idle connection is watched, and dropped when it [breaks](Reusable), at its timeout or age, or
/// when the loop's group begins to shut down. During that shutdown, work in hand can still acquire.
/// A server may close a connection while a request is on its way, which no pool can know: if the
/// lease [is reused](Lease::is_reused) and the request is safe to repeat, try again.
pub struct Pool<K, C>(Rc<PoolState<K, C>>);

/// The limits of a [`Pool`], from [`Pool::builder`]. By default the only one is an idle timeout of a minute.
#[must_use = "a builder does nothing until it builds"]
pub struct PoolBuilder<K, C> {
    connect: Connect<K, C>,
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
    pub fn acquire_timeout(mut self, timeout: Duration) -> Self {
        assert!(
            !timeout.is_zero(),
            "a pool's acquire_timeout is zero: it must be at least 1ns"
        );
        self.limits.acquire = timeout;
        self
    }

    /// How long a connection is kept unused. Set it below the server's own. With zero, none is reused.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.limits.idle = timeout;
        self
    }

    /// How long after it was made a connection is still handed out. A lease is never cut.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.limits.age = age;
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
        Pool(Rc::new(PoolState {
            connect: self.connect,
            event_loop: local::require("a `Pool`").handle.clone(),
            limits: self.limits,
            destinations: RefCell::default(),
            serial: Cell::new(0),
            metrics: RefCell::default(),
        }))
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
                connections: usize::MAX,
                waiters: usize::MAX,
                acquire: Duration::MAX,
                idle: Duration::from_secs(60),
                age: Duration::MAX,
            },
        }
    }

    /// Leases the connection to `destination` that was used last, or else a new one.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does, with `TimedOut` at the acquire timeout, and with `ResourceBusy` if too
    /// many wait already.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops a connect that is under way, and gives its turn to the next caller.
    pub async fn acquire(&self, destination: impl Into<K>) -> io::Result<Lease<K, C>> {
        let limit = self.0.limits.acquire;
        let lease = time::timeout(limit, self.lease(destination.into())).await;
        let lease = lease.unwrap_or_else(|_| {
            Err(timed_out(format!(
                "the pool had no connection within {limit:?}"
            )))
        });
        let mut metrics = self.0.metrics.borrow_mut();
        match &lease {
            Ok(lease) if lease.is_reused => metrics.reused += 1,
            Ok(_) => metrics.connected += 1,
            Err(_) => metrics.failed += 1,
        }
        lease
    }

    async fn lease(&self, key: K) -> io::Result<Lease<K, C>> {
        let mut permit = PoolPermit::ask(&self.0, key)?;
        poll_fn(|cx| permit.poll_granted(cx)).await;
        if self.0.at(&permit.key, |it| !it.idle.is_empty()) {
            // So that the loop has heard of what has arrived until now.
            local::next_turn().await;
        }
        while let Some((_, mut idle)) = self.0.at(&permit.key, |it| it.idle.pop_last()) {
            // A read that is put off for the task's budget would pass for a quiet connection.
            let check = |cx: &mut Context<'_>| {
                std::task::ready!(budget::poll_tokio_has_some(cx));
                Poll::Ready(budget::apart(|| idle.connection.poll_broken(cx)).0)
            };
            if time::now() < idle.expires && poll_fn(check).await.is_pending() {
                return Ok(permit.lease(idle.connection, idle.born, true));
            }
        }
        let connection = (self.0.connect)(permit.key.clone()).await?;
        Ok(permit.lease(connection, time::now(), false))
    }

    /// Reads the pool's counters.
    pub fn metrics(&self) -> PoolMetrics {
        let mut metrics = self.0.metrics.borrow().clone();
        for destination in self.0.destinations.borrow().values() {
            metrics.idle += destination.idle.len() as u64;
            metrics.in_use += destination.permits as u64;
            metrics.waiting += destination.waiters.len() as u64;
        }
        metrics
    }
}

impl<K: Hash + Eq + Clone, C> PoolPermit<K, C> {
    fn lease(self, connection: C, born: Instant, is_reused: bool) -> Lease<K, C> {
        Lease {
            connection,
            born,
            is_reused,
            permit: self,
        }
    }
}

/// A connection from a [`Pool`]. Dropping it closes the connection, since an exchange may be half
/// done. [`release`](Self::release) gives it back. For a wrapper that takes a stream, lend it as `&mut *lease`.
#[must_use = "dropping a lease closes its connection"]
pub struct Lease<K: Hash + Eq + Clone, C> {
    /// It is closed before the permit lets another be made.
    connection: C,
    born: Instant,
    is_reused: bool,
    permit: PoolPermit<K, C>,
}

impl<K: Hash + Eq + Clone + 'static, C: Reusable> Lease<K, C> {
    /// Whether the connection has been leased before.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Gives the connection back, for the next request. Call it only between exchanges. If the
    /// pool's loop has ended, the connection is closed.
    pub fn release(self) {
        let PoolPermit { pool, key, .. } = &self.permit;
        if !pool.event_loop.in_event_loop() {
            return;
        }
        let (limits, serial) = (pool.limits, pool.next_serial());
        let expires = after(time::now(), limits.idle).min(after(self.born, limits.age));
        let info = TaskInfo::here().named("an idle pooled connection");
        let watcher = NewTask::runtime(info.in_background());
        let watched = watch(Rc::downgrade(pool), key.clone(), serial, expires);
        pool.event_loop.shared.counters.pooled_idle.increment();
        let idle = IdleConnection {
            connection: self.connection,
            born: self.born,
            expires,
            _counted: IdleCount(pool.event_loop.clone()),
            _watcher: watcher
                .spawn_local(&pool.event_loop, watched)
                .abort_on_drop(),
        };
        pool.at(key, |it| it.idle.insert(serial, idle));
    }

    /// Takes the connection out of the pool and its limit, as for a tunnel.
    pub fn into_inner(self) -> C {
        self.connection
    }
}

impl<K: Hash + Eq + Clone, C> Deref for Lease<K, C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.connection
    }
}

impl<K: Hash + Eq + Clone, C> DerefMut for Lease<K, C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.connection
    }
}

impl<K: Hash + Eq + Clone, C: fmt::Debug> fmt::Debug for Lease<K, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.connection).finish()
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
