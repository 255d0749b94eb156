//! Packets as bytes, and bytes over TCP or WebSocket.

use std::error::Error;
use std::io;

use async_tungstenite::accept_hdr_async_with_config;
use async_tungstenite::tungstenite::handshake::server::{Request, Response};
use async_tungstenite::tungstenite::http::{HeaderValue, header::SEC_WEBSOCKET_PROTOCOL};
use async_tungstenite::tungstenite::{Message, protocol::WebSocketConfig};
use bytes::{Bytes, BytesMut};
use loopgroup::codec::{Decoder, Encoder, FrameError, WriteBuf};
use loopgroup::net::{BoxChannel, Channel, MessageChannel, TcpChannel};
use mqtt_proto::v3::{Header, Packet};

const MAX_PACKET: usize = 1 << 20;

pub(crate) fn violation(problem: impl Into<Box<dyn Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// A WebSocket begins with `GET`, and MQTT with a CONNECT, which is no letter.
pub(crate) async fn open(channel: TcpChannel) -> io::Result<BoxChannel> {
    let mut first = [0];
    channel.peek(&mut first).await?;
    if first != *b"G" {
        return Ok(BoxChannel::new(channel));
    }
    let agree = |request: &Request, mut response: Response| {
        let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).iter();
        let mut names = offers.flat_map(|list| list.to_str().unwrap_or("").split(','));
        if names.any(|name| name.trim() == "mqtt") {
            let mqtt = HeaderValue::from_static("mqtt");
            response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, mqtt);
        }
        Ok(response)
    };
    let limits = WebSocketConfig::default()
        .max_message_size(Some(4 * MAX_PACKET))
        .max_write_buffer_size(MAX_PACKET);
    let info = channel.info().clone();
    let socket = accept_hdr_async_with_config(channel, agree, Some(limits)).await;
    let messages = MessageChannel::new(socket.map_err(violation)?, info);
    let unwrap = |message| match message {
        Message::Binary(bytes) => Ok(bytes),
        Message::Text(_) => Err(violation("MQTT travels in binary messages")),
        _ => Ok(Bytes::new()),
    };
    Ok(messages.into_byte_channel(unwrap, Message::Binary))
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
