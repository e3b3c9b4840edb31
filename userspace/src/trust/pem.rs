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

use crate::{problem::Problem, text};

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
        };
        Self::new(error.to_string(), remedy)
    }
}

/// All certificates in the file, in order; at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    if let Some((first, mut rest)) = split_certificate(file) {
        let mut found = vec![first];
        while !rest.trim_ascii().is_empty() {
            let next =
                split_certificate(rest).ok_or(PemError::DamagedCertificate(found.len() + 1))?;
            found.push(next.0);
            rest = next.1;
        }
        return Ok(found);
    }

    let text = armoured_text(file);
    let mut found = Vec::new();
    for block in blocks(&text).filter(|block| block.label.ends_with("CERTIFICATE")) {
        // OpenSSL's trusted form appends its trust settings, which are left behind here.
        let certificate = block
            .decode()
            .and_then(|der| Some(split_certificate(&der)?.0));
        found.push(certificate.ok_or(PemError::DamagedCertificate(found.len() + 1))?);
    }
    if !found.is_empty() {
        return Ok(found);
    }
    if let Some((bare, _)) = decode_base64(&text).as_deref().and_then(split_certificate) {
        return Ok(vec![bare]);
    }
    Err(PemError::NoCertificate(
        match blocks(&text).next().map(|block| block.label) {
            None if text.trim().is_empty() => ", as the file is empty",
            Some(label) if label.ends_with("PRIVATE KEY") => ", only a private key",
            Some(label) if label.ends_with("REQUEST") => ", only a signing request",
            Some(label) if label == "PKCS7" => {
                ", only PKCS#7, which `openssl pkcs7 -print_certs` unpacks"
            }
            _ => "",
        },
    ))
}

/// The first private key in the file.
pub fn private_key(file: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    if let Ok(key) = PrivateKeyDer::try_from(file) {
        return Ok(key.clone_key());
    }
    // DER's `EncryptedPrivateKeyInfo` opens with an algorithm from the PKCS#5 arc.
    let pkcs5 = [0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x05];
    if file
        .windows(pkcs5.len())
        .take(8)
        .any(|window| window == pkcs5)
    {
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
    let text = text::decode(file);
    let inner = decode_base64(&text).map(|inner| text::decode(&inner));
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
