//! Timing one side's part of a round.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

pub struct Lap {
    /// The real time that it took, whichever clock it was judged by.
    pub elapsed: Duration,
    pub nanos_each: f64,
}

pub struct Stopwatch {
    clock: fn() -> Duration,
    reading: Duration,
    started: Instant,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self::by(|| read(ClockId::Monotonic))
    }

    /// Counts the CPU time of the calling thread, for work that mostly waits.
    pub fn of_this_thread() -> Self {
        Self::by(|| read(ClockId::ThreadCPUTime))
    }

    /// Counts the CPU time of all other threads, for a server whose client is the calling thread.
    pub fn of_other_threads() -> Self {
        Self::by(|| {
            let own = read(ClockId::ThreadCPUTime);
            read(ClockId::ProcessCPUTime) - own
        })
    }

    fn by(clock: fn() -> Duration) -> Self {
        let (reading, started) = (clock(), Instant::now());
        Self {
            clock,
            reading,
            started,
        }
    }

    pub fn stop(self, operations: usize) -> Lap {
        let cost = (self.clock)().saturating_sub(self.reading);
        Lap {
            elapsed: self.started.elapsed(),
            nanos_each: cost.as_nanos() as f64 / operations as f64,
        }
    }
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock)
        .try_into()
        .expect("these clocks are never negative")
}
