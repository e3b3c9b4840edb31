//! Points the URLs in a response back at the address that the client dialled.

use http::{HeaderMap, HeaderValue, header};

use crate::route::{Backend, Origin, Scheme, Url, guard};

/// Requests under this path go to the route's `realm`, less the prefix.
pub const REALM_PREFIX: &str = "/.towline/realm";

/// The origin that the client dialled. `Host` only tells which name of loopback that was.
pub fn dialled(scheme: Scheme, host: Option<&HeaderValue>, port: u16, ipv6: bool) -> Origin {
    let named = host.and_then(|host| Origin::from_authority(scheme, host.to_str().ok()?).ok());
    let fallback = || if ipv6 { "::1" } else { "127.0.0.1" }.to_owned();
    let host = named
        .map(|named| named.host)
        .filter(|host| guard::is_redirected_host(host));
    Origin {
        scheme,
        host: host.unwrap_or_else(fallback),
        port,
    }
}

pub struct Rewriter<'a> {
    pub registry: &'a Backend,
    pub realm: Option<&'a Backend>,
    pub dialled: &'a Origin,
}

impl Rewriter<'_> {
    /// Whether a response has any header that [`Rewriter::apply`] looks at.
    pub fn concerns(headers: &HeaderMap) -> bool {
        [header::LOCATION, header::LINK, header::WWW_AUTHENTICATE]
            .iter()
            .any(|name| headers.contains_key(name))
    }

    /// Returns the path of the token endpoint, if the registry names one that towline serves.
    pub fn apply(&self, headers: &mut HeaderMap) -> Option<String> {
        let mut token_path = None;
        for (name, value) in headers {
            let Ok(text) = std::str::from_utf8(value.as_bytes()) else {
                continue;
            };
            let rewritten = match *name {
                header::LOCATION => self.url(text),
                header::LINK => Some(self.link(text)),
                header::WWW_AUTHENTICATE => Some(self.challenge(text, &mut token_path)),
                _ => None,
            };
            if let Some(new) = rewritten.and_then(|text| HeaderValue::try_from(text).ok()) {
                *value = new;
            }
        }
        token_path
    }

    /// `None` for a relative URL, or one of someone else.
    pub fn url(&self, text: &str) -> Option<String> {
        let Url { origin, rest } = Url::parse_from(self.registry.origin.scheme, text).ok()?;
        if self.registry.is_known_as(&origin) {
            Some(self.local("", rest))
        } else {
            self.realm
                .filter(|realm| realm.is_known_as(&origin))
                .map(|_| self.local(REALM_PREFIX, rest))
        }
    }

    fn local(&self, prefix: &str, rest: &str) -> String {
        let slash = if prefix.is_empty() || rest.starts_with('/') {
            ""
        } else {
            "/"
        };
        format!(
            "{}://{}{prefix}{slash}{rest}",
            self.dialled.scheme,
            self.dialled.host_and_port()
        )
    }

    /// Rewrites each `<url>` outside of quoted strings (RFC 8288).
    pub fn link(&self, mut rest: &str) -> String {
        let mut out = String::new();
        while let Some(at) = rest.find(['<', '"']) {
            let (before, item) = rest.split_at(at);
            let len = if item.starts_with('"') {
                quoted_len(item)
            } else {
                item.find('>').map(|end| end + 1)
            };
            let Some(len) = len else { break };
            out.push_str(before);
            match item[..len]
                .strip_prefix('<')
                .and_then(|url| self.url(&url[..len - 2]))
            {
                Some(url) => out.extend(["<", &url, ">"]),
                None => out.push_str(&item[..len]),
            }
            rest = &item[len..];
        }
        out + rest
    }

    /// Rewrites each `realm` parameter that is a URL, and nothing else.
    pub fn challenge(&self, mut rest: &str, token_path: &mut Option<String>) -> String {
        let mut out = String::new();
        while let Some((before, after)) = rest.split_once('=') {
            let item = after.trim_start();
            let quote = if item.starts_with('"') { "\"" } else { "" };
            let bare = || item.find([',', ' ']).unwrap_or(item.len());
            let Some(len) = (if quote.is_empty() {
                Some(bare())
            } else {
                quoted_len(item)
            }) else {
                break;
            };
            let name = before
                .trim_end()
                .rsplit([' ', ',', '\t'])
                .next()
                .unwrap_or("");
            let value = &item[quote.len()..len - quote.len()];
            out.push_str(&rest[..rest.len() - item.len()]);
            match name
                .eq_ignore_ascii_case("realm")
                .then(|| self.realm(value, token_path))
                .flatten()
            {
                Some(url) => out.extend([quote, &url, quote]),
                None => out.push_str(&item[..len]),
            }
            rest = &item[len..];
        }
        out + rest
    }

    /// With a relay, any other host is taken to mean it: the name that a registry advertises is
    /// seldom that of the Service behind it.
    fn realm(&self, text: &str, token_path: &mut Option<String>) -> Option<String> {
        let Url { origin, rest } = Url::parse(text).ok()?;
        let prefix = if self.registry.is_known_as(&origin) {
            ""
        } else {
            self.realm.and(Some(REALM_PREFIX))?
        };
        *token_path = rest
            .split(['?', '#'])
            .next()
            .map(|path| format!("{prefix}{path}"));
        Some(self.local(prefix, rest))
    }
}

/// The length of the quoted string that starts `text`, with both quotes.
fn quoted_len(text: &str) -> Option<usize> {
    let mut escaped = false;
    let closes = |byte| {
        let plain = !escaped;
        escaped = plain && byte == b'\\';
        plain && byte == b'"'
    };
    text.bytes().skip(1).position(closes).map(|inner| inner + 2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::TlsSettings;

    fn rewrite(name: &'static str, value: &'static str, relay: bool) -> String {
        let backend = |url: &str| Backend::at(url.parse().unwrap(), TlsSettings::default());
        let (registry, realm) = (backend("https://reg.example"), backend("https://auth.svc"));
        let dialled = "http://127.0.0.1:31999".parse().unwrap();
        let mut headers = HeaderMap::new();
        headers.insert(name, HeaderValue::from_static(value));
        Rewriter {
            registry: &registry,
            realm: relay.then_some(&realm),
            dialled: &dialled,
        }
        .apply(&mut headers);
        headers[name]
            .to_str()
            .unwrap()
            .replace("http://127.0.0.1:31999", "@")
    }

    #[test]
    fn only_the_registrys_own_origin_is_rewritten() {
        for (value, expected) in [
            ("https://reg.example/v2/a?_state=%3D+", "@/v2/a?_state=%3D+"),
            ("HTTPS://REG.example:443/x", "@/x"),
            ("http://reg.example/x", "@/x"),
            ("//reg.example/x", "@/x"),
        ] {
            assert_eq!(rewrite("location", value, false), expected);
        }
        for other in [
            "/v2/a",
            "https://reg.example:5000/",
            "https://reg.example.net/",
            "https://reg.example@b/",
        ] {
            assert_eq!(rewrite("location", other, false), other);
        }
    }

    #[test]
    fn links_are_rewritten_outside_quotes() {
        assert_eq!(
            rewrite(
                "link",
                r#"<https://reg.example/a,b>; title="\"<https://reg.example/>", </c>, <https://reg.example/d>"#,
                false
            ),
            r#"<@/a,b>; title="\"<https://reg.example/>", </c>, <@/d>"#
        );
    }

    #[test]
    fn only_the_realm_of_a_challenge_is_rewritten() {
        for (value, relay, expected) in [
            (
                r#"Bearer service="https://reg.example",Realm="https://reg.example/t?a=b",scope="realm=x""#,
                false,
                r#"Bearer service="https://reg.example",Realm="@/t?a=b",scope="realm=x""#,
            ),
            (
                "Bearer realm=https://reg.example/t, x=1",
                false,
                "Bearer realm=@/t, x=1",
            ),
            (
                r#"Bearer realm="https://core/t""#,
                false,
                r#"Bearer realm="https://core/t""#,
            ),
            (
                r#"Bearer realm="https://core/t""#,
                true,
                r#"Bearer realm="@/.towline/realm/t""#,
            ),
            (
                r#"Basic realm="Registry""#,
                true,
                r#"Basic realm="Registry""#,
            ),
        ] {
            assert_eq!(rewrite("www-authenticate", value, relay), expected);
        }
    }

    #[test]
    fn host_chooses_only_among_names_of_loopback() {
        for (host, ipv6, expected) in [
            ("localhost:31999", false, "http://localhost:31999"),
            ("[::1]:1", true, "http://[::1]:31999"),
            ("evil.example:31999", false, "http://127.0.0.1:31999"),
            ("\"", true, "http://[::1]:31999"),
        ] {
            let host = HeaderValue::from_static(host);
            assert_eq!(
                dialled(Scheme::Http, Some(&host), 31999, ipv6).to_string(),
                expected
            );
        }
    }
}
