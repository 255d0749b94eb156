//! A pipeline over a datagram socket. Its datagrams travel as [`messages`](super::messages) do.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures_core::Stream;
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::builder::Pipeline;
use super::messages::{SharedQueues, over_messages};
use super::outbox::{Carries, Outbox};
use super::stages::Stages;
use crate::codec::{Decoder, Encoder, FrameError, WriteBuf};
use crate::io_error::invalid;
use crate::net::{Channel, ChannelInfo, UdpChannel, scratch};
use crate::sys::concerns_one_datagram;

/// What a [datagram pipeline](Pipeline::datagrams) runs over: a [`UdpChannel`], or in a test a
/// [`TestStream`](super::TestStream). This trait is sealed.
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

impl Pipeline<()> {
    /// A pipeline over a UDP socket, with the codecs and the handlers that serve streams.
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, net::UdpChannel, pipeline::Pipeline};
    ///
    /// async fn serve(socket: UdpChannel) -> std::io::Result<()> {
    ///     Pipeline::datagrams(socket, LinesCodec::new(512).allow_unterminated())
    ///         .run(async |line, ctx| {
    ///             println!("{:?} says {line:?}", ctx.peer_addr());
    ///             ctx.write(line.to_uppercase()).await
    ///         })
    ///         .await
    /// }
    /// ```
    ///
    /// - **Frames.** Each datagram is the whole input of a new clone of `codec`, so it may hold
    ///   several frames but not part of one, and an empty one holds none. Each message that reaches
    ///   the codec on its way out becomes one datagram. Outbound stages are flushed after every write,
    ///   and get no `on_close`.
    /// - **Peers.** A context writes to the [sender](super::Context::peer_addr) of the message in
    ///   hand. Its clones, handles, events and timers remember that sender. To write to another,
    ///   or with no message in hand, use [`Context::to`](super::Context::to) or
    ///   [`ChannelHandle::to`](super::ChannelHandle::to). A connected socket needs neither. So a
    ///   greeting from `on_active` fails, and an error there ends the pipeline.
    /// - **Errors.** A decoder's error costs the rest of its datagram. That error, a handler's, or
    ///   one that the system reports on receiving goes to [`on_error`](super::Handler::on_error),
    ///   and if none takes it, to the log at the debug level. The pipeline goes on. A datagram that
    ///   the system will not send is logged too, and fails its
    ///   [`write_and_flush`](super::Context::write_and_flush), or a flush that ends with it.
    /// - **One socket.** All peers share the handlers, so one that awaits holds up the others. A
    ///   close, an abort, a pause and the timeouts are the socket's: a handler that closes on one
    ///   peer's word ends it for all. A set takes only one handle for each socket, so keep the peers'
    ///   handles in a map.
    pub fn datagrams<D, C>(
        channel: D,
        codec: C,
    ) -> Pipeline<
        impl AsyncRead + AsyncWrite + Unpin + use<D, C>,
        impl Stages<Message = C::Item, Reply = C::In> + use<D, C>,
    >
    where
        D: UdpTransport,
        C: Decoder + Encoder + Clone + 'static,
    {
        let outbox = Outbox::new(channel.info().clone(), Carries::Datagrams);
        let connected = channel.connected_peer();
        let socket = DatagramSocket {
            channel,
            connected,
            outbox: outbox.clone(),
            unsent: None,
        };
        let (pipeline, queues) = over_messages(socket, outbox.clone());
        pipeline.codec(DatagramCodec {
            fresh: codec,
            in_hand: None,
            queues,
            connected,
            outbox,
        })
    }
}

/// A datagram and its sender, or an error that concerns only one datagram.
type ReceivedDatagram = io::Result<(BytesMut, SocketAddr)>;

struct QueuedDatagram {
    bytes: Bytes,
    target: SocketAddr,
    /// Where it ends in the pipeline's output.
    mark: u64,
}

struct DatagramCodec<C> {
    fresh: C,
    in_hand: Option<Decoding<C>>,
    queues: SharedQueues<ReceivedDatagram, QueuedDatagram>,
    connected: Option<SocketAddr>,
    outbox: Rc<Outbox>,
}

struct Decoding<C> {
    decoder: C,
    bytes: BytesMut,
    sender: SocketAddr,
    at_eof: bool,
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

impl<C: Decoder + Clone> Decoder for DatagramCodec<C> {
    type Item = C::Item;

    /// A datagram's byte is consumed with its end, so that an error always consumes something.
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<C::Item>> {
        let peer = &self.outbox.controls().peer;
        loop {
            peer.set(None);
            let mut decoding = match self.in_hand.take() {
                Some(decoding) => decoding,
                None => {
                    let Some(received) = self.queues.borrow_mut().pop(src) else {
                        return Ok(None);
                    };
                    let (bytes, sender) = received.inspect_err(|_| src.advance(1))?;
                    Decoding {
                        decoder: self.fresh.clone(),
                        bytes,
                        sender,
                        at_eof: false,
                    }
                }
            };
            peer.set(Some(decoding.sender));
            if let Some(frame) = decoding.next_frame().inspect_err(|_| src.advance(1))? {
                self.in_hand = Some(decoding);
                return Ok(Some(frame));
            }
            src.advance(1);
        }
    }
}

impl<C: Encoder + Clone> Encoder for DatagramCodec<C> {
    type In = C::In;

    fn encode(&mut self, item: C::In, dst: &mut WriteBuf) -> io::Result<()> {
        let Some(target) = self.outbox.controls().peer.get().or(self.connected) else {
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
        // What is kept beside the bytes counts too, so that empty datagrams are bounded.
        let size = size + size_of::<QueuedDatagram>();
        let queued = QueuedDatagram {
            bytes: datagram.into_bytes(),
            target,
            mark: self.outbox.sent() + (dst.len() + size) as u64,
        };
        self.queues.borrow_mut().push(queued, size, dst);
        Ok(())
    }
}

struct DatagramSocket<D> {
    channel: D,
    connected: Option<SocketAddr>,
    outbox: Rc<Outbox>,
    unsent: Option<QueuedDatagram>,
}

impl<D: Channel> Channel for DatagramSocket<D> {
    fn info(&self) -> &ChannelInfo {
        self.channel.info()
    }

    fn unacknowledged_bytes(&self) -> Option<usize> {
        Some(0)
    }
}

impl<D: UdpTransport> Stream for DatagramSocket<D> {
    type Item = io::Result<ReceivedDatagram>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        // Unread datagrams do a close no harm, so there is nothing to wait for.
        if !self.outbox.life().is_open() {
            return Poll::Ready(None);
        }
        let received = ready!(scratch::lend(scratch::SIZE, |buf| {
            let received = self.channel.poll_receive(cx, buf);
            received.map_ok(|(len, sender)| (BytesMut::from(&buf[..len]), sender))
        }));
        Poll::Ready(Some(match received {
            Err(error) if !concerns_one_datagram(&error) => Err(error),
            received => Ok(received),
        }))
    }
}

impl<D: UdpTransport> Sink<QueuedDatagram> for DatagramSocket<D> {
    type Error = io::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, queued: QueuedDatagram) -> io::Result<()> {
        self.unsent = Some(queued);
        Ok(())
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(QueuedDatagram {
            bytes,
            target,
            mark,
        }) = &self.unsent
        {
            // Some systems refuse an address on a connected socket, even its own peer's.
            let named = Some(*target).filter(|_| self.connected != Some(*target));
            if let Err(error) = ready!(self.channel.poll_send(cx, bytes, named)) {
                if !concerns_one_datagram(&error) {
                    return Poll::Ready(Err(error));
                }
                let problem = format!("cannot send a datagram to {target}: {error}");
                log!(debug, "{}: {problem}", self.info());
                (self.outbox).note_lost(*mark, &io::Error::new(error.kind(), problem));
            }
        }
        self.unsent = None;
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
