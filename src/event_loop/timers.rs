//! The timer store: a binary heap that knows where each timer sits, so that any can be removed.
//!
//! It is handed the time and calls no waker. Wakers that it lets go of are returned, because
//! dropping one may run code that comes back to the store.

use std::task::Waker;
use std::time::Instant;

use slab::Slab;

/// Names one arming of a timer. Once that has fired or been cancelled, the key matches nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimerKey {
    slot: usize,
    generation: u64,
}

#[derive(Default)]
pub(crate) struct Timers {
    heap: Vec<Node>,
    entries: Slab<Entry>,
    generations: u64,
}

#[derive(Clone, Copy)]
struct Node {
    deadline: Instant,
    /// Breaks ties between equal deadlines.
    order: u64,
    slot: usize,
}

impl Node {
    #[inline]
    fn fires_before(&self, other: &Self) -> bool {
        // Without `&&` and `||`, whose branches a heap mispredicts half of the time.
        (self.deadline < other.deadline)
            | ((self.deadline == other.deadline) & (self.order < other.order))
    }
}

struct Entry {
    waker: Waker,
    generation: u64,
    position: usize,
}

impl Timers {
    pub(crate) fn len(&self) -> usize {
        self.heap.len()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.heap.first().map(|node| node.deadline)
    }

    #[inline]
    pub(crate) fn arm(&mut self, deadline: Instant, order: u64, waker: Waker) -> TimerKey {
        self.generations += 1;
        let (generation, position) = (self.generations, self.heap.len());
        let slot = self.entries.insert(Entry {
            waker,
            generation,
            position,
        });
        self.heap.push(Node {
            deadline,
            order,
            slot,
        });
        self.sift_up(position);
        TimerKey { slot, generation }
    }

    /// The waker of a timer that has not fired yet.
    #[inline]
    pub(crate) fn waker_mut(&mut self, key: TimerKey) -> Option<&mut Waker> {
        self.entry(key).map(|entry| &mut entry.waker)
    }

    /// Makes a timer fire no later than `deadline`.
    pub(crate) fn bring_forward(&mut self, key: TimerKey, deadline: Instant) {
        if let Some(&mut Entry { position, .. }) = self.entry(key) {
            self.heap[position].deadline = self.heap[position].deadline.min(deadline);
            self.sift_up(position);
        }
    }

    #[inline]
    pub(crate) fn cancel(&mut self, key: TimerKey) -> Option<Waker> {
        let position = self.entry(key)?.position;
        Some(self.remove(position))
    }

    /// Removes the earliest timer, if it is due.
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<Waker> {
        (self.next_deadline()? <= now).then(|| self.remove(0))
    }

    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Waker> {
        self.heap.clear();
        self.entries.drain().map(|entry| entry.waker)
    }

    #[inline]
    fn entry(&mut self, key: TimerKey) -> Option<&mut Entry> {
        self.entries
            .get_mut(key.slot)
            .filter(|entry| entry.generation == key.generation)
    }

    fn remove(&mut self, position: usize) -> Waker {
        let removed = self.heap.swap_remove(position);
        if position < self.heap.len() {
            if self.heap[position].fires_before(&removed) {
                self.sift_up(position);
            } else {
                self.sift_down(position);
            }
        }
        self.entries.remove(removed.slot).waker
    }

    fn sift_up(&mut self, mut position: usize) {
        let node = self.heap[position];
        while position > 0 {
            let parent = (position - 1) / 2;
            if !node.fires_before(&self.heap[parent]) {
                break;
            }
            self.place(self.heap[parent], position);
            position = parent;
        }
        self.place(node, position);
    }

    fn sift_down(&mut self, mut position: usize) {
        let node = self.heap[position];
        loop {
            let (left, right) = (2 * position + 1, 2 * position + 2);
            let child = match self.heap.get(right) {
                Some(sibling) if sibling.fires_before(&self.heap[left]) => right,
                _ => left,
            };
            if !self
                .heap
                .get(child)
                .is_some_and(|child| child.fires_before(&node))
            {
                break;
            }
            self.place(self.heap[child], position);
            position = child;
        }
        self.place(node, position);
    }

    #[inline]
    fn place(&mut self, node: Node, position: usize) {
        self.heap[position] = node;
        self.entries[node.slot].position = position;
    }
}

#[cfg(test)]
mod tests {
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
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            6 => (0..40u64).prop_map(Step::Arm),
            2 => any::<usize>().prop_map(Step::Cancel),
            2 => (any::<usize>(), 0..40u64).prop_map(|(n, at)| Step::BringForward(n, at)),
            1 => (0..25u64).prop_map(Step::Fire),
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
            let mut timers = Timers::default();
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
                    }
                    Step::Cancel(_) | Step::BringForward(..) => {}
                }
                list.sort_unstable();
                prop_assert_eq!(timers.len(), list.len());
                prop_assert_eq!(timers.next_deadline(), list.first().map(|timer| at(timer.0)));
            }
        }
    }
}
