//! Moving an interval's next tick.

use futures::StreamExt;
use loopgroup::time::{self, Interval, MissedTicks, interval};
use tokio_test::{assert_pending, task};

use crate::fixtures::*;

/// The next three ticks' arrivals, for a period of 10 ms and a reset at 25 ms.
fn ticks_after(missed: MissedTicks, reset: impl FnOnce(&mut Interval)) -> [u128; 3] {
    paused(async {
        let (start, mut ticks) = (time::now(), interval(ms(10)).missed_ticks(missed));
        time::advance(ms(25)).await;
        reset(&mut ticks);
        let mut arrivals = [0; 3];
        for arrival in &mut arrivals {
            ticks.tick().await;
            *arrival = (time::now() - start).as_millis();
        }
        arrivals
    })
}

#[test]
fn a_reset_starts_a_new_schedule_and_forgets_missed_ticks() {
    let burst = MissedTicks::Burst;
    assert_eq!(
        ticks_after(burst, Interval::reset_immediately),
        [25, 35, 45]
    );
    assert_eq!(ticks_after(burst, |it| it.reset_after(ms(3))), [28, 38, 48]);
    assert_eq!(
        ticks_after(burst, |it| it.reset_at(time::now() + ms(50))),
        [75, 85, 95]
    );
}

#[test]
fn a_reset_into_the_past_misses_ticks() {
    let reset = |it: &mut Interval| it.reset_at(time::now() - ms(14));
    assert_eq!(ticks_after(MissedTicks::Burst, reset), [25, 25, 31]);
    assert_eq!(ticks_after(MissedTicks::Skip, reset), [25, 31, 41]);
    assert_eq!(ticks_after(MissedTicks::Delay, reset), [25, 35, 45]);
}

#[test]
fn a_reset_moves_the_wake_up_of_a_task_that_is_waiting() {
    paused(async {
        let mut ticks = interval(HOUR);
        ticks.reset_after(std::time::Duration::MAX);
        let mut waiter = task::spawn(());
        assert_pending!(waiter.enter(|cx, _| ticks.poll_next_unpin(cx)));
        ticks.reset_immediately();
        time::sleep(ms(1)).await;
        assert!(waiter.is_woken());
    });
}
