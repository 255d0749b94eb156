//! The files that wait in a pipeline's output. One blank byte in the write queue keeps the place of
//! each, so that a flush behind it waits for it.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures_io::AsyncWrite;

use crate::codec::WriteBuf;
use crate::net::{AsChannel, FileSender};

/// Each file, with the offset of its placeholder byte in the output.
#[derive(Default)]
pub(super) struct QueuedFiles(VecDeque<(u64, FileSender)>);

impl QueuedFiles {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn waits_for_disk(&self) -> bool {
        self.0
            .front()
            .is_some_and(|(_, file)| file.waits_for_disk())
    }

    pub(super) fn push(&mut self, place: u64, file: FileSender) {
        self.0.push_back((place, file));
    }

    /// Sends some of the bytes before the first file, or some of that file. `sent` is where the
    /// queue begins in the output. Returns how much of the queue has gone.
    pub(super) fn poll_write_some<T: AsyncWrite + Unpin>(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut T,
        gauge: AsChannel<T>,
        queue: &mut WriteBuf,
        sent: u64,
    ) -> Poll<io::Result<usize>> {
        let (place, file) = &mut self.0[0];
        let count = if *place > sent {
            let before = queue.chunk().len().min((*place - sent) as usize);
            match ready!(Pin::new(transport).poll_write(cx, &queue.chunk()[..before]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => count,
            }
        } else if file.is_done() {
            self.0.pop_front();
            1
        } else {
            ready!(file.poll_send(cx, transport, gauge))?;
            0
        };
        queue.advance(count);
        Poll::Ready(Ok(count))
    }
}
