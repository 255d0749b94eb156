//! What is particular to the io_uring back end. `LOOPGROUP_BACKEND=io-uring` runs all else on it.

mod closing;

use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{env, thread};

use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt, executor, poll};
use loopgroup::codec::LinesCodec;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{TcpChannel, TcpListener};
use loopgroup::pipeline::Pipeline;
use loopgroup::{Backend, EventLoop, EventLoopGroup, task};

use crate::fixtures::*;
use crate::support::{PATIENCE, descriptors, isolated, run, set_descriptor_limit};

fn ring_group() -> io::Result<EventLoopGroup> {
    let builder = EventLoopGroup::builder().size(1);
    builder.backend(Backend::IoUring).build()
}

/// Runs `test` in a process whose loops have rings, or says why it cannot.
fn on_rings(test: impl FnOnce()) {
    let is_asked_for = env::var("LOOPGROUP_BACKEND").is_ok_and(|it| it == "io-uring");
    if !is_asked_for && let Err(error) = ring_group() {
        let this = thread::current();
        let line = format!("skipped {}: {error}\n", this.name().unwrap());
        // `eprintln` would be captured.
        return io::stderr().write_all(line.as_bytes()).unwrap();
    }
    isolated(&[("LOOPGROUP_BACKEND", "io-uring")], test);
}

/// A channel that the ring receives for, and its blocking peer. Their sockets hold little.
async fn armed_pair() -> (TcpChannel, TcpStream) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut channel = listener.accept().await.unwrap().0;
    for socket in [SockRef::from(&peer), SockRef::from(&channel)] {
        socket.set_tcp_nodelay(true).unwrap();
        socket.set_send_buffer_size(32 * 1024).unwrap();
        socket.set_recv_buffer_size(128 * 1024).unwrap();
    }
    for _ in 0..4 {
        peer.write_all(b"w").unwrap();
        assert_eq!(channel.read(&mut [0; 8]).await.unwrap(), 1);
    }
    next_turn().await;
    (channel, peer)
}

/// Writes the pattern in small pieces until both the socket and the channel's buffer are full.
async fn fill(channel: &TcpChannel) -> usize {
    let (bytes, mut written) = (pattern(4 << 20), 0);
    let mut refusals = 0;
    while refusals < 3 {
        match channel.try_write(&bytes[written..][..1000]) {
            Ok(count) => (written, refusals) = (written + count, 0),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::WouldBlock);
                refusals += 1;
                // Longer than a delayed acknowledgement, which would make room.
                loopgroup::time::sleep(Duration::from_millis(refusals * refusals * 10)).await;
            }
        }
    }
    written
}

fn read_all(mut peer: TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    peer.read_to_end(&mut bytes).map(|_| bytes)
}

#[test]
fn the_builder_chooses_over_the_environment_and_a_loop_tells_which_it_has() {
    on_rings(|| {
        let backend_of = |group: EventLoopGroup| {
            run(group.spawn(async { EventLoop::current().unwrap().backend() })).unwrap()
        };
        let on_mio = EventLoopGroup::builder().backend(Backend::Mio).build();
        assert_eq!(backend_of(on_mio.unwrap()), Backend::Mio);
        assert_eq!(backend_of(group("unchosen", 1)), Backend::IoUring);
        assert_eq!(run(async { this_loop().backend() }), Backend::IoUring);
    });
}

#[test]
fn an_unknown_backend_is_an_error_that_names_the_variable() {
    isolated(&[("LOOPGROUP_BACKEND", "uring")], || {
        let built = EventLoopGroup::builder().build();
        let words = ["LOOPGROUP_BACKEND", "\"uring\"", "io-uring"];
        assert_fails(built, ErrorKind::InvalidInput, &words);
        let chosen = EventLoopGroup::builder().backend(Backend::Mio).build();
        assert!(chosen.is_ok());
    });
}

/// Has the kernel refuse this thread a system call, as a container's default seccomp filter does.
#[allow(unsafe_code)]
fn forbid(call: nix::libc::c_long) {
    use nix::libc::*;

    let step = |code: u32, jf, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32),
        step(BPF_RET, 0, SECCOMP_RET_ERRNO | EPERM as u32),
        step(BPF_RET, 0, SECCOMP_RET_ALLOW),
    ];
    let program = sock_fprog {
        len: 4,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program, which has the stated length.
    let result = unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as c_ulong, &program) };
    assert_eq!(result, 0);
}

#[test]
fn a_group_that_may_not_have_rings_fails_with_the_cause_and_leaks_nothing() {
    use nix::libc::{SYS_io_uring_enter, SYS_io_uring_register, SYS_io_uring_setup};

    on_rings(|| {
        let before = descriptors();
        for call in [
            SYS_io_uring_register,
            SYS_io_uring_enter,
            SYS_io_uring_setup,
        ] {
            let refused = thread::spawn(move || {
                forbid(call);
                ring_group()
            });
            let words = ["io_uring", "seccomp"];
            assert_fails(refused.join().unwrap(), ErrorKind::PermissionDenied, &words);
            assert_eq!(descriptors(), before);
        }
    });
}

/// The ring must wake its loop, and through it mio's events must too.
#[test]
fn a_loop_that_sleeps_in_its_ring_wakes_for_input_timers_tasks_and_other_channels() {
    on_rings(|| {
        let group = group("sleeper", 1);
        let (channel, mut peer) = run(group.spawn(armed_pair())).unwrap();
        group.spawn(echo(channel));
        let listener = run(group.spawn(TcpListener::bind(ANY_PORT)))
            .unwrap()
            .unwrap();
        let addr = listener.local_addr().unwrap();
        let accepted = group.spawn(async move { listener.accept().await.map(drop) });
        let quiet = || run(until_quiet(&group.next()));

        quiet();
        peer.write_all(b"?").unwrap();
        peer.read_exact(&mut [0]).unwrap();
        quiet();
        run(group.spawn(async { loopgroup::time::sleep(Duration::from_millis(5)).await })).unwrap();
        quiet();
        let _client = TcpStream::connect(addr).unwrap();
        run(accepted).unwrap().unwrap();
    });
}

#[test]
fn a_flood_that_nobody_reads_meets_backpressure_and_loses_nothing() {
    on_rings(|| {
        run(async {
            let (mut flooded, mut flooder) = armed_pair().await;
            let (mut other, mut other_peer) = armed_pair().await;
            flooder.set_nonblocking(true).unwrap();
            let (bytes, mut sent) = (pattern(2 << 20), 0);
            while let Ok(count) = flooder.write(&bytes[sent..][..1000]) {
                sent += count;
                assert!(sent < 1 << 20, "the channel takes input without bound");
                next_turn().await;
            }
            other_peer.write_all(b"still served").unwrap();
            assert_reads(&mut other, b"still served").await;
            assert_reads(&mut flooded, &bytes[..sent]).await;
        })
    });
}

#[test]
fn more_messages_at_once_than_the_ring_has_buffers_or_entries_all_arrive_in_order() {
    on_rings(|| {
        set_descriptor_limit(2048);
        run(async {
            let mut peers = Vec::new();
            for _ in 0..700 {
                let (channel, peer) = armed_pair().await;
                task::spawn_local(echo(channel));
                peers.push(peer);
            }
            for round in 0..5 {
                // The loop is blocked meanwhile, so it finds all of these at once.
                let message = |index| format!("round {round} of peer {index:03}");
                for (index, peer) in peers.iter_mut().enumerate() {
                    peer.write_all(message(index).as_bytes()).unwrap();
                }
                for (index, peer) in peers.iter_mut().enumerate() {
                    let mut reply = vec![0; message(index).len()];
                    peer.set_nonblocking(true).unwrap();
                    until(|| peer.read_exact(&mut reply).is_ok()).await;
                    assert_eq!(reply, message(index).as_bytes());
                }
            }
            until_quiet(&this_loop()).await;
        })
    });
}

#[test]
fn a_small_write_waits_for_the_end_of_the_turn_or_a_flush() {
    on_rings(|| {
        run(async {
            let (mut channel, mut peer) = armed_pair().await;
            peer.set_nonblocking(true).unwrap();
            channel.write_all(b"hello").await.unwrap();
            assert_fails(peer.read(&mut [0; 8]), ErrorKind::WouldBlock, &[]);
            channel.flush().await.unwrap();
            peer.set_nonblocking(false).unwrap();
            assert_eq!(peer.read(&mut [0; 8]).unwrap(), 5);
        })
    });
}

#[test]
fn a_read_that_is_told_of_a_failed_send_leaves_an_error_for_the_flush() {
    on_rings(|| {
        run(async {
            let (mut channel, peer) = tcp_pair(ANY_PORT).await;
            SockRef::from(&peer)
                .set_linger(Some(Duration::ZERO))
                .unwrap();
            drop(peer);
            channel.write_all(b"lost").await.unwrap();
            channel.closed().await;
            assert_fails(
                channel.peek(&mut [0]).await,
                ErrorKind::ConnectionReset,
                &[],
            );
            assert_fails(
                channel.read(&mut [0]).await,
                ErrorKind::ConnectionReset,
                &[],
            );
            assert_fails(channel.flush().await, ErrorKind::BrokenPipe, &[]);
        })
    });
}

#[test]
fn a_runner_gives_its_backend_to_every_loop_that_it_makes() {
    on_rings(|| {
        let runner = loopgroup::Runner::new().backend("mio".parse().unwrap());
        let ran = runner.run(async |groups| {
            let loops = [
                &this_loop(),
                &groups.boss().next(),
                &groups.workers().next(),
            ];
            assert_eq!(loops.map(EventLoop::backend), [Backend::Mio; 3]);
            groups.workers().shutdown_gracefully();
            io::Result::Ok(())
        });
        ran.unwrap();
    });
}

#[test]
fn small_and_large_writes_keep_their_order_through_partial_sends() {
    on_rings(|| {
        run(async {
            let (mut channel, peer) = armed_pair().await;
            let (bytes, mut written) = (pattern(4 << 20), fill(&channel).await);
            let reader = task::spawn_blocking(|| read_all(peer));
            for len in [1, 4096, 4097, 300, 70_000, 4000, 4000].repeat(30) {
                channel.write_all(&bytes[written..][..len]).await.unwrap();
                written += len;
            }
            channel.close().await.unwrap();
            assert!(reader.await.unwrap().unwrap() == bytes[..written]);
        })
    });
}

#[test]
fn the_error_of_a_send_comes_from_the_next_write_flush_or_close() {
    on_rings(|| {
        run(async {
            for next in ["write", "flush", "close"] {
                let (mut channel, peer) = armed_pair().await;
                let peer = loopgroup::net::socket2::Socket::from(peer);
                peer.set_linger(Some(Duration::ZERO)).unwrap();
                drop(peer);
                channel.write_all(b"too late").await.unwrap();
                next_turn().await;
                let result = match next {
                    "write" => channel.write_all(b"more").await,
                    "flush" => channel.flush().await,
                    _ => channel.close().await,
                };
                let kind = result.expect_err(next).kind();
                assert!([ErrorKind::BrokenPipe, ErrorKind::ConnectionReset].contains(&kind));
            }
        })
    });
}

#[test]
fn other_threads_read_and_write_the_same_bytes_while_the_loop_sleeps() {
    on_rings(|| {
        let group = group("owner", 1);
        let pairs = run(group.spawn(join_all([armed_pair(), armed_pair()]))).unwrap();
        thread::scope(|scope| {
            for (channel, mut peer) in pairs {
                scope.spawn(|| executor::block_on(echo(channel)).unwrap());
                scope.spawn(move || {
                    for message in pattern(100_000).chunks(97) {
                        let mut reply = vec![0; message.len()];
                        peer.write_all(message).unwrap();
                        peer.read_exact(&mut reply).unwrap();
                        assert_eq!(reply, message);
                    }
                });
            }
        });
    });
}

#[test]
fn a_task_that_reads_before_it_flushes_hears_of_the_flush_before_the_answer() {
    on_rings(|| {
        run(async {
            let (mut channel, mut peer) = armed_pair().await;
            for vectored in [false, true] {
                channel.write_all(b"?").await.unwrap();
                assert!(poll!(channel.flush()).is_pending());
                next_turn().await;
                peer.read_exact(&mut [0]).unwrap();
                peer.write_all(b"!").unwrap();
                channel.readable().await.unwrap();

                let answer = &mut [0];
                let early = match vectored {
                    false => poll!(channel.read(answer)),
                    true => poll!(channel.read_vectored(&mut [IoSliceMut::new(answer)])),
                };
                assert!(early.is_pending());
                // A flush that was given up holds no read back for longer.
                channel.read_exact(answer).await.unwrap();
                assert_eq!(answer, b"!");
            }
        });
    });
}

#[test]
fn a_burst_for_a_reader_that_has_paused_waits_in_the_system() {
    const BURST: usize = 48 * 1024;
    on_rings(|| {
        run(async {
            let (mut channel, mut peer) = armed_pair().await;
            peer.write_all(&pattern(BURST)).unwrap();
            until_quiet(&this_loop()).await;
            let in_system = rustix::io::ioctl_fionread(&channel).unwrap() as usize;
            assert!(BURST - in_system <= 16 * 1024, "{in_system}");
            assert_reads(&mut channel, &pattern(BURST)).await;
        })
    });
}

/// A daemon builds its group, forks, and serves in the child.
#[test]
#[allow(unsafe_code)]
fn a_ring_that_was_made_before_a_fork_goes_on_receiving_in_the_child() {
    use rustix::process::{Pid, WaitOptions, waitpid};

    unsafe extern "C" {
        fn fork() -> i32;
        fn alarm(seconds: u32) -> u32;
        fn _exit(status: i32) -> !;
    }

    on_rings(|| {
        let group = ring_group().unwrap();
        // SAFETY: the only other thread is the harness's, which holds no lock while it waits.
        if let Some(child) = Pid::from_raw(unsafe { fork() }) {
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            return assert_eq!(status.exit_status(), Some(0));
        }
        // SAFETY: this only sets a timer, which ends a child that spins.
        unsafe { alarm(PATIENCE.as_secs() as u32) };
        let served = executor::block_on(group.spawn(async {
            let (mut channel, mut peer) = armed_pair().await;
            // That uses each of the ring's buffers several times.
            for _ in 0..1000 {
                peer.write_all(b"?").unwrap();
                assert_reads(&mut channel, b"?").await;
            }
        }));
        // SAFETY: it ends the process, and runs nothing of the harness's.
        unsafe { _exit(served.is_err().into()) }
    });
}

#[test]
fn a_pipeline_fails_if_the_ring_could_not_send_its_reply() {
    on_rings(|| {
        run(async {
            let (channel, mut peer) = armed_pair().await;
            peer.write_all(b"line\n").unwrap();
            let resets = SockRef::from(&peer).set_linger(Some(Duration::ZERO));
            let mut peer = resets.map(|()| peer).ok();
            let pipeline = Pipeline::new(channel).codec(LinesCodec::new(16));
            let echo = pipeline.run(async |line, ctx| {
                drop(peer.take());
                ctx.write(line).await?;
                loopgroup::time::sleep(Duration::from_millis(20)).await;
                ctx.close();
                Ok(())
            });
            echo.await.unwrap_err();
        })
    });
}

#[test]
fn a_handlers_flush_waits_for_the_ring() {
    on_rings(|| {
        run(async {
            let (channel, mut peer) = armed_pair().await;
            peer.write_all(b"line\n").unwrap();
            let pipeline = Pipeline::new(channel).codec(LinesCodec::new(16));
            let echo = pipeline.run(async |line, ctx| {
                ctx.write(line).await?;
                task::yield_now().await;
                ctx.flush().await?;
                // This blocks the loop, so the ring can send nothing more.
                peer.read_exact(&mut [0; 5])?;
                peer.shutdown(std::net::Shutdown::Write)
            });
            echo.await.unwrap();
        })
    });
}
