//! Saying what was being done when an I/O error happened.

use std::error::Error;
use std::{fmt, io};

pub(crate) trait Context<T> {
    /// Puts `doing` before the error's message, and keeps its kind and the error itself as source.
    fn context(self, doing: impl FnOnce() -> String) -> io::Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn context(self, doing: impl FnOnce() -> String) -> io::Result<T> {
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
