//! Both sides of a WebSocket, on simulated hosts.

use std::future::pending;
use std::io::{self, ErrorKind};

use futures::future::try_join_all;
use loopgroup::net::{Channel, TcpChannel};
use loopgroup::pipeline::ChannelSet;
use loopgroup::sim::{self, Simulation};
use loopgroup::time::sleep;
use loopgroup::websocket::{Close, Message, WebSocket};
use loopgroup::{EventLoopGroup, ServerBootstrap, block_on};

use crate::fixtures::*;
use crate::support::PATIENCE;

/// Says 20 things, and hears those of all four members in their order. Then only pings keep it open.
async fn member(id: u8) -> io::Result<()> {
    let channel = TcpChannel::connect("server:80").await?;
    let (info, settings) = (channel.info().clone(), WebSocket::new().deflate(id < 2));
    let (pipeline, _) = settings.connect("ws://server/", channel).await?;
    sleep(secs(1)).await;
    for number in 0..20 {
        pipeline.handle().try_write([id, number].repeat(100))?;
    }
    let mut heard = [0; 4];
    let listen = pipeline.run(async |message, _| {
        let from = message.as_bytes()[0];
        let count = &mut heard[usize::from(from)];
        assert_eq!(message, Message::from([from, *count].repeat(100)));
        *count += 1;
        Ok(())
    });
    listen.await?;
    assert_eq!(heard, [20; 4]);
    assert_eq!(info.attributes().get::<Close>().unwrap().code, 1001);
    assert!(now() >= secs(200));
    Ok(())
}

fn room(sim: &mut Simulation) -> Outcome {
    sim.set_blocking_limit(PATIENCE);
    sim.set_record_contents(true);
    sim.add_host("server", || {
        let group = EventLoopGroup::builder().size(2).shutdown_pace(secs(5));
        let (group, room) = (group.build()?, ChannelSet::new());
        let join = async move |channel: TcpChannel| {
            let pipeline = WebSocket::new().deflate(true).accept(channel).await?;
            room.insert(pipeline.handle());
            let pass_on = pipeline.run(async |message, _| {
                assert_eq!(room.broadcast(message).await.queued, 4);
                Ok(())
            });
            pass_on.await
        };
        block_on(async {
            let bootstrap = ServerBootstrap::new(&group, &group).child_handler(join);
            let _server = bootstrap.bind("0.0.0.0:80").await?;
            sleep(secs(200)).await;
            assert!(group.shutdown_gracefully().await.is_clean());
            io::Result::Ok(())
        })
    });
    add_client(sim, "members", async || {
        try_join_all((0..4).map(member)).await.map(drop)
    });
    Ok(sim.run()?)
}

#[test]
fn a_room_on_two_loops_is_served_and_drained_with_the_same_bytes_in_each_run() {
    sim::check_determinism(0..5, room).unwrap();
}

#[test]
fn a_client_gives_up_a_frozen_server_even_if_its_ping_cannot_be_sent() {
    explore(0..1, |sim| {
        sim.set_time_limit(secs(200));
        sim.add_host("server", || {
            let freeze = async |channel: TcpChannel| {
                let _open = WebSocket::new().accept(channel).await?;
                pending().await
            };
            loopgroup::run(async |groups| {
                let bootstrap = groups.server().child_handler(freeze);
                bootstrap.bind("0.0.0.0:80").await
            })
        });
        add_client(sim, "client", async || {
            let channel = TcpChannel::connect("server:80").await?;
            let (pipeline, _) = WebSocket::new().connect("ws://server/", channel).await?;
            pipeline.handle().try_write(pattern(2 << 20))?;
            let error = pipeline.run(async |_, _| Ok(())).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    })
    .unwrap();
}
