//! The header of HAProxy's PROXY protocol. It is handed the bytes, and does no I/O.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut};

use super::info::ChannelInfo;
use crate::io_error::{invalid, invalid_data};

const V1_SIGNATURE: &[u8] = b"PROXY ";
const V1_LONGEST: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_LOCAL: u8 = 0x20;
const V2_PROXY: u8 = 0x21;
/// What is left of a header's 65,535 bytes behind two IPv6 addresses.
const MOST_TLV_BYTES: usize = u16::MAX as usize - 36;

/// What a proxy tells the server behind it, ahead of a connection's own bytes: who the client is.
///
/// [`Peekable::read_proxy_header`](super::Peekable::read_proxy_header) reads one. To send one,
/// write its bytes first:
///
/// ```
/// use futures::AsyncWriteExt;
/// use loopgroup::net::{Channel, ProxyHeader, TcpChannel, relay};
///
/// async fn forward(client: TcpChannel) -> std::io::Result<()> {
///     let mut upstream = TcpChannel::connect("localhost:8080").await?;
///     upstream.write_all(&ProxyHeader::for_channel(client.info()).to_v2()).await?;
///     relay(client, upstream).await.map(drop)
/// }
/// ```
///
/// ```text
/// version 1:  PROXY TCP4 192.0.2.1 192.0.2.2 50412 443\r\n
/// version 2:  | signature: 12 | command: 1 | family: 1 | length: 2 | addresses | TLVs |
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ProxyHeader {
    /// The source, and the destination.
    addresses: Option<(SocketAddr, SocketAddr)>,
    /// The TLVs, in their wire format.
    tlvs: Vec<u8>,
}

impl ProxyHeader {
    /// A header for a client at `source` that connected to `destination`. The
    /// [default](Self::default) names nobody, as for a proxy's own health check.
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self {
            addresses: Some((source, destination)),
            tlvs: Vec::new(),
        }
    }

    /// A header that tells the next server of a channel's two ends. It names nobody if those are not
    /// known, and carries no TLVs.
    pub fn for_channel(channel: &ChannelInfo) -> Self {
        let ends = channel.peer_addr().zip(channel.local_addr());
        ends.map_or_else(Self::default, |(peer, local)| Self::new(peer, local))
    }

    /// The client. None for `UNKNOWN`, `LOCAL` and Unix sockets.
    pub fn source(&self) -> Option<SocketAddr> {
        Some(self.addresses?.0)
    }

    /// The address that the client connected to. It is known if the source is.
    pub fn destination(&self) -> Option<SocketAddr> {
        Some(self.addresses?.1)
    }

    /// Version 2's further fields, each with its type. None is interpreted, not even a checksum.
    pub fn tlvs(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.tlvs[..];
        std::iter::from_fn(move || next_tlv(&mut rest))
    }

    /// Adds a field, which only version 2 carries.
    ///
    /// # Errors
    ///
    /// Fails if the fields would come to more than 65,499 bytes.
    pub fn with_tlv(mut self, kind: u8, value: &[u8]) -> io::Result<Self> {
        let len = self.tlvs.len() + 3 + value.len();
        if len > MOST_TLV_BYTES {
            return Err(invalid(format!(
                "a PROXY header's TLVs have {len} bytes, and the limit is {MOST_TLV_BYTES}"
            )));
        }
        self.tlvs.put_u8(kind);
        self.tlvs.put_u16(value.len() as u16);
        self.tlvs.put_slice(value);
        Ok(self)
    }

    /// The header as a line of text.
    pub fn to_v1(&self) -> Vec<u8> {
        let Some((from, to)) = self.in_one_family() else {
            return b"PROXY UNKNOWN\r\n".into();
        };
        let family = if from.is_ipv4() { "TCP4" } else { "TCP6" };
        let (ips, ports) = ([from.ip(), to.ip()], [from.port(), to.port()]);
        format!(
            "PROXY {family} {} {} {} {}\r\n",
            ips[0], ips[1], ports[0], ports[1]
        )
        .into()
    }

    /// The header in the binary form.
    pub fn to_v2(&self) -> Vec<u8> {
        let (mut kind, mut body) = ([V2_LOCAL, 0], Vec::new());
        if let Some((from, to)) = self.in_one_family() {
            kind = [V2_PROXY, if from.is_ipv4() { 0x11 } else { 0x21 }];
            for addr in [from, to] {
                match addr.ip() {
                    IpAddr::V4(ip) => body.extend(ip.octets()),
                    IpAddr::V6(ip) => body.extend(ip.octets()),
                }
            }
            body.put_u16(from.port());
            body.put_u16(to.port());
        }
        body.extend(&self.tlvs);
        [
            V2_SIGNATURE,
            &kind,
            &(body.len() as u16).to_be_bytes(),
            &body,
        ]
        .concat()
    }

    /// A header has room for one family. IPv4 is used where that says the same.
    fn in_one_family(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (from, to) = self.addresses?;
        let mut ips = [from, to].map(|addr| addr.ip().to_canonical());
        if ips[0].is_ipv4() != ips[1].is_ipv4() {
            ips = ips.map(|ip| match ip {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
                ip => ip,
            });
        }
        Some(((ips[0], from.port()).into(), (ips[1], to.port()).into()))
    }

    /// Reads a header of either version from the start of `bytes`, and returns it with its length.
    /// `None` means that more bytes are needed.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidData` if `bytes` do not begin with a valid header.
    pub fn parse(bytes: &[u8]) -> io::Result<Option<(Self, usize)>> {
        let may_be = |signature: &[u8]| signature.iter().zip(bytes).all(|(a, b)| a == b);
        let parsed = if may_be(V1_SIGNATURE) {
            parse_v1(bytes)
        } else if may_be(V2_SIGNATURE) {
            parse_v2(bytes)
        } else {
            Err("it is missing")
        };
        parsed.map_err(|problem| {
            let problem = format!("bad PROXY header: {problem}");
            invalid_data(problem)
        })
    }
}

type Parsed = Result<Option<(ProxyHeader, usize)>, &'static str>;

fn parse_v1(bytes: &[u8]) -> Parsed {
    let Some(end) = memchr::memmem::find(&bytes[..bytes.len().min(V1_LONGEST)], b"\r\n") else {
        return match bytes.len() {
            ..V1_LONGEST => Ok(None),
            _ => Err("its line is longer than 107 bytes"),
        };
    };
    let line = String::from_utf8_lossy(&bytes[..end]);
    let fields: Vec<_> = line.split(' ').collect();
    let header = match fields[..] {
        [_, "UNKNOWN", ..] => ProxyHeader::default(),
        [_, family @ ("TCP4" | "TCP6"), from, to, from_port, to_port] => {
            let addr = |ip: &str, port: &str| {
                let ip =
                    (ip.parse::<IpAddr>().ok()).filter(|ip| ip.is_ipv4() == (family == "TCP4"));
                // A sign or a leading zero is not allowed.
                let port = (port.parse::<u16>().ok()).filter(|number| number.to_string() == port);
                (ip.zip(port).map(SocketAddr::from)).ok_or("an address or a port is malformed")
            };
            ProxyHeader::new(addr(from, from_port)?, addr(to, to_port)?)
        }
        _ => return Err("its line has neither UNKNOWN, nor TCP4 or TCP6 with four fields"),
    };
    Ok(Some((header, end + 2)))
}

fn parse_v2(bytes: &[u8]) -> Parsed {
    let Some(&[.., command, family, high, low]) = bytes.first_chunk::<16>() else {
        return Ok(None);
    };
    let addresses_len = match (command, family) {
        (V2_LOCAL, _) | (V2_PROXY, 0x00..=0x02 | 0x10 | 0x20 | 0x30) => None,
        (V2_PROXY, 0x11 | 0x12) => Some(12),
        (V2_PROXY, 0x21 | 0x22) => Some(36),
        (V2_PROXY, 0x31 | 0x32) => Some(216),
        (V2_PROXY, _) => return Err("its address family or transport is unknown"),
        _ => return Err("its version or command is unknown"),
    };
    let len = 16 + usize::from(u16::from_be_bytes([high, low]));
    let Some(body) = bytes.get(16..len) else {
        return Ok(None);
    };
    // With no addresses the body is skipped, unless the family is unspecified and the body parses as TLVs.
    let Some(addresses_len) = addresses_len else {
        let has_fields = family == 0 && are_tlvs(body);
        let (addresses, tlvs) = (
            None,
            if has_fields {
                body.to_vec()
            } else {
                Vec::new()
            },
        );
        return Ok(Some((ProxyHeader { addresses, tlvs }, len)));
    };
    let parts = body.split_at_checked(addresses_len);
    let (mut block, tlvs) = parts.ok_or("it is too short for its addresses")?;
    if !are_tlvs(tlvs) {
        return Err("a TLV runs past its end");
    }
    let mut ip = || match addresses_len {
        12 => Some(IpAddr::from(Ipv4Addr::from(block.get_u32()))),
        36 => Some(IpAddr::from(Ipv6Addr::from(block.get_u128()))),
        _ => None,
    };
    let addresses = (ip().zip(ip()))
        .map(|(from, to)| ((from, block.get_u16()).into(), (to, block.get_u16()).into()));
    let tlvs = tlvs.to_vec();
    Ok(Some((ProxyHeader { addresses, tlvs }, len)))
}

fn are_tlvs(mut bytes: &[u8]) -> bool {
    while next_tlv(&mut bytes).is_some() {}
    bytes.is_empty()
}

fn next_tlv<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&[kind, high, low], rest) = bytes.split_first_chunk()?;
    let (value, rest) = rest.split_at_checked(u16::from_be_bytes([high, low]).into())?;
    *bytes = rest;
    Some((kind, value))
}
