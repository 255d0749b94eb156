//! The header of HAProxy's PROXY protocol. It is handed the bytes, and does no I/O.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut};
use crc::{CRC_32_ISCSI, Crc};

use super::info::ChannelInfo;
use crate::io_error::{invalid, invalid_data};

const V1_SIGNATURE: &[u8] = b"PROXY ";
const V1_LONGEST: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_LOCAL: u8 = 0x20;
const V2_PROXY: u8 = 0x21;
/// What is left of a header's 65,535 bytes behind two IPv6 addresses.
const MOST_TLV_BYTES: usize = u16::MAX as usize - 36;
const TLV_CRC32C: u8 = 0x03;
const TLV_UNIQUE_ID: u8 = 0x05;
const LONGEST_UNIQUE_ID: usize = 128;

static CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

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
    origin: Origin,
    /// The TLVs, in their wire format. They are whole, and pass [`find_checksum`].
    tlvs: Vec<u8>,
}

/// On whose behalf a connection was made. Addresses are the source, and the destination.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Origin {
    /// The proxy's own.
    #[default]
    Local,
    /// A client's that has no IP address, or none that is known.
    Unknown,
    Tcp(SocketAddr, SocketAddr),
    Udp(SocketAddr, SocketAddr),
}

impl Origin {
    fn addresses(self) -> Option<(SocketAddr, SocketAddr)> {
        match self {
            Self::Local | Self::Unknown => None,
            Self::Tcp(from, to) | Self::Udp(from, to) => Some((from, to)),
        }
    }
}

impl ProxyHeader {
    /// A header for a client at `source` that connected to `destination`. The
    /// [default](Self::default) is `LOCAL`, for a proxy's own connection such as a health check.
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self::of(Origin::Tcp(source, destination))
    }

    fn of(origin: Origin) -> Self {
        Self {
            origin,
            tlvs: Vec::new(),
        }
    }

    /// A header that tells the next server of a channel's two ends. If those are not known, it tells
    /// of a client with no address. It carries no TLVs.
    pub fn for_channel(channel: &ChannelInfo) -> Self {
        let ends = channel.peer_addr().zip(channel.local_addr());
        Self::of(ends.map_or(Origin::Unknown, |(peer, local)| Origin::Tcp(peer, local)))
    }

    /// The client. None for `UNKNOWN`, `LOCAL` and Unix sockets.
    pub fn source(&self) -> Option<SocketAddr> {
        Some(self.origin.addresses()?.0)
    }

    /// The address that the client connected to. It is known if the source is.
    pub fn destination(&self) -> Option<SocketAddr> {
        Some(self.origin.addresses()?.1)
    }

    /// Version 2's further fields, each with its type, as they were read or added.
    pub fn tlvs(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.tlvs[..];
        std::iter::from_fn(move || next_tlv(&mut rest))
    }

    /// Adds a field, which only version 2 carries.
    ///
    /// For a CRC32C checksum, add any four bytes as type 3: [`to_v2`](Self::to_v2) fills them in.
    ///
    /// # Errors
    ///
    /// Fails if the fields would come to more than 65,499 bytes, for a checksum that is not four
    /// bytes long or is the second, and for a unique ID (type 5) of more than 128 bytes.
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
        find_checksum(&self.tlvs)
            .map_err(|problem| invalid(format!("bad PROXY header: {problem}")))?;
        Ok(self)
    }

    /// The header as a line of text. That can name only a TCP client, so any other is `UNKNOWN`.
    pub fn to_v1(&self) -> Vec<u8> {
        let (Origin::Tcp(..), Some((from, to))) = (self.origin, self.in_one_family()) else {
            return b"PROXY UNKNOWN\r\n".into();
        };
        let family = if from.is_ipv4() { "TCP4" } else { "TCP6" };
        let (ips, ports) = ([from.ip(), to.ip()].map(v1_text), [from.port(), to.port()]);
        format!(
            "PROXY {family} {} {} {} {}\r\n",
            ips[0], ips[1], ports[0], ports[1]
        )
        .into()
    }

    /// The header in the binary form. If it has a checksum, that is computed for these bytes.
    pub fn to_v2(&self) -> Vec<u8> {
        let (command, mut family) = match self.origin {
            Origin::Local => (V2_LOCAL, 0),
            Origin::Unknown => (V2_PROXY, 0),
            Origin::Tcp(..) => (V2_PROXY, 1),
            Origin::Udp(..) => (V2_PROXY, 2),
        };
        let mut body = Vec::new();
        if let Some((from, to)) = self.in_one_family() {
            family |= if from.is_ipv4() { 0x10 } else { 0x20 };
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
        let len = (body.len() as u16).to_be_bytes();
        let mut header = [V2_SIGNATURE, &[command, family], &len, &body].concat();
        if let Ok(Some(from_end)) = find_checksum(&self.tlvs) {
            let at = header.len() - from_end;
            let checksum = checksum(&header, at);
            header[at..at + 4].copy_from_slice(&checksum);
        }
        header
    }

    /// A header has room for one family. IPv4 is used where that says the same.
    fn in_one_family(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (from, to) = self.origin.addresses()?;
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
    /// A CRC32C checksum is verified. A `LOCAL` header has to be accepted whatever it holds, so one
    /// with bad fields only loses them. A `TCP6` line may have an address such as
    /// `::ffff:192.0.2.1`, which the specification has no place for but proxies do send.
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

/// An address as version 1 has it, where IPv6 is all hexadecimal. `Display` gives a mapped one dots.
fn v1_text(ip: IpAddr) -> String {
    match ip {
        IpAddr::V6(ip) if ip.to_ipv4_mapped().is_some() => {
            let [.., high, low] = ip.segments();
            format!("::ffff:{high:x}:{low:x}")
        }
        ip => ip.to_string(),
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
        [_, "UNKNOWN", ..] => ProxyHeader::of(Origin::Unknown),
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
    let Some(header) = bytes.get(..len) else {
        return Ok(None);
    };
    let body = &header[16..];
    let (origin, tlvs) = if let Some(addresses_len) = addresses_len {
        let parts = body.split_at_checked(addresses_len);
        let (block, tlvs) = parts.ok_or("it is too short for its addresses")?;
        if !are_tlvs(tlvs) {
            return Err("a TLV runs past its end");
        }
        (v2_origin(family, block), tlvs)
    } else {
        let origin = match command {
            V2_LOCAL => Origin::Local,
            _ => Origin::Unknown,
        };
        // The body is skipped, unless the family is unspecified and the body parses as TLVs.
        let has_fields = family >> 4 == 0 && are_tlvs(body);
        (origin, if has_fields { body } else { &[] })
    };
    let tlvs = match verify(header, tlvs) {
        Ok(()) => tlvs.to_vec(),
        Err(_) if origin == Origin::Local => Vec::new(),
        Err(problem) => return Err(problem),
    };
    Ok(Some((ProxyHeader { origin, tlvs }, len)))
}

/// Reads a block of addresses, which has the length that `family` calls for.
fn v2_origin(family: u8, mut block: &[u8]) -> Origin {
    let mut ip = || match family >> 4 {
        1 => Some(IpAddr::from(Ipv4Addr::from(block.get_u32()))),
        2 => Some(IpAddr::from(Ipv6Addr::from(block.get_u128()))),
        _ => None,
    };
    let Some((from, to)) = ip().zip(ip()) else {
        return Origin::Unknown;
    };
    let [from, to] = [from, to].map(|ip| SocketAddr::new(ip, block.get_u16()));
    match family & 0xf {
        1 => Origin::Tcp(from, to),
        _ => Origin::Udp(from, to),
    }
}

/// Checks the `tlvs` with which `header` ends, and its checksum if they have one.
fn verify(header: &[u8], tlvs: &[u8]) -> Result<(), &'static str> {
    match find_checksum(tlvs)?.map(|from_end| header.len() - from_end) {
        Some(at) if header[at..at + 4] != checksum(header, at) => Err("its checksum is wrong"),
        _ => Ok(()),
    }
}

/// How far before the end of `tlvs` a checksum's value begins. Fails for a field that breaks a limit
/// of the specification's, and for two checksums, each of which would cover the other.
fn find_checksum(mut tlvs: &[u8]) -> Result<Option<usize>, &'static str> {
    let mut found = None;
    while let Some((kind, value)) = next_tlv(&mut tlvs) {
        match kind {
            TLV_CRC32C if value.len() != 4 => return Err("its checksum is not 4 bytes long"),
            TLV_CRC32C if found.is_some() => return Err("it has two checksums"),
            TLV_CRC32C => found = Some(tlvs.len() + 4),
            TLV_UNIQUE_ID if value.len() > LONGEST_UNIQUE_ID => {
                return Err("its unique ID is longer than 128 bytes");
            }
            _ => {}
        }
    }
    Ok(found)
}

/// The CRC32C of a whole header, with zeros in place of the checksum that is `at` there.
fn checksum(header: &[u8], at: usize) -> [u8; 4] {
    let mut digest = CRC32C.digest();
    for part in [&header[..at], &[0; 4], &header[at + 4..]] {
        digest.update(part);
    }
    digest.finalize().to_be_bytes()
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
