//! Random sequences of events, each checked against what a drain promises.

use std::collections::HashSet;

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

/// Work that never ends by itself.
fn hopeless(clean_ups: usize) -> WorkReading {
    let stuck = LoopReading {
        finished: false,
        asleep: false,
        progress: 0,
    };
    WorkReading {
        has_connections: true,
        has_handlers_tasks: true,
        clean_ups,
        more_to_come: false,
        idle: None,
        tokio_tasks: 3,
        tokio_busy_time: Duration::ZERO,
        is_tokio_saving: true,
        loops: vec![stuck],
    }
}

/// Changes one thing about the work, now and then.
fn stir(reading: &mut WorkReading, dice: &mut Dice, has_stopped: bool) {
    let which = dice.below(reading.loops.len() as u64) as usize;
    match dice.below(60) {
        0 | 1 => reading.more_to_come = false,
        2 | 3 => reading.idle = Some(dice.below(3)),
        4 => reading.idle = None,
        5..=8 if has_stopped => reading.loops[which].finished = true,
        9 => reading.loops[which].asleep ^= true,
        10..=15 => reading.loops[which].progress += 1,
        16 if !has_stopped => reading.loops.push(reading.loops[which]),
        17 | 18 => reading.has_connections = false,
        19 | 20 => reading.has_handlers_tasks = false,
        21 => reading.is_tokio_saving = false,
        24 | 25 => reading.tokio_busy_time += Duration::from_nanos(1),
        22 | 23 => reading.tokio_tasks = dice.below(4),
        _ => {}
    }
}

/// Returns whether connections were cut, whether tasks were, and whether a loop was given up on.
fn run_one_drain(seed: u64) -> [bool; 3] {
    let mut dice = Dice(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let times = DrainTimes {
        pace: dice.millis(&[0, 0, 300]),
        timeout: dice.millis(&[10, 500, 5000]),
        quiet_period: dice.millis(&[0, 0, 40, 300]),
        clean_ups: dice.millis(&[10, 1000]),
    };
    let (mut machine, mut work) = (DrainMachine::new(times), hopeless(dice.below(3) as usize));
    work.more_to_come = dice.below(2) == 0;
    let (began, may_hasten) = (Instant::now(), dice.below(4) == 0);
    assert_eq!(machine.step(began, &work), DrainAction::Nothing);
    machine.begin(began, times.total());

    let due = began + times.total();
    let latest = due + times.fifth() * 12 / 10 + times.clean_ups + LONGEST_STOP;
    let (mut now, mut is_hastened, mut cuts) = (began, false, [false; 2]);
    let (mut tasks_told_at, mut clean_ups_began, mut has_stopped) = (None, None, false);
    let mut moved_at = vec![(0, began)];
    loop {
        stir(&mut work, &mut dice, has_stopped);
        if may_hasten && dice.below(50) == 0 {
            machine.begin(now, dice.millis(&[0, 100, 60_000]));
            is_hastened = true;
        }
        moved_at.resize(work.loops.len(), (0, now));
        for (moved, event_loop) in moved_at.iter_mut().zip(&work.loops) {
            if event_loop.asleep || event_loop.progress != moved.0 {
                *moved = (event_loop.progress, now);
            }
        }
        let is_idle = work.idle.is_some() && !work.more_to_come;
        let tasks_had_their_time =
            tasks_told_at.is_some_and(|at| now >= due.max(at + times.fifth())) || is_hastened;
        let action = machine.step(now, &work);
        let holds = match action {
            DrainAction::WaitUntil(next) => {
                let all_finished = work.loops.iter().all(|it| it.finished) && !work.more_to_come;
                let holds = next > now && now < latest && !all_finished;
                now = next.min(now + dice.millis(&[0, 1, 7, 1000]));
                holds
            }
            DrainAction::Report(elapsed) => {
                let is_lost = |(it, moved): (&LoopReading, &(u64, Instant))| {
                    let late = now.saturating_duration_since(machine.deadline().unwrap());
                    let gave_up = now - moved.1 >= STUCK_AFTER || late >= LONGEST_STOP;
                    it.finished || (Some(now) >= machine.deadline() && gave_up)
                };
                assert!(has_stopped && elapsed == now - began, "seed {seed}");
                assert!(work.loops.iter().zip(&moved_at).all(is_lost), "seed {seed}");
                machine.begin(now, Duration::ZERO);
                assert_eq!(machine.step(now, &work), DrainAction::Nothing);
                return [cuts[0], cuts[1], work.loops.iter().any(|it| !it.finished)];
            }
            _ if has_stopped => false,
            DrainAction::TellBatches(_) | DrainAction::Hurry(_) => tasks_told_at.is_none(),
            DrainAction::Cut(Cut::Connections) => {
                cuts[0] = true;
                work.has_connections && (now >= due || is_hastened)
            }
            DrainAction::TellTasks => {
                tasks_told_at.replace(now).is_none() && (cuts[0] || !work.has_connections)
            }
            DrainAction::Cut(_) => {
                cuts[1] = true;
                !is_idle && tasks_had_their_time
            }
            DrainAction::GiveUpOnTokio => is_idle && work.tokio_tasks > 0 && tasks_had_their_time,
            DrainAction::CleanUp => {
                (work.clean_ups, work.idle) = (work.clean_ups - 1, None);
                clean_ups_began.get_or_insert(now);
                tasks_told_at.is_some()
            }
            DrainAction::Stop => {
                has_stopped = true;
                let had_their_time = match clean_ups_began {
                    Some(at) => now >= at + times.clean_ups,
                    None => tasks_had_their_time || work.idle.is_none(),
                };
                is_hastened
                    || work.clean_ups == 0 && (is_idle || had_their_time || work.more_to_come)
            }
            DrainAction::Nothing => false,
        };
        assert!(holds, "seed {seed}: {action:?} at {:?}", now - began);
    }
}

#[test]
fn every_drain_takes_its_steps_in_order_and_gives_each_its_time() {
    let kinds: HashSet<_> = (1..=5000).map(run_one_drain).collect();
    assert_eq!(kinds.len(), 8, "the seeds must reach every kind of ending");
}

/// The actions of a drain in which nothing ever ends, with their times.
fn timeline(times: DrainTimes, total: Duration) -> Vec<(Duration, DrainAction)> {
    let (mut machine, mut work) = (DrainMachine::new(times), hopeless(2));
    let (began, mut passed, mut actions) = (Instant::now(), Duration::ZERO, Vec::new());
    machine.begin(began, total);
    loop {
        match machine.step(began + passed, &work) {
            DrainAction::WaitUntil(next) => passed = next - began,
            DrainAction::Nothing => return actions,
            action => {
                work.clean_ups -= usize::from(action == DrainAction::CleanUp);
                actions.push((passed, action));
            }
        }
    }
}

#[test]
fn with_the_default_times_a_drain_in_which_all_hangs_takes_under_24_seconds() {
    let ms = Duration::from_millis;
    let expected = [
        (ms(0), DrainAction::TellBatches(PACED_BATCHES)),
        (ms(12_000), DrainAction::Hurry(ms(1500))),
        (ms(15_000), DrainAction::Cut(Cut::Connections)),
        (ms(15_300), DrainAction::TellTasks),
        (ms(18_300), DrainAction::Cut(Cut::Tasks)),
        (ms(18_600), DrainAction::CleanUp),
        (ms(21_100), DrainAction::CleanUp),
        (ms(23_600), DrainAction::Stop),
        (ms(23_600), DrainAction::Report(ms(23_600))),
    ];
    let times = DrainTimes::default();
    assert_eq!(timeline(times, times.total()), expected);
}

#[test]
fn a_pace_spreads_the_batches_evenly_and_shrinks_with_a_shorter_timeout() {
    let times = DrainTimes {
        pace: Duration::from_secs(45),
        ..DrainTimes::default()
    };
    for (total, pace) in [(60, 45), (4, 3), (600, 45)] {
        let (mut batches, pace) = (0, Duration::from_secs(pace));
        for (at, action) in timeline(times, Duration::from_secs(total)) {
            if let DrainAction::TellBatches(told) = action {
                assert_eq!((told, at), (batches + 1, pace / 256 * batches as u32));
                batches = told;
            }
        }
        assert_eq!(batches, PACED_BATCHES);
    }
}

/// When and how a drain ends its wait for tokio's tasks, of which `left(ms)` live after so many milliseconds.
/// They run until `busy_until`.
fn end_among_tokios_tasks(busy_until: u64, left: impl Fn(u64) -> u64) -> (u64, DrainAction) {
    let (times, began) = (DrainTimes::default(), Instant::now());
    let (mut machine, mut work, mut passed) = (DrainMachine::new(times), hopeless(0), 0);
    (work.has_connections, work.has_handlers_tasks) = (false, false);
    (work.idle, work.is_tokio_saving) = (Some(0), false);
    machine.begin(began, times.total());
    loop {
        work.tokio_tasks = left(passed);
        work.tokio_busy_time = Duration::from_millis(passed.min(busy_until));
        match machine.step(began + Duration::from_millis(passed), &work) {
            DrainAction::WaitUntil(next) => passed = (next - began).as_millis() as u64,
            DrainAction::TellBatches(_) | DrainAction::TellTasks => {}
            action => return (passed, action),
        }
    }
}

#[test]
fn tokios_tasks_are_waited_for_while_they_keep_ending() {
    use DrainAction::{GiveUpOnTokio, Stop};
    let ending_slowly = |count: u64| move |ms: u64| count.saturating_sub(ms / 900);
    assert_eq!(end_among_tokios_tasks(0, |_| 0), (0, Stop));
    assert_eq!(end_among_tokios_tasks(0, |_| 2), (1000, Stop));
    assert_eq!(end_among_tokios_tasks(0, ending_slowly(5)), (4500, Stop));
    let beside_an_endless_one = |ms| 1 + ending_slowly(5)(ms);
    assert_eq!(
        end_among_tokios_tasks(0, beside_an_endless_one),
        (5500, Stop)
    );
    let coming_and_going = |ms| 1 + ms / 100 % 2;
    assert_eq!(end_among_tokios_tasks(0, coming_and_going), (1000, Stop));
    let too_many = ending_slowly(50);
    assert_eq!(end_among_tokios_tasks(0, too_many), (15_000, GiveUpOnTokio));
}

#[test]
fn a_task_of_tokios_is_waited_for_while_it_runs_but_not_for_ever() {
    use DrainAction::Stop;
    assert_eq!(end_among_tokios_tasks(1500, |_| 1), (2500, Stop));
    let ends_late = |ms| u64::from(ms < 2900);
    assert_eq!(end_among_tokios_tasks(2900, ends_late), (2900, Stop));
    assert_eq!(end_among_tokios_tasks(u64::MAX, |_| 1), (3000, Stop));
}
