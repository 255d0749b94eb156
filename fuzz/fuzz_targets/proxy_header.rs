//! Checks that the PROXY header's parser does not panic, gives one answer however its input is split,
//! and reads back what is written, with a right checksum if there is one.
//!
//! ```text
//! RUSTC_BOOTSTRAP=1 cargo fuzz run --sanitizer none proxy_header -- -max_total_time=180 -max_len=512
//! ```
//!
//! The first byte of an input chooses a beginning for the rest, which spares the search for a signature.

#![no_main]

use std::net::{IpAddr, SocketAddr};

use libfuzzer_sys::fuzz_target;
use loopgroup::net::ProxyHeader;

const CHECKSUM: u8 = 3;
const BEGINNINGS: [&[u8]; 6] = [
    b"",
    b"PROXY ",
    b"PROXY TCP4 192.0.2.1 192.0.2.2 ",
    b"PROXY TCP6 ::ffff:192.0.2.1 ::",
    b"PROXY TCP6 ",
    b"\r\n\r\n\0\r\nQUIT\n",
];

fuzz_target!(|data: &[u8]| {
    if let Some((&choice, rest)) = data.split_first() {
        check(&[BEGINNINGS[usize::from(choice) % BEGINNINGS.len()], rest].concat());
    }
});

fn check(input: &[u8]) {
    let parse = |bytes| ProxyHeader::parse(bytes).map_err(|error| error.kind());
    let answer = parse(input);
    let mut prefixes = (0..=input.len()).map(|len| (len, parse(&input[..len])));
    let first = prefixes.find(|(_, answer)| *answer != Ok(None));
    assert!(first.iter().all(|(_, early)| *early == answer));
    assert!(prefixes.all(|(_, later)| later == answer));

    if let Ok(Some((header, len))) = answer {
        assert_eq!(first.unwrap().0, len, "it ends at its last byte");
        check_written(&header);
        // The search would hardly come upon a right checksum.
        if let Ok(summed) = header.with_tlv(CHECKSUM, &[0; 4]) {
            check_written(&summed);
        }
    }
}

fn check_written(header: &ProxyHeader) {
    let (line, binary) = (header.to_v1(), header.to_v2());
    let [v1, v2] = [&line, &binary].map(|written| {
        let (read, len) = ProxyHeader::parse(written).unwrap().unwrap();
        assert_eq!(len, written.len());
        read
    });
    let is_udp = binary[13] & 0xf == 2;
    assert_eq!(ends(&v1), if is_udp { [None; 2] } else { ends(header) });
    assert!(!(line.starts_with(b"PROXY TCP6") && line.contains(&b'.')));
    assert_eq!(v1.tlvs().count(), 0);

    assert_eq!(ends(&v2), ends(header));
    assert!(fields(&v2).eq(fields(header)));
    assert_eq!(v2.to_v2(), binary);
}

/// A checksum's value changes with the way in which the addresses are written.
fn fields(header: &ProxyHeader) -> impl Iterator<Item = (u8, Option<&[u8]>)> {
    (header.tlvs()).map(|(kind, value)| (kind, (kind != CHECKSUM).then_some(value)))
}

/// An IPv4 address may be written as a mapped IPv6 one, and the reverse.
fn ends(header: &ProxyHeader) -> [Option<(IpAddr, u16)>; 2] {
    let canonical = |addr: SocketAddr| (addr.ip().to_canonical(), addr.port());
    [header.source(), header.destination()].map(|addr| addr.map(canonical))
}
