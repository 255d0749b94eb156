//! tokio's I/O traits on channels, and tokio-util's codecs as ours.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{SinkExt, StreamExt, join};
use loopgroup::codec::{Decoder, Encoder, WriteBuf};
use loopgroup::interop::tokio_util07::Codec;
use loopgroup::interop::{hyper1, tokio1};
use loopgroup::net::{Channel, ChannelInfo};
use loopgroup::task::spawn_local;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{Framed, LengthDelimitedCodec, LinesCodec, LinesCodecError};

use crate::fixtures::*;
use crate::support::run;

async fn gather(mut writer: impl AsyncWrite + Unpin) -> usize {
    assert!(writer.is_write_vectored());
    writer
        .write_vectored(&[IoSlice::new(b"ab"), IoSlice::new(b"cd")])
        .await
        .unwrap()
}

#[test]
fn writes_stay_vectored_through_every_adapter() {
    run(async {
        let (client, mut server) = pair().await;
        assert_eq!(gather(&client).await, 4);
        assert_eq!(gather(tokio1::Io::new(&client)).await, 4);
        assert_eq!(gather(tokio1::Io::new(tokio1::Io::new(&client))).await, 4);
        assert_eq!(
            gather(tokio1::Io::new(hyper1::Io::new(hyper1::Io::new(&client)))).await,
            4
        );
        assert_eq!(gather(client.into_split().1).await, 4);
        let mut received = String::new();
        server.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "abcd".repeat(5));
    });
}

#[test]
fn uninitialized_and_initialized_buffers_get_the_same_bytes_through_nested_adapters() {
    run(async {
        let (mut client, server) = pair().await;
        let sent = pattern(1 << 20);
        let send = async {
            client.write_all(&sent).await.unwrap();
            client.shutdown().await.unwrap();
        };
        let receive = async {
            let mut reader =
                tokio1::Io::new(hyper1::Io::new(hyper1::Io::new(tokio1::Io::new(server))));
            let mut received = vec![0; 100_000];
            reader.read_exact(&mut received).await.unwrap();
            received.reserve(sent.len());
            while reader.read_buf(&mut received).await.unwrap() > 0 {}
            received
        };
        assert!(join!(send, receive).1 == sent);
    });
}

#[cfg(unix)]
#[test]
fn tokio_utils_framed_runs_on_a_unix_channel() {
    run(async {
        let (client, server) = loopgroup::net::UnixChannel::pair().unwrap();
        let mut client = Framed::new(client, LengthDelimitedCodec::new());
        let mut server = Framed::new(server, LengthDelimitedCodec::new());
        let frame = Bytes::from(pattern(500_000));
        let (sent, received) = join!(client.send(frame.clone()), server.next());
        sent.unwrap();
        assert!(received.unwrap().unwrap() == frame);
    });
}

#[test]
fn a_codecs_errors_keep_their_cause() {
    let mut lines = Codec::<_, &str>::new(LinesCodec::new_with_max_length(3));
    let mut input = BytesMut::from("too long\nok");
    let error = lines.decode(&mut input).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
    assert!(matches!(
        error.downcast(),
        Ok(LinesCodecError::MaxLineLengthExceeded)
    ));
    assert_eq!(lines.decode(&mut input).unwrap(), None);
    assert_eq!(lines.decode_eof(&mut input).unwrap().unwrap(), "ok");
}

#[test]
fn a_codec_that_fails_in_mid_frame_leaves_nothing_behind() {
    struct Fickle;

    impl tokio_util::codec::Encoder<u8> for Fickle {
        type Error = io::Error;

        fn encode(&mut self, byte: u8, dst: &mut BytesMut) -> io::Result<()> {
            dst.put_u8(byte);
            if byte == 0 {
                Err(ErrorKind::Unsupported.into())
            } else {
                Ok(())
            }
        }
    }

    let (mut codec, mut output) = (Codec::new(Fickle), WriteBuf::new());
    codec.encode(1, &mut output).unwrap();
    assert_eq!(
        codec.encode(0, &mut output).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    codec.encode(2, &mut output).unwrap();
    assert_eq!(output.chunk(), [1, 2]);
}

/// Fails the first try at each kind of operation with `Interrupted`.
struct Interrupting<T>(T, Vec<&'static str>);

impl<T: Unpin> Interrupting<T> {
    fn stream(self: Pin<&mut Self>, operation: &'static str) -> io::Result<Pin<&mut T>> {
        let this = self.get_mut();
        if !this.1.contains(&operation) {
            this.1.push(operation);
            return Err(ErrorKind::Interrupted.into());
        }
        Ok(Pin::new(&mut this.0))
    }
}

impl<T: futures::AsyncRead + Unpin> futures::AsyncRead for Interrupting<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.stream("read")?.poll_read(cx, buf)
    }
}

impl<T: futures::AsyncWrite + Unpin> futures::AsyncWrite for Interrupting<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream("write")?.poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream("flush")?.poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream("close")?.poll_close(cx)
    }
}

impl<T: tokio::io::AsyncRead + Unpin> tokio::io::AsyncRead for Interrupting<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream("read")?.poll_read(cx, buf)
    }
}

impl<T: Channel> Channel for Interrupting<T> {
    fn info(&self) -> &ChannelInfo {
        self.0.info()
    }
}

#[test]
fn no_adapter_passes_interrupted_on() {
    run(async {
        let (client, server) = pair().await;
        let mut client = tokio1::Io::new(Interrupting(client, vec![]));
        client.write_all(b"ab").await.unwrap();
        client.flush().await.unwrap();
        client.shutdown().await.unwrap();
        let mut reader = tokio1::Io::new(Interrupting(&server, vec![]));
        assert_eq!(reader.read_u8().await.unwrap(), b'a');
        assert_eq!(
            read_rest(tokio1::Io::new(Interrupting(&server, vec![]))).await,
            b"b"
        );

        let (client, server) = pair().await;
        spawn_local(hyper1::serve(Interrupting(server, vec![]), hello()));
        let io = hyper1::Io::new(Interrupting(client, vec![]));
        let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await.unwrap();
        spawn_local(connection);
        assert_eq!(
            text(sender.send_request(request("/")).await.unwrap()).await,
            "hello"
        );
    });
}
