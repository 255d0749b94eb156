//! Calls a decoder the way a pipeline does, and holds it to the contract. The fuzzer uses it too.

use std::io::ErrorKind;

use bytes::{Bytes, BytesMut};
use loopgroup::codec::{Decoder, FrameError};

pub(crate) type Event = Result<Bytes, FrameError>;

pub(crate) struct Driver<D> {
    decoder: D,
    pub(crate) unread: BytesMut,
    pub(crate) events: Vec<Event>,
    /// The decoder failed without consuming, so it gets no more input.
    stuck: bool,
}

impl<D: Decoder<Item: Into<Bytes>>> Driver<D> {
    pub(crate) fn new(decoder: D) -> Self {
        Self {
            decoder,
            unread: BytesMut::new(),
            events: Vec::new(),
            stuck: false,
        }
    }

    /// Delivers one read, in a new buffer, and returns the events that it caused.
    pub(crate) fn feed(&mut self, read: impl AsRef<[u8]>) -> &[Event] {
        self.unread = BytesMut::from(&[&self.unread, read.as_ref()].concat()[..]);
        self.drain(false)
    }

    /// Ends the input, and returns the events that this caused.
    pub(crate) fn finish(&mut self) -> &[Event] {
        self.drain(true)
    }

    fn drain(&mut self, eof: bool) -> &[Event] {
        let first = self.events.len();
        while !self.stuck {
            let before = self.unread.len();
            let result = if eof {
                self.decoder.decode_eof(&mut self.unread)
            } else {
                self.decoder.decode(&mut self.unread)
            };
            let consumed = self.unread.len() < before;
            match result {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    assert!(consumed, "a frame was made of nothing");
                    self.events.push(Ok(frame.into()));
                }
                Err(error) => {
                    let cause = FrameError::of(&error)
                        .expect("the error has a cause")
                        .clone();
                    if matches!(cause, FrameError::Truncated { .. }) {
                        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
                        assert!(
                            eof && self.events.len() == first,
                            "truncated twice, or early"
                        );
                    } else {
                        assert_eq!(error.kind(), ErrorKind::InvalidData);
                        self.stuck = matches!(cause, FrameError::LengthOutOfRange { .. });
                        // An error that consumes nothing is fatal, so it must be one that is meant to be.
                        assert!(consumed || self.stuck, "{cause} consumed nothing");
                    }
                    self.events.push(Err(cause));
                }
            }
        }
        &self.events[first..]
    }
}

/// Decodes `input` whole, in reads of the given sizes, and a byte at a time. After every read the
/// events must agree and at most `bound` bytes may be buffered. Returns the events.
pub(crate) fn decode_split<D>(decoder: &D, input: &[u8], reads: &[u8], bound: usize) -> Vec<Event>
where
    D: Decoder<Item: Into<Bytes>> + Clone,
{
    let [mut whole, mut split, mut bytewise] = [(); 3].map(|()| Driver::new(decoder.clone()));
    let mut rest = input;
    for size in reads.iter().map(|&size| size.into()).chain([input.len()]) {
        let read;
        (read, rest) = rest.split_at(size.min(rest.len()));
        split.feed(read);
        for byte in read.chunks(1) {
            bytewise.feed(byte);
            assert!(
                bytewise.stuck || bytewise.unread.len() <= bound,
                "over {bound} bytes buffered"
            );
        }
        assert_eq!(split.events, bytewise.events);
        assert_eq!(split.unread, bytewise.unread);
    }
    whole.feed(input);
    assert_eq!(whole.events, split.events);

    let last = whole.finish();
    assert_eq!(last, split.finish());
    assert_eq!(last, bytewise.finish());
    assert!(
        whole.stuck || whole.unread.is_empty(),
        "bytes were left after the end"
    );
    whole.events
}
