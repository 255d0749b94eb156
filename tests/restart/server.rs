//! The program that is restarted. It runs in a folder of its own, and follows the words in the file `plan` there.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, process};

use futures::{AsyncRead, AsyncWrite};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, TcpChannel, UdpChannel, UnixChannel};
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, Runner, signal};
use rustix::process::{Signal, getpid, getppid, kill_process};

/// Each is a setting, such as `loops=3`, or a way to go wrong.
fn planned(word: &str) -> Option<String> {
    let plan = fs::read_to_string("plan").unwrap();
    let mut words = plan
        .split(' ')
        .map(|it| it.split_once('=').unwrap_or((it, "")));
    Some(words.find(|(name, _)| *name == word)?.1.to_owned())
}

pub(crate) fn main() -> ! {
    if planned("from_the_future").is_some() {
        answer_in_another_version();
    }
    let number = |word, default| planned(word).map_or(default, |it| it.parse().unwrap());
    let runner = Runner::new()
        .workers(EventLoopGroup::new(number("loops", 2)).unwrap())
        .restart_on(signal::Signal::USER_2)
        .restart_timeout(Duration::from_millis(number("timeout", 60_000) as u64));
    let report = runner.run_with_report(async |groups| {
        let (pid, shares) = (process::id(), planned("reuse_port").is_some());
        let mut addresses = Vec::new();
        let tcp = groups
            .server()
            .reuse_port(shares)
            .child_handler(count::<TcpChannel>);
        let addr = planned("address").unwrap_or("127.0.0.1:0".into());
        addresses.push(tcp.bind(addr).await?.local_addr().to_string());
        if planned("only_tcp").is_none() {
            groups
                .server()
                .child_handler(count::<UnixChannel>)
                .bind("socket")
                .await?;
            let stays = groups
                .server()
                .child_handler(async move |channel: TcpChannel| {
                    let lines = Pipeline::new(channel).codec(LinesCodec::new(80));
                    lines
                        .run(async |line, ctx| ctx.write(format!("{pid} 0 {line}")).await)
                        .await
                });
            addresses.push(stays.bind("127.0.0.1:0").await?.local_addr().to_string());
            #[cfg(feature = "websocket")]
            {
                let server = groups.server().child_handler(websocket).bind("127.0.0.1:0");
                addresses.push(server.await?.local_addr().to_string());
            }
        }
        if let Some(addr) = planned("udp") {
            let pipeline = Pipeline::datagrams(UdpChannel::bind(addr).await?, LinesCodec::new(80));
            loopgroup::task::spawn_local(
                pipeline.run(async move |_, ctx| ctx.write(pid.to_string()).await),
            );
        }
        if planned("udp_server").is_some() {
            let server = groups
                .server()
                .child_handler(async move |socket: UdpChannel| {
                    let lines =
                        Pipeline::datagrams(socket, LinesCodec::new(80).allow_unterminated());
                    let answered = lines.run(async |line, ctx| {
                        ctx.write(format!("{pid} {line}")).await?;
                        if line == "nap" {
                            loopgroup::shutting_down().await;
                        }
                        Ok(())
                    });
                    answered.await
                });
            addresses.insert(
                0,
                server.bind("127.0.0.1:0").await?.local_addr().to_string(),
            );
        }
        if planned("child").is_some() {
            let script = "readlink /proc/$$/fd/* >descriptors; env >variables";
            process::Command::new("sh").args(["-c", script]).status()?;
        }
        println!("bound {pid} {}", addresses.join(" "));
        if planned("kill_parent").is_some() {
            kill_process(getppid().unwrap(), Signal::KILL)?;
        }
        while planned("wait").is_some() {
            loopgroup::time::sleep(Duration::from_millis(5)).await;
        }
        planned("fail").map_or(Ok(()), |_| Err(io::Error::other("the plan is to fail")))
    });
    let Ok(report) = report else { process::exit(1) };
    let (moved, drained) = (report.moved_connections(), report.drained_connections());
    println!(
        "report {} {moved:?} {drained:?} {}",
        process::id(),
        report.is_clean()
    );
    process::exit(0)
}

/// Answers each line with `PID COUNT LINE`. For `mail`, a thousand lines go through a handle first.
async fn count<C: Channel + AsyncRead + AsyncWrite + Unpin>(channel: C) -> io::Result<()> {
    let (state, pid) = (channel.info().moved_state(), process::id());
    if state.is_some() {
        go_wrong_in_mid_move();
    }
    let count = Cell::new(state.map_or(0, |it| u64::from_le_bytes(it[..].try_into().unwrap())));
    let save = || count.get().to_le_bytes().into();
    let lines = Pipeline::new(channel).codec(LinesCodec::new(1 << 20));
    let answered = lines.run_movable(save, async |line, ctx| {
        count.set(count.get() + 1);
        ctx.write(format!("{pid} {} {line}", count.get())).await?;
        if line == "mail" {
            // This handler is in hand until the restart has told it to move.
            let handle = ctx.handle();
            ctx.closing().await;
            (0..1000).try_for_each(|number| handle.try_write(format!("{pid} 0 {number}")))?;
        }
        Ok(())
    });
    answered.await
}

fn go_wrong_in_mid_move() {
    static ARRIVED: AtomicUsize = AtomicUsize::new(0);
    if ARRIVED.fetch_add(1, Ordering::Relaxed) == 0 && !std::path::Path::new("went_wrong").exists()
    {
        for (word, pid, signal) in [
            ("die_in_move", getpid(), Signal::KILL),
            ("hang_in_move", getpid(), Signal::STOP),
            ("kill_parent_in_move", getppid().unwrap(), Signal::KILL),
            ("stop_parent_in_move", getppid().unwrap(), Signal::TERM),
        ] {
            if planned(word).is_some() {
                fs::write("went_wrong", "").unwrap();
                kill_process(pid, signal).unwrap();
            }
        }
    }
}

#[cfg(feature = "websocket")]
async fn websocket(channel: TcpChannel) -> io::Result<()> {
    let pipeline = loopgroup::websocket::WebSocket::new()
        .accept(channel)
        .await?;
    let echo = pipeline.run_movable(Vec::new, async |message, ctx| {
        let text = String::from_utf8_lossy(message.as_bytes());
        ctx.write(format!("{} {text}", process::id())).await
    });
    echo.await
}

/// A later release, which has the same servers but reads only a later version of their connections.
fn answer_in_another_version() -> ! {
    let mut link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let records: [&[&[u8]]; 3] = [&[b"serves", b"socket"], &[b"news"], &[b"ready", b"2"]];
    records
        .iter()
        .for_each(|it| link.write_all(&record(it)).unwrap());
    link.write_all(&record(&[b"taken"])).unwrap();
    let _ = io::copy(&mut link, &mut io::sink());
    process::exit(0)
}

fn record(fields: &[&[u8]]) -> Vec<u8> {
    let piece = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    piece(&Vec::from_iter(
        fields.iter().flat_map(|field| piece(field)),
    ))
}
