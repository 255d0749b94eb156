//! What the web contestants share: the application, and the TLS configuration.

use std::sync::Arc;
use std::{env, io};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::routing::{get, post};
use contestant::server::{GREETING, LARGE_BODY};
use futures::TryStreamExt;
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

/// As in the `http` example, with a route for a large body in each direction.
pub fn app() -> Router {
    let large = Bytes::from(vec![b'x'; LARGE_BODY]);
    let upload = async |body: Body| {
        let discarded = body.into_data_stream().try_for_each(async |_| Ok(())).await;
        discarded.map_or("", |()| GREETING)
    };
    Router::new()
        .route("/", get(async || GREETING))
        .route("/large", get(async move || large))
        .route("/upload", post(upload))
        .with_state(())
}

/// rustls's defaults, with the certificate that the harness has made.
pub fn tls() -> io::Result<Arc<ServerConfig>> {
    let file = env::current_exe()?.with_file_name("scratch/identity.pem");
    let certificate = CertificateDer::from_pem_file(&file).map_err(io::Error::other)?;
    let key = PrivateKeyDer::from_pem_file(&file).map_err(io::Error::other)?;
    #[allow(deprecated, reason = "the examples use ring too")]
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_no_client_auth();
    let mut config = config
        .with_single_cert(vec![certificate], key)
        .map_err(io::Error::other)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config.into())
}

/// quinn's defaults.
pub fn quic() -> io::Result<quinn::ServerConfig> {
    let mut tls = Arc::unwrap_or_clone(tls()?);
    tls.alpn_protocols.clear();
    let crypto =
        quinn::crypto::rustls::QuicServerConfig::try_from(tls).map_err(io::Error::other)?;
    Ok(quinn::ServerConfig::with_crypto(Arc::new(crypto)))
}

pub async fn answer(
    send: &mut quinn::SendStream,
    receive: &mut quinn::RecvStream,
) -> io::Result<()> {
    static LARGE: [u8; LARGE_BODY] = [0; LARGE_BODY];
    let request = receive.read_to_end(1024).await.map_err(io::Error::other)?;
    let reply = if request.is_empty() {
        Bytes::from_static(&LARGE)
    } else {
        request.into()
    };
    Ok(send.write_chunk(reply).await?)
}
