//! Frames that end at LF or CRLF.

use std::cell::Cell;
use std::io;
use std::str::Utf8Error;

use bytes::{Buf, Bytes, BytesMut};
use memchr::memchr2;

use super::scanner::{Scanner, Terminator, find_byte};
use super::{Decoder, Encoder, FrameError, WriteBuf, split_frame};

/// Lines of UTF-8 text, without their endings.
///
/// ```text
/// | o n e | LF | t w o | CR LF | LF |   <->   "one", "two", ""
/// ```
///
/// The decoder accepts both endings. A CR that no LF follows is part of the line.
///
/// The encoder appends LF, or CRLF after [`crlf`](Self::crlf). A line that itself ends in CR gets
/// CRLF, so that it decodes unchanged.
///
/// # Errors
///
/// Decoding fails for a line that is [too long](FrameError::TooLong) or
/// [not UTF-8](FrameError::InvalidUtf8), and goes on with the next. A last line with no ending is
/// [truncated](FrameError::Truncated), unless you [allow](Self::allow_unterminated) it.
///
/// Encoding refuses a line that [contains LF](FrameError::ContainsDelimiter), so text that came
/// from one peer cannot forge a line for another. Write several lines one by one.
///
/// # Examples
///
/// ```
/// use bytes::Buf;
/// use loopgroup::codec::{Decoder, Encoder, LinesCodec, WriteBuf};
///
/// let mut codec = LinesCodec::new(1024).crlf();
/// assert_eq!(codec.decode(&mut "PING\n".into())?.as_deref(), Some("PING"));
///
/// let mut output = WriteBuf::new();
/// codec.encode("PONG".into(), &mut output)?;
/// assert!(codec.encode("hello\nQUIT".into(), &mut output).is_err());
/// assert_eq!(output.chunk(), b"PONG\r\n");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LinesCodec(ByteLinesCodec);

impl LinesCodec {
    /// Creates a codec that decodes lines of up to `max` bytes, not counting the ending.
    ///
    /// The limit bounds what a peer can make you buffer. It does not apply to lines that you
    /// encode, since a reply may well be longer than any request.
    pub const fn new(max: usize) -> Self {
        Self(ByteLinesCodec::new(max))
    }

    /// Ends encoded lines with CRLF.
    ///
    /// The encoder then refuses CR in a line as it does LF, because many peers of CRLF protocols
    /// end a line at either.
    #[must_use]
    pub const fn crlf(self) -> Self {
        Self(self.0.crlf())
    }

    /// Delivers what follows the last line ending as one more line, when the input ends.
    ///
    /// This suits files and pipes, whose last line often has no newline. On a connection, a line
    /// that was cut short then looks like a whole one. The limit applies as to any line, and a CR
    /// at the very end is part of the line.
    ///
    /// ```
    /// use loopgroup::codec::{Decoder, LinesCodec};
    ///
    /// let (mut codec, mut input) = (LinesCodec::new(80).allow_unterminated(), "last".into());
    /// assert_eq!(codec.decode(&mut input)?, None);
    /// assert_eq!(codec.decode_eof(&mut input)?.as_deref(), Some("last"));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[must_use]
    pub const fn allow_unterminated(self) -> Self {
        Self(self.0.allow_unterminated())
    }
}

impl Decoder for LinesCodec {
    type Item = String;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<String>> {
        let Some(ending) = self.0.scanner.scan(src, search)? else {
            return Ok(None);
        };
        let line = to_string(&src[..ending.start]);
        src.advance(ending.end);
        line.map(Some)
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<String>> {
        match self.decode(src)? {
            None => self.0.finish(src)?.as_deref().map(to_string).transpose(),
            line => Ok(line),
        }
    }
}

#[inline]
fn to_string(line: &[u8]) -> io::Result<String> {
    text(line).map(copy_to_spare).map_err(|error| {
        let (size, offset) = (line.len(), error.valid_up_to());
        FrameError::InvalidUtf8 { size, offset }.into()
    })
}

/// Checks for ASCII first. The check for UTF-8 costs about 120 instructions for a line of 31 bytes,
/// which is more than all the rest of decoding it.
#[inline]
#[expect(unsafe_code, reason = "no safe call turns checked ASCII into a `str`")]
fn text(line: &[u8]) -> Result<&str, Utf8Error> {
    if is_ascii(line) {
        // SAFETY: ASCII is valid UTF-8.
        return Ok(unsafe { str::from_utf8_unchecked(line) });
    }
    str::from_utf8(line)
}

/// The standard library's `is_ascii` goes through a short line's last bytes one by one.
#[inline]
fn is_ascii(line: &[u8]) -> bool {
    let Some(last) = line.last_chunk().filter(|_| line.len() <= 64) else {
        return line.is_ascii();
    };
    let words = line.as_chunks().0.iter().chain([last]);
    let bits = words.fold(0, |bits, word| bits | u64::from_ne_bytes(*word));
    bits & u64::from_ne_bytes([0x80; 8]) == 0
}

impl Encoder for LinesCodec {
    type In = String;

    fn encoding_id(&self) -> Option<u64> {
        self.0.encoding_id()
    }

    #[inline]
    fn encode(&mut self, line: String, dst: &mut WriteBuf) -> io::Result<()> {
        if line.capacity() > SPARE_CAPACITY {
            return self.0.put_line(line, dst);
        }
        let crlf = self.0.needs_crlf(line.as_bytes())?;
        dst.put_slice(line.as_bytes());
        put_ending(crlf, dst);
        let _ = SPARE.try_with(|spare| spare.set(line));
        Ok(())
    }
}

const SPARE_CAPACITY: usize = 128;

thread_local! {
    /// The last short line that was encoded. Its memory serves for the next one to be decoded, which
    /// saves a server that answers each line an allocation.
    static SPARE: Cell<String> = const { Cell::new(String::new()) };
}

/// Copies `text` into the memory of the last line that was encoded, if there is one.
#[inline]
fn copy_to_spare(text: &str) -> String {
    // A codec that is used in the destructor of another thread-local may find this one gone.
    let mut line = SPARE.try_with(Cell::take).unwrap_or_default();
    text.clone_into(&mut line);
    line
}

/// Lines of any bytes, without their endings.
///
/// ```text
/// | FF 00 | LF | 01 | CR LF |   <->   [FF 00], [01]
/// ```
///
/// It behaves as [`LinesCodec`] does, but does not check for UTF-8, nor copy a long line.
///
/// ```
/// use loopgroup::codec::{ByteLinesCodec, Decoder};
///
/// let line = ByteLinesCodec::new(1024).decode(&mut b"caf\xE9\r\n"[..].into())?;
/// assert_eq!(line.as_deref(), Some(&b"caf\xE9"[..]));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ByteLinesCodec {
    scanner: Scanner,
    crlf: bool,
    allow_unterminated: bool,
}

impl ByteLinesCodec {
    /// Creates a codec that decodes lines of up to `max` bytes, not counting the ending.
    pub const fn new(max: usize) -> Self {
        Self {
            scanner: Scanner::new(max),
            crlf: false,
            allow_unterminated: false,
        }
    }

    /// Ends encoded lines with CRLF, and refuses CR in them as well as LF.
    #[must_use]
    pub const fn crlf(mut self) -> Self {
        self.crlf = true;
        self
    }

    /// Delivers a last line that has no ending, as [`LinesCodec::allow_unterminated`] does.
    #[must_use]
    pub const fn allow_unterminated(mut self) -> Self {
        self.allow_unterminated = true;
        self
    }

    /// Ends the input, once it holds no further line ending.
    fn finish(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if self.allow_unterminated {
            self.scanner.take_rest(src)
        } else {
            self.scanner.finish(src)
        }
    }

    // With calls along this path, encoding 32 bytes takes three times as long.
    #[inline(always)]
    fn put_line(&self, line: impl AsRef<[u8]> + Into<Bytes>, dst: &mut WriteBuf) -> io::Result<()> {
        let crlf = self.needs_crlf(line.as_ref())?;
        dst.put_owned(line);
        put_ending(crlf, dst);
        Ok(())
    }

    /// Checks that this line may be sent, and returns whether it must end in CRLF.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    fn needs_crlf(&self, bytes: &[u8]) -> io::Result<bool> {
        let forbidden = if self.crlf {
            memchr2(b'\r', b'\n', bytes)
        } else {
            find_byte(b'\n', bytes)
        };
        if let Some(offset) = forbidden {
            return Err(FrameError::ContainsDelimiter { offset }.refused());
        }
        Ok(self.crlf || bytes.ends_with(b"\r"))
    }
}

/// Each slice has a known length, and so is copied without a call.
// Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
#[inline(always)]
fn put_ending(crlf: bool, dst: &mut WriteBuf) {
    if crlf {
        dst.put_slice(b"\r");
    }
    dst.put_slice(b"\n");
}

impl Decoder for ByteLinesCodec {
    type Item = Bytes;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        Ok(self.scanner.scan(src, search)?.map(|ending| {
            let line = split_frame(src, ending.start);
            src.advance(ending.len());
            line
        }))
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        match self.decode(src)? {
            None => self.finish(src),
            line => Ok(line),
        }
    }
}

impl Encoder for ByteLinesCodec {
    type In = Bytes;

    fn encoding_id(&self) -> Option<u64> {
        Some(self.crlf.into())
    }

    #[inline]
    fn encode(&mut self, line: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        self.put_line(line, dst)
    }
}

#[inline]
pub(super) fn search(bytes: &[u8]) -> Terminator {
    let before_cr = |end: usize| end - usize::from(bytes[..end].ends_with(b"\r"));
    match find_byte(b'\n', bytes) {
        Some(lf) => Terminator::At(before_cr(lf)..lf + 1),
        None => Terminator::NotBefore(before_cr(bytes.len())),
    }
}

#[cfg(test)]
mod tests {
    /// `text` is sound only if this is right.
    #[test]
    fn a_high_bit_is_found_at_every_place_in_every_length() {
        for len in 0..=80 {
            assert!(super::is_ascii(&vec![0x7f; len]));
            for place in 0..len {
                let mut line = vec![b'a'; len];
                line[place] = 0x80;
                assert!(!super::is_ascii(&line), "{place} of {len}");
            }
        }
    }
}
