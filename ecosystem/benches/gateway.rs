//! What a gateway costs, beside tokio and HAProxy: CPU for each byte of a file or a relay, and the
//! tail latency of light connections among heavy ones. Linux only.
//!
//! `cargo bench --bench gateway [file] [relay] [skew]`
//!
//! Each server is a process of its own, and they take turns within a round.

mod common;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::chooser::LeastBusyChooser;
use loopgroup::net::{FileRegion, TcpChannel, relay, send_file};
use loopgroup::{EventLoopGroup, ServerBootstrap};

use common::{Server, sorted, tail_latency};

const ROUNDS: usize = 7;
const FILE_SIZE: usize = 256 << 20;
const TRANSFERS: usize = 4;
/// tokio's best: its default of 8 KiB is far slower.
const TOKIO_BUFFER: usize = 256 << 10;

const LOOPS: usize = 2;
const LIGHT_CLIENTS: usize = 64;
const LIGHT_REQUESTS: usize = 2000;
const LIGHT_PERIOD: Duration = Duration::from_micros(500);
const HEAVY_WORK: Duration = Duration::from_millis(2);
const HEAVY_PAUSE: Duration = Duration::from_millis(2);

fn main() -> io::Result<()> {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [serve, name, source] = &arguments[..]
        && serve == "serve"
    {
        return match name.starts_with("tokio") {
            true => on_tokio(name.clone(), source.clone()),
            false => on_loopgroup(name.clone(), source.clone()),
        };
    }
    let wanted = |row: &str| arguments.is_empty() || arguments.iter().any(|it| it == row);
    if wanted("file") {
        let path = format!("{}/benchmark-file", env!("CARGO_TARGET_TMPDIR"));
        fs::write(&path, vec![7; FILE_SIZE])?;
        let names = ["tokio file", "tokio file, 8 KiB", "file", "file, may block"];
        compare("CPU ms for each GiB of a file", &names, |name| {
            download(name, &path)
        })?;
        fs::remove_file(path)?;
    }
    if wanted("relay") {
        let source = start_source()?.to_string();
        let names = ["tokio relay", "tokio relay, 8 KiB", "relay", "haproxy"];
        compare("CPU ms for each GiB relayed", &names, |name| {
            download(name, &source)
        })?;
    }
    if wanted("skew") {
        let names = ["tokio skew", "skew, round robin", "skew, least busy"];
        for (title, heavy_first) in [("heavy ones first", true), ("heavy ones last", false)] {
            let title = format!("Light requests' 99th percentile in µs, {title}");
            compare(&title, &names, |name| light_tail(name, heavy_first))?;
        }
    }
    Ok(())
}

/// Prints each median, and how many times better than the first contestant's it is within a round.
fn compare(
    title: &str,
    names: &[&str],
    measure: impl Fn(&str) -> io::Result<f64>,
) -> io::Result<()> {
    let round = |_| names.iter().map(|name| measure(name)).collect();
    let rounds: Vec<Vec<f64>> = (0..ROUNDS).map(round).collect::<io::Result<_>>()?;
    println!("\n{title}");
    for (index, name) in names.iter().enumerate() {
        let figures = sorted(rounds.iter().map(|round| round[index]));
        let leads = sorted(rounds.iter().map(|round| round[0] / round[index]));
        let (figure, lead) = (figures[ROUNDS / 2], leads[ROUNDS / 2]);
        let (least, most) = (leads[0], leads[ROUNDS - 1]);
        println!("{name:>20} {figure:8.0} {lead:6.2}× ({least:.2}–{most:.2})");
    }
    Ok(())
}

// The servers. A skewed one echoes bytes, and works for a while before it echoes an `H`.

fn work_for(request: u8) {
    let began = Instant::now();
    while request == b'H' && began.elapsed() < HEAVY_WORK {}
}

fn on_loopgroup(name: String, source: String) -> io::Result<()> {
    let size = if name.starts_with("skew") { LOOPS } else { 1 };
    let workers = match EventLoopGroup::builder().size(size) {
        builder if name.ends_with("least busy") => builder.chooser(LeastBusyChooser::new),
        builder => builder,
    };
    let serve = async move |mut client: TcpChannel| {
        let region = || io::Result::Ok(FileRegion::new(File::open(&source)?, 0..FILE_SIZE as u64));
        match &*name {
            "file" => send_file(&mut client, region()?).await,
            "file, may block" => send_file(&mut client, region()?.read_on_loop()).await,
            "relay" => relay(client, TcpChannel::connect(&source).await?)
                .await
                .map(drop),
            _ => loop {
                let mut request = [0];
                client.read_exact(&mut request).await?;
                work_for(request[0]);
                client.write_all(&request).await?;
            },
        }
    };
    let bootstrap = ServerBootstrap::new(&EventLoopGroup::new(1)?, &workers.build()?);
    loopgroup::block_on(async {
        let server = bootstrap.child_handler(serve).bind("127.0.0.1:0").await?;
        println!("{}", server.local_addr());
        std::future::pending().await
    })
}

fn on_tokio(name: String, source: String) -> io::Result<()> {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::runtime::Builder;

    let runtime = match name.contains("skew") {
        true => Builder::new_multi_thread()
            .worker_threads(LOOPS)
            .enable_io()
            .build()?,
        false => Builder::new_current_thread().enable_io().build()?,
    };
    let size = if name.ends_with("8 KiB") {
        8 << 10
    } else {
        TOKIO_BUFFER
    };
    let serve = async move |mut client: tokio::net::TcpStream| -> io::Result<()> {
        client.set_nodelay(true)?;
        if name.contains("file") {
            // Each read is a trip to a blocking thread, so it pays to make them larger still.
            let size = if size == TOKIO_BUFFER { 4 * size } else { size };
            let mut file =
                tokio::io::BufReader::with_capacity(size, tokio::fs::File::open(source).await?);
            return tokio::io::copy_buf(&mut file, &mut client).await.map(drop);
        }
        if name.contains("relay") {
            let mut upstream = tokio::net::TcpStream::connect(source).await?;
            let relayed =
                tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, size, size);
            return relayed.await.map(drop);
        }
        loop {
            let request = client.read_u8().await?;
            work_for(request);
            client.write_u8(request).await?;
        }
    };
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?);
        loop {
            tokio::spawn(serve.clone()(listener.accept().await?.0));
        }
    })
}

impl Server {
    fn start_named(name: &str, source: &str) -> io::Result<Self> {
        match name {
            "haproxy" => Self::start_haproxy(source),
            _ => Self::start(&["serve", name, source]),
        }
    }

    /// It is handed its listener as its standard input, and splices through pipes as large as ours.
    fn start_haproxy(source: &str) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (addr, path) = (
            listener.local_addr()?,
            concat!(env!("CARGO_TARGET_TMPDIR"), "/haproxy.cfg"),
        );
        let config = format!(
            "global\n nbthread 1\n maxconn 100\n tune.pipesize 524288\n\
             listen relay\n bind fd@0\n option splice-request\n option splice-response\n \
             timeout connect 1m\n timeout client 1m\n timeout server 1m\n server source {source}\n"
        );
        fs::write(path, config)?;
        let mut command = Command::new("haproxy");
        #[cfg(unix)]
        command.stdin(std::os::fd::OwnedFd::from(listener));
        let child = command.args(["-db", "-f", path]).spawn();
        let child =
            child.map_err(|error| io::Error::other(format!("cannot run haproxy: {error}")))?;
        Ok(Self(child, addr))
    }

    /// Of all its threads, in the kernel too.
    fn cpu_ms(&self) -> io::Result<f64> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
            let first = statistics.split(' ').next().unwrap_or("");
            nanos += first.parse::<f64>().map_err(io::Error::other)?;
        }
        Ok(nanos / 1e6)
    }
}

// The load.

/// A server that sends each client as many bytes as the file has.
fn start_source() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (addr, chunk) = (listener.local_addr(), vec![7; 1 << 20]);
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = (0..FILE_SIZE >> 20).try_for_each(|_| client.write_all(&chunk));
        }
    });
    addr
}

fn download(name: &str, source: &str) -> io::Result<f64> {
    let (server, mut chunk) = (Server::start_named(name, source)?, vec![0; 1 << 20]);
    let mut transfer = || {
        let mut socket = server.connect()?;
        (0..FILE_SIZE >> 20).try_for_each(|_| socket.read_exact(&mut chunk))
    };
    transfer()?;
    let before = server.cpu_ms()?;
    (0..TRANSFERS).try_for_each(|_| transfer())?;
    Ok((server.cpu_ms()? - before) * f64::from(1 << 30) / (TRANSFERS * FILE_SIZE) as f64)
}

fn ask(mut socket: &TcpStream, request: u8) -> io::Result<()> {
    socket.write_all(&[request])?;
    socket.read_exact(&mut [0])
}

/// Two heavy connections keep about one loop's worth busy. A light one connects between them, so that
/// round robin puts both on one loop: the uneven case.
fn light_tail(name: &str, heavy_first: bool) -> io::Result<f64> {
    let (server, stop) = (
        Server::start_named(name, "")?,
        Arc::new(AtomicBool::new(false)),
    );
    let connect_light = || {
        (0..LIGHT_CLIENTS)
            .map(|_| server.connect())
            .collect::<io::Result<Vec<_>>>()
    };
    let mut light = if heavy_first {
        Vec::new()
    } else {
        connect_light()?
    };
    let mut heavy = Vec::new();
    for _ in 0..2 {
        let (socket, stop) = (server.connect()?, stop.clone());
        ask(&server.connect()?, b'l')?;
        heavy.push(thread::spawn(move || {
            while !stop.load(Ordering::Relaxed) && ask(&socket, b'H').is_ok() {
                thread::sleep(HEAVY_PAUSE);
            }
        }));
    }
    thread::sleep(Duration::from_millis(500));
    if heavy_first {
        light = connect_light()?;
    }

    let ask_light = |socket: &TcpStream| ask(socket, b'l');
    let tail = tail_latency(&light, LIGHT_REQUESTS, LIGHT_PERIOD, ask_light, |_| Ok(()));
    stop.store(true, Ordering::Relaxed);
    heavy.into_iter().for_each(|client| drop(client.join()));
    tail
}
