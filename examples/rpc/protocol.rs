//! What the RPC client and server share.
//!
//! ```text
//! | length: u32 | id: u32 | body |     a call, or the reply with the same id
//! | length: 0   |                      a heartbeat
//! ```

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use loopgroup::codec::LengthFieldCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Context, Emitter, Handler, Idle, Next, Outbound, Pipeline, Stages};

const HEARTBEAT: Duration = Duration::from_millis(500);
const SILENCE: Duration = Duration::from_secs(3);

pub(crate) struct Message {
    pub(crate) id: u32,
    pub(crate) body: Bytes,
}

/// The stages that both sides begin with.
pub(crate) fn pipeline(
    channel: TcpChannel,
) -> Pipeline<TcpChannel, impl Stages<Message = Message, Reply = Message>> {
    Pipeline::new(channel)
        .idle_event(Idle::Writer, HEARTBEAT)
        .idle_event(Idle::Reader, SILENCE)
        .write_stall_timeout(SILENCE)
        .codec(LengthFieldCodec::new(1 << 20))
        .duplex(Envelope)
}

/// Turns frames into messages and back, and keeps the heartbeats to itself.
#[derive(Clone)]
struct Envelope;

impl Handler<Bytes, Bytes> for Envelope {
    type Out = Message;

    async fn on_message(
        &mut self,
        mut frame: Bytes,
        _: &Context<Bytes>,
        next: &mut impl Next<Message>,
    ) -> io::Result<()> {
        if frame.is_empty() {
            return Ok(());
        }
        let id = frame.try_get_u32()?;
        next.send(Message { id, body: frame }).await
    }

    async fn on_idle(
        &mut self,
        idle: Idle,
        ctx: &Context<Bytes>,
        _: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        match idle {
            Idle::Writer => ctx.write(Bytes::new()).await,
            _ => Err(io::Error::new(
                io::ErrorKind::TimedOut,
                "the peer's heartbeats have stopped",
            )),
        }
    }
}

impl Outbound<Bytes> for Envelope {
    type In = Message;

    fn on_write(&mut self, message: Message, next: &mut Emitter<'_, Bytes>) -> io::Result<()> {
        let mut frame = BytesMut::with_capacity(4 + message.body.len());
        frame.put_u32(message.id);
        frame.put(message.body);
        next.write(frame)
    }
}
