//! The server's process. It answers each command on its standard input with a line, until EOF.

use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, io, panic};

use futures_util::{AsyncReadExt, AsyncWriteExt};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::codec::LinesCodec;
use loopgroup::interop::hyper1::Http;
use loopgroup::interop::rustls023::Acceptor;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::protocol::{HTTPS, LINE, PIPELINE, POISON, SOCKET_BUFFER, WILL_RESET, WILL_VANISH};
use crate::{PATIENCE, ensure, heap, https};

pub const WORKERS: usize = 2;

static RESETS: AtomicU64 = AtomicU64::new(0);
static TIMEOUTS: AtomicU64 = AtomicU64::new(0);
static ERRORS: AtomicU64 = AtomicU64::new(0);
static RAW_HELD_UP: AtomicU64 = AtomicU64::new(0);
static PIPELINE_HELD_UP: AtomicU64 = AtomicU64::new(0);

pub fn run() -> io::Result<()> {
    let (boss, workers) = (group(1)?, group(WORKERS)?);
    let (tls, certificate) = https::acceptor().map_err(io::Error::other)?;
    let server = loopgroup::block_on(
        ServerBootstrap::new(&boss, &workers)
            .child_option(|socket| socket.set_send_buffer_size(SOCKET_BUFFER))
            .child_handler(async move |channel: TcpChannel| serve(channel, tls).await)
            .bind("127.0.0.1:0"),
    )?;
    println!("{}", server.local_addr());
    let certificate: Vec<_> = certificate.iter().map(u8::to_string).collect();
    println!("{}", certificate.join(" "));

    let limit = getrlimit(Resource::Nofile);
    for command in io::stdin().lines() {
        match command?.as_str() {
            "measure" => {}
            // Open descriptors go on working, and every attempt at another fails with EMFILE.
            "exhaust" => setrlimit(
                Resource::Nofile,
                Rlimit {
                    current: Some(0),
                    ..limit
                },
            )?,
            "relieve" => setrlimit(Resource::Nofile, limit)?,
            other => return Err(io::Error::other(format!("unknown command {other:?}"))),
        }
        print_reading(&server, [&boss, &workers]);
    }

    for group in [boss, workers] {
        let report = loopgroup::block_on(group.shutdown_within(PATIENCE));
        writeln!(io::stdout(), "{report}")?;
        ensure(report.is_clean(), "the shutdown was not clean")?;
    }
    Ok(())
}

fn group(size: usize) -> io::Result<EventLoopGroup> {
    let builder = EventLoopGroup::builder().size(size);
    match env::var_os("SOAK_WITH_TOKIO") {
        Some(_) => builder.with_tokio().build(),
        None => builder.build(),
    }
}

fn print_reading(server: &Server, groups: [&EventLoopGroup; 2]) {
    let loops: loopgroup::Metrics = groups.iter().map(|group| group.metrics()).sum();
    let server = server.metrics();
    for (name, value) in [
        ("tasks", loops.tasks_live),
        ("channels", loops.channels),
        ("timers", loops.timers),
        ("panics", loops.panics),
        ("accepted", server.accepted),
        ("open", server.open),
        ("accept errors", server.accept_errors),
        ("resets", RESETS.load(Relaxed)),
        ("timeouts", TIMEOUTS.load(Relaxed)),
        ("errors", ERRORS.load(Relaxed) + server.refused),
        ("raw writes held up", RAW_HELD_UP.load(Relaxed)),
        ("pipeline writes held up", PIPELINE_HELD_UP.load(Relaxed)),
        ("heap bytes", heap::live_bytes()),
        ("heap blocks", heap::live_blocks()),
    ] {
        print!("{name}={value},");
    }
    println!();
}

async fn serve(mut channel: TcpChannel, tls: Acceptor) -> io::Result<()> {
    let mut flags = [0];
    let outcome = match channel.read_exact(&mut flags).await {
        Ok(()) if flags[0] & PIPELINE != 0 => echo_lines(channel).await,
        Ok(()) if flags[0] & HTTPS != 0 => Box::pin(echo_bodies(channel, tls, flags[0])).await,
        Ok(()) => echo_bytes(channel).await,
        Err(error) => Err(error),
    };
    match &outcome {
        Ok(()) => {}
        Err(_) if flags[0] & WILL_RESET != 0 => _ = RESETS.fetch_add(1, Relaxed),
        Err(error) if flags[0] & WILL_VANISH != 0 && error.kind() == io::ErrorKind::TimedOut => {
            TIMEOUTS.fetch_add(1, Relaxed);
        }
        Err(error) => {
            eprintln!("a handler with flags {flags:?} failed: {error}");
            ERRORS.fetch_add(1, Relaxed);
        }
    }
    outcome
}

async fn echo_bytes(mut channel: TcpChannel) -> io::Result<()> {
    let mut buf = vec![0; 2048];
    loop {
        let len = channel.read(&mut buf).await?;
        if len == 0 {
            return channel.close().await;
        }
        panic_if_poisoned(&buf[..len]);
        let written = channel.write(&buf[..len]).await?;
        if written < len {
            RAW_HELD_UP.fetch_add(1, Relaxed);
            channel.write_all(&buf[written..len]).await?;
        }
    }
}

async fn echo_lines(channel: TcpChannel) -> io::Result<()> {
    Pipeline::new(channel)
        .idle_timeout(2 * PATIENCE)
        .write_stall_timeout(PATIENCE)
        .close_timeout(PATIENCE)
        .codec(LinesCodec::new(LINE as usize))
        .run(async |line, ctx| {
            panic_if_poisoned(line.as_bytes());
            if !ctx.is_writable() {
                PIPELINE_HELD_UP.fetch_add(1, Relaxed);
            }
            ctx.write(line).await
        })
        .await
}

async fn echo_bodies(channel: TcpChannel, tls: Acceptor, flags: u8) -> io::Result<()> {
    let body_timeout = match flags & WILL_VANISH {
        0 => PATIENCE,
        _ => Duration::from_secs(1),
    };
    let http = Http::new()
        .header_timeout(PATIENCE)
        .idle_timeout(2 * PATIENCE)
        .body_timeout(body_timeout)
        .write_stall_timeout(PATIENCE)
        // So that a client knows every byte of a response.
        .http1(|hyper| hyper.auto_date_header(false));
    let echo = service_fn(async |request: Request<Incoming>| {
        panic_if_poisoned(&request.uri().path().as_bytes()[1..]);
        io::Result::Ok(Response::new(request.into_body()))
    });
    http.serve(tls.accept(channel).await?, echo).await
}

/// Unwinds without the panic hook, so that only a panic that nobody asked for is printed.
fn panic_if_poisoned(input: &[u8]) {
    if input.first() == POISON.first() {
        panic::resume_unwind(Box::new("the client asked for it"));
    }
}
