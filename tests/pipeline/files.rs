//! Files among a pipeline's messages.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use loopgroup::codec::LinesCodec;
use loopgroup::net::FileRegion;
use loopgroup::pipeline::{Context, Pipeline};

use crate::batching::batches;
use crate::fixtures::*;

const LEN: usize = 20 * MIB;

/// A part of a file that holds [`pattern`].
fn region(range: Range<usize>) -> FileRegion {
    static FILE: LazyLock<Arc<File>> = LazyLock::new(|| {
        let path = std::env::temp_dir().join(format!("loopgroup-pipeline-{}", std::process::id()));
        fs::write(&path, pattern(LEN)).unwrap();
        let file = File::open(&path).unwrap();
        fs::remove_file(path).map(|()| file.into()).unwrap()
    });
    FileRegion::new(FILE.clone(), range.start as u64..range.end as u64)
}

/// Writes a line, two files and a line, without waiting for any.
async fn sandwich(line: String, ctx: &Context<String>) -> std::io::Result<()> {
    let (first, second) = (
        ctx.write_file(region(1..LEN)),
        ctx.write_file(region(65..68)),
    );
    let empty = ctx.write_file(region(0..0));
    futures::try_join!(ctx.write(&line), first, empty, second, ctx.write("end")).map(drop)
}

fn sandwiched() -> Vec<u8> {
    [b"go\n", &pattern(LEN)[1..], b"ABCend\n"].concat()
}

#[test]
fn files_keep_their_places_among_messages_and_behind_what_a_stage_held() {
    let (mut channel, _) =
        start(async |stream, _| lines(stream).outbound(batches(",")).run(sandwich).await);
    channel.stall();
    channel.push("go\n");
    channel.resume();
    assert!(channel.take() == sandwiched());
}

#[test]
fn over_tcp_they_are_not_copied_and_a_drain_waits_for_them() {
    let (group, server) = serve(1, async |channel| lines(channel).run(sandwich).await);
    let mut client = Client::connect(server.local_addr());
    assert_eq!(client.ask("go"), "go");
    drop(group.shutdown_gracefully());
    assert!(client.rest() == sandwiched()[3..]);
    assert_eq!(group.metrics().zero_copy_bytes as usize, LEN + 2);
    stop(&group);
}

#[test]
fn a_peer_that_takes_none_of_a_file_meets_the_stall_timeout() {
    let (mut channel, _) = start(async |stream, _| {
        let send = async |_, ctx: &Context<String>| ctx.write_file(region(0..LEN)).await;
        lines(stream).write_stall_timeout(secs(5)).run(send).await
    });
    channel.stall();
    channel.push("go\n");
    channel.advance(secs(5));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn a_wait_for_a_blocking_thread_is_no_stall() {
    crate::support::isolated(&[("BLOCKING_MAX_THREADS", "1")], || {
        let (group, server) = serve(1, async |channel| {
            let limit = std::time::Duration::from_millis(50);
            let send = async |_, ctx: &Context<String>| {
                loopgroup::task::spawn_blocking(move || std::thread::sleep(limit * 5));
                ctx.write_file(region(65..68)).await?;
                ctx.write("").await
            };
            lines(channel).write_stall_timeout(limit).run(send).await
        });
        assert_eq!(Client::connect(server.local_addr()).ask("go"), "ABC");
        stop(&group);
    });
}

#[test]
fn a_file_that_ends_early_ends_the_connection_even_if_the_error_is_ignored() {
    let (mut channel, _) = start(async |stream, _| {
        let send = async |_, ctx: &Context<String>| {
            assert!(ctx.write_file(region(LEN - 1..LEN + 1)).await.is_err());
            ctx.write("never").await
        };
        lines(stream).run(send).await
    });
    channel.push("go\n");
    assert_eq!(failure(&mut channel).kind(), ErrorKind::UnexpectedEof);
    assert_eq!(channel.take().len(), 1);
    assert!(channel.is_aborted());
}

#[test]
fn a_datagram_pipeline_refuses_a_file() {
    let (mut channel, log) = start(async |socket, log| {
        let send = async |_, ctx: &Context<String>| {
            log.push(ctx.write_file(region(0..1)).await.unwrap_err().to_string());
            Ok(())
        };
        Pipeline::datagrams(socket, LinesCodec::new(9))
            .run(send)
            .await
    });
    channel.push_datagram("go\n", ([127, 0, 0, 1], 1).into());
    assert_eq!(
        log.take(),
        ["only a pipeline over a stream can write a file"]
    );
}
