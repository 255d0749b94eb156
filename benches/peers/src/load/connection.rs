//! One client connection, which checks every byte that comes back.

use std::io::{self, ErrorKind::WouldBlock, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use contestant::socket::{self, Buffer};
use mio::net::TcpStream;
use socket2::{Domain, Socket, Type};

use super::PATIENCE;

/// Bytes in a line, with its newline.
pub const LINE: usize = 32;
/// The most that one read or write moves.
const CHUNK: usize = Buffer::LENGTH;
/// The text repeats after a prime number of lines, so no message size falls into step with it.
const PERIOD: usize = 1021 * LINE;

/// Endless lines of letters. Each connection sends them from a place of its own, so a reply that
/// is stale or meant for another connection does not match.
fn text(position: usize, length: usize) -> &'static [u8] {
    static TEXT: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut state = 1_u32;
        let period = (1..=PERIOD).map(move |count| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if count % LINE == 0 {
                b'\n'
            } else {
                b'a' + (state >> 24) as u8 % 26
            }
        });
        period.cycle().take(PERIOD + CHUNK).collect()
    });
    &TEXT[position % PERIOD..][..length]
}

const HTTP_REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
/// A `?` stands for any byte.
pub(super) const HTTP_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 13\r\n\
    date: ???, ?? ??? ???? ??:??:?? GMT\r\n\r\nHello, World!";

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    /// The text comes back as it was sent.
    Echo,
    /// Every request is the same `GET`, whatever length is asked for.
    Http,
}

pub struct Connection {
    pub(super) stream: TcpStream,
    protocol: Protocol,
    // Positions in the text, or in the run of HTTP responses: `received <= sent <= queued`.
    received: usize,
    sent: usize,
    queued: usize,
}

impl Connection {
    /// Opens the `serial`th connection to `server`.
    pub fn open(server: SocketAddr, protocol: Protocol, serial: usize) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        // Closing by reset leaves no port in TIME_WAIT for later rounds to run short of.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_tcp_nodelay(true)?;
        // The cheapest congestion control, and one that every user may pick.
        socket.set_tcp_congestion(b"reno")?;
        socket.set_write_timeout(Some(PATIENCE))?;
        // The search for a free port is slow once half of one address's ports are taken.
        let source = Ipv4Addr::new(127, 0, 0, 1 + (serial % 8) as u8);
        socket.bind(&SocketAddr::from((source, 0)).into())?;
        socket.connect(&server.into())?;
        socket.set_nonblocking(true)?;
        let start = match protocol {
            Protocol::Echo => serial * LINE,
            Protocol::Http => 0,
        };
        let stream = TcpStream::from_std(socket.into());
        Ok(Self {
            stream,
            protocol,
            received: start,
            sent: start,
            queued: start,
        })
    }

    /// Bytes requested and not yet answered.
    pub fn outstanding(&self) -> usize {
        self.queued - self.received
    }

    /// Where in the text the next request starts.
    pub fn position(&self) -> usize {
        self.queued
    }

    /// Sends the next `bytes` of the text, or as much as fits for now.
    pub fn request(&mut self, bytes: usize) -> io::Result<()> {
        if self.protocol == Protocol::Http {
            self.queued += HTTP_RESPONSE.len();
            self.sent = self.queued;
            // The last request has been answered, so the socket has room for this one.
            return (&self.stream).write_all(HTTP_REQUEST);
        }
        self.queued += bytes;
        self.flush()
    }

    /// Expects the line at `position`, which another connection sends.
    pub fn overhear(&mut self, position: usize) {
        (self.received, self.sent, self.queued) = (position, position + LINE, position + LINE);
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        while self.sent < self.queued {
            let bytes = text(self.sent, CHUNK.min(self.queued - self.sent));
            match socket::write(&self.stream, bytes) {
                Err(error) if error.kind() == WouldBlock => break,
                written => self.sent += written?,
            }
        }
        Ok(())
    }

    fn expects(&self, bytes: &[u8]) -> bool {
        match self.protocol {
            Protocol::Echo => bytes == text(self.received, bytes.len()),
            Protocol::Http => {
                let rest = &HTTP_RESPONSE[self.received % HTTP_RESPONSE.len()..];
                (bytes.iter().zip(rest)).all(|(&byte, &due)| byte == due || due == b'?')
            }
        }
    }

    /// Reads and checks all that has arrived, and gives its length.
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let before = self.received;
        loop {
            let read = match socket::read(&self.stream, buffer) {
                Ok(0) => return Err(io::Error::other("the server closed a connection")),
                Err(error) if error.kind() == WouldBlock => break,
                read => read?,
            };
            if self.received + read > self.sent || !self.expects(&buffer[..read]) {
                let start = buffer[..read.min(4 * LINE)].escape_ascii();
                return Err(io::Error::other(format!(
                    "wrong reply of {read} bytes: \"{start}\""
                )));
            }
            self.received += read;
            if read < buffer.len() {
                break;
            }
        }
        Ok(self.received - before)
    }
}
