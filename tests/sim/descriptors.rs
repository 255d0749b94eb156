//! A simulated socket has no descriptor until the program asks for one.

use std::io;
use std::net::SocketAddr;

use futures::future::try_join_all;
use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use loopgroup::codec::LinesCodec;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{TcpChannel, TcpListener, UdpChannel};
use loopgroup::pipeline::{ChannelSet, Pipeline};
use loopgroup::sim::Simulation;
use loopgroup::{Bootstrap, block_on};

use crate::fixtures::*;
use crate::support::{PATIENCE, descriptors, isolated};

const MEMBERS: usize = 2000;

/// Says "all here" to all, once all have spoken. It has a UDP server too.
fn room() -> io::Result<()> {
    loopgroup::run(async |groups| {
        let room = ChannelSet::<String>::new();
        let serve = async move |channel: TcpChannel| {
            channel.set_nodelay(false)?;
            let pipeline = Pipeline::new(channel).codec(LinesCodec::new(64));
            let joined = pipeline.run(async |_: String, ctx| {
                if room.insert(ctx.handle()) && room.len() == MEMBERS {
                    room.broadcast("all here").await;
                }
                Ok(())
            });
            joined.await
        };
        let hold = async |_socket: UdpChannel| {
            loopgroup::shutting_down().await;
            Ok(())
        };
        let datagrams = groups.server().child_handler(hold);
        datagrams.bind("0.0.0.0:7").await?;
        groups.server().child_handler(serve).bind("0.0.0.0:7").await
    })
}

#[test]
fn thousands_of_sockets_take_no_descriptor() {
    isolated(&[], || {
        let (mut sim, before) = (Simulation::new(1), descriptors());
        sim.set_blocking_limit(PATIENCE);
        sim.add_host("server", room);
        add_client(&mut sim, "client", async move || {
            let any = SocketAddr::from(([0, 0, 0, 0], 0));
            let _bound = (TcpListener::bind(any).await?, UdpChannel::bind(any).await?);
            let join = async |_| {
                let (mut channel, mut line) = (connect().await?, String::new());
                channel.write_all(b"hello\n").await?;
                BufReader::with_capacity(64, &channel)
                    .read_line(&mut line)
                    .await?;
                assert_eq!(line, "all here\n");
                io::Result::Ok(channel)
            };
            let _members = try_join_all((0..MEMBERS).map(join)).await?;
            assert_eq!(descriptors(), before);
            Ok(())
        });
        sim.run_until_exit("client").unwrap();
        sim.terminate("server");
        sim.run().unwrap();
    });
}

#[test]
fn a_descriptor_that_is_asked_for_has_the_options_so_far_and_closes_with_its_channel() {
    isolated(&[], || {
        let (mut sim, before) = (Simulation::new(1), descriptors());
        sim.add_host("host", move || {
            block_on(async {
                let listener = TcpListener::bind("127.0.0.1:0").await?;
                let client = Bootstrap::new().option(|socket| socket.set_ttl_v4(7));
                let near = client.connect(listener.local_addr()?).await?;
                let (far, _) = listener.accept().await?;
                assert_eq!(descriptors(), before + 1);
                assert!(near.nodelay()? && SockRef::from(&near).ttl_v4()? == 7);

                far.set_nodelay(false)?;
                assert_eq!(descriptors(), before + 1);
                assert!(!far.nodelay()? && SockRef::from(&far).keepalive()?);
                far.set_nodelay(true)?;
                assert!(far.nodelay()?);
                drop((near, far));
                assert_eq!(descriptors(), before);
                io::Result::Ok(())
            })
        });
        sim.run().unwrap();
    });
}

#[test]
fn a_child_option_has_its_effect() {
    check(|sim| {
        sim.add_host("server", || {
            loopgroup::run(async |groups| {
                let greet = async |mut channel: TcpChannel| {
                    channel.read_exact(&mut [0]).await?;
                    channel.write_all(b"hello").await
                };
                let server = groups.server().child_handler(greet);
                let server = server.child_option(|socket| socket.set_linger(Some(secs(0))));
                server.bind("0.0.0.0:7").await
            })
        });
        add_client(sim, "client", async || {
            let mut channel = connect().await?;
            channel.write_all(b"?").await?;
            let read = futures::io::copy(&channel, &mut futures::io::sink()).await;
            assert_eq!(read.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    });
}
