//! Finds certificates and keys in files as people really save and paste them.
//!
//! Stricter readers skip what they do not expect and report an empty result, which surfaces much
//! later as an unknown issuer. This one accepts any layout and names what it cannot use.

use base64::{
    Engine,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{problem::Problem, text_file};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    #[error("no certificate found{0}")]
    NoCertificate(&'static str),
    #[error("certificate {0} is damaged or cut off")]
    DamagedCertificate(usize),
    #[error("no private key found")]
    NoKey,
    #[error("the private key is damaged or cut off")]
    DamagedKey,
    #[error("the private key is encrypted")]
    EncryptedKey,
    #[error("it is a PKCS#7 bundle")]
    Pkcs7,
    #[error("it is a PKCS#12 archive")]
    Pkcs12,
    #[error("it is UTF-16 without a byte order mark")]
    UnmarkedUtf16,
}

impl From<PemError> for Problem {
    fn from(error: PemError) -> Self {
        let remedy = match error {
            PemError::NoCertificate(_) => "give a PEM or DER certificate",
            PemError::DamagedCertificate(_) | PemError::DamagedKey => {
                "copy it again, from BEGIN to END"
            }
            PemError::NoKey => "give a PKCS#8, PKCS#1 or SEC1 key, in PEM or DER",
            PemError::EncryptedKey => "decrypt it with `openssl pkey -in FILE -out FILE.plain`",
            PemError::Pkcs7 => {
                "unpack it with `openssl pkcs7 -print_certs -in FILE`, and `-inform der` if it is binary"
            }
            PemError::Pkcs12 => "unpack it with `openssl pkcs12 -nodes -in FILE`",
            PemError::UnmarkedUtf16 => text_file::SAVE_AGAIN,
        };
        Self::new(error.to_string(), remedy)
    }
}

/// All certificates in the file, in order; at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    entries(file).into_iter().collect()
}

/// Each certificate in the file or what is wrong with it, or else why there is none.
pub fn entries(file: &[u8]) -> Vec<Result<CertificateDer<'static>, PemError>> {
    let mut found = Vec::new();
    let mut rest = file;
    while let Some((certificate, after)) = split_certificate(rest) {
        found.push(Ok(certificate));
        rest = after;
    }
    if !found.is_empty() {
        if !rest.trim_ascii().is_empty() {
            found.push(Err(PemError::DamagedCertificate(found.len() + 1)));
        }
        return found;
    }

    let text = armoured_text(file);
    for block in blocks(&text).filter(|block| block.label.ends_with("CERTIFICATE")) {
        let der = block.decode().unwrap_or_default();
        if is_pkcs7(&der) {
            // Windows labels these bundles as certificates.
            found.push(Err(PemError::Pkcs7));
        } else {
            // OpenSSL's trusted form appends its trust settings, which are left behind here.
            let certificate = split_certificate(&der).map(|(certificate, _)| certificate);
            found.push(certificate.ok_or(PemError::DamagedCertificate(found.len() + 1)));
        }
    }
    if found.is_empty() {
        let bare = decode_base64(&text).unwrap_or_default();
        let certificate = split_certificate(&bare).map(|(certificate, _)| certificate);
        found.push(certificate.ok_or_else(|| why_no_certificate(file, &text)));
    }
    found
}

fn why_no_certificate(file: &[u8], text: &str) -> PemError {
    let label = blocks(text).next().map(|block| block.label);
    if label.as_deref() == Some("PKCS7") {
        return PemError::Pkcs7;
    }
    other_format(file).unwrap_or_else(|| {
        PemError::NoCertificate(match label {
            None if text.trim().is_empty() => ", as the file is empty",
            Some(label) if label.ends_with("PRIVATE KEY") => ", only a private key",
            Some(label) if label.ends_with("REQUEST") => ", only a signing request",
            _ => "",
        })
    })
}

/// Names a file that holds what is wanted, but in a form that is not read.
fn other_format(file: &[u8]) -> Option<PemError> {
    /// The version of a PFX, and the start of its content.
    const PKCS12: &[u8] = &[0x02, 0x01, 0x03, 0x30];
    if opens_with(file, PKCS12) {
        Some(PemError::Pkcs12)
    } else if is_pkcs7(file) {
        Some(PemError::Pkcs7)
    } else {
        let text = text_file::decode(file);
        let hides_armour = text.contains("-\0-\0-\0-\0-\0B\0");
        hides_armour.then_some(PemError::UnmarkedUtf16)
    }
}

fn is_pkcs7(der: &[u8]) -> bool {
    const SIGNED_DATA: &[u8] = &[
        0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x07, 0x02,
    ];
    opens_with(der, SIGNED_DATA)
}

/// Whether these bytes follow the first headers of a structure in DER.
fn opens_with(der: &[u8], bytes: &[u8]) -> bool {
    der.windows(bytes.len()).take(8).any(|found| found == bytes)
}

/// The first private key in the file.
pub fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    if let Some(error) = other_format(file) {
        return Err(error);
    }
    if let Ok(key) = PrivateKeyDer::try_from(file) {
        return Ok(key.clone_key());
    }
    // DER's `EncryptedPrivateKeyInfo` opens with an algorithm from the PKCS#5 arc.
    let pkcs5 = [0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x05];
    if opens_with(file, &pkcs5) {
        return Err(PemError::EncryptedKey);
    }
    let text = armoured_text(file);
    let block = blocks(&text)
        .find(|b| b.label.ends_with("PRIVATE KEY"))
        .ok_or(PemError::NoKey)?;
    if block.label.contains("ENCRYPTED") || block.body.is_some_and(|b| b.contains("4,ENCRYPTED")) {
        return Err(PemError::EncryptedKey);
    }
    // The content tells the format more reliably than the label.
    block
        .decode()
        .and_then(|der| PrivateKeyDer::try_from(der).ok())
        .ok_or(PemError::DamagedKey)
}

/// A certificate in PEM.
pub fn encode(der: &[u8]) -> String {
    encode_as("CERTIFICATE", der)
}

pub fn encode_as(label: &str, der: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new(label, der), unix)
}

fn split_certificate(der: &[u8]) -> Option<(CertificateDer<'static>, &[u8])> {
    let (rest, _) = X509Certificate::from_der(der).ok()?;
    Some((der[..der.len() - rest.len()].to_vec().into(), rest))
}

/// The file as text, unwrapped if it is a base64 value copied out of a Secret.
fn armoured_text(file: &[u8]) -> String {
    let text = text_file::decode(file).into_owned();
    let inner = decode_base64(&text).map(|inner| text_file::decode(&inner).into_owned());
    inner
        .filter(|inner| inner.contains("-----BEGIN"))
        .unwrap_or(text)
}

struct Block<'a> {
    label: String,
    /// `None` if the block never ends.
    body: Option<&'a str>,
}

impl Block<'_> {
    fn decode(&self) -> Option<Vec<u8>> {
        decode_base64(self.body?)
    }
}

fn blocks(text: &str) -> impl Iterator<Item = Block<'_>> {
    let mut before = "";
    text.split("-----BEGIN")
        .enumerate()
        .filter_map(move |(index, piece)| {
            let line_start = std::mem::replace(&mut before, piece)
                .rsplit(['\n', '\r'])
                .next()?;
            // Someone who comments a certificate out means to stop trusting it.
            if index == 0 || line_start.trim() == "#" {
                return None;
            }
            let (label, rest) = piece.split_once("-----")?;
            let label = label.split_whitespace().collect::<Vec<_>>().join(" ");
            Some(Block {
                label,
                body: rest.split_once("-----END").map(|(body, _)| body),
            })
        })
}

/// Ignores white space, the `\n` of a JSON string and the `>` of a quoted mail.
fn decode_base64(text: &str) -> Option<Vec<u8>> {
    let mut compact = text.replace("\\n", "").replace("\\r", "");
    compact.retain(|c| !c.is_whitespace() && !matches!(c, '>' | '\u{200b}' | '\u{feff}'));
    BASE64.decode(compact).ok()
}
