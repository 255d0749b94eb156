use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

struct Task;

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arm(u64),
    Cancel(usize),
    BringForward(usize, u64),
    Fire(u64),
    NextDeadline,
    Shrink,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0..40u64).prop_map(Step::Arm),
        2 => any::<usize>().prop_map(Step::Cancel),
        2 => (any::<usize>(), 0..40u64).prop_map(|(n, at)| Step::BringForward(n, at)),
        1 => (0..25u64).prop_map(Step::Fire),
        1 => Just(Step::NextDeadline),
        1 => Just(Step::Shrink),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn behaves_like_a_sorted_list(steps in prop::collection::vec(step(), 0..300)) {
        let origin = Instant::now();
        let at = |millis| origin + Duration::from_millis(millis);
        let mut timers = Timers::new(origin);
        // Every timer ever armed, so that stale keys are tried too.
        let mut armed: Vec<(TimerKey, Waker)> = Vec::new();
        let mut list: Vec<(u64, usize)> = Vec::new();

        for step in steps {
            match step {
                Step::Arm(millis) => {
                    let waker = Waker::from(Arc::new(Task));
                    list.push((millis, armed.len()));
                    armed.push((timers.arm(at(millis), armed.len() as u64, waker.clone()), waker));
                }
                Step::Cancel(n) if !armed.is_empty() => {
                    let n = n % armed.len();
                    let listed = list.extract_if(.., |timer| timer.1 == n).count() == 1;
                    let cancelled = timers.cancel(armed[n].0).map(|waker| waker.data());
                    prop_assert_eq!(cancelled, listed.then(|| armed[n].1.data()));
                }
                Step::BringForward(n, millis) if !armed.is_empty() => {
                    let n = n % armed.len();
                    timers.bring_forward(armed[n].0, at(millis));
                    if let Some(timer) = list.iter_mut().find(|timer| timer.1 == n) {
                        timer.0 = timer.0.min(millis);
                    }
                }
                Step::Fire(millis) => {
                    for (_, n) in list.extract_if(.., |timer| timer.0 <= millis) {
                        let fired = timers.pop_due(at(millis)).map(|waker| waker.data());
                        prop_assert_eq!(fired, Some(armed[n].1.data()));
                    }
                    prop_assert!(timers.pop_due(at(millis)).is_none());
                    // Otherwise the loop would spin.
                    prop_assert!(timers.next_look().is_none_or(|look| look > at(millis)));
                }
                Step::NextDeadline => {
                    prop_assert_eq!(timers.next_deadline(), list.first().map(|timer| at(timer.0)));
                }
                Step::Shrink => timers.shrink(),
                Step::Cancel(_) | Step::BringForward(..) => {}
            }
            list.sort_unstable();
            prop_assert_eq!(timers.len(), list.len());
            prop_assert_eq!(timers.next_look().is_some(), !list.is_empty());
            prop_assert!(timers.next_look() <= list.first().map(|timer| at(timer.0)));
        }
    }
}

#[test]
fn no_turn_has_more_than_a_listful_to_sort() {
    let origin = Instant::now();
    let mut timers = Timers::new(origin);
    let count = 3 * MOST_UNSORTED as u64;
    for n in 0..count {
        timers.arm(
            origin + Duration::from_secs(count - n),
            n,
            Waker::noop().clone(),
        );
        assert!(timers.unsorted.len() <= MOST_UNSORTED);
    }
    for second in 1..=count {
        let due = std::iter::from_fn(|| timers.pop_due(origin + Duration::from_secs(second)));
        assert_eq!(due.count(), 1);
    }
}

#[test]
fn timeouts_of_one_length_need_no_heap_even_beside_shorter_and_distant_timers() {
    let origin = Instant::now();
    let mut timers = Timers::new(origin);
    let mut arm = |seconds| {
        let deadline = origin + Duration::from_secs(seconds);
        timers.arm(deadline, 0, Waker::noop().clone());
    };
    (0..3).for_each(|day| arm(86_400 * (day + 1)));
    (0..100).for_each(|now| arm(now + 600));
    for now in 100..200 {
        arm(now + 600);
        arm(now + 5);
    }
    timers.next_deadline();
    let (distant, refused_behind_them, short) = (3, 4, 100);
    assert_eq!(timers.heap.len(), distant + refused_behind_them + short);
}
