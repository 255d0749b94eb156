//! A server's certificates, by name and while it runs.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::DnsName;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::pem;
use crate::io_error::{invalid, invalid_data};
use crate::sync::lock;

/// A server's certificates, chosen by the name that each client asks for. Clones share them.
///
/// They can be replaced while the server runs: connections that are open go on, and each new
/// handshake gets the latest. A client that resumes a session is shown no certificate at all.
///
/// ```no_run
/// use loopgroup::interop::rustls023::{Acceptor, Certificates, rustls::crypto::CryptoProvider};
///
/// # fn set_up(provider: CryptoProvider) -> std::io::Result<()> {
/// let certificates = Certificates::new(provider);
/// certificates.load("*", "default.pem", "default.key")?;
/// certificates.load("*.example.com", "example.pem", "example.key")?;
/// let tls = Acceptor::from_certificates(&certificates)?;
/// // Later, when it has been renewed:
/// certificates.load("*.example.com", "example.pem", "example.key")?;
/// # Ok(()) }
/// ```
///
/// | Name | Serves a client that asks for |
/// | --- | --- |
/// | `www.example.com` | That name, in any case |
/// | `*.example.com` | A name with one label in place of the `*`, unless it has its own |
/// | `*` | Any other name, or none. Without this, such a client is refused. |
///
/// For a rustls configuration of your own, this is a `ResolvesServerCert`.
#[derive(Clone)]
pub struct Certificates {
    pub(super) provider: Arc<CryptoProvider>,
    by_name: Arc<Mutex<BTreeMap<String, Arc<CertifiedKey>>>>,
}

impl Certificates {
    /// An empty set, whose keys `provider` will load.
    pub fn new(provider: impl Into<Arc<CryptoProvider>>) -> Self {
        Self {
            provider: provider.into(),
            by_name: Arc::default(),
        }
    }

    /// Sets or replaces the certificate chain and the key for `name`. The files are read now, which
    /// blocks: on a loop, call this in [`spawn_blocking`](crate::task::spawn_blocking). Whether the
    /// certificate covers `name` is not checked.
    ///
    /// # Errors
    ///
    /// Fails as [`Acceptor::from_pem_files`](super::Acceptor::from_pem_files) does, or if `name` is
    /// not a valid server name. The old pair then goes on serving.
    pub fn load(
        &self,
        name: &str,
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> io::Result<()> {
        let pair = read_pair(&self.provider, chain.as_ref(), key.as_ref())?;
        self.insert(name, pair)
    }

    /// As [`load`](Self::load), for a pair that is in no file.
    ///
    /// # Errors
    ///
    /// Fails if `name` is not a valid server name, or if the key is known not to be the certificate's.
    pub fn insert(&self, name: &str, pair: CertifiedKey) -> io::Result<()> {
        if name != "*" && DnsName::try_from(name.strip_prefix("*.").unwrap_or(name)).is_err() {
            let problem =
                format!("{name:?} is not a server name, one that begins with \"*.\", or \"*\"");
            return Err(invalid(problem));
        }
        match pair.keys_match() {
            Ok(()) | Err(rustls::Error::InconsistentKeys(rustls::InconsistentKeys::Unknown)) => {}
            Err(error) => return Err(invalid_data(error)),
        }
        lock(&self.by_name).insert(normal_form(name), Arc::new(pair));
        Ok(())
    }

    /// Stops serving `name`'s certificate. Returns whether it had one.
    pub fn remove(&self, name: &str) -> bool {
        lock(&self.by_name).remove(&normal_form(name)).is_some()
    }
}

fn normal_form(name: &str) -> String {
    let without_root = name.strip_suffix('.').filter(|rest| *rest != "*");
    without_root.unwrap_or(name).to_ascii_lowercase()
}

impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<_> = lock(&self.by_name).keys().cloned().collect();
        f.debug_tuple("Certificates").field(&names).finish()
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let name = normal_form(hello.server_name().unwrap_or(""));
        let wildcard = name
            .split_once('.')
            .map(|(_, parent)| format!("*.{parent}"));
        let by_name = lock(&self.by_name);
        let candidates = [Some(&*name), wildcard.as_deref(), Some("*")];
        let found = (candidates.into_iter()).find_map(|name| by_name.get(name?).cloned());
        drop(by_name);
        if found.is_none() {
            log!(
                debug,
                "there is no certificate for the server name {name:?}"
            );
        }
        found
    }
}

fn read_pair(
    provider: &CryptoProvider,
    chain_file: &Path,
    key_file: &Path,
) -> io::Result<CertifiedKey> {
    let chain = pem::read_certificates(chain_file)?;
    let key = pem::read_key(key_file)?;
    CertifiedKey::from_der(chain, key.clone_key(), provider).map_err(|error| {
        let advice = if provider.key_provider.load_private_key(key).is_err() {
            "the key is damaged, or of a type or size that the crypto provider does not support; \
             ECDSA on P-256 and RSA of 2048 to 4096 bits are widely supported"
        } else if matches!(error, rustls::Error::InvalidCertificate(_)) {
            "the first certificate is damaged, or is not one that rustls accepts; \
             have it issued again as X.509 version 3, with a subjectAltName"
        } else {
            "the key is not that of the first certificate; \
             give the key that it was issued for, and put the server's own certificate first"
        };
        let (chain, key) = (chain_file.display(), key_file.display());
        let problem = format!(
            "cannot use the certificate in {chain} with the key in {key}: {advice} ({error})"
        );
        invalid_data(problem)
    })
}
