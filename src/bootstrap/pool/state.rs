//! What a pool, its leases and its tasks share: the destinations, their permits, and the counters.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use crate::event_loop::{Counter, EventLoop, Latch, TaskInfo, local};
use crate::sys::Serial;
use crate::task::{AbortOnDropHandle, JoinHandle, NewTask};
use crate::{panic, time};

pub(super) type Connecting<C> = Pin<Box<dyn Future<Output = io::Result<C>>>>;

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLimits {
    pub(super) connections: usize,
    pub(super) waiters: usize,
    pub(super) acquire: Duration,
    pub(super) idle: Duration,
    pub(super) age: Duration,
}

pub(super) struct PoolState<K, C> {
    pub(super) connect: Box<dyn Fn(K) -> Connecting<C>>,
    pub(super) event_loop: EventLoop,
    pub(super) limits: PoolLimits,
    /// Only those that have a caller, a lease or an idle connection.
    destinations: RefCell<HashMap<K, Rc<Destination<K, C>>>>,
    /// Numbers the callers and the idle connections, in order.
    serial: Cell<u64>,
    pub(super) counters: Arc<PoolCounters>,
    /// Ends the connects that go on in the background.
    pub(super) dropped: Arc<Latch>,
}

pub(super) struct Destination<K, C> {
    pub(super) key: K,
    pub(super) state: RefCell<DestinationState<C>>,
    /// The task that runs `start_watching`.
    pub(super) watch_starter: Cell<Option<AbortOnDropHandle<()>>>,
}

/// A caller that is in neither of the two queues has been granted its permit.
pub(super) struct DestinationState<C> {
    permits: usize,
    waiters: BTreeMap<u64, Option<Waker>>,
    /// Callers that are connecting, and wait for a second permit that comes with an idle connection.
    connecting: BTreeMap<u64, Option<Waker>>,
    pub(super) idle: BTreeMap<u64, IdleConnection<C>>,
}

impl<C> DestinationState<C> {
    /// How many connections are idle, how many are in use, and how many callers wait.
    fn sizes(&self) -> [u64; 3] {
        [self.idle.len(), self.permits, self.waiters.len()].map(|size| size as u64)
    }
}

pub(super) struct Pooled<C> {
    pub(super) connection: C,
    pub(super) born: Instant,
    /// Counts the connections of all pools, so that those of different loops expire apart too.
    number: u64,
}

impl<C> Pooled<C> {
    /// Takes up to a tenth off `limit`. Steps of the golden ratio spread any run of numbers evenly.
    pub(super) fn shorten(&self, limit: Duration) -> Duration {
        let fraction = (self.number.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as u32;
        limit - limit / (10 << 16) * fraction
    }
}

pub(super) struct IdleConnection<C> {
    pub(super) pooled: Pooled<C>,
    pub(super) expires: Instant,
    /// Only the newest of a destination's connections have none.
    pub(super) watcher: Option<AbortOnDropHandle<()>>,
}

impl<K: Hash + Eq + Clone, C> PoolState<K, C> {
    /// Finds or makes a destination. Whoever holds it must end with [`remove_if_unused`](Self::remove_if_unused).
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
    pub(super) fn remove_if_unused(&self, destination: &Rc<Destination<K, C>>) {
        if Rc::strong_count(destination) == 2 && destination.state.borrow().idle.is_empty() {
            self.destinations.borrow_mut().remove(&destination.key);
        }
    }
}

impl<K, C> PoolState<K, C> {
    #[track_caller]
    pub(super) fn new(connect: Box<dyn Fn(K) -> Connecting<C>>, limits: PoolLimits) -> Rc<Self> {
        Rc::new(Self {
            connect,
            event_loop: local::require("a `Pool`").handle.clone(),
            limits,
            destinations: RefCell::default(),
            serial: Cell::new(0),
            counters: Arc::default(),
            dropped: Arc::default(),
        })
    }

    /// Counts and numbers a connection that has just been made.
    pub(super) fn note_connected(&self, connection: C) -> Pooled<C> {
        static CONNECTIONS: Serial = Serial::new();
        self.counters.connected.add(1);
        Pooled {
            connection,
            born: time::now(),
            number: CONNECTIONS.next(),
        }
    }

    /// Runs `change` on a destination, and keeps the counters in step.
    pub(super) fn update<R>(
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

    pub(super) fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }

    pub(super) fn spawn(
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
        let idle = destinations.flat_map(|from| self.update(&from, |it| mem::take(&mut it.idle)));
        drop(BTreeMap::from_iter(idle));
    }
}

/// The right to one connection to a destination, or a place in a queue for that.
pub(super) struct PoolPermit<K: Hash + Eq + Clone, C> {
    pub(super) pool: Weak<PoolState<K, C>>,
    pub(super) destination: Rc<Destination<K, C>>,
    serial: u64,
}

impl<K: Hash + Eq + Clone, C> PoolPermit<K, C> {
    /// Takes a permit, or else a place in the queue for one.
    pub(super) fn ask(pool: &Rc<PoolState<K, C>>, key: &K) -> io::Result<Self>
    where
        K: fmt::Debug,
    {
        let (connections, waiters) = (pool.limits.connections, pool.limits.waiters);
        let (serial, destination) = (pool.next_serial(), pool.destination(key));
        pool.update(&destination, |destination| {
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
    pub(super) fn ask_for_released(&self, pool: &PoolState<K, C>) -> Self {
        let serial = pool.next_serial();
        pool.update(&self.destination, |it| it.connecting.insert(serial, None));
        let (pool, destination) = (self.pool.clone(), self.destination.clone());
        Self {
            pool,
            destination,
            serial,
        }
    }

    pub(super) fn poll_granted(&self, cx: &Context<'_>) -> Poll<()> {
        let it = &mut *self.destination.state.borrow_mut();
        match (it.waiters.get_mut(&self.serial)).or(it.connecting.get_mut(&self.serial)) {
            Some(waker) => *waker = Some(cx.waker().clone()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }
}

impl<K: Hash + Eq + Clone, C> Drop for PoolPermit<K, C> {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else {
            return;
        };
        let next = pool.update(&self.destination, |it| {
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
        pool.remove_if_unused(&self.destination);
        next.into_iter().for_each(panic::wake);
    }
}

/// A pool's metrics, for any thread to read.
#[derive(Default)]
pub(crate) struct PoolCounters {
    /// The sums of [`DestinationState::sizes`].
    sizes: [Counter; 3],
    connected: Counter,
    pub(super) reused: Counter,
    pub(super) failed: Counter,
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

/// What a [`Pool`](crate::Pool) has done so far and holds now, over all its destinations.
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
