//! Whose work a task does. That decides when a shutdown tells it to finish, and when it cuts it.
//!
//! A task's role lies in the top bits of its id. So it takes no room, and whoever can see which
//! task is running can see its role.

use std::num::NonZeroU64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Anything that the program has started by itself. Handlers may depend on it.
    Program,
    /// A server's handler, or a stream of its connection.
    Connection,
    /// Spawned by a handler, directly or not.
    ForHandler,
    /// A clean-up, or spawned by one.
    CleanUp,
}

impl Role {
    const ALL: [Self; 4] = [
        Self::Program,
        Self::Connection,
        Self::ForHandler,
        Self::CleanUp,
    ];

    /// The role of the tasks that a task with this one spawns.
    #[inline]
    pub(crate) fn passed_on(self) -> Self {
        match self {
            Self::Connection => Self::ForHandler,
            role => role,
        }
    }

    #[inline]
    pub(crate) fn serves(self) -> bool {
        matches!(self, Self::Connection | Self::ForHandler)
    }
}

/// A task's id, its role, and whether it is a background task.
#[derive(Clone, Copy)]
pub(crate) struct TaskTag(NonZeroU64);

impl TaskTag {
    const BACKGROUND: u64 = 1 << 61;
    const ROLE_SHIFT: u32 = 62;

    #[inline]
    pub(crate) fn new(id: NonZeroU64, role: Role, is_background: bool) -> Self {
        let background = Self::BACKGROUND * u64::from(is_background);
        Self(id | background | (role as u64) << Self::ROLE_SHIFT)
    }

    pub(crate) fn id(self) -> NonZeroU64 {
        NonZeroU64::new(self.0.get() % Self::BACKGROUND).expect("no process spawns 2^61 tasks")
    }

    #[inline]
    pub(crate) fn role(self) -> Role {
        Role::ALL[(self.0.get() >> Self::ROLE_SHIFT) as usize]
    }

    pub(crate) fn is_background(self) -> bool {
        self.0.get() & Self::BACKGROUND != 0
    }
}

/// What a loop drops while it goes on running, because a step of its shutdown has run out of time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cut {
    Nothing,
    Connections,
    /// Every task that a shutdown waits for, except the clean-ups.
    Tasks,
}

impl Cut {
    pub(super) fn covers(self, task: TaskTag) -> bool {
        match task.role() {
            Role::Connection => self >= Self::Connections,
            Role::Program | Role::ForHandler => self == Self::Tasks && !task.is_background(),
            Role::CleanUp => false,
        }
    }
}
