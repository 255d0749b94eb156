//! A server's QUIC connection: its streams, and how it ends.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use quinn::{Connection, ConnectionError, RecvStream, SendStream, VarInt};

use crate::bootstrap::{HandlerClone, log_failure};
use crate::io_error::timed_out;
use crate::net::{Channel, ChannelInfo, CloseReason};
use crate::task::entry::shutting_down;
use crate::task::{JoinSet, last_moment};
use crate::{panic, time};

/// The error code of a stream or a connection that has been given up.
const GIVEN_UP: VarInt = VarInt::from_u32(1);
/// The error code of a stream that has come too late in a drain, and which no handler has seen.
const REFUSED: VarInt = VarInt::from_u32(2);
/// The flow control windows of a connection that waits for its output to arrive.
const CLOSING_WINDOW: u32 = 8 << 20;
/// How long a closing connection waits for a silent peer that has every byte.
const VANISHED_AFTER: Duration = Duration::from_secs(3);
/// How long a closing connection waits for a peer that takes nothing.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A connection that a [QUIC server](super) has accepted. It dereferences to quinn's `Connection`.
///
/// It closes when its handler has returned, so the handler should await whatever uses its streams:
///
/// | The handler | The peer gets |
/// | --- | --- |
/// | Returns `Ok` | All that was written, and then a close with code 0, as by [`finish`](Self::finish) |
/// | Fails, panics or outlasts a shutdown, or the channel is [aborted](ChannelInfo::abort) | A close with code 1 at once, and no end on a stream that is unfinished |
///
/// Its info has the addresses of the handshake. `remote_address` follows a client that moves, and `stats` counts the bytes.
#[derive(Clone, Debug)]
pub struct QuicChannel {
    connection: Connection,
    info: ChannelInfo,
}

impl Channel for QuicChannel {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }
}

impl Deref for QuicChannel {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl QuicChannel {
    /// Serves each bidirectional stream that the client opens with a clone of `handler`. One that has to wait
    /// goes on in a local task.
    ///
    /// A stream is finished if its handler returns `Ok`. If that fails, panics or is cut, the stream is reset
    /// with code 1, so that the client does not take a part for the whole. The error is logged.
    ///
    /// This returns once the connection has closed and the handlers have ended. At a
    /// [shutdown](crate::shutting_down) it returns when the client has the last byte of the streams that were open
    /// or on their way. A later one is reset with code 2, or meets the connection's close with code 0. Either way
    /// no handler has seen it, and it can be repeated elsewhere.
    ///
    /// Work that lasts as long as the connection, such as a loop over `read_datagram`, should stop when this
    /// returns. Race the two with `select`, since a `join` would hold up a drain.
    ///
    /// # Errors
    ///
    /// Fails if the connection breaks or times out.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future resets the streams that are unfinished.
    pub async fn serve_streams<H>(&self, handler: H) -> io::Result<()>
    where
        H: AsyncFnOnce(&mut SendStream, &mut RecvStream) -> io::Result<()> + Clone + 'static,
    {
        let (mut streams, mut shutdown) = (JoinSet::new(), shutting_down());
        let (mut accept, mut grace) = (pin!(self.accept_bi()), None);
        let (mut is_closed_to_new, mut has_served) = (false, false);
        let served = Rc::new(ServedStreams {
            channel: self.clone(),
            undelivered: RefCell::default(),
        });
        let lost = poll_fn(|cx| {
            while let Poll::Ready(accepted) = accept.as_mut().poll(cx) {
                accept.set(self.accept_bi());
                match accepted {
                    Ok((mut send, mut receive)) if is_closed_to_new => {
                        _ = (send.reset(REFUSED), receive.stop(REFUSED))
                    }
                    Ok(stream) => {
                        // Most small requests have arrived whole, and need no task.
                        let mut work = Box::pin(served.clone().serve(stream, handler.clone()));
                        if at_once(&mut work).is_none() {
                            streams.spawn_local(work);
                        }
                    }
                    Err(error) => return Poll::Ready(Some(error)),
                }
                has_served = true;
            }
            while let Poll::Ready(Some(_)) = streams.poll_join_next(cx) {}
            ready!(Pin::new(&mut shutdown).poll(cx));
            let grace = grace.get_or_insert_with(|| {
                self.set_max_concurrent_bi_streams(0u8.into());
                // A stream may be on its way, most of all if the client has only just connected.
                time::sleep(match has_served {
                    true => last_moment().min(2 * self.rtt()),
                    false => last_moment().saturating_sub(self.info.age()),
                })
            });
            ready!(Pin::new(grace).poll(cx));
            is_closed_to_new = true;
            match streams.is_empty() {
                true => Poll::Ready(None),
                false => Poll::Pending,
            }
        })
        .await;
        while streams.join_next().await.is_some() {}
        served.delivered().await;
        match lost {
            None | Some(ConnectionError::ApplicationClosed(_) | ConnectionError::LocallyClosed) => {
                Ok(())
            }
            Some(error) => Err(error.into()),
        }
    }

    /// Opens a unidirectional stream, and has `write` fill it. It is finished if that returns `Ok`, and otherwise
    /// reset with code 1. A stream from quinn's `open_uni` is finished whenever it is dropped, even after an error.
    ///
    /// ```
    /// use loopgroup::interop::quinn011::QuicChannel;
    ///
    /// async fn serve(connection: QuicChannel) -> std::io::Result<()> {
    ///     let news = connection.clone();
    ///     connection.serve_streams(async move |send, _| {
    ///         news.send_stream(async |news| Ok(news.write_all(b"somebody has asked").await?)).await?;
    ///         Ok(send.write_all(b"the answer").await?)
    ///     }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the connection has closed, or with the error of `write`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future resets the stream.
    pub async fn send_stream<T>(
        &self,
        write: impl AsyncFnOnce(&mut SendStream) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut guard = ResetIfDropped(None);
        let written = write(guard.0.insert(self.open_uni().await?)).await?;
        guard.0 = None;
        Ok(written)
    }

    /// Waits until the peer has all that has been written to the streams, with their ends, and then closes the
    /// connection with `code`. quinn's own `close` drops what is on its way.
    ///
    /// # Errors
    ///
    /// Fails as [`flush`](Self::flush) does, and then closes with code 1.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the connection with code 1.
    pub async fn finish(&self, code: VarInt, reason: &[u8]) -> io::Result<()> {
        let _unless_closed = GiveUpIfDropped(self);
        let _unseen_until_the_close = self.deliver().await?;
        // quinn's `close` would replace the peer's reason.
        if self.close_reason().is_none() {
            self.close(code, reason);
        }
        Ok(())
    }

    /// Waits until the peer has all that has been written to the streams, or the connection has closed. That takes
    /// about twenty round trips, and at least a tenth of a second.
    ///
    /// It is for a connection that is about to end, since it sets the windows of flow control to 8 MiB. A peer that
    /// has every byte but does not answer for 3 s has vanished, and its connection is closed.
    ///
    /// # Errors
    ///
    /// Fails if the peer takes nothing for 60 s.
    ///
    /// # Cancel safety
    ///
    /// This future only waits.
    pub async fn flush(&self) -> io::Result<()> {
        self.deliver().await.map(drop)
    }

    /// quinn does not tell what is unacknowledged. But once the peer acknowledges a new packet, quinn repeats every
    /// older one that was lost. So all has arrived when the peer answers and nothing more is sent to the streams.
    /// That must happen twice in a row, since one answer may be to an old packet.
    async fn deliver(&self) -> io::Result<Option<SendStream>> {
        // Longer than quinn waits for an answer: that is the round trip, four times its variance, and the peer's delay.
        let period = || (9 * self.rtt() + Duration::from_millis(50)).min(Duration::from_secs(2));
        let (mut moved_at, mut heard_at) = (time::now(), time::now());
        let (mut quiet_answers, mut probe) = (0, None);
        while quiet_answers < 2 && self.close_reason().is_none() {
            let before = self.stats();
            // Growing the window sends a frame that the peer must acknowledge, and that its program does not see.
            self.set_receive_window((CLOSING_WINDOW - 1).into());
            self.set_receive_window(CLOSING_WINDOW.into());
            if time::timeout(period(), self.closed()).await.is_ok() {
                break;
            }
            let (after, now) = (self.stats(), time::now());
            let has_asked = after.frame_tx.max_data != before.frame_tx.max_data;
            // A peer that hears nothing repeats old acknowledgements beside its own frames, which we then
            // acknowledge. Only a new one gives a sample of the round trip.
            let is_new =
                after.path.rtt != before.path.rtt || after.frame_tx.acks == before.frame_tx.acks;
            let has_answer = after.frame_rx.acks != before.frame_rx.acks && is_new;
            let has_sent = after.frame_tx.stream != before.frame_tx.stream;
            quiet_answers = match has_asked && has_answer && !has_sent {
                true => quiet_answers + 1,
                false => 0,
            };
            if after.udp_rx.datagrams != before.udp_rx.datagrams {
                heard_at = now;
            }
            let is_silent = now - heard_at >= VANISHED_AFTER;
            if is_silent && probe.is_none() && self.has_every_byte(&mut probe) {
                self.close(0u8.into(), b"");
            } else if has_sent && has_answer {
                moved_at = now;
            } else if now - moved_at >= STALL_TIMEOUT {
                self.info.note_closing(CloseReason::Stalled);
                return Err(timed_out(format!(
                    "the peer has taken no output for {STALL_TIMEOUT:?}"
                )));
            }
        }
        Ok(probe)
    }

    /// A write waits while the unacknowledged bytes fill the send window, so an empty one tells if there are any.
    /// The peer sees the `probe` only if that is dropped before the close.
    fn has_every_byte(&self, probe: &mut Option<SendStream>) -> bool {
        *probe = at_once(self.open_uni())
            .and_then(Result::ok)
            .or_else(|| Some(at_once(self.open_bi())?.ok()?.0));
        self.set_send_window(1);
        let has_all = probe
            .as_mut()
            .is_some_and(|it| at_once(it.write(&[])).is_some());
        self.set_send_window(CLOSING_WINDOW.into());
        has_all
    }

    /// Runs the connection's handler, ends the connection, and tells why it has ended.
    pub(super) async fn serve(
        connection: Connection,
        info: ChannelInfo,
        handler: HandlerClone<Self>,
    ) -> CloseReason {
        let channel = Self { connection, info };
        // quinn's driver runs only after this task's poll. So this is in time for the streams that a failure drops.
        let _unless_closed = GiveUpIfDropped(&channel);
        let mut work = pin!(async {
            let log = |error: &_| channel.log_failure(&channel.info, error);
            handler.run(channel.clone(), log).await?;
            let finished = channel.finish(0u8.into(), b"").await;
            finished.or(Err(CloseReason::Stalled))
        });
        let ended = poll_fn(|cx| {
            if channel.info.poll_abandoned(cx.waker()).is_ready() {
                drop(GiveUpIfDropped(&channel));
            }
            work.as_mut().poll(cx)
        });
        match (ended.await, channel.close_reason()) {
            (Err(CloseReason::Panicked), _) => CloseReason::Panicked,
            (_, Some(ConnectionError::ApplicationClosed(_))) => CloseReason::PeerClosed,
            (_, Some(ConnectionError::TimedOut)) => CloseReason::Idle,
            (Err(failure), None | Some(ConnectionError::LocallyClosed)) => failure,
            (Ok(()), None | Some(ConnectionError::LocallyClosed)) => {
                match shutting_down().has_begun() {
                    true => CloseReason::Shutdown,
                    false => CloseReason::Finished,
                }
            }
            (_, Some(_)) => CloseReason::PeerReset,
        }
    }

    fn log_failure(&self, who: &dyn fmt::Display, error: &io::Error) {
        if self.close_reason().is_none() {
            return log_failure(who, error);
        }
        // The error may quote the peer's reason, so it is escaped.
        let error = error.to_string();
        log!(debug, "the handler of {who} failed: {error:?}");
    }
}

/// What the streams of one `serve_streams` share.
struct ServedStreams {
    channel: QuicChannel,
    /// The streams that have ended, and that the peer may not have acknowledged. To await each would cost it a task.
    undelivered: RefCell<Vec<SendStream>>,
}

impl ServedStreams {
    async fn serve(
        self: Rc<Self>,
        (send, mut receive): (SendStream, RecvStream),
        handler: impl AsyncFnOnce(&mut SendStream, &mut RecvStream) -> io::Result<()>,
    ) {
        let (stream, mut guard) = (send.id(), ResetIfDropped(None));
        let who = fmt::from_fn(|f| write!(f, "{stream} of {}", self.channel.info));
        let outcome = {
            let mut call = pin!(Some(async {
                handler(guard.0.insert(send), &mut receive).await
            }));
            poll_fn(|cx| panic::poll_or_unwind(call.as_mut(), cx)).await
        };
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(error)) => return self.channel.log_failure(&who, &error),
            Err(payload) => return panic::dismiss(&format_args!("the handler of {who}"), payload),
        }
        // `finish` succeeds twice only if the peer has stopped the stream, which must then be dropped to be freed.
        let ended = (guard.0).take_if(|send| send.finish().and_then(|()| send.finish()).is_err());
        guard.0 = None;
        let mut undelivered = self.undelivered.borrow_mut();
        if undelivered.len() == undelivered.capacity() {
            undelivered.retain(is_undelivered);
            let left = undelivered.len();
            undelivered.reserve(left);
        }
        undelivered.extend(ended);
    }

    async fn delivered(&self) {
        while self.channel.close_reason().is_none()
            && self.undelivered.borrow().iter().any(is_undelivered)
        {
            let [shortest, longest] = [5, 100].map(Duration::from_millis);
            time::sleep(self.channel.rtt().clamp(shortest, longest)).await;
        }
    }
}

/// quinn forgets a stream once the peer has acknowledged its end or its reset.
fn is_undelivered(stream: &SendStream) -> bool {
    stream.priority().is_ok()
}

/// The output of a future that is ready at once.
pub(super) fn at_once<F: Future>(future: F) -> Option<F::Output> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// quinn finishes a stream that is dropped. This resets it instead.
struct ResetIfDropped(Option<SendStream>);

impl Drop for ResetIfDropped {
    fn drop(&mut self) {
        self.0
            .iter_mut()
            .for_each(|stream| _ = stream.reset(GIVEN_UP));
    }
}

/// Closes the connection with [`GIVEN_UP`], unless it has closed already.
struct GiveUpIfDropped<'a>(&'a Connection);

impl Drop for GiveUpIfDropped<'_> {
    fn drop(&mut self) {
        if self.0.close_reason().is_none() {
            self.0.close(GIVEN_UP, b"");
        }
    }
}
