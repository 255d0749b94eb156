//! Which streams of an HTTP/2 connection wait for their client. It is handed the bytes, and does
//! no I/O.
//!
//! A request's body waits for the client while flow control would let the client send. A response
//! waits for it while flow control lets the server send nothing.

use std::collections::BTreeMap;

use super::frames::{
    DATA, FrameHeader, FrameSplitter, HEADERS, MOST_STREAMS, RST_STREAM, SETTINGS, WINDOW_UPDATE,
};

const FIRST_WINDOW: i64 = 65_535;
const INITIAL_WINDOW_SIZE: [u8; 2] = [0, 4];

/// The two directions, by what they carry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flow {
    Request,
    Response,
}

/// Each array of two is indexed by [`Flow`].
pub(super) struct Http2Windows {
    directions: [FrameFlow; 2],
    streams: BTreeMap<u32, [StreamFlow; 2]>,
    highest_id: u32,
}

struct FrameFlow {
    frames: FrameSplitter,
    /// The setting or the increment that is arriving.
    field: Vec<u8>,
    /// The connection's window for this direction, and each stream's first.
    window: i64,
    initial_window: i64,
    /// Whether any stream's data has moved since the last look.
    has_moved: bool,
}

#[derive(Clone, Copy, Default)]
struct StreamFlow {
    /// How far its window is above the initial one.
    credit: i64,
    has_begun: bool,
    has_ended: bool,
    /// Whether it waited for the client at the last look, and has not moved since.
    was_waiting: bool,
    is_stalled: bool,
}

impl Http2Windows {
    pub(super) fn new() -> Self {
        let flow = || FrameFlow {
            frames: FrameSplitter::default(),
            field: Vec::new(),
            window: FIRST_WINDOW,
            initial_window: FIRST_WINDOW,
            has_moved: false,
        };
        Self {
            directions: [flow(), flow()],
            streams: BTreeMap::new(),
            highest_id: 0,
        }
    }

    /// Takes the bytes that pass in one direction. The client's begin at the end of the preface.
    pub(super) fn note(&mut self, flow: Flow, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let [requests, responses] = &mut self.directions;
            let (own, other) = match flow {
                Flow::Request => (requests, responses),
                Flow::Response => (responses, requests),
            };
            let whole = own
                .frames
                .next_whole(&mut bytes, |frame, part| match frame.kind {
                    DATA if !part.is_empty() => {
                        own.has_moved = true;
                        if let Some(stream) = self.streams.get_mut(&frame.stream) {
                            let moving = &mut stream[flow as usize];
                            (moving.was_waiting, moving.is_stalled) = (false, false);
                        }
                    }
                    SETTINGS | WINDOW_UPDATE => {
                        for byte in part {
                            own.field.push(*byte);
                            if let [i0, i1, a, b, c, d] = own.field[..] {
                                if [i0, i1] == INITIAL_WINDOW_SIZE {
                                    other.initial_window = u32::from_be_bytes([a, b, c, d]).into();
                                }
                                own.field.clear();
                            }
                        }
                    }
                    _ => {}
                });
            if let Some(frame) = whole {
                self.note_frame(flow, &frame);
            }
        }
    }

    fn note_frame(&mut self, flow: Flow, frame: &FrameHeader) {
        let (own, other) = (flow as usize, 1 - flow as usize);
        let is_new = frame.stream > self.highest_id;
        if is_new
            && frame.kind == HEADERS
            && flow == Flow::Request
            && self.streams.len() < MOST_STREAMS
        {
            self.streams.insert(frame.stream, Default::default());
        }
        if is_new && matches!(frame.kind, HEADERS | RST_STREAM) {
            self.highest_id = frame.stream;
        }
        let field = &mut self.directions[own].field;
        let increment = match (frame.kind, field[..].try_into()) {
            (WINDOW_UPDATE, Ok(bytes)) => i64::from(u32::from_be_bytes(bytes) & (u32::MAX >> 1)),
            _ => 0,
        };
        field.clear();
        let data = if frame.kind == DATA {
            frame.len.into()
        } else {
            0
        };
        self.directions[own].window -= data;
        if frame.stream == 0 {
            self.directions[other].window += increment;
        }
        let Some(stream) = self.streams.get_mut(&frame.stream) else {
            return;
        };
        stream[own].credit -= data;
        stream[other].credit += increment;
        stream[own].has_begun |= frame.ends_head();
        stream[own].has_ended |= frame.ends_stream();
        if frame.kind == RST_STREAM || stream.iter().all(|it| it.has_ended) {
            self.streams.remove(&frame.stream);
        }
    }

    /// Returns whether any stream has waited for the client, in this direction, since the last look.
    pub(super) fn look(&mut self, flow: Flow) -> bool {
        let connection = &mut self.directions[flow as usize];
        let others_move = std::mem::take(&mut connection.has_moved);
        let mut any = false;
        for stream in self.streams.values_mut() {
            let stream = &mut stream[flow as usize];
            let has_own_room = connection.initial_window + stream.credit > 0;
            let waits = match flow {
                _ if !stream.has_begun || stream.has_ended => false,
                Flow::Request => has_own_room && connection.window > 0,
                Flow::Response => !has_own_room || connection.window <= 0,
            };
            let waits_its_turn = flow == Flow::Response && has_own_room && others_move;
            stream.is_stalled = waits && stream.was_waiting && !waits_its_turn;
            stream.was_waiting = waits;
            any |= stream.is_stalled;
        }
        any
    }

    /// Whether no stream is left that could get anywhere.
    pub(super) fn are_all_stalled(&self) -> bool {
        let mut streams = self.streams.values();
        streams.all(|stream| stream.iter().any(|flow| flow.is_stalled))
    }
}
