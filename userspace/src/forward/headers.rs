//! Which headers cross the proxy.

use http::{HeaderMap, HeaderName, header};

use crate::upstream::http1::tokens;

/// Removes what concerns one connection only (RFC 9110, section 7.6.1).
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = tokens(headers, &header::CONNECTION)
        .filter_map(|name| name.parse().ok())
        .collect();
    remove_where(headers, |name| {
        let fixed = matches!(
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
        fixed || named.contains(name) && name != header::CONTENT_LENGTH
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

/// The headers that another origin may see. It is a list of what is harmless, because credentials
/// travel under many names.
pub fn for_other_origin(headers: &HeaderMap) -> HeaderMap {
    let mut kept = headers.clone();
    remove_where(&mut kept, |name| {
        !matches!(
            name.as_str(),
            "accept" | "accept-encoding" | "range" | "user-agent"
        ) && !is_conditional(name)
    });
    kept
}

pub fn is_conditional(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "if-match" | "if-none-match" | "if-modified-since" | "if-unmodified-since" | "if-range"
    )
}

pub fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let names: Vec<HeaderName> = headers
        .keys()
        .filter(|name| unwanted(name))
        .cloned()
        .collect();
    for name in names {
        headers.remove(name);
    }
}
