//! The PROXY protocol.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use crc::{CRC_32_ISCSI, Crc};
use futures::AsyncWriteExt;
use loopgroup::net::{Channel, ChannelInfo, Peekable, ProxyHeader};
use loopgroup::pipeline::TestChannel;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::*;
use crate::support::{NEVER, run};

const LIMIT: Duration = Duration::from_secs(5);
const CHECKSUM: u8 = 3;
const UNIQUE_ID: u8 = 5;
const V4_BLOCK: &[u8] = &[192, 0, 2, 1, 192, 0, 2, 2, 0, 7, 1, 187];

fn v2(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u16).to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[command, family][..], &len, body].concat()
}

fn parsed(bytes: &[u8]) -> ProxyHeader {
    ProxyHeader::parse(bytes).unwrap().unwrap().0
}

/// A header with a checksum between `before` and `after`.
fn summed(command: u8, family: u8, before: &[u8], after: &[u8]) -> Vec<u8> {
    let body = |sum: u32| [before, &[CHECKSUM, 0, 4], &sum.to_be_bytes(), after].concat();
    let sum = Crc::<u32>::new(&CRC_32_ISCSI).checksum(&v2(command, family, &body(0)));
    v2(command, family, &body(sum))
}

/// Between 10.0.0.1:1 and a proxy at 10.0.0.2:2, it tells the two ends and then echoes.
fn behind_a_proxy() -> TestChannel {
    let (local, proxy) = (([10, 0, 0, 1], 1).into(), ([10, 0, 0, 2], 2).into());
    let channel = TestChannel::between(local, proxy, async move |stream| {
        let mut stream = Peekable::new(stream);
        let header = stream.read_proxy_header(LIMIT).await?;
        let info = stream.info().clone();
        assert_eq!(info.attributes().get().as_deref(), Some(&header));
        assert_eq!(info.socket_peer_addr(), Some(proxy));
        let ends = format!(
            "{} {} ",
            info.peer_addr().unwrap(),
            info.local_addr().unwrap()
        );
        stream.write_all(ends.as_bytes()).await?;
        echo(stream).await
    });
    channel.unwrap()
}

#[test]
fn a_header_gives_the_same_addresses_and_spares_the_payload_however_it_arrives() {
    let (named, unnamed) = ("192.0.2.1:7 192.0.2.2:443", "10.0.0.2:2 10.0.0.1:1");
    let longest = format!("PROXY UNKNOWN {}\r\n", "x".repeat(91));
    for (header, ends) in [
        (b"PROXY TCP4 192.0.2.1 192.0.2.2 7 443\r\n".to_vec(), named),
        (
            b"PROXY TCP6 ::2 2001:DB8::1 0 65535\r\n".to_vec(),
            "[::2]:0 [2001:db8::1]:65535",
        ),
        (b"PROXY UNKNOWN\r\n".to_vec(), unnamed),
        (longest.into_bytes(), unnamed),
        (v2(0x21, 0x11, V4_BLOCK), named),
        (
            v2(
                0x21,
                0x11,
                &[V4_BLOCK, &[0xee, 0, 2, 1, 2, 4, 0, 0]].concat(),
            ),
            named,
        ),
        (summed(0x21, 0x11, V4_BLOCK, &[4, 0, 1, 0]), named),
        (
            b"PROXY TCP6 ::ffff:192.0.2.1 ::1 7 8\r\n".to_vec(),
            "[::ffff:192.0.2.1]:7 [::1]:8",
        ),
        (v2(0x20, 0x11, V4_BLOCK), unnamed),
        (v2(0x20, 0xff, b"anything"), unnamed),
        (v2(0x21, 0x00, b"anything"), unnamed),
        (v2(0x21, 0x31, &[0; 216]), unnamed),
    ] {
        let input = [&header[..], b"PROXY payload"].concat();
        for piece in [1, input.len()] {
            let mut channel = behind_a_proxy();
            input.chunks(piece).for_each(|bytes| channel.push(bytes));
            assert_eq!(channel.take(), format!("{ends} PROXY payload"));
        }
    }
}

#[test]
fn a_header_that_is_missing_or_malformed_is_an_error_at_once() {
    let line = |text: &str| format!("PROXY {text}\r\n").into_bytes();
    let with_fields = |tlvs: &[u8]| v2(0x21, 0x11, &[V4_BLOCK, tlvs].concat());
    for (input, word) in [
        (b"G".to_vec(), "missing"),
        (b"POST".to_vec(), "missing"),
        (b"\r\nGET".to_vec(), "missing"),
        (
            line(&format!("UNKNOWN {}", "x".repeat(92))),
            "longer than 107",
        ),
        (line("TCP4 1.1.1.1 2.2.2.2 1"), "four fields"),
        (line("TCP4 1.1.1.1  2.2.2.2 1 2"), "four fields"),
        (line("UDP4 1.1.1.1 2.2.2.2 1 2"), "four fields"),
        (line("TCP4 ::1 2.2.2.2 1 2"), "malformed"),
        (line("TCP6 1.1.1.1 ::1 1 2"), "malformed"),
        (line("TCP4 01.1.1.1 2.2.2.2 1 2"), "malformed"),
        (line("TCP4 1.1.1.1 2.2.2.2 01 2"), "malformed"),
        (line("TCP4 1.1.1.1 2.2.2.2 +1 2"), "malformed"),
        (line("TCP4 1.1.1.1 2.2.2.2 1 65536"), "malformed"),
        (v2(0x11, 0x11, V4_BLOCK), "version or command"),
        (v2(0x22, 0x11, V4_BLOCK), "version or command"),
        (v2(0x21, 0x41, V4_BLOCK), "family"),
        (v2(0x21, 0x13, V4_BLOCK), "family"),
        (v2(0x21, 0x21, V4_BLOCK), "too short"),
        (v2(0x21, 0x11, &[V4_BLOCK, &[1, 0, 2, 0]].concat()), "TLV"),
        (
            with_fields(&[CHECKSUM, 0, 4, 0, 0, 0, 0]),
            "checksum is wrong",
        ),
        (
            v2(0x21, 0, &[CHECKSUM, 0, 4, 0, 0, 0, 0]),
            "checksum is wrong",
        ),
        (with_fields(&[CHECKSUM, 0, 3, 0, 0, 0]), "4 bytes"),
        (
            with_fields(&[CHECKSUM, 0, 4, 0, 0, 0, 0].repeat(2)),
            "two checksums",
        ),
        (
            with_fields(&[&[UNIQUE_ID, 0, 129][..], &[0; 129]].concat()),
            "unique ID",
        ),
    ] {
        let mut channel = behind_a_proxy();
        channel.push(input);
        assert_fails(channel.result().unwrap(), ErrorKind::InvalidData, &[word]);
    }
}

#[test]
fn a_header_that_trickles_times_out() {
    let mut channel = behind_a_proxy();
    for byte in b"PROXY" {
        assert!(channel.result().is_none());
        channel.push([*byte]);
        channel.advance(LIMIT / 5);
    }
    assert_fails(channel.result().unwrap(), ErrorKind::TimedOut, &["5s"]);
}

#[test]
fn headers_are_written_as_the_specification_has_them() {
    let header =
        |from: &str, to: &str| ProxyHeader::new(from.parse().unwrap(), to.parse().unwrap());
    let mapped = header("[::ffff:192.0.2.1]:7", "192.0.2.2:443");
    assert_eq!(mapped.to_v1(), b"PROXY TCP4 192.0.2.1 192.0.2.2 7 443\r\n");
    assert_eq!(mapped.to_v2(), v2(0x21, 0x11, V4_BLOCK));
    let mixed = header("192.0.2.1:7", "[::1]:8").to_v1();
    assert_eq!(mixed, b"PROXY TCP6 ::ffff:c000:201 ::1 7 8\r\n");
    let others = header("[::192.0.2.1]:7", "0.0.0.0:8").to_v1();
    assert_eq!(others, b"PROXY TCP6 ::c000:201 ::ffff:0:0 7 8\r\n");
    assert_eq!(ProxyHeader::default().to_v1(), b"PROXY UNKNOWN\r\n");
    assert_eq!(ProxyHeader::default().to_v2(), v2(0x20, 0, &[]));
    assert_fails(
        mapped.with_tlv(1, &[0; 65_497]),
        ErrorKind::InvalidInput,
        &["65499"],
    );
}

#[test]
fn the_largest_header_passes_between_two_sockets_and_the_socket_keeps_its_own_peer() {
    run(async {
        let (mut client, server) = tcp_pair("[::1]:0").await;
        let far = "[2001:db8::1]:1".parse().unwrap();
        let header = ProxyHeader::new(far, far)
            .with_tlv(0xe0, &pattern(65_496))
            .unwrap();
        let (mut server, bytes) = (Peekable::new(server), header.to_v2());
        let (sent, read) =
            futures::join!(client.write_all(&bytes), server.read_proxy_header(NEVER));
        assert!(sent.is_ok() && read.unwrap() == header);
        assert_eq!(
            ProxyHeader::for_channel(server.info()),
            ProxyHeader::new(far, far)
        );
        assert_eq!(server.get_ref().peer_addr(), far);
        assert_eq!(server.info().socket_peer_addr(), client.local_addr().ok());
    });
}

proptest! {
    #[test]
    fn what_is_written_is_read_back(
        ends: [(IpAddr, u16); 2],
        tlvs in vec((CHECKSUM + 1.., vec(any::<u8>(), 0..20)), 0..4),
    ) {
        let [from, to] = ends.map(SocketAddr::from);
        let add = |header: ProxyHeader, (kind, value): &(u8, Vec<u8>)| header.with_tlv(*kind, value).unwrap();
        let header = tlvs.iter().fold(ProxyHeader::new(from, to), add);
        let plain = |addr: SocketAddr| (addr.ip().to_canonical(), addr.port());
        for (bytes, kept) in [(header.to_v1(), &[][..]), (header.to_v2(), &tlvs)] {
            let (read, len) = ProxyHeader::parse(&bytes).unwrap().unwrap();
            prop_assert_eq!(len, bytes.len());
            prop_assert_eq!(read.source().map(plain), Some(plain(from)));
            prop_assert_eq!(read.destination().map(plain), Some(plain(to)));
            prop_assert!(read.tlvs().eq(kept.iter().map(|(kind, value)| (*kind, &value[..]))));
        }
    }

    #[test]
    fn no_body_makes_the_parser_panic_or_read_past_it(family in 0..0x34_u8, body in vec(0..4_u8, 0..300)) {
        let bytes = v2(0x21, family, &body);
        if let Ok(parsed) = ProxyHeader::parse(&bytes) {
            prop_assert_eq!(parsed.unwrap().1, bytes.len());
        }
    }
}

#[test]
fn a_local_header_keeps_its_fields() {
    let header = ProxyHeader::default().with_tlv(4, b"noop").unwrap();
    assert_eq!(
        ProxyHeader::parse(&header.to_v2()).unwrap().unwrap().0,
        header
    );
}

#[test]
fn a_checksum_from_haproxy_is_accepted_and_written_alike() {
    let sent = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x13\x7f\0\0\x01\x7f\0\0\x01\xad\xd0\xa4\x39\x03\0\x04\x5b\x70\xcd\x63";
    assert_eq!(parsed(sent).to_v2(), sent);
}

#[test]
fn a_checksum_catches_any_flipped_bit_in_the_addresses_and_values() {
    let header = summed(0x21, 0x11, V4_BLOCK, &[0xe0, 0, 2, 1, 2]);
    for at in (16..28).chain(31..35).chain(38..40) {
        for bit in 0..8 {
            let mut damaged = header.clone();
            damaged[at] ^= 1 << bit;
            let result = ProxyHeader::parse(&damaged);
            assert_fails(result, ErrorKind::InvalidData, &["checksum is wrong"]);
        }
    }
}

#[test]
fn a_checksum_is_computed_anew_for_what_is_passed_on() {
    let expected = summed(0x21, 0x11, V4_BLOCK, &[]);
    let prefix = [&[0; 10][..], &[0xff; 2]].concat();
    let mapped = [&prefix, &V4_BLOCK[..4], &prefix, &V4_BLOCK[4..]].concat();
    assert_eq!(parsed(&summed(0x21, 0x21, &mapped, &[])).to_v2(), expected);

    let longer = parsed(&expected).with_tlv(0xe0, b"x").unwrap();
    assert_eq!(longer.to_v2(), summed(0x21, 0x11, V4_BLOCK, b"\xe0\0\x01x"));

    let unix = parsed(&summed(0x21, 0x31, &[0; 216], &[]));
    assert_eq!(unix.to_v2(), summed(0x21, 0, &[], &[]));

    let asked = parsed(&v2(0x21, 0x11, V4_BLOCK)).with_tlv(CHECKSUM, b"any4");
    assert_eq!(asked.unwrap().to_v2(), expected);
}

#[test]
fn a_field_that_a_receiver_would_refuse_cannot_be_added() {
    let with = |kind, len| ProxyHeader::default().with_tlv(kind, &vec![0; len]);
    let second = with(CHECKSUM, 4).unwrap().with_tlv(CHECKSUM, &[0; 4]);
    assert_fails(second, ErrorKind::InvalidInput, &["two checksums"]);
    assert_fails(with(CHECKSUM, 0), ErrorKind::InvalidInput, &["4 bytes"]);
    assert_fails(with(UNIQUE_ID, 129), ErrorKind::InvalidInput, &["128"]);
    assert!(with(UNIQUE_ID, 128).is_ok());
}

#[test]
fn a_local_header_with_a_wrong_checksum_is_accepted_without_its_fields() {
    let mut header = summed(0x20, 0, &[], &[0xe0, 0, 1, 0]);
    assert_eq!(parsed(&header).tlvs().count(), 2);
    *header.last_mut().unwrap() = 1;
    assert_eq!(parsed(&header), ProxyHeader::default());
}

#[test]
fn a_udp_client_is_not_passed_on_as_a_tcp_one() {
    let bytes = v2(0x21, 0x12, V4_BLOCK);
    assert_eq!(parsed(&bytes).to_v2(), bytes);
    assert_eq!(parsed(&bytes).to_v1(), b"PROXY UNKNOWN\r\n");
}

#[test]
fn a_client_with_no_address_is_not_passed_on_as_the_proxy_itself() {
    let unspecified = v2(0x21, 0, &[]);
    let unix = v2(0x21, 0x31, &[0; 216]);
    for bytes in [&unspecified[..], &unix, b"PROXY UNKNOWN\r\n"] {
        assert_eq!(parsed(bytes).to_v2(), unspecified);
    }
    let channel = run(async { ChannelInfo::new(None, None).unwrap() });
    assert_eq!(ProxyHeader::for_channel(&channel).to_v2(), unspecified);
}
