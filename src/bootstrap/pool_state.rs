//! A pool's books: who holds a permit, who waits for one, and which connections lie idle.
//!
//! Each destination hands out permits, first come first served. A permit's holder takes an idle
//! connection, or makes one if there is none. So a failed or abandoned attempt only passes its permit on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::hash::Hash;
use std::io;
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::reusable::Reusable;
use crate::event_loop::{EventLoop, local};
use crate::task::AbortOnDropHandle;
use crate::{panic, time};

pub(super) type Connect<K, C> = Box<dyn Fn(K) -> Pin<Box<dyn Future<Output = io::Result<C>>>>>;

pub(super) struct PoolState<K, C> {
    pub(super) connect: Connect<K, C>,
    pub(super) event_loop: EventLoop,
    pub(super) limits: PoolLimits,
    /// Only those with a permit, a waiter or an idle connection.
    pub(super) destinations: RefCell<HashMap<K, Destination<C>>>,
    /// Numbers the waiters and the idle connections, in order.
    pub(super) serial: Cell<u64>,
    pub(super) metrics: RefCell<PoolMetrics>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PoolLimits {
    pub(super) connections: usize,
    pub(super) waiters: usize,
    pub(super) acquire: Duration,
    pub(super) idle: Duration,
    pub(super) age: Duration,
}

pub(super) struct Destination<C> {
    pub(super) permits: usize,
    /// A waiter that is no longer here has been given a permit.
    pub(super) waiters: BTreeMap<u64, Option<Waker>>,
    pub(super) idle: BTreeMap<u64, IdleConnection<C>>,
}

pub(super) struct IdleConnection<C> {
    pub(super) connection: C,
    pub(super) born: Instant,
    pub(super) expires: Instant,
    pub(super) _watcher: AbortOnDropHandle<()>,
    pub(super) _counted: IdleCount,
}

/// One of a loop's `pooled_idle`.
pub(super) struct IdleCount(pub(super) EventLoop);

impl Drop for IdleCount {
    fn drop(&mut self) {
        self.0.shared.counters.pooled_idle.decrement();
    }
}

/// What a [`Pool`](crate::Pool) has done so far and holds now, over all its destinations.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PoolMetrics {
    /// Connections that lie idle.
    pub idle: u64,
    /// Callers that hold a lease, or have their turn and are getting one.
    pub in_use: u64,
    /// Callers that wait for one.
    pub waiting: u64,
    /// Connections made so far.
    pub connected: u64,
    /// Leases so far of a connection that had been used before.
    pub reused: u64,
    /// Calls so far that got none: for a failed connect, the timeout or the limit on waiters.
    pub failed: u64,
}

impl<K: Hash + Eq + Clone, C> PoolState<K, C> {
    /// Runs `change` on a destination, which exists only while it holds something.
    pub(super) fn at<R>(&self, key: &K, change: impl FnOnce(&mut Destination<C>) -> R) -> R {
        let mut destinations = self.destinations.borrow_mut();
        let destination = match destinations.get_mut(key) {
            Some(destination) => destination,
            None => destinations.entry(key.clone()).or_insert(Destination {
                permits: 0,
                waiters: BTreeMap::new(),
                idle: BTreeMap::new(),
            }),
        };
        let result = change(destination);
        if destination.permits == 0 && destination.idle.is_empty() {
            destinations.remove(key);
        }
        result
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.serial.replace(self.serial.get() + 1)
    }
}

/// Closes the idle connections oldest first, since a map's order would keep a simulation from repeating.
impl<K, C> Drop for PoolState<K, C> {
    fn drop(&mut self) {
        let idle = self
            .destinations
            .take()
            .into_values()
            .flat_map(|it| it.idle);
        drop(BTreeMap::from_iter(idle));
    }
}

/// Drops an idle connection when it breaks or expires, or when a shutdown begins.
pub(super) async fn watch<K, C>(pool: Weak<PoolState<K, C>>, key: K, serial: u64, expires: Instant)
where
    K: Hash + Eq + Clone,
    C: Reusable,
{
    let mut shutting_down = local::require("a `Pool`").handle.shutting_down().wait();
    let mut expiry = pin!(time::sleep_until(expires));
    poll_fn(|cx| {
        let Some(pool) = pool.upgrade() else {
            return Poll::Ready(());
        };
        // It is taken out meanwhile, since the user's code may use the pool.
        let Some(mut idle) = pool.at(&key, |it| it.idle.remove(&serial)) else {
            return Poll::Ready(());
        };
        let is_over = shutting_down.poll_set(cx.waker()).is_ready()
            || expiry.as_mut().poll(cx).is_ready()
            || idle.connection.poll_broken(cx).is_ready();
        if is_over {
            return Poll::Ready(());
        }
        pool.at(&key, |it| it.idle.insert(serial, idle));
        Poll::Pending
    })
    .await;
}

/// The right to one connection to a destination, or a place in the line for that.
pub(super) struct PoolPermit<K: Hash + Eq + Clone, C> {
    pub(super) pool: Rc<PoolState<K, C>>,
    pub(super) key: K,
    serial: u64,
}

impl<K: Hash + Eq + Clone, C> PoolPermit<K, C> {
    pub(super) fn ask(pool: &Rc<PoolState<K, C>>, key: K) -> io::Result<Self> {
        let (limits, serial) = (pool.limits, pool.next_serial());
        pool.at(&key, |destination| {
            if destination.permits < limits.connections {
                destination.permits += 1;
            } else if destination.waiters.len() < limits.waiters {
                destination.waiters.insert(serial, None);
            } else {
                let PoolLimits { connections, waiters, .. } = limits;
                let problem = format!(
                    "the pool's {connections} connections to a destination are in use, and {waiters} callers wait"
                );
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, problem));
            }
            Ok(())
        })?;
        let pool = pool.clone();
        Ok(Self { pool, key, serial })
    }

    pub(super) fn poll_granted(&mut self, cx: &Context<'_>) -> Poll<()> {
        (self.pool).at(&self.key, |it| match it.waiters.get_mut(&self.serial) {
            Some(waker) => {
                *waker = Some(cx.waker().clone());
                Poll::Pending
            }
            None => Poll::Ready(()),
        })
    }
}

impl<K: Hash + Eq + Clone, C> Drop for PoolPermit<K, C> {
    fn drop(&mut self) {
        let next = self.pool.at(&self.key, |destination| {
            if destination.waiters.remove(&self.serial).is_some() {
                return None;
            }
            let next = destination.waiters.pop_first();
            destination.permits -= usize::from(next.is_none());
            next?.1
        });
        next.into_iter().for_each(panic::wake);
    }
}
