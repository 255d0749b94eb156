//! What the driver asks of a transport, and how a stream of bytes does it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_io::{AsyncRead, AsyncWrite};

use crate::codec::WriteBuf;
use crate::net::{BareSocket, Channel, Resumption, buffers};
use crate::pipeline::state::queue::QueuedFile;
use crate::pipeline::state::shared::PipelineState;

/// How many bytes may wait for busy handlers, while the peer's EOF is looked for behind them.
const MOST_READ_AHEAD: usize = 64 * 1024;

/// What a [`Pipeline`](crate::pipeline::Pipeline) runs over: any [`Channel`] that is `AsyncRead`,
/// `AsyncWrite` and `Unpin`, or a transport of [messages](crate::pipeline::Pipeline::messages) or
/// [datagrams](crate::pipeline::Pipeline::datagrams). This trait is sealed.
pub trait PipelineTransport: TransportIo {}

impl<T: TransportIo> PipelineTransport for T {}

/// Users cannot name this trait, so it seals the other. Its methods' names differ from those of
/// `AsyncRead` and `AsyncWrite`, which a stream has too.
pub trait TransportIo: Unpin {
    /// Reads once, and resolves to `false` at EOF. What comes is kept for the first stage while the
    /// pipeline is open, and thrown away afterwards.
    fn poll_input(&mut self, cx: &mut Context<'_>, state: &PipelineState)
    -> Poll<io::Result<bool>>;
    /// Whether so much input waits for the handlers that no more is to be read ahead.
    fn is_input_full(&self, state: &PipelineState) -> bool;
    /// Sends some of the write queue, which is not empty. Resolves to the weight that has left it.
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>>;
    fn poll_flush_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;
    fn poll_end_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    /// A shutdown has begun. Returns whether the handlers have had all the input that they are still owed.
    #[inline]
    fn finish_input(&mut self, _: &mut Context<'_>, _: &PipelineState) -> bool {
        true
    }

    /// The socket, if the connection can move to another process.
    fn bare_socket(&self) -> Option<BareSocket<'_>> {
        None
    }

    /// Whether [`resumption`](Self::resumption) gives back what the decoder holds.
    fn packs_half_frames(&self) -> bool {
        false
    }

    /// How to resume in the next process with the handler's `state`, and the input that only this transport still has.
    fn resumption(&self, state: Bytes) -> (Resumption, Vec<u8>) {
        (Resumption::Pipeline(state), Vec::new())
    }
}

impl<T: Channel + AsyncRead + AsyncWrite + Unpin> TransportIo for T {
    #[inline]
    fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        let is_open = state.life().is_open();
        buffers::poll_read(Pin::new(self), cx, buffers::SIZE, |arrived| match is_open {
            true => state.with_input(|input| input.add(arrived)),
            false => !arrived.is_empty(),
        })
    }

    fn is_input_full(&self, state: &PipelineState) -> bool {
        state.with_input(|input| input.len()) >= MOST_READ_AHEAD
    }

    #[inline]
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>> {
        let mut queue = state.queue.borrow_mut();
        let Some(QueuedFile { before, file }) = queue.front() else {
            return poll_write_some(cx, self, queue.buffer());
        };
        if !before.is_empty() {
            let count = ready!(poll_write_some(cx, self, before))?;
            queue.lighten_front::<QueuedFile>(count);
            Poll::Ready(Ok(count))
        } else if file.is_done() {
            Poll::Ready(Ok(queue.pop::<QueuedFile>().1))
        } else {
            file.poll_send(cx, self).map_ok(|()| 0)
        }
    }

    #[inline]
    fn poll_flush_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self).poll_flush(cx)
    }

    fn poll_end_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self).poll_close(cx)
    }

    fn bare_socket(&self) -> Option<BareSocket<'_>> {
        self.as_bare_socket()
    }
}

/// One write, of as much of `bytes` as the stream takes. Returns how much that was.
// Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
#[inline(always)]
pub(crate) fn poll_write_some(
    cx: &mut Context<'_>,
    stream: &mut (impl AsyncWrite + Unpin),
    bytes: &mut WriteBuf,
) -> Poll<io::Result<usize>> {
    let count = if bytes.chunk().len() == bytes.len() {
        ready!(Pin::new(stream).poll_write(cx, bytes.chunk()))?
    } else {
        let mut slices = [IoSlice::new(&[]); 64];
        let filled = bytes.chunks_vectored(&mut slices);
        ready!(Pin::new(stream).poll_write_vectored(cx, &slices[..filled]))?
    };
    bytes.advance(count);
    Poll::Ready(match count {
        0 => Err(io::ErrorKind::WriteZero.into()),
        _ => Ok(count),
    })
}
