//! What a message and a connection cost, counted and not timed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::MaybeUninit;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::net::socket2::SockRef;
use tokio_test::task;

use crate::fixtures::*;
use crate::support::{eventually, run};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static RELEASES: Cell<u64> = const { Cell::new(0) };
}

/// How many more blocks the calling thread has allocated than it has freed.
pub(crate) fn live_blocks() -> u64 {
    ALLOCATIONS.get().wrapping_sub(RELEASES.get())
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        RELEASES.set(RELEASES.get() + 1);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn steady_echo_allocates_nothing() {
    /// Answers each message with the number of allocations that its thread has made.
    async fn serve(mut channel: TcpChannel) -> std::io::Result<()> {
        let mut buf = [0; 64];
        while channel.read(&mut buf).await? > 0 {
            channel.write_all(&ALLOCATIONS.get().to_be_bytes()).await?;
        }
        Ok(())
    }

    run(async {
        let workers = group("worker", 1);
        let bootstrap = loopgroup::ServerBootstrap::new(&workers, &workers).child_handler(serve);
        let mut client = connect(bootstrap.bind(ANY_PORT).await.unwrap().local_addr()).await;
        let mut allocations = async || {
            let mut count = [0; 8];
            client.write_all(b"?").await.unwrap();
            client.read_exact(&mut count).await.unwrap();
            u64::from_be_bytes(count)
        };
        // The first message that has to be waited for sizes the loop's queues, and io_uring takes
        // a few more to begin reading ahead.
        for _ in 0..8 {
            allocations().await;
            workers.submit(|| ()).await.unwrap();
        }
        let warm = allocations().await;
        assert!(warm > 0);
        for _ in 0..1000 {
            assert_eq!(allocations().await, warm);
        }
    });
}

/// A read that made its system call would find the second message.
#[test]
fn only_epoll_spares_the_read_after_a_short_one() {
    run(async {
        let (mut near, mut far) = tcp_pair(ANY_PORT).await;
        let mut buf = [0; 64];
        far.write_all(b"first").await.unwrap();
        assert_eq!(near.read(&mut buf).await.unwrap(), 5);

        SockRef::from(&far).send(b"second").unwrap();
        eventually("it arrives", || {
            SockRef::from(&near)
                .peek(&mut [MaybeUninit::uninit()])
                .is_ok()
        });
        let spared = task::spawn(near.read(&mut [0])).poll().is_pending();
        assert_eq!(spared, cfg!(not(mio_unsupported_force_poll_poll)));
        assert!(near.read(&mut buf).await.unwrap() >= 5);
    });
}

/// The README's figure, measured as `benches/peers` measures it: the growth in resident memory of
/// a server with one loop, which also accepts.
#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn an_idle_line_connection_takes_no_more_than_the_readme_says() {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpStream};
    use std::time::Duration;

    use loopgroup::{codec::LinesCodec, pipeline::Pipeline};

    use crate::child::Child;
    use crate::support::{PATIENCE, backend_bytes, isolated, resident_bytes, set_descriptor_limit};

    const CONNECTIONS: usize = 15_000;
    /// With debug assertions mio keeps a selector's id in each socket, which adds this much.
    const DEBUG_BYTES: usize = if cfg!(debug_assertions) { 32 } else { 0 };
    /// The README rounds one measurement, and the heap grows in steps of up to 128 KiB.
    const RESOLUTION: usize = (128 << 10) / CONNECTIONS;

    async fn echo_lines(channel: TcpChannel) -> std::io::Result<()> {
        Pipeline::new(channel)
            .codec(LinesCodec::new(8 * 1024))
            .run(async |line, ctx| ctx.write(line).await)
            .await
    }

    fn serve() {
        let group = group("worker", 1);
        let bootstrap = loopgroup::ServerBootstrap::new(&group, &group).child_handler(echo_lines);
        let server = run(bootstrap.bind(ANY_PORT)).unwrap();
        println!("listening on {}", server.local_addr());
        println!("process {}", std::process::id());
        std::thread::sleep(PATIENCE);
    }

    fn claimed_bytes() -> usize {
        let readme = include_str!("../../README.md");
        let row = readme.split_once("| Memory per idle line connection");
        let figure = row.unwrap().1.split('|').nth(1).unwrap();
        figure.trim().trim_end_matches(" B").parse().unwrap()
    }

    if std::env::var_os("LOOPGROUP_SANITIZER").is_some() {
        return;
    }
    isolated(&[], || {
        set_descriptor_limit((CONNECTIONS as u64 + 100) * 5 / 4);
        let mut server = Child::start(serve);
        let addr: SocketAddr = server.expect("listening on ").parse().unwrap();
        let pid = server.expect("process ").parse().unwrap();
        let connect = |_| {
            let mut client = TcpStream::connect(addr).unwrap();
            // A reset at the end leaves no port in TIME_WAIT.
            let no_linger = SockRef::from(&client).set_linger(Some(Duration::ZERO));
            no_linger.unwrap();
            client.set_read_timeout(Some(PATIENCE)).unwrap();
            client.write_all(b"hello\n").unwrap();
            client.read_exact(&mut [0; 6]).unwrap();
            client
        };
        // The first few connections pay for what is set up once.
        let _first = Vec::from_iter((0..16).map(connect));
        let before = resident_bytes(pid);
        let _idle = Vec::from_iter((0..CONNECTIONS).map(connect));
        let each = (resident_bytes(pid) - before) / CONNECTIONS;
        println!("{each} bytes for each idle connection");
        let limit = claimed_bytes() + RESOLUTION + DEBUG_BYTES + backend_bytes();
        assert!(each <= limit, "{each} bytes is more than {limit}");
    });
}
