//! Datagram servers and their batches, on real sockets.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};

use loopgroup::codec::{BytesCodec, LinesCodec};
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{Channel, UdpChannel};
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap, until_shutdown};
use nix::sys::socket::{setsockopt, sockopt};

use crate::fixtures::ANY_PORT;
use crate::support::{PATIENCE, block, eventually, patient_group, pattern, run};

fn serve(
    group: &EventLoopGroup,
    addr: &str,
    handler: impl AsyncFnOnce(UdpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> Server {
    run(ServerBootstrap::new(group, group)
        .child_handler(handler)
        .bind(addr))
    .unwrap()
}

async fn echo(socket: UdpChannel) -> io::Result<()> {
    let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
    pipeline
        .run(async |bytes, ctx| ctx.write(bytes).await)
        .await
}

/// It sees only what comes from `server`.
fn client(server: SocketAddr) -> UdpSocket {
    let socket = UdpSocket::bind(if server.is_ipv4() {
        ANY_PORT
    } else {
        "[::1]:0"
    })
    .unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.connect(server).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut buf = vec![0; 65_535];
    loop {
        match socket.recv(&mut buf) {
            // Closing a ring interrupts the thread that made it.
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            received => return buf[..received.unwrap()].into(),
        }
    }
}

fn ask(socket: &UdpSocket, line: &str) -> String {
    socket.send(format!("{line}\n").as_bytes()).unwrap();
    String::from_utf8(receive(socket))
        .unwrap()
        .trim_end()
        .into()
}

#[test]
fn every_worker_serves_and_each_peer_stays_on_one_in_order() {
    let group = patient_group(3);
    let server = serve(&group, ANY_PORT, async |socket| {
        let index = socket.event_loop().index();
        let pipeline = Pipeline::datagrams(socket, LinesCodec::new(80));
        pipeline
            .run(async |line, ctx| ctx.write(format!("{index} {line}")).await)
            .await
    });
    let clients = Vec::from_iter((0..100).map(|_| client(server.local_addr())));
    let loops = HashSet::<_>::from_iter(clients.iter().map(|client| {
        let index = ask(client, "").to_owned();
        (0..20).for_each(|number| _ = client.send(format!("{number}\n").as_bytes()).unwrap());
        (0..20).for_each(|number| {
            assert_eq!(receive(client), format!("{index} {number}\n").as_bytes())
        });
        index
    }));
    assert_eq!(loops.len(), 3);
    assert!(run(server.shutdown_gracefully()).is_clean());
    let counted = server.metrics().datagrams;
    assert_eq!(
        (counted.received, counted.sent, counted.dropped_incoming),
        (2100, 2100, 0)
    );
}

#[test]
fn a_wildcard_socket_tells_which_address_was_asked_and_replies_from_it() {
    let through_pipeline = async |socket| {
        let pipeline = Pipeline::datagrams(socket, LinesCodec::new(80));
        let later = async |_, ctx: &loopgroup::pipeline::Context<String>| {
            let (asked, handle) = (ctx.local_addr().unwrap().ip(), ctx.handle());
            loopgroup::task::spawn_local(async move {
                handle.write(asked.to_canonical().to_string()).await
            });
            Ok(())
        };
        pipeline.run(later).await
    };
    let raw = async |socket: UdpChannel| {
        while let Some(received) = until_shutdown(socket.recv_from_to(&mut [0; 8])).await {
            let (_, sender, asked) = received?;
            socket
                .send_from_to(asked.to_canonical().to_string().as_bytes(), asked, sender)
                .await?;
        }
        Ok(())
    };
    let group = patient_group(2);
    for (bound, last) in [("0.0.0.0:0", "127.0.0.3"), ("[::]:0", "::1")] {
        for server in [
            serve(&group, bound, through_pipeline),
            serve(&group, bound, raw),
        ] {
            for asked in ["127.0.0.1", "127.0.0.2", last] {
                let addr = SocketAddr::new(asked.parse().unwrap(), server.local_addr().port());
                assert_eq!(ask(&client(addr), "who"), asked);
            }
        }
    }
    assert!(run(group.shutdown_gracefully()).is_clean());
}

#[test]
fn a_batch_keeps_its_bounds_and_its_order_with_or_without_offload() {
    use nix::{libc, setsockopt_impl, sockopt_impl};
    // Linux refuses segmentation on a socket that sends no checksums.
    sockopt_impl!(
        NoChecksums,
        SetOnly,
        libc::SOL_SOCKET,
        libc::SO_NO_CHECK,
        bool
    );

    let sizes = [
        64, 64, 64, 10, 0, 64, 0, 0, 1200, 1200, 1201, 30_000, 30_000, 5, 5,
    ];
    for is_refused in [false, true] {
        let group = patient_group(1);
        let bootstrap = ServerBootstrap::new(&group, &group)
            .child_option(move |socket| Ok(setsockopt(socket, NoChecksums, &is_refused)?));
        let server = run(bootstrap.child_handler(echo).bind(ANY_PORT)).unwrap();
        let clients = [(); 2].map(|()| client(server.local_addr()));
        for _ in 0..3 {
            let held = block(&group.next());
            for client in &clients {
                sizes
                    .iter()
                    .for_each(|&size| _ = client.send(&pattern(size)).unwrap());
            }
            drop(held);
            for client in &clients {
                sizes
                    .iter()
                    .for_each(|&size| assert!(receive(client) == pattern(size), "{size}"));
            }
        }
        assert_eq!(server.metrics().datagrams.dropped_outgoing, 0);
    }
}

#[test]
fn datagrams_that_the_kernel_has_merged_are_taken_apart_and_their_replies_are_merged() {
    let group = patient_group(1);
    let client = client(
        serve(&group, ANY_PORT, async |socket| {
            let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
            pipeline
                .run(async |bytes, ctx| ctx.write(format!("{:04}", bytes.len())).await)
                .await
        })
        .local_addr(),
    );
    client.send(b"").unwrap();
    assert_eq!(receive(&client), b"0000");
    setsockopt(&client, sockopt::UdpGsoSegment, &100).unwrap();
    setsockopt(&client, sockopt::UdpGroSegment, &true).unwrap();
    client.send(&[0; 250]).unwrap();
    // Loopback merges nothing by itself, so these have left in one buffer.
    assert_eq!(receive(&client), b"010001000050");
}

#[test]
fn a_reply_that_is_too_long_or_refused_is_counted_and_the_rest_of_its_batch_goes_on() {
    let group = patient_group(1);
    let server = serve(&group, ANY_PORT, async |socket| {
        let pipeline = Pipeline::datagrams(socket, LinesCodec::new(80));
        let reply = async |line: String, ctx: &loopgroup::pipeline::Context<String>| match &*line {
            "long" => ctx.write("x".repeat(70_000)).await,
            "bad" => ctx.to(([127, 0, 0, 1], 0).into()).write(line).await,
            _ => ctx.write(line).await,
        };
        pipeline.run(reply).await
    });
    let (client, held) = (client(server.local_addr()), block(&group.next()));
    for line in ["a\n", "bad\n", "bad\n", "b\n", "long\n", "c\n"] {
        client.send(line.as_bytes()).unwrap();
    }
    drop(held);
    assert_eq!([(); 3].map(|()| receive(&client)), [b"a\n", b"b\n", b"c\n"]);
    run(server.shutdown_gracefully());
    let counted = server.metrics().datagrams;
    assert_eq!(
        (counted.sent, counted.dropped_outgoing, counted.errors),
        (3, 2, 1)
    );
}

#[test]
fn what_overflows_the_socket_is_counted() {
    let (group, info) = (patient_group(1), Arc::new(Mutex::new(None)));
    let keep = info.clone();
    let server = serve(&group, ANY_PORT, async move |socket| {
        SockRef::from(&socket).set_recv_buffer_size(4096)?;
        *keep.lock().unwrap() = Some(socket.info().clone());
        echo(socket).await
    });
    let client = client(server.local_addr());
    ask(&client, "ready");
    let held = block(&group.next());
    (0..100).for_each(|_| _ = client.send(&[0; 100]).unwrap());
    assert!(server.metrics().datagrams.dropped_incoming > 50);
    drop(held);
    run(server.shutdown_gracefully());
    let counted = server.metrics().datagrams;
    assert_eq!(counted.received + counted.dropped_incoming, 101);
    assert_eq!(
        info.lock().unwrap().as_ref().unwrap().datagram_metrics(),
        Some(counted)
    );
}

#[test]
fn a_drain_answers_all_that_has_reached_the_socket_and_frees_the_port() {
    let group = patient_group(1);
    let server = serve(&group, ANY_PORT, async |socket| {
        let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
        let slowly = async |bytes, ctx: &loopgroup::pipeline::Context<_>| {
            ctx.closing().await;
            loopgroup::task::yield_now().await;
            ctx.write(bytes).await
        };
        pipeline.run(slowly).await
    });
    let client = client(server.local_addr());
    client.send(&[0]).unwrap();
    eventually("one is in hand", || {
        server.metrics().datagrams.received == 1
    });
    let held = block(&group.next());
    (1..150).for_each(|number| _ = client.send(&[number]).unwrap());
    let shutdown = group.shutdown_gracefully();
    drop(held);
    (0..150).for_each(|number| assert_eq!(receive(&client), [number]));
    assert!(run(shutdown).is_clean());
    run(server.closed());
    UdpSocket::bind(server.local_addr()).unwrap();
}

#[test]
fn a_handler_that_returns_fails_or_panics_is_called_again_until_the_server_closes() {
    let group = patient_group(1);
    let server = serve(&group, ANY_PORT, async |socket| {
        let mut buf = [0; 16];
        while let Some(received) = until_shutdown(socket.recv_from(&mut buf)).await {
            let (len, sender) = received?;
            match &buf[..len] {
                b"panic" => panic!("as planned"),
                b"return" => break,
                b"fail" => return Err(ErrorKind::InvalidData.into()),
                bytes => socket.send_to(bytes, sender).await?,
            };
        }
        Ok(())
    });
    let client = client(server.local_addr());
    for fault in ["panic", "fail", "return", "panic"] {
        client.send(fault.as_bytes()).unwrap();
        assert_eq!(ask(&client, "there?"), "there?");
    }
    run(server.close());
    UdpSocket::bind(server.local_addr()).unwrap();
    assert_eq!(group.metrics().panics, 2);
}

#[test]
fn a_handler_that_outlasts_the_drain_is_reported() {
    let group = patient_group(2);
    let server = serve(&group, ANY_PORT, async |_socket| {
        std::future::pending().await
    });
    let report = run(server.shutdown_within(crate::support::ms(20)));
    assert!(
        !report.is_clean() && report.to_string().contains("UDP 127.0.0.1"),
        "{report}"
    );
    run(server.closed());
}

#[test]
fn a_port_is_shared_only_on_request_and_limits_on_connections_are_refused() {
    let group = patient_group(2);
    let bootstrap = ServerBootstrap::new(&group, &group).child_handler(echo);
    let taken = run(bootstrap.bind(ANY_PORT)).unwrap().local_addr();
    assert_eq!(
        run(bootstrap.bind(taken)).unwrap_err().kind(),
        ErrorKind::AddrInUse
    );
    run(bootstrap.clone().reuse_port(true).bind(taken)).unwrap();
    for (limited, name) in [
        (bootstrap.clone().max_connections(1), "max_connections"),
        (bootstrap.clone().accept_filter(|_| true), "accept_filter"),
    ] {
        let error = run(limited.bind(ANY_PORT)).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}
