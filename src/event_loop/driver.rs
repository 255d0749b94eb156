//! What a loop does, over and over: it waits, and then it takes a turn.
//!
//! The two are separate steps, so that a caller can take turns and do the waiting in its own way.
//!
//! Ready tasks wait in three queues: those woken by I/O or timers, those that came from other
//! threads, and those woken by other tasks. Every turn fires timers and serves every queue, each for
//! a bounded number of polls and a bounded time. So none can starve another.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::cancel::Runnable;
use super::config::LoopConfig;
use super::directory::DirectoryEntry;
use super::handle::{CALL_CULPRIT, EventLoop, LoopObserver, Message};
use super::local::{Entered, Local};
use super::task_info::TaskInfo;
use super::{budget, clock, teardown};
use crate::panic;
use crate::sync::lock;
use crate::sys::{self, Selector, Wait};

/// A queue or timer store that has grown beyond this many entries is shrunk when the burst is over.
const ROOM_KEPT: usize = 4096;
const TIMERS_PER_TURN: usize = 1024;
/// The most polls between two readings of the clock, and so the most that a queue can overrun by.
const POLLS_PER_CLOCK_READ: u32 = 32;
/// After this many messages from other threads in one turn, more are likely. The loop then stays
/// awake for about as long as it would take a sender to wake it.
const BURST: u32 = 4;
const BURST_GRACE: Duration = Duration::from_micros(5);

#[derive(Clone, Copy)]
pub(super) enum RunQueue {
    Events,
    Inbox,
    Tasks,
}

/// What one queue may use of a turn.
#[derive(Clone, Copy)]
struct Share {
    polls: u32,
    time: Duration,
}

impl Share {
    /// A whole turn is 2,000 polls or one millisecond, whichever is over first.
    fn permille(part: u32) -> Self {
        Self {
            polls: 2 * part,
            time: Duration::from_micros(part.into()),
        }
    }
}

/// Runs a loop on the calling thread.
pub(crate) struct Driver {
    pub(crate) local: Rc<Local>,
    pub(super) selector: Selector,
    _entry: DirectoryEntry,
    /// The wakers of this turn's events, held until all of those have been recorded.
    woken: Vec<Waker>,
    event_share: Share,
    /// For each of the other two queues.
    task_share: Share,
    /// The system time, as last read.
    pub(super) now: Instant,
    busy_poll_until: Instant,
    /// How many of this turn's messages were calls, which the metrics do not count as polls.
    calls: u32,
}

/// The observer of a loop that runs on the thread that made it.
struct Standalone;

impl LoopObserver for Standalone {
    fn needs_thread(self: Arc<Self>, _: &EventLoop) -> io::Result<()> {
        Ok(())
    }
}

impl Driver {
    /// A loop has one driver, so only the first call gets it.
    pub(crate) fn take(event_loop: &EventLoop) -> Option<Self> {
        let selector = lock(&event_loop.shared.unclaimed_selector).take()?;
        event_loop.shared.cpu.start_on_this_thread();
        let (io_ratio, now) = (event_loop.shared.config.io_ratio, sys::now());
        Some(Self {
            _entry: DirectoryEntry::new(event_loop),
            local: Rc::new(Local::new(event_loop.clone())),
            selector,
            woken: Vec::new(),
            event_share: Share::permille(io_ratio * 10),
            task_share: Share::permille((100 - io_ratio) * 5),
            now,
            busy_poll_until: now,
            calls: 0,
        })
    }

    /// A new loop for the calling thread to run, as `block_on` and the test channel use.
    pub(crate) fn standalone(config: LoopConfig) -> io::Result<Self> {
        let event_loop = EventLoop::open(config, Arc::new(Standalone))?;
        event_loop.ensure_running()?;
        let driver = Self::take(&event_loop).expect("a new loop has no driver yet");
        driver.local.is_standalone.set(true);
        Ok(driver)
    }

    pub(crate) fn enter(&self) -> Entered {
        self.local.enter()
    }

    /// Drops every task, fails every channel, and sends what they had buffered. The loop must be entered.
    pub(crate) fn tear_down(self) {
        teardown::tear_down(&self.local);
        // A loop that waits for its peers is asleep, and no report may call it stuck.
        self.fall_asleep(Wait::Forever);
        if !self.selector.finish() {
            let output = TaskInfo::here().named("the unflushed output of a channel");
            self.local.shared().tasks.note_cut(output);
        }
        self.local.shared().inbox.mark_awake();
        self.local.shared().cpu.stop();
    }

    /// Ends a standalone loop. It must be entered.
    pub(crate) fn shut_down(self) {
        let event_loop = self.local.handle.clone();
        event_loop.notices().tell_all();
        self.tear_down();
        event_loop.terminate();
    }

    /// Sleeps until there is something to do, and takes a turn.
    pub(crate) fn wait_and_turn(&mut self, poll: impl FnMut(Runnable)) -> io::Result<()> {
        self.wait(self.max_wait())?;
        if !self.turn(poll) {
            self.skip_idle_time();
        }
        Ok(())
    }

    // Waiting.

    /// How long the loop may wait before its next turn.
    pub(super) fn max_wait(&self) -> Wait {
        let local = &self.local;
        if local.queued() > 0 || self.now < self.busy_poll_until {
            return Wait::No;
        }
        let timer = match local.timers.borrow().next_look() {
            None => None,
            Some(next) if next <= local.clock.turn_start() || local.clock.may_skip_to(next) => {
                return Wait::No;
            }
            Some(next) => local.clock.system_time_of(next),
        };
        match (timer, local.retry_at.get()) {
            (_, Some(retry)) if retry <= self.now => Wait::No,
            (None, None) => Wait::Forever,
            (Some(at), None) | (None, Some(at)) => Wait::Until(at),
            (Some(timer), Some(retry)) => Wait::Until(timer.min(retry)),
        }
    }

    /// Asks the selector, and records the readiness that it reports. No task runs.
    pub(crate) fn wait(&mut self, wait: Wait) -> io::Result<()> {
        let wait = self.fall_asleep(wait);
        let sources = self.local.sources.borrow();
        let waited = self.selector.wait(wait, sources.len(), |token, ready| {
            if let Some(source) = sources.get(token) {
                source.record(ready, &mut self.woken);
            }
        });
        if wait != Wait::No {
            self.wake_up();
        }
        waited
    }

    /// Tells other threads that the loop is about to block. Returns how long it still may.
    #[inline]
    pub(super) fn fall_asleep(&self, wait: Wait) -> Wait {
        let sleeps = wait != Wait::No && self.local.shared().inbox.fall_asleep();
        if sleeps { wait } else { Wait::No }
    }

    #[inline]
    pub(super) fn wake_up(&self) {
        self.local.shared().inbox.mark_awake();
        self.local.shared().counters.wake_ups.add(1);
    }

    /// When every task waits, a paused clock jumps to the next timer.
    pub(super) fn skip_idle_time(&self) {
        let clock = &self.local.clock;
        if clock.is_paused()
            && let Some(next) = self.local.timers.borrow_mut().next_deadline()
            && clock.may_skip_to(next)
        {
            clock.jump_to(next.max(clock.turn_start()));
        }
    }

    // The turn.

    /// Fires timers and runs tasks, and never blocks. Returns whether anything ran.
    ///
    /// `poll` runs one task. It is a parameter so that `block_on` can slip its future in.
    pub(crate) fn turn(&mut self, mut poll: impl FnMut(Runnable)) -> bool {
        let started = self.begin_turn();
        let for_events = self.serve(RunQueue::Events, &mut poll, || true);
        let for_inbox = self.serve(RunQueue::Inbox, &mut poll, || true);
        let for_tasks = self.serve(RunQueue::Tasks, &mut poll, || true);
        self.end_turn(started, [for_events, for_inbox, for_tasks])
    }

    #[inline]
    pub(super) fn begin_turn(&mut self) -> Instant {
        self.now = sys::now();
        self.local.shared().busy.set(self.now);
        self.collect_due_timers();
        self.deliver_events();
        self.now
    }

    /// Takes the number of polls of each queue.
    #[inline]
    pub(super) fn end_turn(&mut self, started: Instant, polls: [u32; 3]) -> bool {
        let (polls, for_inbox) = (polls.iter().sum(), polls[RunQueue::Inbox as usize]);
        self.local.shared().busy.clear();
        self.update_counters(polls, started);
        self.put_off_sleep(polls, for_inbox);
        if polls > 0 {
            self.free_spare_room();
        }
        polls > 0
    }

    fn collect_due_timers(&mut self) {
        let local = &self.local;
        let now = local.clock.start_turn(self.now);
        let mut timers = local.timers.borrow_mut();
        self.woken
            .extend(std::iter::from_fn(|| timers.pop_due(now)).take(TIMERS_PER_TURN));
        if local.retry_at.get().is_some_and(|at| at <= self.now) {
            local.retry_at.set(None);
            self.woken.extend(local.retries.take());
        }
    }

    /// A wake puts its task in `task_queue`, so the two queues change places meanwhile.
    fn deliver_events(&mut self) {
        let local = &self.local;
        local.task_queue.swap(&local.event_queue);
        self.woken.drain(..).for_each(panic::wake);
        local.task_queue.swap(&local.event_queue);
    }

    /// Serves one queue until it is empty, has had its share, or may not go on. Returns the number
    /// of polls.
    #[inline]
    pub(super) fn serve(
        &mut self,
        queue: RunQueue,
        poll: &mut impl FnMut(Runnable),
        may_go_on: impl Fn() -> bool,
    ) -> u32 {
        let local = &*self.local;
        let share = match queue {
            RunQueue::Events => self.event_share,
            RunQueue::Inbox | RunQueue::Tasks => self.task_share,
        };
        let tracker = local.shared().poll_tracker.as_ref();
        let (mut polls, mut next_clock_read) = (0, 2);
        while polls < share.polls && may_go_on() {
            let next = match queue {
                RunQueue::Events => local.next_woken_by_event(),
                RunQueue::Inbox => local.next_from_inbox(),
                RunQueue::Tasks => local.next_woken_by_task(),
            };
            let Some(message) = next else { break };
            match message {
                Message::Run(runnable) => poll(runnable),
                Message::Call(call) => {
                    self.calls += 1;
                    panic::contain(CALL_CULPRIT, call);
                }
            }
            if let Some(tracker) = tracker {
                tracker.end();
            }
            self.selector.after_poll();
            polls += 1;
            // Reading the clock costs more than a cheap poll, so it is read ever more rarely.
            let reads_clock = polls == next_clock_read || budget::is_spent();
            if polls == next_clock_read {
                next_clock_read += polls.min(POLLS_PER_CLOCK_READ);
            }
            if reads_clock && sys::now() - self.now >= share.time {
                break;
            }
        }
        if polls > 0 {
            self.now = sys::now();
        }
        polls
    }

    fn update_counters(&mut self, polls: u32, started: Instant) {
        let shared = self.local.shared();
        let counters = &shared.counters;
        counters.turns.add(1);
        counters.timers.set(self.local.timers.borrow().len() as u64);
        if polls == 0 {
            return;
        }
        let calls = std::mem::take(&mut self.calls);
        counters.polls.add((polls - calls).into());
        counters
            .busy_nanos
            .add((self.now - started).as_nanos() as u64);
        counters.queued.set(self.local.queued() as u64);
        let notices = &shared.config.notices;
        if notices.begun.is_set() {
            let awaited = match notices.tasks.is_set() {
                true => &counters.foreground,
                false => &counters.serving,
            };
            if awaited.live() == 0 {
                shared.observer.has_drained();
            }
        }
    }

    fn put_off_sleep(&mut self, polls: u32, for_inbox: u32) {
        let grace = if for_inbox >= BURST {
            BURST_GRACE
        } else {
            Duration::ZERO
        };
        let delay = grace.max(self.local.shared().config.busy_poll);
        if polls > 0 && !delay.is_zero() {
            self.busy_poll_until = clock::after(self.now, delay);
        }
    }

    fn free_spare_room(&mut self) {
        let is_oversized = |len, capacity| capacity > ROOM_KEPT && len < capacity / 8;
        for queue in [&self.local.event_queue, &self.local.task_queue] {
            let mut queue = queue.borrow_mut();
            if is_oversized(queue.len(), queue.capacity()) {
                let room = ROOM_KEPT.max(2 * queue.len());
                queue.shrink_to(room);
            }
        }
        let mut timers = self.local.timers.borrow_mut();
        if is_oversized(timers.len(), timers.capacity()) {
            timers.shrink();
        }
        self.woken.shrink_to(ROOM_KEPT);
    }
}
