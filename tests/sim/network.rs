//! Addresses, links and their faults. The conformance suite has what a healthy stream does.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use futures::{AsyncReadExt, AsyncWriteExt, join};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, TcpChannel, TcpListener, UdpChannel, resolve};
use loopgroup::pipeline::{Context, Pipeline};
use loopgroup::sim::{Link, Simulation};
use loopgroup::{block_on, task, time};

use crate::fixtures::*;

fn with_echo_server(
    sim: &mut Simulation,
    client: impl AsyncFn() -> io::Result<()> + Send + Sync + 'static,
) {
    sim.add_host("server", echo_server);
    add_client(sim, "client", client);
}

async fn connect_error(addr: &str) -> ErrorKind {
    TcpChannel::connect(addr).await.unwrap_err().kind()
}

#[test]
fn each_host_has_its_own_name_address_ports_and_loopback() {
    check(|sim| {
        with_echo_server(sim, async || {
            let channel = TcpChannel::connect("SERVER:7").await?;
            assert_eq!(channel.peer_addr().to_string(), "10.0.0.1:7");
            assert_eq!(channel.local_addr()?.ip().to_string(), "10.0.0.2");
            channel.set_nodelay(false)?;
            assert!(!channel.nodelay()? && channel.as_plain_tcp().is_none());
            assert_eq!(
                connect_error("localhost:7").await,
                ErrorKind::ConnectionRefused
            );
            assert_eq!(connect_error("nobody:7").await, ErrorKind::NotFound);
            assert_eq!(
                connect_error("10.0.0.9:7").await,
                ErrorKind::HostUnreachable
            );

            let _private = TcpListener::bind("127.0.0.1:7").await?;
            assert_eq!(
                connect_error("client:7").await,
                ErrorKind::ConnectionRefused
            );
            for (addr, kind) in [
                ("0.0.0.0:7", ErrorKind::AddrInUse),
                ("server:8", ErrorKind::AddrNotAvailable),
            ] {
                assert_eq!(TcpListener::bind(addr).await.unwrap_err().kind(), kind);
            }
            let both = TcpListener::bind("[::]:8").await?;
            let _near = TcpChannel::connect("client:8").await?;
            assert_eq!(both.accept().await?.1.ip().to_string(), "::ffff:10.0.0.2");
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    });
}

#[test]
fn delay_and_bandwidth_take_their_time() {
    check(|sim| {
        sim.set_default_link(Link::new().delay(ms(100)..=ms(100)));
        with_echo_server(sim, async || {
            let channel = connect().await?;
            ping(&channel).await?;
            assert_eq!(now().as_millis() / 10, 41);
            let (sent, mut received) = (pattern(50_000), vec![0; 50_000]);
            let (mut reader, mut writer) = (&channel, &channel);
            futures::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
            assert!(received == sent && now().as_secs() == 5);
            Ok(())
        });
        sim.set_link(
            "client",
            "server",
            Link::new().delay(ms(100)..=ms(100)).bandwidth(10_000),
        );
        Ok(sim.run_until_exit("client")?)
    });
}

#[test]
fn a_writer_waits_once_both_buffers_are_full_and_reads_come_in_pieces() {
    check(|sim| {
        sim.set_default_link(Link::new().buffer_size(1000).split_rate(0.5));
        add_client(sim, "host", async || {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            let mut near = TcpChannel::connect(listener.local_addr()?).await?;
            let (mut far, _) = listener.accept().await?;
            near.write_all(&pattern(2000)).await?;
            assert!(time::timeout(secs(1), near.write(b"x")).await.is_err());
            assert_eq!(near.info().queued_bytes(), Some(1000));
            let (mut sizes, mut left) = (BTreeSet::new(), 2000);
            while left > 0 {
                let len = far.read(&mut [0; 100]).await?;
                left -= len;
                sizes.insert(len);
            }
            assert!(sizes.len() > 3, "{sizes:?}");
            near.write_all(b"x").await
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_partition_holds_a_connection_up_and_loses_nothing() {
    for (from, to) in [("client", "server"), ("server", "client")] {
        check(|sim| {
            with_echo_server(sim, async || {
                let channel = connect().await?;
                time::sleep(secs(2)).await;
                ping(&channel).await?;
                assert_eq!(now().as_secs(), 601);
                Ok(())
            });
            sim.run_for(secs(1))?;
            sim.partition_one_way(&[from], &[to]);
            sim.run_for(secs(600))?;
            let has_arrived = sim.events().iter().any(|it| it.contains("reads"));
            assert_eq!(has_arrived, from == "server");
            sim.heal();
            Ok(sim.run_until_exit("client")?)
        });
    }
}

#[test]
fn a_partition_that_lasts_times_connects_and_data_out() {
    check(|sim| {
        with_echo_server(sim, async || {
            let channel = connect().await?;
            time::sleep(secs(2)).await;
            assert_eq!(
                (connect_error("server:7").await, now().as_secs()),
                (ErrorKind::TimedOut, 129)
            );
            let kind = ping(&channel).await.unwrap_err().kind();
            assert_eq!((kind, now().as_secs()), (ErrorKind::TimedOut, 129 + 900));
            Ok(())
        });
        sim.run_for(secs(1))?;
        sim.partition(&["client"], &["server"]);
        Ok(sim.run_until_exit("client")?)
    });
}

#[test]
fn connections_are_reset_by_the_script_or_by_chance_and_connects_are_refused() {
    check(|sim| {
        with_echo_server(sim, async || {
            let mut channel = connect().await?;
            assert_eq!(
                channel.read(&mut [0]).await.unwrap_err().kind(),
                ErrorKind::ConnectionReset
            );
            let mut outcomes = BTreeSet::new();
            for _ in 0..60 {
                let pinged = async { ping(&connect().await?).await };
                outcomes.insert(pinged.await.err().map(|error| error.kind()));
            }
            let expected = [
                None,
                Some(ErrorKind::ConnectionRefused),
                Some(ErrorKind::ConnectionReset),
            ];
            assert_eq!(outcomes, expected.into());
            Ok(())
        });
        sim.run_for(secs(1))?;
        sim.reset_connections("server", "client");
        sim.set_default_link(Link::new().refusal_rate(0.3).reset_rate(0.2));
        Ok(sim.run_until_exit("client")?)
    });
}

#[test]
fn a_full_backlog_makes_a_connect_wait() {
    check(|sim| {
        sim.add_host("server", || {
            loopgroup::run(async |groups| {
                let hold = async |_channel: TcpChannel| {
                    time::sleep(ms(2500)).await;
                    Ok(())
                };
                groups
                    .server()
                    .backlog(1)
                    .max_connections(1)
                    .child_handler(hold)
                    .bind("0.0.0.0:7")
                    .await
            })
        });
        add_client(sim, "client", async || {
            for second in [0, 0, 0, 3] {
                connect().await?;
                assert_eq!(now().as_secs(), second);
            }
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    });
}

/// The numbers that arrive of 0 to 199, which are sent at once.
fn datagrams_over(link: Link, is_cut: bool) -> Vec<u8> {
    let (mut sim, journal) = (Simulation::new(3), Journal::default());
    let arrived = journal.clone();
    sim.set_default_link(link);
    sim.add_host("receiver", move || -> io::Result<()> {
        block_on(async {
            let (socket, mut number) = (UdpChannel::bind("0.0.0.0:53").await?, [0]);
            loop {
                assert_eq!(
                    socket.recv_from(&mut number).await?.1.to_string(),
                    "10.0.0.2:54"
                );
                arrived.push(number[0]);
            }
        })
    });
    add_client(&mut sim, "sender", async || {
        let (socket, to) = (
            UdpChannel::bind("0.0.0.0:54").await?,
            resolve("receiver:53").await?[0],
        );
        for number in 0..200 {
            socket.send_to(&[number, 0xff], to).await?;
        }
        Ok(())
    });
    if is_cut {
        sim.partition(&["sender"], &["receiver"]);
    }
    sim.run_for(secs(1)).unwrap();
    sim.heal();
    sim.run_for(secs(1)).unwrap();
    journal
        .take()
        .iter()
        .map(|it| it.parse().unwrap())
        .collect()
}

#[test]
fn datagrams_are_reordered_lost_and_doubled_as_the_link_says() {
    let steady = Link::new().delay(ms(1)..=ms(1));
    assert!(datagrams_over(steady.clone(), false).into_iter().eq(0..200));
    let shuffled = datagrams_over(Link::new(), false);
    assert!(shuffled.len() == 200 && !shuffled.is_sorted());
    assert!((70..130).contains(&datagrams_over(steady.clone().loss_rate(0.5), false).len()));
    assert!((270..330).contains(&datagrams_over(steady.clone().duplicate_rate(0.5), false).len()));
    assert!(
        (10..20)
            .contains(&datagrams_over(steady.clone().bandwidth(1000).buffer_size(20), false).len())
    );
    assert_eq!(datagrams_over(steady, true), []);
}

#[test]
fn a_connected_datagram_socket_hears_only_its_peer_and_that_nothing_listens() {
    check(|sim| {
        add_client(sim, "host", async || {
            let bind = || UdpChannel::bind("127.0.0.1:0");
            let (near, far, stranger) = (bind().await?, bind().await?, bind().await?);
            let (here, there): (SocketAddr, _) = (near.local_addr()?, far.local_addr()?);
            near.connect(there).await?;
            stranger.send_to(b"stranger", here).await?;
            time::sleep(ms(1)).await;
            let mut buf = [0; 16];
            let (_, peeked) = join!(far.send_to(b"peer", here), near.peek_from(&mut buf));
            assert_eq!((peeked?, near.peer_addr()?), ((4, there), there));
            assert_eq!(near.recv(&mut buf).await?, 4);
            drop(far);
            near.send(b"anyone?").await?;
            assert_eq!(
                near.recv(&mut buf).await.unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
            Ok(())
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_peer_whose_answer_is_lost_in_a_crash_does_not_wait_for_ever() {
    // Between a SYN and its answer, and between data and its acknowledgement.
    for crash_at in [ms(160), ms(360)] {
        check(|sim| {
            sim.set_default_link(Link::new().delay(ms(100)..=ms(100)));
            with_echo_server(sim, async || {
                let pinged = async { ping(&connect().await?).await };
                assert_eq!(pinged.await.unwrap_err().kind(), ErrorKind::TimedOut);
                Ok(())
            });
            sim.run_for(crash_at)?;
            sim.crash("server");
            Ok(sim.run()?)
        });
    }
}

#[test]
fn a_datagram_pipeline_outlives_refusals_and_unknown_addresses() {
    check(|sim| {
        sim.add_host("server", || {
            block_on(async {
                time::sleep(secs(1)).await;
                let socket = UdpChannel::bind("0.0.0.0:53").await?;
                let echo = Pipeline::datagrams(socket, LinesCodec::new(80));
                echo.run(async |line, ctx| {
                    let nobody = ctx.to("192.0.2.1:53".parse().unwrap());
                    let lost = nobody.write_and_flush("lost").await;
                    assert_eq!(lost.unwrap_err().kind(), ErrorKind::HostUnreachable);
                    ctx.write(line).await
                })
                .await
            })
        });
        add_client(sim, "client", async || {
            let socket = UdpChannel::bind("0.0.0.0:0").await?;
            socket.connect("server:53").await?;
            let pipeline = Pipeline::datagrams(socket, LinesCodec::new(80));
            let handle = pipeline.handle();
            task::spawn_local(async move {
                while handle.write("hello").await.is_ok() {
                    time::sleep(ms(100)).await;
                }
            });
            let close = async |_, ctx: &Context<String>| ctx.write_and_close("bye");
            pipeline.run(close).await?;
            assert!(now() > secs(1));
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    });
}

/// Has a client connect to a server that does not read, and brings on `fault` at one second. Returns when
/// the client's `steps` fail, and how.
fn failure_after(
    fault: impl Fn(&mut Simulation),
    steps: impl AsyncFn(TcpChannel) -> io::Result<()> + Send + Sync + 'static,
) -> String {
    let (mut sim, journal) = (Simulation::new(1), Journal::default());
    sim.add_host("server", || {
        block_on(async {
            let listener = TcpListener::bind("0.0.0.0:7").await?;
            let (mut channel, _) = listener.accept().await?;
            channel.write_all(b"hello").await?;
            std::future::pending::<io::Result<()>>().await
        })
    });
    let told = journal.clone();
    add_client(&mut sim, "client", async move || {
        let error = steps(connect().await?).await.unwrap_err();
        told.push(format!("{:?} at {} s", error.kind(), now().as_secs()));
        Ok(())
    });
    sim.run_for(secs(1)).unwrap();
    fault(&mut sim);
    sim.run_until_exit("client").unwrap();
    journal.take().concat()
}

fn cut_off(sim: &mut Simulation) {
    sim.partition(&["client"], &["server"]);
}

#[test]
fn an_end_of_output_is_answered_or_times_out_as_data_is() {
    let half_close = async |mut channel: TcpChannel| {
        time::sleep(secs(2)).await;
        channel.close().await?;
        channel.read_to_end(&mut Vec::new()).await.map(drop)
    };
    let reboot = |sim: &mut Simulation| {
        sim.crash("server");
        sim.restart("server");
    };
    assert_eq!(failure_after(reboot, half_close), "ConnectionReset at 2 s");
    assert_eq!(failure_after(cut_off, half_close), "TimedOut at 902 s");
}

#[test]
fn a_writer_that_waits_for_a_window_times_out_in_a_partition() {
    let flood = async |mut channel: TcpChannel| channel.write_all(&pattern(1 << 20)).await;
    assert_eq!(failure_after(cut_off, flood), "TimedOut at 901 s");
}

#[test]
fn data_gets_its_whole_time_however_long_the_partition_has_lasted() {
    let write_late = async |mut channel: TcpChannel| {
        time::sleep(secs(2)).await;
        channel.read_exact(&mut [0; 5]).await?;
        time::sleep(secs(890)).await;
        ping(&channel).await
    };
    assert_eq!(failure_after(cut_off, write_late), "TimedOut at 1792 s");
}

#[test]
fn a_connect_has_one_deadline_whichever_way_is_cut() {
    check(|sim| {
        with_echo_server(sim, async || {
            let error = connect().await.unwrap_err();
            assert_eq!((error.kind(), now().as_secs()), (ErrorKind::TimedOut, 127));
            Ok(())
        });
        sim.partition_one_way(&["client"], &["server"]);
        sim.run_for(secs(120))?;
        sim.heal();
        sim.partition_one_way(&["server"], &["client"]);
        Ok(sim.run_until_exit("client")?)
    });
}

/// Has a server and a client run these steps on one connection, and cuts the given way at one second.
fn add_pair_and_cut(
    sim: &mut Simulation,
    server: impl AsyncFn(TcpChannel) -> io::Result<()> + Send + Sync + 'static,
    client: impl AsyncFn(TcpChannel) -> io::Result<()> + Send + Sync + 'static,
    (from, to): (&str, &str),
) -> Outcome {
    add_client(sim, "server", async move || {
        server(TcpListener::bind("0.0.0.0:7").await?.accept().await?.0).await
    });
    add_client(sim, "client", async move || {
        time::sleep(ms(10)).await;
        client(connect().await?).await
    });
    sim.run_for(secs(1))?;
    sim.partition_one_way(&[from], &[to]);
    Ok(())
}

#[test]
fn a_short_partition_does_not_reset_what_a_closed_socket_has_left_to_send() {
    let server = async |mut channel: TcpChannel| {
        channel.write_all(&pattern(100_000)).await?;
        channel.read_exact(&mut [0]).await
    };
    let client = async |mut channel: TcpChannel| {
        time::sleep(secs(2)).await;
        channel.write_all(b"x").await?;
        time::sleep(secs(9)).await;
        assert_eq!(channel.read_to_end(&mut Vec::new()).await?, 100_000);
        Ok(())
    };
    check(|sim| {
        add_pair_and_cut(sim, server, client, ("server", "client"))?;
        sim.run_for(secs(2))?;
        cut_off(sim);
        sim.run_for(secs(1))?;
        sim.heal();
        Ok(sim.run()?)
    });
}

#[test]
fn each_end_times_out_by_its_own_data() {
    let write_at = |seconds| {
        async move |mut channel: TcpChannel| {
            time::sleep(secs(seconds)).await;
            channel.write_all(b"x").await?;
            let error = channel.read_to_end(&mut Vec::new()).await.unwrap_err();
            assert_eq!(
                (error.kind(), now().as_secs()),
                (ErrorKind::TimedOut, seconds + 900)
            );
            time::sleep(secs(1000)).await;
            Ok(())
        }
    };
    check(|sim| {
        add_pair_and_cut(sim, write_at(600), write_at(2), ("client", "server"))?;
        Ok(sim.run()?)
    });
}

#[test]
fn bind_finds_a_common_port_when_one_address_has_few_free() {
    check(|sim| {
        add_client(sim, "host", async || {
            let mut held = Vec::new();
            for port in 32_768..32_868 {
                held.push(TcpListener::bind(format!("127.0.0.1:{port}")).await?);
            }
            let group = loopgroup::EventLoopGroup::new(1)?;
            let wanted: [SocketAddr; 2] =
                ["10.0.0.1:0", "127.0.0.1:0"].map(|it| it.parse().unwrap());
            let server = loopgroup::ServerBootstrap::new(&group, &group)
                .child_handler(async |_: TcpChannel| Ok(()))
                .bind(wanted)
                .await?;
            let expected = wanted.map(|it| SocketAddr::new(it.ip(), server.local_addr().port()));
            assert_eq!(server.local_addrs(), expected);
            Ok(())
        });
        Ok(sim.run_until_exit("host")?)
    });
}
