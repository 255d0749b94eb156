//! A shutdown that drains its connections, and reports the task that would not stop.
//!
//! `cargo run --example graceful_shutdown 127.0.0.1:7000`, then `nc 127.0.0.1 7000`. Each line takes
//! half a second to answer. Type one and press Ctrl-C in the server: the answer still comes.

use std::time::Duration;
use std::{env, io};

use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, ServerBootstrap, task, time, until_shutdown};

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    let boss = EventLoopGroup::new(1)?;
    let workers = EventLoopGroup::builder()
        .name("worker")
        .shutdown_timeout(Duration::from_secs(2))
        .build()?;

    // Neither of these ever ends. The shutdown waits only for the second, and then names it.
    task::Builder::new()
        .name("janitor")
        .background(true)
        .spawn(&workers.next(), std::future::pending::<()>());
    task::Builder::new()
        .name("stubborn")
        .spawn(&workers.next(), std::future::pending::<()>());
    workers.next().on_shutdown(|| println!("draining"))?;

    loopgroup::block_on(async {
        let server = ServerBootstrap::new(&boss, &workers)
            .child_handler(serve)
            .bind(addr)
            .await?;
        let stop = loopgroup::signal::shutdown()?;
        println!("listening on {}", server.local_addr());
        stop.await;
        boss.shutdown_gracefully().await;
        println!("{}", workers.shutdown_gracefully().await);
        Ok(())
    })
}

/// Answers lines until a shutdown begins, and finishes the one in hand. A pipeline would do that by itself.
async fn serve(channel: TcpChannel) -> io::Result<()> {
    let (mut reader, mut writer) = (BufReader::new(&channel), &channel);
    loop {
        let (mut request, mut limited) = (String::new(), (&mut reader).take(1024));
        let Some(read) = until_shutdown(limited.read_line(&mut request)).await else {
            break;
        };
        if read? == 0 {
            return Ok(());
        }
        time::sleep(Duration::from_millis(500)).await;
        writer
            .write_all(format!("done: {request}").as_bytes())
            .await?;
    }
    writer.write_all(b"goodbye\n").await
}
