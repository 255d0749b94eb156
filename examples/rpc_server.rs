//! Answers length-prefixed calls, several at a time and in any order. A call's body is a number of
//! milliseconds to work for.
//!
//! `cargo run --example rpc_server 127.0.0.1:7000`, then see `rpc_client`.

#[path = "rpc/protocol.rs"]
mod protocol;

use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use async_lock::Semaphore;
use loopgroup::net::TcpChannel;
use loopgroup::{task, time};

use crate::protocol::Message;

const CALLS_AT_ONCE: usize = 64;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    loopgroup::run(async |groups| {
        let server = groups.server().child_handler(serve).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn serve(channel: TcpChannel) -> io::Result<()> {
    let slots = Arc::new(Semaphore::new(CALLS_AT_ONCE));
    protocol::pipeline(channel)
        .run(async |call, ctx| {
            // Waiting for a slot would hold back this channel's heartbeats.
            let Some(slot) = slots.try_acquire_arc() else {
                let body = format!("busy with {CALLS_AT_ONCE} calls").into();
                return ctx.write(Message { id: call.id, body }).await;
            };
            // The clone keeps the channel open for this reply, even through a shutdown.
            let ctx = ctx.clone();
            task::spawn_local(async move {
                let _slot = slot;
                let body = work(&call.body).await.into();
                ctx.write(Message { id: call.id, body }).await
            });
            Ok(())
        })
        .await
}

async fn work(request: &[u8]) -> String {
    match String::from_utf8_lossy(request).parse::<u16>() {
        Ok(millis) => {
            time::sleep(Duration::from_millis(millis.into())).await;
            format!("worked for {millis} ms")
        }
        Err(error) => format!("not a number of milliseconds up to 65535: {error}"),
    }
}
