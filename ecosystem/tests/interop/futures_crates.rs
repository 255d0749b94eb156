//! Crates of the `futures` ecosystem, which need no adapter.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use async_compression::futures::{bufread::GzipDecoder, write::GzipEncoder};
use asynchronous_codec::{Framed, LinesCodec};
use futures::future::{join_all, try_join_all};
use futures::io::{BufReader, copy};
use futures::stream::FuturesUnordered;
use futures::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt, SinkExt, StreamExt, join, select,
};
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{EventLoopGroup, time};

use crate::fixtures::*;
use crate::support::run;

async fn echo(stream: impl AsyncRead + AsyncWrite) {
    let (input, mut output) = stream.split();
    copy(input, &mut output).await.unwrap();
    output.close().await.unwrap();
}

async fn exchange(stream: impl AsyncRead + AsyncWrite, bytes: &[u8]) -> Vec<u8> {
    let (input, mut output) = stream.split();
    let send = async {
        output.write_all(bytes).await.unwrap();
        output.close().await.unwrap();
    };
    join!(send, read_rest(input)).1
}

#[test]
fn split_and_copy_move_more_than_the_sockets_hold() {
    run(async {
        let ((client, server), sent) = (pair().await, pattern(8 << 20));
        assert!(join!(echo(server), exchange(client, &sent)).1 == sent);
    });
}

#[test]
fn asynchronous_codec_frames_a_channel() {
    run(async {
        let (client, server) = pair().await;
        spawn_local(echo(server));
        let mut lines = Framed::new(client, LinesCodec);
        for line in ["one\n", "two\n"] {
            lines.send(line.to_owned()).await.unwrap();
            assert_eq!(lines.next().await.unwrap().unwrap(), line);
        }
    });
}

#[test]
fn async_compression_streams_over_a_channel() {
    run(async {
        let ((client, server), sent) = (pair().await, pattern(200_000));
        let compress = async {
            let mut encoder = GzipEncoder::new(client);
            encoder.write_all(&sent).await.unwrap();
            encoder.close().await.unwrap();
        };
        assert!(
            join!(
                compress,
                read_rest(GzipDecoder::new(BufReader::new(server)))
            )
            .1 == sent
        );
    });
}

#[test]
fn yamux_multiplexes_a_channel() {
    use yamux::{Config, Connection, Mode};
    run(async {
        let (client, server) = pair().await;
        let mut client = Connection::new(client, Config::default(), Mode::Client);
        let mut streams = Vec::new();
        for _ in 0..4 {
            streams.push(poll_fn(|cx| client.poll_new_outbound(cx)).await.unwrap());
        }
        for mut end in [
            client,
            Connection::new(server, Config::default(), Mode::Server),
        ] {
            spawn_local(async move {
                while let Some(Ok(stream)) = poll_fn(|cx| end.poll_next_inbound(cx)).await {
                    spawn_local(echo(stream));
                }
            });
        }
        let sent = pattern(400_000);
        let echoes = join_all(streams.into_iter().map(|stream| exchange(stream, &sent))).await;
        assert!(echoes.iter().all(|echo| *echo == sent));
    });
}

#[test]
fn async_channel_and_async_lock_work_across_loops() {
    run(async {
        let group = EventLoopGroup::new(3).unwrap();
        let (sender, receiver) = async_channel::bounded(1);
        let total = Arc::new(async_lock::Mutex::new(0));
        let adders = group.loops().iter().map(|event_loop| {
            let (receiver, total) = (receiver.clone(), total.clone());
            event_loop.spawn(async move {
                while let Ok(number) = receiver.recv().await {
                    let mut total = total.lock().await;
                    let before = *total;
                    yield_now().await;
                    *total = before + number;
                }
            })
        });
        let adders = try_join_all(adders);
        for number in 1..=200 {
            sender.send(number).await.unwrap();
        }
        drop(sender);
        adders.await.unwrap();
        assert_eq!(*total.lock().await, 20_100);
    });
}

#[test]
fn select_takes_a_timer_or_a_read_whichever_is_ready() {
    run(async {
        let (mut client, mut server) = pair().await;
        let mut race = async |limit| {
            let mut byte = [0];
            select! {
                () = time::sleep(limit).fuse() => None,
                read = server.read(&mut byte).fuse() => Some(read.unwrap()),
            }
        };
        assert_eq!(race(SOON).await, None);
        client.write_all(b"x").await.unwrap();
        assert_eq!(race(NEVER).await, Some(1));
    });
}

#[test]
fn futures_unordered_yields_sleeps_in_the_order_that_they_end() {
    loopgroup::block_on(async {
        time::pause();
        let sleeps = (1..=500)
            .rev()
            .map(|secs| time::sleep(Duration::from_secs(secs)).map(move |()| secs));
        let order: Vec<_> = sleeps.collect::<FuturesUnordered<_>>().collect().await;
        assert!(order.into_iter().eq(1..=500));
    });
}

#[test]
fn futures_unordered_serves_more_channels_than_one_turns_budget() {
    run(async {
        let exchanges = (0..100u8).map(async |n| {
            let (client, server) = pair().await;
            let sent = [n];
            u32::from(join!(echo(server), exchange(client, &sent)).1[0])
        });
        let echoes: Vec<_> = exchanges.collect::<FuturesUnordered<_>>().collect().await;
        assert_eq!(echoes.iter().sum::<u32>(), 4950);
    });
}
