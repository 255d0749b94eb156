//! One simulation's state, and what its script does to it.
//!
//! A process that ends leaves its threads frozen where they wait, so that not even a destructor
//! runs. They are unwound only when the whole simulation is over.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use tracing::Dispatch;

use super::medium::{HostId, Medium, NetworkHost};
use super::network::Network;
use super::process::Process;
use super::random::Random;
use super::schedule::{
    FailureKind, Gate, Goal, Halt, HostState, ScheduledThread, Scheduler, ThreadNumber,
};
use crate::sync::{Mutex, lock};

const SCRIPT: &str = "script";

pub(crate) struct World {
    pub(crate) seed: u64,
    /// What the clock shows at the start.
    pub(super) epoch: Instant,
    /// The script's subscriber, which the hosts log to as well.
    pub(super) logger: Dispatch,
    script_gate: Arc<Gate>,
    state: Mutex<WorldState>,
}

pub(crate) struct WorldState {
    pub(crate) network: Network,
    pub(crate) scheduler: Scheduler,
    /// For the user, whose draws then change nothing else.
    pub(crate) random: Random,
    /// How long a thread may keep the baton, in real time.
    pub(crate) blocking_limit: Duration,
    /// How likely a loop offers the baton between two polls.
    pub(super) preemption: f64,
    /// Counters that would otherwise be the process's, by their addresses.
    pub(super) serials: BTreeMap<usize, u64>,
    /// `None` while the script has it.
    pub(super) baton: Option<ThreadNumber>,
    /// Changes whenever the holder of the baton shows a sign of life.
    pub(super) steps: u64,
    pub(super) frozen: BTreeMap<ThreadNumber, ScheduledThread>,
    /// The thread that did not give the baton back.
    blocked: Option<ThreadNumber>,
    pub(super) is_over: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProcessEnd {
    /// The kernel closes the process's sockets.
    Exit,
    /// The host falls silent.
    PowerLoss,
}

impl World {
    pub(crate) fn new(seed: u64) -> Arc<Self> {
        let mut random = Random::new(seed);
        let state = WorldState {
            network: Network::new(Medium::new(random.fork(), SCRIPT.into())),
            scheduler: Scheduler::new(),
            // Some faults need a loop to run on undisturbed, and others need it interrupted.
            preemption: [0.0, 0.05, 0.5][random.below(3)],
            random,
            blocking_limit: Duration::from_secs(5),
            serials: BTreeMap::new(),
            baton: None,
            steps: 0,
            frozen: BTreeMap::new(),
            blocked: None,
            is_over: false,
        };
        Arc::new(Self {
            seed,
            epoch: Instant::now(),
            logger: tracing::dispatcher::get_default(Dispatch::clone),
            script_gate: Arc::default(),
            state: Mutex::new(state),
        })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, WorldState> {
        lock(&self.state)
    }

    /// Lets the hosts run until the goal is met, or the run halts.
    pub(crate) fn run(&self, goal: Goal) {
        let mut state = self.lock();
        state.scheduler.goal = goal;
        self.pass_baton(state, None);
        self.await_baton();
    }

    /// Gives the baton to whoever is next. Returns whether that is the thread `from`, which then
    /// need not wait at its gate.
    pub(super) fn pass_baton(
        &self,
        mut guard: MutexGuard<'_, WorldState>,
        from: Option<ThreadNumber>,
    ) -> bool {
        let state = &mut *guard;
        if state.baton != from {
            return false;
        }
        state.steps += 1;
        state.baton = match state.is_over {
            true => None,
            false => state.scheduler.choose(&mut state.network),
        };
        let (gate, actor) = match state.baton.map(|next| &state.scheduler.threads[&next]) {
            Some(_) if state.baton == from => return true,
            Some(next) => (next.gate.clone(), next.name.clone()),
            None => (self.script_gate.clone(), SCRIPT.into()),
        };
        state.network.medium.actor = actor;
        drop(guard);
        gate.open();
        false
    }

    /// Has the script wait for the baton, and take it from a thread that keeps it.
    fn await_baton(&self) {
        let (blocking_limit, mut seen) = (self.lock().blocking_limit, None);
        let mut quiet_looks = 0;
        while !self.script_gate.pass_within(blocking_limit / 4) {
            let mut state = self.lock();
            let is_quiet = seen.replace(state.steps) == Some(state.steps);
            quiet_looks = if is_quiet { quiet_looks + 1 } else { 0 };
            if quiet_looks >= 4 && state.baton.is_some() {
                state.blocked = state.baton.take();
                let culprit = std::mem::replace(&mut state.network.medium.actor, SCRIPT.into());
                let cause = format!(
                    "{culprit} has not yielded for {blocking_limit:?} of real time. Only one thread runs at a \
                     time, so it cannot wait on a real lock, channel or thread for another. If it is only \
                     slow, call `set_blocking_limit`."
                );
                state.halt(FailureKind::Blocked, cause);
                return;
            }
        }
    }

    pub(crate) fn signal(&self, host: HostId, signal: i32) {
        let state = self.lock();
        let process = state.scheduler.hosts[host].process.clone();
        let now = state.network.medium.now;
        drop(state);
        if process.is_some_and(|process| !process.deliver(signal, now)) {
            let mut state = self.lock();
            (state.network.medium).note_at(host, format_args!("dies of the signal"));
            state.end_process(host, ProcessEnd::Exit);
        }
    }

    /// Unwinds every thread, one at a time.
    pub(crate) fn tear_down(&self) {
        let mut state = self.lock();
        state.is_over = true;
        let mut running = std::mem::take(&mut state.scheduler.threads);
        state.frozen.append(&mut running);
        while let Some((number, thread)) = state.frozen.pop_first() {
            let is_blocked = state.blocked == Some(number);
            state.baton = (!is_blocked).then_some(number);
            drop(state);
            thread.gate.open();
            if !is_blocked {
                self.await_baton();
            }
            state = self.lock();
        }
    }
}

impl WorldState {
    pub(crate) fn add_host(&mut self, name: &str) -> HostId {
        let (name, is_up) = (name.into(), true);
        self.network.medium.hosts.push(NetworkHost { name, is_up });
        self.scheduler.hosts.push(HostState::default());
        self.scheduler.hosts.len() - 1
    }

    /// The host must have none. The new one has no thread yet.
    pub(crate) fn start_process(&mut self, host: HostId) -> Arc<Process> {
        let network_host = &mut self.network.medium.hosts[host];
        network_host.is_up = true;
        let process = Process::new(host, network_host.name.clone());
        let host_state = &mut self.scheduler.hosts[host];
        (host_state.process, host_state.has_returned) = (Some(process.clone()), false);
        self.network.retransmit();
        process
    }

    pub(crate) fn end_process(&mut self, host: HostId, end: ProcessEnd) {
        let host_state = &mut self.scheduler.hosts[host];
        (host_state.process, host_state.is_paused) = (None, false);
        let threads = &mut self.scheduler.threads;
        self.frozen
            .extend(threads.extract_if(.., |_, it| it.host == host));
        let medium = &mut self.network.medium;
        medium.hosts[host].is_up &= end == ProcessEnd::Exit;
        let actor = std::mem::replace(&mut medium.actor, medium.hosts[host].name.clone());
        self.network
            .close_all_of(host, end == ProcessEnd::PowerLoss);
        self.network.medium.actor = actor;
    }

    /// The first cause is the one that counts.
    pub(crate) fn halt(&mut self, kind: FailureKind, cause: String) {
        self.scheduler.halt.get_or_insert(Halt(kind, cause));
    }
}
