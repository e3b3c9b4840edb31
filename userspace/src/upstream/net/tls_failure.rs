//! Says in plain words why TLS failed. Each cause follows the name of the other side.

use rustls::{AlertDescription as Alert, Error, PeerIncompatible};

use crate::{io::TlsError, problem::Problem, trust};

/// Whether another try would fail in the same way.
pub enum Lasting {
    Yes,
    No,
}

/// `identity` names the client certificate that was on offer, and what to do if that is rejected.
pub fn explain(error: &TlsError, identity: Option<Problem>) -> (Lasting, Problem) {
    use TlsError::{AfterCertificate, BeforeCertificate, Renegotiation};
    let problem = match error {
        Renegotiation => Problem::new(
            "asks to renegotiate TLS, as for a client certificate on some paths only",
            "have it ask in the first handshake, or not at all",
        ),
        BeforeCertificate(Error::InvalidMessage(_)) => Problem::new(
            "does not speak TLS",
            "if it serves plain HTTP, use http:// or remove `tls`",
        ),
        BeforeCertificate(
            Error::AlertReceived(Alert::ProtocolVersion)
            | Error::PeerIncompatible(PeerIncompatible::ServerDoesNotSupportTls12Or13),
        ) => Problem::new(
            "speaks no TLS newer than 1.1",
            "enable TLS 1.2 or 1.3 there",
        ),
        BeforeCertificate(
            Error::AlertReceived(Alert::HandshakeFailure | Alert::InsufficientSecurity)
            | Error::PeerIncompatible(_),
        ) => Problem::new(
            "shares no cipher suite with towline, as when it has only CBC or no ECDHE",
            "enable TLS 1.3 there, or ECDHE with AES-GCM or ChaCha20",
        ),
        BeforeCertificate(Error::AlertReceived(Alert::UnrecognisedName)) => Problem::new(
            "has no certificate for the name that was asked for",
            "set serverName to a name that it serves",
        ),
        AfterCertificate(Error::AlertReceived(alert)) if refuses_client(*alert) => match identity {
            Some(identity) => identity.prefixed("rejected the client certificate"),
            None => Problem::new("requires a client certificate", "set certFile and keyFile"),
        },
        BeforeCertificate(error) | AfterCertificate(error) => {
            let lasting = match error {
                Error::InvalidCertificate(_) | Error::NoCertificatesPresented => Lasting::Yes,
                _ => Lasting::No,
            };
            return (lasting, in_words(error));
        }
    };
    (Lasting::Yes, problem)
}

/// TLS 1.2 has no alert of its own for a missing certificate, and sends `handshake_failure`.
fn refuses_client(alert: Alert) -> bool {
    matches!(
        alert,
        Alert::CertificateRequired
            | Alert::BadCertificate
            | Alert::UnknownCA
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::UnsupportedCertificate
            | Alert::AccessDenied
            | Alert::HandshakeFailure
    )
}

/// What the other side did, where nothing is known of the circumstances.
pub fn in_words(error: &Error) -> Problem {
    Problem::caused_by(match error {
        Error::InvalidCertificate(error) => return trust::explain_certificate(error),
        Error::AlertReceived(alert) => match alert_name(*alert) {
            Some(name) => format!("sent the TLS alert \"{name}\""),
            None => format!("sent the TLS alert number {}", u8::from(*alert)),
        },
        Error::NoCertificatesPresented => "presented no certificate".into(),
        Error::PeerIncompatible(_) => {
            "has no TLS version or algorithm in common with towline".into()
        }
        Error::DecryptError => "sent a TLS record that does not decrypt".into(),
        _ => "broke the TLS protocol".into(),
    })
}

fn alert_name(alert: Alert) -> Option<&'static str> {
    Some(match alert {
        Alert::BadRecordMac => "bad record MAC",
        Alert::HandshakeFailure => "handshake failure",
        Alert::BadCertificate => "bad certificate",
        Alert::CertificateExpired => "certificate expired",
        Alert::CertificateUnknown => "certificate unknown",
        Alert::CertificateRequired => "certificate required",
        Alert::UnknownCA => "unknown CA",
        Alert::DecryptError => "decrypt error",
        Alert::ProtocolVersion => "protocol version",
        Alert::InternalError => "internal error",
        Alert::NoApplicationProtocol => "no application protocol",
        _ => return None,
    })
}

/// The same for a TLS error anywhere within a library's error.
pub fn find(error: &(dyn std::error::Error + 'static)) -> Option<Problem> {
    if let Some(tls) = error.downcast_ref() {
        return Some(in_words(tls));
    }
    // An I/O error's `source` skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(io) => find(io.get_ref()?),
        None => find(error.source()?),
    }
}
