//! Whether a client keeps a request's body waiting, or gives an HTTP/2 response no window. A client
//! that does not read at all is the connection's affair.
//!
//! This is told what the transport does, and is looked at once in each timeout: what waited at the last
//! look, and has not moved, has stalled.

use super::framing::Http1Framing;
use super::windows::{Flow, Http2Windows};

pub(super) struct Stalls {
    protocol: HttpProtocol,
    /// hyper's read of an HTTP/1 body.
    read: SocketWait,
}

enum HttpProtocol {
    Http1(Http1Framing),
    Http2(Box<Http2Windows>),
    /// The connection has been upgraded.
    Other,
}

#[derive(Clone, Copy, Default)]
struct SocketWait {
    waits: bool,
    /// Whether it waited at the last look, and has not moved since.
    was_waiting: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Stalled {
    Nothing,
    SomeStreams,
    Everything,
}

impl Stalls {
    pub(super) fn new() -> Self {
        Self {
            protocol: HttpProtocol::Http1(Http1Framing::BeforeHead),
            read: SocketWait::default(),
        }
    }

    pub(super) fn speak_http2(&mut self) {
        self.protocol = HttpProtocol::Http2(Box::new(Http2Windows::new()));
    }

    pub(super) fn note_upgraded(&mut self) {
        self.protocol = HttpProtocol::Other;
    }

    pub(super) fn begin_http1_body(&mut self, len: Option<u64>) {
        if let HttpProtocol::Http1(framing) = &mut self.protocol {
            framing.begin_body(len);
        }
    }

    /// Returns how many of `bytes` hyper may have now, which is some. The rest are to be shown again.
    pub(super) fn admit(&mut self, bytes: &[u8]) -> usize {
        match &mut self.protocol {
            HttpProtocol::Http1(framing) => {
                let (passed, has_data) = framing.pass(bytes);
                self.read.waits = false;
                self.read.was_waiting &= framing.is_in_body() && !has_data;
                return passed;
            }
            HttpProtocol::Http2(windows) => windows.note(Flow::Request, bytes),
            HttpProtocol::Other => {}
        }
        bytes.len()
    }

    /// hyper is about to be polled, and will read again only if it still wants the body.
    pub(super) fn forget_read(&mut self) {
        self.read.waits = false;
    }

    pub(super) fn note_read_waits(&mut self) {
        if let HttpProtocol::Http1(framing) = self.protocol {
            self.read.waits = framing.is_in_body();
        }
    }

    pub(super) fn note_written(&mut self, bytes: &[u8]) {
        if let HttpProtocol::Http2(windows) = &mut self.protocol {
            windows.note(Flow::Response, bytes);
        }
    }

    pub(super) fn look(&mut self, flow: Flow) -> Stalled {
        let SocketWait { waits, was_waiting } = &mut self.read;
        if matches!(flow, Flow::Request) && std::mem::replace(was_waiting, *waits) && *waits {
            return Stalled::Everything;
        }
        let HttpProtocol::Http2(windows) = &mut self.protocol else {
            return Stalled::Nothing;
        };
        match windows.look(flow) {
            false => Stalled::Nothing,
            true if windows.are_all_stalled() => Stalled::Everything,
            true => Stalled::SomeStreams,
        }
    }
}
