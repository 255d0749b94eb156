//! The owned halves of a stream channel.

use std::io;
use std::sync::Arc;

use super::channel::Channel;
use super::serving::after_handler_poll;

/// The writing half calls `on_drop`, which is to call [`end_output`].
pub(super) fn split<C>(channel: C, on_drop: fn(&Arc<C>)) -> (ReadHalf<C>, WriteHalf<C>) {
    let channel = Arc::new(channel);
    let reader = ReadHalf {
        channel: channel.clone(),
    };
    (reader, WriteHalf { channel, on_drop })
}

pub(super) fn end_output<C: Channel + 'static>(
    channel: &Arc<C>,
    send_eof: fn(&C) -> io::Result<()>,
) {
    let kept = channel.clone();
    channel.info().note_writer_dropped();
    // If this fails the connection is gone, which the reading half will hear.
    after_handler_poll(channel.info(), move || _ = send_eof(&kept));
}

/// The reading half of a stream channel. Made by [`TcpChannel::into_split`](super::TcpChannel::into_split).
#[derive(Debug)]
pub struct ReadHalf<C> {
    channel: Arc<C>,
}

impl<C> ReadHalf<C> {
    /// The whole channel, for its addresses, options and attributes.
    pub fn channel(&self) -> &C {
        &self.channel
    }
}

/// The writing half of a stream channel. Dropping it sends EOF, or gives the connection up, just as
/// [dropping the whole channel](super#how-a-connection-ends) would.
#[derive(Debug)]
pub struct WriteHalf<C> {
    channel: Arc<C>,
    /// This is a pointer because `Drop` cannot ask for `C: Channel` unless the type does.
    on_drop: fn(&Arc<C>),
}

impl<C> WriteHalf<C> {
    /// The whole channel, for its addresses, options and attributes.
    pub fn channel(&self) -> &C {
        &self.channel
    }
}

impl<C> Drop for WriteHalf<C> {
    fn drop(&mut self) {
        (self.on_drop)(&self.channel);
    }
}
