//! One axum application over HTTP/1.1, HTTP/2 and HTTP/3, on one port number.
//!
//! Make a certificate as for the `https` example, then
//! `cargo run --release --features hyper,quinn,rustls --example http3 127.0.0.1:8443 cert.pem key.pem`, and
//! `curl --http3 --cacert cert.pem https://localhost:8443/`. It has the routes of the `http` example, and
//! SIGUSR2 restarts it.

mod serve;

use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use axum::Router;
use axum::body::Body;
use axum::http::header::ALT_SVC;
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::{get, post};
use loopgroup::interop::hyper1;
use loopgroup::interop::quinn011::{QuicChannel, QuicSettings};
use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::net::TcpChannel;
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{EndpointConfig, ServerConfig};

fn main() -> io::Result<()> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = Acceptor::from_pem_files(provider, argument(2, "cert.pem"), argument(3, "key.pem"))?;
    let crypto = QuicServerConfig::try_from(tls.clone().alpn(["h3"]).config().clone());
    let config = ServerConfig::with_crypto(Arc::new(crypto.map_err(io::Error::other)?));
    let tls = tls.alpn(["h2", "http/1.1"]);

    let app = Router::new()
        .route("/", get(async || "Hello, World!"))
        .route("/echo", post(async |body: Body| body))
        .route("/slow", get(slow));

    let runner = loopgroup::Runner::new();
    #[cfg(unix)]
    let runner = runner.restart_on(loopgroup::signal::Signal::USER_2);
    runner.run(async |groups| {
        let over_quic = app.clone().with_state(());
        let quic = groups
            .server()
            .child_handler(async |channel: QuicChannel| serve::http3(channel, over_quic).await)
            .bind(
                argument(1, "127.0.0.1:8443"),
                QuicSettings::new(EndpointConfig::default(), config),
            )
            .await?;

        // A browser comes over TCP first, and learns from this header that it can use QUIC.
        let offer = [(
            ALT_SVC,
            format!(r#"h3=":{}"; ma=86400"#, quic.local_addr().port()),
        )];
        let add_offer = move |response: Response| std::future::ready((offer.clone(), response));
        let over_tcp = app.layer(map_response(add_offer)).with_state(());
        groups
            .server()
            .child_handler(async move |channel: TcpChannel| {
                hyper1::serve(tls.accept(channel).await?, over_tcp).await
            })
            .bind(quic.local_addrs())
            .await?;
        println!("listening on {}", quic.local_addr());
        Ok(())
    })
}

/// Stop the server during this second, and the answer still arrives.
async fn slow() -> &'static str {
    println!("a slow request has begun");
    loopgroup::time::sleep(Duration::from_secs(1)).await;
    "Sorry for the wait."
}
