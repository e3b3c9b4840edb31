//! Points the URLs in a response back at the address that the client dialled.

use http::{HeaderMap, HeaderValue, header};

use super::{
    challenge::{self, has_http_scheme, quoted_len},
    relay::{REALM_PREFIX, TokenServiceId},
    target::{Names, Server, Target},
};
use crate::{
    problem::Problem,
    route::{Host, Origin, Scheme, Url, guard},
};

/// The origin that the client dialled. `Host` only tells which name of loopback that was.
pub fn dialled(scheme: Scheme, host: Option<&HeaderValue>, port: u16, is_ipv6: bool) -> Origin {
    let named = host.and_then(|host| Origin::from_authority(scheme, host.to_str().ok()?).ok());
    let host = match named {
        Some(named) if guard::is_redirected_host(&named.host) => named.host,
        _ if is_ipv6 => "::1".to_owned(),
        _ => "127.0.0.1".to_owned(),
    };
    Origin { scheme, host, port }
}

pub struct Rewriter<'a> {
    pub names: Names<'a>,
    pub dialled: &'a Origin,
    /// Whether a token service on another host is relayed, rather than left to the client.
    pub relays: bool,
    /// The path and query that the response answers.
    pub challenged: &'a str,
}

impl Rewriter<'_> {
    /// Whether a response has any header that [`Rewriter::apply`] looks at.
    pub fn concerns(headers: &HeaderMap) -> bool {
        [header::LOCATION, header::LINK, header::WWW_AUTHENTICATE]
            .iter()
            .any(|name| headers.contains_key(name))
    }

    /// Returns the token services that clients will now ask towline for.
    pub fn apply(&self, headers: &mut HeaderMap) -> Result<Vec<Target>, Problem> {
        let mut realms = Vec::new();
        for (name, value) in headers {
            let text = String::from_utf8_lossy(value.as_bytes());
            let rewritten = match *name {
                header::LOCATION => self.url(&text),
                header::LINK => Some(self.link(&text)),
                header::WWW_AUTHENTICATE => Some(self.challenge(&text, &mut realms)?),
                _ => None,
            };
            if let Some(rewritten) = rewritten
                && rewritten != text
                && let Ok(rewritten) = HeaderValue::from_bytes(rewritten.as_bytes())
            {
                *value = rewritten;
            }
        }
        Ok(realms)
    }

    /// `None` for a relative URL, or one of someone else.
    pub fn url(&self, text: &str) -> Option<String> {
        let url = Url::parse_from(self.names.registry.origin.scheme, text).ok()?;
        Some(match self.names.own_server(&url.origin)? {
            Server::Realm => self.under_realm_prefix(url.rest),
            _ => self.local(url.rest),
        })
    }

    fn local(&self, rest: &str) -> String {
        let Self { dialled, .. } = self;
        format!("{}://{}{rest}", dialled.scheme, dialled.host_and_port())
    }

    fn under_realm_prefix(&self, rest: &str) -> String {
        let slash = if rest.starts_with('/') { "" } else { "/" };
        self.local(&format!("{REALM_PREFIX}{slash}{rest}"))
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
            let url = item[..len].strip_prefix('<');
            match url.and_then(|url| self.url(&url[..len - 2])) {
                Some(url) => out.extend(["<", &url, ">"]),
                None => out.push_str(&item[..len]),
            }
            rest = &item[len..];
        }
        out + rest
    }

    /// Rewrites each realm that towline serves, and adds it to `served`.
    pub fn challenge(&self, header: &str, served: &mut Vec<Target>) -> Result<String, Problem> {
        let mut out = header.to_owned();
        // From the end, so that the places of the others stay as they are.
        for challenge::Realm { place, url } in challenge::realms(header).into_iter().rev() {
            if let Some((realm, local)) = self.realm(&url)? {
                out.replace_range(place, &challenge::escape(&local));
                served.push(realm);
            }
        }
        Ok(out)
    }

    /// Where requests for this realm go, and the URL at which clients make them.
    fn realm(&self, text: &str) -> Result<Option<(Target, String)>, Problem> {
        let url = match Url::parse(text) {
            Ok(url) => url,
            // Handed on, it might be read after all, and then nobody would verify its host.
            Err(error) if self.relays && has_http_scheme(text) => {
                return Err(Problem::new(
                    format!("the registry's token realm cannot be relayed ({error})"),
                    "mend it there, or set `followRedirects: false` to leave it to the client",
                ));
            }
            Err(_) => return Ok(None),
        };
        let Some(server) = self.server_of_realm(&url) else {
            return Ok(None);
        };
        let realm = Target::at(server, url.rest);
        let local = match TokenServiceId::new(&realm, self.challenged) {
            Some(id) => {
                let query = realm.path.find('?').map_or("", |at| &realm.path[at..]);
                self.local(&(id.to_path() + query))
            }
            None if realm.server == Server::Realm => self.under_realm_prefix(url.rest),
            None => self.local(url.rest),
        };
        Ok(Some((realm, local)))
    }

    /// `None` leaves the realm to the client.
    fn server_of_realm(&self, url: &Url) -> Option<Server> {
        let origin = &url.origin;
        let is_on_loopback = guard::check_host(&origin.host) == Err(guard::Forbidden::Loopback);
        if self.names.registry.is_known_as(origin) {
            Some(Server::Registry)
        } else if self.names.realm.is_some() {
            // The name that a registry advertises is seldom that of the Service behind it.
            Some(Server::Realm)
        } else if self.names.is_route(origin) {
            Some(Server::Registry)
        } else if self.relays && !is_on_loopback {
            Some(Server::TokenService(Host::of(url)))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::{Backend, TlsSettings};

    #[derive(Clone, Copy, PartialEq)]
    enum Route {
        Default,
        WithRealm,
        NoFollowing,
    }

    /// The new value, with `@` for what was dialled and `ID` for a relay's id.
    fn rewrite(name: &'static str, value: &[u8], route: Route) -> Result<String, Problem> {
        let backend = |url: &str| Backend::at(url.parse().unwrap(), TlsSettings::default());
        let (registry, realm) = (backend("https://reg.example"), backend("https://auth.svc"));
        let rewriter = Rewriter {
            names: Names {
                port: 31999,
                registry: &registry,
                realm: (route == Route::WithRealm).then_some(&realm),
            },
            dialled: &"http://127.0.0.1:31999".parse().unwrap(),
            relays: route != Route::NoFollowing,
            challenged: "/v2/",
        };
        let mut headers = HeaderMap::new();
        headers.insert(name, HeaderValue::from_bytes(value).unwrap());
        let realms = rewriter.apply(&mut headers)?;
        let mut text = String::from_utf8_lossy(headers[name].as_bytes()).into_owned();
        for id in realms
            .iter()
            .filter_map(|realm| TokenServiceId::new(realm, "/v2/"))
        {
            text = text.replace(&id.to_path(), "/ID");
        }
        assert!(Rewriter::concerns(&headers) && !Rewriter::concerns(&HeaderMap::new()));
        Ok(text.replace("http://127.0.0.1:31999", "@"))
    }

    #[test]
    fn only_the_routes_own_servers_are_rewritten_in_a_location() {
        let location =
            |value: &str| rewrite("location", value.as_bytes(), Route::WithRealm).unwrap();
        for (value, expected) in [
            ("https://reg.example/v2/a?_state=%3D+", "@/v2/a?_state=%3D+"),
            ("HTTPS://REG.example:443/x", "@/x"),
            ("http://reg.example/x", "@/x"),
            ("//reg.example/x", "@/x"),
            ("https://localhost:31999/x", "@/x"),
            ("https://auth.svc?x", "@/.towline/realm/?x"),
        ] {
            assert_eq!(location(value), expected);
        }
        for other in [
            "/v2/a",
            "https://reg.example:5000/",
            "https://reg.example.net/",
            "https://reg.example@b/",
        ] {
            assert_eq!(location(other), other);
        }
    }

    #[test]
    fn links_are_rewritten_outside_quotes() {
        let link = r#"<https://reg.example/a,b>; title="\"<https://reg.example/>", </c>, <https://reg.example/d>"#;
        assert_eq!(
            rewrite("link", link.as_bytes(), Route::Default).unwrap(),
            r#"<@/a,b>; title="\"<https://reg.example/>", </c>, <@/d>"#
        );
    }

    #[test]
    fn each_realm_is_served_by_whom_the_route_says() {
        const SAME: &str = "unchanged";
        for (realm, expected) in [
            ("https://reg.example/t?a=b", ["@/t?a=b"; 3]),
            (
                "https://127.0.0.1:31999/t",
                ["@/t", "@/.towline/realm/t", "@/t"],
            ),
            (
                "https://core/t?a=b",
                ["@/ID?a=b", "@/.towline/realm/t?a=b", SAME],
            ),
            (r"https:\/\/core/t", ["@/ID", "@/.towline/realm/t", SAME]),
            (
                "https://127.0.0.1:32000/t",
                [SAME, "@/.towline/realm/t", SAME],
            ),
            ("Registry", [SAME; 3]),
        ] {
            let routes = [Route::Default, Route::WithRealm, Route::NoFollowing];
            for (route, expected) in routes.into_iter().zip(expected) {
                let header = |realm| {
                    format!(
                        r#"Bearer service="https://reg.example",Realm="{realm}",scope="realm=x""#
                    )
                };
                let new = rewrite("www-authenticate", header(realm).as_bytes(), route);
                assert_eq!(new, Ok(header(&expected.replace(SAME, realm))));
            }
        }
    }

    #[test]
    fn no_odd_challenge_slips_past_the_relay() {
        let challenge = |value, route| rewrite("www-authenticate", value, route);
        assert_eq!(
            challenge(
                b"Bearer x=\"\xff\",realm=\"https://a/t\", Bearer realm=https://b",
                Route::Default
            ),
            Ok("Bearer x=\"\u{fffd}\",realm=\"@/ID\", Bearer realm=@/ID".into())
        );
        let with_password = br#"Bearer realm="https://ann:hunter2@core/t""#;
        let problem = challenge(with_password, Route::Default).unwrap_err();
        assert!(!problem.to_string().contains("hunter2"));
        assert!(challenge(with_password, Route::NoFollowing).is_ok());
    }

    #[test]
    fn host_chooses_only_among_names_of_loopback() {
        for (host, is_ipv6, expected) in [
            ("localhost:31999", false, "http://localhost:31999"),
            ("[::1]:1", true, "http://[::1]:31999"),
            ("evil.example:31999", false, "http://127.0.0.1:31999"),
            ("\"", true, "http://[::1]:31999"),
        ] {
            let host = HeaderValue::from_static(host);
            let dialled = dialled(Scheme::Http, Some(&host), 31999, is_ipv6);
            assert_eq!(dialled.to_string(), expected);
        }
    }
}
