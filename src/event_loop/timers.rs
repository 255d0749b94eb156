//! The timer store. It knows where each timer sits, so that any can be removed.
//!
//! Most timers are timeouts, which are cancelled soon after they are armed. So a new timer first
//! waits in an unsorted list, and is sorted only when that list is full or one in it may be due.
//!
//! Timeouts of one length are due in the order of their arming. Those are sorted by joining the
//! end of a linked [`Line`], which they leave in constant time, and only the others need the heap.
//!
//! It is handed the time and calls no waker. Wakers that it lets go of are returned, because
//! dropping one may run code that comes back to the store.

use std::collections::HashMap;
use std::task::Waker;
use std::time::Instant;

use slab::Slab;

/// A wide heap is shallow, and most of its timers are leaves, which are cheap to remove.
const CHILDREN: usize = 8;

/// Sorting this many into the heap takes some tens of microseconds.
const MOST_UNSORTED: usize = 1024;

/// Names one arming of a timer. Once that has fired or been cancelled, the key matches nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimerKey {
    slot: usize,
    generation: u64,
}

pub(crate) struct Timers {
    heap: Vec<Node>,
    line: Line,
    /// The slots of the timers that are in neither yet.
    unsorted: Vec<usize>,
    /// None of those is due before this. The timer that set it may have been cancelled.
    unsorted_from: Instant,
    entries: Slab<Entry>,
    /// The slots that `shrink` has moved timers to, by generation. Their keys name the old ones.
    moved: HashMap<u64, usize>,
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

const ORDER_MASK: u64 = (1 << 58) - 1;

impl Node {
    #[inline]
    fn fires_before(&self, other: &Self) -> bool {
        self.rank < other.rank
    }
}

struct Entry {
    waker: Waker,
    deadline: Instant,
    order: u64,
    generation: u64,
    place: Place,
}

impl Entry {
    #[inline]
    fn fires_before(&self, other: &Self) -> bool {
        (self.deadline, self.order) < (other.deadline, other.order)
    }
}

#[derive(Clone, Copy)]
enum Place {
    Heap(usize),
    Line(MaybeSlot, MaybeSlot),
    Unsorted(usize),
}

/// Timers in the order in which they fire. Each one's place names the one before and the one after.
#[derive(Default)]
struct Line {
    first: MaybeSlot,
    last: MaybeSlot,
    /// Whether the newest timer was due too early to join.
    has_refused: bool,
}

/// A slot, or none, in half a word.
#[derive(Clone, Copy, Default)]
struct MaybeSlot(u32);

impl MaybeSlot {
    fn some(slot: usize) -> Self {
        Self(u32::try_from(slot + 1).expect("a loop has fewer than 2³² timers"))
    }

    fn slot(self) -> Option<usize> {
        (self.0 as usize).checked_sub(1)
    }
}

impl Timers {
    /// Deadlines before `origin` count as equal.
    pub(crate) fn new(origin: Instant) -> Self {
        Self {
            heap: Vec::new(),
            line: Line::default(),
            unsorted: Vec::new(),
            unsorted_from: origin,
            entries: Slab::new(),
            moved: HashMap::new(),
            generations: 0,
            origin,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// When the next timer is due.
    pub(crate) fn next_deadline(&mut self) -> Option<Instant> {
        self.sort();
        self.first_sorted().map(|slot| self.entries[slot].deadline)
    }

    /// When to ask again for due timers. It may be before the next deadline, and is never after it.
    pub(crate) fn next_look(&self) -> Option<Instant> {
        let unsorted = (!self.unsorted.is_empty()).then_some(self.unsorted_from);
        let sorted = self.first_sorted().map(|slot| self.entries[slot].deadline);
        sorted.into_iter().chain(unsorted).min()
    }

    /// `order` breaks ties between equal deadlines.
    #[inline]
    pub(crate) fn arm(&mut self, deadline: Instant, order: u64, waker: Waker) -> TimerKey {
        if self.unsorted.len() == MOST_UNSORTED {
            self.sort();
        }
        if self.unsorted.is_empty() || deadline < self.unsorted_from {
            self.unsorted_from = deadline;
        }
        self.generations += 1;
        let generation = self.generations;
        let slot = self.entries.insert(Entry {
            waker,
            deadline,
            order,
            generation,
            place: Place::Unsorted(self.unsorted.len()),
        });
        self.unsorted.push(slot);
        TimerKey { slot, generation }
    }

    /// The waker of a timer that has not fired yet.
    #[inline]
    pub(crate) fn waker_mut(&mut self, key: TimerKey) -> Option<&mut Waker> {
        let (slot, _) = self.find(key)?;
        Some(&mut self.entries[slot].waker)
    }

    /// Makes a timer fire no later than `deadline`.
    pub(crate) fn bring_forward(&mut self, key: TimerKey, deadline: Instant) {
        if let Some((slot, place)) = self.find(key)
            && deadline < self.entries[slot].deadline
        {
            self.entries[slot].deadline = deadline;
            match place {
                Place::Heap(position) => self.sift_up(self.node(slot), position),
                Place::Line(..) => self.move_to_heap(slot),
                Place::Unsorted(_) => self.unsorted_from = self.unsorted_from.min(deadline),
            }
        }
    }

    #[inline]
    pub(crate) fn cancel(&mut self, key: TimerKey) -> Option<Waker> {
        let (slot, place) = self.find(key)?;
        Some(self.remove(slot, place))
    }

    /// Removes the earliest timer, if it is due.
    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<Waker> {
        if self.next_look()? > now || self.next_deadline()? > now {
            return None;
        }
        let slot = self.first_sorted()?;
        Some(self.remove(slot, self.entries[slot].place))
    }

    /// How many timers the store has room for.
    pub(crate) fn capacity(&self) -> usize {
        self.entries.capacity()
    }

    /// Frees the room that no timer uses. Every key stays valid.
    pub(crate) fn shrink(&mut self) {
        self.moved.retain(|&generation, slot| {
            let entry = self.entries.get(*slot);
            entry.is_some_and(|entry| entry.generation == generation)
        });
        // A timer in the line could not be moved without its neighbours.
        while let Some(slot) = self.line.first.slot() {
            self.move_to_heap(slot);
        }
        self.entries.compact(|entry, _, slot| {
            match entry.place {
                Place::Heap(position) => self.heap[position].slot = slot,
                Place::Line(..) => unreachable!("the line is empty"),
                Place::Unsorted(position) => self.unsorted[position] = slot,
            }
            self.moved.insert(entry.generation, slot);
            true
        });
        self.moved.shrink_to_fit();
        self.heap.shrink_to_fit();
    }

    /// Removes every timer.
    pub(crate) fn drain(&mut self) -> impl Iterator<Item = Waker> {
        self.heap.clear();
        self.line = Line::default();
        self.unsorted.clear();
        self.entries.drain().map(|entry| entry.waker)
    }

    /// The slot and the place of a timer that has not fired yet.
    #[inline]
    fn find(&self, key: TimerKey) -> Option<(usize, Place)> {
        let at = |slot| {
            let entry: &Entry = self.entries.get(slot)?;
            (entry.generation == key.generation).then_some((slot, entry.place))
        };
        at(key.slot).or_else(|| at(self.moved_to(key)?))
    }

    #[inline(never)]
    fn moved_to(&self, key: TimerKey) -> Option<usize> {
        self.moved.get(&key.generation).copied()
    }

    #[inline]
    fn remove(&mut self, slot: usize, place: Place) -> Waker {
        match place {
            Place::Heap(position) => self.take_from_heap(position),
            Place::Line(before, after) => self.link(before, after),
            Place::Unsorted(position) => self.take_from_unsorted(position),
        }
        self.entries.remove(slot).waker
    }

    #[inline]
    fn take_from_unsorted(&mut self, position: usize) {
        self.unsorted.swap_remove(position);
        if let Some(&moved) = self.unsorted.get(position) {
            self.entries[moved].place = Place::Unsorted(position);
        }
    }

    fn first_sorted(&self) -> Option<usize> {
        let in_heap = self.heap.first().map(|node| node.slot);
        match (in_heap, self.line.first.slot()) {
            (Some(a), Some(b)) if self.entries[b].fires_before(&self.entries[a]) => Some(b),
            (a, b) => a.or(b),
        }
    }

    /// Moves every unsorted timer into the line or the heap.
    fn sort(&mut self) {
        // Oldest first: those tend to be due first.
        for index in 0..self.unsorted.len() {
            let slot = self.unsorted[index];
            let is_later = |&last: &usize| self.entries[slot].fires_before(&self.entries[last]);
            let Some(later) = self.line.last.slot().filter(is_later) else {
                self.join_line(slot);
                continue;
            };
            self.add_to_heap(slot);
            // A distant timer at the end must not keep all others out.
            if std::mem::replace(&mut self.line.has_refused, true) {
                self.move_to_heap(later);
            }
        }
        self.unsorted.clear();
    }

    // The line.

    #[inline]
    fn join_line(&mut self, slot: usize) {
        self.entries[slot].place = Place::Line(MaybeSlot::default(), MaybeSlot::default());
        self.link(self.line.last, MaybeSlot::some(slot));
        (self.line.last, self.line.has_refused) = (MaybeSlot::some(slot), false);
    }

    /// Makes two timers neighbours, which takes out any between them.
    #[inline]
    fn link(&mut self, before: MaybeSlot, after: MaybeSlot) {
        match before.slot().map(|slot| &mut self.entries[slot].place) {
            Some(Place::Line(_, next)) => *next = after,
            _ => self.line.first = after,
        }
        match after.slot().map(|slot| &mut self.entries[slot].place) {
            Some(Place::Line(previous, _)) => *previous = before,
            _ => self.line.last = before,
        }
    }

    fn move_to_heap(&mut self, slot: usize) {
        if let Place::Line(before, after) = self.entries[slot].place {
            self.link(before, after);
            self.add_to_heap(slot);
        }
    }

    // The heap.

    fn add_to_heap(&mut self, slot: usize) {
        let node = self.node(slot);
        self.heap.push(node);
        self.sift_up(node, self.heap.len() - 1);
    }

    fn node(&self, slot: usize) -> Node {
        let entry = &self.entries[slot];
        let delay = entry.deadline.saturating_duration_since(self.origin);
        let rank = u128::from(delay.as_secs().min((1 << 40) - 1)) << 88
            | u128::from(delay.subsec_nanos()) << 58
            | u128::from(entry.order & ORDER_MASK);
        Node { rank, slot }
    }

    fn take_from_heap(&mut self, position: usize) {
        // The removed node is not read: in a large heap it is seldom in the cache, and its parent often is.
        let Some(last) = self.heap.pop().filter(|_| position < self.heap.len()) else {
            return;
        };
        if position > 0 && last.fires_before(&self.heap[(position - 1) / CHILDREN]) {
            self.sift_up(last, position);
        } else {
            self.sift_down(last, position);
        }
    }

    /// Places `node` at the vacant `position`, or as far above it as it belongs.
    fn sift_up(&mut self, node: Node, mut position: usize) {
        while position > 0 {
            let parent = (position - 1) / CHILDREN;
            if !node.fires_before(&self.heap[parent]) {
                break;
            }
            self.place(self.heap[parent], position);
            position = parent;
        }
        self.place(node, position);
    }

    fn sift_down(&mut self, node: Node, mut position: usize) {
        loop {
            let first = CHILDREN * position + 1;
            let children = self.heap.iter().enumerate().skip(first).take(CHILDREN);
            let earliest = children
                .map(|(child, it)| (it.rank, child))
                .min_by_key(|it| it.0);
            let Some((_, child)) = earliest.filter(|&(rank, _)| rank < node.rank) else {
                break;
            };
            self.place(self.heap[child], position);
            position = child;
        }
        self.place(node, position);
    }

    #[inline]
    fn place(&mut self, node: Node, position: usize) {
        self.heap[position] = node;
        self.entries[node.slot].place = Place::Heap(position);
    }
}

#[cfg(test)]
mod tests;
