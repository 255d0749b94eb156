//! Random sequences of events, each checked against what a drain promises.

use super::*;

/// xorshift, so that a failure names a seed that repeats it.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0 % bound
    }

    fn millis(&mut self, choices: &[u64]) -> Duration {
        Duration::from_millis(choices[self.below(choices.len() as u64) as usize])
    }
}

/// Changes one thing about the work, now and then.
fn stir(reading: &mut WorkReading, dice: &mut Dice, is_cut: bool) {
    let which = dice.below(reading.loops.len() as u64) as usize;
    match dice.below(40) {
        0 | 1 => reading.more_to_come = false,
        2 | 3 => reading.idle = Some(dice.below(3)),
        4 => reading.idle = None,
        5..=8 if is_cut => reading.loops[which].finished = true,
        9 => reading.loops[which].asleep ^= true,
        10..=15 => reading.loops[which].progress += 1,
        16 if !is_cut => reading.loops.push(reading.loops[which]),
        _ => {}
    }
}

/// Returns whether the cut came before the deadline, and whether a loop was given up on.
fn run_one_drain(seed: u64) -> (bool, bool) {
    let mut dice = Dice(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let mut quiet_period = dice.millis(&[0, 0, 40, 300]);
    let mut machine = DrainMachine::new(quiet_period);
    let busy = LoopReading {
        finished: false,
        asleep: false,
        progress: 0,
    };
    let mut reading = WorkReading {
        has_clean_up: dice.below(2) == 0,
        more_to_come: dice.below(2) == 0,
        idle: None,
        loops: vec![busy],
    };
    let (began, timeout) = (Instant::now(), dice.millis(&[0, 10, 500, 5000]));
    assert_eq!(machine.step(began, &reading), DrainAction::Nothing);
    machine.begin(began, timeout);

    let (mut now, mut deadline) = (began, began + timeout);
    let (mut quiet, mut cut_at) = ((None, began), None::<Instant>);
    let mut moved_at = vec![(0, began)];
    loop {
        stir(&mut reading, &mut dice, cut_at.is_some());
        if dice.below(100) == 0 {
            let timeout = dice.millis(&[0, 100, 60_000]);
            machine.begin(now, timeout);
            deadline = deadline.min(now + timeout);
        }
        let idle = reading.idle.filter(|_| !reading.more_to_come);
        if quiet.0 != idle {
            let share = deadline.saturating_duration_since(now) / 2;
            let longest = if reading.has_clean_up {
                share
            } else {
                quiet_period
            };
            quiet = (idle, now + quiet_period.min(longest));
        }
        moved_at.resize(reading.loops.len(), (0, now));
        for (moved, event_loop) in moved_at.iter_mut().zip(&reading.loops) {
            if event_loop.asleep || event_loop.progress != moved.0 {
                *moved = (event_loop.progress, now);
            }
        }
        let quiet_until = idle.map(|_| quiet.1);
        let cut_due = quiet_until.map_or(deadline, |enough| enough.min(deadline));
        let all_finished = reading.loops.iter().all(|event_loop| event_loop.finished);

        match (machine.step(now, &reading), cut_at) {
            (DrainAction::CleanUp, None) => {
                let is_due = reading.has_clean_up && (cut_due..deadline).contains(&now);
                assert!(is_due, "seed {seed}: cleans up out of turn");
                quiet_period = Duration::ZERO;
                (reading.has_clean_up, reading.idle) = (dice.below(2) == 0, None);
            }
            (DrainAction::Cut, None) => {
                let skips = reading.has_clean_up && now < deadline;
                assert!(!skips, "seed {seed}: skips a clean-up");
                assert!(now >= cut_due, "seed {seed}: cut early");
                cut_at = Some(now);
            }
            (DrainAction::WaitUntil(next), _) => {
                assert!(next > now, "seed {seed}: spins");
                match cut_at {
                    None => assert!(next <= cut_due, "seed {seed}: sleeps past the cut"),
                    Some(at) => {
                        let limit = deadline.max(at + LONGEST_CUT);
                        assert!(now < limit, "seed {seed}: waits without end");
                        let over = all_finished && !reading.more_to_come;
                        assert!(!over, "seed {seed}: waits for nothing");
                    }
                }
                now = next.min(now + dice.millis(&[0, 1, 7, 1000]));
            }
            (DrainAction::Report(elapsed), Some(at)) => {
                assert_eq!(elapsed, now - began, "seed {seed}");
                for (event_loop, moved) in reading.loops.iter().zip(&moved_at) {
                    let hopeless = now - moved.1 >= STUCK_AFTER || now - at >= LONGEST_CUT;
                    let may_leave = event_loop.finished || (now >= deadline && hopeless);
                    assert!(may_leave, "seed {seed}: gave up on a loop that is at work");
                }
                machine.begin(now, Duration::ZERO);
                assert_eq!(machine.step(now, &reading), DrainAction::Nothing);
                return (at < deadline, !all_finished);
            }
            (action, _) => panic!("seed {seed}: {action:?} out of order"),
        }
    }
}

#[test]
fn every_drain_cuts_once_on_time_and_then_reports_once() {
    let kinds: std::collections::HashSet<_> = (1..=5000).map(run_one_drain).collect();
    assert_eq!(kinds.len(), 4, "the seeds must reach every kind of ending");
}
