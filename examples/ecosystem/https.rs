//! An axum application over TLS, with HTTP/2 or HTTP/1.1 chosen by ALPN.
//!
//! ```text
//! openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost \
//!     -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
//! cargo run --release --features hyper,rustls --example https 127.0.0.1:8443 cert.pem key.pem
//! curl --cacert cert.pem https://localhost:8443/
//! ```

use std::{env, io};

use axum::Router;
use axum::http::Version;
use axum::routing::get;
use loopgroup::interop::hyper1;
use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::net::TcpChannel;

fn main() -> io::Result<()> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = Acceptor::from_pem_files(provider, argument(2, "cert.pem"), argument(3, "key.pem"))?
        .alpn(["h2", "http/1.1"]);
    let hello = async |version: Version| format!("Hello over {version:?}!");
    let app = Router::new().route("/", get(hello)).with_state(());

    loopgroup::run(async |groups| {
        let server = groups
            .server()
            .child_handler(async move |channel: TcpChannel| {
                hyper1::serve(tls.accept(channel).await?, app).await
            })
            .bind(argument(1, "127.0.0.1:8443"))
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}
