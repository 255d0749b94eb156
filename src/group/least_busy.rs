//! The chooser that goes by how busy the loops have been.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::event_loop::EventLoop;
use crate::sync::lock;
use crate::sys;

/// How often the loops' busy time is read, at most.
const SAMPLE_PERIOD: Duration = Duration::from_millis(20);
/// Busy time that is this long ago counts for 1/e.
const MEMORY: Duration = Duration::from_millis(250);
/// The weight of a loop that is never idle, beside 1 for one that always is.
const LEAST_WEIGHT: f64 = 0.001;

/// Favours the loops that have been idle lately, for connections that differ much in cost.
///
/// Each loop gets a share of the choices by the square of the fraction of its time that it was idle,
/// over about the last quarter of a second. So one that is half busy gets a fifth beside an idle one,
/// and a burst is spread by the same shares. A loop that is stuck in a poll is passed over. Each choice takes a lock and looks at every loop. Only choices
/// look, so after a longer pause between two, the first goes by the average over that pause.
///
/// It cannot move a connection that turns heavy later. A [maximum age](crate::pipeline::Pipeline::max_age)
/// has clients come back to be placed anew.
///
/// ```
/// use loopgroup::{EventLoopGroup, chooser::LeastBusyChooser};
///
/// let group = EventLoopGroup::builder().size(2).chooser(LeastBusyChooser::new).build()?;
/// assert_ne!(group.next(), group.next());
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct LeastBusyChooser {
    loops: Box<[EventLoop]>,
    shares: Mutex<Shares>,
}

impl LeastBusyChooser {
    /// Chooses among `loops`.
    ///
    /// # Panics
    ///
    /// Panics if there are no loops.
    #[track_caller]
    pub fn new(loops: &[EventLoop]) -> Self {
        assert!(!loops.is_empty(), "a chooser needs at least one loop");
        Self {
            loops: loops.into(),
            shares: Mutex::new(Shares::new(sys::now(), loops.iter().map(BusyReading::of))),
        }
    }

    pub(super) fn next(&self) -> &EventLoop {
        let mut shares = lock(&self.shares);
        shares.sample(sys::now(), self.loops.iter().map(BusyReading::of));
        let mut picks = (0..self.loops.len()).map(|_| &self.loops[shares.next()]);
        let first = picks.next().expect("there is at least one loop");
        let mut picks = [first].into_iter().chain(picks);
        picks.find(|it| !it.is_stuck()).unwrap_or(first)
    }
}

#[derive(Clone, Copy, Debug)]
struct BusyReading {
    busy: Duration,
    turns: u64,
    is_in_turn: bool,
}

impl BusyReading {
    fn of(event_loop: &EventLoop) -> Self {
        let shared = &event_loop.shared;
        let in_turns = Duration::from_nanos(shared.counters.busy_nanos.get());
        Self {
            busy: in_turns.max(shared.tokio.read().busy_time),
            turns: shared.counters.turns.get(),
            is_in_turn: !event_loop.is_idle(),
        }
    }
}

/// Each loop's share of the choices. It is handed the time and the readings.
#[derive(Debug)]
struct Shares {
    sampled_at: Instant,
    loops: Vec<LoopShare>,
}

#[derive(Debug)]
struct LoopShare {
    last: BusyReading,
    busy_fraction: f64,
    /// How far the loop is behind its share of the choices.
    owed: f64,
}

impl Shares {
    fn new(now: Instant, readings: impl Iterator<Item = BusyReading>) -> Self {
        let share = |last| LoopShare {
            last,
            busy_fraction: 0.0,
            owed: 0.0,
        };
        Self {
            sampled_at: now,
            loops: readings.map(share).collect(),
        }
    }

    fn sample(&mut self, now: Instant, readings: impl Iterator<Item = BusyReading>) {
        let passed = now - self.sampled_at;
        if passed < SAMPLE_PERIOD {
            return;
        }
        self.sampled_at = now;
        let kept = (-passed.div_duration_f64(MEMORY)).exp();
        for (share, reading) in self.loops.iter_mut().zip(readings) {
            let last = std::mem::replace(&mut share.last, reading);
            // Busy time is published when a turn ends, so one long turn would pass for idleness.
            let fraction = match reading.is_in_turn && reading.turns == last.turns {
                true => 1.0,
                false => (reading.busy.saturating_sub(last.busy)).div_duration_f64(passed),
            };
            share.busy_fraction = kept * share.busy_fraction + (1.0 - kept) * fraction.min(1.0);
        }
    }

    /// A smooth weighted round robin: each is owed its share, and who is owed most gets the choice.
    fn next(&mut self) -> usize {
        let weight = |share: &LoopShare| (1.0 - share.busy_fraction).powi(2).max(LEAST_WEIGHT);
        let total: f64 = self.loops.iter().map(weight).sum();
        for share in &mut self.loops {
            share.owed += weight(share) / total;
        }
        let owed = |index: &usize| self.loops[*index].owed;
        let most = (0..self.loops.len()).max_by(|a, b| owed(a).total_cmp(&owed(b)));
        let most = most.expect("there is at least one loop");
        self.loops[most].owed -= 1.0;
        most
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How 1,000 choices are spread after each of these spells, in which each loop is busy for a
    /// percentage of the time. 100 stands for a turn that does not end.
    fn spread(spells: &[(Duration, [u32; 3])]) -> [usize; 3] {
        let idle = BusyReading {
            busy: Duration::ZERO,
            turns: 0,
            is_in_turn: false,
        };
        let (mut now, mut readings) = (Instant::now(), [idle; 3]);
        let mut shares = Shares::new(now, readings.into_iter());
        for (time, percentages) in spells {
            now += *time;
            for (reading, percent) in readings.iter_mut().zip(percentages) {
                reading.is_in_turn = *percent == 100;
                if !reading.is_in_turn {
                    (reading.busy, reading.turns) =
                        (reading.busy + *time * *percent / 100, reading.turns + 1);
                }
            }
            shares.sample(now, readings.into_iter());
        }
        let mut counts = [0; 3];
        (0..1000).for_each(|_| counts[shares.next()] += 1);
        counts
    }

    #[test]
    fn a_burst_is_spread_by_recent_idleness() {
        let long = Duration::from_secs(10);
        for (spells, expected) in [
            (&[(long, [0, 0, 50])][..], [444, 444, 111]),
            (&[(long, [10, 11, 12])], [341, 333, 326]),
            (&[(long, [100, 0, 0])], [0, 500, 500]),
            (&[(long, [100, 100, 100])], [333, 333, 333]),
            (&[(long, [90, 0, 0]), (long, [0, 0, 90])], [498, 498, 5]),
        ] {
            let counts = spread(spells);
            let is_close = (0..3).all(|index| counts[index].abs_diff(expected[index]) <= 1);
            assert!(is_close, "{counts:?} for {spells:?}");
        }
    }
}
