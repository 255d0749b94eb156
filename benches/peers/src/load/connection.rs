//! One client connection, which checks every byte that comes back.

use std::io::{self, ErrorKind::WouldBlock, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use contestant::socket::{self, Buffer};
use mio::net::TcpStream;
use rustls::ClientConnection;
use socket2::{Domain, Socket, Type};

use super::PATIENCE;
use super::protocol::{Protocol, Script, tls_client};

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

/// A blocking socket, the `serial`th to `server`.
pub fn dial(server: SocketAddr, serial: usize) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // Closing by reset leaves no port in TIME_WAIT for later rounds to run short of.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    // The cheapest congestion control, and one that every user may pick.
    socket.set_tcp_congestion(b"reno")?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // The search for a free port is slow once half of one address's ports are taken.
    let source = Ipv4Addr::new(127, 0, 0, 1 + (serial % 8) as u8);
    socket.bind(&SocketAddr::from((source, 0)).into())?;
    socket.connect(&server.into())?;
    Ok(socket)
}

fn greet(mut stream: impl Read + Write, (opening, end): &(Vec<u8>, &[u8])) -> io::Result<()> {
    stream.write_all(opening)?;
    let (mut answer, mut buffer) = (Vec::new(), [0; 1024]);
    while !answer.ends_with(end) {
        match stream.read(&mut buffer)? {
            0 => {
                return Err(io::Error::other(format!(
                    "the server closed after {}",
                    answer.escape_ascii()
                )));
            }
            len => answer.extend(&buffer[..len]),
        }
    }
    Ok(())
}

pub struct Connection {
    pub(super) stream: TcpStream,
    tls: Option<Box<ClientConnection>>,
    script: Option<&'static Script>,
    /// What is still to be sent of the script's request.
    unsent: &'static [u8],
    // Positions in the text, or in the run of the script's replies: `received <= sent <= queued`.
    received: usize,
    sent: usize,
    queued: usize,
}

impl Connection {
    /// Opens the `serial`th connection to `server`.
    pub fn open(server: SocketAddr, protocol: Protocol, serial: usize) -> io::Result<Self> {
        let (mut socket, script) = (dial(server, serial)?, protocol.script);
        let mut tls = protocol.tls.then(tls_client).transpose()?.map(Box::new);
        if let Some(tls) = &mut tls {
            tls.complete_io(&mut socket)?;
        }
        match (script.and_then(|script| script.opening.as_ref()), &mut tls) {
            (Some(opening), Some(tls)) => {
                greet(rustls::Stream::new(&mut **tls, &mut socket), opening)?
            }
            (Some(opening), None) => greet(&socket, opening)?,
            (None, _) => {}
        }
        socket.set_nonblocking(true)?;
        let start = script.map_or(serial * LINE, |_| 0);
        Ok(Self {
            stream: TcpStream::from_std(socket.into()),
            tls,
            script,
            unsent: &[],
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

    /// Sends the next `bytes` of the text, or else the script's request, or as much as fits for now.
    pub fn request(&mut self, bytes: usize) -> io::Result<()> {
        match self.script {
            Some(script) => {
                self.queued += script.reply.len();
                (self.sent, self.unsent) = (self.queued, &script.request);
            }
            None => self.queued += bytes,
        }
        self.flush()
    }

    /// From now on it says `script`'s request, and expects its reply. Nothing may be outstanding.
    pub fn follow(&mut self, script: &'static Script) {
        (self.script, self.received, self.sent, self.queued) = (Some(script), 0, 0, 0);
    }

    /// Expects the line at `position`, or the script's reply, for what another connection sends.
    pub fn overhear(&mut self, position: usize) {
        let end = position + self.script.map_or(LINE, |script| script.reply.len());
        (self.received, self.sent, self.queued) = (position, end, end);
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        loop {
            let bytes = match self.script {
                Some(_) => self.unsent,
                None => text(self.sent, CHUNK.min(self.queued - self.sent)),
            };
            let written = match &mut self.tls {
                Some(tls) if tls.wants_write() => tls.write_tls(&mut &self.stream).map(|_| 0),
                _ if bytes.is_empty() => return Ok(()),
                Some(tls) => tls.writer().write(bytes),
                None => socket::write(&self.stream, bytes),
            };
            match written {
                Err(error) if error.kind() == WouldBlock => return Ok(()),
                written if self.script.is_some() => self.unsent = &bytes[written?..],
                written => self.sent += written?,
            }
        }
    }

    fn expects(&self, bytes: &[u8]) -> bool {
        let Some(Script { reply, .. }) = self.script else {
            return bytes == text(self.received, bytes.len());
        };
        let due = &reply[self.received % reply.len()..][..bytes.len()];
        bytes == due || (bytes.iter().zip(due)).all(|(&byte, &due)| byte == due || due == b'?')
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.stream).read(buffer),
            None => socket::read(&self.stream, buffer),
        }
    }

    /// Reads and checks all that has arrived, and gives its length.
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let before = self.received;
        loop {
            let read = match self.read(buffer) {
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
            if read < buffer.len() && self.tls.is_none() {
                break;
            }
        }
        Ok(self.received - before)
    }
}
