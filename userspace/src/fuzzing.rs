//! What must hold for any input to each parser that the project wrote. The fuzz targets and the
//! property tests call these. Not part of the stable interface.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use crate::{
    config::Sources,
    forward::{
        bearer_realm,
        body::range::Span,
        protocol::{
            rewrite::Rewriter,
            target::{Server, ServerNames, Target},
        },
    },
    route::{Backend, Origin, Proxy, Scheme, TlsSettings, Url, guard},
    trust::{Certificate, pem},
    upstream::{
        http1::{chunked::Dechunker, head::Head},
        net::egress::NoProxy,
    },
};

pub(crate) fn registry() -> Backend {
    Backend::at(
        Origin {
            scheme: Scheme::Https,
            host: "reg".into(),
            port: 443,
        }
        .into(),
        TlsSettings::default(),
    )
}

pub(crate) fn names(registry: &Backend) -> ServerNames<'_> {
    ServerNames {
        port: 31999,
        registry,
        realm: None,
    }
}

/// Where a redirect from the registry leads, if it may be followed.
pub(crate) fn follow(location: &[u8]) -> Option<Target> {
    let start = Target::new(Server::Registry, "/v2/a/blobs/b");
    let next = start.redirected(StatusCode::FOUND, location, names(&registry()), false);
    next.ok()
}

/// Neither reader panics, and each certificate that is found can be parsed again.
pub fn certificates(input: &[u8]) {
    let _ = pem::private_key(input);
    if let Ok(found) = pem::certificates(input) {
        assert!(!found.is_empty() && found.iter().all(|der| Certificate::parse(der).is_some()));
    }
}

/// A chunked body decodes to the same result however its bytes are split into reads.
pub fn chunked(input: &[u8]) {
    assert_eq!(dechunk(input, 1), dechunk(input, input.len().max(1)));
}

/// The data, and whether the body was complete. `None` if it is malformed.
pub(crate) fn dechunk(input: &[u8], step: usize) -> Option<(Vec<u8>, bool)> {
    let (mut dechunker, mut data) = (Dechunker::default(), Vec::new());
    for mut piece in input.chunks(step).map(Bytes::copy_from_slice) {
        data.extend(dechunker.decode_all(&mut piece).ok()?);
    }
    Some((data, dechunker.is_done()))
}

/// Parsing a head takes bytes from the front of the input, and leaves the rest as it is.
pub fn response_head(input: &[u8]) {
    let mut rest = Bytes::copy_from_slice(input);
    if let Ok(Some(mut head)) = Head::parse(&mut rest)
        && head.framing(&Method::GET).is_ok()
    {
        assert!(rest.len() < input.len() && input.ends_with(&rest));
    }
}

/// An accepted range is not empty, and lies within its object.
pub fn content_range(input: &[u8]) {
    if let Some(Span { start, end, total }) = Span::parse(&String::from_utf8_lossy(input)) {
        assert!(Some(start) < end && (total.is_none() || end <= total));
    }
}

/// An origin survives printing, and a redirect leads neither to plain HTTP nor to a path that would
/// break a request line.
pub fn url(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (text.parse::<Proxy>(), guard::check_host(&text));
    if let Ok(origin) = text.parse::<Origin>() {
        assert_eq!(origin.to_string().parse(), Ok(origin));
    }
    if let Some(Target { server, path, .. }) = follow(input) {
        assert!(!matches!(server, Server::Other(host) if host.origin.scheme == Scheme::Http));
        assert!(path.starts_with('/') && path.bytes().all(|byte| byte.is_ascii_graphic()));
    }
}

/// A header changes only if it holds a URL, and no realm that a client could dial is left in it.
pub fn rewriters(input: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(input) else {
        return;
    };
    let concerned = [header::LOCATION, header::LINK, header::WWW_AUTHENTICATE];
    let mut headers: HeaderMap = concerned
        .into_iter()
        .map(|name| (name, value.clone()))
        .collect();
    let dialled = Origin {
        scheme: Scheme::Http,
        host: "127.0.0.1".into(),
        port: 31999,
    };
    let registry = registry();
    let rewriter = Rewriter {
        names: names(&registry),
        dialled: &dialled,
        relays_token_services: true,
        requires_tls: false,
        request_path: "/v2/",
    };
    if rewriter.apply(&mut headers).is_err() {
        return;
    }
    assert!(input.contains(&b'/') || headers.values().all(|new| *new == value));
    let challenge = String::from_utf8_lossy(headers[header::WWW_AUTHENTICATE].as_bytes());
    if let Some(realm) = bearer_realm(&challenge) {
        let host = Url::parse(&realm).map(|url| guard::check_host(&url.origin.host));
        assert_eq!(host, Ok(Err(guard::Forbidden::Loopback)));
    }
}

/// A list matches a host exactly if one of its entries does.
pub fn no_proxy(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (host, list) = text.split_once('\n').unwrap_or(("a.example", &text));
    let any = list
        .split(',')
        .any(|entry| NoProxy::parse(entry).matches(host, 443));
    assert_eq!(NoProxy::parse(list).matches(host, 443), any);
}

/// No error about a config file holds a control character.
pub fn config(input: &[u8]) {
    if let Err(error) = Sources::default().combine(input) {
        assert!(!error.to_string().contains(char::is_control));
    }
}
