//! tokio's I/O traits on channels, and tokio-util's codecs as ours.

use std::io::{self, ErrorKind, IoSlice};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::{SinkExt, StreamExt, join};
use loopgroup::codec::{Decoder, Encoder, WriteBuf};
use loopgroup::interop::tokio_util07::Codec;
use loopgroup::interop::{hyper1, tokio1};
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
        let sent = payload(1 << 20);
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
        let frame = Bytes::from(payload(500_000));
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
