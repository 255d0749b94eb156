//! Reading PEM files. No message quotes a file, since any of them may hold a key.

use std::io;
use std::path::Path;

use rustls::pki_types::pem::{Error, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::io_error::{Doing, invalid, invalid_data};

/// Every certificate in the file, of which there is at least one.
pub(super) fn read_certificates(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    read(file, "a certificate")
}

/// The first private key in the file.
pub(super) fn read_key(file: &Path) -> io::Result<PrivateKeyDer<'static>> {
    Ok(read(file, "an unencrypted private key")?.remove(0))
}

/// Every section that holds a `T`, of which there is at least one.
fn read<T: PemObject>(file: &Path, what: &str) -> io::Result<Vec<T>> {
    if file.to_string_lossy().contains("-----BEGIN ") {
        return Err(invalid(format!(
            "cannot read {what}: PEM text was given in place of a path; \
             give the path of a file, or make a rustls configuration and pass it to `new`"
        )));
    }
    let sections = std::fs::read(file).and_then(|bytes| {
        // The parser silently skips a section that does not begin a line. That happens behind a
        // byte-order mark, and where a file with no last line break was joined to another.
        let text = String::from_utf8_lossy(&bytes)
            .replace('\u{feff}', "\n")
            .replace("----------BEGIN ", "-----\n-----BEGIN ");
        let problem = match T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(sections) if !sections.is_empty() => return Ok(sections),
            Ok(_) => "it has no PEM section of that kind".into(),
            // The library's messages for these two quote a line, which may be a whole key.
            Err(Error::MissingSectionEnd { .. }) => "a section has no `-----END` line".into(),
            Err(Error::IllegalSectionStart { .. }) => "a `-----BEGIN` line is malformed".into(),
            Err(error) => error.to_string(),
        };
        Err(invalid_data(problem))
    });
    sections.doing(|| format!("cannot read {what} from {}", file.display()))
}
