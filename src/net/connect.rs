//! Connecting to a host that has several addresses, as RFC 8305 ("Happy Eyeballs") describes.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::addresses::Addresses;
use super::options::SocketOptions;
use super::registered::Registered;
use super::resolve::{Resolver, Target};
use super::stream::StreamSocket;
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::io_error::{Doing, timed_out};
use crate::sys::{Socket, Unattached, tcp};
use crate::time::{self, Sleep};

type RegisteredStream = Registered<Socket<TcpStream>>;

/// How long an attempt runs alone before the next one starts beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct TcpConnector {
    pub(crate) nodelay: bool,
    pub(crate) options: SocketOptions,
    pub(crate) local_addr: Option<SocketAddr>,
    /// Covers the lookup and all the attempts.
    pub(crate) timeout: Option<Duration>,
    pub(crate) resolver: Option<Resolver>,
}

impl TcpConnector {
    pub(crate) fn new() -> Self {
        Self {
            nodelay: true,
            options: SocketOptions::default(),
            local_addr: None,
            timeout: None,
            resolver: None,
        }
    }

    pub(crate) async fn connect(&self, target: Target) -> io::Result<StreamSocket<TcpStream>> {
        local::check("making a channel")?;
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let deadline = after(time::now(), limit);
        let Ok(addrs) = time::timeout_at(deadline, target.resolve(self.resolver.as_ref())).await
        else {
            return Err(out_of_time(limit)).doing(|| format!("cannot resolve {target}"));
        };
        let mut race = Race::new(self, addrs?);
        if let Ok(Some(channel)) = time::timeout_at(deadline, poll_fn(|cx| race.poll(cx))).await {
            return Ok(StreamSocket::new(channel));
        }
        let unfinished = race
            .running
            .into_iter()
            .map(|(addr, _)| (addr, out_of_time(limit)));
        target.all_failed("connect to", unfinished.chain(race.failures).collect())
    }

    /// Returns the attempt, and whether it has succeeded already.
    fn start(&self, addr: SocketAddr) -> io::Result<(RegisteredStream, bool)> {
        let (socket, nodelay) = (Unattached::open(addr, tcp::stream_socket)?, self.nodelay);
        socket.set_option(move |socket| {
            socket.set_tcp_nodelay(nodelay)?;
            tcp::set_keep_alive(socket, Some(tcp::DEFAULT_KEEP_ALIVE))
        })?;
        self.options.apply(&socket)?;
        let (socket, connected) = tcp::connect(socket, self.local_addr, addr)?;
        let ready = tcp::ASSUMED_WHILE_CONNECTING;
        let addresses = Addresses::new(socket.local_addr().ok(), Some(addr));
        let stream = Registered::socket_assuming(socket, ready, addresses)?;
        Ok((stream, connected))
    }
}

pub(crate) fn out_of_time(limit: Duration) -> io::Error {
    timed_out(format!("timed out after {limit:?}"))
}

/// The attempts to connect to one target, of which the first to succeed wins.
struct Race<'a> {
    connector: &'a TcpConnector,
    waiting: VecDeque<SocketAddr>,
    running: Vec<(SocketAddr, RegisteredStream)>,
    failures: Vec<(SocketAddr, io::Error)>,
    /// The head start of the latest attempt. None when the next may start now.
    head_start: Option<Sleep>,
}

impl<'a> Race<'a> {
    fn new(connector: &'a TcpConnector, addrs: Vec<SocketAddr>) -> Self {
        Self {
            connector,
            waiting: alternate_families(addrs),
            running: Vec::new(),
            failures: Vec::new(),
            head_start: None,
        }
    }

    /// Resolves to `None` when every attempt has failed.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<RegisteredStream>> {
        loop {
            let outcomes = (self.running.iter()).map(|(_, it)| it.poll(cx, Socket::poll_connect));
            if let Some((index, Poll::Ready(outcome))) =
                outcomes.enumerate().find(|it| it.1.is_ready())
            {
                let (addr, channel) = self.running.remove(index);
                match outcome {
                    Ok(()) => return Poll::Ready(Some(channel)),
                    Err(error) => self.fail(addr, error),
                }
                continue;
            }
            let Some(&addr) = self.waiting.front() else {
                return if self.running.is_empty() {
                    Poll::Ready(None)
                } else {
                    Poll::Pending
                };
            };
            if let Some(head_start) = &mut self.head_start {
                ready!(Pin::new(head_start).poll(cx));
            }
            self.waiting.pop_front();
            self.head_start = self.waiting.front().map(|_| time::sleep(ATTEMPT_DELAY));
            match self.connector.start(addr) {
                Ok((channel, true)) => return Poll::Ready(Some(channel)),
                Ok((channel, false)) => self.running.push((addr, channel)),
                Err(error) => self.fail(addr, error),
            }
        }
    }

    fn fail(&mut self, addr: SocketAddr, error: io::Error) {
        self.failures.push((addr, error));
        self.head_start = None;
    }
}

/// Keeps the order within each family, and starts with the family that came first.
fn alternate_families(addrs: Vec<SocketAddr>) -> VecDeque<SocketAddr> {
    if addrs.len() <= 2 {
        return addrs.into();
    }
    let first_is_ipv6 = addrs.first().is_some_and(SocketAddr::is_ipv6);
    let (preferred, other): (Vec<_>, Vec<_>) = addrs
        .into_iter()
        .partition(|addr| addr.is_ipv6() == first_is_ipv6);
    let rounds = 0..preferred.len().max(other.len());
    rounds
        .flat_map(|round| [preferred.get(round), other.get(round)])
        .flatten()
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_take_turns() {
        let parse = |addrs: [&str; 5]| addrs.map(|addr| addr.parse::<SocketAddr>().unwrap());
        let found = parse([
            "[::1]:1",
            "[::1]:2",
            "[::1]:3",
            "127.0.0.1:4",
            "127.0.0.1:5",
        ]);
        let tried = parse([
            "[::1]:1",
            "127.0.0.1:4",
            "[::1]:2",
            "127.0.0.1:5",
            "[::1]:3",
        ]);
        assert_eq!(alternate_families(found.to_vec()), tried);
    }
}
