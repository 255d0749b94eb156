//! Checks that the PROXY header's parser does not panic, gives one answer however its input is split,
//! and reads back what is written.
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
        let [v1, v2] = [header.to_v1(), header.to_v2()].map(|written| {
            let (read, len) = ProxyHeader::parse(&written).unwrap().unwrap();
            assert_eq!((len, ends(&read)), (written.len(), ends(&header)));
            read
        });
        assert_eq!(v1.tlvs().count(), 0);
        assert!(v2.tlvs().eq(header.tlvs()));
    }
}

/// An IPv4 address may be written as a mapped IPv6 one, and the reverse.
fn ends(header: &ProxyHeader) -> [Option<(IpAddr, u16)>; 2] {
    let canonical = |addr: SocketAddr| (addr.ip().to_canonical(), addr.port());
    [header.source(), header.destination()].map(|addr| addr.map(canonical))
}
