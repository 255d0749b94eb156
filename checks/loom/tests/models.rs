//! Each model holds for the real code, and is broken by each of its weakenings.

#![cfg(loom)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loopgroup_loom::First;

/// The queue's retry loops make an unbounded search too long. `LOOM_MAX_PREEMPTIONS` sets another.
const PREEMPTIONS: usize = 3;

macro_rules! models {
    ($($model:ident: $($weakening:ident),+;)+) => {$(
        mod $model {
            #[test]
            fn holds() {
                assert_eq!(super::violations(loopgroup_loom::real::$model), 0);
            }

            mod fails_with {$(
                #[test]
                fn $weakening() {
                    assert_ne!(crate::violations(loopgroup_loom::$weakening::$model), 0);
                }
            )+}
        }
    )+};
}

models! {
    no_message_is_left_with_a_sleeping_loop: weak_fence_in_push, weak_fence_in_fall_asleep;
    one_of_two_senders_wakes_the_loop:
        weak_fence_in_push, weak_fence_in_fall_asleep, split_swap_in_push;
    each_message_is_refused_or_drained: drain_before_close;
    clearing_keeps_a_newer_event: clear_ignores_tick, split_update_in_clear, relaxed_snapshot;
    waiters_hear_of_an_event: look_before_lock, look_before_announcing;
    waiters_hear_of_a_stop: look_before_lock, look_before_announcing;
}

/// Counts the executions that break the model's promise. Counting, rather than expecting a panic,
/// keeps a weakened model from passing because of some other fault.
fn violations(model: fn(First) -> bool) -> u64 {
    let tally = Arc::new([AtomicU64::new(0), AtomicU64::new(0)]);
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(PREEMPTIONS);
    for first in [First::Left, First::Right] {
        let tally = tally.clone();
        explorer.check(move || {
            tally[usize::from(model(first))].fetch_add(1, Relaxed);
        });
    }
    let [broken, kept] = tally.each_ref().map(|count| count.load(Relaxed));
    print!("broken in {broken} of {} executions: ", broken + kept);
    broken
}
