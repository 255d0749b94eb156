//! Signals. Every test that catches one has a process of its own.

use std::future::pending;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use futures::{FutureExt, StreamExt};
use loopgroup::signal::{self, Signal, Signals};
use rustix::process::{Signal as Sent, setpriority_process};
use rustix::thread::{CpuSet, gettid, sched_getcpu, sched_setaffinity};
use signal_hook::low_level::raise;
use tokio_test::{assert_pending, assert_ready_eq, task};

use crate::child::Child;
use crate::fixtures::*;
use crate::support::{isolated, run, thread_names};

/// How long after a request to stop another one ends the process.
const GRACE: Duration = Duration::from_secs(1);

#[test]
fn shutdown_catches_from_the_call_on_and_tells_every_listener() {
    isolated(&[], || {
        run(async {
            for signal in [Signal::INTERRUPT, Signal::TERMINATE] {
                let (mut first, second) =
                    (signal::shutdown().unwrap(), signal::shutdown().unwrap());
                assert_eq!((&mut first).now_or_never(), None);
                raise(signal.as_raw()).unwrap();
                first.await;
                second.await;
            }
        });
    });
}

/// timeout(1) signals its child, and then its process group.
#[test]
fn a_request_that_arrives_twice_does_not_end_the_process() {
    isolated(&[], || {
        run(async {
            let stop = signal::shutdown().unwrap();
            raise(Signal::TERMINATE.as_raw()).unwrap();
            raise(Signal::TERMINATE.as_raw()).unwrap();
            stop.await;
            raise(Signal::INTERRUPT.as_raw()).unwrap();
            drop(signal::shutdown().unwrap());
            raise(Signal::TERMINATE.as_raw()).unwrap();
        });
    });
}

#[test]
fn a_signal_a_second_later_ends_the_process() {
    for (first, second) in [
        (Sent::INT, Sent::INT),
        (Sent::TERM, Sent::TERM),
        (Sent::INT, Sent::TERM),
    ] {
        let mut program = Child::start(|| {
            run(async {
                let stop = signal::shutdown().unwrap();
                println!("ready");
                stop.await;
                println!("draining");
                pending().await
            })
        });
        program.expect("ready");
        program.signal(first);
        program.expect("draining");
        thread::sleep(GRACE);
        program.signal(second);
        assert_eq!(program.wait().signal(), Some(second.as_raw()));
    }
}

fn signal_twice_on_a_stuck_loop() {
    run(async {
        let _unpolled = signal::shutdown().unwrap();
        raise(Signal::INTERRUPT.as_raw()).unwrap();
        thread::sleep(GRACE);
        raise(Signal::TERMINATE.as_raw()).unwrap();
    })
}

#[test]
fn a_signal_a_second_later_ends_a_process_whose_loop_is_stuck() {
    let program = Child::start(signal_twice_on_a_stuck_loop);
    assert_eq!(program.wait().signal(), Some(Sent::TERM.as_raw()));
}

#[test]
fn a_forced_exit_as_pid_1_is_not_a_crash() {
    if process::id() == 1 {
        return signal_twice_on_a_stuck_loop();
    }
    let as_pid_1 = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--user", "--pid", "--fork"]);
        unshare
    };
    let trial = as_pid_1().arg("true").output();
    if !trial.as_ref().is_ok_and(|trial| trial.status.success()) {
        return eprintln!("skipped, since no PID namespace can be made: {trial:?}");
    }
    let output = as_pid_1()
        .arg(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact"])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(143), "{output:?}");
}

#[test]
fn the_first_signal_ends_the_process_once_nothing_listens() {
    let program = Child::start(|| {
        run(async { drop(signal::shutdown().unwrap()) });
        raise(Signal::TERMINATE.as_raw()).unwrap();
    });
    assert_eq!(program.wait().signal(), Some(Sent::TERM.as_raw()));
}

/// The two threads share a core and the loop has the priority, so it runs in mid-handler.
#[test]
fn a_loop_that_overtakes_the_signal_handler_does_not_make_the_first_signal_fatal() {
    for _ in 0..5 {
        let program = Child::start(|| {
            let mut core = CpuSet::new();
            core.set(sched_getcpu());
            sched_setaffinity(None, &core).unwrap();
            let home = group("home", 1);
            let stop = run(home.submit(signal::shutdown)).unwrap().unwrap();
            let stopped = home.spawn(stop);
            run(home.submit(|| ())).unwrap();
            setpriority_process(Some(gettid()), 10).unwrap();
            run(until_quiet(&home.loops()[0]));
            raise(Signal::TERMINATE.as_raw()).unwrap();
            run(stopped).unwrap();
        });
        let status = program.wait();
        assert!(status.success(), "{status}");
    }
}

#[test]
fn every_stream_gets_its_own_signals_with_no_extra_thread() {
    isolated(&[], || {
        let threads = thread_names(process::id());
        run(async {
            let mut both = task::spawn(Signals::new([Signal::HANGUP, Signal::USER_1]).unwrap());
            let mut hangups = Signals::new([Signal::HANGUP]).unwrap();
            for signal in [
                Signal::USER_1,
                Signal::HANGUP,
                Signal::USER_1,
                Signal::HANGUP,
            ] {
                assert_pending!(both.poll_next());
                raise(signal.as_raw()).unwrap();
                until(|| both.is_woken()).await;
                assert_ready_eq!(both.poll_next(), Some(signal));
                if signal == Signal::HANGUP {
                    assert_eq!(hangups.recv().await, Some(signal));
                }
            }
            assert_eq!(hangups.next().now_or_never(), None);
            assert_eq!(thread_names(process::id()), threads);
        });
    });
}

#[test]
fn a_flood_of_one_signal_hides_no_other() {
    isolated(&[], || {
        run(async {
            let mut signals = Signals::new([Signal::USER_1, Signal::USER_2]).unwrap();
            for _ in 0..5000 {
                raise(Signal::USER_1.as_raw()).unwrap();
            }
            raise(Signal::USER_2.as_raw()).unwrap();
            assert_eq!(
                [signals.recv().await, signals.recv().await],
                [Some(Signal::USER_1), Some(Signal::USER_2)]
            );
        });
    });
}

/// No event marks the middle of a drop, so signals come without pause during many drops.
#[test]
fn dropping_a_stream_raises_no_sigpipe() {
    static DONE: AtomicBool = AtomicBool::new(false);
    isolated(&[], || {
        run(async {
            let mut broken_pipes = Signals::new([Signal::from_raw(Sent::PIPE.as_raw())]).unwrap();
            drop(Signals::new([Signal::USER_1]).unwrap());
            let sender = thread::spawn(|| {
                while !DONE.load(Ordering::Relaxed) {
                    raise(Signal::USER_1.as_raw()).unwrap();
                    thread::yield_now();
                }
            });
            for _ in 0..2000 {
                drop(Signals::new([Signal::USER_1]).unwrap());
            }
            DONE.store(true, Ordering::Relaxed);
            sender.join().unwrap();
            next_turn().await;
            assert_eq!(broken_pipes.recv().now_or_never(), None);
        });
    });
}

#[test]
fn a_stream_ends_with_its_loop() {
    isolated(&[], || {
        let mut signals = run(async { Signals::new([Signal::USER_1]).unwrap() });
        assert_eq!(run(signals.recv()), None);
    });
}

#[test]
fn a_signal_that_cannot_be_caught_is_named() {
    run(async {
        for (number, name) in [
            (Sent::KILL.as_raw(), "SIGKILL"),
            (Sent::SEGV.as_raw(), "SIGSEGV"),
            (-1, "signal -1"),
            (100, "signal 100"),
            (500, "signal 500"),
        ] {
            assert_fails(
                Signals::new([Signal::from_raw(number)]),
                ErrorKind::InvalidInput,
                &[name],
            );
        }
    });
}

#[test]
fn catching_signals_needs_a_loop() {
    assert_fails(
        signal::shutdown(),
        ErrorKind::Other,
        &["signal::shutdown", "block_on"],
    );
    assert_fails(
        Signals::new([Signal::HANGUP]),
        ErrorKind::Other,
        &["block_on"],
    );
}
