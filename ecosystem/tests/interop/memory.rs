//! What a connection holds while it waits. The heap is counted by thread, so other tests do not show.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, join};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::interop::hyper1::serve;
use loopgroup::net::{Channel, UnixChannel};
use loopgroup::task::spawn_local;
use loopgroup::time;

use crate::fixtures::*;

const CONNECTIONS: usize = 32;
/// More than a socket takes, and than any of the loop's buffers.
const LARGE: usize = 300_000;

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting does not allocate.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_add_unsigned(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_sub_unsigned(layout.size()));
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Asserts the most that `open` leaves on the heap for a pair of channels, once that has been quiet for a second.
#[track_caller]
fn assert_holds<T>(most: isize, open: impl AsyncFn(UnixChannel, UnixChannel) -> T) {
    let held = loopgroup::block_on(async {
        let (mut kept, mut growths) = (Vec::new(), Vec::new());
        for _ in 0..CONNECTIONS {
            let (client, server) = UnixChannel::pair().unwrap();
            let before = LIVE_BYTES.get();
            let opened = open(client, server).await;
            time::pause();
            time::sleep(Duration::from_secs(1)).await;
            time::resume();
            growths.push(LIVE_BYTES.get() - before);
            kept.push(opened);
        }
        // The median leaves out those for which the loop's own buffers and tables have grown.
        growths.sort();
        growths[CONNECTIONS / 2]
    });
    assert!(held <= most, "{held} bytes");
}

/// Has a large body echoed, and then a small one as a busy client.
async fn use_http<C: AsyncRead + AsyncWrite + Unpin>(
    mut client: C,
    server: impl AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
) -> C {
    let echo = async |request: Request<Incoming>| {
        let body = request.collect().await?.to_bytes();
        hyper::Result::Ok(Response::new(Full::new(body)))
    };
    spawn_local(serve(server, service_fn(echo)));
    for mut body in [pattern(LARGE), pattern(10)] {
        let head = format!("POST / HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len());
        client
            .write_all(&[head.as_bytes(), &body].concat())
            .await
            .unwrap();
        client.flush().await.unwrap();
        read_through(&mut client, "\r\n\r\n").await;
        client.read_exact(&mut body).await.unwrap();
    }
    client
}

#[test]
fn an_idle_http1_connection_holds_no_buffer() {
    assert_holds(1200, use_http);
}

#[test]
fn idle_tls_streams_hold_no_buffer_with_or_without_http() {
    let identity = Identity::new();
    let (connector, acceptor) = (identity.connector(), identity.acceptor());
    let secure = async |client, server| {
        let (client, server) = join!(
            connector.connect("localhost", client),
            acceptor.accept(server)
        );
        (client.unwrap(), server.unwrap())
    };
    // These count both ends.
    assert_holds(8500, async |client, server| {
        let (mut one, mut other) = secure(client, server).await;
        for _ in 0..2 {
            let (sent, mut received) = (pattern(LARGE), vec![0; LARGE]);
            let write = async { one.write_all(&sent).await.and(one.flush().await).unwrap() };
            // Reads that are smaller than a record leave plaintext over.
            let read = async {
                for part in received.chunks_mut(5000) {
                    other.read_exact(part).await.unwrap();
                }
            };
            join!(write, read);
            (one, other) = (other, one);
        }
        (one, other)
    });
    assert_holds(9200, async |client, server| {
        let (client, server) = secure(client, server).await;
        use_http(client, server).await
    });
}

#[test]
fn the_start_of_a_preface_does_not_keep_a_buffer_of_the_loops() {
    let app = hello();
    assert_holds(1200, async |client, server| {
        // This grows a buffer, and gives it to the loop.
        let (mut other, served) = UnixChannel::pair().unwrap();
        let served = spawn_local(serve(served, app.clone()));
        other.write_all(&GET.repeat(100)).await.unwrap();
        other.close().await.unwrap();
        read_rest(other).await;
        served.await.unwrap().unwrap();

        spawn_local(serve(server, app.clone()));
        (&client).write_all(&PREFACE[..1]).await.unwrap();
        client
    });
}
