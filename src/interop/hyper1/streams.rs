//! Which streams of an HTTP/2 connection are open. It is handed the bytes, and does no I/O.
//!
//! hyper does not tell. A request's body can outlive its response, a response can wait behind flow
//! control after its body has been dropped, and a tunnel has no body at all. The headers of the
//! frames show the end of each. Nothing is validated here: hyper answers a bad frame by resetting
//! its stream, which shows in the output, or by ending the connection.

use std::collections::VecDeque;

use super::frames::{
    CONTINUATION, DATA, FrameHeader, FrameSplitter, HEADERS, MOST_STREAMS, RST_STREAM,
};

#[derive(Default)]
pub(super) struct Http2Streams {
    input: FrameSplitter,
    output: FrameSplitter,
    /// In order of id.
    open: VecDeque<OpenStream>,
    /// A stream with an id up to this one is not new.
    highest_id: u32,
    /// The stream whose head is still arriving. The header timeout applies to it.
    unfinished_head: Option<u32>,
    /// Some streams are not in `open`, so the connection can never be called idle.
    lost_count: bool,
    requested: bool,
    /// Whether part of a response has been written since the last flush.
    unflushed: bool,
}

struct OpenStream {
    id: u32,
    request_ended: bool,
    response_ended: bool,
}

impl Http2Streams {
    /// Takes the client's bytes, from the end of the preface on.
    pub(super) fn note_input(&mut self, mut bytes: &[u8]) {
        while let Some(frame) = self.input.next_whole(&mut bytes, |_, _| {}) {
            if frame.kind == HEADERS && frame.stream > self.highest_id {
                self.begin(frame.stream);
            }
            if frame.ends_head() && self.unfinished_head == Some(frame.stream) {
                self.unfinished_head = None;
                self.requested = true;
            }
            self.end(&frame, |stream| stream.request_ended = true);
        }
    }

    /// Takes the bytes that the channel has accepted.
    pub(super) fn note_output(&mut self, mut bytes: &[u8]) {
        while let Some(frame) = self.output.next_whole(&mut bytes, |_, _| {}) {
            self.unflushed |= matches!(frame.kind, DATA | HEADERS | CONTINUATION);
            if frame.kind == RST_STREAM {
                // hyper ignores a request on a stream that it has reset beforehand.
                self.highest_id = self.highest_id.max(frame.stream);
            }
            self.end(&frame, |stream| stream.response_ended = true);
        }
    }

    pub(super) fn note_flushed(&mut self) {
        self.unflushed = false;
    }

    pub(super) fn has_unflushed(&self) -> bool {
        self.unflushed
    }

    /// Whether any stream has a whole head, and has not ended in both directions.
    pub(super) fn any_open(&self) -> bool {
        let oldest = self.open.front();
        self.lost_count || oldest.is_some_and(|stream| Some(stream.id) != self.unfinished_head)
    }

    /// Whether the client has begun a request or a frame, and not finished it.
    pub(super) fn expects_input(&self) -> bool {
        self.input.is_in_frame()
            || self.unfinished_head.is_some()
            || self.open.iter().any(|stream| !stream.request_ended)
    }

    /// Whether a request has arrived since the last call.
    pub(super) fn take_request(&mut self) -> bool {
        std::mem::take(&mut self.requested)
    }

    fn begin(&mut self, id: u32) {
        self.highest_id = id;
        self.unfinished_head = Some(id);
        if self.open.len() == MOST_STREAMS {
            self.lost_count = true;
            return;
        }
        self.open.push_back(OpenStream {
            id,
            request_ended: false,
            response_ended: false,
        });
    }

    fn end(&mut self, frame: &FrameHeader, end_one_side: impl FnOnce(&mut OpenStream)) {
        let is_reset = frame.kind == RST_STREAM;
        if !is_reset && !frame.ends_stream() {
            return;
        }
        if let Ok(index) = self.open.binary_search_by_key(&frame.stream, |it| it.id) {
            let stream = &mut self.open[index];
            end_one_side(stream);
            if is_reset || stream.request_ended && stream.response_ended {
                self.open.remove(index);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::super::frames::{END_HEADERS, END_STREAM};
    use super::*;

    const PING: u8 = 6;

    fn frame(kind: u8, flags: u8, stream: u32, len: usize) -> Vec<u8> {
        let head = (len as u32).to_be_bytes();
        let payload = vec![1; len];
        [&head[1..], &[kind, flags], &stream.to_be_bytes(), &payload].concat()
    }

    #[test]
    fn a_stream_is_open_only_once_its_head_is_whole() {
        let mut streams = Http2Streams::default();
        streams.note_input(&frame(HEADERS, END_STREAM, 1, 3));
        let last = frame(CONTINUATION, END_HEADERS, 1, 3);
        streams.note_input(&last[..11]);
        assert!(!streams.any_open() && !streams.take_request() && streams.expects_input());
        streams.note_input(&last[11..]);
        assert!(streams.any_open() && streams.take_request() && !streams.expects_input());
    }

    #[test]
    fn a_stream_that_was_reset_beforehand_never_opens() {
        let mut streams = Http2Streams::default();
        streams.note_output(&frame(RST_STREAM, 0, 5, 4));
        streams.note_input(&frame(HEADERS, END_HEADERS, 5, 3));
        assert!(!streams.any_open());
    }

    #[test]
    fn streams_that_never_end_take_bounded_memory() {
        let mut streams = Http2Streams::default();
        for id in 0..2 * MOST_STREAMS as u32 {
            streams.note_input(&frame(HEADERS, END_HEADERS, 2 * id + 1, 0));
        }
        assert!(streams.open.len() == MOST_STREAMS && streams.any_open());
    }

    proptest! {
        #[test]
        fn streams_end_as_a_model_says_however_the_bytes_are_split(
            steps in vec((0..6u8, any::<bool>(), 0..6u32, 0..300usize, 1..40usize), 0..60),
        ) {
            let (mut streams, mut next_id) = (Http2Streams::default(), 1);
            // For each open stream, whether its response and its request have ended.
            let mut model = BTreeMap::<u32, [bool; 2]>::new();
            for (what, mut from_client, id, len, piece) in steps {
                let id = (2 * id + 1).min(next_id.max(3) - 2);
                let bytes = match what {
                    0 => {
                        model.insert(next_id, [false, from_client]);
                        let flags = END_HEADERS | u8::from(from_client);
                        (from_client, next_id) = (true, next_id + 2);
                        frame(HEADERS, flags, next_id - 2, len)
                    }
                    _ if next_id == 1 => continue,
                    1 => frame(DATA, 0, id, len),
                    // Its ACK flag has the value of END_STREAM.
                    2 => frame(PING, 1, 0, 8),
                    3 => {
                        model.remove(&id);
                        frame(RST_STREAM, 0, id, 4)
                    }
                    _ => {
                        model.entry(id).and_modify(|ends| ends[usize::from(from_client)] = true);
                        let kind = if what == 4 { DATA } else { HEADERS };
                        frame(kind, END_STREAM | END_HEADERS, id, len)
                    }
                };
                model.retain(|_, ends| *ends != [true; 2]);
                for piece in bytes.chunks(piece) {
                    if from_client { streams.note_input(piece) } else { streams.note_output(piece) }
                }
                prop_assert_eq!(streams.any_open(), !model.is_empty());
                prop_assert_eq!(streams.expects_input(), model.values().any(|ends| !ends[1]));
            }
        }
    }
}
