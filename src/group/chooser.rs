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
    substitutes: RoundRobinChooser,
}

impl LivingChooser {
    pub(super) fn new(chooser: Box<dyn Chooser>, loops: &[EventLoop]) -> Self {
        Self {
            chooser: Contained::new(chooser),
            substitutes: RoundRobinChooser::new(loops),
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

/// The default for channels. A new connection would have to wait for a loop that is stuck.
pub(super) struct ResponsiveChooser(RoundRobinChooser);

impl ResponsiveChooser {
    pub(super) fn new(loops: &[EventLoop]) -> Self {
        Self(RoundRobinChooser::new(loops))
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

/// Takes the loops in turn. It is the default for tasks.
#[derive(Debug)]
pub struct RoundRobinChooser {
    loops: Box<[EventLoop]>,
    /// Kept below the size. One that ran free would skip loops when it overflowed.
    counter: AtomicUsize,
}

impl RoundRobinChooser {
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
        let step = |counter: usize| Some(if counter + 1 == size { 0 } else { counter + 1 });
        let (Ok(counter) | Err(counter)) =
            self.counter
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, step);
        counter
    }
}

impl Chooser for RoundRobinChooser {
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
    starting_point: RoundRobinChooser,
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
            starting_point: RoundRobinChooser::new(loops),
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
