//! One loop's connections to other servers, kept for the next request.
//!
//! Each destination hands out as many permits as it may have connections, first come first served. A
//! permit's holder takes an idle connection, or makes one if there is none. So a failed or abandoned
//! attempt only passes its permit on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use futures_io::AsyncRead;

use crate::event_loop::clock::after;
use crate::event_loop::{Counter, EventLoop, Latch, TaskInfo, budget, local};
use crate::io_error::timed_out;
use crate::net::Channel;
use crate::sys::Serial;
use crate::task::{AbortOnDropHandle, JoinHandle, NewTask};
use crate::{panic, time};

type Connecting<C> = Pin<Box<dyn Future<Output = io::Result<C>>>>;

/// The longest that a connection lies idle unwatched. A busy pool hands it out again sooner, and so
/// spares it a task, a timer and a second waker.
const WATCH_DELAY: Duration = Duration::from_millis(10);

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

/// The limits of a [`Pool`], from [`Pool::builder`]. `usize::MAX` or `Duration::MAX` turns one off.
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

#[derive(Clone, Copy, Debug)]
struct PoolLimits {
    connections: usize,
    waiters: usize,
    acquire: Duration,
    idle: Duration,
    age: Duration,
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
            counters: Arc::default(),
            dropped: Arc::default(),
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
                Some(idle) => Ok(permit.lease(idle, true)),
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
            let (_, mut idle) = self.0.at(from, |it| it.idle.pop_last())?;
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
                return Ok(permit.lease_new(connection?));
            }
            if let Some(idle) = self.take_idle(&permit.destination).await {
                self.finish_in_background(connecting, permit, deadline);
                return Ok(second.lease(idle, true));
            }
        }
    }

    /// Goes on with a connect that its caller no longer needs, and keeps the connection for the next.
    fn finish_in_background(
        &self,
        mut connecting: Connecting<C>,
        permit: PoolPermit<K, C>,
        deadline: Instant,
    ) {
        let mut stops = [
            self.0.dropped.wait(),
            self.0.event_loop.notices().tasks.wait(),
        ];
        let connected = poll_fn(move |cx| {
            match stops
                .iter_mut()
                .any(|stop| stop.poll_set(cx.waker()).is_ready())
            {
                true => Poll::Ready(None),
                false => connecting.as_mut().poll(cx).map(Some),
            }
        });
        self.0.spawn("a pool's spare connect", async move {
            match time::timeout_at(deadline, connected).await {
                Ok(Some(Ok(connection))) => permit.lease_new(connection).release(),
                Ok(Some(Err(error))) => log!(debug, "a pool's spare connect failed: {error}"),
                Ok(None) | Err(_) => {}
            }
        });
    }

    /// Reads the pool's counters.
    pub fn metrics(&self) -> PoolMetrics {
        self.0.counters.read()
    }

    #[cfg(feature = "prometheus")]
    pub(crate) fn counters(&self) -> (&EventLoop, &Arc<PoolCounters>) {
        (&self.0.event_loop, &self.0.counters)
    }
}

/// A pool's metrics, for any thread to read.
#[derive(Default)]
pub(crate) struct PoolCounters {
    /// The sums of [`DestinationState::sizes`].
    sizes: [Counter; 3],
    connected: Counter,
    reused: Counter,
    failed: Counter,
}

impl PoolCounters {
    pub(crate) fn read(&self) -> PoolMetrics {
        let [idle, in_use, waiting] = self.sizes.each_ref().map(Counter::get);
        PoolMetrics {
            idle,
            in_use,
            waiting,
            connected: self.connected.get(),
            reused: self.reused.get(),
            failed: self.failed.get(),
        }
    }
}

/// What a [`Pool`] has done so far and holds now, over all its destinations.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolMetrics {
    /// Connections that lie idle.
    pub idle: u64,
    /// Connections that are leased or being made.
    pub in_use: u64,
    /// Callers that wait for their turn.
    pub waiting: u64,
    /// Connections made so far.
    pub connected: u64,
    /// Leases so far of a connection that had lain idle.
    pub reused: u64,
    /// Calls so far that got none: for a failed connect, the timeout or the limit on waiters.
    pub failed: u64,
}

/// A connection that can tell a [`Pool`] when it is no longer fit for a request.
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

/// A connection from a [`Pool`]. Dropping it closes the connection, since an exchange may be half
/// done. [`release`](Self::release) gives it back. For a wrapper that takes a stream, lend it as `&mut *lease`.
#[must_use = "dropping a lease closes its connection"]
pub struct Lease<K: Hash + Eq + Clone, C> {
    /// It is dropped first, so the connection is closed before the permit lets another be made.
    pooled: Pooled<C>,
    is_reused: bool,
    permit: PoolPermit<K, C>,
}

impl<K: Hash + Eq + Clone + 'static, C: Reusable> Lease<K, C> {
    /// Whether the connection has lain in the pool, and was not made for this lease.
    pub fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Gives the connection back, for the next request. Call it only between exchanges. If the
    /// pool has been dropped or its loop has ended, the connection is closed.
    pub fn release(self) {
        let PoolPermit {
            pool, destination, ..
        } = &self.permit;
        let Some(pool) = pool.upgrade().filter(|it| it.event_loop.in_event_loop()) else {
            return;
        };
        let (pooled, serial) = (self.pooled, pool.next_serial());
        let expires = after(time::now(), pooled.shorten(pool.limits.idle))
            .min(after(pooled.born, pooled.shorten(pool.limits.age)));
        let idle = IdleConnection {
            pooled,
            expires,
            watcher: None,
        };
        pool.at(destination, |it| it.idle.insert(serial, idle));
        let starter = &destination.watch_starter;
        let running = starter.take().filter(|task| !task.is_finished());
        starter.set(running.or_else(|| {
            let start = start_watching(Rc::downgrade(&pool), Rc::downgrade(destination));
            Some(pool.spawn("a pool's next watch", start).abort_on_drop())
        }));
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

struct PoolState<K, C> {
    connect: Box<dyn Fn(K) -> Connecting<C>>,
    event_loop: EventLoop,
    limits: PoolLimits,
    /// Only those that have a caller, a lease or an idle connection.
    destinations: RefCell<HashMap<K, Rc<Destination<K, C>>>>,
    /// Numbers the callers and the idle connections, in order.
    serial: Cell<u64>,
    counters: Arc<PoolCounters>,
    /// Ends the connects that go on in the background.
    dropped: Arc<Latch>,
}

struct Destination<K, C> {
    key: K,
    state: RefCell<DestinationState<C>>,
    /// The task that runs [`start_watching`].
    watch_starter: Cell<Option<AbortOnDropHandle<()>>>,
}

/// A caller that is in neither of the two queues has been granted its permit.
struct DestinationState<C> {
    permits: usize,
    waiters: BTreeMap<u64, Option<Waker>>,
    /// Callers that are connecting, and wait for a second permit that comes with an idle connection.
    connecting: BTreeMap<u64, Option<Waker>>,
    idle: BTreeMap<u64, IdleConnection<C>>,
}

impl<C> DestinationState<C> {
    /// How many connections are idle, how many are in use, and how many callers wait.
    fn sizes(&self) -> [u64; 3] {
        [self.idle.len(), self.permits, self.waiters.len()].map(|size| size as u64)
    }
}

struct Pooled<C> {
    connection: C,
    born: Instant,
    /// Counts the connections of all pools, so that those of different loops expire apart too.
    number: u64,
}

impl<C> Pooled<C> {
    /// Takes up to a tenth off `limit`. Steps of the golden ratio spread any run of numbers evenly.
    fn shorten(&self, limit: Duration) -> Duration {
        let fraction = (self.number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as u32;
        limit - limit / (10 << 16) * fraction
    }
}

struct IdleConnection<C> {
    pooled: Pooled<C>,
    expires: Instant,
    /// Only the newest of a destination's connections have none.
    watcher: Option<AbortOnDropHandle<()>>,
}

impl<K: Hash + Eq + Clone, C> PoolState<K, C> {
    /// Finds or makes a destination. Whoever holds it must end with [`let_go_of`](Self::let_go_of).
    fn destination(&self, key: &K) -> Rc<Destination<K, C>> {
        let mut destinations = self.destinations.borrow_mut();
        if let Some(known) = destinations.get(key) {
            return known.clone();
        }
        let destination = Rc::new(Destination {
            key: key.clone(),
            state: RefCell::new(DestinationState {
                permits: 0,
                waiters: BTreeMap::new(),
                connecting: BTreeMap::new(),
                idle: BTreeMap::new(),
            }),
            watch_starter: Cell::new(None),
        });
        destinations.insert(key.clone(), destination.clone());
        destination
    }

    /// Forgets a destination if it has no idle connection, and no holder but the pool and the caller.
    fn let_go_of(&self, destination: &Rc<Destination<K, C>>) {
        if Rc::strong_count(destination) == 2 && destination.state.borrow().idle.is_empty() {
            self.destinations.borrow_mut().remove(&destination.key);
        }
    }
}

impl<K, C> PoolState<K, C> {
    /// Runs `change` on a destination, and keeps the counters in step.
    fn at<R>(
        &self,
        destination: &Destination<K, C>,
        change: impl FnOnce(&mut DestinationState<C>) -> R,
    ) -> R {
        let mut state = destination.state.borrow_mut();
        let (before, result, after) = (state.sizes(), change(&mut state), state.sizes());
        let growth = |index: usize| after[index].wrapping_sub(before[index]);
        for (index, sum) in self.counters.sizes.iter().enumerate() {
            sum.add(growth(index));
        }
        self.event_loop.shared.counters.pooled_idle.add(growth(0));
        result
    }

    fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    fn spawn(
        &self,
        name: &'static str,
        task: impl Future<Output = ()> + 'static,
    ) -> JoinHandle<()> {
        let info = TaskInfo::here().named(name).in_background();
        NewTask::runtime(info).spawn_local(&self.event_loop, task)
    }
}

impl<K, C> Drop for PoolState<K, C> {
    fn drop(&mut self) {
        self.dropped.set();
        // Oldest first, since a hash map's order would keep a simulation from repeating.
        let destinations = self.destinations.take().into_values();
        let idle = destinations.flat_map(|from| self.at(&from, |it| mem::take(&mut it.idle)));
        drop(BTreeMap::from_iter(idle));
    }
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
    for (&serial, idle) in idle
        .iter_mut()
        .rev()
        .take_while(|(_, it)| it.watcher.is_none())
    {
        let watched = watch(pool.clone(), destination.clone(), serial, idle.expires);
        idle.watcher = Some(
            spawner
                .spawn("an idle pooled connection", watched)
                .abort_on_drop(),
        );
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
        if let Some(mut idle) = pool.at(&destination, |it| it.idle.remove(&serial))
            && shutting_down.poll_set(cx.waker()).is_pending()
            && expiry.as_mut().poll(cx).is_pending()
            && idle.pooled.connection.poll_broken(cx).is_pending()
        {
            pool.at(&destination, |it| it.idle.insert(serial, idle));
            return Poll::Pending;
        }
        pool.let_go_of(&destination);
        Poll::Ready(())
    })
    .await;
}

/// The right to one connection to a destination, or a place in a queue for that.
struct PoolPermit<K: Hash + Eq + Clone, C> {
    pool: Weak<PoolState<K, C>>,
    destination: Rc<Destination<K, C>>,
    serial: u64,
}

impl<K: Hash + Eq + Clone, C> PoolPermit<K, C> {
    fn ask(pool: &Rc<PoolState<K, C>>, key: &K) -> io::Result<Self>
    where
        K: fmt::Debug,
    {
        let PoolLimits {
            connections,
            waiters,
            ..
        } = pool.limits;
        let (serial, destination) = (pool.next_serial(), pool.destination(key));
        pool.at(&destination, |destination| {
            if destination.permits < connections {
                destination.permits += 1;
            } else if destination.waiters.len() < waiters {
                destination.waiters.insert(serial, None);
            } else {
                let problem = format!(
                    "the pool has no room for {key:?}: its max_connections of {connections} are in use, \
                     and its max_waiters of {waiters} callers wait"
                );
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, problem));
            }
            Ok(())
        })?;
        let pool = Rc::downgrade(pool);
        Ok(Self {
            pool,
            destination,
            serial,
        })
    }

    /// Asks for a second permit, which is granted only when a connection lies idle.
    fn ask_for_released(&self, pool: &PoolState<K, C>) -> Self {
        let serial = pool.next_serial();
        pool.at(&self.destination, |it| it.connecting.insert(serial, None));
        let (pool, destination) = (self.pool.clone(), self.destination.clone());
        Self {
            pool,
            destination,
            serial,
        }
    }

    fn poll_granted(&self, cx: &Context<'_>) -> Poll<()> {
        let it = &mut *self.destination.state.borrow_mut();
        match (it.waiters.get_mut(&self.serial)).or(it.connecting.get_mut(&self.serial)) {
            Some(waker) => *waker = Some(cx.waker().clone()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }

    fn lease(self, pooled: Pooled<C>, is_reused: bool) -> Lease<K, C> {
        let permit = self;
        Lease {
            pooled,
            is_reused,
            permit,
        }
    }

    fn lease_new(self, connection: C) -> Lease<K, C> {
        static CONNECTIONS: Serial = Serial::new();
        if let Some(pool) = self.pool.upgrade() {
            pool.counters.connected.add(1);
        }
        let (born, number) = (time::now(), CONNECTIONS.next());
        self.lease(
            Pooled {
                connection,
                born,
                number,
            },
            false,
        )
    }
}

impl<K: Hash + Eq + Clone, C> Drop for PoolPermit<K, C> {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else {
            return;
        };
        let next = pool.at(&self.destination, |it| {
            if (it.waiters.remove(&self.serial))
                .or(it.connecting.remove(&self.serial))
                .is_some()
            {
                return None;
            }
            // Callers that are connecting came before those that wait.
            let next = match it.idle.is_empty() || it.connecting.is_empty() {
                true => it.waiters.pop_first(),
                false => it.connecting.pop_first(),
            };
            it.permits -= usize::from(next.is_none());
            next?.1
        });
        pool.let_go_of(&self.destination);
        next.into_iter().for_each(panic::wake);
    }
}
