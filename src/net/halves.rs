//! The owned halves of a stream channel.

use std::io;
use std::sync::Arc;

pub(super) fn split<C>(
    channel: C,
    send_eof: fn(&C) -> io::Result<()>,
) -> (ReadHalf<C>, WriteHalf<C>) {
    let channel = Arc::new(channel);
    (
        ReadHalf {
            channel: channel.clone(),
        },
        WriteHalf { channel, send_eof },
    )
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

/// The writing half of a stream channel. Dropping it sends EOF.
#[derive(Debug)]
pub struct WriteHalf<C> {
    channel: Arc<C>,
    send_eof: fn(&C) -> io::Result<()>,
}

impl<C> WriteHalf<C> {
    /// The whole channel, for its addresses, options and attributes.
    pub fn channel(&self) -> &C {
        &self.channel
    }
}

impl<C> Drop for WriteHalf<C> {
    fn drop(&mut self) {
        // If this fails the connection is gone, which the reading half will hear.
        let _ = (self.send_eof)(&self.channel);
    }
}
