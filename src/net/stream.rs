//! A connected socket, as a TCP or a Unix channel holds it.
//!
//! Each operation is the back end's, and is passed through the [connection](super::connection) on
//! its way back. Dropping the socket begins its [ending](super::ending).

use std::cell::Cell;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::TcpStream;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use socket2::SockRef;

use super::close_reason::CloseReason;
use super::connection::flag;
use super::ending::SocketEnding;
use super::info::ChannelInfo;
use super::moving::{BareSocket, Detach};
use super::registered::Registered;
use crate::event_loop::budget;
use crate::sync::lock;
use crate::sys::{IoContext, Ready, Socket, StreamKind};

/// What a protocol asks of the connection beneath it, through any wrappers in between.
#[derive(Clone, Copy, PartialEq)]
enum WriteMode {
    Plain,
    /// Within `handing_over`.
    HandOver,
    /// Within `by_end_of_turn`.
    EndOfTurn,
}

thread_local! {
    static MODE: Cell<WriteMode> = const { Cell::new(WriteMode::Plain) };
}

/// For a wrapper that is being dropped. The connection takes all that `write` writes, whether the socket
/// has room or not, and sends it with its ending.
#[cfg(feature = "rustls")]
pub(crate) fn handing_over<T>(write: impl FnOnce() -> T) -> T {
    in_mode(WriteMode::HandOver, write)
}

/// Lets `flush` succeed while its output waits for the end of this turn, as it does on io_uring. That
/// saves a poll for a caller that is about to wait anyway.
#[cfg(feature = "hyper")]
#[inline]
pub(crate) fn by_end_of_turn<T>(flush: impl FnOnce() -> T) -> T {
    in_mode(WriteMode::EndOfTurn, flush)
}

#[cfg(any(feature = "hyper", feature = "rustls"))]
#[inline]
fn in_mode<T>(mode: WriteMode, operation: impl FnOnce() -> T) -> T {
    struct Restore(WriteMode);

    impl Drop for Restore {
        #[inline]
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }

    let _restore = Restore(MODE.replace(mode));
    operation()
}

/// The option is `None` only within the drop, which gives the socket to its ending.
pub(crate) struct StreamSocket<K: StreamKind>(Option<Registered<Socket<K>>>);

impl<K: StreamKind> StreamSocket<K> {
    pub(super) fn new(io: Registered<Socket<K>>) -> Self {
        io.info().begin_tracking();
        io.info().0.socket.open(io.source());
        Self(Some(io))
    }

    /// Notes that a listener has accepted it. The system's side of `stall_timeout` is set already.
    pub(crate) fn note_accepted(&self, stall_timeout: Option<Duration>) {
        self.info().raise(flag::ACCEPTED);
        self.info().store_stall_timeout(stall_timeout);
    }

    #[inline]
    pub(super) fn registered(&self) -> &Registered<Socket<K>> {
        self.0.as_ref().expect("only the drop takes the socket")
    }

    #[inline]
    pub(super) fn info(&self) -> &ChannelInfo {
        self.registered().info()
    }

    #[inline]
    pub(super) fn source(&self) -> &Socket<K> {
        self.registered().source()
    }

    /// About half of all calls find no input. On the loop's thread those return before any other work is done.
    #[inline]
    pub(super) fn poll_read(&self, cx: &Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        let shared = &self.info().0;
        if let Some(slot) = shared.reader()
            && !self.info().has(flag::EARLIER_INPUT)
        {
            ready!(shared.readiness.poll(Ready::READ, cx.waker(), Some(slot)));
        }
        self.poll_read_ready(cx, buf)
    }

    #[inline(never)]
    fn poll_read_ready(&self, cx: &Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        let io = self.registered();
        if let Some(read) = io.info().read_earlier(|input| input.read(buf)) {
            return Poll::Ready(read);
        }
        let read = ready!(io.poll(cx, |socket, cx| socket.poll_read(cx, buf)));
        Poll::Ready(io.info().track_read(buf.len(), read))
    }

    pub(super) fn poll_read_vectored(
        &self,
        cx: &Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        if let Some(read) = self.info().read_earlier(|input| input.read_vectored(bufs)) {
            return Poll::Ready(read);
        }
        let read = ready!((self.registered()).poll(cx, |it, cx| it.poll_read_vectored(cx, bufs)));
        let room = bufs.iter().map(|buf| buf.len()).sum();
        Poll::Ready(self.info().track_read(room, read))
    }

    pub(super) fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        if let Some(read) = self.info().read_earlier(|input| input.read(buf)) {
            return read;
        }
        let read = (self.registered()).attempt(|socket, cx| socket.try_read(cx, buf));
        self.info().track_read(buf.len(), read)
    }

    pub(super) async fn readable(&self) -> io::Result<()> {
        match self.info().has(flag::EARLIER_INPUT) {
            true => Ok(()),
            false => self.complete_read(Socket::poll_readable).await,
        }
    }

    pub(super) async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        match self.info().peek_earlier(buf) {
            Some(peeked) => peeked,
            None => {
                self.complete_read(|socket, cx| socket.poll_peek(cx, buf))
                    .await
            }
        }
    }

    pub(super) fn bare(&self) -> Option<BareSocket<'_>> {
        let (socket, unread) = (self, Vec::new());
        (self.source().is_real()).then_some(BareSocket { socket, unread })
    }

    /// Awaits an operation that looks at the input and leaves it to be read.
    async fn complete_read<T>(
        &self,
        look: impl FnMut(&Socket<K>, IoContext<'_>) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        let seen = self.registered().complete(look).await;
        seen.map_err(|error| self.info().note_error(error))
    }

    /// Whether a write can go straight to the back end.
    #[inline]
    fn writes_directly(&self) -> bool {
        MODE.get() != WriteMode::HandOver && !self.info().has(flag::HANDED_OVER | flag::CUT_SHORT)
    }

    #[inline]
    pub(super) fn poll_write(&self, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if !self.writes_directly() {
            std::hint::cold_path();
            return self.poll_write_vectored(cx, &[IoSlice::new(buf)]);
        }
        let io = self.registered();
        let written = io.poll(cx, |socket, cx| socket.poll_write(cx, buf));
        io.info().track_write(cx, buf.len(), written)
    }

    pub(super) fn poll_write_vectored(
        &self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = bufs.iter().map(|buf| buf.len()).sum();
        let write = || {
            if !self.writes_directly() {
                self.info().check_writable()?;
                if self.take_over(bufs) {
                    return Poll::Ready(Ok(len));
                }
                ready!(self.poll_send_handed_over(cx))?;
            }
            (self.registered()).poll(cx, |socket, cx| socket.poll_write_vectored(cx, bufs))
        };
        let written = write();
        self.info().track_write(cx, len, written)
    }

    pub(super) fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        self.info().check_writable()?;
        let written = match self.poll_send_handed_over(&Context::from_waker(Waker::noop()))? {
            Poll::Ready(()) => (self.registered()).attempt(|socket, cx| socket.try_write(cx, buf)),
            Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
        };
        self.info().track_try_write(buf.len(), written)
    }

    /// Within [`handing_over`], keeps `bufs` for the ending to send. Returns whether it has.
    fn take_over(&self, bufs: &[IoSlice<'_>]) -> bool {
        let info = self.info();
        let is_wanted = MODE.get() == WriteMode::HandOver && !info.has(flag::OUTPUT_ENDED);
        if is_wanted {
            let mut kept = lock(&info.extras().handed_over);
            bufs.iter().for_each(|buf| kept.extend_from_slice(buf));
            info.raise(flag::HANDED_OVER);
        }
        is_wanted
    }

    fn poll_send_handed_over(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        let info = self.info();
        if !info.has(flag::HANDED_OVER) {
            return Poll::Ready(Ok(()));
        }
        let mut handed_over = lock(&info.extras().handed_over);
        while !handed_over.is_empty() {
            let sent = (self.registered())
                .poll_unbudgeted(cx, |it, cx| it.poll_write(cx, &handed_over))?;
            handed_over.advance(ready!(sent));
        }
        *handed_over = BytesMut::new();
        info.lower(flag::HANDED_OVER);
        Poll::Ready(Ok(()))
    }

    #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
    pub(super) fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if (self.info()).has(flag::HANDED_OVER | flag::BLOCKED | flag::ABANDONED) {
            return self.poll_flush_slowly(cx);
        }
        if MODE.get() == WriteMode::EndOfTurn && !self.is_backed_up() {
            return Poll::Ready(Ok(()));
        }
        match self.registered().poll_unbudgeted(cx, Socket::poll_flush) {
            Poll::Ready(Ok(())) => Poll::Ready(Ok(())),
            flushed => self.track_flush(cx, flushed),
        }
    }

    #[inline(never)]
    fn poll_flush_slowly(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.info().has(flag::ABANDONED) {
            self.info().check_writable()?;
        }
        match self.poll_send_handed_over(cx) {
            Poll::Ready(Ok(())) => {
                let flushed = self.registered().poll_unbudgeted(cx, Socket::poll_flush);
                self.track_flush(cx, flushed)
            }
            sent => self.info().track_flush(cx, sent),
        }
    }

    #[inline]
    fn track_flush(
        &self,
        cx: &mut Context<'_>,
        flushed: Poll<io::Result<()>>,
    ) -> Poll<io::Result<()>> {
        // On io_uring every flush waits for the end of the turn, which is no wait for the peer.
        if flushed.is_pending() && !self.is_backed_up() {
            return Poll::Pending;
        }
        self.info().track_flush(cx, flushed)
    }

    /// Whether the back end holds output that the system has refused.
    #[inline]
    fn is_backed_up(&self) -> bool {
        self.info().0.readiness.snapshot().has(Ready::BACKED_UP)
    }

    pub(super) fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let writable = self.registered().poll(cx, Socket::poll_writable);
        if writable.is_pending() && !budget::has_refused() {
            self.info().note_mid_write();
        }
        self.info().track_flush(cx, writable)
    }

    pub(super) fn poll_close(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Poll::Ready(self.send_eof())
    }

    /// Sends EOF behind all that the back end has been given.
    pub(super) fn send_eof(&self) -> io::Result<()> {
        self.info().check_writable()?;
        self.info().raise(flag::OUTPUT_ENDED);
        self.registered().attempt(Socket::shut_down_writing)
    }
}

/// Moving bytes by a system call of the caller's own, such as `splice`.
impl StreamSocket<TcpStream> {
    /// Repeats `send`, behind all that was written, until it does not block. The caller counts the bytes.
    pub(super) fn poll_send_directly<T>(
        &self,
        cx: &mut Context<'_>,
        send: impl FnMut(SockRef<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.info().check_writable()?;
        // This does not call `poll_flush`, whose success would start the stall deadline anew.
        ready!(self.poll_send_handed_over(cx))?;
        let flushed = self.registered().poll_unbudgeted(cx, Socket::poll_flush);
        if !matches!(flushed, Poll::Ready(Ok(()))) {
            ready!(self.track_flush(cx, flushed))?;
        }
        let sent = (self.registered()).poll(cx, |socket, cx| socket.poll_send_directly(cx, send));
        self.info().track_flush(cx, sent)
    }

    /// Calls `take`, which returns how many bytes it took from the socket. This gives 0 if the caller must read instead.
    pub(super) fn poll_take_directly(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(SockRef<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if self.info().has(flag::EARLIER_INPUT) {
            return Poll::Ready(Ok(0));
        }
        let take = || take(self.source().get_ref().into());
        let taken = (self.registered()).poll(cx, |it, cx| Poll::Ready(it.take_directly(cx, take)));
        taken.map(|taken| self.info().track_read(0, taken))
    }
}

impl<K: StreamKind> Detach for StreamSocket<K> {
    fn poll_detach(
        &self,
        cx: &mut Context<'_>,
        unread: &mut Vec<u8>,
    ) -> Poll<io::Result<socket2::Socket>> {
        let (io, info) = (self.registered(), self.info());
        info.check_writable()?;
        ready!(self.poll_flush(cx))?;
        info.read_earlier(|input| input.read_to_end(unread));
        let returned = io.poll_unbudgeted(cx, |socket, cx| socket.poll_return_input(cx, unread))?;
        if returned.is_pending() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let copy = SockRef::from(self.source().get_ref()).try_clone()?;
        info.note_closing(CloseReason::Moved);
        // With both directions marked as ended, the drop only closes this descriptor, and the copy lives on.
        info.raise(flag::INPUT_ENDED | flag::OUTPUT_ENDED);
        Poll::Ready(Ok(copy))
    }
}

impl<K: StreamKind> Drop for StreamSocket<K> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(SocketEnding::begin);
    }
}
