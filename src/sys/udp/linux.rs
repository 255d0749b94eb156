//! recvmmsg(2) and sendmmsg(2), with segmentation offload both ways.
//!
//! quinn-udp has some of this, but in the form that QUIC needs. It forbids fragmentation, sets the
//! traffic class of each datagram, and sends to one peer in each call.

use std::cell::RefCell;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, RecvMsg, SockaddrStorage,
    cmsg_space, getsockopt, recvmmsg, recvmsg, sendmmsg, setsockopt, sockopt,
};
use nix::{getsockopt_impl, libc, sockopt_impl};

use super::{Batching, LONGEST, Route};

pub(super) const MOST_RECEIVED: usize = 32;
/// What the kernel cuts one buffer into, and the most that such a buffer may hold over IPv4.
const MOST_SEGMENTS: usize = 64;
const MOST_SEGMENTED: usize = 65_507;
/// Room for our control messages, and for those that a user's options may add.
const CONTROL: usize = 256;
/// Buffers that lay a power of two apart would compete for the same lines of the cache.
const BUFFER: usize = LONGEST + 1 + 3 * 64;

pub(super) fn ask_for_local_addresses(socket: &impl AsFd, of_ipv6: bool) {
    // These fail only for a socket that is not UDP, whose first receive tells the user more.
    let _ = match of_ipv6 {
        true => setsockopt(socket, sockopt::Ipv6RecvPacketInfo, &true),
        false => setsockopt(socket, sockopt::Ipv4PacketInfo, &true),
    };
}

/// Whether the kernel may deliver several datagrams of one peer as one buffer. Before 5.0 it cannot.
pub(super) fn set_merging(socket: &impl AsFd, merges: bool) {
    let _ = setsockopt(socket, sockopt::UdpGroSegment, &merges);
}

/// A kernel before 4.18 would pass over the request for segments, and send one long datagram.
pub(super) fn largest_segment(socket: &impl AsFd) -> usize {
    getsockopt(socket, sockopt::UdpGsoSegment).map_or(0, |_| LONGEST)
}

pub(super) fn overflows(socket: &impl AsFd) -> Option<u32> {
    sockopt_impl!(
        MemoryInfo,
        GetOnly,
        libc::SOL_SOCKET,
        libc::SO_MEMINFO,
        [u32; 9]
    );
    Some(getsockopt(socket, MemoryInfo).ok()?[libc::SK_MEMINFO_DROPS as usize])
}

pub(super) fn receive_one(socket: &impl AsFd, buf: &mut [u8]) -> io::Result<(usize, Route)> {
    let (fd, mut control) = (socket.as_fd().as_raw_fd(), vec![0; CONTROL]);
    let bufs = &mut [IoSliceMut::new(buf)];
    let message = recvmsg(fd, bufs, Some(&mut control), MsgFlags::empty())?;
    Ok((message.bytes, describe(&message)?.0))
}

/// Returns the number of messages, each of which may have held several datagrams.
pub(super) fn receive_many(
    socket: &impl AsFd,
    most: usize,
    each: &mut dyn FnMut(&[u8], Route),
) -> io::Result<usize> {
    thread_local! {
        /// Only the pages that datagrams have reached take memory.
        static BUFFERS: RefCell<Vec<u8>> = vec![0; MOST_RECEIVED * BUFFER].into();
    }
    BUFFERS.with_borrow_mut(|buffers| {
        // The kernel shortens the lengths in the headers, and nix does not restore them for another call.
        let mut headers = MultiHeaders::preallocate(most, Some(Vec::with_capacity(CONTROL)));
        let slots = buffers.chunks_mut(BUFFER).take(most);
        let mut slots = Vec::from_iter(slots.map(|buf| [IoSliceMut::new(buf)]));
        let fd = socket.as_fd().as_raw_fd();
        let mut count = 0;
        for message in recvmmsg(fd, &mut headers, &mut slots, MsgFlags::empty(), None)? {
            count += 1;
            match (message.iovs().next(), describe(&message)?) {
                (Some(bytes), (route, segment)) => {
                    bytes.chunks(segment).for_each(|bytes| each(bytes, route));
                }
                (None, (route, _)) => each(&[], route),
            }
        }
        Ok(count)
    })
}

/// Gives a message's route, and the size of the datagrams in it.
fn describe(message: &RecvMsg<'_, '_, SockaddrStorage>) -> io::Result<(Route, usize)> {
    let peer = message
        .address
        .and_then(|addr| match addr.as_sockaddr_in() {
            Some(addr) => Some(SocketAddr::from(*addr)),
            None => Some(SocketAddr::from(*addr.as_sockaddr_in6()?)),
        });
    let (peer, mut segment) = (peer.ok_or(Errno::EAFNOSUPPORT)?, LONGEST);
    let (mut ipv4, mut ipv6) = (None, None);
    for control in message.cmsgs()? {
        match control {
            ControlMessageOwned::UdpGroSegments(size @ 1..) => segment = size as usize,
            // For a broadcast this is the interface's own address, from which a reply can leave.
            ControlMessageOwned::Ipv4PacketInfo(info) => {
                ipv4 = Some(Ipv4Addr::from_bits(u32::from_be(info.ipi_spec_dst.s_addr)));
            }
            ControlMessageOwned::Ipv6PacketInfo(info) => {
                ipv6 = Some(Ipv6Addr::from(info.ipi6_addr.s6_addr));
            }
            _ => {}
        }
    }
    let ipv4 = ipv4.filter(|ip| !ip.is_unspecified());
    let local = match peer {
        SocketAddr::V4(_) => ipv4.map(IpAddr::V4),
        SocketAddr::V6(peer) if peer.ip().to_ipv4_mapped().is_some() => {
            ipv4.map(|ip| ip.to_ipv6_mapped().into())
        }
        // A reply can leave from a link-local address only if the peer's names the interface.
        SocketAddr::V6(peer) => ipv6
            .filter(|ip| {
                !ip.is_multicast() && (!ip.is_unicast_link_local() || peer.scope_id() != 0)
            })
            .map(IpAddr::V6),
    };
    Ok((Route { peer, local }, segment))
}

/// Sends one or more from the front of `datagrams`, and returns how many.
pub(super) fn send_many(
    socket: &impl AsFd,
    batching: &mut Batching,
    datagrams: &[(&[u8], Route)],
) -> io::Result<usize> {
    let send = |(messages, segment): (Vec<usize>, Option<u16>)| {
        send_messages(socket, batching.connected, datagrams, &messages, segment)
    };
    let planned = plan(datagrams, batching.largest_segment);
    let Some(segment) = planned.1 else {
        return Ok(send(planned)?);
    };
    match send(planned) {
        // The device cannot do it, or the segments are longer than the route allows.
        Err(Errno::EIO | Errno::EINVAL | Errno::EMSGSIZE) => {
            let sent = send(plan(datagrams, 0))?;
            batching.largest_segment = usize::from(segment) - 1;
            Ok(sent)
        }
        sent => Ok(sent?),
    }
}

/// How many datagrams go in each message of one call, and the size at which the kernel is to cut those.
///
/// All the messages of a call share their control messages. So it ends where the local address
/// changes, and holds either single datagrams or runs of one size.
fn plan(datagrams: &[(&[u8], Route)], largest_segment: usize) -> (Vec<usize>, Option<u16>) {
    let (mut messages, mut rest) = (Vec::with_capacity(datagrams.len()), datagrams);
    let (size, local) = (datagrams[0].0.len(), datagrams[0].1.local);
    let is_segmented = run_length(datagrams, largest_segment) > 1;
    while let Some((bytes, route)) = rest.first() {
        let run = run_length(rest, largest_segment);
        let fits = if is_segmented {
            bytes.len() == size
        } else {
            run == 1
        };
        if !fits || route.local != local {
            break;
        }
        messages.push(run);
        rest = &rest[run..];
    }
    (messages, is_segmented.then_some(size as u16))
}

/// How many datagrams from the front can be one buffer: they have one route and one size, but the last may be shorter.
fn run_length(datagrams: &[(&[u8], Route)], largest_segment: usize) -> usize {
    let (size, route) = (datagrams[0].0.len(), datagrams[0].1);
    if size == 0 || size > largest_segment {
        return 1;
    }
    let pairs =
        (datagrams.windows(2)).take(MOST_SEGMENTS.min(MOST_SEGMENTED / size).saturating_sub(1));
    let goes_on = |pair: &&[(&[u8], Route)]| {
        pair[0].0.len() == size && (1..=size).contains(&pair[1].0.len()) && pair[1].1 == route
    };
    1 + pairs.take_while(goes_on).count()
}

fn send_messages(
    socket: &impl AsFd,
    connected: Option<SocketAddr>,
    datagrams: &[(&[u8], Route)],
    messages: &[usize],
    segment: Option<u16>,
) -> nix::Result<usize> {
    let slices = Vec::from_iter(datagrams.iter().map(|(bytes, _)| IoSlice::new(bytes)));
    let starts = messages.iter().scan(0, |next, len| {
        let start = std::mem::replace(next, *next + len);
        let peer = Some(datagrams[start].1.peer).filter(|peer| connected != Some(*peer));
        Some((&slices[start..*next], peer.map(SockaddrStorage::from)))
    });
    let (contents, targets): (Vec<_>, Vec<_>) = starts.unzip();

    let (ipv4, ipv6);
    let (mut control, mut room) = (Vec::new(), 0);
    match datagrams[0].1.local.map(|ip| ip.to_canonical()) {
        None => {}
        Some(IpAddr::V4(ip)) => {
            let [ipi_spec_dst, ipi_addr] =
                [ip.to_bits().to_be(), 0].map(|s_addr| libc::in_addr { s_addr });
            ipv4 = libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst,
                ipi_addr,
            };
            control.push(ControlMessage::Ipv4PacketInfo(&ipv4));
            room += cmsg_space::<libc::in_pktinfo>();
        }
        Some(IpAddr::V6(ip)) => {
            let ipi6_addr = libc::in6_addr {
                s6_addr: ip.octets(),
            };
            ipv6 = libc::in6_pktinfo {
                ipi6_addr,
                ipi6_ifindex: 0,
            };
            control.push(ControlMessage::Ipv6PacketInfo(&ipv6));
            room += cmsg_space::<libc::in6_pktinfo>();
        }
    }
    if let Some(size) = &segment {
        control.push(ControlMessage::UdpGsoSegments(size));
        room += cmsg_space::<u16>();
    }
    // nix gives the kernel all of this room, so none may be left over.
    let room = (room > 0).then(|| Vec::with_capacity(room));
    let mut headers = MultiHeaders::preallocate(messages.len(), room);
    let fd = socket.as_fd().as_raw_fd();
    let sent = sendmmsg(
        fd,
        &mut headers,
        &contents,
        targets,
        control,
        MsgFlags::empty(),
    )?;
    Ok(messages[..sent.count()].iter().sum())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// It cuts each planned message as the kernel would.
        #[test]
        fn every_plan_gives_each_peer_the_datagrams_that_were_queued(
            runs in prop::collection::vec((prop::sample::select(&[0, 1, 5, 1200, 40_000][..]), 0..3u8, 1..80usize), 1..6),
            largest_segment in prop::sample::select(&[0, 5, LONGEST][..]),
        ) {
            let bytes = vec![0; 40_000];
            let queued = Vec::from_iter(runs.into_iter().flat_map(|(size, way, count)| {
                let local = (way == 2).then_some(Ipv4Addr::LOCALHOST.into());
                let route = Route { peer: (Ipv4Addr::LOCALHOST, u16::from(way.min(1))).into(), local };
                std::iter::repeat_n((&bytes[..size], route), count)
            }));
            let mut rest = &queued[..];
            while !rest.is_empty() {
                let ((messages, segment), local) = (plan(rest, largest_segment), rest[0].1.local);
                prop_assert!(!messages.is_empty() && usize::from(segment.unwrap_or(0)) <= largest_segment);
                for count in messages {
                    let message = rest.split_off(..count).unwrap();
                    let total: usize = message.iter().map(|(bytes, _)| bytes.len()).sum();
                    let size = segment.map_or(LONGEST, usize::from);
                    let cut = (0..total.max(1)).step_by(size).map(|start| size.min(total - start));
                    let route = Route { local, ..message[0].1 };
                    prop_assert!(cut.map(|len| (len, route)).eq(message.iter().map(|it| (it.0.len(), it.1))));
                    prop_assert!(count <= MOST_SEGMENTS && total <= MOST_SEGMENTED);
                }
            }
        }
    }
}
