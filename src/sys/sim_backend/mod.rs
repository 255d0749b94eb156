//! The simulated back end: threads that pass one baton, a virtual clock, and a network in memory.
//!
//! All of a simulation is plain data behind one lock, in its [`World`]. Only the holder of the baton
//! changes it, and every choice comes from one seeded generator, so a seed gives one run. No waker and
//! no other code of the user's is called under that lock.
//!
//! The baton is the right to run, which one thread has at a time. The script is the test's own thread.
//!
//! Read [`schedule`] for who runs next and when the clock jumps, [`thread`] for how a real thread takes
//! part, and [`world`] for what the script does. For the network, read [`medium`] for routes and packets, then
//! [`connections`] for TCP and [`ports`] for listeners and UDP, and [`network`], which joins them. [`selector`] and
//! [`socket`] are what the rest of `sys` calls.

mod connections;
mod link;
mod medium;
mod network;
mod notifier;
mod options;
mod port_numbers;
mod ports;
mod process;
mod random;
mod schedule;
mod selector;
mod socket;
mod thread;
mod trace;
mod world;

pub use link::Link;
pub(crate) use medium::{HostId, MOST_HOSTS, ip_of};
pub(crate) use notifier::Notifier;
pub(crate) use process::{Process, SIGTERM, SimSignals};
pub use random::Random;
pub use schedule::FailureKind;
pub(crate) use schedule::{Goal, Halt};
pub(crate) use selector::{SimHandle, SimSelector};
pub(crate) use socket::{SimSendQueue, SimSocket};
pub(crate) use thread::{SimSlot, SimThread};
pub(crate) use world::{ProcessEnd, World};
