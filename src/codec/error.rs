//! What can be wrong with a frame.

use std::error::Error;
use std::{fmt, io};

/// Why a frame could not be decoded or encoded. Sizes are in bytes.
///
/// The built-in codecs return it inside an [`io::Error`] whose kind is `UnexpectedEof` for
/// [`Truncated`](Self::Truncated), `InvalidData` for any other bad input, and `InvalidInput` for a
/// frame that an encoder refuses. Your own decoders can convert one with `into()`.
///
/// ```
/// use loopgroup::codec::{Decoder, FrameError, LinesCodec};
///
/// let error = LinesCodec::new(3).decode(&mut "abcdef\n".into()).unwrap_err();
/// assert!(matches!(FrameError::of(&error), Some(FrameError::TooLong { limit: 3, .. })));
/// assert_eq!(error.to_string(), "frame of at least 4 bytes is over the limit of 3");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FrameError {
    /// The frame is over the codec's limit.
    TooLong {
        /// The least that its size can be. A frame that ends at a delimiter is reported before
        /// its end is looked at, as `limit + 1`.
        size: u64,
        /// The largest size allowed.
        limit: usize,
    },
    /// The frame is shorter than its header.
    TooShort {
        /// Its size.
        size: usize,
        /// The smallest size allowed.
        minimum: usize,
    },
    /// The frame does not have the one size that the codec allows.
    WrongSize {
        /// Its size.
        size: usize,
        /// The size required.
        expected: usize,
    },
    /// The input ended in mid-frame.
    Truncated {
        /// How much of the frame had arrived.
        received: u64,
    },
    /// A line of text is not UTF-8.
    InvalidUtf8 {
        /// The size of the line.
        size: usize,
        /// Where the first invalid sequence starts.
        offset: usize,
    },
    /// A frame to encode holds a line ending or delimiter, so the peer would read it as two.
    ContainsDelimiter {
        /// Where the first frame would end.
        offset: usize,
    },
    /// A length field holds, or would have to hold, a value that it cannot.
    LengthOutOfRange {
        /// The value.
        length: i128,
        /// The smallest value allowed.
        minimum: u64,
        /// The largest value allowed.
        maximum: u64,
    },
}

impl FrameError {
    /// Returns the `FrameError` that `error` carries, if it carries one.
    pub fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }

    /// The error as an encoder returns it: the fault is the caller's, not the peer's.
    #[cold]
    pub(crate) fn refused(self) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidInput, self)
    }
}

impl fmt::Display for FrameError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLong { size, limit } => write!(
                f,
                "frame of at least {size} bytes is over the limit of {limit}"
            ),
            Self::TooShort { size, minimum } => write!(
                f,
                "frame of {size} bytes is shorter than its header of {minimum}"
            ),
            Self::WrongSize { size, expected } => write!(
                f,
                "frame of {size} bytes does not have the fixed length of {expected}"
            ),
            Self::Truncated { received } => {
                let plural = if *received == 1 { "" } else { "s" };
                write!(
                    f,
                    "input ended in mid-frame, after {received} byte{plural} of the frame"
                )
            }
            Self::InvalidUtf8 { size, offset } => write!(
                f,
                "line of {size} bytes has invalid UTF-8 at offset {offset}"
            ),
            Self::ContainsDelimiter { offset } => write!(
                f,
                "frame would be split by a line ending or delimiter at offset {offset}"
            ),
            Self::LengthOutOfRange {
                length,
                minimum,
                maximum,
            } => write!(
                f,
                "length field of {length} is outside the range {minimum}..={maximum}"
            ),
        }
    }
}

impl Error for FrameError {}

impl From<FrameError> for io::Error {
    #[cold]
    fn from(error: FrameError) -> Self {
        let kind = match error {
            FrameError::Truncated { .. } => io::ErrorKind::UnexpectedEof,
            _ => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}
