//! A reading of a loop's counters.

use std::iter::Sum;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::counters::{CLOSE_REASONS, Counters};

/// What a loop, or all the loops of a group, have done so far and hold now.
///
/// Any thread can take a reading, without the loop's help. The fields are read one after another,
/// and a loop publishes `turns`, `polls`, `queue_depth`, `timers` and `busy_time` once a turn.
///
/// ```
/// let group = loopgroup::EventLoopGroup::new(2)?;
/// loopgroup::block_on(group.spawn(async {}))?;
/// assert_eq!(group.metrics().tasks_spawned, 1);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Tasks and closures that have been accepted and have not ended.
    pub tasks_live: u64,
    /// Tasks and closures accepted so far.
    pub tasks_spawned: u64,
    /// Tasks and closures refused so far, because the loop was full, had stopped or got no thread.
    pub tasks_refused: u64,
    /// Polls of tasks so far.
    pub polls: u64,
    /// Turns so far. Each asks the selector once.
    pub turns: u64,
    /// Tasks that are ready and wait to be polled.
    pub queue_depth: u64,
    /// Open channels and listeners, including connections on their way from a boss.
    pub channels: u64,
    /// Armed timers.
    pub timers: u64,
    /// Times so far that the loop went to sleep and was woken, by I/O, a timer or another thread.
    pub wake_ups: u64,
    /// Time spent running tasks so far.
    pub busy_time: Duration,
    /// CPU time that the loop's thread has used so far, in the program and in the kernel. Where
    /// `busy_time` grows faster, tasks block or the thread waits for a core. Only Linux tells.
    pub cpu_time: Duration,
    /// Panics caught so far, in tasks, closures, hooks and destructors.
    pub panics: u64,
    /// Polls so far that the [watchdog](crate::GroupBuilder::stall_threshold) found stuck.
    pub stalls: u64,
    /// Polls so far of the loop's channels from another thread. These work, but cost a wake-up
    /// across threads for each event.
    pub off_loop_polls: u64,
    /// This loop's [blocking jobs](crate::task::spawn_blocking) and name lookups that wait for a
    /// thread. The pool is the process's. An aborted job counts until a thread gets to it.
    pub blocking_queued: u64,
    /// This loop's blocking jobs and name lookups that have a thread now.
    pub blocking_running: u64,
    /// Loops that ended unasked, because a start hook panicked or the selector failed.
    pub dead_loops: u64,
    /// Live tasks of tokio's, on a loop that was built `with_tokio`. Of the other fields, only
    /// `busy_time` and `stalls` include them.
    pub tokio_tasks: u64,
    /// Connections that lie idle in the loop's [pools](crate::Pool). Each is a live task too.
    pub pooled_idle: u64,
    /// Bytes so far that [files](crate::net::send_file) and [relays](crate::net::relay) sent with no copy.
    pub zero_copy_bytes: u64,
    /// Times so far that a read or a write waited for a [rate limit](crate::net::RateLimit).
    pub throttle_waits: u64,
    /// Pipelines and HTTP connections so far that reached their maximum age.
    pub aged_out: u64,
    /// Connections so far whose peer stopped taking output or sending an HTTP body, or vanished.
    pub stalled_peers: u64,
    pub(crate) closes: [u64; CLOSE_REASONS],
}

impl Metrics {
    pub(super) fn read(counters: &Counters) -> Self {
        Self {
            tasks_live: counters.foreground.live() + counters.background.live(),
            tasks_spawned: counters.foreground.spawned() + counters.background.spawned(),
            tasks_refused: 0,
            polls: counters.polls.get(),
            turns: counters.turns.get(),
            queue_depth: counters.queued.get(),
            channels: counters.channels.get(),
            timers: counters.timers.get(),
            wake_ups: counters.wake_ups.get(),
            busy_time: Duration::from_nanos(counters.busy_nanos.get()),
            cpu_time: Duration::ZERO,
            panics: counters.panics.load(Ordering::Relaxed),
            stalls: counters.stalls.get(),
            off_loop_polls: counters.off_loop_polls.get(),
            blocking_queued: counters.blocking_queued.get(),
            blocking_running: counters.blocking_running.get(),
            dead_loops: 0,
            tokio_tasks: 0,
            pooled_idle: counters.pooled_idle.get(),
            zero_copy_bytes: counters.zero_copy_bytes.get(),
            throttle_waits: counters.throttle_waits.get(),
            aged_out: counters.aged_out.get(),
            stalled_peers: counters.stalled_peers.get(),
            closes: (counters.closes.each_ref()).map(|count| count.load(Ordering::Relaxed)),
        }
    }
}

impl Sum for Metrics {
    fn sum<I: Iterator<Item = Self>>(readings: I) -> Self {
        readings.fold(Self::default(), |a, b| Self {
            tasks_live: a.tasks_live + b.tasks_live,
            tasks_spawned: a.tasks_spawned + b.tasks_spawned,
            tasks_refused: a.tasks_refused + b.tasks_refused,
            polls: a.polls + b.polls,
            turns: a.turns + b.turns,
            queue_depth: a.queue_depth + b.queue_depth,
            channels: a.channels + b.channels,
            timers: a.timers + b.timers,
            wake_ups: a.wake_ups + b.wake_ups,
            busy_time: a.busy_time + b.busy_time,
            cpu_time: a.cpu_time + b.cpu_time,
            panics: a.panics + b.panics,
            stalls: a.stalls + b.stalls,
            off_loop_polls: a.off_loop_polls + b.off_loop_polls,
            blocking_queued: a.blocking_queued + b.blocking_queued,
            blocking_running: a.blocking_running + b.blocking_running,
            dead_loops: a.dead_loops + b.dead_loops,
            tokio_tasks: a.tokio_tasks + b.tokio_tasks,
            pooled_idle: a.pooled_idle + b.pooled_idle,
            zero_copy_bytes: a.zero_copy_bytes + b.zero_copy_bytes,
            throttle_waits: a.throttle_waits + b.throttle_waits,
            aged_out: a.aged_out + b.aged_out,
            stalled_peers: a.stalled_peers + b.stalled_peers,
            closes: std::array::from_fn(|reason| a.closes[reason] + b.closes[reason]),
        })
    }
}
