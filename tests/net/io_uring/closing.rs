//! What becomes of buffered bytes when a channel or its loop ends.

use loopgroup::net::{Channel, close_gracefully};

use super::*;

#[test]
fn a_write_arrives_though_its_channel_is_dropped_or_its_loop_ends_at_once() {
    on_rings(|| {
        let write = || async {
            let (mut channel, peer) = armed_pair().await;
            channel.write_all(b"last words").await.unwrap();
            (channel, peer)
        };
        run(async {
            let (channel, peer) = write().await;
            drop(channel);
            next_turn().await;
            assert_eq!(read_all(peer).unwrap(), b"last words");
        });

        let (_outlives_its_loop, mut peer) = run(write());
        peer.read_exact(&mut [0; 10]).unwrap();

        let group = group("writer", 1);
        let peer = run(group.spawn(async move { write().await.1 })).unwrap();
        run(group.shutdown_gracefully());
        assert_eq!(read_all(peer).unwrap(), b"last words");
    });
}

#[test]
fn output_that_a_dropped_channel_leaves_in_a_full_socket_is_sent_when_the_peer_reads() {
    on_rings(|| {
        run(async {
            let (channel, peer) = armed_pair().await;
            let written = fill(&channel).await;
            drop(channel);
            next_turn().await;
            let read = task::spawn_blocking(|| read_all(peer)).await.unwrap();
            assert!(read.unwrap() == pattern(written));
        })
    });
}

#[test]
fn a_dropped_channel_with_output_left_reads_a_peer_that_writes_first() {
    on_rings(|| {
        run(async {
            let (channel, mut peer) = armed_pair().await;
            let written = fill(&channel).await;
            drop(channel);
            let read = task::spawn_blocking(move || {
                peer.write_all(&pattern(8 << 20)).unwrap();
                read_all(peer)
            });
            assert!(read.await.unwrap().unwrap() == pattern(written));
        })
    });
}

#[test]
fn a_loop_that_ends_resets_a_peer_that_never_reads_and_frees_the_descriptor() {
    on_rings(|| {
        let before = descriptors();
        let peer = run(async {
            let (channel, peer) = armed_pair().await;
            fill(&channel).await;
            peer
        });
        assert_eq!(descriptors(), before + 1);
        assert_fails(read_all(peer), ErrorKind::ConnectionReset, &[]);
    });
}

#[test]
fn a_shutdown_that_gives_up_output_is_not_clean() {
    on_rings(|| {
        let group = group("writer", 1);
        let _peer = run(group.spawn(async {
            let (channel, peer) = armed_pair().await;
            fill(&channel).await;
            peer
        }));
        let report = run(group.shutdown_within(Duration::from_millis(50)));
        assert!(!report.is_clean());
        assert!(report.to_string().contains("unflushed output"), "{report}");
    });
}

#[test]
fn a_drain_waits_for_the_output_of_a_dropped_channel() {
    on_rings(|| {
        let group = group("writer", 1);
        let (written, peer) = run(group.spawn(async {
            let (channel, peer) = armed_pair().await;
            (fill(&channel).await, peer)
        }))
        .unwrap();
        let shutdown = group.shutdown_gracefully();
        // Longer than a loop that has stopped would wait.
        thread::sleep(Duration::from_millis(1500));
        assert!(read_all(peer).unwrap() == pattern(written));
        assert!(run(shutdown).is_clean());
    });
}

#[test]
fn a_dropped_write_half_sends_its_output_and_then_eof_and_takes_no_more() {
    on_rings(|| {
        run(async {
            let (channel, peer) = armed_pair().await;
            let written = fill(&channel).await;
            let (reader, writer) = channel.into_split();
            drop(writer);
            assert_fails(
                reader.channel().try_write(b"late"),
                ErrorKind::BrokenPipe,
                &[],
            );
            let read = task::spawn_blocking(|| read_all(peer)).await.unwrap();
            assert!(read.unwrap() == pattern(written));
        })
    });
}

#[test]
fn a_graceful_close_with_output_left_reads_a_peer_that_writes_first_and_gives_up_on_a_stalled_one()
{
    on_rings(|| {
        run(async {
            let (channel, mut peer) = armed_pair().await;
            let written = fill(&channel).await;
            let read = task::spawn_blocking(move || {
                peer.write_all(&pattern(4 << 20)).unwrap();
                read_all(peer)
            });
            close_gracefully(channel).await.unwrap();
            assert!(read.await.unwrap().unwrap() == pattern(written));

            let (channel, _stalled) = armed_pair().await;
            fill(&channel).await;
            loopgroup::time::pause();
            assert_fails(close_gracefully(channel).await, ErrorKind::TimedOut, &[]);
        })
    });
}

#[test]
fn a_channel_dropped_with_input_that_was_read_ahead_delivers_its_reply() {
    on_rings(|| {
        run(async {
            let (channel, mut peer) = armed_pair().await;
            peer.write_all(b"unread").unwrap();
            channel.readable().await.unwrap();
            channel.try_write(b"reply").unwrap();
            drop(channel);
            assert_eq!(read_all(peer).unwrap(), b"reply");
        })
    });
}

#[test]
fn a_channel_dropped_while_receiving_closes_and_leaves_nothing_to_the_next_in_its_place() {
    on_rings(|| {
        run(async {
            let (quiet, peer) = armed_pair().await;
            drop(quiet);
            next_turn().await;
            assert_eq!(read_all(peer).unwrap(), b"");

            let listener = TcpListener::bind(ANY_PORT).await.unwrap();
            let mut new_peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (old, mut old_peer) = armed_pair().await;
            old_peer.write_all(b"for the old").unwrap();
            drop(old);
            let mut new = listener.accept().await.unwrap().0;
            next_turn().await;
            new_peer.write_all(b"for the new").unwrap();
            assert_reads(&mut new, b"for the new").await;
        })
    });
}

#[test]
fn output_that_is_given_up_while_receiving_ends_in_a_reset_without_another_turn() {
    on_rings(|| {
        run(async {
            let (mut channel, peer) = armed_pair().await;
            // The system takes more than the peer has room for, and queues EOF behind it.
            let socket = SockRef::from(&channel);
            socket.set_send_buffer_size(1 << 20).unwrap();
            assert!(channel.try_write(&pattern(4 << 20)).unwrap() > 256 << 10);
            channel.close().await.unwrap();
            channel.info().abort();
            drop(channel);
            let read = read_all(peer).map(|bytes| bytes.len());
            assert_fails(read, ErrorKind::ConnectionReset, &[]);
        })
    });
}
