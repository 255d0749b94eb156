//! A paused clock.

use std::thread;
use std::time::{Duration, Instant};

use futures::FutureExt;
use loopgroup::task::{spawn_blocking, spawn_local, yield_now};
use loopgroup::time::{self, advance, now, sleep, timeout};

use crate::fixtures::*;
use crate::support::run;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[test]
fn it_stands_still_while_a_task_is_ready_and_jumps_when_all_wait() {
    paused(async {
        let start = now();
        let sleepers = [3, 1, 2].map(|n| spawn_local(sleep(n * HOUR).map(move |()| now() - start)));
        for _ in 0..2000 {
            yield_now().await;
        }
        assert_eq!(now(), start);
        let woke_at = futures::future::try_join_all(sleepers).await.unwrap();
        assert_eq!(woke_at, [3 * HOUR, HOUR, 2 * HOUR]);
    });
}

#[test]
fn advance_returns_after_the_tasks_that_came_due_have_run() {
    paused(async {
        let start = now();
        let due: Vec<_> = (1..=3000).map(|n| spawn_local(sleep(ms(n)))).collect();
        let not_due = spawn_local(sleep(ms(3001)));
        yield_now().await;
        advance(ms(3000)).await;
        assert!(due.iter().all(|task| task.is_finished()) && !not_due.is_finished());
        assert_eq!(now() - start, ms(3000));
    });
}

#[test]
fn advance_takes_any_duration() {
    paused(async {
        let start = now();
        advance(Duration::ZERO).await;
        assert_eq!(now(), start);
        advance(Duration::MAX).await;
        assert!(now() - start > 876_000 * HOUR);
    });
}

#[test]
fn advance_needs_a_paused_clock() {
    assert_says(panic_of(|| run(advance(HOUR))), "call `time::pause` first");
}

#[test]
fn a_resumed_clock_runs_on_from_what_it_showed() {
    paused(async {
        let start = now();
        advance(HOUR).await;
        time::resume();
        let really = Instant::now();
        sleep(ms(5)).await;
        assert!(really.elapsed() >= ms(5));
        assert!((HOUR + ms(5)..2 * HOUR).contains(&(now() - start)));
    });
}

#[test]
fn it_does_not_jump_past_a_blocking_job() {
    paused(async {
        let start = now();
        let job = spawn_blocking(|| thread::sleep(ms(10)));
        timeout(ms(1), job).await.unwrap().unwrap();
        sleep(HOUR).await;
        assert_eq!(now() - start, HOUR);
    });
}

#[test]
fn it_does_not_jump_to_a_timer_that_means_never() {
    let group = group(1);
    let answer = paused(async { timeout(Duration::MAX, group.schedule(ms(5), || 7)).await });
    assert_eq!(answer.unwrap().unwrap(), 7);
}

#[test]
fn it_jumps_over_thousands_of_years() {
    let group = group(1);
    for years in [1000, 5000] {
        let slept = group.spawn(async move {
            time::pause();
            let start = now();
            sleep(years * YEAR).await;
            now() - start
        });
        assert_eq!(run(slept).unwrap(), years * YEAR);
    }
}

#[test]
fn never_is_no_nearer_after_thousands_of_years() {
    let (group, other) = (group(1), group(1));
    let answer = group.spawn(async move {
        time::pause();
        let slow = async {
            sleep(5000 * YEAR).await;
            sleep(4500 * YEAR).await;
            other.schedule(ms(5), || 7).await
        };
        timeout(Duration::MAX, slow).await
    });
    assert_eq!(run(answer).unwrap().unwrap().unwrap(), 7);
}

#[test]
fn other_loops_keep_their_own_time() {
    let group = group(1);
    paused(async {
        advance(HOUR).await;
        assert!(group.submit(now).await.unwrap() <= Instant::now());
    });
}

#[test]
fn a_delay_counts_on_the_clock_of_the_loop_that_runs_the_closure() {
    let group = group(1);
    let from_the_future = paused(async {
        advance(HOUR).await;
        [group.schedule(ms(1), || ())]
    });
    run(futures::future::try_join_all(from_the_future)).unwrap();

    let start = group.spawn(async {
        time::pause();
        advance(HOUR).await;
        now()
    });
    let start = run(start).unwrap();
    assert_eq!(run(group.schedule(ms(10), now)).unwrap() - start, ms(10));
}
