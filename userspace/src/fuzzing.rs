//! What must hold for any input to each parser that the project wrote. The fuzz targets and the
//! property tests call these. Not part of the stable interface.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};

use crate::{
    config::Sources,
    forward::{range::Span, redirect::Hop, rewrite::Rewriter},
    route::{Backend, Origin, Proxy, Scheme, TlsSettings, guard},
    trust::{Certificate, pem},
    upstream::{chunked::Dechunker, egress::NoProxy, http1::Head},
};

pub(crate) fn registry() -> Backend {
    Backend::at(
        Origin {
            scheme: Scheme::Https,
            host: "reg".into(),
            port: 443,
        },
        TlsSettings::default(),
    )
}

pub fn certificates(input: &[u8]) {
    let _ = pem::private_key(input);
    if let Ok(found) = pem::certificates(input) {
        assert!(!found.is_empty() && found.iter().all(|der| Certificate::parse(der).is_some()));
    }
}

/// However the input is split, the outcome is the same.
pub fn chunked(input: &[u8]) {
    assert_eq!(dechunk(input, 1), dechunk(input, input.len().max(1)));
}

/// The data, and whether the body was complete. `None` if it is malformed.
pub(crate) fn dechunk(input: &[u8], step: usize) -> Option<(Vec<u8>, bool)> {
    let (mut dechunker, mut data) = (Dechunker::default(), Vec::new());
    for mut piece in input.chunks(step).map(Bytes::copy_from_slice) {
        while !piece.is_empty() && !dechunker.is_done() {
            data.extend(dechunker.decode(&mut piece).ok()?);
        }
    }
    Some((data, dechunker.is_done()))
}

pub fn response_head(input: &[u8]) {
    let mut rest = Bytes::copy_from_slice(input);
    if let Ok(Some(mut head)) = Head::parse(&mut rest)
        && head.framing(&Method::GET).is_ok()
    {
        assert!(rest.len() < input.len() && input.ends_with(&rest));
    }
}

pub fn content_range(input: &[u8]) {
    if let Some(mut span) = Span::parse(&String::from_utf8_lossy(input)) {
        assert!(span.remaining() > Some(0));
        assert_eq!(span.continue_with(span), Ok(0));
    }
}

pub fn url(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = (text.parse::<Proxy>(), guard::check_host(&text));
    if let Ok(origin) = text.parse::<Origin>() {
        assert_eq!(origin.to_string().parse(), Ok(origin));
    }
    let start = Hop {
        origin: None,
        target: "/v2/a/blobs/b".into(),
    };
    if let Ok(Hop { origin, target }) = start.follow(input, &registry(), false) {
        assert!(origin.is_none_or(|origin| origin.scheme == Scheme::Https));
        assert!(target.starts_with('/') && target.bytes().all(|byte| byte > b' '));
    }
}

/// A header changes only if it names the registry.
pub fn rewriters(input: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(input) else {
        return;
    };
    let names = [header::LOCATION, header::LINK, header::WWW_AUTHENTICATE];
    let mut headers: HeaderMap = names
        .into_iter()
        .map(|name| (name, value.clone()))
        .collect();
    let dialled = Origin {
        scheme: Scheme::Http,
        host: "127.0.0.1".into(),
        port: 31999,
    };
    Rewriter {
        registry: &registry(),
        realm: None,
        dialled: &dialled,
    }
    .apply(&mut headers);
    let mentions = input
        .windows(5)
        .any(|window| window.eq_ignore_ascii_case(b"//reg"));
    assert!(mentions || headers.values().all(|new| *new == value));
}

/// No entry takes away from another.
pub fn no_proxy(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (host, list) = text.split_once('\n').unwrap_or(("a.example", &text));
    let any = list
        .split(',')
        .any(|entry| NoProxy::parse(entry).matches(host, 443));
    assert_eq!(NoProxy::parse(list).matches(host, 443), any);
}

pub fn config(input: &[u8]) {
    if let Err(error) = Sources::default().combine(input) {
        assert!(!error.to_string().contains(char::is_control));
    }
}
