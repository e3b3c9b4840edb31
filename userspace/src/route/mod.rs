//! What a route is, as plain data: where a loopback port leads, and on which terms.

pub mod guard;
mod origin;
mod proxy;

use std::{net::SocketAddr, path::PathBuf, time::Duration};

pub use origin::{Host, Origin, Scheme, Url, UrlError};
pub use proxy::{Login, Proxy, ProxyChoice, ProxyProtocol};
use serde::{Deserialize, Serialize};

use crate::problem::Problem;

/// A route, with everything that Kubernetes had to tell filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub port: u16,
    /// Who asked for it, for people to read.
    pub source: String,
    pub registry: Backend,
    /// The token service, if it is relayed.
    pub realm: Option<Backend>,
    pub policy: Policy,
}

/// A server behind a route.
#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub origin: Origin,
    /// The value of the `Host` header.
    pub authority: String,
    /// `namespace/name`, if it is a Service.
    pub service: Option<String>,
    /// Further hosts and ports by which the server may refer to itself.
    pub aliases: Vec<(String, u16)>,
    pub tls: TlsSettings,
    pub addresses: Addresses,
    /// Those of a Service's endpoints that its topology hints give to this node. They go first.
    pub near: Vec<SocketAddr>,
    /// For how long after its last request the node stays with one endpoint, if the Service asks.
    pub affinity: Option<Duration>,
}

impl Backend {
    pub fn at(host: Host, tls: TlsSettings) -> Self {
        let Host {
            origin,
            mut authority,
        } = host;
        // A client that was given the name would send it, and an ingress routes by it.
        if let (Some(name), Some(_)) = (&tls.server_name, origin.ip()) {
            let named = Origin {
                host: name.clone(),
                ..origin.clone()
            };
            let spells_port = authority.ends_with(&format!(":{}", origin.port));
            authority = if spells_port {
                named.host_and_port()
            } else {
                named.authority()
            };
        }

        let aliases = tls
            .server_name
            .iter()
            .map(|name| (name.clone(), origin.port))
            .collect();
        Self {
            origin,
            authority,
            service: None,
            aliases,
            tls,
            addresses: Addresses::Resolve,
            near: Vec::new(),
            affinity: None,
        }
    }

    /// Whether a URL with this origin means this server.
    ///
    /// A registry behind a TLS-terminating ingress often calls itself `http://`; that counts, and
    /// the request stays on TLS. The reverse does not, as it would be a downgrade.
    pub fn is_known_as(&self, other: &Origin) -> bool {
        let own = &self.origin;
        let is_at = |host: &str, port: u16| {
            let both_default = port == own.scheme.default_port() && other.has_default_port();
            let is_same_host = host.trim_end_matches('.') == other.host.trim_end_matches('.');
            is_same_host && (port == other.port || both_default)
        };
        let is_named = is_at(&own.host, own.port)
            || self.aliases.iter().any(|(host, port)| is_at(host, *port));
        let is_downgrade = own.scheme == Scheme::Http && other.scheme == Scheme::Https;
        is_named && !is_downgrade
    }
}

/// How a backend's addresses are found.
#[derive(Clone, Debug, PartialEq)]
pub enum Addresses {
    /// By resolving the origin's host.
    Resolve,
    /// A Service's usable endpoints; never empty.
    Endpoints(Vec<SocketAddr>),
    /// There are none at present, for this reason.
    Missing(Problem),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TlsSettings {
    pub files: TrustFiles,
    pub server_name: Option<String>,
}

/// The files that a route's trust is read from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct TrustFiles {
    /// Replaces the system roots.
    pub ca: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Proxy,
    Direct,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "each is a key of the config file"
)]
pub struct Policy {
    pub mode: Mode,
    /// Lifts the pull-only rule of a route with a client certificate.
    pub allow_push: bool,
    pub follow_redirects: bool,
    pub allow_http_redirects: bool,
    pub proxy: ProxyChoice,
    pub parallel_ranges: u16,
    pub read_ahead: bool,
    /// How long a request may take to reach a server that will serve it.
    pub hold_timeout: Duration,
    /// See [`Policy::answer_timeout`].
    pub answer_timeout: Option<Duration>,
    /// How long a response body may stand still before it is resumed.
    pub stall_timeout: Duration,
}

impl Policy {
    /// How long a live server that has a request may take to answer it. A pull-through registry
    /// says nothing until it holds the whole image.
    pub fn answer_timeout(&self) -> Duration {
        let default = self.hold_timeout.max(Duration::from_secs(300));
        self.answer_timeout.unwrap_or(default)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            mode: Mode::Proxy,
            allow_push: false,
            follow_redirects: true,
            allow_http_redirects: false,
            proxy: ProxyChoice::Default,
            parallel_ranges: 1,
            read_ahead: false,
            // Below the 30 s for which containerd waits for response headers.
            hold_timeout: Duration::from_secs(20),
            answer_timeout: None,
            stall_timeout: Duration::from_secs(15),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_is_the_authority_as_written_or_the_name_for_an_address() {
        for (url, server_name, expected) in [
            ("https://reg", None, "reg"),
            ("https://reg:443/", None, "reg:443"),
            ("https://reg:5000", Some("other"), "reg:5000"),
            ("https://10.0.0.1", Some("reg"), "reg"),
            ("https://10.0.0.1:443", Some("reg"), "reg:443"),
            ("https://[fd00::443]", Some("reg"), "reg"),
            ("https://10.0.0.1:5000", Some("fd00::1"), "[fd00::1]:5000"),
        ] {
            let tls = TlsSettings {
                server_name: server_name.map(Into::into),
                ..TlsSettings::default()
            };
            let backend = Backend::at(url.parse().unwrap(), tls);
            assert_eq!(backend.authority, expected);
        }
    }
}
