//! Which streams of an HTTP/2 connection are open, and which wait for the client. It is handed the bytes,
//! and does no I/O.
//!
//! hyper does not tell, and a request's body cannot be wrapped, since services name its type. The headers
//! of the frames show all that is needed. Nothing is validated here: hyper answers a bad frame by resetting
//! its stream, which shows in the output, or by ending the connection.
//!
//! ```text
//! | length: 3 | kind: 1 | flags: 1 | stream: 4, top bit unused | payload: length |
//! ```

use std::collections::VecDeque;
use std::time::Duration;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const INITIAL_WINDOW_SIZE: u64 = 4;
const LARGEST_ID: u32 = u32::MAX >> 1;
const FIRST_WINDOW: i64 = 65_535;
/// Bounds the memory of streams that hyper ignores, as it does while its last GOAWAY waits to be written.
const MOST_STREAMS: usize = 64 * 1024;

/// The two directions, by what they carry. Each array of two is indexed by it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flow {
    Request,
    Response,
}

pub(super) struct Http2Streams {
    directions: [Direction; 2],
    /// In order of id.
    open: VecDeque<(u32, [StreamFlow; 2])>,
    /// A stream with an id up to this one is not new.
    highest_id: u32,
    /// Some streams are not in `open`, so the connection can never be called idle.
    has_lost_count: bool,
}

#[derive(Default)]
struct Direction {
    header: [u8; 9],
    /// How much of the header has passed, and how much of the payload is still to come.
    header_len: usize,
    payload_left: usize,
    /// The last bytes of a setting, an increment or a GOAWAY's id.
    field: u64,
    /// The connection's window for this direction, and each stream's first.
    window: i64,
    initial_window: i64,
    /// Whether any stream's data has moved since the last check.
    has_moved: bool,
}

#[derive(Clone, Copy, Default)]
struct StreamFlow {
    /// How far its window is above the initial one.
    credit: i64,
    has_head: bool,
    has_ended: bool,
    /// How many milliseconds it had waited for the client at the last check, if it has not moved since.
    waited: Option<u32>,
}

impl Http2Streams {
    /// The client's frames begin behind `preface` bytes.
    pub(super) fn new(preface: usize) -> Self {
        let mut directions = [(); 2].map(|()| Direction {
            window: FIRST_WINDOW,
            initial_window: FIRST_WINDOW,
            ..Direction::default()
        });
        // It passes as the payload of a frame of no known kind.
        let client = &mut directions[Flow::Request as usize];
        (client.header[3], client.header_len, client.payload_left) =
            (u8::MAX, 9 * usize::from(preface > 0), preface);
        Self {
            directions,
            open: VecDeque::new(),
            highest_id: 0,
            has_lost_count: false,
        }
    }

    /// Takes the bytes that pass in one direction.
    pub(super) fn note(&mut self, flow: Flow, mut bytes: &[u8]) {
        let own = flow as usize;
        while !bytes.is_empty() {
            let direction = &mut self.directions[own];
            let is_new_frame = direction.header_len < 9;
            let part = take_up_to(&mut bytes, 9 - direction.header_len);
            direction.header[direction.header_len..][..part.len()].copy_from_slice(part);
            direction.header_len += part.len();
            if direction.header_len < 9 {
                return;
            }
            let [l0, l1, l2, kind, flags, id @ ..] = direction.header;
            let len = u32::from_be_bytes([0, l0, l1, l2]);
            let id = u32::from_be_bytes(id) & LARGEST_ID;
            if is_new_frame {
                direction.payload_left = len as usize;
                self.begin_frame(flow, kind, id);
            }
            let payload = take_up_to(&mut bytes, self.directions[own].payload_left);
            if let SETTINGS | GOAWAY | WINDOW_UPDATE = kind {
                self.read_fields(flow, kind, len as usize, payload);
            }
            self.directions[own].payload_left -= payload.len();
            let data = if kind == DATA { payload.len() } else { 0 };
            self.note_payload(flow, kind, flags, id, data as i64);
        }
    }

    /// Picks the initial window out of a SETTINGS frame, and the last stream out of the server's GOAWAY.
    /// `part` is the next of a payload of `len` bytes.
    fn read_fields(&mut self, flow: Flow, kind: u8, len: usize, part: &[u8]) {
        for (index, byte) in part.iter().enumerate() {
            let direction = &mut self.directions[flow as usize];
            direction.field = direction.field << 8 | u64::from(*byte);
            let (field, left) = (direction.field, direction.payload_left - index - 1);
            if kind == SETTINGS && left % 6 == 0 && field >> 32 & 0xFFFF == INITIAL_WINDOW_SIZE {
                self.directions[1 - flow as usize].initial_window = (field as u32).into();
            } else if (flow, kind) == (Flow::Response, GOAWAY) && left + 4 == len {
                self.ignore_above(field as u32);
            }
        }
    }

    /// hyper neither serves nor resets a stream behind the last that its GOAWAY names.
    fn ignore_above(&mut self, last: u32) {
        // A first GOAWAY names the highest id that there is.
        if last < LARGEST_ID {
            self.open.retain(|(id, _)| *id <= last);
            self.highest_id = u32::MAX;
        }
    }

    fn begin_frame(&mut self, flow: Flow, kind: u8, id: u32) {
        match (flow, kind) {
            _ if id <= self.highest_id => return,
            (Flow::Request, HEADERS) if self.open.len() == MOST_STREAMS => {
                self.has_lost_count = true
            }
            (Flow::Request, HEADERS) => self.open.push_back((id, Default::default())),
            // hyper ignores a request on a stream that it has reset beforehand.
            (Flow::Response, RST_STREAM) => {}
            _ => return,
        }
        self.highest_id = id;
    }

    /// Some of a frame's payload has passed, `data` bytes of it under flow control.
    fn note_payload(&mut self, flow: Flow, kind: u8, flags: u8, id: u32, data: i64) {
        let (own, other) = (flow as usize, 1 - flow as usize);
        let direction = &mut self.directions[own];
        let is_whole = direction.payload_left == 0;
        let increment = match kind {
            WINDOW_UPDATE if is_whole => i64::from(direction.field as u32 & (u32::MAX >> 1)),
            _ => 0,
        };
        direction.window -= data;
        direction.has_moved |= data > 0;
        if is_whole {
            direction.header_len = 0;
        }
        if id == 0 {
            self.directions[other].window += increment;
        }
        let Ok(index) = self.open.binary_search_by_key(&id, |(id, _)| *id) else {
            return;
        };
        let flows = &mut self.open[index].1;
        flows[other].credit += increment;
        flows[own].credit -= data;
        flows[own].waited.take_if(|_| data > 0);
        if is_whole {
            flows[own].has_head |=
                matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS != 0;
            flows[own].has_ended |= matches!(kind, HEADERS | DATA) && flags & END_STREAM != 0;
            if kind == RST_STREAM || flows.iter().all(|flow| flow.has_ended) {
                self.open.remove(index);
            }
        }
    }

    /// Whether any stream has a whole head, and has not ended in both directions.
    pub(super) fn any_open(&self) -> bool {
        self.has_lost_count || (self.open.front()).is_some_and(|(_, [request, _])| request.has_head)
    }

    /// Whether a request's head is arriving.
    pub(super) fn is_in_head(&self) -> bool {
        (self.open.back()).is_some_and(|(_, [request, _])| !request.has_head)
    }

    /// Whether the client has begun a request or a frame, and not finished it.
    pub(super) fn expects_input(&self) -> bool {
        self.directions[Flow::Request as usize].header_len > 0
            || (self.open.iter()).any(|(_, [request, _])| !request.has_head || !request.has_ended)
    }

    /// Is called once in each `period`. If a stream has waited for the client for its flow's timeout, gives
    /// that flow, and whether every other stream has stalled too.
    ///
    /// A request waits for the client within its head, and then while flow control would let the client send.
    /// A response waits for it while flow control lets the server send nothing.
    pub(super) fn find_stall(
        &mut self,
        period: Duration,
        timeouts: [Duration; 2],
        spares_answered: bool,
    ) -> Option<(Flow, bool)> {
        let period = u32::try_from(period.as_millis()).unwrap_or(u32::MAX);
        let (mut stalled, mut are_all) = (None, true);
        for (_, flows) in &mut self.open {
            let is_spared = spares_answered && flows[Flow::Response as usize].has_head;
            let mut is_stalled = false;
            for flow in [Flow::Request, Flow::Response] {
                let connection = &self.directions[flow as usize];
                let stream = &mut flows[flow as usize];
                let has_own_room = connection.initial_window + stream.credit > 0;
                let waits = match flow {
                    Flow::Request if !stream.has_head => true,
                    _ if !stream.has_head || stream.has_ended => false,
                    Flow::Request => has_own_room && connection.window > 0 && !is_spared,
                    // While other streams move, one that has room only waits for its turn.
                    Flow::Response => {
                        !has_own_room || connection.window <= 0 && !connection.has_moved
                    }
                };
                let waited = stream.waited.map_or(0, |it| it.saturating_add(period));
                stream.waited = waits.then_some(waited);
                if waits && u128::from(waited) >= timeouts[flow as usize].as_millis().max(1) {
                    (stalled, is_stalled) = (Some(flow), true);
                }
            }
            are_all &= is_stalled;
        }
        for direction in &mut self.directions {
            direction.has_moved = false;
        }
        stalled.map(|flow| (flow, are_all))
    }
}

fn take_up_to<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    bytes.split_off(..most.min(bytes.len())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PING: u8 = 6;

    fn frame(kind: u8, flags: u8, stream: u32, len: usize) -> Vec<u8> {
        let head = (len as u32).to_be_bytes();
        let payload = vec![1; len];
        [&head[1..], &[kind, flags], &stream.to_be_bytes(), &payload].concat()
    }

    #[test]
    fn a_stream_is_open_only_once_its_head_is_whole() {
        let mut streams = Http2Streams::new(0);
        streams.note(Flow::Request, &frame(HEADERS, END_STREAM, 1, 3));
        let last = frame(CONTINUATION, END_HEADERS, 1, 3);
        streams.note(Flow::Request, &last[..11]);
        assert!(!streams.any_open() && streams.is_in_head() && streams.expects_input());
        streams.note(Flow::Request, &last[11..]);
        assert!(streams.any_open() && !streams.is_in_head() && !streams.expects_input());
    }

    #[test]
    fn a_stream_that_was_reset_beforehand_never_opens() {
        let mut streams = Http2Streams::new(0);
        streams.note(Flow::Response, &frame(RST_STREAM, 0, 5, 4));
        streams.note(Flow::Request, &frame(HEADERS, END_HEADERS, 5, 3));
        assert!(!streams.any_open());
    }

    #[test]
    fn streams_that_never_end_take_bounded_memory() {
        let mut streams = Http2Streams::new(0);
        for id in 0..2 * MOST_STREAMS as u32 {
            streams.note(Flow::Request, &frame(HEADERS, END_HEADERS, 2 * id + 1, 0));
        }
        assert!(streams.open.len() == MOST_STREAMS && streams.any_open());
    }

    proptest! {
        #[test]
        fn streams_end_as_a_model_says_however_the_bytes_are_split(
            steps in vec((0..6u8, any::<bool>(), 0..6u32, 0..300usize, 1..40usize), 0..60),
        ) {
            let (mut streams, mut next_id) = (Http2Streams::new(0), 1);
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
                    if from_client { streams.note(Flow::Request, piece) } else { streams.note(Flow::Response, piece) }
                }
                prop_assert_eq!(streams.any_open(), !model.is_empty());
                prop_assert_eq!(streams.expects_input(), model.values().any(|ends| !ends[1]));
            }
        }
    }
}
