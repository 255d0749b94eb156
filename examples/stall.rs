//! The watchdog finds a blocking call, and a dump shows whom it holds up:
//! `cargo run --example stall`.

use std::time::Duration;
use std::{io, thread};

use loopgroup::{EventLoopGroup, task, time};

fn main() -> io::Result<()> {
    let group = EventLoopGroup::builder()
        .size(1)
        .name("worker")
        .stall_threshold(Duration::from_millis(50))
        .on_stall(|stall| println!("{stall}"))
        .build()?;
    let worker = group.next();
    let heartbeat = task::Builder::new().name("heartbeat").background(true);
    heartbeat.spawn(&worker, beat());
    let export = task::Builder::new().name("export").spawn(&worker, export());

    loopgroup::block_on(async {
        time::sleep(Duration::from_millis(200)).await;
        println!("{}", group.dump().await);
        export.await?;
        println!("{}", group.shutdown_gracefully().await);
        Ok(())
    })
}

async fn beat() {
    loop {
        time::sleep(Duration::from_millis(10)).await;
    }
}

async fn export() {
    task::yield_now().await;
    // The mistake. A call that blocks belongs in `task::spawn_blocking`.
    thread::sleep(Duration::from_secs(1));
}
