//! Tasks that finish together, such as all those of one server's connections.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pin_project_lite::pin_project;

use crate::event_loop::cancel::{self, AbortFlag};
use crate::event_loop::{Batches, EventLoop, Notices, TaskInfo, local};
use crate::sync::{Mutex, Ordering, lock};

/// How long a drain waits for a client's request that is probably on its way, unless time is short.
pub(crate) const LAST_MOMENT: Duration = Duration::from_secs(1);

/// Tells its tasks when to finish.
pub(crate) struct Scope {
    /// What `shutting_down()` awaits in the scope's tasks.
    pub(super) batches: Batches,
    pub(crate) members: Arc<ScopeTasks>,
    /// Those of the server's own drain.
    notices: Arc<Notices>,
    /// [`LAST_MOMENT`], or less for a connection whose place other clients are waiting for.
    last_moment: Duration,
    /// The name by which the server knows its connections' tasks.
    pub(crate) task_info: TaskInfo,
}

/// Counts the tasks of one or more scopes on each loop, and can abort them all.
pub(crate) struct ScopeTasks {
    /// The abort flag that the tasks share.
    pub(super) aborted: AbortFlag,
    tally: Mutex<ScopeTally>,
    when_empty: Waker,
}

#[derive(Default)]
struct ScopeTally {
    live: usize,
    /// By the index of the loop.
    loops: Vec<ScopeCounts>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ScopeCounts {
    pub(crate) live: usize,
    /// Tasks that a shutdown dropped unfinished.
    pub(crate) cut: usize,
}

impl Scope {
    pub(crate) fn new(
        batches: Batches,
        members: Arc<ScopeTasks>,
        notices: Arc<Notices>,
        last_moment: Duration,
        task_info: TaskInfo,
    ) -> Arc<Self> {
        Arc::new(Self {
            batches,
            members,
            notices,
            last_moment,
            task_info,
        })
    }

    /// The scope of the task that is being polled.
    pub(crate) fn current() -> Option<Arc<Self>> {
        let mut scope = None;
        swap_current(&mut scope);
        let current = scope.clone();
        swap_current(&mut scope);
        current
    }

    /// Counts a task on `event_loop`, from before it is spawned.
    pub(crate) fn join(self: Arc<Self>, event_loop: &EventLoop) -> Membership {
        let (index, mut tally) = (event_loop.index(), lock(&self.members.tally));
        if tally.loops.len() <= index {
            tally.loops.resize(index + 1, ScopeCounts::default());
        }
        tally.loops[index].live += 1;
        tally.live += 1;
        drop(tally);
        Membership {
            scope: Some(self),
            loop_index: index as u32,
            finished: false,
            reported: true,
        }
    }
}

/// How long a connection that has been told of a shutdown may wait for input that is likely on its way.
#[cfg_attr(
    not(any(
        feature = "hyper",
        feature = "quinn",
        feature = "rustls",
        feature = "websocket"
    )),
    expect(dead_code)
)]
pub(crate) fn last_moment() -> Duration {
    let scope = Scope::current();
    let of_server = scope.as_ref().and_then(|scope| scope.notices.deadline());
    let of_group = local::with(|local| local.handle.notices().deadline()).flatten();
    let deadlines = of_server.into_iter().chain(of_group);
    let shares = deadlines.map(|at| at.saturating_duration_since(crate::sys::now()) / 4);
    shares.fold(scope.map_or(LAST_MOMENT, |it| it.last_moment), Ord::min)
}

impl ScopeTasks {
    /// `when_empty` is woken whenever the last task ends.
    pub(crate) fn new(when_empty: Waker) -> Arc<Self> {
        Arc::new(Self {
            aborted: AbortFlag::default(),
            tally: Mutex::default(),
            when_empty,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.tally).live == 0
    }

    #[cfg(feature = "hyper")]
    pub(crate) fn is_aborted(&self) -> bool {
        self.aborted.load(Ordering::Relaxed) // Pairs with `abort`, through its wake-ups.
    }

    pub(crate) fn counts_on(&self, event_loop: &EventLoop) -> ScopeCounts {
        let counts = lock(&self.tally).loops.get(event_loop.index()).copied();
        counts.unwrap_or_default()
    }

    /// Counts a member that has ended by itself as cut all the same.
    pub(crate) fn note_cut(&self, event_loop: &EventLoop) {
        lock(&self.tally).loops[event_loop.index()].cut += 1;
    }

    /// Aborts every task, and every later one.
    pub(crate) fn abort(&self, loops: &[EventLoop]) {
        self.aborted.store(true, Ordering::Relaxed); // The wake-ups publish it.
        // Waking a loop's other tasks too does them no harm, and spares the scope a list of its own.
        for event_loop in loops.iter().filter(|it| self.counts_on(it).live > 0) {
            local::run_on(event_loop.id(), |local| local.shared().tasks.wake_all());
        }
    }
}

/// One task's place in a [`Scope`].
pub(crate) struct Membership {
    /// `None` during [`enter`](Self::enter), when a thread-local has it.
    scope: Option<Arc<Scope>>,
    loop_index: u32,
    finished: bool,
    reported: bool,
}

impl Membership {
    /// Leaves the task out of the count of those that were cut. That is for a task which works for
    /// another member, so that a report counts each connection once.
    #[cfg(feature = "hyper")]
    pub(crate) fn unreported(mut self) -> Self {
        self.reported = false;
        self
    }

    pub(super) fn scope(&self) -> &Scope {
        self.scope.as_ref().expect("only `enter` takes the scope")
    }

    /// Makes the scope the current one while `code` runs.
    #[inline]
    pub(crate) fn enter<T>(&mut self, code: impl FnOnce() -> T) -> T {
        struct Lent<'a>(&'a mut Option<Arc<Scope>>);

        impl Drop for Lent<'_> {
            #[inline]
            fn drop(&mut self) {
                swap_current(self.0);
            }
        }

        swap_current(&mut self.scope);
        let _lent = Lent(&mut self.scope);
        code()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let members = &self.scope().members;
        let cut = self.reported && !self.finished && cancel::is_cancelling();
        let mut tally = lock(&members.tally);
        let counts = &mut tally.loops[self.loop_index as usize];
        counts.live -= 1;
        counts.cut += usize::from(cut);
        tally.live -= 1;
        let was_last = tally.live == 0;
        drop(tally);
        if was_last {
            members.when_empty.wake_by_ref();
        }
    }
}

/// Swaps `scope` with the thread's current one. A clone would instead change, on every poll, a
/// reference count that all loops share.
#[inline]
fn swap_current(scope: &mut Option<Arc<Scope>>) {
    thread_local! {
        /// Empty between polls, so it needs no destructor, and is the quicker to reach for that.
        static CURRENT: Cell<ManuallyDrop<Option<Arc<Scope>>>> = const { Cell::new(ManuallyDrop::new(None)) };
    }
    *scope = ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(scope.take())));
}

pin_project! {
    /// A future in a scope. It is dropped before it leaves the scope.
    pub(super) struct Scoped<F> {
        #[pin]
        pub(super) future: F,
        pub(super) membership: Membership,
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let polled = this.membership.enter(|| this.future.poll(cx));
        this.membership.finished = polled.is_ready();
        polled
    }
}
