//! Groups, tasks and values that many of the tests need.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{fmt, fs, io};

use loopgroup::net::TcpChannel;
use loopgroup::task::{spawn_blocking, yield_now};
use loopgroup::{EventLoop, EventLoopGroup, GroupBuilder, Server, ServerBootstrap};

use crate::support::{NEVER, PATIENCE, eventually, on_log, run, text_of};
pub(crate) use crate::support::{block, ms, on_drop, paused};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);

/// Its loops are `test-0` and so on, and its shutdown timeout is never reached by mere slowness.
pub(crate) fn builder(size: usize) -> GroupBuilder {
    let builder = EventLoopGroup::builder().size(size).name("test");
    builder.shutdown_timeout(NEVER)
}

pub(crate) fn group(size: usize) -> EventLoopGroup {
    builder(size).build().unwrap()
}

/// Stops a group, and waits until all its loops have ended.
pub(crate) fn terminate(group: &EventLoopGroup) {
    group.shutdown_now();
    run(group.terminated()).unwrap();
}

pub(crate) fn current() -> EventLoop {
    EventLoop::current().unwrap()
}

pub(crate) fn thread_of(event_loop: &EventLoop) -> ThreadId {
    run(event_loop.submit(|| thread::current().id())).unwrap()
}

/// Returns once every task that was spawned before has been polled.
pub(crate) fn settle(event_loop: &EventLoop) {
    run(event_loop.spawn(yield_now())).unwrap();
}

/// Starts blocking jobs. Each sends its index when it begins, and lasts until it is released.
pub(crate) fn held_jobs(count: usize) -> (Vec<mpsc::Sender<()>>, mpsc::Receiver<usize>) {
    let (begin, begun) = mpsc::channel();
    let start = |index| {
        let (begin, (release, released)) = (begin.clone(), mpsc::channel());
        spawn_blocking(move || (begin.send(index), released.recv()));
        release
    };
    ((0..count).map(start).collect(), begun)
}

pub(crate) fn assert_jobs_run_at_once(count: usize) {
    run(async {
        let (_releases, begun) = held_jobs(count);
        for running in 0..count {
            let next = begun.recv_timeout(PATIENCE);
            assert!(next.is_ok(), "only {running} of {count} run at once");
        }
    });
}

/// Waits for a fifth of a second in which `reading` does not change, and returns it.
#[track_caller]
pub(crate) fn at_rest<T: PartialEq>(what: &str, reading: impl Fn() -> T) -> T {
    eventually(what, || {
        let before = reading();
        thread::sleep(ms(200));
        reading() == before
    });
    reading()
}

#[track_caller]
pub(crate) fn panic_of<T>(code: impl FnOnce() -> T) -> String {
    let payload = catch_unwind(AssertUnwindSafe(code)).err().expect("a panic");
    match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => payload.downcast::<&str>().unwrap().to_string(),
    }
}

#[track_caller]
pub(crate) fn assert_says(text: impl fmt::Display, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// A future that owns `value` and never ends.
pub(crate) async fn hold<T>(value: T) {
    let _value = value;
    std::future::pending().await
}

/// What happened, in order, on any threads.
#[derive(Clone)]
pub(crate) struct Journal<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Journal<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn note(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    /// A closure that notes `entry`.
    pub(crate) fn noting(&self, entry: T) -> impl FnOnce() + use<T> {
        let journal = self.clone();
        move || journal.note(entry)
    }

    pub(crate) fn entries(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

impl Journal<ThreadId> {
    /// A value that notes the thread that drops it.
    pub(crate) fn witness(&self) -> impl Send + use<> {
        let journal = self.clone();
        on_drop(move || journal.note(thread::current().id()))
    }
}

/// Collects the whole process's `tracing` messages. For an isolated test.
pub(crate) fn capture_log() -> Journal<String> {
    let log = Journal::new();
    let writer = log.clone();
    on_log(move |event| writer.note(text_of(event)));
    log
}

/// The `/proc` status of each thread of this process whose name starts with `prefix`.
pub(crate) fn threads_named(prefix: &str) -> Vec<String> {
    fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
        .filter(|status| status.starts_with(&format!("Name:\t{prefix}")))
        .collect()
}

/// An echo server whose handle has been dropped.
pub(crate) fn serve_echo(boss: &EventLoopGroup, workers: &EventLoopGroup) -> SocketAddr {
    echo_server(boss, workers).local_addr()
}

pub(crate) fn echo_server(boss: &EventLoopGroup, workers: &EventLoopGroup) -> Server {
    let bootstrap = ServerBootstrap::new(boss, workers).child_handler(echo);
    run(bootstrap.bind("127.0.0.1:0")).unwrap()
}

pub(crate) async fn echo(channel: TcpChannel) -> io::Result<()> {
    futures::io::copy(&channel, &mut &channel).await.map(drop)
}

/// Connects to an echo server, and checks that it answers.
pub(crate) fn greet(addr: SocketAddr) -> TcpStream {
    let mut client = TcpStream::connect(addr).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.write_all(b"hello").unwrap();
    let mut reply = [0; 5];
    client.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"hello");
    client
}

/// Connects to an echo server, and tells whether it answers or closes the connection.
pub(crate) fn is_served(addr: SocketAddr) -> bool {
    let mut client = TcpStream::connect(addr).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    let reply = client
        .write_all(b"?")
        .and_then(|()| client.read_exact(&mut [0]));
    if let Err(error) = &reply {
        assert_ne!(error.kind(), io::ErrorKind::WouldBlock, "it does neither");
    }
    reply.is_ok()
}
