//! How a group picks the loop for each new task or channel.

use std::sync::atomic::{AtomicUsize, Ordering};

pub use super::least_busy::LeastBusyChooser;
use crate::event_loop::EventLoop;
use crate::panic::Contained;

/// Picks one of a group's loops.
///
/// A group builds [two](crate::GroupBuilder::chooser), one for tasks and one for channels. With a
/// single round robin, a handler that spawns once per connection could send every connection to
/// the same loop. If a chooser picks a loop that has died, the group takes a living one instead.
///
/// ```
/// use loopgroup::{EventLoop, EventLoopGroup, chooser::Chooser};
///
/// struct ShortestQueue(Vec<EventLoop>);
///
/// impl Chooser for ShortestQueue {
///     fn choose(&self) -> &EventLoop {
///         self.0.iter().min_by_key(|event_loop| event_loop.metrics().queue_depth).unwrap()
///     }
/// }
///
/// let group = EventLoopGroup::builder().chooser(|loops| ShortestQueue(loops.to_vec())).build()?;
/// assert_eq!(group.next(), group.loops()[0]);
/// # std::io::Result::Ok(())
/// ```
pub trait Chooser: Send + Sync + 'static {
    /// The loop for the next task or channel: one of those that the chooser was built from.
    fn choose(&self) -> &EventLoop;
}

impl<C: Chooser + ?Sized> Chooser for Box<C> {
    fn choose(&self) -> &EventLoop {
        (**self).choose()
    }
}

pub(super) type ChooserFactory = Box<dyn Fn(&[EventLoop]) -> Box<dyn Chooser> + Send>;

/// Any chooser, made to pass over loops that have died.
pub(super) struct LivingChooser {
    chooser: Contained<Box<dyn Chooser>>,
    /// Spreads a dead loop's share over the others.
    substitutes: GenericChooser,
}

impl LivingChooser {
    pub(super) fn new(chooser: Box<dyn Chooser>, loops: &[EventLoop]) -> Self {
        Self {
            chooser: Contained::new(chooser),
            substitutes: GenericChooser::new(loops),
        }
    }

    /// If every loop has stopped, the one that is returned refuses the work and says why.
    #[inline]
    pub(super) fn choose(&self) -> &EventLoop {
        let chosen = self.chooser.choose();
        if chosen.is_stopping() {
            self.substitute().unwrap_or(chosen)
        } else {
            chosen
        }
    }

    #[cold]
    fn substitute(&self) -> Option<&EventLoop> {
        let loops = &self.substitutes.loops;
        let in_turn = (0..loops.len()).map(|_| self.substitutes.choose());
        // Other threads take turns too, and might get every living loop's.
        in_turn.chain(loops).find(|it| !it.is_stopping())
    }
}

/// The default for tasks: round robin, by a mask if the size allows it.
pub(super) fn round_robin(loops: &[EventLoop]) -> Box<dyn Chooser> {
    if loops.len().is_power_of_two() {
        Box::new(PowerOfTwoChooser::new(loops))
    } else {
        Box::new(GenericChooser::new(loops))
    }
}

/// The default for channels. A new connection would have to wait for a loop that is stuck.
pub(super) struct ResponsiveChooser(GenericChooser);

impl ResponsiveChooser {
    pub(super) fn new(loops: &[EventLoop]) -> Self {
        Self(GenericChooser::new(loops))
    }
}

impl Chooser for ResponsiveChooser {
    fn choose(&self) -> &EventLoop {
        let (first, loops) = (self.0.choose(), &self.0.loops);
        // The substitute for a loop that has died might be a stuck one.
        let is_free = |it: &EventLoop| !it.is_stuck() && !it.is_stopping();
        if loops.len() == 1 || is_free(first) {
            return first;
        }
        let in_turn = (1..loops.len()).map(|_| self.0.choose());
        // Other threads take turns too, and might get every free loop's.
        let mut others = in_turn.chain(loops);
        let free = others.find(|it| is_free(it));
        free.unwrap_or(first)
    }
}

/// Round robin over a number of loops that is a power of two.
#[derive(Debug)]
pub struct PowerOfTwoChooser {
    loops: Box<[EventLoop]>,
    /// Wraps at a multiple of the size, so the order holds across an overflow.
    counter: AtomicUsize,
}

impl PowerOfTwoChooser {
    /// Starts at the first of `loops`.
    ///
    /// # Panics
    ///
    /// Panics if the number of loops is not a power of two.
    #[track_caller]
    pub fn new(loops: &[EventLoop]) -> Self {
        let size = loops.len();
        assert!(
            size.is_power_of_two(),
            "{size} loops is not a power of two: use `GenericChooser`"
        );
        Self {
            loops: loops.into(),
            counter: AtomicUsize::new(0),
        }
    }
}

impl Chooser for PowerOfTwoChooser {
    fn choose(&self) -> &EventLoop {
        &self.loops[self.counter.fetch_add(1, Ordering::Relaxed) & (self.loops.len() - 1)]
    }
}

/// Round robin over any number of loops.
#[derive(Debug)]
pub struct GenericChooser {
    loops: Box<[EventLoop]>,
    /// Kept below the size. One that ran free would skip loops when it overflowed.
    counter: AtomicUsize,
}

impl GenericChooser {
    /// Starts at the first of `loops`.
    ///
    /// # Panics
    ///
    /// Panics if there are no loops.
    #[track_caller]
    pub fn new(loops: &[EventLoop]) -> Self {
        assert!(!loops.is_empty(), "a chooser needs at least one loop");
        Self {
            loops: loops.into(),
            counter: AtomicUsize::new(0),
        }
    }

    fn next_index(&self) -> usize {
        let size = self.loops.len();
        let step = |counter: usize| Some((counter % size + 1) % size);
        let (Ok(counter) | Err(counter)) =
            self.counter
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, step);
        counter % size
    }
}

impl Chooser for GenericChooser {
    fn choose(&self) -> &EventLoop {
        &self.loops[self.next_index()]
    }
}

/// Picks the loop with the fewest channels and tasks, and goes round among equals.
///
/// A channel counts from the moment its loop is [reserved](crate::Reservation), so a burst of
/// connections is spread too. A loop that is stuck in a poll comes last. Each choice looks at every loop.
///
/// ```
/// use loopgroup::{EventLoopGroup, chooser::LeastLoadedChooser};
///
/// let group = EventLoopGroup::builder().size(2).chooser(LeastLoadedChooser::new).build()?;
/// let taken = group.reserve();
/// assert_ne!(group.reserve().event_loop(), taken.event_loop());
/// assert_ne!(group.reserve().event_loop(), taken.event_loop());
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct LeastLoadedChooser {
    starting_point: GenericChooser,
}

impl LeastLoadedChooser {
    /// Chooses among `loops`.
    ///
    /// # Panics
    ///
    /// Panics if there are no loops.
    #[track_caller]
    pub fn new(loops: &[EventLoop]) -> Self {
        Self {
            starting_point: GenericChooser::new(loops),
        }
    }
}

impl Chooser for LeastLoadedChooser {
    fn choose(&self) -> &EventLoop {
        let start = &self.starting_point;
        let (before, from) = start.loops.split_at(start.next_index());
        let load = |event_loop: &&EventLoop| {
            let counters = &event_loop.shared.counters;
            let load = counters.channels.get() + counters.foreground.live();
            (event_loop.is_stopping(), event_loop.is_stuck(), load)
        };
        let least = from.iter().chain(before).min_by_key(load);
        least.expect("there is at least one loop")
    }
}

impl Chooser for LeastBusyChooser {
    fn choose(&self) -> &EventLoop {
        self.next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::EventLoopGroup;

    fn assert_goes_round(chooser: &dyn Chooser, size: usize) {
        let mut previous = chooser.choose().index();
        for _ in 0..40 {
            let pick = chooser.choose().index();
            assert_eq!(pick, (previous + 1) % size, "with {size} loops");
            previous = pick;
        }
    }

    #[test]
    fn each_pick_is_the_previous_plus_one_across_overflows() {
        let group = EventLoopGroup::new(17).unwrap();
        for size in 1..=17 {
            let loops = &group.loops()[..size];
            for start in [
                0,
                i32::MAX as usize - 3,
                u32::MAX as usize - 3,
                usize::MAX - 3,
            ] {
                assert_goes_round(
                    &GenericChooser {
                        loops: loops.into(),
                        counter: start.into(),
                    },
                    size,
                );
                if size.is_power_of_two() {
                    assert_goes_round(
                        &PowerOfTwoChooser {
                            loops: loops.into(),
                            counter: start.into(),
                        },
                        size,
                    );
                }
            }
        }
    }
}
