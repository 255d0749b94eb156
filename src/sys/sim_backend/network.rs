//! Every socket of a simulation, and what passes between them.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use slab::Slab;

use super::connections::{End, EndPhase, Segment};
use super::medium::{Arrival, EndId, HostId, Medium, PortId, Protocol, as_seen_from};
use super::ports::Ports;
use super::trace::Event;
use crate::io_error::invalid;
use crate::sys::readiness::Ready;

/// About how long Linux tries by default, to connect and to have data acknowledged.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(127);
const DATA_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A connect that finds the listener's queue full is tried again after this.
const SYN_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Network {
    pub(crate) medium: Medium,
    pub(super) ports: Ports,
    /// A connection is forgotten when neither end is held.
    connections: Slab<[End; 2]>,
}

impl Network {
    pub(super) fn new(medium: Medium) -> Self {
        Self {
            medium,
            ports: Ports::default(),
            connections: Slab::new(),
        }
    }

    // What a process asks.

    pub(super) fn end(&mut self, id: EndId) -> io::Result<(&mut End, &mut Medium)> {
        let ends = ends_of(&mut self.connections, id).ok_or(ErrorKind::NotConnected)?;
        Ok((&mut ends[id.side], &mut self.medium))
    }

    pub(super) fn connect(
        &mut self,
        host: HostId,
        local: Option<SocketAddr>,
        addr: SocketAddr,
    ) -> io::Result<EndId> {
        let medium = &mut self.medium;
        let (server_host, own_ip, to) = medium.find(host, addr)?;
        let ip = local.map(|it| it.ip()).filter(|ip| !ip.is_unspecified());
        if server_host != host && ip.is_some_and(|ip| ip.is_loopback()) {
            return Err(invalid("a socket on loopback cannot reach another host"));
        }
        let from = (ip.unwrap_or(own_ip), local.map_or(0, |it| it.port()));
        let from = self.ports.connect(host, from.into(), to)?;
        medium.note(Event::Connects { from, to });
        let (slot, serial) = (self.connections.vacant_key(), medium.new_id());
        let [near, far] = [0, 1].map(|side| EndId { slot, serial, side });
        let mut client = End::new(near, (host, server_host), (from, to), medium);
        let server = End::new(far, (server_host, host), (to, from), medium);
        (client.phase, client.is_held) = (EndPhase::Connecting, true);
        client.send(Segment::Syn, medium);
        self.connections.insert([client, server]);
        Ok(near)
    }

    /// Returns the connection and its peer.
    pub(super) fn accept(&mut self, listener: PortId) -> io::Result<(EndId, SocketAddr)> {
        let next = self.ports.get(listener)?.unaccepted.pop_front();
        let id = next.ok_or(ErrorKind::WouldBlock)?;
        let (end, medium) = self.end(id)?;
        medium.note(Event::Accepts(end.peer));
        Ok((id, end.peer))
    }

    pub(super) fn release(&mut self, id: EndId, resets: bool) {
        if let Some(ends) = ends_of(&mut self.connections, id) {
            let end = &mut ends[id.side];
            if id.side == 0 && end.is_held {
                self.ports.disconnect(end.hosts.0, end.local, end.peer);
            }
            end.release(resets, &mut self.medium);
            if !ends.iter().any(|end| end.is_held) {
                self.connections.remove(id.slot);
            }
        }
    }

    pub(super) fn unbind(&mut self, id: PortId) {
        if let Some(port) = self.ports.unbind(id) {
            (self.medium).note(format_args!("lets go of {}", port.binding.addr));
            port.unaccepted
                .into_iter()
                .for_each(|end| self.release(end, true));
        }
    }

    // What time brings.

    pub(super) fn deliver_due(&mut self) {
        while let Some(arrival) = self.medium.pop_due() {
            match arrival {
                Arrival::Segments(sender) => self.deliver_segments(sender),
                Arrival::Datagram(datagram) => self.ports.deliver(*datagram, &mut self.medium),
                Arrival::Refusal(sender) => self.ports.refuse(sender),
            }
        }
    }

    fn deliver_segments(&mut self, id: EndId) {
        let medium = &mut self.medium;
        let Some([client, server]) = ends_of(&mut self.connections, id) else {
            return;
        };
        let (sender, receiver) = match id.side {
            0 => (client, server),
            _ => (server, client),
        };
        while let Some((at, segment)) = sender.wire.pop_front_if(|(at, _)| *at <= medium.now) {
            let link = medium.link(sender.hosts);
            match segment {
                _ if !medium.is_open(sender.hosts) => {
                    sender.wire.push_front((at, segment));
                    return hold_back(id, [sender, receiver], medium);
                }
                Segment::Syn => {
                    let wanted = (receiver.hosts.0, Protocol::Tcp, receiver.local);
                    let listener = self
                        .ports
                        .destination(wanted, |count| medium.random.below(count));
                    match listener.filter(|_| !medium.random.chance(link.refuse)) {
                        None => receiver.send(Segment::Reset, medium),
                        Some(full) if full.unaccepted.len() > full.binding.backlog => {
                            sender.wire.push_front((medium.now + SYN_RETRY, segment));
                            medium.schedule(medium.now + SYN_RETRY, Arrival::Segments(id));
                            return hold_back(id, [sender, receiver], medium);
                        }
                        Some(listener) => {
                            (receiver.phase, receiver.is_held) = (EndPhase::Open, true);
                            receiver.local = as_seen_from(listener.binding.addr, receiver.local);
                            receiver.peer = as_seen_from(listener.binding.addr, receiver.peer);
                            receiver.send(Segment::SynAck, medium);
                            listener.unaccepted.push_back(EndId { side: 1, ..id });
                            listener.watcher.tell(Ready::READ);
                        }
                    }
                }
                Segment::Data(_) if medium.random.chance(link.reset) => {
                    return reset([sender, receiver], medium);
                }
                segment => receiver.receive(segment, medium),
            }
            sender.gives_up_at = None;
        }
    }

    // Faults.

    /// Has what was held back try again, since a route has been healed or a host is up.
    pub(crate) fn retransmit(&mut self) {
        for end in self.connections.iter().flat_map(|(_, ends)| ends) {
            (self.medium).schedule(self.medium.now, Arrival::Segments(end.id));
        }
    }

    /// Has the connections between two hosts find out that a way has been cut.
    pub(crate) fn probe_between(&mut self, one: HostId, other: HostId) {
        let ends = self.connections.iter_mut().flat_map(|(_, ends)| ends);
        for end in ends.filter(|end| [(one, other), (other, one)].contains(&end.hosts)) {
            end.probe(&mut self.medium);
        }
    }

    pub(crate) fn reset_between(&mut self, one: HostId, other: HostId) {
        for (_, ends) in &mut self.connections {
            if [(one, other), (other, one)].contains(&ends[0].hosts) {
                reset(ends.each_mut(), &mut self.medium);
            }
        }
    }

    /// Closes a host's sockets, as its kernel does when the process ends. One that has lost its
    /// power says nothing.
    pub(super) fn close_all_of(&mut self, host: HostId, is_silent: bool) {
        let mut held = Vec::new();
        for end in self.connections.iter_mut().flat_map(|(_, ends)| ends) {
            if end.hosts.0 == host && is_silent {
                end.close(None);
                end.wire.clear();
            } else if end.hosts.1 == host && is_silent {
                end.probe(&mut self.medium); // The answer may just have been lost.
            }
            held.extend((end.hosts.0 == host && end.is_held).then_some(end.id));
        }
        for id in self.ports.of_host(host) {
            match is_silent {
                true => drop(self.ports.unbind(id)),
                false => self.unbind(id),
            }
        }
        held.into_iter().for_each(|id| self.release(id, false));
    }
}

fn ends_of(connections: &mut Slab<[End; 2]>, id: EndId) -> Option<&mut [End; 2]> {
    (connections.get_mut(id.slot)).filter(|ends| ends[0].id.serial == id.serial)
}

fn reset(ends: [&mut End; 2], medium: &mut Medium) {
    for end in ends {
        end.wire.clear();
        end.fail(ErrorKind::ConnectionReset, medium);
    }
}

/// The wire of the first end, `id`, is blocked. If it stays so, an end that awaits an answer gives up.
fn hold_back(id: EndId, mut ends: [&mut End; 2], medium: &mut Medium) {
    let is_connecting = |end: &End| end.phase == EndPhase::Connecting;
    match ends[0].gives_up_at {
        None => {
            let at = match ends.iter().find(|end| is_connecting(end)) {
                Some(client) => medium.now.max(client.asked_at + CONNECT_TIMEOUT),
                None => medium.now + DATA_TIMEOUT,
            };
            ends[0].gives_up_at = Some(at);
            medium.schedule(at, Arrival::Segments(id));
        }
        Some(at) if medium.now < at => {}
        Some(_) => {
            let mut next = None;
            for end in ends.iter_mut().filter(|end| end.awaits_answer()) {
                let at = end.asked_at + DATA_TIMEOUT;
                if is_connecting(end) || at <= medium.now {
                    end.wire.clear();
                    end.fail(ErrorKind::TimedOut, medium);
                } else {
                    end.probe(medium); // Its answer may go with the other end's wire.
                    next = Some(at.min(next.unwrap_or(at)));
                }
            }
            ends[0].gives_up_at = next;
            next.into_iter()
                .for_each(|at| medium.schedule(at, Arrival::Segments(id)));
        }
    }
}
