//! Finds the realms in a `WWW-Authenticate` header (RFC 9110, section 11.6.1).
//!
//! A realm that a client finds and towline misses would be dialled unverified, so this reads more
//! leniently than clients do.

use std::ops::Range;

/// A `realm` parameter that a client may take for the URL of a token service.
#[derive(Debug, PartialEq, Eq)]
pub struct Realm {
    /// Where its value stands in the header, without any quotes.
    pub place: Range<usize>,
    /// The value, unescaped.
    pub url: String,
}

pub fn realms(header: &str) -> Vec<Realm> {
    let mut found = Vec::new();
    let mut scheme = "";
    let mut rest = header;
    while let Some((before, after)) = rest.split_once('=') {
        let words = before.split([' ', '\t', ',']);
        let mut words = words.filter(|word| !word.is_empty());
        let name = words.next_back().unwrap_or_default();
        scheme = words.next_back().unwrap_or(scheme);

        let value = after.trim_start();
        let start = header.len() - value.len();
        let (place, end) = if value.starts_with('"') {
            let Some(len) = quoted_len(value) else { break };
            (start + 1..start + len - 1, start + len)
        } else {
            let len = value.find([',', ' ', '\t']).unwrap_or(value.len());
            (start..start + len, start + len)
        };
        // A Basic realm is a mere label, though some registries put their URL there.
        if name.eq_ignore_ascii_case("realm") && !scheme.eq_ignore_ascii_case("basic") {
            let url = unescape(&header[place.clone()]);
            found.push(Realm { place, url });
        }
        rest = &header[end..];
    }
    found
}

/// The first realm that is an HTTP URL.
pub fn bearer_realm(header: &str) -> Option<String> {
    let mut urls = realms(header).into_iter().map(|realm| realm.url);
    urls.find(|url| has_http_scheme(url))
}

pub fn has_http_scheme(url: &str) -> bool {
    let (scheme, _) = url.split_once(':').unwrap_or_default();
    matches!(
        scheme.trim().to_ascii_lowercase().as_str(),
        "http" | "https"
    )
}

/// The length of the quoted string that starts `text`, with both quotes.
pub fn quoted_len(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    for (index, byte) in text.bytes().enumerate().skip(1) {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => return Some(index + 1),
            _ => {}
        }
    }
    None
}

fn unescape(quoted: &str) -> String {
    let mut plain = String::with_capacity(quoted.len());
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => plain.extend(characters.next()),
            _ => plain.push(character),
        }
    }
    plain
}

pub fn escape(plain: &str) -> String {
    plain.replace('\\', "\\\\").replace('"', "\\\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_realm_that_a_client_might_dial_is_found() {
        for (header, expected) in [
            (
                r#"Bearer realm="https://a/t",service="b""#,
                Some("https://a/t"),
            ),
            ("bearer\tREALM = HTTPS://a/t, x=1", Some("HTTPS://a/t")),
            (r#"Bearer realm="https:\/\/a/\"t""#, Some("https://a/\"t")),
            (
                r#"Bearer x="\"realm=\"http://b",realm="http://a""#,
                Some("http://a"),
            ),
            (
                r#"Basic realm="http://b", Bearer realm="http://a""#,
                Some("http://a"),
            ),
            (r#"Basic, Bearer x=1, realm="http://a""#, Some("http://a")),
            (r#"Basic charset=x, realm="https://a""#, None),
            (r#"Bearer realm="Registry""#, None),
            (r#"Bearer realm="https://a"#, None),
        ] {
            assert_eq!(bearer_realm(header).as_deref(), expected, "{header}");
        }
    }

    #[test]
    fn a_realms_place_leaves_out_its_quotes() {
        for (header, written) in [
            (r#"Bearer realm="a\\\"b", x=1"#, r#"a\\\"b"#),
            ("Bearer realm=ab,x=1", "ab"),
        ] {
            let Realm { place, url } = realms(header).remove(0);
            assert_eq!((&header[place], escape(&url).as_str()), (written, written));
        }
    }
}
