//! An MQTT 3.1.1 broker, over TCP and WebSocket on one port. It has wildcards, QoS 0 and 1, retained
//! messages, wills and keep-alive. It stores no sessions, lets anybody in, and drops a client that
//! publishes with QoS 2.
//!
//! `cargo run --release --features websocket --example mqtt 127.0.0.1:1883`, then
//! `mosquitto_sub -t 'home/#' -v` and `mosquitto_pub -t home/door -m open`.

mod broker;
mod session;
mod wire;

use std::sync::Arc;
use std::{env, io};

use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Pipeline, PipelineTransport, Stages};
use loopgroup::{time::timeout, until_shutdown};
use mqtt_proto::v3::Packet;
use mqtt_proto::{Pid, QosPid};

use broker::Broker;
use session::{CONNECT_TIMEOUT, Liveness, Session};
use wire::PacketCodec;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:1883".into());
    let broker = Arc::<Broker>::default();
    loopgroup::run(async |groups| {
        let serve = async move |channel: TcpChannel| serve(channel, &broker).await;
        let server = groups.server().child_handler(serve).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn serve(channel: TcpChannel, broker: &Broker) -> io::Result<()> {
    // A WebSocket begins with `GET`, and MQTT with a CONNECT, which is no letter.
    let mut first = [0];
    let Some(peeked) = until_shutdown(timeout(CONNECT_TIMEOUT, channel.peek(&mut first))).await
    else {
        return Ok(());
    };
    peeked??;
    match &first {
        b"G" => converse(wire::over_websocket(channel).await?, broker).await,
        _ => converse(Pipeline::new(channel).codec(PacketCodec), broker).await,
    }
}

async fn converse(
    packets: Pipeline<impl PipelineTransport, impl Stages<Message = Packet, Reply = Packet>>,
    broker: &Broker,
) -> io::Result<()> {
    let (mut session, mut pid) = (Session::new(broker), Pid::default());
    let result = packets
        .handler(Liveness::default())
        // Each subscriber numbers its own messages. With no stored session, none is sent twice.
        .outbound_fn(move |mut packet: Packet, next| {
            if let Packet::Publish(publish) = &mut packet
                && let QosPid::Level1(own) = &mut publish.qos_pid
            {
                (*own, pid) = (pid, pid + 1);
            }
            next.write(packet)
        })
        .run(async |packet, ctx| session.handle(packet, ctx).await)
        .await;
    session.end().await;
    result
}
