//! Finding the frames in one direction of an HTTP/2 connection.

/// Bounds the memory of streams that hyper ignores, as it does after its last GOAWAY.
pub(super) const MOST_STREAMS: usize = 64 * 1024;

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
pub(super) const WINDOW_UPDATE: u8 = 8;
pub(super) const CONTINUATION: u8 = 9;
pub(super) const END_STREAM: u8 = 1;
pub(super) const END_HEADERS: u8 = 4;

pub(super) struct FrameHeader {
    pub(super) len: u32,
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
}

impl FrameHeader {
    pub(super) fn ends_head(&self) -> bool {
        matches!(self.kind, HEADERS | CONTINUATION) && self.flags & END_HEADERS != 0
    }

    pub(super) fn ends_stream(&self) -> bool {
        matches!(self.kind, HEADERS | DATA) && self.flags & END_STREAM != 0
    }
}

/// Finds where frames end, and keeps none of their payloads.
///
/// ```text
/// | length: 3 | kind: 1 | flags: 1 | stream: 4, top bit unused | payload: length |
/// ```
#[derive(Default)]
pub(super) struct FrameSplitter {
    header: [u8; Self::HEADER],
    /// How much of the current frame has passed, header included.
    passed: usize,
}

impl FrameSplitter {
    const HEADER: usize = 9;

    /// Consumes `bytes` to the end of the current frame, and returns its header if that is reached.
    /// `payload` is shown what passes of that.
    pub(super) fn next_whole(
        &mut self,
        bytes: &mut &[u8],
        payload: impl FnOnce(&FrameHeader, &[u8]),
    ) -> Option<FrameHeader> {
        if self.passed < Self::HEADER {
            let (at, part) = (self.passed, self.pass(bytes, Self::HEADER));
            self.header[at..][..part.len()].copy_from_slice(part);
            if self.passed < Self::HEADER {
                return None;
            }
        }
        let [l0, l1, l2, kind, flags, stream @ ..] = self.header;
        let frame = FrameHeader {
            len: u32::from_be_bytes([0, l0, l1, l2]),
            kind,
            flags,
            stream: u32::from_be_bytes(stream) & (u32::MAX >> 1),
        };
        let end = Self::HEADER + frame.len as usize;
        payload(&frame, self.pass(bytes, end));
        if self.passed < end {
            return None;
        }
        self.passed = 0;
        Some(frame)
    }

    fn pass<'a>(&mut self, bytes: &mut &'a [u8], up_to: usize) -> &'a [u8] {
        let (part, rest) = bytes.split_at(bytes.len().min(up_to - self.passed));
        *bytes = rest;
        self.passed += part.len();
        part
    }

    pub(super) fn is_in_frame(&self) -> bool {
        self.passed > 0
    }
}
