//! When writes go out, and in how many calls.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::{AsyncRead, AsyncWrite};
use loopgroup::codec::{BytesCodec, LengthFieldCodec};
use loopgroup::net::{ChannelInfo, TcpChannel, WithInfo};
use loopgroup::pipeline::Pipeline;
use loopgroup::task;

use crate::fixtures::*;
use crate::spy::Spy;
use crate::support::run;

#[test]
fn sixteen_pipelined_lines_cost_one_read_and_one_write() {
    let spy = Spy::default();
    let its_spy = spy.clone();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        lines(its_spy.on(channel)).run(echo).await
    });
    let mut client = Client::connect(server.local_addr());
    let batch: String = (0..16).map(|number| format!("line {number}\n")).collect();
    for round in 1..=3 {
        client.send(&batch);
        assert_eq!(client.bytes(batch.len()), batch.as_bytes());
        let calls = spy.calls();
        assert_eq!((calls.reads, calls.writes), (round, round));
    }
    stop(&group);
}

#[test]
fn large_bytes_reach_the_transport_at_their_own_address() {
    let (spy, body) = (Spy::default(), Bytes::from(pattern(MIB)));
    let (its_spy, its_body) = (spy.clone(), body.clone());
    let (mut channel, _) = start(async move |stream, _| {
        Pipeline::new(its_spy.on(stream))
            .codec(LengthFieldCodec::new(2 * MIB))
            .run(async |_, ctx| ctx.write(its_body.clone()).await)
            .await
    });
    channel.push([0; 4]);
    assert!(channel.take()[4..] == body);
    let calls = spy.calls();
    assert_eq!(calls.writes, 1, "the header and the body go in one call");
    assert_eq!(calls.slices[1..], [(body.as_ptr().addr(), MIB)]);
}

#[test]
fn flush_returns_when_the_transport_has_everything() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .run(async |line, ctx| {
                ctx.write(line).await?;
                log.push(format!(
                    "{:?}",
                    ctx.flush().await.map_err(|error| error.kind())
                ));
                Ok(())
            })
            .await
    });
    channel.stall();
    channel.push("1\n");
    assert!(log.take().is_empty());
    channel.resume();
    assert_eq!(log.take(), ["Ok(())"]);
    assert_eq!(channel.take(), "1\n");

    channel.stall();
    channel.push("2\n");
    channel.reset();
    assert_eq!(log.take(), ["Err(ConnectionReset)"]);
}

#[test]
fn a_transport_with_a_buffer_of_its_own_is_flushed_too() {
    let (mut channel, _) = start(async |stream, _| {
        Pipeline::new(WithInfo::new(
            futures::io::BufWriter::new(stream),
            ChannelInfo::new(None, None)?,
        ))
        .codec(BytesCodec::new())
        .run(async |bytes, ctx| ctx.write(bytes).await)
        .await
    });
    channel.push("x");
    assert_eq!(channel.take(), "x");
}

/// Has a byte ready for as many reads as it says, and takes no writes.
struct Gushing(usize);

impl AsyncRead for Gushing {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.0 = self.0.saturating_sub(1);
        Poll::Ready(Ok(self.0.min(1)))
    }
}

impl AsyncWrite for Gushing {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(0))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[test]
fn a_foreign_stream_that_is_always_ready_lets_other_tasks_run() {
    run(async {
        let other = task::spawn_local(async {});
        let pipeline = Pipeline::new(WithInfo::new(
            Gushing(10_000),
            ChannelInfo::new(None, None).unwrap(),
        ));
        pipeline
            .codec(BytesCodec::new())
            .run(async |_, _| Ok(()))
            .await
            .unwrap();
        assert!(other.is_finished());
    });
}

#[test]
fn a_transport_that_takes_no_bytes_is_an_error_and_not_a_spin() {
    let result = run(async {
        Pipeline::new(WithInfo::new(Gushing(2), ChannelInfo::new(None, None)?))
            .codec(BytesCodec::new())
            .run(async |bytes, ctx| ctx.write(bytes).await)
            .await
    });
    assert_eq!(result.unwrap_err().kind(), io::ErrorKind::WriteZero);
}
