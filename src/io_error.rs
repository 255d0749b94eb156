//! Making I/O errors that name their cause.

use std::error::Error;
use std::{fmt, io};

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

pub(crate) fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem.into())
}

pub(crate) fn invalid_data(problem: impl Into<BoxError>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

pub(crate) fn timed_out(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, problem)
}

#[cfg(feature = "rustls")]
pub(crate) fn tls_hang_up() -> io::Error {
    let problem = "the peer left without TLS's close_notify, so its input may not be whole";
    io::Error::new(io::ErrorKind::UnexpectedEof, problem)
}

/// Whether a TLS peer has gone without a close_notify alert, as many do. Other crates' streams
/// tell of that by kind and message alone.
pub(crate) fn is_tls_hang_up(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::UnexpectedEof && error.to_string().contains("close_notify")
}

pub(crate) trait Doing<T> {
    /// Puts `doing` before the error's message, and keeps its kind and the error itself as source.
    fn doing(self, doing: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T> Doing<T> for io::Result<T> {
    fn doing(self, doing: impl FnOnce() -> String) -> io::Result<T> {
        self.map_err(|cause| {
            io::Error::new(
                cause.kind(),
                Failed {
                    doing: doing(),
                    cause,
                },
            )
        })
    }
}

struct Failed {
    doing: String,
    cause: io::Error,
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.doing, self.cause)
    }
}

/// `main` prints its error with `Debug`, so this too is the message.
impl fmt::Debug for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.to_string())
    }
}

impl Error for Failed {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.cause)
    }
}
