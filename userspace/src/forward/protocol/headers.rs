//! Which headers cross the proxy.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, header};

use super::target::Server;
use crate::upstream::http1::head::tokens;

pub const DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

/// Removes what concerns one connection only (RFC 9110, section 7.6.1).
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = tokens(headers, &header::CONNECTION)
        .filter_map(|name| name.parse().ok())
        .filter(|name| name != header::CONTENT_LENGTH)
        .collect();
    remove_where(headers, |name| {
        let always = matches!(
            name.as_str(),
            "connection"
                | "keep-alive"
                | "proxy-authenticate"
                | "proxy-authorization"
                | "proxy-connection"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
        );
        always || named.contains(name)
    });
}

/// Prepares a client's headers for the registry. Registries build URLs from forwarding headers and
/// may trust them for access, so a client does not get to set any.
pub fn strip_inbound(headers: &mut HeaderMap) {
    strip_hop_by_hop(headers);
    remove_where(headers, |name| {
        let name = name.as_str();
        matches!(name, "host" | "content-length" | "forwarded" | "x-real-ip")
            || name.starts_with("x-forwarded-")
    });
}

/// Those of a request's headers that this server may see.
pub fn for_server<'a>(headers: &'a HeaderMap, server: &Server) -> Cow<'a, HeaderMap> {
    let is_withheld: fn(&HeaderName) -> bool = match server {
        Server::Registry | Server::RegistryOverTls(_) | Server::Realm => {
            return Cow::Borrowed(headers);
        }
        // The client takes the relay for the registry's host, and would send that one's cookies.
        Server::TokenService(_) => |name| name == header::COOKIE,
        Server::Other(_) => |name| !is_harmless(name),
    };
    let mut kept = headers.clone();
    remove_where(&mut kept, is_withheld);
    Cow::Owned(kept)
}

/// This lists what is harmless rather than what is secret, because credentials have many names.
fn is_harmless(name: &HeaderName) -> bool {
    let describes_the_request = matches!(
        name.as_str(),
        "accept" | "accept-encoding" | "content-type" | "range" | "user-agent"
    );
    describes_the_request || is_conditional(name)
}

/// Removes from a response what only the registry may say to a client. It would answer a challenge
/// from storage with the registry's login.
pub fn strip_unless_registry(headers: &mut HeaderMap, server: &Server) {
    if matches!(server, Server::TokenService(_) | Server::Other(_)) {
        headers.remove(header::WWW_AUTHENTICATE);
        headers.remove(header::SET_COOKIE);
    }
}

pub fn is_conditional(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since" | "if-range"
    )
}

pub fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    let unwanted = headers.keys().filter(|name| is_unwanted(name));
    for name in unwanted.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        forward::fetch::simulation::header_map,
        route::{Host, Url},
    };

    fn names(headers: &HeaderMap) -> String {
        let mut names: Vec<_> = headers.keys().map(HeaderName::as_str).collect();
        names.sort_unstable();
        names.join(" ")
    }

    fn host() -> Host {
        Host::of(&Url::parse("https://other").unwrap())
    }

    #[test]
    fn each_server_sees_only_what_is_meant_for_it() {
        let sent = header_map("authorization: a\ncookie: b\nif-range: c\nrange: d\nx-api-key: e");
        for (server, expected) in [
            (
                Server::Registry,
                "authorization cookie if-range range x-api-key",
            ),
            (
                Server::TokenService(host()),
                "authorization if-range range x-api-key",
            ),
            (Server::Other(host()), "if-range range"),
        ] {
            assert_eq!(names(&for_server(&sent, &server)), expected);
        }
    }

    #[test]
    fn only_the_registry_may_challenge_a_client() {
        for (server, expected) in [
            (Server::Registry, "etag set-cookie www-authenticate"),
            (Server::TokenService(host()), "etag"),
            (Server::Other(host()), "etag"),
        ] {
            let mut headers = header_map("etag: a\nset-cookie: b\nwww-authenticate: c");
            strip_unless_registry(&mut headers, &server);
            assert_eq!(names(&headers), expected);
        }
    }

    #[test]
    fn what_concerns_one_hop_stays_behind() {
        let mut headers = header_map(
            "connection: x-hop, content-length\nx-hop: 1\nte: a\ncontent-length: 1\n\
             forwarded: a\nx-forwarded-for: b\naccept: c",
        );
        strip_hop_by_hop(&mut headers);
        assert_eq!(
            names(&headers),
            "accept content-length forwarded x-forwarded-for"
        );
        strip_inbound(&mut headers);
        assert_eq!(names(&headers), "accept");
    }
}
