//! The choice of a back end.

use std::str::FromStr;
use std::{env, fmt, io};

use crate::io_error::{Doing, invalid};

const VARIABLE: &str = "LOOPGROUP_BACKEND";

/// How a loop moves bytes. Channels have the same types and traits on every back end.
///
/// A group has the one given to [`GroupBuilder::backend`](crate::GroupBuilder::backend). Otherwise
/// it has the one named by the environment variable `LOOPGROUP_BACKEND`, `mio` or `io-uring`, and
/// so does [`block_on`](crate::block_on). If that is unset or empty, it is mio. A back end that is
/// not available is an error, and never falls back.
///
/// ```no_run
/// use loopgroup::{Backend, Runner};
///
/// let backend: Backend = std::env::args().nth(1).as_deref().unwrap_or("mio").parse()?;
/// Runner::new().backend(backend).run(async |groups| {
///     println!("serving on {}", groups.workers().next().backend());
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Waits for readiness, and then makes one system call for each read or write.
    #[default]
    Mio,
    /// Makes the small reads and writes of all a loop's TCP channels in one system call. On some
    /// machines that pays with many busy connections. With one it costs a little. Other channels
    /// work as on mio.
    ///
    /// It needs the `io-uring` feature, and Linux 6.1 or later with io_uring permitted. What differs:
    ///
    /// - **A write of up to 4 KiB is buffered** until the loop next looks for events, which a
    ///   `yield_now` does not ensure. A channel holds at most 16 KiB. `flush` and `close` wait until
    ///   the system has it. Flush before you block the thread, exit the process, or use the
    ///   channel's descriptor yourself. Pipelines and the adapters flush for you.
    /// - **Its error comes later,** from the next write, flush or close.
    /// - **It is sent even if the channel is dropped,** as part of its [ending](crate::net#how-a-connection-ends).
    ///   A loop that is stopping waits 1 s for a peer that takes nothing, and then resets it with a warning.
    /// - **A channel with small reads is read ahead,** so read it through the channel and not
    ///   through its descriptor. That holds at most 16 KiB of unread input.
    ///   Its `try_read` finds only what had arrived when the loop last looked for events. A loop that shares its thread with tokio does not
    ///   read ahead.
    /// - **Closing a ring interrupts the thread that made it** once, as a signal does. So just after
    ///   `block_on` or a group has ended, a blocking call with a timeout may fail with `Interrupted`.
    ///
    /// An idle channel holds no buffer. Each loop maps 1 MiB to receive into.
    IoUring,
}

impl Backend {
    /// The back end of a loop whose maker has not chosen one.
    pub(crate) fn from_env() -> io::Result<Self> {
        let value = env::var_os(VARIABLE).unwrap_or_default();
        let backend = match value.to_string_lossy().trim() {
            "" => Ok(Self::Mio),
            name => name.parse().and_then(Self::if_built),
        };
        backend.doing(|| format!("cannot use {VARIABLE}"))
    }

    fn if_built(self) -> io::Result<Self> {
        match self {
            Self::IoUring if !cfg!(all(feature = "io-uring", target_os = "linux")) => {
                Err(not_built())
            }
            _ => Ok(self),
        }
    }
}

pub(super) fn not_built() -> io::Error {
    let cause = "the io-uring back end needs Linux, and loopgroup's `io-uring` feature";
    io::Error::new(io::ErrorKind::Unsupported, cause)
}

/// Takes `mio` or `io-uring`.
impl FromStr for Backend {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        match name {
            "mio" => Ok(Self::Mio),
            "io-uring" => Ok(Self::IoUring),
            _ => Err(invalid(format!(
                "there is no back end named {name:?}: it must be `mio` or `io-uring`"
            ))),
        }
    }
}

/// The name that `LOOPGROUP_BACKEND` takes.
impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Mio => "mio",
            Self::IoUring => "io-uring",
        })
    }
}
