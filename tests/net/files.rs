//! Sending files.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::sync::Arc;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::{BoxChannel, Channel, FileRegion, TcpChannel, Throttled, send_file};
use loopgroup::task::spawn_local;

use crate::fixtures::*;
use crate::support::{isolated, run};

const LEN: usize = 24 << 20;
/// Whether the channel is plain TCP, and whether the loop may block.
const WAYS: [(bool, bool); 4] = [(true, false), (true, true), (false, false), (false, true)];

fn file_of(len: usize) -> Arc<File> {
    let folder = Scratch::new();
    fs::write(folder.file("data"), pattern(len)).unwrap();
    let opened = File::options()
        .read(true)
        .write(true)
        .open(folder.file("data"));
    opened.unwrap().into()
}

async fn prepare(
    (is_plain, on_loop): (bool, bool),
    region: FileRegion,
) -> (BoxChannel, TcpChannel, FileRegion) {
    let (near, far) = tcp_pair(ANY_PORT).await;
    let near = match is_plain {
        true => BoxChannel::new(near),
        false => BoxChannel::new(
            Throttled::new(near).write_limit(loopgroup::net::RateLimit::new(u64::MAX)),
        ),
    };
    (
        near,
        far,
        if on_loop {
            region.read_on_loop()
        } else {
            region
        },
    )
}

#[test]
fn a_range_arrives_between_what_is_written_around_it_with_no_copy_where_that_can_be() {
    let (file, whole) = (file_of(LEN), pattern(LEN));
    run(async {
        for (way, range) in WAYS
            .into_iter()
            .flat_map(|way| [(way, 3..LEN - 1), (way, 7..8), (way, 9..9)])
        {
            let region = FileRegion::new(file.clone(), range.start as u64..range.end as u64);
            let (mut near, far, region) = prepare(way, region).await;
            let (before, received) = (
                this_loop().metrics().zero_copy_bytes,
                spawn_local(rest(far)),
            );
            near.write_all(b"head").await.unwrap();
            send_file(&mut near, region).await.unwrap();
            near.write_all(b"tail").await.unwrap();
            drop(near);
            assert!(received.await.unwrap() == [b"head", &whole[range.clone()], b"tail"].concat());
            let uncopied = this_loop().metrics().zero_copy_bytes - before;
            assert_eq!(uncopied as usize, range.len() * usize::from(way.0));
        }
    });
}

#[test]
fn the_file_is_read_on_the_loop_only_if_that_is_allowed() {
    /// The bytes that this thread has read from files, by any call.
    fn read_here() -> usize {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    let file = file_of(1 << 20);
    run(async {
        for way in WAYS {
            let (mut near, far, region) =
                prepare(way, FileRegion::new(file.clone(), 0..1 << 20)).await;
            let reader = std::thread::spawn(|| futures::executor::block_on(rest(far)).len());
            let before = read_here();
            send_file(&mut near, region).await.unwrap();
            assert_eq!(read_here() - before >= 1 << 20, way.1, "{way:?}");
            drop(near);
            until(|| reader.is_finished()).await;
        }
    });
}

#[test]
fn a_stalled_peer_causes_no_spin_and_a_file_that_shrinks_is_an_error() {
    run(async {
        for way in WAYS {
            let file = file_of(LEN);
            let (mut near, far, region) =
                prepare(way, FileRegion::new(file.clone(), 0..LEN as u64)).await;
            let sent = spawn_local(async move { send_file(&mut near, region).await });
            until_quiet(&this_loop()).await;
            file.set_len(LEN as u64 - 5).unwrap();
            let read = futures::io::copy(far, &mut futures::io::sink()).await;
            assert_fails(read, ErrorKind::ConnectionReset, &[]);
            assert_fails(
                sent.await.unwrap(),
                ErrorKind::UnexpectedEof,
                &["5 bytes before"],
            );
        }
    });
}

#[test]
fn a_peer_that_leaves_gives_an_error_and_no_sigpipe() {
    isolated(&[], || {
        let raised = Arc::new(std::sync::atomic::AtomicBool::new(false));
        signal_hook::flag::register(signal_hook::consts::SIGPIPE, raised.clone()).unwrap();
        let region = FileRegion::new(file_of(LEN), 0..LEN as u64);
        run(async {
            for way in WAYS {
                let (mut near, mut far, region) = prepare(way, region.clone()).await;
                spawn_local(async move {
                    far.read_exact(&mut [0; 9]).await.unwrap();
                    far.info().abort();
                });
                // The first error is the reset, and only the second is EPIPE.
                while near.write_all(&[0; 8192]).await.is_ok() {}
                assert_fails(
                    send_file(&mut near, region).await,
                    ErrorKind::BrokenPipe,
                    &[],
                );
            }
        });
        assert!(!raised.load(std::sync::atomic::Ordering::Relaxed));
    });
}

#[test]
fn a_reversed_range_and_a_directory_are_errors() {
    run(async {
        let (mut near, _far) = tcp_pair(ANY_PORT).await;
        let reversed = FileRegion::new(file_of(9), std::ops::Range { start: 2, end: 1 });
        assert_fails(
            send_file(&mut near, reversed).await,
            ErrorKind::InvalidInput,
            &["2..1"],
        );
        let directory = FileRegion::new(File::open("/").unwrap(), 0..1);
        assert_fails(
            send_file(&mut near, directory).await,
            ErrorKind::IsADirectory,
            &[],
        );
    });
}
