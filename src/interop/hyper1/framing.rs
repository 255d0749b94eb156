//! Where the requests of an HTTP/1 connection begin and end. It is handed the bytes, and does no I/O.
//!
//! hyper reads while it waits for a body, and also while it only listens for the client's leaving.
//! This tells the two apart. hyper is given a head and nothing behind it, and then says how the
//! body is framed, so no header is parsed twice. Nothing is validated: hyper does that.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Http1Framing {
    /// Empty lines ahead of a head are passed over.
    BeforeHead,
    /// In a head, or the trailers of a chunked body. Both end at an empty line.
    Fields {
        line_is_empty: bool,
        in_body: bool,
    },
    Body {
        left: u64,
    },
    ChunkSize {
        size: u64,
        past_digits: bool,
    },
    /// A chunk's data, and the CRLF behind it.
    Chunk {
        left: u64,
    },
}

impl Http1Framing {
    const NEXT_CHUNK: Self = Self::ChunkSize {
        size: 0,
        past_digits: false,
    };

    /// The body of the head that has just passed has this length, or is chunked.
    pub(super) fn begin_body(&mut self, len: Option<u64>) {
        *self = match len {
            Some(0) => Self::BeforeHead,
            Some(left) => Self::Body { left },
            None => Self::NEXT_CHUNK,
        };
    }

    pub(super) fn is_in_body(self) -> bool {
        !matches!(self, Self::BeforeHead | Self::Fields { in_body: false, .. })
    }

    /// Takes `bytes` up to the end of a head or a body. Returns how many that is, and whether any
    /// were a body's data.
    pub(super) fn pass(&mut self, bytes: &[u8]) -> (usize, bool) {
        let (mut passed, mut has_data) = (0, false);
        while let Some(&byte) = bytes.get(passed) {
            let before = *self;
            let count = match before {
                Self::Body { left } | Self::Chunk { left } => {
                    has_data = true;
                    left.min((bytes.len() - passed) as u64)
                }
                _ => 1,
            };
            passed += count as usize;
            *self = before.after(byte, count);
            if *self == Self::BeforeHead && before != Self::BeforeHead {
                break;
            }
        }
        (passed, has_data)
    }

    fn after(self, byte: u8, count: u64) -> Self {
        let fields = |line_is_empty, in_body| Self::Fields {
            line_is_empty,
            in_body,
        };
        match (self, byte) {
            (Self::Body { left }, _) if left == count => Self::BeforeHead,
            (Self::Body { left }, _) => Self::Body { left: left - count },
            (Self::Chunk { left }, _) if left == count => Self::NEXT_CHUNK,
            (Self::Chunk { left }, _) => Self::Chunk { left: left - count },
            (Self::BeforeHead, b'\r' | b'\n') | (Self::Fields { .. }, b'\r') => self,
            (Self::BeforeHead, _) => fields(false, false),
            (
                Self::Fields {
                    line_is_empty: true,
                    ..
                },
                b'\n',
            ) => Self::BeforeHead,
            (Self::Fields { in_body, .. }, _) => fields(byte == b'\n', in_body),
            (Self::ChunkSize { size: 0, .. }, b'\n') => fields(true, true),
            (Self::ChunkSize { size, .. }, b'\n') => Self::Chunk {
                left: size.saturating_add(2),
            },
            (Self::ChunkSize { size, past_digits }, _) => {
                let digit = char::from(byte).to_digit(16).filter(|_| !past_digits);
                Self::ChunkSize {
                    size: digit.map_or(size, |digit| size.saturating_mul(16) | u64::from(digit)),
                    past_digits: digit.is_none(),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_head_and_body_ends_where_it_should_however_it_is_split() {
        let parts = [
            ("\r\nPOST / HTTP/1.1\r\na: b\r\n\r\n", Some(Some(4))),
            ("\r\n\r\n", None),
            ("POST / HTTP/1.1\n\n", Some(None)),
            ("a;b=1\r\n\r\n0\r\n\r\n...\r\n0\r\nend: 1\r\n\r\n", None),
            ("GET / HTTP/1.1\r\n\r\n", Some(Some(0))),
        ];
        let input = parts.map(|(text, _)| text).concat();
        for piece in 1..=input.len() {
            let (mut framing, mut at) = (Http1Framing::BeforeHead, 0);
            for (text, body) in parts {
                let end = at + text.len();
                while at < end {
                    assert_eq!(framing.is_in_body(), body.is_none());
                    at += framing
                        .pass(&input.as_bytes()[at..input.len().min(at + piece)])
                        .0;
                }
                assert_eq!((at, framing), (end, Http1Framing::BeforeHead));
                body.inspect(|len| framing.begin_body(*len));
            }
        }
    }
}
