//! HTTP, TLS and QUIC in simulations.

use std::error::Error;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::routing::{get, post};
use futures::future::join_all;
use http_body_util::BodyExt;
use hyper::Request;
use loopgroup::interop::hyper1::{self, Http};
use loopgroup::interop::quinn011::{self, QuicChannel, QuicSettings};
use loopgroup::interop::rustls023::{Acceptor, Connector, rustls};
use loopgroup::net::{TcpChannel, UdpChannel, resolve};
use loopgroup::sim::{self, Fault, Link, Simulation};
use loopgroup::{ServerBootstrap, block_on, time};

use crate::fixtures::{
    GET, dial, echo_stream, pattern, provider, quic_config, quic_endpoint, read_rest, read_through,
};
use crate::support::{PATIENCE, ms, secs, seeds};

/// New configurations, since they remember sessions. Ed25519's signatures all have one length.
fn tls(protocol: &str) -> (Acceptor, Connector) {
    static IDENTITY: LazyLock<(rcgen::Certificate, rcgen::KeyPair)> = LazyLock::new(|| {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let parameters = rcgen::CertificateParams::new(["server".into()]).unwrap();
        (parameters.self_signed(&key).unwrap(), key)
    });
    let (certificate, key) = (IDENTITY.0.der().clone(), IDENTITY.1.serialize_der());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let server = rustls::ServerConfig::builder_with_provider(provider().into());
    let server = server
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let server = server
        .with_single_cert(vec![certificate], key.try_into().unwrap())
        .unwrap();
    let client = rustls::ClientConfig::builder_with_provider(provider().into());
    let client = client.with_safe_default_protocol_versions().unwrap();
    let client = client.with_root_certificates(roots).with_no_client_auth();
    (
        Acceptor::new(server).alpn([protocol]),
        Connector::new(client).alpn([protocol]),
    )
}

/// Clients post to a server that is told to stop, in either version, with or without TLS.
fn drain_under_delays(sim: &mut Simulation) -> Result<(), Box<dyn Error>> {
    let (is_http2, has_tls) = (sim.seed() & 1 == 1, sim.seed() & 2 == 2);
    let (acceptor, connector) = tls(if is_http2 { "h2" } else { "http/1.1" });
    let [handled, answered] = <[Arc<AtomicUsize>; 2]>::default();
    let (counter, total, mut random) = (handled.clone(), answered.clone(), sim.random());
    sim.set_blocking_limit(PATIENCE);
    sim.set_default_link(
        Link::new()
            .delay(ms(0)..=ms(1 << random.below(4)))
            .buffer_size(512 << random.below(6)),
    );

    sim.add_host("server", move || {
        let (counter, acceptor) = (counter.clone(), acceptor.clone());
        let echo = async move |body: String| {
            counter.fetch_add(1, Relaxed);
            time::sleep(sim::random().duration(ms(0)..=ms(30))).await;
            body
        };
        let app = Router::new().route("/", post(echo));
        let http = Http::new()
            .body_timeout(ms(5000))
            .write_stall_timeout(ms(5000))
            .max_age(ms(120));
        let serve = async move |channel: TcpChannel| match has_tls {
            true => http.serve(acceptor.accept(channel).await?, app).await,
            false => http.serve(channel, app).await,
        };
        loopgroup::run(async |groups| {
            groups
                .server()
                .child_handler(serve)
                .bind("0.0.0.0:80")
                .await
        })
    });
    sim.add_host("client", move || {
        block_on(async {
            let connector = hyper1::Connector::new().rustls023(connector.clone());
            let client = hyper1::client_builder()
                .http2_only(is_http2)
                .build(connector);
            let url = if has_tls {
                "https://server:80/"
            } else {
                "http://server:80/"
            };
            let user = async |user: usize| {
                for round in 0..4 {
                    time::sleep(sim::random().duration(ms(5)..=ms(40))).await;
                    let body = format!("{user} {round}.").repeat(sim::random().below(800));
                    let request = Request::post(url).body(body.clone()).unwrap();
                    if let Ok(response) = client.request(request).await {
                        // It would make a run depend on the second in which it is made.
                        assert!(!response.headers().contains_key("date"));
                        assert!(response.collect().await.unwrap().to_bytes() == body);
                        total.fetch_add(1, Relaxed);
                    }
                }
            };
            join_all((0..3).map(user)).await;
        });
    });

    sim.run_for(random.duration(ms(5)..=ms(300)))?;
    sim.terminate("server");
    let delays = [Fault::Partition, Fault::OneWayPartition, Fault::Pause];
    sim.run_with_faults(ms(500), &["server", "client"], &delays)?;
    sim.run()?;
    assert_eq!(answered.load(Relaxed), handled.load(Relaxed));
    Ok(())
}

#[test]
fn a_drain_delivers_the_response_to_every_request_that_was_begun() {
    sim::explore(seeds(), drain_under_delays).unwrap();
}

#[test]
fn http_and_tls_repeat_from_a_seed() {
    for seed in 0..8 {
        sim::check_determinism([seed], drain_under_delays).unwrap();
    }
}

/// Clients use a QUIC server that is told to stop, over a network that loses, doubles and reorders packets.
/// With odd seeds its handler does not use `serve_streams`, but writes one reply and returns.
fn quic_drain_under_loss(sim: &mut Simulation) -> Result<(), Box<dyn Error>> {
    let (tls, is_raw, mut random) = (tls("echo"), sim.seed() & 1 == 1, sim.random());
    let [handled, answered] = <[Arc<AtomicUsize>; 2]>::default();
    let (counter, total, config) = (handled.clone(), answered.clone(), quic_config(&tls.0));
    sim.set_blocking_limit(PATIENCE);
    let link = Link::new().delay(ms(1)..=ms(2 << random.below(4)));
    sim.set_default_link(
        link.loss_rate(0.04 * random.below(4) as f64)
            .duplicate_rate(0.02),
    );

    sim.add_host("server", move || {
        let (counter, settings) = (
            counter.clone(),
            QuicSettings::new(Default::default(), config.clone()),
        );
        let echo = async move |send: &mut quinn::SendStream, receive: &mut quinn::RecvStream| {
            counter.fetch_add(1, Relaxed);
            echo_stream(send, receive).await
        };
        let serve = async move |connection: QuicChannel| {
            if !is_raw {
                return connection.serve_streams(echo).await;
            }
            let (mut send, mut receive) = connection.accept_bi().await?;
            echo(&mut send, &mut receive).await?;
            // Its last packets have left, and perhaps been lost, by the time that it returns.
            send.finish()?;
            time::sleep(sim::random().duration(ms(0)..=ms(20))).await;
            Ok(())
        };
        // A partition during a handshake makes a connection slow for long afterwards.
        let workers = loopgroup::EventLoopGroup::builder()
            .size(2)
            .shutdown_timeout(PATIENCE);
        loopgroup::Runner::new()
            .workers(workers.build()?)
            .run(async |groups| {
                groups
                    .server()
                    .child_handler(serve)
                    .bind("0.0.0.0:443", settings)
                    .await
            })
    });
    sim.add_host("client", move || {
        let user = async |_| {
            time::sleep(sim::random().duration(ms(1)..=ms(100))).await;
            let endpoint = quic_endpoint(UdpChannel::bind("0.0.0.0:0").await?, &tls);
            let connection = endpoint
                .connect(resolve("server:443").await?[0], "server")
                .unwrap()
                .await?;
            let exchange = async || {
                let sent = pattern(1 + sim::random().below(20_000));
                let (mut send, mut receive) = connection.open_bi().await?;
                send.write_all(&sent).await?;
                time::sleep(sim::random().duration(ms(0)..=ms(50))).await;
                send.finish()?;
                assert!(
                    receive
                        .read_to_end(usize::MAX)
                        .await
                        .map_err(io::Error::other)?
                        == sent
                );
                io::Result::Ok(total.fetch_add(1, Relaxed))
            };
            while exchange().await.is_ok() {}
            connection.closed().await;
            Ok(())
        };
        let _: Vec<io::Result<()>> = block_on(join_all((0..3).map(user)));
    });

    sim.run_for(random.duration(ms(50)..=ms(300)))?;
    sim.terminate("server");
    sim.run_with_faults(
        ms(1000),
        &["server", "client"],
        &[Fault::Partition, Fault::OneWayPartition],
    )?;
    sim.run()?;
    assert_eq!(answered.load(Relaxed), handled.load(Relaxed));
    QUIC_ECHOES.fetch_add(answered.load(Relaxed), Relaxed);
    Ok(())
}

static QUIC_ECHOES: AtomicUsize = AtomicUsize::new(0);

#[test]
fn a_quic_drain_delivers_every_stream_that_was_begun() {
    sim::explore(seeds(), quic_drain_under_loss).unwrap();
    assert!(QUIC_ECHOES.load(Relaxed) > seeds().count());
}

/// In these seeds a client that hears nothing goes on repeating its old acknowledgements.
#[test]
fn old_acknowledgements_do_not_close_a_quic_connection() {
    for seed in [77, 531] {
        quic_drain_under_loss(&mut Simulation::new(seed)).unwrap();
    }
}

#[test]
fn quic_repeats_from_a_seed() {
    sim::check_determinism(0..8, quic_drain_under_loss).unwrap();
}

#[test]
fn a_real_socket_for_quinn_is_refused() {
    let mut sim = Simulation::new(1);
    sim.add_host("host", || {
        block_on(async {
            let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
            quinn::Endpoint::new(Default::default(), None, socket, quinn011::runtime()?)?;
            io::Result::Ok(())
        })
    });
    let failure = sim.run().unwrap_err().to_string();
    assert!(
        failure.contains("cannot be used in a simulation"),
        "{failure}"
    );
}

/// Serves `body` on the host `server`, under the settings that `tune` makes.
fn add_http_server(
    sim: &mut Simulation,
    body: usize,
    tune: fn(ServerBootstrap) -> ServerBootstrap,
) {
    sim.set_blocking_limit(PATIENCE);
    sim.add_host("server", move || {
        let app = Router::new().route("/", get(async move || "x".repeat(body) + "!"));
        let handler = async |channel: TcpChannel| hyper1::serve(channel, app).await;
        loopgroup::run(async |groups| {
            tune(groups.server())
                .child_handler(handler)
                .bind("0.0.0.0:80")
                .await
        })
    });
}

async fn dial_server(request: &[u8]) -> TcpChannel {
    time::sleep(ms(10)).await;
    dial(resolve("server:80").await.unwrap()[0], request).await
}

#[test]
fn a_drain_serves_a_backlog_of_keep_alive_clients_that_is_many_times_the_limit() {
    let script = |sim: &mut Simulation| -> Result<(), Box<dyn Error>> {
        add_http_server(sim, 1, |it| it.max_connections(2));
        let ask = async |_| {
            let mut client = dial_server(GET).await;
            read_through(&mut client, "x!").await;
            read_rest(client).await
        };
        sim.add_host("clients", move || {
            drop(block_on(join_all((0..100).map(ask))))
        });
        sim.run_for(secs(1))?;
        sim.terminate("server");
        Ok(sim.run()?)
    };
    sim::explore(0..5, script).unwrap();
}

#[test]
fn with_the_stall_timeout_off_the_last_response_waits_for_a_client_that_pauses() {
    // The smaller ones fit into the sockets' buffers, so the server has begun to close during the pause.
    for size in [100_000, 300_000, 3_000_000] {
        let script = |sim: &mut Simulation| -> Result<(), Box<dyn Error>> {
            add_http_server(sim, size, |it| it.child_write_stall_timeout(None));
            let download = async || {
                let client = dial_server(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n").await;
                time::sleep(secs(100)).await;
                assert!(read_rest(client).await.ends_with(b"x!"));
            };
            sim.add_host("client", move || block_on(download()));
            Ok(sim.run_until_exit("client")?)
        };
        sim::explore(0..2, script).unwrap();
    }
}
