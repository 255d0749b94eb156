//! The tail latency of an axum app's light clients while another client calls a route that computes:
//! on loopgroup with and without an `OffloadLayer`, beside tokio's multi-thread runtime.
//!
//! `cargo bench --features hyper --bench offload`
//!
//! Each server is a process of its own, and they take turns within a round.

mod common;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{env, thread};

use axum::Router;
use axum::routing::get;
use loopgroup::interop::hyper1::{self, OffloadLayer};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, Runner};

use common::{Server, sorted, tail_latency};

const NAMES: [&str; 4] = [
    "tokio",
    "tokio, spawn_blocking",
    "loopgroup",
    "loopgroup, OffloadLayer",
];
const ROUNDS: usize = 7;
const LOOPS: usize = 2;
const LIGHT_CLIENTS: usize = 16;
const LIGHT_REQUESTS: usize = 1500;
const LIGHT_PERIOD: Duration = Duration::from_millis(1);
const HEAVY_WORK: Duration = Duration::from_millis(20);
const HEAVY_PAUSE: Duration = Duration::from_millis(20);
const BODY: &str = "done";

fn main() -> io::Result<()> {
    if let [_, serve, name] = &env::args().collect::<Vec<_>>()[..]
        && serve == "serve"
    {
        return serve_as(name);
    }
    let round = |_| NAMES.into_iter().map(light_tail).collect();
    let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(round).collect::<io::Result<_>>()?;
    println!("Light requests' 99th percentile in µs, and how many times better than tokio's");
    for (index, name) in NAMES.iter().enumerate() {
        let figures = spread(rounds.iter().map(|round| round[index]), 0);
        let leads = spread(rounds.iter().map(|round| round[0] / round[index]), 2);
        println!("{name:>24} {figures:>24} {leads:>24}");
    }
    Ok(())
}

/// The median of the rounds, and their range.
fn spread(figures: impl Iterator<Item = f64>, digits: usize) -> String {
    let figures = sorted(figures);
    let (least, median, most) = (figures[0], figures[ROUNDS / 2], figures[ROUNDS - 1]);
    format!("{median:.digits$} ({least:.digits$}–{most:.digits$})")
}

// The servers.

fn compute() -> &'static str {
    let began = Instant::now();
    while began.elapsed() < HEAVY_WORK {}
    BODY
}

fn serve_as(name: &str) -> io::Result<()> {
    let mut heavy = get(async || compute());
    if name.ends_with("OffloadLayer") {
        heavy = heavy.layer(OffloadLayer::new(&EventLoopGroup::new(1)?));
    } else if name.ends_with("spawn_blocking") {
        heavy = get(async || tokio::task::spawn_blocking(compute).await.unwrap());
    }
    let app = Router::new().route("/light", get(async || BODY));
    let app = app.route("/heavy", heavy).with_state(());
    match name.starts_with("tokio") {
        true => on_tokio(app),
        false => on_loopgroup(app),
    }
}

fn on_loopgroup(app: Router) -> io::Result<()> {
    let runner = Runner::new().workers(EventLoopGroup::new(LOOPS)?);
    runner.run(async |groups| {
        let serve = async |channel: TcpChannel| hyper1::serve(channel, app).await;
        let bootstrap = groups.server().child_handler(serve);
        println!("{}", bootstrap.bind("127.0.0.1:0").await?.local_addr());
        Ok(())
    })
}

fn on_tokio(app: Router) -> io::Result<()> {
    use axum::serve::ListenerExt;

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(LOOPS).enable_all().build()?;
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?);
        let listener = listener.tap_io(|socket| socket.set_nodelay(true).unwrap());
        axum::serve(listener, app).await
    })
}

// The load.

fn ask(mut socket: &TcpStream, path: &str) -> io::Result<()> {
    socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n").as_bytes())?;
    let (mut response, mut len) = ([0; 512], 0);
    while !response[..len].ends_with(BODY.as_bytes()) {
        match socket.read(&mut response[len..])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => len += read,
        }
    }
    Ok(())
}

fn light_tail(name: &str) -> io::Result<f64> {
    let server = Server::start(&["serve", name])?;
    // Each connection is served once, so that it has its place on a loop.
    let connect = || {
        let socket = server.connect()?;
        ask(&socket, "/light").map(|()| socket)
    };
    let heavy = connect()?;
    ask(&heavy, "/heavy")?;
    let light = (0..LIGHT_CLIENTS).map(|_| connect());
    let light = light.collect::<io::Result<Vec<_>>>()?;

    let ask_light = |socket: &TcpStream| ask(socket, "/light");
    tail_latency(&light, LIGHT_REQUESTS, LIGHT_PERIOD, ask_light, |end| {
        while Instant::now() < end {
            ask(&heavy, "/heavy")?;
            thread::sleep(HEAVY_PAUSE);
        }
        Ok(())
    })
}
