//! How long a dropped channel's socket is kept, and what that counts against.

use std::future::pending;
use std::io::{self, ErrorKind};

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::{CloseReason, TcpChannel};
use loopgroup::sim::Simulation;
use loopgroup::time::sleep;

use crate::fixtures::*;

/// A server for one connection at a time, which ends once it has closed one for `reason`. The journal
/// gets the second of that.
fn add_server(sim: &mut Simulation, reply: usize, reason: CloseReason) -> Journal {
    let journal = Journal::default();
    let notes = journal.clone();
    sim.add_host("server", move || {
        loopgroup::run(async |groups| {
            let handler = async move |mut channel: TcpChannel| {
                sleep(ms(100)).await;
                channel.write_all(&pattern(reply)).await
            };
            let bootstrap = groups.server().max_connections(1).child_handler(handler);
            let server = bootstrap.bind("0.0.0.0:7").await?;
            while server.metrics().closes(reason) == 0 {
                assert!(server.metrics().accepted <= 1);
                sleep(ms(100)).await;
            }
            notes.push(now().as_secs());
            groups.stop();
            io::Result::Ok(())
        })
    });
    journal
}

#[test]
fn a_peer_that_has_the_whole_reply_and_goes_on_sending_keeps_its_place_for_two_seconds() {
    check(|sim| {
        let journal = add_server(sim, 100, CloseReason::Finished);
        add_client(sim, "client", async || {
            let mut channel = connect().await?;
            let _waiting = connect().await?;
            while channel.write_all(b"more").await.is_ok() {
                sleep(ms(20)).await;
            }
            Ok(())
        });
        sim.run()?;
        assert_eq!(journal.take(), ["2"]);
        Ok(())
    });
}

#[test]
fn a_peer_that_has_the_whole_reply_and_never_closes_is_not_waited_for() {
    check(|sim| {
        let journal = add_server(sim, 100, CloseReason::Finished);
        add_client(sim, "client", async || {
            let _open = connect().await?;
            pending().await
        });
        sim.run_until_exit("server")?;
        assert_eq!(journal.take(), ["0"]);
        Ok(())
    });
}

#[test]
fn a_handlers_error_resets_behind_its_output_unless_it_had_closed() {
    for (closes, end) in [(false, Err(ErrorKind::ConnectionReset)), (true, Ok(0))] {
        check(|sim| {
            sim.add_host("server", move || {
                let handler = async move |mut channel: TcpChannel| {
                    channel.write_all(b"all").await?;
                    if closes {
                        channel.close().await?;
                    }
                    Err(io::Error::other("cannot log the request"))
                };
                loopgroup::run(async |groups| {
                    let bootstrap = groups.server().child_handler(handler);
                    bootstrap.bind("0.0.0.0:7").await
                })
            });
            add_client(sim, "client", async move || {
                let mut channel = connect().await?;
                channel.read_exact(&mut [0; 3]).await?;
                assert_eq!(channel.read(&mut [0]).await.map_err(|it| it.kind()), end);
                Ok(())
            });
            Ok(sim.run_until_exit("client")?)
        });
    }
}
