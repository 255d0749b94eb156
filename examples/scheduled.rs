//! Closures that run later, once or repeatedly: `cargo run --example scheduled`.

use std::io;
use std::time::{Duration, Instant};

use loopgroup::EventLoopGroup;

fn main() -> io::Result<()> {
    let group = EventLoopGroup::new(2)?;
    let start = Instant::now();
    let say = move |what| println!("{:>4} ms  {what}", start.elapsed().as_millis());
    let millis = Duration::from_millis;

    let heartbeat =
        group.schedule_at_fixed_rate(Duration::ZERO, millis(100), move || say("fixed rate"));
    let poller =
        group.schedule_with_fixed_delay(millis(50), millis(150), move || say("fixed delay"));
    let answer = group.schedule(millis(450), || 6 * 7);

    loopgroup::block_on(async {
        println!("the answer is {}", answer.await?);
        heartbeat.abort();
        // A shutdown cancels whatever is still scheduled.
        group.shutdown_gracefully().await;
        if let (Err(heartbeat), Err(poller)) = (heartbeat.await, poller.await) {
            println!("fixed rate: {heartbeat}\nfixed delay: {poller}");
        }
        Ok(())
    })
}
