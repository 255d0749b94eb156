//! An axum application, over HTTP/1 and HTTP/2.
//!
//! `cargo run --release --features hyper --example http 127.0.0.1:8080`, then
//! `curl 127.0.0.1:8080`, `curl -d hello 127.0.0.1:8080/echo` or `curl 127.0.0.1:8080/slow`.
//! SIGUSR2 restarts it, and its idle HTTP/1 connections move to the new process.

use std::time::Duration;
use std::{env, io};

use axum::Router;
use axum::body::Body;
use axum::routing::{get, post};
use loopgroup::interop::hyper1;
use loopgroup::net::TcpChannel;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:8080".into());
    let app = Router::new()
        .route("/", get(async || "Hello, World!"))
        .route("/echo", post(async |body: Body| body))
        .route("/slow", get(slow))
        // Prepares the routes once, instead of for each request.
        .with_state(());

    let runner = loopgroup::Runner::new();
    #[cfg(unix)]
    let runner = runner.restart_on(loopgroup::signal::Signal::USER_2);
    runner.run(async |groups| {
        let server = groups
            .server()
            .child_handler(async |channel: TcpChannel| hyper1::serve(channel, app).await)
            .bind(addr)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

/// Stop the server during this second, and the answer still arrives.
async fn slow() -> &'static str {
    println!("a slow request has begun");
    loopgroup::time::sleep(Duration::from_secs(1)).await;
    "Sorry for the wait."
}
