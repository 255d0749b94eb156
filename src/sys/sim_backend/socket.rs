//! A process's hold on a simulated socket. Its operations fail with `WouldBlock` as real ones do.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use super::connections::End;
use super::medium::{EndId, Medium, PortId, ip_of};
use super::network::Network;
use super::notifier::Watcher;
use super::ports::{PortBinding, Protocol};
use super::selector::SimHandle;
use super::thread::SimThread;
use super::world::World;
use crate::sync::{AtomicBool, Ordering};
use crate::sys::readiness::Ready;
use crate::sys::udp::Route;

#[derive(Clone, Copy)]
enum SimSocketId {
    End(EndId),
    Port(PortId),
}

/// Dropping it closes the socket.
pub(crate) struct SimSocket {
    world: Arc<World>,
    id: SimSocketId,
    resets_on_drop: AtomicBool,
}

/// Tells what a stream's peer has yet to acknowledge, and does not keep the stream open.
pub(crate) struct SimSendQueue(Arc<World>, EndId);

impl SimSendQueue {
    pub(crate) fn len(&self) -> Option<usize> {
        Some(self.0.lock().network.end(self.1).ok()?.0.unacknowledged())
    }
}

/// Making sockets, and finding hosts.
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

    pub(crate) fn connect(
        &self,
        local: Option<SocketAddr>,
        addr: SocketAddr,
    ) -> io::Result<Box<SimSocket>> {
        let end = (self.lock().network).connect(self.slot.process.host, local, addr)?;
        Ok(SimSocket::new(&self.slot.world, SimSocketId::End(end)))
    }

    /// With a backlog it is a TCP listener, and without one a UDP socket.
    pub(crate) fn bind(
        &self,
        addr: SocketAddr,
        backlog: Option<u32>,
        (only_v6, is_shared): (bool, bool),
    ) -> io::Result<Box<SimSocket>> {
        let binding = PortBinding {
            host: self.slot.process.host,
            protocol: backlog.map_or(Protocol::Udp, |_| Protocol::Tcp),
            addr,
            only_v6,
            is_shared,
            backlog: backlog.unwrap_or(0) as usize,
        };
        let Network { ports, medium, .. } = &mut self.lock().network;
        let port = ports.bind(binding, medium)?;
        Ok(SimSocket::new(&self.slot.world, SimSocketId::Port(port)))
    }
}

impl SimSocket {
    fn new(world: &Arc<World>, id: SimSocketId) -> Box<Self> {
        Box::new(Self {
            world: world.clone(),
            id,
            resets_on_drop: AtomicBool::new(false),
        })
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

    pub(crate) fn attach(&self, selector: &SimHandle, token: usize) -> io::Result<()> {
        let watcher = Watcher(Some((selector.notifier.clone(), token)));
        match self.id {
            SimSocketId::End(_) => self.on_end(|end, _| {
                watcher.tell(end.readiness());
                end.watcher = watcher;
                Ok(())
            }),
            SimSocketId::Port(_) => self.on_port(|network, id| {
                watcher.tell(Ready::READ | Ready::WRITE);
                network.ports.get(id).map(|port| port.watcher = watcher)
            }),
        }
    }

    /// Closes it, and takes back the events that the selector has not passed on.
    pub(crate) fn detach(self, selector: &SimHandle, token: usize) {
        drop(self);
        selector.notifier.forget(token);
    }

    pub(crate) fn reset_on_drop(&self) {
        self.resets_on_drop.store(true, Ordering::Relaxed); // Only `drop` reads it.
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        match self.id {
            SimSocketId::End(_) => self.on_end(|end, _| Ok(end.local)),
            SimSocketId::Port(_) => {
                self.on_port(|network, id| Ok(network.ports.get(id)?.binding.addr))
            }
        }
    }

    // Streams.

    pub(crate) fn accept(&self) -> io::Result<(Box<Self>, SocketAddr)> {
        let (end, peer) = self.on_port(Network::accept)?;
        Ok((Self::new(&self.world, SimSocketId::End(end)), peer))
    }

    pub(crate) fn connected(&self) -> io::Result<()> {
        self.on_end(|end, _| end.connected())
    }

    pub(crate) fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.on_end(|end, _| end.peek(buf))
    }

    /// Leaves the error of a broken connection to the read.
    pub(crate) fn readable(&self) -> io::Result<()> {
        self.on_end(
            |end, _| match end.readiness().intersects(Ready::PEER_CLOSED) {
                true => Ok(()),
                false => end.peek(&mut [0]).map(drop),
            },
        )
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

    pub(crate) fn send_queue(&self) -> Option<Box<SimSendQueue>> {
        match self.id {
            SimSocketId::End(id) => Some(Box::new(SimSendQueue(self.world.clone(), id))),
            SimSocketId::Port(_) => None,
        }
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
        self.on_port(|network, id| {
            network
                .ports
                .get(id)?
                .peer
                .ok_or(ErrorKind::NotConnected.into())
        })
    }

    pub(crate) fn share_port(&self) -> io::Result<()> {
        self.on_port(|network, id| {
            network
                .ports
                .get(id)
                .map(|port| port.binding.is_shared = true)
        })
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
        let network = &mut self.world.lock().network;
        match self.id {
            SimSocketId::End(id) => network.release(id, *self.resets_on_drop.get_mut()),
            SimSocketId::Port(id) => network.unbind(id),
        }
    }
}
