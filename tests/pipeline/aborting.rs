//! The abortive close.

use std::future::pending;
use std::io::{ErrorKind, Read};

use loopgroup::net::BoxChannel;
use loopgroup::pipeline::Context;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn an_abort_drops_the_queue_the_input_and_the_handlers_call() {
    let (mut channel, log) = start(async |stream, log| {
        let abort = async |line, ctx: &Context<String>| {
            ctx.write(line).await?;
            ctx.abort();
            pending().await
        };
        lines(stream).handler(log.recorder("a")).run(abort).await
    });
    channel.push("one\ntwo\n");
    assert_eq!((channel.take(), channel.is_aborted()), ("".into(), true));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionAborted);
    let heard = ["a read one", "a error ConnectionAborted", "a inactive"];
    assert_eq!(log.take()[1..], heard);
}

#[test]
fn a_handles_abort_ends_a_close_or_a_flush_that_is_stuck() {
    for closes_first in [false, true] {
        let (mut channel, handle, _) = start_with_handle(
            |stream, _| lines(stream),
            async |line, ctx| ctx.write_and_flush(line).await,
        );
        channel.stall();
        channel.push("stuck\n");
        handle.try_write("waiting").unwrap();
        if closes_first {
            handle.close();
            assert!(!channel.is_closed());
        }
        handle.abort();
        handle.close();
        assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionAborted);
        assert!(channel.is_aborted());
        let error = run(handle.closed()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
    }
}

#[test]
fn a_close_is_no_abort_and_a_late_abort_changes_nothing() {
    let (mut channel, handle) = echo_with_handle();
    handle.close();
    assert_ended_well(&mut channel);
    handle.abort();
    assert!(!channel.is_aborted());
    run(handle.closed()).unwrap();
}

#[test]
fn an_outbound_stage_may_abort() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .handler_fn(async |_, ctx, next| next.send(ctx.clone()).await)
            .outbound_fn(|earlier: Context<String>, next| {
                earlier.abort();
                next.write("never sent")
            })
            .run(async |earlier, ctx| ctx.write(earlier).await)
            .await
    });
    channel.push("go\n");
    assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionAborted);
    assert_eq!(channel.take(), "");
}

#[test]
fn a_tcp_peer_gets_a_reset_through_a_box_and_a_switch() {
    let (group, server) = serve(1, async |channel| {
        let switch = async |line, ctx: &Context<String>| {
            ctx.switch_protocol();
            ctx.write(line).await
        };
        let switched = lines(BoxChannel::new(channel)).run_until_switch(switch);
        let abort = async |_, ctx: &Context<String>| {
            ctx.abort();
            Ok(())
        };
        lines(switched.await?.unwrap()).run(abort).await
    });
    let mut client = Client::connect(server.local_addr());
    assert_eq!(client.ask("switch"), "switch");
    client.send("abort\n");
    let error = client.0.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    stop(&group);
}

#[test]
fn a_tcp_peer_that_does_not_read_gets_a_reset_and_holds_up_no_drain() {
    let (group, mut client, handle) = connect_with_handle(lines, echo);
    // Small writes, which io_uring buffers, until one does not go out.
    let patience = secs(1) / 4;
    let write =
        async || loopgroup::time::timeout(patience, handle.write_and_flush("x".repeat(4000))).await;
    loopgroup::block_on(async { while write().await.is_ok() {} });
    handle.abort();
    stop(&group);
    let error = client.0.read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}
