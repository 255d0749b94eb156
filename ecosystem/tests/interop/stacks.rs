//! Pipelines over a WebSocket, and through a real compressor.

use std::io::{self, ErrorKind, Write};

use async_tungstenite::tungstenite::Message;
use async_tungstenite::{WebSocketStream, accept_async, client_async};
use bytes::{Buf, Bytes, BytesMut};
use flate2::write::{GzDecoder, GzEncoder};
use futures::{AsyncReadExt, SinkExt, StreamExt, TryStreamExt};
use loopgroup::codec::{Decoder, Encoder, LengthFieldCodec, LinesCodec, Stacked, WriteBuf};
use loopgroup::net::{BoxChannel, Channel, MessageChannel, TcpChannel};
use loopgroup::pipeline::{Context, Framed, Pipeline};
use loopgroup::task::{JoinHandle, spawn_local};

use crate::fixtures::*;
use crate::support::run;

/// A client of a pipeline that echoes text and binary messages, and aborts at `abort`.
async fn websocket_echo() -> (WebSocketStream<TcpChannel>, JoinHandle<io::Result<()>>) {
    let (near, far) = pair().await;
    let server = spawn_local(async move {
        let info = far.info().clone();
        let socket = accept_async(far).await.map_err(io::Error::other)?;
        let echo = async |message: Message, ctx: &Context<Message>| {
            if message == Message::text("abort") {
                ctx.abort();
            } else if message.is_text() || message.is_binary() {
                ctx.write(message).await?;
            }
            Ok(())
        };
        let channel = MessageChannel::new(socket, info);
        Pipeline::messages(channel, Message::len).run(echo).await
    });
    (client_async("ws://test/", near).await.unwrap().0, server)
}

#[test]
fn a_websockets_messages_pass_whole_and_its_close_comes_behind_the_replies() {
    run(async {
        let (mut client, server) = websocket_echo().await;
        for message in [Message::binary(pattern(3 << 20)), Message::text("")] {
            client.send(message.clone()).await.unwrap();
            assert!(client.next().await.unwrap().unwrap() == message);
        }
        client.send(Message::Ping("?".into())).await.unwrap();
        assert!(client.next().await.unwrap().unwrap().is_pong());

        let last = [
            Message::text("one"),
            Message::text("two"),
            Message::Close(None),
        ];
        for message in &last {
            client.feed(message.clone()).await.unwrap();
        }
        client.flush().await.unwrap();
        assert_eq!(client.try_collect::<Vec<_>>().await.unwrap(), last);
        server.await.unwrap().unwrap();
    });
}

#[test]
fn a_close_is_answered_though_a_handler_writes_behind_it_and_a_hang_up_counts_as_one() {
    run(async {
        for hangs_up in [false, true] {
            let (near, far) = pair().await;
            let server = spawn_local(async move {
                let info = far.info().clone();
                let channel = MessageChannel::new(accept_async(far).await.unwrap(), info);
                let reply =
                    async |_, ctx: &Context<Message>| ctx.write(Message::text("late")).await;
                Pipeline::messages(channel, Message::len).run(reply).await
            });
            let mut client = client_async("ws://test/", near).await.unwrap().0;
            if !hangs_up {
                client.send(Message::Close(None)).await.unwrap();
                assert_eq!(client.next().await.unwrap().unwrap(), Message::Close(None));
            }
            drop(client);
            server.await.unwrap().unwrap();
        }
    });
}

#[test]
fn an_abort_resets_the_connection_beneath_a_websocket() {
    run(async {
        let (mut client, server) = websocket_echo().await;
        client.send(Message::text("abort")).await.unwrap();
        let error = client.get_mut().read(&mut [0]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        assert_eq!(
            server.await.unwrap().unwrap_err().kind(),
            ErrorKind::ConnectionAborted
        );
    });
}

#[test]
fn an_abort_resets_the_connection_beneath_tls() {
    run(async {
        let (identity, (near, far)) = (Identity::new(), pair().await);
        let tls = identity.acceptor();
        spawn_local(async move {
            let pipeline = Pipeline::new(BoxChannel::new(tls.accept(far).await?));
            let abort = async |_, ctx: &Context<String>| {
                ctx.abort();
                Ok(())
            };
            pipeline.codec(LinesCodec::new(80)).run(abort).await
        });
        let client = identity.connector().connect("localhost", near).await;
        let mut lines = Framed::new(client.unwrap(), LinesCodec::new(80));
        lines.send("abort".into()).await.unwrap();
        let error = lines.try_next().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    });
}

/// One gzip stream each way, whose checksum is checked at its end.
struct Gzip(GzDecoder<Vec<u8>>, GzEncoder<Vec<u8>>);

impl Gzip {
    fn take_output(&mut self, dst: &mut WriteBuf) {
        dst.put_shared(std::mem::take(self.1.get_mut()).into());
    }
}

impl Decoder for Gzip {
    type Item = Vec<u8>;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Vec<u8>>> {
        while !src.is_empty() && self.0.get_ref().is_empty() {
            src.advance(self.0.write(src)?);
            self.0.flush()?;
        }
        Ok(Some(std::mem::take(self.0.get_mut())).filter(|it| !it.is_empty()))
    }

    fn decode_eof(&mut self, _: &mut BytesMut) -> io::Result<Option<Vec<u8>>> {
        self.0.try_finish().map(|()| None)
    }
}

impl Encoder for Gzip {
    type In = Bytes;

    fn encode(&mut self, bytes: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.write_all(&bytes).map(|()| self.take_output(dst))
    }

    fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.flush().map(|()| self.take_output(dst))
    }

    fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.try_finish().map(|()| self.take_output(dst))
    }
}

#[test]
fn lines_pass_through_gzip_in_length_prefixed_frames() {
    let codec = || {
        let encoder = GzEncoder::new(Vec::new(), Default::default());
        let gzip = Gzip(GzDecoder::new(Vec::new()), encoder);
        let frames = Stacked::new(LengthFieldCodec::new(1 << 20), gzip).max_encoded_frame(1 << 20);
        Stacked::new(frames, LinesCodec::new(1 << 20))
    };
    run(async {
        let (near, far) = pair().await;
        let pipeline = Pipeline::new(far).codec(codec());
        let server = spawn_local(pipeline.run(async |line, ctx| ctx.write(line).await));
        let mut client = Framed::new(near, codec());
        for line in ["short".to_owned(), "long ".repeat(100_000)] {
            client.send(line.clone()).await.unwrap();
            assert!(client.try_next().await.unwrap() == Some(line));
        }
        client.close().await.unwrap();
        assert_eq!(client.try_next().await.unwrap(), None);
        server.await.unwrap().unwrap();
    });
}

#[test]
fn a_tls_hang_up_inside_an_inner_frame_is_an_error() {
    run(async {
        let (identity, (near, far)) = (Identity::new(), pair().await);
        let (tls, frames) = (identity.acceptor(), LengthFieldCodec::new(80));
        let codec = Stacked::new(frames.clone(), LinesCodec::new(80).allow_unterminated());
        let server = spawn_local(async move {
            let pipeline = Pipeline::new(tls.accept(far).await?).codec(codec);
            pipeline
                .run(async |line, _| panic!("{line:?} was cut short"))
                .await
        });
        let client = identity.connector().connect("localhost", near).await;
        let mut client = Framed::new(client.unwrap(), frames);
        client.send("cut".into()).await.unwrap();
        let socket = client.get_mut().get_mut().0;
        futures::AsyncWriteExt::close(socket).await.unwrap();
        assert_eq!(
            server.await.unwrap().unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
    });
}
