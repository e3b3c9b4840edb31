//! The algorithms that Go's TLS has and ring lacks: the curve P-521, and ECDSA with SHA-512. The
//! implementations come from `RustCrypto`, and are used only in handshakes.

use std::sync::Arc;

use p521::{
    ecdh::EphemeralSecret,
    ecdsa::signature::{Signer as _, hazmat::PrehashVerifier},
    elliptic_curve::{Generate, sec1::ToSec1Point},
    pkcs8::DecodePrivateKey,
};
use ring::digest;
use rustls::{
    Error, NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme,
    crypto::{ActiveKeyExchange, SharedSecret, SupportedKxGroup},
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
        SubjectPublicKeyInfoDer, alg_id,
    },
    sign::{Signer, SigningKey, public_key_to_spki},
};

/// Verifies ECDSA signatures of one curve and hash, for rustls and webpki.
#[derive(Debug)]
pub struct Ecdsa(Curve, Hash);

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

pub static P521_SHA256: Ecdsa = Ecdsa(Curve::P521, Hash::Sha256);
pub static P521_SHA384: Ecdsa = Ecdsa(Curve::P521, Hash::Sha384);
pub static P521_SHA512: Ecdsa = Ecdsa(Curve::P521, Hash::Sha512);
pub static P384_SHA512: Ecdsa = Ecdsa(Curve::P384, Hash::Sha512);
pub static P256_SHA512: Ecdsa = Ecdsa(Curve::P256, Hash::Sha512);

impl Ecdsa {
    fn verify(&self, key: &[u8], hash: &[u8], signature: &[u8]) -> Result<(), p521::ecdsa::Error> {
        macro_rules! verify_on {
            ($curve:ident) => {
                $curve::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                    .verify_prehash(hash, &$curve::ecdsa::Signature::from_der(signature)?)
            };
        }
        match self.0 {
            Curve::P256 => verify_on!(p256),
            Curve::P384 => verify_on!(p384),
            Curve::P521 => verify_on!(p521),
        }
    }
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let algorithm = match self.1 {
            Hash::Sha256 => &digest::SHA256,
            Hash::Sha384 => &digest::SHA384,
            Hash::Sha512 => &digest::SHA512,
        };
        let hash = digest::digest(algorithm, message);
        self.verify(key, hash.as_ref(), signature)
            .map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.1 {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

/// Key exchange on P-521, for rustls. Under TLS 1.2, a server presents a P-521 certificate only to
/// a client that offers this group.
#[derive(Debug)]
pub struct P521Group;

impl SupportedKxGroup for P521Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().to_sec1_point(false);
        Ok(Box::new(P521Exchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct P521Exchange {
    secret: EphemeralSecret,
    public: p521::Sec1Point,
}

impl ActiveKeyExchange for P521Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer =
            p521::PublicKey::from_sec1_bytes(peer).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        let shared = self.secret.diffie_hellman(&peer);
        Ok(shared.raw_secret_bytes()[..].into())
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

/// A client certificate's private key on P-521, with which rustls signs the handshake.
#[derive(Clone, Debug)]
pub struct P521Key(p521::ecdsa::SigningKey);

impl P521Key {
    /// Returns `None` if `der` is not a P-521 key.
    pub fn load(der: &PrivateKeyDer) -> Option<Arc<dyn SigningKey>> {
        let secret = match der {
            PrivateKeyDer::Sec1(der) => p521::SecretKey::from_sec1_der(der.secret_sec1_der()).ok(),
            _ => p521::SecretKey::from_pkcs8_der(der.secret_der()).ok(),
        };
        Some(Arc::new(Self(secret?.into())))
    }
}

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        if offered.contains(&self.scheme()) {
            Some(Box::new(self.clone()))
        } else {
            None
        }
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let point = self.0.verifying_key().to_sec1_point(false);
        Some(public_key_to_spki(&alg_id::ECDSA_P521, point))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: p521::ecdsa::DerSignature = self
            .0
            .try_sign(message)
            .map_err(|error| Error::General(error.to_string()))?;
        Ok(signature.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}
