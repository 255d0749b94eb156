//! Packets as bytes, and bytes over TCP or WebSocket.

use std::error::Error;
use std::io;

use bytes::{Bytes, BytesMut};
use loopgroup::codec::{Decoder, Encoder, FrameError, WriteBuf};
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Pipeline, PipelineTransport, Stages};
use loopgroup::websocket::{Message, WebSocket};
use mqtt_proto::v3::{Header, Packet};

const MAX_PACKET: usize = 1 << 20;

pub(crate) fn violation(problem: impl Into<Box<dyn Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// A message may hold several packets, or a part of one.
pub(crate) async fn over_websocket(
    channel: TcpChannel,
) -> io::Result<Pipeline<impl PipelineTransport, impl Stages<Message = Packet, Reply = Packet>>> {
    let settings = WebSocket::new()
        .protocols(["mqtt"])
        .max_message_size(4 * MAX_PACKET);
    let mut unread = BytesMut::new();
    Ok((settings.accept(channel).await?)
        .handler_fn(async move |message, _, next| {
            let Message::Binary(bytes) = message else {
                return Err(violation("MQTT travels in binary messages"));
            };
            unread.extend_from_slice(&bytes);
            while let Some(packet) = PacketCodec.decode(&mut unread)? {
                next.send(packet).await?;
            }
            if unread.is_empty() {
                unread = BytesMut::new();
            }
            Ok(())
        })
        .outbound_fn(|packet: Packet, next| next.write(Bytes::from_owner(packet.encode()?))))
}

pub(crate) struct PacketCodec;

impl Decoder for PacketCodec {
    type Item = Packet;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Packet>> {
        let body = match Header::decode(src) {
            Err(error) if error.is_eof() => return Ok(None),
            header => header.map_err(violation)?.remaining_len as usize,
        };
        let size = mqtt_proto::total_len(body).map_err(violation)?;
        if size > MAX_PACKET {
            let (size, limit) = (size as u64, MAX_PACKET);
            return Err(FrameError::TooLong { size, limit }.into());
        }
        if src.len() < size {
            return Ok(None);
        }
        match Packet::decode(&src.split_to(size)).map_err(violation)? {
            Some(packet) if packet.encode_len() == Ok(size) => Ok(Some(packet)),
            _ => Err(violation("a packet's fields do not have its length")),
        }
    }
}

impl Encoder for PacketCodec {
    type In = Packet;

    fn encode(&mut self, packet: Packet, dst: &mut WriteBuf) -> io::Result<()> {
        dst.put_shared(Bytes::from_owner(packet.encode()?));
        Ok(())
    }
}
