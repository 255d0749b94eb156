//! A datagram socket, under a pipeline. It is no connection, so it has no EOF and no ending.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};

use super::transport::TransportIo;
use crate::codec::{Decoder, Encoder, FrameError, WriteBuf};
use crate::io_error::invalid;
use crate::net::{Channel, ChannelInfo, UdpChannel, buffers};
use crate::pipeline::stages::chain::FirstStage;
use crate::pipeline::state::queue::{Put, PutBoundary, WriteQueue};
use crate::pipeline::state::shared::PipelineState;
use crate::sys::concerns_one_datagram;

/// What a [datagram pipeline](crate::pipeline::Pipeline::datagrams) runs over: a [`UdpChannel`], or in a test a
/// [`TestStream`](crate::pipeline::TestStream). This trait is sealed.
pub trait UdpTransport: Channel + DatagramIo + Unpin + 'static {}

/// Users cannot name this trait, so it seals the other, and no import brings its methods into scope.
pub trait DatagramIo {
    fn connected_peer(&self) -> Option<SocketAddr>;
    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>>;
    /// With no `target`, the datagram goes to the connected peer.
    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        datagram: &[u8],
        target: Option<SocketAddr>,
    ) -> Poll<io::Result<usize>>;
}

impl UdpTransport for UdpChannel {}

impl DatagramIo for UdpChannel {
    fn connected_peer(&self) -> Option<SocketAddr> {
        self.peer_addr().ok()
    }

    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.io.poll(cx, |it, cx| it.poll_recv_from(cx, buf))
    }

    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        datagram: &[u8],
        target: Option<SocketAddr>,
    ) -> Poll<io::Result<usize>> {
        self.io.poll(cx, |socket, cx| match target {
            Some(target) => socket.poll_send_to(cx, datagram, target),
            None => socket.poll_send(cx, datagram),
        })
    }
}

/// Gives each datagram, either way, a new clone of a codec.
pub(crate) struct DatagramStage<C> {
    fresh: C,
    connected: Option<SocketAddr>,
    /// A datagram and its sender, or an error that concerns only one datagram.
    received: RefCell<Option<io::Result<(BytesMut, SocketAddr)>>>,
    in_hand: Cell<Option<Decoding<C>>>,
}

struct Decoding<C> {
    decoder: C,
    bytes: BytesMut,
    sender: SocketAddr,
    at_eof: bool,
}

struct QueuedDatagram {
    bytes: Bytes,
    target: SocketAddr,
}

impl<C: Decoder> Decoding<C> {
    fn next_frame(&mut self) -> io::Result<Option<C::Item>> {
        if !self.at_eof
            && let Some(frame) = self.decoder.decode(&mut self.bytes)?
        {
            return Ok(Some(frame));
        }
        self.at_eof = true;
        self.decoder.decode_eof(&mut self.bytes)
    }
}

impl<C: Decoder + Encoder + Clone + 'static> FirstStage for DatagramStage<C> {
    type Frame = C::Item;
    type Reply = C::In;

    fn next_frame(&self, state: &PipelineState) -> io::Result<Option<C::Item>> {
        let peer = &state.extras().peer;
        loop {
            peer.set(None);
            let mut decoding = match self.in_hand.take() {
                Some(decoding) => decoding,
                None => {
                    let Some((bytes, sender)) = self.received.take().transpose()? else {
                        return Ok(None);
                    };
                    let (decoder, at_eof) = (self.fresh.clone(), false);
                    Decoding {
                        decoder,
                        bytes,
                        sender,
                        at_eof,
                    }
                }
            };
            peer.set(Some(decoding.sender));
            if let Some(frame) = decoding.next_frame()? {
                self.in_hand.set(Some(decoding));
                return Ok(Some(frame));
            }
        }
    }
}

impl<C: Encoder + Clone> Put<C::In> for DatagramStage<C> {
    fn put(&self, item: C::In, _: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        let Some(target) = queue.extras().target.or(self.connected) else {
            return Err(invalid(
                "a datagram has no peer to go to: with no message in hand, name one with `to`",
            ));
        };
        let (mut encoder, mut datagram) = (self.fresh.clone(), WriteBuf::new());
        encoder.encode(item, &mut datagram)?;
        encoder.encode_flush(&mut datagram)?;
        encoder.encode_eof(&mut datagram)?;

        let is_ipv4 = target.ip().to_canonical().is_ipv4();
        let (size, limit) = (datagram.len(), if is_ipv4 { 65_507 } else { 65_527 });
        if size > limit {
            let size = size as u64;
            return Err(FrameError::TooLong { size, limit }.refused());
        }
        let bytes = datagram.into_bytes();
        queue.push(QueuedDatagram { bytes, target }, size);
        Ok(())
    }
}

impl<C> PutBoundary for DatagramStage<C> {}

pub(crate) struct DatagramTransport<D, C> {
    socket: D,
    pub(crate) stage: Rc<DatagramStage<C>>,
}

impl<D: UdpTransport, C> DatagramTransport<D, C> {
    pub(crate) fn new(socket: D, codec: C) -> Self {
        let stage = Rc::new(DatagramStage {
            fresh: codec,
            connected: socket.connected_peer(),
            received: RefCell::new(None),
            in_hand: Cell::new(None),
        });
        Self { socket, stage }
    }
}

impl<D: UdpTransport, C> TransportIo for DatagramTransport<D, C> {
    fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        // Unread datagrams do a close no harm, so there is nothing to discard.
        if !state.life().is_open() {
            return Poll::Ready(Ok(false));
        }
        let received = ready!(buffers::lend(buffers::SIZE, |buf| {
            let received = self.socket.poll_receive(cx, buf);
            received.map_ok(|(len, sender)| (BytesMut::from(&buf[..len]), sender))
        }));
        match received {
            Err(error) if !concerns_one_datagram(&error) => return Poll::Ready(Err(error)),
            received => self.stage.received.replace(Some(received)),
        };
        Poll::Ready(Ok(true))
    }

    fn is_input_full(&self, _: &PipelineState) -> bool {
        self.stage.received.borrow().is_some()
    }

    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>> {
        let mut queue = state.queue.borrow_mut();
        let QueuedDatagram { bytes, target } = queue.front().expect("the queue is not empty");
        // Some systems refuse an address on a connected socket, even its own peer's.
        let named = Some(*target).filter(|_| self.stage.connected != Some(*target));
        let sent = ready!(self.socket.poll_send(cx, bytes, named));
        let (QueuedDatagram { target, .. }, weight) = queue.pop();
        match sent {
            Ok(_) => {}
            Err(error) if !concerns_one_datagram(&error) => return Poll::Ready(Err(error)),
            Err(error) => {
                let problem = format!("cannot send a datagram to {target}: {error}");
                log!(debug, "{}: {problem}", state.info);
                state.note_lost(weight, &io::Error::new(error.kind(), problem));
            }
        }
        Poll::Ready(Ok(weight))
    }

    fn poll_flush_output(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_end_output(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
