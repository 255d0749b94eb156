//! Replacing the process without dropping a connection.
//!
//! 1. The old process starts the new one, and sends it its listeners ([`successor`]).
//! 2. The new one runs its set-up, in which `bind` claims them, and says that it is ready ([`predecessor`]).
//! 3. The old one tells its connections to move, a few at a time ([`moves`]).
//! 4. The old one lets the new one accept, and drains. Until here, it serves on if the new one fails.
//!
//! [`records`] has what the two say to each other, and [`restarts`] is the part that `run` sees.

mod moves;
mod predecessor;
mod records;
mod restarts;
mod successor;

pub(crate) use moves::MoveNotice;
pub(super) use moves::note_server;
pub(crate) use predecessor::taking_over;
pub(super) use restarts::{RestartSettings, Restarts};
