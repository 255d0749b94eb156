//! Taking a connection off its loop, and giving it back what was unread when it comes to another.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Mutex;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use socket2::Socket;

use super::connection::flag;
use super::info::ChannelInfo;
use crate::sync::lock;

/// A connection's socket, where no wrapper above it changes its bytes. Users cannot name it.
pub struct BareSocket<'a> {
    pub(super) socket: &'a (dyn Detach + Sync),
    /// What the wrappers have taken from it, and not passed on.
    pub(super) unread: Vec<u8>,
}

pub(super) trait Detach {
    /// Sends the output that is held, adds the input that is held to `unread`, and gives a copy of the socket.
    /// Dropping the channel then leaves the connection as it is.
    fn poll_detach(&self, cx: &mut Context<'_>, unread: &mut Vec<u8>) -> Poll<io::Result<Socket>>;
}

impl BareSocket<'_> {
    /// Gives the socket, and the input that has been taken from it but not read. The channel must be dropped next.
    pub(crate) async fn detach(mut self) -> io::Result<(Socket, Vec<u8>)> {
        let socket = poll_fn(|cx| self.socket.poll_detach(cx, &mut self.unread)).await?;
        Ok((socket, self.unread))
    }
}

impl fmt::Debug for BareSocket<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BareSocket").finish_non_exhaustive()
    }
}

/// What was running on a connection that has moved. It becomes one of its attributes.
#[derive(Clone, Debug, PartialEq)]
pub enum Resumption {
    /// It is between two requests.
    Http,
    Pipeline(Bytes),
    /// A pipeline's state, and the window size of the WebSocket's compressor.
    WebSocket(Bytes, u8),
}

/// What is sent with a socket when its connection moves to another loop or process.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct CarriedOver {
    pub(crate) unread: Vec<u8>,
    pub(crate) resumption: Option<Resumption>,
    /// The peer and the local address that a PROXY header has named.
    pub(crate) proxied: Option<(SocketAddr, SocketAddr)>,
}

/// The attribute of a channel whose first input was taken from its socket before the channel was made.
struct EarlierInput(Mutex<Bytes>);

impl ChannelInfo {
    /// The state that its [pipeline](crate::pipeline::Pipeline::run_movable) gave in the last process, if
    /// the connection has moved here in a restart. Its handler should then skip its greeting, and any handshake.
    pub fn moved_state(&self) -> Option<Bytes> {
        match &*self.attribute::<Resumption>()? {
            Resumption::Http => None,
            Resumption::Pipeline(state) | Resumption::WebSocket(state, _) => Some(state.clone()),
        }
    }

    /// Gathers what must move with this connection.
    pub(crate) fn pack(&self, unread: Vec<u8>, resumption: Resumption) -> CarriedOver {
        CarriedOver {
            unread,
            resumption: Some(resumption),
            proxied: self.proxied().map(|ends| (ends.peer, ends.local)),
        }
    }

    /// Gives a new channel what has moved with its socket.
    pub(crate) fn unpack(&self, carried: CarriedOver) {
        if !carried.unread.is_empty() {
            (self.attributes()).insert(EarlierInput(Mutex::new(carried.unread.into())));
            self.raise(flag::EARLIER_INPUT);
        }
        if let Some(resumption) = carried.resumption {
            self.attributes().insert(resumption);
        }
        if let Some((peer, local)) = carried.proxied {
            self.set_proxied(peer, local);
        }
    }

    pub(crate) fn was_accepted(&self) -> bool {
        self.has(flag::ACCEPTED)
    }

    /// Whether its server's handler still runs, and has neither read nor written.
    #[cfg(feature = "hyper")]
    pub(crate) fn is_untouched(&self) -> bool {
        self.has(flag::SERVED) && self.bytes_read() == 0 && self.bytes_written() == 0
    }

    /// Has `read` take from the input that came with the socket, if any of that is left.
    #[inline]
    pub(super) fn read_earlier(
        &self,
        read: impl FnOnce(&mut &[u8]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>> {
        if !self.has(flag::EARLIER_INPUT) {
            return None;
        }
        std::hint::cold_path();
        let input = self.attribute::<EarlierInput>()?;
        let mut input = lock(&input.0);
        let mut rest = Some(&input[..]).filter(|rest| !rest.is_empty())?;
        let result = read(&mut rest);
        let count = input.len() - rest.len();
        input.advance(count);
        if input.is_empty() {
            self.lower(flag::EARLIER_INPUT);
            self.attributes().remove::<EarlierInput>();
        }
        Some(self.track_read(0, Ok(count)).and(result))
    }

    /// Copies the input that came with the socket to `buf`, and leaves it to be read.
    pub(super) fn peek_earlier(&self, buf: &mut [u8]) -> Option<io::Result<usize>> {
        self.read_earlier(|input| { *input }.read(buf))
    }
}
