//! Many connections on one selector.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use contestant::socket::Buffer;
use mio::{Events, Interest, Poll, Token};

use super::PATIENCE;
use super::connection::{Connection, LINE};
use super::protocol::{Protocol, Script};

pub struct Fleet {
    pub(super) connections: Vec<Connection>,
    pub server: SocketAddr,
    /// A QUIC row has these instead.
    pub quic: Option<super::QuicClients>,
    protocol: Protocol,
    opened: usize,
    poll: Poll,
    events: Events,
    buffer: Buffer,
    wait: Duration,
    silent_since: Option<Instant>,
}

impl Fleet {
    /// Opens `count` connections, each of which makes one request.
    pub fn open(server: SocketAddr, count: usize) -> io::Result<Self> {
        Self::speaking(Protocol::ECHO, server, count)
    }

    pub fn speaking(protocol: Protocol, server: SocketAddr, count: usize) -> io::Result<Self> {
        let mut fleet = Self {
            connections: Vec::new(),
            server,
            quic: None,
            protocol,
            opened: 0,
            poll: Poll::new()?,
            events: Events::with_capacity(1024),
            buffer: Buffer::default(),
            wait: Duration::from_millis(100),
            silent_since: None,
        };
        fleet.grow(count)?;
        Ok(fleet)
    }

    /// Opens `count` more connections, each of which makes one request.
    pub fn grow(&mut self, count: usize) -> io::Result<()> {
        for opened in 1..=count {
            let connection = self.connect(self.connections.len())?;
            self.connections.push(connection);
            // Waiting for the echoes now and then keeps within the server's backlog.
            if opened % 256 == 0 || opened == count {
                self.drain()?;
            }
        }
        Ok(())
    }

    /// Has every connection go on with another script.
    pub fn follow(mut self, script: &'static Script) -> Self {
        self.connections
            .iter_mut()
            .for_each(|connection| connection.follow(script));
        self
    }

    /// Spins when there is nothing to do, so that a server on another core never pays for a wake.
    pub fn spin(&mut self) {
        self.wait = Duration::ZERO;
    }

    /// Makes a connection for the place `index` and sends a line on it.
    pub(super) fn connect(&mut self, index: usize) -> io::Result<Connection> {
        let mut connection = Connection::open(self.server, self.protocol, self.opened)?;
        self.opened += 1;
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll
            .registry()
            .register(&mut connection.stream, Token(index), interest)?;
        connection.request(LINE)?;
        Ok(connection)
    }

    /// Polls once. Gives `replied` each connection that got bytes, its index and their number.
    pub(super) fn turn(
        &mut self,
        mut replied: impl FnMut(&mut Connection, usize, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(self.wait)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            polled => polled?,
        }
        if self.events.is_empty() {
            if self.silent_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(io::Error::other(format!("no reply for {PATIENCE:?}")));
            }
            return Ok(());
        }
        self.silent_since = None;
        for event in &self.events {
            let Token(index) = event.token();
            let connection = &mut self.connections[index];
            connection.flush()?;
            if event.is_readable() {
                match connection.receive(&mut self.buffer)? {
                    0 => {}
                    bytes => replied(connection, index, bytes)?,
                }
            }
        }
        Ok(())
    }

    /// Waits for every outstanding reply.
    pub(super) fn drain(&mut self) -> io::Result<()> {
        let mut outstanding: usize = self.connections.iter().map(Connection::outstanding).sum();
        while outstanding > 0 {
            self.turn(|_, _, bytes| {
                outstanding -= bytes;
                Ok(())
            })?;
        }
        Ok(())
    }
}
