//! Why a server gave no response, and whether trying again can help.

use std::io;

use super::tls_failure::{self, Lasting};
use crate::problem::Problem;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub problem: Problem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// Nothing of the request was sent, so any request may try again.
    Unreachable,
    /// The server may have acted on the request.
    Interrupted,
    /// Waiting will not mend it.
    Permanent,
    /// The node has no way to this address, as to IPv6 where it has only IPv4.
    Unroutable,
    /// The client stopped sending its body.
    Client,
}

impl Error {
    pub fn new(kind: ErrorKind, problem: Problem) -> Self {
        Self { kind, problem }
    }

    /// Explains an I/O error with `server`. It is of `kind` unless it proves otherwise. `identity`
    /// names the client certificate that was on offer, and what to do if that is rejected.
    pub fn from_io(
        kind: ErrorKind,
        server: &str,
        error: &io::Error,
        identity: Option<Problem>,
    ) -> Self {
        let tls = error.get_ref().and_then(|inner| inner.downcast_ref());
        let (kind, problem) = match tls {
            Some(tls) => match tls_failure::explain(tls, identity) {
                (Lasting::Yes, problem) => (ErrorKind::Permanent, problem),
                (Lasting::No, problem) => (kind, problem),
            },
            None => explain_socket(kind, error),
        };
        Self::new(kind, problem.prefixed(server))
    }
}

fn explain_socket(kind: ErrorKind, error: &io::Error) -> (ErrorKind, Problem) {
    const UNUSABLE: &str = "sent an unusable response:";
    let what = match error.kind() {
        io::ErrorKind::InvalidData => {
            let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
            let otherwise = || Problem::caused_by(error.to_string());
            let problem = inner.cloned().unwrap_or_else(otherwise);
            return (ErrorKind::Permanent, problem.prefixed(UNUSABLE));
        }
        io::ErrorKind::ConnectionRefused => "refused the connection".into(),
        io::ErrorKind::UnexpectedEof => "closed the connection".into(),
        io::ErrorKind::TimedOut => "timed out without an answer".into(),
        _ if kind == ErrorKind::Unreachable => format!("cannot be reached: {error}"),
        _ => format!("broke the connection: {error}"),
    };
    let kind = match error.raw_os_error() {
        Some(libc::ENETUNREACH | libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => ErrorKind::Unroutable,
        _ => kind,
    };
    (kind, Problem::caused_by(what))
}
