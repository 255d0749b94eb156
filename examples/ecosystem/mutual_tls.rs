//! Sends back each line over TLS, to clients whose certificate comes from an authority in `ca.pem`.
//!
//! ```text
//! cargo run --release --features rustls --example mutual_tls 127.0.0.1:7443 cert.pem key.pem ca.pem
//! openssl s_client -connect 127.0.0.1:7443 -CAfile cert.pem -cert client.pem -key client-key.pem
//! ```

use std::error::Error;
use std::sync::Arc;
use std::{env, io};

use loopgroup::codec::LinesCodec;
use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Pipeline;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

fn main() -> io::Result<()> {
    let [_, addr, chain, key, authorities] = &Vec::from_iter(env::args())[..] else {
        return Err(io::Error::other("usage: mutual_tls ADDR CERT KEY CA"));
    };
    let tls = Acceptor::new(config(chain, key, authorities).map_err(io::Error::other)?);
    let echo = async move |channel: TcpChannel| {
        Pipeline::new(tls.accept(channel).await?)
            .codec(LinesCodec::new(8 * 1024))
            .run(async |line, ctx| ctx.write(line).await)
            .await
    };
    loopgroup::run(async |groups| {
        let server = groups
            .server()
            .child_handler(echo)
            .bind(addr.clone())
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

fn config(
    chain: &str,
    key: &str,
    authorities: &str,
) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    for authority in CertificateDer::pem_file_iter(authorities)? {
        roots.add(authority?)?;
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let chain = CertificateDer::pem_file_iter(chain)?.collect::<Result<_, _>>()?;
    Ok(ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier.build()?)
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(key)?)?)
}
