//! The floor: a mio loop with no runtime. The variant `spin` never sleeps while it has a client.

use std::io::{self, ErrorKind::WouldBlock};
use std::time::Duration;

use contestant::socket::{self, Buffer};
use contestant::{Job, Order, server};
use mio::event::Event;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

const LISTENER: Token = Token(usize::MAX);

fn main() {
    contestant::run(|order| match order.job {
        Job::Echo => serve(&order, Connection::send),
        Job::Lines => {
            let mut replies = Vec::new();
            serve(&order, |connection, bytes| {
                replies.clear();
                server::copy_lines(bytes, &mut connection.partial_line, &mut replies)?;
                connection.send(&replies)
            })
        }
        _ => order.unsupported(),
    })
}

fn serve(
    order: &Order,
    mut respond: impl FnMut(&mut Connection, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let listener = server::listen()?;
    listener.set_nonblocking(true)?;
    let mut listener = TcpListener::from_std(listener);
    let mut poll = Poll::new()?;
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    server::announce(listener.local_addr()?);

    let spin = order.variant == "spin";
    let mut connections = Slab::new();
    let mut events = Events::with_capacity(1024);
    let mut buffer = Buffer::default();
    loop {
        let timeout = (spin && !connections.is_empty()).then_some(Duration::ZERO);
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            polled => polled?,
        }
        for event in &events {
            match event.token() {
                LISTENER => accept(&listener, &poll, &mut connections)?,
                Token(key) => match connections[key].ready(event, &mut buffer, &mut respond) {
                    Err(error) if error.kind() != WouldBlock => drop(connections.remove(key)),
                    _ => {}
                },
            }
        }
    }
}

fn accept(
    listener: &TcpListener,
    poll: &Poll,
    connections: &mut Slab<Connection>,
) -> io::Result<()> {
    loop {
        let mut stream = match listener.accept() {
            Err(error) if error.kind() == WouldBlock => return Ok(()),
            accepted => accepted?.0,
        };
        stream.set_nodelay(true)?;
        let token = Token(connections.vacant_key());
        poll.registry()
            .register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        connections.insert(Connection {
            stream,
            unsent: Vec::new(),
            partial_line: Vec::new(),
        });
    }
}

/// An error of kind `WouldBlock` from any method means to wait for the next event.
struct Connection {
    stream: TcpStream,
    unsent: Vec<u8>,
    partial_line: Vec<u8>,
}

impl Connection {
    fn ready(
        &mut self,
        event: &Event,
        buffer: &mut [u8],
        respond: &mut impl FnMut(&mut Self, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.unsent.is_empty() {
            let unsent = std::mem::take(&mut self.unsent);
            self.send(&unsent)?;
        } else if !event.is_readable() {
            return Ok(());
        }
        loop {
            let read = socket::read(&self.stream, buffer)?;
            if read == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            respond(self, &buffer[..read])?;
            if read < buffer.len() && !event.is_read_closed() {
                return Ok(());
            }
        }
    }

    #[inline]
    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = socket::write(&self.stream, bytes);
            bytes = &bytes[written.inspect_err(|_| self.unsent = bytes.to_vec())?..];
        }
        Ok(())
    }
}
