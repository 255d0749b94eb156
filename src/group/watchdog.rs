//! The thread that says which task is blocking a loop.
//!
//! It samples each loop's poll tracker. A poll that shows in two samples has lasted at least the time
//! between them, so the loops need not read the clock for it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::loops::Loops;
use crate::drain::Workload;
use crate::event_loop::clock::after;
use crate::event_loop::{EventLoop, TaskInfo};
use crate::io_error::Doing;
use crate::sys::thread::{self, Unparker};
use crate::{panic, sys};

pub(super) const LEAST_THRESHOLD: Duration = Duration::from_millis(1);

pub(super) type StallHandler = Box<dyn Fn(&Stall) + Send>;

/// A poll that has kept its loop from all other work for too long, and has not returned yet.
#[derive(Clone, Debug)]
pub struct Stall {
    event_loop: EventLoop,
    task: TaskInfo,
    elapsed: Duration,
}

impl Stall {
    /// The loop that is held up.
    pub fn event_loop(&self) -> &EventLoop {
        &self.event_loop
    }

    /// The task that is being polled, with [what it serves](TaskInfo::work).
    pub fn task(&self) -> &TaskInfo {
        &self.task
    }

    /// How long the watchdog has seen the poll last. It may have begun up to a quarter of the
    /// threshold earlier.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, elapsed, task) = (self.event_loop.name(), self.elapsed, &self.task);
        write!(
            f,
            "event loop {name} has been stuck for {elapsed:.1?} in {task}"
        )
    }
}

/// Starts the watchdog if the group has asked for one. It ends when the group has terminated.
pub(super) fn start(group: &Arc<Loops>, on_stall: Option<StallHandler>) -> io::Result<()> {
    let Some(threshold) = group.config.stall_threshold else {
        return Ok(());
    };
    let on_stall = on_stall.unwrap_or_else(|| Box::new(|stall| log!(warn, "{stall}")));
    let watchdog = Watchdog {
        group: group.clone(),
        threshold,
        on_stall,
        watched: Vec::new(),
    };
    let started = thread::spawn("loopgroup-watch", || watchdog.run());
    let started = started.doing(|| "cannot start the watchdog's thread".to_owned())?;
    let _ = group.watchdog.set(Arc::new(started).into());
    Ok(())
}

struct Watchdog {
    group: Arc<Loops>,
    threshold: Duration,
    on_stall: StallHandler,
    watched: Vec<WatchedLoop>,
}

/// A loop, and the poll that it was last seen in or after.
struct WatchedLoop {
    event_loop: EventLoop,
    poll: u64,
    first_seen: Instant,
    /// How long that poll had lasted when it was last reported.
    reported: Option<Duration>,
}

impl Watchdog {
    fn run(mut self) {
        let waker = Waker::from(Arc::new(Unparker::of_this_thread()));
        let mut terminated = self.group.all_ended();
        while terminated.poll_set(&waker).is_pending() {
            if self.look() {
                thread::park(Some(after(sys::now(), self.threshold / 4)));
            } else {
                self.sleep_until_a_poll(&waker);
            }
        }
    }

    /// Samples every loop. Returns whether any has been at work since the last look.
    fn look(&mut self) -> bool {
        let new = self.group.loops().into_iter().skip(self.watched.len());
        self.watched.extend(new.map(|event_loop| WatchedLoop {
            event_loop,
            poll: 0,
            first_seen: sys::now(),
            reported: None,
        }));

        let mut active = false;
        for watched in &mut self.watched {
            let Some(tracker) = &watched.event_loop.shared.poll_tracker else {
                continue;
            };
            // The clock is read before the sample here, and after it for `first_seen`. So `elapsed`
            // is never longer than the poll has really lasted.
            let elapsed = sys::now() - watched.first_seen;
            let (poll, running) = tracker.sample();
            active |= poll != watched.poll || running.is_some();
            if running.is_some() && self.group.has_tokio() {
                // tokio's tasks all count as one poll, which ends only when the loop takes a turn.
                watched.event_loop.wake();
            }
            let report_at = watched.reported.map_or(self.threshold, |last| last * 2);
            if poll != watched.poll {
                (watched.poll, watched.first_seen, watched.reported) = (poll, sys::now(), None);
            } else if let Some(task) = running
                && elapsed >= report_at
            {
                if watched.reported.replace(elapsed).is_none() {
                    watched.event_loop.shared.counters.stalls.increment();
                }
                let stall = Stall {
                    event_loop: watched.event_loop.clone(),
                    task: watched.event_loop.shared.tasks.describe_running(task),
                    elapsed,
                };
                panic::contain("the stall callback", || (self.on_stall)(&stall));
            }
        }
        active
    }

    fn sleep_until_a_poll(&self, waker: &Waker) {
        for watched in &self.watched {
            if let Some(tracker) = &watched.event_loop.shared.poll_tracker {
                tracker.wake_after(watched.poll, waker);
            }
        }
        thread::park(None);
    }
}
