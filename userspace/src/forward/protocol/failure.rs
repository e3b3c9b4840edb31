//! A request that towline itself answers with an error, in the OCI distribution format.

use http::{HeaderValue, Response, StatusCode, header};

use super::target::Server;
use crate::{
    problem::Problem,
    upstream::{self, ErrorKind},
};

/// The longest explanation in a status line.
const MAX_PHRASE: usize = 900;

/// What to try when a host that the registry named is out of reach, though a client might reach it.
const WAYS_OUT: &str = "give towline what the runtime has: the node's CAs (`trust.nodeBundle`, or \
    SSL_CERT_FILE) or its `proxy`. `followRedirects: false` leaves that host to the client";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub status: StatusCode,
    pub problem: Problem,
    /// Whether it is the registry itself that gave no answer.
    pub is_registry_away: bool,
}

impl Failure {
    pub fn new(status: StatusCode, problem: Problem) -> Self {
        Self {
            status,
            problem,
            is_registry_away: false,
        }
    }

    /// Something that waiting will not mend.
    pub fn bad_gateway(problem: Problem) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, problem)
    }

    /// containerd retries a 503 but never a 502, which suits what waiting can and cannot mend.
    pub fn of_upstream(error: upstream::Error, server: &Server) -> Self {
        let status = match error.kind {
            ErrorKind::Client => return Self::new(StatusCode::BAD_REQUEST, error.problem),
            ErrorKind::Permanent => StatusCode::BAD_GATEWAY,
            ErrorKind::Unreachable | ErrorKind::Unroutable | ErrorKind::Interrupted => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        let problem = match server {
            Server::Registry => error.problem,
            Server::Realm => error.problem.prefixed(format_args!("{server}:")),
            Server::TokenService(_) => {
                let ways_out = format!("{WAYS_OUT}, and `realm` names a Service in its place");
                let problem = error.problem.and_remedy(&ways_out);
                problem.prefixed(format_args!("cannot relay {server}:"))
            }
            Server::RegistryOverTls(host) | Server::Other(host) => {
                let problem = error.problem.and_remedy(WAYS_OUT);
                problem.prefixed(format_args!("cannot follow a redirect to {}:", host.origin))
            }
        };
        Self {
            status,
            problem,
            is_registry_away: *server == Server::Registry,
        }
    }

    pub fn to_json(&self, port: u16) -> String {
        let code = match self.status.as_u16() {
            401 | 403 => "DENIED",
            429 => "TOOMANYREQUESTS",
            400..500 => "UNSUPPORTED",
            503 => "UNAVAILABLE",
            _ => "UNKNOWN",
        };
        let message = format!("towline: route {port}: {}", self.problem);
        serde_json::json!({ "errors": [{ "code": code, "message": message }] }).to_string()
    }

    /// The response carries the [`Problem`] as an extension.
    pub fn to_response(&self, port: u16) -> Response<String> {
        let mut response = Response::new(self.to_json(port));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        let json = HeaderValue::from_static("application/json");
        headers.insert(header::CONTENT_TYPE, json);
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        // A pull starts with HEAD, whose answer has no body. What containerd then shows in the
        // pod's events is the status line, so the problem goes there too.
        let printable = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
        let problem = self.problem.to_string();
        let problem: String = problem.chars().map(printable).take(MAX_PHRASE).collect();
        let standard = self.status.canonical_reason().unwrap_or_default();
        let phrase = format!("{standard} (towline: {problem})");
        if let Ok(phrase) = hyper::ext::ReasonPhrase::try_from(phrase) {
            response.extensions_mut().insert(phrase);
        }
        response.extensions_mut().insert(self.problem.clone());
        response
    }
}
