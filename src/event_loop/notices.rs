//! What a shutdown tells the tasks of a loop, and in which order.

use std::sync::Arc;
use std::time::Instant;

use super::cancel;
use super::latch::{Latch, LatchWait};
use crate::sync::{Mutex, lock};

/// Shared by the loops of a group.
pub(crate) struct Notices {
    /// The shutdown has begun, and listeners close.
    pub(crate) begun: Arc<Latch>,
    /// Handlers, and the tasks that they have spawned, are to finish.
    pub(crate) batches: Batches,
    /// Those have ended, and all other tasks are to finish.
    pub(crate) tasks: Arc<Latch>,
    /// When the step that is under way runs out of time.
    deadline: Mutex<Option<Instant>>,
}

impl Notices {
    /// With one batch, all connections are told as the shutdown begins.
    pub(crate) fn new(batches: usize) -> Self {
        let begun = Arc::<Latch>::default();
        Self {
            batches: match batches {
                1 => Batches::one(begun.clone()),
                _ => Batches((0..batches).map(|_| Arc::default()).collect()),
            },
            begun,
            tasks: Arc::default(),
            deadline: Mutex::default(),
        }
    }

    /// The notice that is meant for the running task.
    pub(crate) fn for_caller(&self) -> LatchWait {
        match cancel::current_role().serves() {
            true => self.batches.for_caller(),
            false => self.tasks.wait(),
        }
    }

    pub(crate) fn tell_all(&self) {
        self.begun.set();
        self.batches.tell(usize::MAX);
        self.tasks.set();
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        *lock(&self.deadline)
    }

    pub(crate) fn set_deadline(&self, deadline: Instant) {
        *lock(&self.deadline) = Some(deadline);
    }
}

/// Connections are dealt evenly over these latches, and a paced shutdown sets one after another.
#[derive(Clone)]
pub(crate) struct Batches(Arc<[Arc<Latch>]>);

impl Batches {
    pub(crate) fn one(latch: Arc<Latch>) -> Self {
        Self([latch].into())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// A task gets the same batch however often it asks.
    pub(crate) fn for_caller(&self) -> LatchWait {
        if let [only] = &*self.0 {
            return only.wait();
        }
        // Steps of the golden ratio spread any run of numbers evenly.
        let fraction = number_of_caller().wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48;
        self.0[(fraction as usize * self.len()) >> 16].wait()
    }

    /// Sets the first `count` latches.
    pub(crate) fn tell(&self, count: usize) {
        self.0.iter().take(count).for_each(|batch| _ = batch.set());
    }

    /// Has each of `leader`'s latches set its twin here, for as long as the links are kept.
    pub(crate) fn follow(&self, leader: &Self) -> impl Iterator<Item = LatchWait> {
        let twins = self.0.iter().zip(&*leader.0);
        twins.map(|(batch, leader)| batch.follow(leader))
    }
}

fn number_of_caller() -> u64 {
    let ours = cancel::running_task().map(|task| task.id().get());
    #[cfg(feature = "tokio-runtime")]
    let ours = ours.or_else(|| {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Some(BuildHasherDefault::<DefaultHasher>::new().hash_one(tokio::task::try_id()?))
    });
    ours.unwrap_or(0)
}
