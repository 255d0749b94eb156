//! A listening TCP socket.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use super::registered::Registered;
use super::resolve::{Target, ToAddrs};
use super::tcp::TcpChannel;
use crate::sys::bindings::Binding;
use crate::sys::{AsSockRef, Socket, Unattached, tcp};

/// A listening TCP socket whose connections stay on the loop that accepts them.
///
/// Most servers want a [`ServerBootstrap`](crate::ServerBootstrap), which spreads connections over
/// a group and survives accept errors. [`TcpChannel`] has an example of this type.
pub struct TcpListener {
    io: Registered<Socket<std::net::TcpListener>>,
    /// The listeners on a name's further addresses.
    others: Vec<Self>,
    /// Which listener the next accept asks first, so that a busy one cannot starve the others.
    next: AtomicUsize,
    _binding: Binding,
}

socket_channel!(TcpListener);

impl TcpListener {
    /// Listens on every address of `addr` that this host has, with the system's largest backlog. For
    /// port 0 they get the same port. The listener's id and descriptor are those of the first.
    ///
    /// The unspecified IPv6 address, `[::]`, takes IPv4 connections too, and shows their peers as
    /// mapped addresses, such as `::ffff:127.0.0.1`. `IpAddr::to_canonical` undoes that.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, if any address is in use or is refused, or if the
    /// host has none of them.
    pub async fn bind(addr: impl ToAddrs) -> io::Result<Self> {
        let listen = |addr, only_v6: bool| {
            let configure = |socket: &dyn AsSockRef| match only_v6 {
                true => socket.sock_ref().set_only_v6(true),
                false => Ok(()),
            };
            let listener = tcp::listen_at(addr, tcp::LARGEST_BACKLOG, configure)?;
            Ok((listener.0.local_addr()?.port(), listener))
        };
        let listeners = Target::of(addr).listen_on_all(listen).await?.into_iter();
        let mut others = listeners
            .map(Self::register)
            .collect::<io::Result<Vec<_>>>()?;
        let first = others.remove(0);
        Ok(Self { others, ..first })
    }

    /// Registers a listening socket with the current loop, and makes it nonblocking.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Self::register((listener.into(), Binding::default()))
    }

    fn register(
        (listener, binding): (Unattached<std::net::TcpListener>, Binding),
    ) -> io::Result<Self> {
        let local = listener.local_addr().ok();
        Ok(Self {
            io: Registered::socket(listener, local)?,
            others: Vec::new(),
            next: AtomicUsize::new(0),
            _binding: binding,
        })
    }

    /// Waits for a connection, and registers it with the current loop. Like a server's, it has
    /// `TCP_NODELAY`, keep-alive probes and a stall timeout of 60 s.
    ///
    /// # Errors
    ///
    /// Fails from the moment that the listener's group begins to shut down, so that an accept loop
    /// ends. Other errors, such as running out of descriptors, leave the listener usable.
    ///
    /// # Cancel safety
    ///
    /// No connection is lost if this future is dropped.
    pub async fn accept(&self) -> io::Result<(TcpChannel, SocketAddr)> {
        if self.others.is_empty() {
            return self.accept_here().await;
        }
        let all = std::iter::once(self).chain(&self.others);
        let mut accepts: Vec<_> = all.map(|it| Box::pin(it.accept_here())).collect();
        let first = self.next.fetch_add(1, Ordering::Relaxed) % accepts.len(); // No other data depends on it.
        accepts.rotate_left(first);
        poll_fn(|cx| {
            let mut polls = accepts.iter_mut().map(|accept| accept.as_mut().poll(cx));
            polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await
    }

    async fn accept_here(&self) -> io::Result<(TcpChannel, SocketAddr)> {
        let (stream, peer) = self.io.accept().await?;
        let options = tcp::AcceptOptions::default();
        stream.set_option(move |socket| options.apply(socket))?;
        let listener = self.io.info().local_addr();
        let channel = TcpChannel::register(stream, listener, peer)?;
        channel.io.note_accepted(options.stall_timeout);
        Ok((channel, peer))
    }

    /// The first address that is listened on, with the port that the system chose for port 0.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().local_addr()
    }
}
