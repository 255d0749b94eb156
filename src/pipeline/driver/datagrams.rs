//! A datagram socket, under a pipeline. It is no connection, so it has no EOF and no ending.
//!
//! One call receives a batch, the handlers go through it, and one call sends their replies.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use bytes::{Buf, BytesMut};

use super::transport::TransportIo;
use crate::codec::{Decoder, Encoder, FrameError, WriteBuf};
use crate::event_loop::budget;
use crate::io_error::invalid;
use crate::net::{Channel, ChannelInfo, DatagramCounts, UdpChannel};
use crate::pipeline::stages::chain::FirstStage;
use crate::pipeline::state::queue::{Put, PutBoundary, WriteQueue};
use crate::pipeline::state::shared::PipelineState;
use crate::sys::udp::{Batching, Route};
use crate::sys::{Ready, concerns_one_datagram};

const MOST_SENT_AT_ONCE: usize = 128;
/// How much a shutdown takes from the socket's queue, so that a flood cannot keep the pipeline open.
const MOST_FROM_BACKLOG: usize = 8 << 20;

/// What a [datagram pipeline](crate::pipeline::Pipeline::datagrams) runs over: a [`UdpChannel`], or in a test a
/// [`TestStream`](crate::pipeline::TestStream). This trait is sealed.
pub trait UdpTransport: Channel + DatagramIo + Unpin + 'static {}

/// Users cannot name this trait, so it seals the other, and no import brings its methods into scope.
pub trait DatagramIo {
    fn begin_batching(&self) -> Batching;
    /// Gives `each` one datagram or more, and returns how many.
    fn poll_receive_many(
        &self,
        cx: &mut Context<'_>,
        batching: &mut Batching,
        each: &mut dyn FnMut(&[u8], Route),
    ) -> Poll<io::Result<usize>>;
    /// Sends one or more from the front of `datagrams`, and returns how many. An error is the first one's.
    fn poll_send_many(
        &self,
        cx: &mut Context<'_>,
        batching: &mut Batching,
        datagrams: &[(&[u8], Route)],
    ) -> Poll<io::Result<usize>>;
    /// Prepares for the last receives. Returns `false` if what waits in the socket is for the next process.
    fn begin_backlog(&self) -> bool {
        true
    }
}

impl UdpTransport for UdpChannel {}

impl DatagramIo for UdpChannel {
    fn begin_batching(&self) -> Batching {
        self.io.source().begin_batching()
    }

    fn poll_receive_many(
        &self,
        cx: &mut Context<'_>,
        batching: &mut Batching,
        each: &mut dyn FnMut(&[u8], Route),
    ) -> Poll<io::Result<usize>> {
        (self.io).poll(cx, |it, cx| it.poll_receive_many(cx, batching, each))
    }

    fn poll_send_many(
        &self,
        cx: &mut Context<'_>,
        batching: &mut Batching,
        datagrams: &[(&[u8], Route)],
    ) -> Poll<io::Result<usize>> {
        (self.io).poll(cx, |it, cx| it.poll_send_many(cx, batching, datagrams))
    }

    fn begin_backlog(&self) -> bool {
        // The selector may not have told of the newest yet.
        self.info().announce(Ready::READ);
        !self.binding.is_borrowed()
    }
}

/// Gives each datagram, either way, a new clone of a codec.
pub(crate) struct DatagramStage<C> {
    /// It is only cloned, and never used itself.
    codec: C,
    /// The socket's peer, if it is connected.
    connected: Option<SocketAddr>,
    /// Each is a datagram, or an error that concerns only one datagram.
    received: RefCell<VecDeque<io::Result<(BytesMut, Route)>>>,
    in_hand: RefCell<Option<Decoding<C>>>,
    /// How many datagrams have been queued, and not given to the socket.
    unsent: Cell<usize>,
    /// The buffers of small datagrams that are done with.
    spare: RefCell<Vec<BytesMut>>,
    counts: Arc<DatagramCounts>,
}

impl<C> DatagramStage<C> {
    const MOST_SPARE: usize = 64;
    const LARGEST_SPARE: usize = 2048;

    fn buffer(&self) -> BytesMut {
        self.spare.borrow_mut().pop().unwrap_or_default()
    }

    fn recycle(&self, mut buffer: BytesMut) {
        let mut spare = self.spare.borrow_mut();
        buffer.clear();
        // `try_reclaim` tells the whole capacity, and fails if a frame still shares the buffer.
        if spare.len() < Self::MOST_SPARE
            && !buffer.try_reclaim(Self::LARGEST_SPARE)
            && buffer.try_reclaim(1)
        {
            spare.push(buffer);
        }
    }
}

/// A datagram, and the clone of the codec that decodes it.
struct Decoding<C> {
    decoder: C,
    bytes: BytesMut,
    route: Route,
    /// Whether `decode` has given its last frame, so that it is the turn of `decode_eof`.
    is_at_eof: bool,
}

struct QueuedDatagram {
    /// They are in one chunk.
    bytes: WriteBuf,
    route: Route,
}

impl<C: Decoder> Decoding<C> {
    fn next_frame(&mut self) -> io::Result<Option<C::Item>> {
        if !self.is_at_eof
            && let Some(frame) = self.decoder.decode(&mut self.bytes)?
        {
            return Ok(Some(frame));
        }
        self.is_at_eof = true;
        self.decoder.decode_eof(&mut self.bytes)
    }
}

impl<C: Decoder + Encoder + Clone + 'static> FirstStage for DatagramStage<C> {
    type Frame = C::Item;
    type Reply = C::In;

    fn next_frame(&self, state: &PipelineState) -> io::Result<Option<C::Item>> {
        let mut in_hand = self.in_hand.borrow_mut();
        loop {
            if let Some(decoding) = &mut *in_hand {
                state.set_route(Some(decoding.route));
                match decoding.next_frame().inspect_err(|_| *in_hand = None)? {
                    None => self.recycle(in_hand.take().expect("it is in hand").bytes),
                    frame => return Ok(frame),
                }
            }
            state.set_route(None);
            let Some((bytes, route)) = self.received.borrow_mut().pop_front().transpose()? else {
                return Ok(None);
            };
            let mut decoder = self.codec.clone();
            if bytes.is_empty() {
                state.set_route(Some(route));
                if let Some(frame) = decoder.decode_empty()? {
                    return Ok(Some(frame));
                }
            }
            *in_hand = Some(Decoding {
                decoder,
                bytes,
                route,
                is_at_eof: false,
            });
        }
    }
}

impl<C: Encoder + Clone> Put<C::In> for DatagramStage<C> {
    fn put(&self, item: C::In, _: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        let Some(route) = queue.extras().target.or(self.connected.map(Route::from)) else {
            return Err(invalid(
                "a datagram has no peer to go to: with no message in hand, name one with `to`",
            ));
        };
        let (mut encoder, mut datagram) = (self.codec.clone(), WriteBuf::new());
        datagram.lend(self.buffer());
        encoder.encode(item, &mut datagram)?;
        encoder.encode_flush(&mut datagram)?;
        encoder.encode_eof(&mut datagram)?;

        let is_ipv4 = route.peer.ip().to_canonical().is_ipv4();
        let (size, limit) = (datagram.len(), if is_ipv4 { 65_507 } else { 65_527 });
        if size > limit {
            let size = size as u64;
            return Err(FrameError::TooLong { size, limit }.refused());
        }
        if datagram.chunk().len() < size {
            let whole = mem::take(&mut datagram).into_bytes();
            datagram.put_shared(whole);
        }
        let bytes = datagram;
        queue.push(QueuedDatagram { bytes, route }, size);
        self.unsent.update(|unsent| unsent + 1);
        Ok(())
    }
}

impl<C> PutBoundary for DatagramStage<C> {}

pub(crate) struct DatagramTransport<D, C> {
    socket: D,
    batching: Batching,
    /// Whether a shutdown has taken what waited in the socket, after which nothing more is received.
    has_taken_backlog: bool,
    pub(crate) stage: Rc<DatagramStage<C>>,
}

impl<D: UdpTransport, C> DatagramTransport<D, C> {
    pub(crate) fn new(socket: D, codec: C) -> Self {
        let batching = socket.begin_batching();
        let stage = Rc::new(DatagramStage {
            codec,
            connected: batching.connected,
            received: RefCell::default(),
            in_hand: RefCell::new(None),
            unsent: Cell::new(0),
            spare: RefCell::default(),
            counts: socket.info().attribute().unwrap_or_default(),
        });
        Self {
            socket,
            batching,
            has_taken_backlog: false,
            stage,
        }
    }

    /// Receives one batch, and returns the memory that it takes.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        const OVERHEAD: usize = 128;
        let (mut received, mut size) = (self.stage.received.borrow_mut(), OVERHEAD);
        let mut keep = |bytes: &[u8], route| {
            size += OVERHEAD + bytes.len();
            let mut buffer = self.stage.buffer();
            buffer.extend_from_slice(bytes);
            received.push_back(Ok((buffer, route)));
        };
        let polled = (self.socket).poll_receive_many(cx, &mut self.batching, &mut keep);
        match ready!(polled) {
            Ok(count) => self.stage.counts.received.add(count),
            Err(error) if concerns_one_datagram(&error) => received.push_back(Err(error)),
            Err(error) => return Poll::Ready(Err(error)),
        }
        Poll::Ready(Ok(size))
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
        } else if self.has_taken_backlog {
            return Poll::Pending;
        }
        self.poll_receive(cx).map_ok(|_| true)
    }

    fn is_input_full(&self, _: &PipelineState) -> bool {
        !self.stage.received.borrow().is_empty()
    }

    /// Each datagram that has reached the socket is a whole request, like a client in a listener's backlog.
    fn finish_input(&mut self, cx: &mut Context<'_>, state: &PipelineState) -> bool {
        if !state.life().is_open() || state.is_paused() {
            return true;
        }
        if !mem::replace(&mut self.has_taken_backlog, true) && self.socket.begin_backlog() {
            let mut taken = 0;
            while taken < MOST_FROM_BACKLOG
                && let Poll::Ready(Ok(size)) = budget::apart(|| self.poll_receive(cx)).0
            {
                taken += size;
            }
        }
        state.resolve_closing();
        let is_done = !self.is_input_full(state) && self.stage.in_hand.borrow().is_none();
        state.input_waits.update(|waits| waits || !is_done);
        is_done
    }

    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>> {
        let mut queue = state.queue.borrow_mut();
        let front = queue.iter::<QueuedDatagram>().take(MOST_SENT_AT_ONCE);
        let mut datagrams = Vec::with_capacity(self.stage.unsent.get().min(MOST_SENT_AT_ONCE));
        datagrams.extend(front.map(|it| (it.bytes.chunk(), it.route)));
        let sent = ready!((self.socket).poll_send_many(cx, &mut self.batching, &datagrams));
        let (target, count) = (datagrams[0].1.peer, *sent.as_ref().unwrap_or(&1));
        let mut weight = 0;
        for (mut datagram, its_weight) in (0..count).map(|_| queue.pop::<QueuedDatagram>()) {
            self.stage.recycle(mem::take(datagram.bytes.tail()));
            weight += its_weight;
        }
        match sent {
            Ok(_) => self.stage.counts.sent.add(count),
            Err(error) if !concerns_one_datagram(&error) => return Poll::Ready(Err(error)),
            Err(error) => {
                let problem = format!("cannot send a datagram to {target}: {error}");
                log!(debug, "{}: {problem}", state.info);
                self.stage.counts.dropped_outgoing.add(1);
                state.note_lost(weight, &io::Error::new(error.kind(), problem));
            }
        }
        self.stage.unsent.update(|unsent| unsent - count);
        Poll::Ready(Ok(weight))
    }

    fn poll_flush_output(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_end_output(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl<D, C> Drop for DatagramTransport<D, C> {
    fn drop(&mut self) {
        let (stage, counts) = (&self.stage, &self.stage.counts);
        let unhandled = stage.received.take().iter().flatten().count();
        counts.dropped_incoming.add(unhandled);
        counts.dropped_outgoing.add(stage.unsent.take());
    }
}
