//! The turn: what a loop does, over and over.
//!
//! Ready tasks wait in three lanes: those woken by I/O or timers, those that came from other
//! threads, and those woken by other tasks. Every turn asks the selector, fires timers and serves
//! every lane, each for a bounded number of polls and a bounded time. So none can starve another.

use std::io;
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::directory::Listing;
use super::handle::Message;
use super::local::Entered;
use super::selector::{Selector, Wait};
use super::{EventLoop, Local, Runnable, budget, clock, panic, runnable};

const TIMERS_PER_TURN: usize = 1024;
/// The most polls between two readings of the clock, and so the most that a lane can overrun by.
const POLLS_PER_LOOK: u32 = 32;
/// After this many messages from other threads in one turn, more are likely. The loop then stays
/// awake for about as long as it would take a sender to wake it.
const BURST: u32 = 4;
const BURST_GRACE: Duration = Duration::from_micros(5);

/// What one lane may use of a turn.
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
    selector: Selector,
    _listing: Listing,
    /// The wakers of this turn's events, held until all of those have been recorded.
    woken: Vec<Waker>,
    event_share: Share,
    /// For each of the other two lanes.
    task_share: Share,
    /// The system time, as last read.
    now: Instant,
    busy_poll_until: Instant,
    /// How many of this turn's polls were chores, which the metrics leave out.
    chores: u32,
}

impl Driver {
    pub(super) fn new(handle: EventLoop, selector: Selector) -> Self {
        let io_ratio = handle.shared.family.config.io_ratio;
        let now = Instant::now();
        Self {
            _listing: Listing::new(&handle),
            local: Rc::new(Local::new(handle)),
            selector,
            woken: Vec::new(),
            event_share: Share::permille(io_ratio * 10),
            task_share: Share::permille((100 - io_ratio) * 5),
            now,
            busy_poll_until: now,
            chores: 0,
        }
    }

    pub(crate) fn enter(&self) -> Entered {
        self.local.enter()
    }

    /// Takes one turn, first sleeping if there is nothing to do.
    ///
    /// `poll` runs one task. It is a parameter so that `block_on` can slip its future in.
    pub(crate) fn turn(&mut self, poll: impl FnMut(Runnable)) -> io::Result<()> {
        let polls = self.take_turn(self.patience(), poll)?;
        if polls == 0 {
            self.skip_idle_time();
        }
        Ok(())
    }

    /// Takes one turn that neither sleeps nor moves a paused clock. Returns whether a task ran.
    pub(crate) fn turn_without_waiting(&mut self) -> io::Result<bool> {
        Ok(self.take_turn(Wait::No, runnable::run)? > 0)
    }

    fn take_turn(&mut self, wait: Wait, mut poll: impl FnMut(Runnable)) -> io::Result<u32> {
        self.record_readiness(wait)?;
        let started = self.now;
        self.collect_due_timers();
        self.deliver_events();
        let for_events = self.serve(self.event_share, next_woken_by_event, &mut poll);
        let for_inbox = self.serve(self.task_share, next_from_inbox, &mut poll);
        let for_tasks = self.serve(self.task_share, next_woken_by_task, &mut poll);
        let polls = for_events + for_inbox + for_tasks;
        self.keep_books(polls, started);
        self.put_off_sleep(polls, for_inbox);
        Ok(polls)
    }

    /// How long the selector may block.
    fn patience(&self) -> Wait {
        let local = &self.local;
        if local.queued() > 0 || self.now < self.busy_poll_until {
            return Wait::No;
        }
        match local.timers.borrow().next_look() {
            None => Wait::Forever,
            Some(next) if next <= local.clock.turn_start() || local.clock.may_skip_to(next) => {
                Wait::No
            }
            Some(next) => local
                .clock
                .system_time_of(next)
                .map_or(Wait::Forever, Wait::Until),
        }
    }

    fn record_readiness(&mut self, wait: Wait) -> io::Result<()> {
        let shared = self.local.shared();
        let sleeps = wait != Wait::No && shared.inbox.fall_asleep();
        let sources = self.local.sources.borrow();
        let selected =
            self.selector
                .select(if sleeps { wait } else { Wait::No }, |token, ready| {
                    if let Some(source) = sources.get(token) {
                        (**source).as_ref().set(ready, &mut self.woken);
                    }
                });
        if sleeps {
            shared.inbox.wake_up();
            shared.counters.wake_ups.add(1);
        }
        self.now = Instant::now();
        selected
    }

    fn collect_due_timers(&mut self) {
        let now = self.local.clock.start_turn(self.now);
        let mut timers = self.local.timers.borrow_mut();
        self.woken
            .extend(std::iter::from_fn(|| timers.pop_due(now)).take(TIMERS_PER_TURN));
    }

    fn deliver_events(&mut self) {
        self.local.delivering_events.set(true);
        self.woken.drain(..).for_each(panic::wake);
        self.local.delivering_events.set(false);
    }

    /// Serves one lane until it is empty or has had its share. Returns the number of polls.
    #[inline]
    fn serve(
        &mut self,
        share: Share,
        next: impl Fn(&Local) -> Option<Message>,
        poll: &mut impl FnMut(Runnable),
    ) -> u32 {
        let local = &*self.local;
        let probe = local.shared().probe.as_ref();
        let (mut polls, mut next_look) = (0, 2);
        while polls < share.polls {
            let Some(message) = next(local) else { break };
            budget::refill();
            match message {
                Message::Run(runnable) => poll(runnable),
                Message::Chore(chore) => {
                    self.chores += 1;
                    panic::contain("a destructor", || chore(local));
                }
            }
            if let Some(probe) = probe {
                probe.leave();
            }
            polls += 1;
            // Reading the clock costs more than a cheap poll, so it is read ever more rarely.
            let look = polls == next_look || budget::is_spent();
            if polls == next_look {
                next_look += polls.min(POLLS_PER_LOOK);
            }
            if look && self.now.elapsed() >= share.time {
                break;
            }
        }
        if polls > 0 {
            self.now = Instant::now();
        }
        polls
    }

    fn keep_books(&mut self, polls: u32, started: Instant) {
        let shared = self.local.shared();
        let counters = &shared.counters;
        counters.turns.add(1);
        counters.timers.set(self.local.timers.borrow().len() as u64);
        if polls == 0 {
            return;
        }
        let chores = std::mem::take(&mut self.chores);
        counters.polls.add((polls - chores).into());
        counters
            .busy_nanos
            .add((self.now - started).as_nanos() as u64);
        counters.queued.set(self.local.queued() as u64);
        if shared.family.shutting_down.is_set() && counters.foreground.live() == 0 {
            shared.family.tell_supervisor();
        }
    }

    fn put_off_sleep(&mut self, polls: u32, for_inbox: u32) {
        let grace = if for_inbox >= BURST {
            BURST_GRACE
        } else {
            Duration::ZERO
        };
        let delay = grace.max(self.local.shared().family.config.busy_poll);
        if polls > 0 && !delay.is_zero() {
            self.busy_poll_until = clock::after(self.now, delay);
        }
    }

    /// When every task waits, a paused clock jumps to the next timer.
    fn skip_idle_time(&self) {
        let clock = &self.local.clock;
        if clock.is_paused()
            && let Some(next) = self.local.timers.borrow_mut().next_deadline()
            && clock.may_skip_to(next)
        {
            clock.jump_to(next.max(clock.turn_start()));
        }
    }
}

#[inline]
pub(super) fn next_woken_by_event(local: &Local) -> Option<Message> {
    local.event_queue.borrow_mut().pop_front().map(Message::Run)
}

#[inline]
pub(super) fn next_from_inbox(local: &Local) -> Option<Message> {
    local.shared().inbox.pop()
}

#[inline]
pub(super) fn next_woken_by_task(local: &Local) -> Option<Message> {
    local.task_queue.borrow_mut().pop_front().map(Message::Run)
}
