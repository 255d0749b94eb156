//! What the stages and the driver share. The stages only change this state, and the driver does all
//! the I/O that follows from it.

pub(super) mod deadlines;
pub(super) mod events;
pub(super) mod life;
pub(super) mod mail;
pub(super) mod queue;
pub(super) mod shared;
mod writing;
