//! The owned halves of a stream channel.

use std::io;
use std::sync::Arc;

use super::channel::Channel;
use super::ending;

pub(super) fn split<C: Channel + 'static>(
    channel: C,
    send_eof: fn(&C) -> io::Result<()>,
) -> (ReadHalf<C>, WriteHalf<C>) {
    let end = |half: &WriteHalf<C>| {
        let (channel, send_eof) = (half.channel.clone(), half.send_eof);
        half.channel.info().note_writer_dropped();
        // If this fails the connection is gone, which the reading half will hear.
        ending::once_judged(half.channel.info(), move || _ = send_eof(&channel));
    };
    let channel = Arc::new(channel);
    (
        ReadHalf {
            channel: channel.clone(),
        },
        WriteHalf {
            channel,
            send_eof,
            end,
        },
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

/// The writing half of a stream channel. Dropping it sends EOF, or gives the connection up, just as
/// [dropping the whole channel](super#how-a-connection-ends) would.
#[derive(Debug)]
pub struct WriteHalf<C> {
    channel: Arc<C>,
    send_eof: fn(&C) -> io::Result<()>,
    /// The drop, which is made where `C` is known to be a channel.
    end: fn(&Self),
}

impl<C> WriteHalf<C> {
    /// The whole channel, for its addresses, options and attributes.
    pub fn channel(&self) -> &C {
        &self.channel
    }
}

impl<C> Drop for WriteHalf<C> {
    fn drop(&mut self) {
        (self.end)(self);
    }
}
