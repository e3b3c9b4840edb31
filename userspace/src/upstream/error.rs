//! Why a server gave no response, and whether trying again can help.

use std::io;

use rustls::AlertDescription as Alert;

use crate::trust::Refusal;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    message: String,
    /// The node has no way to this address, as to IPv6 where it has only IPv4.
    pub unroutable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Nothing of the request was sent, so any request may try again.
    Unreachable,
    /// The server may have acted on the request.
    Interrupted,
    /// Waiting will not mend it.
    Permanent,
    /// The client stopped sending its body.
    Client,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            unroutable: false,
        }
    }

    /// One error for those of all addresses. Waiting is worth it if any of them might recover, but
    /// must not hide what is wrong with the others.
    pub(super) fn verdict(mut errors: Vec<Self>) -> Self {
        errors.sort_by_key(|error| (error.unroutable, error.kind == Kind::Permanent));
        let mut errors = errors.into_iter();
        let Some(mut first) = errors.next() else {
            return Self::new(Kind::Unreachable, "the host has no address");
        };
        if let Some(other) =
            errors.find(|other| other.kind == Kind::Permanent && first.kind != other.kind)
        {
            first.message = format!("{first}, and {other}");
        }
        first
    }

    /// Explains an I/O error with `server`. It is of `kind` unless it proves permanent.
    /// `identity` describes the client certificate that was on offer.
    pub(super) fn io(kind: Kind, server: &str, error: &io::Error, identity: Option<&str>) -> Self {
        let tls = error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<rustls::Error>());
        let (kind, what) = match (tls, error.kind()) {
            (Some(tls), _) => explain_tls(kind, tls, identity),
            (None, io::ErrorKind::InvalidData) => (
                Kind::Permanent,
                format!("sent an unusable response: {error}"),
            ),
            (None, io::ErrorKind::ConnectionRefused) => (kind, "refused the connection".into()),
            (None, io::ErrorKind::UnexpectedEof) => (kind, "closed the connection".into()),
            (None, io::ErrorKind::TimedOut) => (kind, "timed out without an answer".into()),
            (None, _) if kind == Kind::Unreachable => (kind, format!("cannot be reached: {error}")),
            (None, _) => (kind, format!("broke the connection: {error}")),
        };
        let unroutable = matches!(
            error.raw_os_error(),
            Some(libc::ENETUNREACH | libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
        );
        Self {
            kind,
            message: format!("{server} {what}"),
            unroutable,
        }
    }
}

fn explain_tls(kind: Kind, error: &rustls::Error, identity: Option<&str>) -> (Kind, String) {
    use rustls::Error as E;
    let what = match error {
        _ if let Some(refusal) = Refusal::within(error) => refusal.to_string(),
        E::AlertReceived(
            alert @ (Alert::CertificateRequired
            | Alert::BadCertificate
            | Alert::UnknownCA
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::UnsupportedCertificate
            | Alert::AccessDenied),
        ) => match identity {
            Some(identity) => {
                format!("rejected the client certificate {identity} (TLS alert {alert:?})")
            }
            None => "requires a client certificate; set certFile and keyFile".into(),
        },
        E::AlertReceived(
            Alert::HandshakeFailure | Alert::ProtocolVersion | Alert::InsufficientSecurity,
        )
        | E::PeerIncompatible(_) => format!(
            "refused the TLS handshake ({error}); it may require a client certificate, or lack TLS \
             1.2 or later with ECDHE"
        ),
        E::InvalidMessage(_) if kind == Kind::Unreachable => {
            "does not speak TLS; if it serves plain HTTP, use http:// or remove `tls`".into()
        }
        E::InvalidCertificate(_) | E::AlertReceived(Alert::UnrecognisedName) => {
            format!("failed the TLS handshake: {error}")
        }
        _ => return (kind, format!("failed at the TLS level: {error}")),
    };
    (Kind::Permanent, what)
}
