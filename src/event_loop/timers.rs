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

pub(crate) struct Timers {
    heap: Vec<Node>,
    entries: Slab<Entry>,
    generations: u64,
    origin: Instant,
}

#[derive(Clone, Copy)]
struct Node {
    /// Lower fires earlier. It is one number so that comparing takes no branch:
    /// `| seconds from the origin: 40 bits | nanoseconds: 30 | order: 58 |`
    rank: u128,
    slot: usize,
}

const ORDER_MASK: u128 = (1 << 58) - 1;

impl Node {
    #[inline]
    fn fires_before(&self, other: &Self) -> bool {
        self.rank < other.rank
    }
}

struct Entry {
    waker: Waker,
    deadline: Instant,
    generation: u64,
    position: usize,
}

impl Timers {
    /// Deadlines before `origin` count as equal.
    pub(crate) fn new(origin: Instant) -> Self {
        Self {
            heap: Vec::new(),
            entries: Slab::new(),
            generations: 0,
            origin,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.heap.len()
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.heap
            .first()
            .map(|node| self.entries[node.slot].deadline)
    }

    /// `order` breaks ties between equal deadlines.
    #[inline]
    pub(crate) fn arm(&mut self, deadline: Instant, order: u64, waker: Waker) -> TimerKey {
        self.generations += 1;
        let (generation, position) = (self.generations, self.heap.len());
        let slot = self.entries.insert(Entry {
            waker,
            deadline,
            generation,
            position,
        });
        let node = Node {
            rank: self.rank(deadline, order.into()),
            slot,
        };
        self.heap.push(node);
        self.sift_up(node, position);
        TimerKey { slot, generation }
    }

    #[inline]
    fn rank(&self, deadline: Instant, order: u128) -> u128 {
        let delay = deadline.saturating_duration_since(self.origin);
        let seconds = delay.as_secs().min((1 << 40) - 1);
        u128::from(seconds) << 88 | u128::from(delay.subsec_nanos()) << 58 | order & ORDER_MASK
    }

    /// The waker of a timer that has not fired yet.
    #[inline]
    pub(crate) fn waker_mut(&mut self, key: TimerKey) -> Option<&mut Waker> {
        self.entry(key).map(|entry| &mut entry.waker)
    }

    /// Makes a timer fire no later than `deadline`.
    pub(crate) fn bring_forward(&mut self, key: TimerKey, deadline: Instant) {
        if let Some(entry) = self.entry(key).filter(|entry| deadline < entry.deadline) {
            entry.deadline = deadline;
            let position = entry.position;
            let rank = self.rank(deadline, self.heap[position].rank);
            self.sift_up(
                Node {
                    rank,
                    slot: key.slot,
                },
                position,
            );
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

    #[inline]
    fn remove(&mut self, position: usize) -> Waker {
        let removed = self.heap[position];
        if let Some(last) = self.heap.pop().filter(|last| last.slot != removed.slot) {
            if last.fires_before(&removed) {
                self.sift_up(last, position);
            } else {
                self.sift_down(last, position);
            }
        }
        self.entries.remove(removed.slot).waker
    }

    /// Places `node` at the vacant `position`, or as far above it as it belongs.
    #[inline(always)]
    fn sift_up(&mut self, node: Node, mut position: usize) {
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

    #[inline]
    fn sift_down(&mut self, node: Node, mut position: usize) {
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
