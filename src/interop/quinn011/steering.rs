//! Getting each packet to the endpoint that has its connection.
//!
//! The system chooses among a server's sockets by the client's address, and that may change. So each
//! connection ID names its endpoint, and a packet that comes to another is passed on. After a restart the
//! new process reads the sockets, and passes all that it does not know to the earlier ones that are still draining.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSliceMut};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use quinn::udp::RecvMeta;
use quinn::{ConnectionId, ConnectionIdGenerator};

use crate::bootstrap::taking_over;
use crate::event_loop::{LatchWait, budget};
use crate::net::{Registered, UdpChannel};
use crate::sync::{Mutex, lock};
use crate::sys::bindings::{Binding, Detour};
use crate::sys::udp::LONGEST;

const ID_LEN: usize = 8;
/// How many packets may wait for an endpoint whose loop is busy.
const MOST_WAITING: usize = 4096;

/// What the endpoints of one server share.
pub(super) struct PacketRouter {
    /// The key of the hash that hides an endpoint's number, so that nobody else can link one ID to another.
    key: RandomState,
    inboxes: Vec<Mutex<PacketInbox>>,
    earlier_processes: Mutex<Vec<(Detour, Binding)>>,
}

#[derive(Default)]
struct PacketInbox {
    packets: VecDeque<(RecvMeta, Vec<u8>)>,
    driver: Option<Waker>,
}

impl PacketRouter {
    pub(super) fn new(endpoints: usize, earlier_processes: Vec<(Detour, Binding)>) -> Arc<Self> {
        Arc::new(Self {
            key: RandomState::new(),
            inboxes: (0..endpoints).map(|_| Mutex::default()).collect(),
            earlier_processes: earlier_processes.into(),
        })
    }

    /// An ID is four bytes that look random, and the endpoint's number under a mask that is made from those.
    fn id(&self, endpoint: usize, serial: u64) -> ConnectionId {
        let nonce = self.key.hash_one((endpoint, serial)) as u32;
        let masked = endpoint as u32 ^ self.key.hash_one(nonce) as u32;
        ConnectionId::new([nonce, masked].map(u32::to_le_bytes).as_flattened())
    }

    /// The endpoint that the packet's destination ID names, if that is one of ours. RFC 8999 has the layout.
    fn owner(&self, packet: &[u8]) -> Option<usize> {
        let id = match packet {
            [0x80..=0xff, _, _, _, _, len, rest @ ..] if usize::from(*len) == ID_LEN => rest,
            [0..0x80, rest @ ..] => rest,
            _ => return None,
        };
        let (nonce, rest) = id.split_first_chunk()?;
        let mask = self.key.hash_one(u32::from_le_bytes(*nonce)) as u32;
        let endpoint = (u32::from_le_bytes(*rest.first_chunk()?) ^ mask) as usize;
        (endpoint < self.inboxes.len()).then_some(endpoint)
    }

    /// Returns `false` if the packet has been dropped.
    fn post(&self, endpoint: usize, meta: RecvMeta, packet: &[u8]) -> bool {
        let mut inbox = lock(&self.inboxes[endpoint]);
        let has_room = inbox.packets.len() < MOST_WAITING;
        if has_room {
            inbox.packets.push_back((meta, packet.into()));
            inbox.driver.take().into_iter().for_each(Waker::wake);
        }
        has_room
    }

    /// Sends to each earlier process, and returns whether any still has connections. One that is far behind misses the message.
    fn send_to_earlier(&self, message: impl Fn() -> Vec<u8>) -> bool {
        let mut detours = lock(&self.earlier_processes);
        let has_ended = |error: io::Error| error.kind() != io::ErrorKind::WouldBlock;
        detours.retain(|(detour, _)| !detour.send(&message()).is_err_and(has_ended));
        !detours.is_empty()
    }

    pub(super) fn has_earlier_process(&self) -> bool {
        self.send_to_earlier(Vec::new)
    }

    /// A packet goes to the earlier processes behind a line that has its sender and, if known, the address that it came to.
    fn pass_to_earlier(&self, meta: &RecvMeta, packet: &[u8]) -> bool {
        self.send_to_earlier(|| {
            let local = meta.dst_ip.map_or(String::new(), |ip| ip.to_string());
            [format!("{} {local}\n", meta.addr).as_bytes(), packet].concat()
        })
    }

    /// Takes the packets that the next process passes on, for as long as this is awaited.
    pub(super) async fn relay(&self, detour: Detour) -> io::Result<()> {
        let (detour, mut buf) = (Registered::socket(detour, None)?, vec![0; LONGEST]);
        loop {
            let (len, _) = detour
                .complete(|it, cx| it.poll_recv_from(cx, &mut buf))
                .await?;
            if let Some((meta, packet)) = parse_relayed(&buf[..len])
                && let Some(owner) = self.owner(packet)
            {
                self.post(owner, meta, packet);
            }
        }
    }
}

fn parse_relayed(message: &[u8]) -> Option<(RecvMeta, &[u8])> {
    let (line, packet) = message.split_at(memchr::memchr(b'\n', message)? + 1);
    let (addr, local) = str::from_utf8(line).ok()?.split_once(' ')?;
    let mut meta = RecvMeta::default();
    (meta.addr, meta.dst_ip) = (addr.parse().ok()?, local.trim_end().parse().ok());
    Some((meta, packet))
}

/// One endpoint's side of the [`PacketRouter`].
pub(super) struct Steering {
    router: Arc<PacketRouter>,
    endpoint: usize,
    taking_over: LatchWait,
    /// The socket and the inbox take turns at being asked first.
    is_inbox_first: bool,
}

impl Steering {
    pub(super) fn new(router: &Arc<PacketRouter>, endpoint: usize) -> Self {
        Self {
            router: router.clone(),
            endpoint,
            taking_over: taking_over(),
            is_inbox_first: false,
        }
    }

    /// Gives packets that are this endpoint's, from other endpoints or through `poll_socket`.
    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        socket: &UdpChannel,
        bufs: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
        poll_socket: impl FnOnce(
            &mut Context<'_>,
            &mut [IoSliceMut<'_>],
            &mut [RecvMeta],
        ) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if std::mem::take(&mut self.is_inbox_first)
            && let Poll::Ready(count) = self.poll_inbox(cx, bufs, metas)
        {
            return Poll::Ready(Ok(count));
        }
        if socket.binding.is_borrowed() {
            let _woken_if_it_becomes_ours = self.taking_over.poll_set(cx.waker());
        }
        if !socket.binding.is_borrowed()
            && let Poll::Ready(count) = poll_socket(cx, bufs, metas)?
        {
            let messages = bufs.iter_mut().zip(&mut metas[..count]);
            messages.for_each(|(buf, meta)| self.sort(socket, buf, meta));
            self.is_inbox_first = true;
            return Poll::Ready(Ok(count));
        }
        self.poll_inbox(cx, bufs, metas).map(Ok)
    }

    fn poll_inbox(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<usize> {
        let inbox = &mut *lock(&self.router.inboxes[self.endpoint]);
        let count = inbox.packets.len().min(bufs.len()).min(metas.len());
        if count == 0 {
            inbox.packets.shrink_to(16);
            inbox.driver.get_or_insert_with(|| cx.waker().clone());
            return Poll::Pending;
        }
        std::task::ready!(budget::poll_spend(cx));
        for ((meta, packet), (buf, slot)) in
            inbox.packets.drain(..count).zip(bufs.iter_mut().zip(metas))
        {
            let len = packet.len().min(buf.len());
            buf[..len].copy_from_slice(&packet[..len]);
            *slot = RecvMeta {
                len,
                stride: len,
                ..meta
            };
        }
        Poll::Ready(count)
    }

    /// Passes on those of a message's packets that are another's, and moves the others together.
    fn sort(&self, socket: &UdpChannel, buf: &mut [u8], meta: &mut RecvMeta) {
        let (router, mut kept) = (&self.router, 0);
        for start in (0..meta.len).step_by(meta.stride.max(1)) {
            let end = meta.len.min(start + meta.stride);
            let packet = &buf[start..end];
            let stays = match router.owner(packet) {
                Some(owner) if owner == self.endpoint => true,
                Some(owner) => {
                    let is_dropped = !router.post(owner, *meta, packet);
                    socket.counts.dropped_incoming.add(is_dropped.into());
                    false
                }
                // A long header may also be a new client's, who has chosen the ID.
                None => !router.pass_to_earlier(meta, packet) || packet[0] >= 0x80,
            };
            if stays {
                if kept < start {
                    buf.copy_within(start..end, kept);
                }
                kept += end - start;
            }
        }
        meta.len = kept;
    }
}

/// Makes one endpoint's connection IDs.
#[derive(Clone)]
pub(super) struct EndpointIds {
    router: Arc<PacketRouter>,
    endpoint: usize,
    made: u64,
}

impl EndpointIds {
    pub(super) fn of(steering: &Steering) -> Self {
        Self {
            router: steering.router.clone(),
            endpoint: steering.endpoint,
            made: 0,
        }
    }
}

impl ConnectionIdGenerator for EndpointIds {
    fn generate_cid(&mut self) -> ConnectionId {
        self.made += 1;
        self.router.id(self.endpoint, self.made)
    }

    fn cid_len(&self) -> usize {
        ID_LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_endpoint_in_either_header_and_a_part_of_one_names_none() {
        let [ours, others] = [(); 2].map(|()| PacketRouter::new(3, Vec::new()));
        for (endpoint, serial) in (0..3).zip(7..) {
            for header in [&[0x41][..], &[0xc0, 0, 0, 0, 1, 8]] {
                let packet = [header, &ours.id(endpoint, serial)].concat();
                assert_eq!(
                    (ours.owner(&packet), others.owner(&packet)),
                    (Some(endpoint), None)
                );
                assert!((0..packet.len()).all(|len| ours.owner(&packet[..len]).is_none()));
            }
        }
    }

    #[test]
    fn a_packet_that_another_release_has_relayed_is_read() {
        let (meta, packet) = parse_relayed(b"[fe80::1%2]:5 ::1\n\x41\n").unwrap();
        assert_eq!(
            format!("{} {:?} {packet:?}", meta.addr, meta.dst_ip),
            "[fe80::1%2]:5 Some(::1) [65, 10]"
        );
        assert_eq!(parse_relayed(b"127.0.0.1:5 \n").unwrap().0.dst_ip, None);
    }
}
