//! What the stages and the driver share. The stages only change this state, and the driver does all
//! the I/O that follows from it.
//!
//! Its parts come first: `life` is the phase, `queue` the unsent output, `deadlines` the timeouts, and `events` the
//! users' events and timers. `shared` holds them in one `PipelineState`, to which `writing` and `mail` add the methods
//! for writes from contexts and from handles.

pub(super) mod deadlines;
pub(super) mod events;
pub(super) mod life;
pub(super) mod mail;
pub(super) mod queue;
pub(super) mod shared;
mod writing;
