//! Reading PEM files, and saying what a file is when it is not the one that was wanted.
//!
//! No message quotes a file, since any of them may hold a key.

use std::io;
use std::path::Path;

use futures_rustls::rustls::pki_types::pem::{self, PemObject};
use futures_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use memchr::memmem;

use crate::io_error::{Doing, invalid, invalid_data};

const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";
const BEGIN: &str = "-----BEGIN ";

#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Certificate,
    Key,
}

/// Every certificate in the file, of which there is at least one.
pub(super) fn read_certificates(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    read(file, Wanted::Certificate, |text| {
        let found = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
        if found.is_empty() {
            return Err(pem::Error::NoItemsFound);
        }
        Ok(found)
    })
}

/// The first private key in the file.
pub(super) fn read_key(file: &Path) -> io::Result<PrivateKeyDer<'static>> {
    read(file, Wanted::Key, PrivateKeyDer::from_pem_slice)
}

fn read<T>(
    file: &Path,
    wanted: Wanted,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> io::Result<T> {
    let what = match wanted {
        Wanted::Certificate => "a certificate",
        Wanted::Key => "a private key",
    };
    if file.to_string_lossy().contains(BEGIN) {
        return Err(invalid(format!(
            "cannot read {what}: PEM text was given in place of a path; \
             give the path of a file, or make a rustls configuration and pass it to `new`"
        )));
    }
    let parsed = std::fs::read(file).and_then(|bytes| {
        let text = tidy(&bytes);
        parse(&text).map_err(|error| invalid_data(explain(&text, wanted, &error)))
    });
    parsed.doing(|| format!("cannot read {what} from {}", file.display()))
}

/// Starts a new line for each section that follows a byte-order mark, or the end of a section with
/// no newline. The parser would skip such a section without a word. Joining files puts either in
/// the middle of a bundle.
fn tidy(bytes: &[u8]) -> Vec<u8> {
    let (mut text, mut copied) = (Vec::with_capacity(bytes.len()), 0);
    for start in memmem::find_iter(bytes, BEGIN) {
        let before = &bytes[copied..start];
        let before = before.strip_suffix(UTF8_BOM).unwrap_or(before);
        text.extend_from_slice(before);
        if before.ends_with(b"-----") && memmem::find(before, b"-----END ").is_some() {
            text.push(b'\n');
        }
        copied = start;
    }
    text.extend_from_slice(&bytes[copied..]);
    text
}

/// What the file is, and what to do about it.
fn explain(text: &[u8], wanted: Wanted, error: &pem::Error) -> &'static str {
    let has = |words: &str| memmem::find(text, words.as_bytes()).is_some();
    if text
        .strip_prefix(UTF8_BOM)
        .unwrap_or(text)
        .trim_ascii()
        .is_empty()
    {
        return "the file is empty; check the step that writes it";
    }
    let is_utf16 = text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff");
    if is_utf16 || has("B\0E\0G\0I\0N") {
        return "the file is in UTF-16; save it as UTF-8, or convert it with `iconv -f UTF-16 -t UTF-8 FILE`";
    }
    if !has(BEGIN) {
        return explain_other_format(text, wanted);
    }
    if has("-----\\n") || has("-----\\r") {
        return "its line breaks are written as `\\n`, as in JSON; replace them with real ones";
    }
    let is_encrypted = has("BEGIN ENCRYPTED PRIVATE KEY") || has("Proc-Type: 4,ENCRYPTED");
    if is_encrypted && (wanted == Wanted::Key || has("BEGIN CERTIFICATE-")) {
        return "the file holds an encrypted key; decrypt it with `openssl pkey -in FILE -out key.pem`";
    }
    let has_wanted = match wanted {
        Wanted::Certificate => has("BEGIN CERTIFICATE-"),
        Wanted::Key => [
            "BEGIN PRIVATE KEY",
            "BEGIN RSA PRIVATE KEY",
            "BEGIN EC PRIVATE KEY",
        ]
        .into_iter()
        .any(has),
    };
    if !has_wanted && let Some(explanation) = explain_other_section(has, wanted) {
        return explanation;
    }
    match error {
        pem::Error::MissingSectionEnd { .. } => {
            "a section has no `-----END` line, so the file is cut short; copy it again"
        }
        pem::Error::IllegalSectionStart { .. } => {
            "a `-----BEGIN` line is malformed; it must end with five dashes and a line break"
        }
        pem::Error::NoItemsFound if has_wanted => {
            "its `-----BEGIN` line is indented or follows other text; start each line at the margin"
        }
        pem::Error::NoItemsFound => {
            "the file holds PEM of another kind; look at its `-----BEGIN` line, and check the path"
        }
        _ => "a section is not valid base64, so the file is damaged; copy it again",
    }
}

fn explain_other_section(has: impl Fn(&str) -> bool, wanted: Wanted) -> Option<&'static str> {
    Some(match wanted {
        _ if has("BEGIN OPENSSH PRIVATE KEY") => {
            "the file is an OpenSSH key; give the PEM files that were made for TLS, \
             or convert a copy of an RSA or ECDSA key with `ssh-keygen -p -m PKCS8 -f COPY`"
        }
        _ if has("BEGIN PGP") => "the file is for PGP; give the PEM files that were made for TLS",
        Wanted::Key if has("BEGIN DSA PRIVATE KEY") => {
            "the file is a DSA key, which rustls does not support; make an ECDSA or RSA key and a certificate for it"
        }
        Wanted::Key if has("BEGIN CERTIFICATE-") => {
            "the file holds a certificate and no key; are the paths swapped? The chain comes first, then the key"
        }
        Wanted::Certificate if has("BEGIN TRUSTED CERTIFICATE") => {
            "the certificate has OpenSSL's trust settings attached; remove them with `openssl x509 -in FILE -out cert.pem`"
        }
        Wanted::Certificate if has("BEGIN X509 CERTIFICATE") => {
            "the certificate has an obsolete label; rewrite it with `openssl x509 -in FILE -out cert.pem`"
        }
        Wanted::Certificate if has("CERTIFICATE REQUEST-") => {
            "the file is a certificate signing request; have an authority sign it, and give the certificate that it issues"
        }
        Wanted::Key if has("CERTIFICATE REQUEST-") => {
            "the file is a certificate signing request; give the private key that it was made with"
        }
        Wanted::Certificate if has("PRIVATE KEY-") => {
            "the file holds a private key and no certificate; are the paths swapped? The chain comes first, then the key"
        }
        Wanted::Certificate if has("PUBLIC KEY-") => {
            "the file is a bare public key; give the certificate that was issued for it"
        }
        Wanted::Key if has("PUBLIC KEY-") => {
            "the file is a public key; give the private key that it was derived from"
        }
        Wanted::Certificate if has("BEGIN PKCS7") => {
            "the file is a PKCS #7 bundle; convert it with `openssl pkcs7 -print_certs -in FILE -out cert.pem`"
        }
        _ if has("BEGIN X509 CRL") => "the file is a revocation list; check the path",
        _ if has(" PARAMETERS-") => {
            "the file holds only the parameters for making a key; check the path"
        }
        _ => return None,
    })
}

fn explain_other_format(text: &[u8], wanted: Wanted) -> &'static str {
    let starts = |words: &str| text.starts_with(words.as_bytes());
    // DER starts with a sequence, whose length takes one byte or says how many more it takes.
    let der_content = match text {
        [0x30, len @ 0x80..=0x84, rest @ ..] => rest.get(usize::from(len & 0x7f)..),
        [0x30, len, rest @ ..] if usize::from(*len) == rest.len() => Some(rest),
        _ => None,
    };
    match (der_content, wanted) {
        // The version of PKCS #12 is 3. That of a key is 0 or 1.
        (Some([2, 1, 3, ..]), _) => {
            "the file is a PKCS #12 archive; convert it with `openssl pkcs12 -in FILE -nodes -out both.pem`"
        }
        (Some(_), Wanted::Certificate) => {
            "the file is DER, not PEM; convert it with `openssl x509 -inform DER -in FILE -out cert.pem`"
        }
        (Some(_), Wanted::Key) => {
            "the file is DER, not PEM; convert it with `openssl pkey -inform DER -in FILE -out key.pem`"
        }
        _ if text.starts_with(b"\xfe\xed\xfe\xed") => {
            "the file is a Java keystore; export it as PKCS #12 with `keytool -importkeystore`, \
             and convert that with `openssl pkcs12 -nodes`"
        }
        _ if starts("ssh-")
            || starts("ecdsa-sha2-")
            || starts("PuTTY-")
            || starts("---- BEGIN SSH2") =>
        {
            "the file is an SSH key; give the PEM files that were made for TLS"
        }
        // "-----BEGIN" in base64.
        _ if starts("LS0tLS1CRUdJT") => {
            "the file is PEM encoded once more in base64; decode it with `base64 -d FILE`"
        }
        _ => "the file is not PEM: it has no `-----BEGIN` line; check the path",
    }
}
