//! Hosts give out ephemeral ports as Linux does.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use futures::future::try_join_all;
use loopgroup::Bootstrap;
use loopgroup::net::{TcpChannel, TcpListener, UdpChannel};
use loopgroup::sim::Simulation;

use crate::fixtures::*;
use crate::support::PATIENCE;

fn port_of(channel: &TcpChannel) -> u16 {
    channel.local_addr().unwrap().port()
}

#[test]
fn connections_to_one_peer_use_every_port_once_and_leave_other_peers_theirs() {
    let mut sim = Simulation::new(1);
    sim.set_blocking_limit(PATIENCE);
    add_client(&mut sim, "host", async || {
        let _listeners =
            try_join_all(["host:1", "host:2", "host:40000"].map(TcpListener::bind)).await?;
        let mut channels =
            try_join_all((0..28_231).map(|_| TcpChannel::connect("10.0.0.1:1"))).await?;
        let ports = BTreeSet::from_iter(channels.iter().map(port_of));
        assert!(
            ports
                .into_iter()
                .eq((32768..=60999).filter(|port| *port != 40000))
        );

        let error = TcpChannel::connect("host:1").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrNotAvailable);
        assert_says(error, &["no port left in 32768-60999"]);
        let error = TcpListener::bind("host:0").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        UdpChannel::bind("host:0").await?;

        // A port is free for a listener only when its last connection has gone.
        let other = TcpChannel::connect("host:2").await?;
        let shared = port_of(&other);
        channels.retain(|channel| port_of(channel) != shared);
        assert!(TcpListener::bind("host:0").await.is_err());
        assert_eq!(port_of(&TcpChannel::connect("host:1").await?), shared);
        drop(other);
        assert_eq!(
            TcpListener::bind("host:0").await?.local_addr()?.port(),
            shared
        );
        Ok(())
    });
    sim.run().unwrap();
}

#[test]
fn a_chosen_port_is_taken_until_its_channel_or_its_process_ends() {
    check(|sim| {
        sim.add_host("server", echo_server);
        let journal = Journal::default();
        let lives = journal.clone();
        add_client(sim, "client", async move || {
            let client = Bootstrap::new().local_addr(([0, 0, 0, 0], 5000).into());
            let first = client.connect("server:7").await?;
            let second = client.connect("server:7").await;
            assert_eq!(second.unwrap_err().kind(), ErrorKind::AddrInUse);
            drop(first);
            let _third = client.connect("server:7").await?;
            lives.push("connected");
            std::future::pending::<io::Result<()>>().await
        });
        for end in [Simulation::crash, Simulation::kill, Simulation::crash] {
            sim.run_for(secs(1))?;
            assert_eq!(journal.take(), ["connected"]);
            end(sim, "client");
            sim.restart("client");
        }
        Ok(sim.run_for(secs(1))?)
    });
}
