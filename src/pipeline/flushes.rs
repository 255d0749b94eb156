//! Those who wait to hear that their output has gone out.

use std::collections::VecDeque;
use std::io;

use futures_channel::oneshot;

use crate::panic;

/// Tells one writer how its write went. If it is dropped, the channel has closed.
pub(super) type Receipt = oneshot::Sender<io::Result<()>>;

pub(super) fn send_result(receipt: Receipt, result: io::Result<()>) {
    panic::contain("a waker", || _ = receipt.send(result));
}

#[derive(Default)]
pub(super) struct Flushes {
    /// How many bytes the transport has taken.
    pub(super) sent: u64,
    /// Each with the value of `sent` that it waits for. Ascending.
    waiting: VecDeque<(u64, Receipt)>,
}

impl Flushes {
    /// Adds a receipt for the `queued` bytes that the transport has yet to take.
    pub(super) fn push(&mut self, queued: usize, receipt: Receipt) {
        let waiting = &mut self.waiting;
        if waiting.len() == waiting.capacity() {
            // Waits that time out must not pile up behind a stalled peer. The room that is made
            // keeps this sweep rare.
            waiting.retain(|(_, receipt)| !receipt.is_canceled());
            waiting.reserve(waiting.len());
        }
        waiting.push_back((self.sent + queued as u64, receipt));
    }

    /// Whether somebody waits only for the transport to be flushed.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        let first = self.waiting.front();
        first.is_some_and(|(mark, _)| *mark <= self.sent)
    }

    pub(super) fn pop_due(&mut self) -> Option<Receipt> {
        let (_, receipt) = self.is_due().then(|| self.waiting.pop_front())??;
        Some(receipt)
    }

    /// Removes a receipt whose last byte is the one before `mark`.
    pub(super) fn remove_at(&mut self, mark: u64) -> Option<Receipt> {
        let index = self.waiting.binary_search_by_key(&mark, |(mark, _)| *mark);
        Some(self.waiting.remove(index.ok()?)?.1)
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Receipt> + use<> {
        let all = std::mem::take(&mut self.waiting);
        all.into_iter().map(|(_, receipt)| receipt)
    }
}
