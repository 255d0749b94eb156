//! What a message costs, counted and not timed.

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
        // The first message that has to be waited for sizes the loop's queues.
        allocations().await;
        workers.submit(|| ()).await.unwrap();
        allocations().await;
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
