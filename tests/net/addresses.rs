//! Addresses as people type them, and the error when none of several addresses works.

use std::io::{self, ErrorKind};
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::thread;

use futures::FutureExt;
use futures::channel::oneshot;
use loopgroup::net::{TcpChannel, TcpListener, ToAddrs, UdpChannel, resolve};
use loopgroup::{Bootstrap, task};

use crate::fixtures::*;
use crate::support::{isolated, run};

/// Linux gives `lo` this index in every network namespace.
const LOOPBACK_INDEX: u32 = 1;

/// Runs `body` with the only blocking thread taken for good, so that no query can reach DNS.
fn without_lookups(body: impl FnOnce()) {
    isolated(&[("BLOCKING_MAX_THREADS", "1")], || {
        run(async {
            let (started, taken) = oneshot::channel();
            task::spawn_blocking::<_, ()>(move || {
                started.send(()).unwrap();
                loop {
                    thread::park();
                }
            });
            taken.await.unwrap();
            body();
        });
    });
}

fn resolve_at_once(addr: impl ToAddrs) -> io::Result<Vec<SocketAddr>> {
    resolve(addr).now_or_never().expect("it was looked up")
}

fn addrs(text: &str) -> [SocketAddr; 1] {
    [text.parse().unwrap()]
}

#[test]
fn a_mistyped_address_is_explained_without_a_lookup() {
    without_lookups(|| {
        for (text, cause) in [
            (" 127.0.0.1:80", "white space"),
            ("127.0.0.1:80\n", "white space"),
            ("localhost :80", "white space"),
            ("tcp://127.0.0.1:80", "URL"),
            ("http://localhost", "URL"),
            (":8080", "no host"),
            ("*:8080", "0.0.0.0"),
            ("8080", "only a port"),
            ("[::1]8080", "':' must follow"),
            ("[::1:80", "not closed"),
            ("localhost", "no port"),
            ("localhost:", "no port"),
            ("[::1]", "no port"),
            ("::1", "no port"),
            ("fe80::1", "no port"),
            ("fe80::1%lo", "no port"),
            ("2001:db8::1:2", "brackets"),
            ("127.0.0.1:80800", "0 to 65535"),
            ("localhost:80/path", "0 to 65535"),
            ("[localhost]:80", "not an IPv6 address"),
            ("[::g]:80", "not an IPv6 address"),
            ("[::1:80", "'['"),
            ("[fe80::1%]:80", "zone is empty"),
            ("127.0.0.1%lo:80", "'%'"),
            ("127.0.0.256:80", "not an IPv4 address"),
            ("127.0.0.0.1:80", "not an IPv4 address"),
            ("127.0.0.08:80", "not an IPv4 address"),
            ("127,0,0,1:80", "','"),
            ("localhost:80:80", "':'"),
            ("user@localhost:80", "'@'"),
            ("${HOST}:80", "'$'"),
            ("local\0host:80", "'\\0'"),
            ("local..host:80", "empty label"),
        ] {
            assert_fails(
                resolve_at_once(text),
                ErrorKind::InvalidInput,
                &[&format!("{text:?}"), cause],
            );
        }
    });
}

#[test]
fn a_mistyped_host_in_a_pair_is_explained_without_a_lookup() {
    without_lookups(|| {
        for (host, cause) in [
            ("", "no host"),
            ("localhost\n", "white space"),
            ("http://localhost", "URL"),
            ("localhost:80", "':'"),
            ("127.0.0.256", "not an IPv4 address"),
        ] {
            assert_fails(
                resolve_at_once((host, 80)),
                ErrorKind::InvalidInput,
                &[cause],
            );
        }
    });
}

#[test]
fn an_unusual_name_is_left_to_the_resolver() {
    without_lookups(|| {
        for host in [
            "a_b.test",
            "a.test.",
            "bücher.test",
            "123456789012",
            "1.a",
            "0xford",
            "0x1.test",
        ] {
            assert!(resolve((host, 80)).now_or_never().is_none(), "{host}");
        }
    });
}

#[test]
fn an_octal_hexadecimal_or_short_ipv4_address_is_refused() {
    without_lookups(|| {
        for host in [
            "127.0.0.010",
            "127.000.000.001",
            "0177.0.0.1",
            "0x7f.0.0.1",
            "127.0.0.0XA",
            "0x7f000001",
            "127.1",
            "127.0.256",
            "2130706433",
            "017700000001",
            "0",
            "127.0.0.010.",
        ] {
            let words = [host, "four decimal numbers"];
            assert_fails(resolve_at_once((host, 80)), ErrorKind::InvalidInput, &words);
            assert_fails(
                resolve_at_once(format!("{host}:80")),
                ErrorKind::InvalidInput,
                &words,
            );
        }
    });
}

#[test]
fn an_ipv6_address_needs_no_brackets_where_its_port_is_plain_to_see() {
    run(async {
        for (text, meant) in [
            (":::80", "[::]:80"),
            ("::1:8080", "[::1]:8080"),
            ("2001:db8::1:50051", "[2001:db8::1]:50051"),
        ] {
            assert_eq!(resolve(text).await.unwrap(), addrs(meant), "{text}");
        }
        assert_eq!(resolve(("[::1]", 80)).await.unwrap(), addrs("[::1]:80"));
    });
}

#[test]
fn a_zone_is_a_name_or_a_number() {
    run(async {
        let ip = "fe80::1".parse().unwrap();
        let meant = [SocketAddrV6::new(ip, 80, 0, LOOPBACK_INDEX).into()];
        for host in ["fe80::1%lo", "[fe80::1%lo]", "fe80::1%1", "[fe80::1%1]"] {
            assert_eq!(resolve((host, 80)).await.unwrap(), meant, "{host}");
            assert_eq!(resolve(format!("{host}:80")).await.unwrap(), meant);
        }
        let listener = TcpListener::bind("[::1%lo]:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        TcpChannel::connect(("::1%lo", port)).await.unwrap();
    });
}

#[test]
fn an_unknown_zone_is_named() {
    for zone in ["absent0", "longer-than-any-interface-name", "4294967296"] {
        assert_fails(
            run(resolve((format!("fe80::1%{zone}"), 80))),
            ErrorKind::InvalidInput,
            &[&format!("no network interface {zone:?}")],
        );
    }
}

#[test]
fn a_missing_zone_is_named() {
    assert_fails(
        run(TcpListener::bind("[fe80::1]:0")),
        ErrorKind::InvalidInput,
        &["needs a zone"],
    );
}

#[test]
fn a_refusal_outranks_an_address_that_cannot_be_dialled() {
    let (_held, refusing) = bound_socket();
    let unusable = (Ipv6Addr::LOCALHOST, refusing.port()).into();
    let ipv4_only = Bootstrap::new().local_addr(ANY_PORT.parse().unwrap());
    for addrs in [[unusable, refusing], [refusing, unusable]] {
        assert_fails(
            run(ipv4_only.connect(addrs)),
            ErrorKind::ConnectionRefused,
            &[&unusable.to_string(), &refusing.to_string()],
        );
    }
}

#[test]
fn a_port_in_use_outranks_an_address_that_this_host_lacks() {
    run(async {
        let [foreign] = addrs("[2001:db8::1]:0");
        let tcp = TcpListener::bind(ANY_PORT).await.unwrap();
        let udp = UdpChannel::bind(ANY_PORT).await.unwrap();
        assert_fails(
            TcpListener::bind([foreign, tcp.local_addr().unwrap()]).await,
            ErrorKind::AddrInUse,
            &[],
        );
        assert_fails(
            UdpChannel::bind([foreign, udp.local_addr().unwrap()]).await,
            ErrorKind::AddrInUse,
            &[],
        );
    });
}
