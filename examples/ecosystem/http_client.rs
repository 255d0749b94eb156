//! Fetches a URL with hyper-util's pooled client, and prints the status and the body.
//!
//! `cargo run --features hyper,rustls --example http_client http://127.0.0.1:8080/`. For an `https`
//! URL, add a file of certificates to trust, such as `/etc/ssl/certs/ca-certificates.crt`.

use std::env;
use std::error::Error;
use std::io::{self, Write};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use loopgroup::Bootstrap;
use loopgroup::interop::hyper1::{Connector, client_builder};
use loopgroup::interop::rustls023::{self, rustls};

fn main() -> Result<(), Box<dyn Error>> {
    let url = env::args()
        .nth(1)
        .unwrap_or_else(|| "http://127.0.0.1:8080/".into());
    let mut connector =
        Connector::new().bootstrap(Bootstrap::new().connect_timeout(Duration::from_secs(10)));
    if let Some(roots) = env::args().nth(2) {
        #[allow(
            deprecated,
            reason = "ring builds quickly, but has no post-quantum key exchange"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = rustls023::Connector::from_pem_file(provider, roots)?;
        connector = connector.rustls023(tls.alpn(["h2", "http/1.1"]));
    }
    let client = client_builder().build::<_, Empty<Bytes>>(connector);

    loopgroup::block_on(async {
        let mut response = client.get(url.parse()?).await?;
        println!("{:?} {}", response.version(), response.status());
        while let Some(frame) = response.frame().await {
            if let Some(chunk) = frame?.data_ref() {
                io::stdout().write_all(chunk)?;
            }
        }
        Ok(())
    })
}
