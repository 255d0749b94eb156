//! The Redis protocol, as a codec.
//!
//! ```text
//! *2\r\n $3\r\n GET\r\n $1\r\n k\r\n     a command as an array of counted words
//! GET k\r\n                              the same, inline
//! ```

use std::fmt::Write;
use std::io;

use bytes::{Buf, Bytes, BytesMut};
use loopgroup::codec::{Decoder, Encoder, WriteBuf};

const MAX_LINE: usize = 4096;
const MAX_WORDS: usize = 16;
const MAX_WORD: usize = 16 << 20;

pub(crate) enum Reply {
    Status(&'static str),
    Error(String),
    Integer(i64),
    Bulk(Option<Bytes>),
}

#[derive(Default)]
pub(crate) struct Resp {
    /// The words of the command so far, and how many are still to come.
    words: Vec<Bytes>,
    missing: usize,
}

impl Decoder for Resp {
    /// Never empty.
    type Item = Vec<Bytes>;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Vec<Bytes>>> {
        while let Some(end) = line_end(src)? {
            if self.missing > 0 {
                let size = count(&src[..end], b'$', MAX_WORD)?;
                if src.len() < end + size + 2 {
                    break;
                }
                if !src[end + size..].starts_with(b"\r\n") {
                    return Err(invalid(format!("a word is longer than its {size} bytes")));
                }
                src.advance(end);
                self.words.push(src.split_to(size).freeze());
                src.advance(2);
                self.missing -= 1;
            } else if src[0] == b'*' {
                self.missing = count(&src.split_to(end), b'*', MAX_WORDS)?;
            } else {
                let line = src.split_to(end).freeze();
                let words = line
                    .split(u8::is_ascii_whitespace)
                    .filter(|word| !word.is_empty());
                self.words.extend(words.map(|word| line.slice_ref(word)));
            }
            if self.missing == 0 && !self.words.is_empty() {
                return Ok(Some(std::mem::take(&mut self.words)));
            }
        }
        Ok(None)
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Vec<Bytes>>> {
        match self.decode(src)? {
            None if self.missing > 0 || !src.is_empty() => {
                Err(invalid("the input ends in the middle of a command".into()))
            }
            command => Ok(command),
        }
    }
}

/// The length of the first line, with its ending.
fn line_end(src: &[u8]) -> io::Result<Option<usize>> {
    match src.iter().take(MAX_LINE).position(|byte| *byte == b'\n') {
        None if src.len() >= MAX_LINE => {
            Err(invalid(format!("a line is longer than {MAX_LINE} bytes")))
        }
        found => Ok(found.map(|index| index + 1)),
    }
}

/// Reads a line such as `$3`.
fn count(line: &[u8], marker: u8, max: usize) -> io::Result<usize> {
    let digits = line.trim_ascii_end().strip_prefix(&[marker]);
    let count = digits
        .and_then(|digits| str::from_utf8(digits).ok()?.parse().ok())
        .filter(|count| *count <= max);
    count.ok_or_else(|| {
        invalid(format!(
            "expected {} and a number up to {max}, not {}",
            marker as char,
            line.escape_ascii()
        ))
    })
}

fn invalid(problem: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

impl Encoder for Resp {
    type In = Reply;

    fn encode(&mut self, reply: Reply, dst: &mut WriteBuf) -> io::Result<()> {
        match reply {
            Reply::Status(text) => write!(dst.tail(), "+{text}"),
            Reply::Error(text) => write!(dst.tail(), "-ERR {text}"),
            Reply::Integer(number) => write!(dst.tail(), ":{number}"),
            Reply::Bulk(None) => write!(dst.tail(), "$-1"),
            Reply::Bulk(Some(value)) => {
                write!(dst.tail(), "${}\r\n", value.len()).map(|()| dst.put_shared(value))
            }
        }
        .map_err(io::Error::other)?;
        dst.put_slice(b"\r\n");
        Ok(())
    }
}
