//! The threads that run blocking jobs, for the whole process.

use std::collections::VecDeque;
use std::sync::LazyLock;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{env, io};

use crate::sync::{AtomicBool, Mutex, Ordering, lock};

const LIMIT_VARIABLE: &str = "BLOCKING_MAX_THREADS";
const DEFAULT_LIMIT: usize = 500;
const HIGHEST_LIMIT: usize = 10_000;
/// After a thread has failed to start, no other is tried for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(10);

pub(crate) static POOL: LazyLock<BlockingPool> = LazyLock::new(|| BlockingPool {
    limit: configured_limit(),
    keep_idle_for: Duration::from_secs(10),
    start_thread: |pool| super::thread::spawn("loopgroup-block", || pool.work()).map(drop),
    state: Mutex::default(),
    short_of_threads: AtomicBool::new(false),
});

/// A job must not panic, or the pool would lose count of its threads.
type Job = Box<dyn FnOnce() + Send>;

pub(crate) struct BlockingPool {
    limit: usize,
    keep_idle_for: Duration,
    start_thread: fn(&'static Self) -> io::Result<()>,
    state: Mutex<BlockingPoolState>,
    /// Whether a job lacks a thread because one failed to start. Written under the lock.
    short_of_threads: AtomicBool,
}

#[derive(Default)]
struct BlockingPoolState {
    queue: VecDeque<Job>,
    threads: usize,
    /// Threads that have been started or unparked, and have not looked at the queue yet.
    notified: usize,
    /// The latest is notified first, so that threads which a burst left over stay idle, and leave.
    idle: Vec<Thread>,
    failed_at: Option<Instant>,
}

impl BlockingPool {
    /// Queues a job, and never waits. Call [`retry`](Self::retry) for as long as it has not run.
    pub(crate) fn submit(&'static self, job: Job) {
        // The pool's threads belong to no simulation, so a simulated job gets a thread of its own.
        if_simulated!(_ => drop(super::thread::spawn("loopgroup-block", job)));
        let mut state = lock(&self.state);
        state.queue.push_back(job);
        let failure = self.notify_threads(&mut state);
        drop(state);
        if let Some(error) = failure {
            log!(
                warn,
                "blocking jobs wait, since no thread can be started: {error}"
            );
        }
    }

    /// Tries again to start the threads that failed to. Returns whether to try again later.
    pub(crate) fn retry(&'static self) -> bool {
        // Relaxed: a job's own `submit` has set the flag before its future asks.
        if self.short_of_threads.load(Ordering::Relaxed) {
            self.notify_threads(&mut lock(&self.state));
        }
        self.short_of_threads.load(Ordering::Relaxed)
    }

    /// Unparks or starts a thread for each queued job. Returns the error with which a shortage begins.
    fn notify_threads(&'static self, state: &mut BlockingPoolState) -> Option<io::Error> {
        while state.notified < state.queue.len() {
            if let Some(thread) = state.idle.pop() {
                thread.unpark();
            } else if state.threads == self.limit {
                break;
            } else if (state.failed_at).is_some_and(|at| super::now() - at < PAUSE_AFTER_FAILURE) {
                return None;
            } else if let Err(error) = (self.start_thread)(self) {
                self.short_of_threads.store(true, Ordering::Relaxed);
                return (state.failed_at.replace(super::now()).is_none()).then_some(error);
            } else {
                state.threads += 1;
            }
            state.notified += 1;
        }
        state.failed_at = None;
        self.short_of_threads.store(false, Ordering::Relaxed);
        None
    }

    fn work(&self) {
        let (me, mut state) = (thread::current(), lock(&self.state));
        loop {
            state.notified -= 1;
            while let Some(job) = state.queue.pop_front() {
                drop(state);
                job();
                state = lock(&self.state);
            }
            state.queue.shrink_to(self.limit);
            state.idle.push(me.clone());
            let leave_at = super::now() + self.keep_idle_for;
            // Whoever notifies this thread takes it off the list.
            while let Some(place) = state.idle.iter().rposition(|idle| idle.id() == me.id()) {
                let Some(left) = leave_at.checked_duration_since(super::now()) else {
                    state.idle.remove(place);
                    state.threads -= 1;
                    return;
                };
                drop(state);
                thread::park_timeout(left);
                state = lock(&self.state);
            }
        }
    }
}

fn configured_limit() -> usize {
    let value = env::var(LIMIT_VARIABLE).unwrap_or_default();
    match value.trim().parse::<usize>() {
        Ok(limit) => limit.clamp(1, HIGHEST_LIMIT),
        Err(_) if value.trim().is_empty() => DEFAULT_LIMIT,
        Err(_) => {
            log!(
                warn,
                "{LIMIT_VARIABLE} is {value:?}, which is no number: using {DEFAULT_LIMIT}"
            );
            DEFAULT_LIMIT
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier, mpsc};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn pool(start_thread: fn(&'static BlockingPool) -> io::Result<()>) -> &'static BlockingPool {
        /// Keeps them in sight of the leak checker.
        static POOLS: Mutex<Vec<&BlockingPool>> = Mutex::new(Vec::new());
        let pool = &*Box::leak(Box::new(BlockingPool {
            limit: 8,
            keep_idle_for: Duration::from_millis(200),
            start_thread,
            state: Mutex::default(),
            short_of_threads: AtomicBool::new(false),
        }));
        lock(&POOLS).push(pool);
        pool
    }

    fn start(pool: &'static BlockingPool) -> io::Result<()> {
        crate::sys::thread::spawn("test", || pool.work()).map(drop)
    }

    fn run_a_job(pool: &'static BlockingPool) {
        let (done, heard) = mpsc::channel();
        pool.submit(Box::new(move || done.send(()).unwrap()));
        heard.recv_timeout(PATIENCE).unwrap();
    }

    fn repeat_until(mut done: impl FnMut() -> bool) {
        let began = Instant::now();
        while !done() {
            assert!(began.elapsed() < PATIENCE);
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn the_threads_of_a_burst_leave_while_a_trickle_goes_on_and_come_back_on_demand() {
        let (pool, all_running) = (pool(start), Arc::new(Barrier::new(9)));
        for _ in 0..8 {
            let all_running = all_running.clone();
            pool.submit(Box::new(move || _ = all_running.wait()));
        }
        assert_eq!(lock(&pool.state).threads, 8);
        all_running.wait();
        repeat_until(|| {
            run_a_job(pool);
            lock(&pool.state).threads <= 2
        });
        repeat_until(|| lock(&pool.state).threads == 0);
        run_a_job(pool);
    }

    #[test]
    fn a_job_waits_for_a_thread_that_exists_if_no_other_can_be_started() {
        static STARTED: AtomicBool = AtomicBool::new(false);
        let pool = pool(|pool| match STARTED.swap(true, Ordering::Relaxed) {
            false => start(pool),
            true => Err(io::ErrorKind::OutOfMemory.into()),
        });
        let ((release, released), (done, heard)) = (mpsc::channel::<()>(), mpsc::channel());
        pool.submit(Box::new(move || _ = released.recv()));
        pool.submit(Box::new(move || done.send(()).unwrap()));
        assert!(pool.retry());
        drop(release);
        heard.recv_timeout(PATIENCE).unwrap();
        assert!(!pool.retry());
    }
}
