//! A process's hold on a simulated socket. Its operations fail with `WouldBlock` as real ones do.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use socket2::Socket;

use super::connections::End;
use super::medium::{EndId, HostId, Medium, PortId, Protocol, ip_of};
use super::network::Network;
use super::notifier::Watcher;
use super::options::{OpenSocket, OptionsSocket};
use super::ports::PortBinding;
use super::selector::SimHandle;
use super::thread::SimThread;
use super::world::World;
use crate::sync::{AtomicBool, Ordering};
use crate::sys::mio_backend::syscall::AsSockRef;
use crate::sys::readiness::Ready;
use crate::sys::udp::Route;

#[derive(Clone, Copy)]
enum SimSocketId {
    Unbound(HostId),
    End(EndId),
    Port(PortId),
    Closed,
}

/// Dropping it closes the socket.
pub(crate) struct SimSocket {
    world: Arc<World>,
    id: SimSocketId,
    watcher: Watcher,
    resets_on_close: AtomicBool,
    pub(crate) options: OptionsSocket,
}

/// Tells what a stream's peer has yet to acknowledge, and does not keep the stream open.
pub(crate) struct SimSendQueue(Arc<World>, SimSocketId);

impl SimSendQueue {
    pub(crate) fn len(&self) -> Option<usize> {
        let SimSocketId::End(id) = self.1 else {
            return None;
        };
        Some(self.0.lock().network.end(id).ok()?.0.unacknowledged())
    }
}

impl SimThread {
    pub(crate) fn look_up(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let name = name.strip_suffix('.').unwrap_or(name);
        let ips = match self.lock().network.medium.host_named(name) {
            Some(host) => vec![ip_of(host)],
            None if name.eq_ignore_ascii_case("localhost") => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            None => {
                return Err(io::Error::new(
                    ErrorKind::NotFound,
                    "no simulated host has that name",
                ));
            }
        };
        Ok(ips.into_iter().map(|ip| (ip, port).into()).collect())
    }
}

impl SimSocket {
    fn new(world: &Arc<World>, id: SimSocketId, options: OptionsSocket) -> Box<Self> {
        Box::new(Self {
            world: world.clone(),
            id,
            watcher: Watcher::default(),
            resets_on_close: AtomicBool::new(false),
            options,
        })
    }

    /// A new socket of the family of `addr`. `open` makes its descriptor, if one is asked for.
    pub(crate) fn unbound(sim: &SimThread, addr: SocketAddr, open: OpenSocket) -> Box<Self> {
        let id = SimSocketId::Unbound(sim.slot.process.host);
        Self::new(&sim.slot.world, id, OptionsSocket::new(addr, open))
    }

    fn host(&self) -> io::Result<HostId> {
        match self.id {
            SimSocketId::Unbound(host) => Ok(host),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    pub(crate) fn connect(
        mut self: Box<Self>,
        local: Option<SocketAddr>,
        addr: SocketAddr,
    ) -> io::Result<Box<Self>> {
        let end = (self.world.lock().network).connect(self.host()?, local, addr)?;
        self.id = SimSocketId::End(end);
        Ok(self)
    }

    /// With a backlog it is a TCP listener, and without one a UDP socket. `configure` is called first,
    /// and may have it share its port too.
    pub(crate) fn bind(
        mut self: Box<Self>,
        addr: SocketAddr,
        backlog: Option<u32>,
        is_shared: bool,
        configure: &dyn Fn(&dyn AsSockRef) -> io::Result<()>,
    ) -> io::Result<Box<Self>> {
        configure(&self.options)?;
        let opened = self.options.if_open();
        #[cfg(target_os = "linux")]
        let is_shared = is_shared || opened.map_or(Ok(false), Socket::reuse_port)?;
        let binding = PortBinding {
            host: self.host()?,
            protocol: backlog.map_or(Protocol::Udp, |_| Protocol::Tcp),
            addr,
            only_v6: addr.is_ipv6() && opened.map_or(Ok(false), Socket::only_v6)?,
            is_shared,
            backlog: backlog.unwrap_or(0) as usize,
        };
        let port = {
            let Network { ports, medium, .. } = &mut self.world.lock().network;
            ports.bind(binding, medium)?
        };
        self.id = SimSocketId::Port(port);
        Ok(self)
    }

    fn on_end<T>(
        &self,
        operation: impl FnOnce(&mut End, &mut Medium) -> io::Result<T>,
    ) -> io::Result<T> {
        let SimSocketId::End(id) = self.id else {
            return Err(ErrorKind::NotConnected.into());
        };
        let mut state = self.world.lock();
        let (end, medium) = state.network.end(id)?;
        operation(end, medium)
    }

    fn on_port<T>(
        &self,
        operation: impl FnOnce(&mut Network, PortId) -> io::Result<T>,
    ) -> io::Result<T> {
        let SimSocketId::Port(id) = self.id else {
            return Err(ErrorKind::Unsupported.into());
        };
        operation(&mut self.world.lock().network, id)
    }

    pub(crate) fn attach(&mut self, selector: &SimHandle, token: usize) -> io::Result<()> {
        self.watcher = Watcher(Some((selector.notifier.clone(), token)));
        let watcher = self.watcher.clone();
        match self.id {
            SimSocketId::End(_) => self.on_end(|end, _| {
                watcher.tell(end.readiness());
                end.watcher = watcher;
                Ok(())
            }),
            _ => self.on_port(|network, id| {
                watcher.tell(Ready::READ | Ready::WRITE);
                network.ports.get(id).map(|port| port.watcher = watcher)
            }),
        }
    }

    /// Closes it, takes back the events that the selector has not passed on, and returns its token.
    pub(crate) fn detach(&mut self) -> usize {
        self.close();
        let (notifier, token) = self.watcher.0.take().expect("it has been attached");
        notifier.forget(token);
        token
    }

    fn close(&mut self) {
        match std::mem::replace(&mut self.id, SimSocketId::Closed) {
            SimSocketId::Unbound(_) | SimSocketId::Closed => {}
            SimSocketId::End(id) => (self.world.lock().network).release(id, self.resets_on_close()),
            SimSocketId::Port(id) => self.world.lock().network.unbind(id),
        }
    }

    pub(crate) fn reset_on_close(&self) {
        self.resets_on_close.store(true, Ordering::Relaxed); // Passing the baton orders it.
    }

    pub(crate) fn resets_on_close(&self) -> bool {
        let linger = self.options.if_open().and_then(|it| it.linger().ok()?);
        self.resets_on_close.load(Ordering::Relaxed) || linger == Some(Duration::ZERO)
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self.id {
            SimSocketId::End(_) => self.on_end(|end, _| Ok(end.local)),
            _ => self.on_port(|network, id| Ok(network.ports.get(id)?.binding.addr)),
        }
    }

    // Streams.

    /// `open` is as for an [unbound](Self::unbound) socket.
    pub(crate) fn accept(&self, open: OpenSocket) -> io::Result<(Box<Self>, SocketAddr)> {
        let (end, peer) = self.on_port(Network::accept)?;
        let options = OptionsSocket::new(peer, open);
        Ok((Self::new(&self.world, SimSocketId::End(end), options), peer))
    }

    pub(crate) fn connected(&self) -> io::Result<()> {
        self.on_end(|end, _| end.connected())
    }

    pub(crate) fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.on_end(|end, _| end.peek(buf))
    }

    pub(crate) fn read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.on_end(|end, medium| end.read(buf, medium))
    }

    pub(crate) fn read_vectored(&self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut joined = vec![0; bufs.iter().map(|buf| buf.len()).sum()];
        let len = self.read(&mut joined)?;
        io::Read::read_vectored(&mut &joined[..len], bufs)
    }

    pub(crate) fn write(&self, buf: &[u8]) -> io::Result<usize> {
        self.on_end(|end, medium| end.write(buf, medium))
    }

    pub(crate) fn write_vectored(&self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        self.on_end(|end, medium| {
            let joined = bufs.iter().flat_map(|buf| buf.iter().copied());
            end.write(&joined.take(end.room()).collect::<Vec<_>>(), medium)
        })
    }

    pub(crate) fn shut_down_writing(&self) -> io::Result<()> {
        self.on_end(|end, medium| {
            end.shut_down_writing(medium);
            Ok(())
        })
    }

    pub(crate) fn send_queue(&self) -> Box<SimSendQueue> {
        Box::new(SimSendQueue(self.world.clone(), self.id))
    }

    // Datagrams.

    pub(crate) fn set_peer(&self, peer: SocketAddr) -> io::Result<()> {
        self.on_port(|Network { ports, medium, .. }, id| {
            let port = ports.get(id)?;
            let (.., peer) = medium.find(port.binding.host, peer)?;
            port.peer = Some(peer);
            Ok(())
        })
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        let peer = self.on_port(|network, id| Ok(network.ports.get(id)?.peer))?;
        peer.ok_or(ErrorKind::NotConnected.into())
    }

    pub(crate) fn share_port(&self) -> io::Result<()> {
        self.on_port(|network, id| network.ports.get(id).map(|it| it.binding.is_shared = true))
    }

    pub(crate) fn overflows(&self) -> Option<u32> {
        self.on_port(|network, id| Ok(network.ports.get(id)?.overflows))
            .ok()
    }

    pub(crate) fn send(
        &self,
        datagram: &[u8],
        to: Option<SocketAddr>,
        from: Option<IpAddr>,
    ) -> io::Result<usize> {
        self.on_port(|Network { ports, medium, .. }, id| {
            ports.send(id, (datagram, to, from), medium)
        })
    }

    pub(crate) fn receive(&self, buf: &mut [u8]) -> io::Result<(usize, Route)> {
        self.on_port(|Network { ports, medium, .. }, id| ports.get(id)?.receive(buf, medium))
    }

    pub(crate) fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        let (len, route) = self.on_port(|network, id| network.ports.get(id)?.peek(buf))?;
        Ok((len, route.peer))
    }
}

impl Drop for SimSocket {
    fn drop(&mut self) {
        self.close();
    }
}
