//! Serves each loop's metrics in the text format of Prometheus.
//!
//! `cargo run --example metrics 127.0.0.1:9100`, then `curl 127.0.0.1:9100/metrics`.

use std::time::Duration;
use std::{env, io};

use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, TryStreamExt};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoop, EventLoopGroup, Metrics, ServerBootstrap, time};

const MAX_REQUEST_BYTES: u64 = 8 * 1024;
const MAX_REQUEST_TIME: Duration = Duration::from_secs(10);

fn main() -> io::Result<()> {
    let addr = env::args().nth(1).unwrap_or("127.0.0.1:9100".into());
    let boss = EventLoopGroup::builder().name("boss").size(1).build()?;
    let workers = EventLoopGroup::builder()
        .name("worker")
        .stall_threshold(Duration::from_millis(100))
        .build()?;
    let loops = [boss.loops(), workers.loops()].concat();
    loopgroup::block_on(async {
        // Scrapes stay on the boss, so that a stuck worker cannot hold them up.
        let server = ServerBootstrap::new(&boss, &boss)
            .child_handler(async move |channel: TcpChannel| answer(channel, &loops).await)
            .bind(addr)
            .await?;
        let stop = loopgroup::signal::shutdown()?;
        println!("listening on {}", server.local_addr());
        stop.await;
        boss.shutdown_gracefully().await;
        workers.shutdown_gracefully().await;
        Ok(())
    })
}

async fn answer(channel: TcpChannel, loops: &[EventLoop]) -> io::Result<()> {
    let request = time::timeout(MAX_REQUEST_TIME, read_request(&channel));
    let Some(request) = loopgroup::until_shutdown(request).await else {
        return Ok(());
    };
    let (status, body) = match request?? {
        Some(line) if line.starts_with("GET /metrics ") => ("200 OK", render(loops)),
        Some(_) => ("404 Not Found", "try GET /metrics\n".to_owned()),
        None => (
            "400 Bad Request",
            format!("a request must end within {MAX_REQUEST_BYTES} bytes\n"),
        ),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    (&channel).write_all(response.as_bytes()).await
}

/// Reads up to the empty line, and returns the first. `None` if the request is cut off or too long.
async fn read_request(channel: &TcpChannel) -> io::Result<Option<String>> {
    let mut lines = BufReader::new(channel.take(MAX_REQUEST_BYTES)).lines();
    let first = lines.try_next().await?;
    while let Some(header) = lines.try_next().await? {
        if header.is_empty() {
            return Ok(first);
        }
    }
    Ok(None)
}

fn render(loops: &[EventLoop]) -> String {
    let readings: Vec<Metrics> = loops.iter().map(EventLoop::metrics).collect();
    let mut text = String::new();
    let mut family = |name: &str, kind: &str, value: fn(&Metrics) -> f64| {
        text += &format!("# TYPE loopgroup_{name} {kind}\n");
        for (event_loop, reading) in loops.iter().zip(&readings) {
            let (label, value) = (event_loop.name(), value(reading));
            text += &format!("loopgroup_{name}{{loop=\"{label}\"}} {value}\n");
        }
    };
    family("tasks", "gauge", |m| m.tasks_live as f64);
    family("queue_depth", "gauge", |m| m.queue_depth as f64);
    family("channels", "gauge", |m| m.channels as f64);
    family("timers", "gauge", |m| m.timers as f64);
    family("spawned_total", "counter", |m| m.tasks_spawned as f64);
    family("polls_total", "counter", |m| m.polls as f64);
    family("turns_total", "counter", |m| m.turns as f64);
    family("wake_ups_total", "counter", |m| m.wake_ups as f64);
    family("panics_total", "counter", |m| m.panics as f64);
    family("stalls_total", "counter", |m| m.stalls as f64);
    family("off_loop_total", "counter", |m| m.off_loop_polls as f64);
    family("throttle_waits_total", "counter", |m| {
        m.throttle_waits as f64
    });
    family("aged_out_total", "counter", |m| m.aged_out as f64);
    family("stalled_peers_total", "counter", |m| m.stalled_peers as f64);
    family("busy_seconds_total", "counter", |m| {
        m.busy_time.as_secs_f64()
    });
    text
}
