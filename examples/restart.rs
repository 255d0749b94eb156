//! Answers each line with `PID COUNT`, and keeps its connections through a restart.
//!
//! `cargo run --release --example restart 127.0.0.1:7000`, then `nc 127.0.0.1 7000`. Type a line, run
//! `kill -USR2 PID`, and type another: a new process answers, and goes on counting.

use std::cell::Cell;
use std::{env, io, process};

use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, TcpChannel};
use loopgroup::pipeline::Pipeline;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    let runner = loopgroup::Runner::new();
    #[cfg(unix)]
    let runner = runner.restart_on(loopgroup::signal::Signal::USER_2);
    runner.run(async |groups| {
        let server = groups.server().child_handler(count).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn count(channel: TcpChannel) -> io::Result<()> {
    let count = Cell::new(match channel.info().moved_state() {
        Some(state) => u64::from_le_bytes(state[..].try_into().map_err(io::Error::other)?),
        None => 0,
    });
    let pid = process::id();
    Pipeline::new(channel)
        .codec(LinesCodec::new(8 * 1024))
        .run_movable(
            || count.get().to_le_bytes().into(),
            async |_, ctx| {
                count.set(count.get() + 1);
                ctx.write(format!("{pid} {}", count.get())).await
            },
        )
        .await
}
