//! The handshake of either side, with its deadline, and the queue that paces a storm of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_channel::oneshot;
use futures_io::{AsyncRead, AsyncWrite};

use super::stream::TlsStream;
use crate::event_loop::clock::after;
use crate::event_loop::{EventLoop, LoopId, TaskInfo};
use crate::io_error::timed_out;
use crate::net::buffers;
use crate::task::{NewTask, last_moment, yield_now};
use crate::time;

pub(super) async fn handshake<S>(mut tls: TlsStream<S>, limit: Duration) -> io::Result<TlsStream<S>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let is_server = tls.session.is_server();
    let (mut deadline, mut drain) = (time::sleep(limit), is_server.then(crate::shutting_down));
    let mut hello = Vec::new();
    loop {
        let exchange = |cx: &mut Context<'_>| {
            match poll_exchange(&mut tls, cx) {
                // The caller could not try again, since this owns the stream.
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::Interrupted => {
                    cx.waker().wake_by_ref();
                }
                Poll::Ready(read) => return Poll::Ready(read),
                Poll::Pending => {}
            }
            if drain
                .take_if(|it| Pin::new(it).poll(cx).is_ready())
                .is_some()
            {
                deadline.reset(deadline.deadline().min(time::now() + last_moment()));
            }
            ready!(Pin::new(&mut deadline).poll(cx));
            Poll::Ready(Err(match is_server && drain.is_none() {
                true => abandoned("the server is shutting down"),
                false => timed_out(format!("the TLS handshake did not finish within {limit:?}")),
            }))
        };
        match poll_fn(exchange).await? {
            None => break,
            Some(0) if is_server => return Err(abandoned("the client left")),
            Some(0) => {
                let problem = "the server left in the middle of the TLS handshake";
                return Err(io::Error::new(ErrorKind::UnexpectedEof, problem));
            }
            // The answer to the peer's hello is the costly step. Later ones do not queue again.
            Some(len) if tls.session.state().protocol_version().is_none() => {
                if is_server {
                    let input = &tls.session.unfinished;
                    hello.extend(&input[input.len() - len..]);
                }
                let began = time::now();
                wait_for_turn().await;
                deadline.reset(after(deadline.deadline(), time::now() - began));
            }
            Some(_) => {}
        }
        let mut records = take(&mut tls.session.unfinished);
        tls.session.decrypt(&mut records, &mut []);
    }
    tls.session.server_name = server_name(&hello);
    Ok(tls)
}

/// Sends this side's records, and reads some of the peer's. Gives `None` once the handshake is over.
fn poll_exchange<S>(tls: &mut TlsStream<S>, cx: &mut Context<'_>) -> Poll<io::Result<Option<usize>>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let flushed = Pin::new(&mut *tls).poll_flush(cx);
    if tls.session.state().is_handshaking() {
        tls.session.check()?;
    }
    ready!(flushed)?;
    if !tls.session.state().is_handshaking() {
        return Poll::Ready(Ok(None));
    }
    buffers::poll_read(Pin::new(&mut tls.stream), cx, buffers::SIZE, |records| {
        tls.session.unfinished.extend_from_slice(records);
        Some(records.len())
    })
}

/// An unbuffered connection does not tell the name, so rustls's other reader is shown the hello too.
fn server_name(mut hello: &[u8]) -> Option<Box<str>> {
    let mut reader = rustls::server::Acceptor::default();
    while !hello.is_empty() {
        reader.read_tls(&mut hello).ok()?;
        if let Some(accepted) = reader.accept().ok()? {
            return accepted.client_hello().server_name().map(Into::into);
        }
    }
    None
}

fn abandoned(reason: &str) -> io::Error {
    let problem = format!("the TLS handshake was abandoned: {reason}");
    io::Error::new(ErrorKind::ConnectionAborted, problem)
}

thread_local! {
    /// The handshakes that wait on this loop. It is `Some` while a task is letting them go on.
    static WAITING: RefCell<Option<(LoopId, VecDeque<oneshot::Sender<()>>)>> = const { RefCell::new(None) };
}

/// Lets a loop's handshakes go on one at a time, in their order.
///
/// Thousands of them in the loop's queue of events would keep every established connection waiting behind
/// them. Here only one is ever ready to run. A task of its own wakes them, and not each the next, so that
/// one which is no longer polled holds up no other.
async fn wait_for_turn() {
    /// Ends the queue when its task ends, or is dropped.
    struct Pacer;

    impl Drop for Pacer {
        fn drop(&mut self) {
            let _woken_by_the_drop = WAITING.try_with(RefCell::take);
        }
    }

    let Some(here) = EventLoop::current() else {
        return;
    };
    // A handshake that does not queue drops its `go`, and so goes on at once.
    let (go, turn) = oneshot::channel();
    let is_first = WAITING.with_borrow_mut(|waiting| {
        let is_first = waiting.is_none();
        let (id, queue) = waiting.get_or_insert_with(|| (here.id(), VecDeque::new()));
        // The queue may be another loop's, as where test channels share a thread.
        if !is_first && *id == here.id() {
            queue.push_back(go);
        }
        is_first
    });
    if is_first {
        let (pacer, task) = (Pacer, TaskInfo::here().named("the queue of TLS handshakes"));
        NewTask::runtime(task.in_background()).spawn(&here, async move {
            let _pacer = pacer;
            while let Some(go) = WAITING.with_borrow_mut(|it| it.as_mut()?.1.pop_front()) {
                let _ = go.send(());
                yield_now().await;
            }
        });
    }
    let _ = turn.await;
}
