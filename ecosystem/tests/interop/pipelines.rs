//! Pipelines over TLS, with a switch to TLS, and with tokio-util's codecs.

use std::io::{self, ErrorKind};

use bytes::BytesMut;
use futures::{AsyncRead, AsyncWrite, AsyncWriteExt, join};
use loopgroup::codec::LinesCodec;
use loopgroup::interop::rustls023::Acceptor;
use loopgroup::interop::tokio_util07::Codec;
use loopgroup::net::{Channel, TcpChannel};
use loopgroup::pipeline::{Pipeline, TestChannel};
use loopgroup::task::spawn_local;
use tokio_util::codec::LengthDelimitedCodec;

use crate::fixtures::*;
use crate::support::run;

async fn shout(channel: impl AsyncRead + AsyncWrite + Channel + Unpin) -> io::Result<()> {
    let lines = Pipeline::new(channel).codec(LinesCodec::new(80));
    lines
        .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
        .await
}

/// Reads one line, and answers it with `reply` if there is one.
async fn switch_after_a_line(
    channel: TcpChannel,
    reply: Option<&str>,
) -> loopgroup::net::Peekable<TcpChannel> {
    let plain = Pipeline::new(channel).codec(LinesCodec::new(80));
    let switched = plain.run_until_switch(async |_, ctx| {
        ctx.switch_protocol();
        match reply {
            Some(reply) => ctx.write(reply).await,
            None => Ok(()),
        }
    });
    switched.await.unwrap().unwrap()
}

async fn starttls_server(channel: TcpChannel, tls: Acceptor) -> io::Result<()> {
    shout(
        tls.starttls(switch_after_a_line(channel, Some("go ahead")).await)
            .await?,
    )
    .await
}

#[test]
fn a_pipeline_runs_over_tls_and_closes_the_session_in_a_drain() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let tls = identity.acceptor();
        let server = listen(&group, async move |channel| {
            shout(tls.accept(channel).await?).await
        })
        .await;
        let channel = dial(server.local_addr(), b"").await;
        let mut client = identity
            .connector()
            .connect("localhost", channel)
            .await
            .unwrap();
        assert_eq!(
            client.info().queued_bytes().is_some(),
            client.get_ref().0.info().queued_bytes().is_some()
        );
        client.write_all(b"one\ntwo\n").await.unwrap();
        client.flush().await.unwrap();
        assert_eq!(read_through(&mut client, "TWO\n").await, "ONE\nTWO\n");
        assert!(group.shutdown_gracefully().await.is_clean());
        assert_eq!(read_rest(client).await, b"");
    });
}

#[test]
fn starttls_secures_both_ends_of_a_plain_connection() {
    run(async {
        let (identity, (mut client, channel)) = (Identity::new(), pair().await);
        let served = spawn_local(starttls_server(channel, identity.acceptor()));
        client.write_all(b"STARTTLS\n").await.unwrap();
        let switched = switch_after_a_line(client, None).await;
        let mut client = identity
            .connector()
            .starttls("localhost", switched)
            .await
            .unwrap();
        client.write_all(b"secret\n").await.unwrap();
        client.close().await.unwrap();
        assert_eq!(read_rest(client).await, b"SECRET\n");
        served.await.unwrap().unwrap();
    });
}

#[test]
fn a_server_refuses_plaintext_that_comes_with_the_command() {
    run(async {
        let (mut client, channel) = pair().await;
        client.write_all(b"STARTTLS\nsmuggled\n").await.unwrap();
        let error = starttls_server(channel, Identity::new().acceptor())
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert_eq!(
            error.to_string(),
            "refusing to start TLS: 9 bytes of plaintext came after STARTTLS"
        );
        assert_eq!(read_rest(client).await, b"go ahead\n");
    });
}

#[test]
fn a_server_refuses_plaintext_that_comes_after_its_answer() {
    run(async {
        let (mut client, channel) = pair().await;
        let smuggle = async {
            client.write_all(b"STARTTLS\n").await.unwrap();
            read_through(&mut client, "go ahead\n").await;
            client.write_all(b"smuggled\n").await.unwrap();
        };
        let (served, ()) = join!(
            starttls_server(channel, Identity::new().acceptor()),
            smuggle
        );
        assert_eq!(served.unwrap_err().kind(), ErrorKind::InvalidData);
        assert!(!String::from_utf8_lossy(&read_rest(client).await).contains("SMUGGLED"));
    });
}

#[test]
fn a_client_refuses_plaintext_that_comes_with_the_answer() {
    run(async {
        let (client, mut server) = pair().await;
        server.write_all(b"go ahead\nforged\n").await.unwrap();
        let switched = switch_after_a_line(client, None).await;
        let error = Identity::new()
            .connector()
            .starttls("localhost", switched)
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("7 bytes of plaintext"),
            "{error}"
        );
        assert_eq!(read_rest(server).await, b"");
    });
}

#[test]
fn a_tokio_util_codec_frames_a_pipeline_and_its_error_ends_it() {
    let mut channel = TestChannel::new(async |stream| {
        let frames = LengthDelimitedCodec::builder()
            .length_field_length(1)
            .max_frame_length(4)
            .new_codec();
        let pipeline = Pipeline::new(stream).codec(Codec::<_, bytes::Bytes>::new(frames));
        pipeline
            .run(async |frame: BytesMut, ctx| ctx.write(frame.to_ascii_uppercase()).await)
            .await
    })
    .unwrap();
    channel.push("\x02ab\x03c");
    assert_eq!(channel.take(), "\x02AB");
    channel.push("de\x05");
    assert_eq!(channel.take(), "\x03CDE");
    channel.push_eof();
    assert_eq!(
        channel.result().unwrap().unwrap_err().to_string(),
        "frame size too big"
    );
}
