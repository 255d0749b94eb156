//! A key-value store that speaks enough of the Redis protocol for its tools. Each loop owns a share
//! of the keys, so there are no locks.
//!
//! `cargo run --release --example kv 127.0.0.1:6380`, then `redis-cli -p 6380` or
//! `redis-benchmark -p 6380 -t ping,set,get,incr -P 16`.

mod resp;
mod store;

use std::{env, io};

use bytes::Bytes;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Pipeline;

use crate::resp::{Reply, Resp};
use crate::store::Store;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:6380".into());
    loopgroup::run(async |groups| {
        let store = Store::new(groups.workers().loops());
        let server = groups
            .server()
            .child_handler(async move |channel: TcpChannel| {
                Pipeline::new(channel)
                    .codec(Resp::default())
                    .run(async |command, ctx| ctx.write(answer(&store, command).await?).await)
                    .await
            })
            .bind(addr)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn answer(store: &Store, command: Vec<Bytes>) -> io::Result<Reply> {
    let name = command[0].to_ascii_uppercase();
    match (&name[..], &command[1..]) {
        (b"PING", []) => Ok(Reply::Status("PONG")),
        (b"PING" | b"ECHO", [text]) => Ok(Reply::Bulk(Some(text.clone()))),
        (b"GET", [key]) => store.get(key.clone()).await,
        (b"SET", [key, value]) => store.set(key.clone(), value.clone()).await,
        (b"INCR", [key]) => store.increment(key.clone()).await,
        (b"DEL", [key]) => store.delete(key.clone()).await,
        _ => Ok(Reply::Error(format!(
            "unknown command or wrong arguments: '{}'",
            name[..name.len().min(32)].escape_ascii()
        ))),
    }
}
