//! Watermarks, and writers that wait at them.

use std::io::{self, Read};
use std::sync::LazyLock;
use std::thread;

use bytes::Bytes;
use futures::FutureExt;
use futures::executor::block_on;
use loopgroup::codec::BytesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Logging, Pipeline, TryWriteError};
use loopgroup::task;

use crate::fixtures::*;
use crate::metered::Metered;
use crate::spy::Spy;
use crate::support::eventually;

#[test]
fn a_writer_suspends_above_64_kib_and_so_does_reading() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .run(async |line, ctx| {
                ctx.write(format!("{line:>1023}")).await?;
                log.push(line);
                Ok(())
            })
            .await
    });
    channel.stall();
    channel.push(
        (0..200)
            .map(|number| format!("{number}\n"))
            .collect::<String>(),
    );
    assert_eq!(log.take().len(), 65);
    channel.resume();
    let all: String = (0..200).map(|number| format!("{number:>1023}\n")).collect();
    assert!(channel.take() == all);
}

#[test]
fn try_write_gives_the_message_back_while_the_channel_is_not_writable() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .watermarks(2, 4)
            .run(async |_, ctx| {
                ctx.try_write("abc")?;
                assert!(ctx.is_writable());
                ctx.try_write("d")?;
                assert!(!ctx.is_writable());
                assert!(
                    matches!(ctx.try_write("e"), Err(TryWriteError::Full(line)) if line == "e")
                );
                assert!(ctx.write("cancelled").now_or_never().is_none());
                ctx.flush().await?;
                ctx.try_write("f")?;
                ctx.close();
                assert!(!ctx.is_writable());
                assert!(
                    matches!(ctx.try_write("g"), Err(TryWriteError::Closed(line, _)) if line == "g")
                );
                Ok(())
            })
            .await
    });
    channel.push("\n");
    assert_eq!(channel.take(), "abc\nd\nf\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_writer_goes_on_at_the_low_watermark_and_not_before() {
    let (mut channel, log) = start(async |stream, log| {
        Pipeline::new(Metered::new(stream))
            .codec(BytesCodec::new())
            .run(async |_, ctx| {
                ctx.write(vec![0; 65 * KIB]).await?;
                ctx.write("more").await?;
                log.push("resumed");
                Ok(())
            })
            .await
    });
    channel.push("x");
    channel.advance(secs(32));
    assert_eq!(channel.take().len(), 32 * KIB);
    assert!(log.take().is_empty(), "33 KiB are queued");
    channel.advance(secs(1));
    assert_eq!(log.take(), ["resumed"]);
}

#[test]
fn a_busy_writer_does_not_keep_the_others_out() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).watermarks(0, 0);
        let first = pipeline.handle();
        let pipeline = pipeline.outbound(Logging::new("between"));
        let second = pipeline.handle();
        pipeline
            .run(async |_, ctx| {
                let busy = ctx.clone();
                task::spawn_local(async move {
                    for _ in 0..100 {
                        busy.write("task").await.unwrap();
                    }
                });
                (0..100).try_for_each(|_| first.try_write("first"))?;
                second.try_write("second")?;
                task::yield_now().await;
                ctx.write("handler").await
            })
            .await
    });
    channel.stall();
    channel.push("\n");
    channel.resume();
    let output = String::from_utf8(channel.take().into()).unwrap();
    assert_eq!(output.lines().count(), 202);
    let last = |writer| {
        output
            .lines()
            .collect::<Vec<_>>()
            .iter()
            .rposition(|line| *line == writer)
    };
    assert!(last("first") < last("second"), "{output}");
    assert!(last("handler") < last("task"), "{output}");
}

const CHUNK: usize = 64 * KIB;
const CHUNKS: usize = 1024 * MIB / CHUNK;

/// Every chunk differs from its neighbours, and none is a copy.
fn chunk(index: usize) -> Bytes {
    static BYTES: LazyLock<Bytes> = LazyLock::new(|| pattern(CHUNK + 251).into());
    BYTES.slice(index % 251..).slice(..CHUNK)
}

async fn write_a_gibibyte(
    spy: &Spy,
    write: impl AsyncFn(Bytes) -> io::Result<()>,
) -> io::Result<()> {
    for index in 0..CHUNKS {
        write(chunk(index)).await?;
        let queued = (index + 1) * CHUNK - spy.calls().bytes_written;
        assert!(queued <= 64 * KIB + CHUNK, "{queued} bytes are queued");
    }
    Ok(())
}

fn read_a_gibibyte_once_the_writer_is_blocked(spy: &Spy, client: &mut Client) {
    eventually("the system's buffers fill", || spy.calls().blocked);
    let mut received = vec![0; CHUNK];
    for index in 0..CHUNKS {
        client.0.read_exact(&mut received).unwrap();
        assert!(received == chunk(index), "chunk {index} differs");
    }
}

#[test]
fn a_gibibyte_from_the_loop_waits_for_the_peer_and_arrives_in_order() {
    let spy = Spy::default();
    let its_spy = spy.clone();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        Pipeline::new(its_spy.on(channel))
            .codec(BytesCodec::new())
            .run(async |_, ctx| {
                write_a_gibibyte(&its_spy, async |bytes| ctx.write(bytes).await).await
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    client.send("x");
    read_a_gibibyte_once_the_writer_is_blocked(&spy, &mut client);
    stop(&group);
    assert_eq!(client.rest(), b"");
}

#[test]
fn a_gibibyte_from_another_thread_waits_for_the_peer_and_arrives_in_order() {
    let spy = Spy::default();
    let its_spy = spy.clone();
    let build = move |channel| Pipeline::new(its_spy.on(channel)).codec(BytesCodec::new());
    let (group, mut client, handle) = connect_with_handle(build, async |_, _| Ok(()));
    let its_spy = spy.clone();
    let writer = thread::spawn(move || {
        block_on(write_a_gibibyte(&its_spy, async |bytes| {
            handle.write(bytes).await
        }))
    });
    read_a_gibibyte_once_the_writer_is_blocked(&spy, &mut client);
    writer.join().unwrap().unwrap();
    stop(&group);
    assert_eq!(client.rest(), b"");
}

#[test]
#[should_panic = "the low watermark is 2: it must be at most the high one, 1"]
fn watermarks_in_the_wrong_order_are_refused() {
    start(async |stream, _| lines(stream).watermarks(2, 1).run(echo).await);
}
