//! The paths under which clients reach token services through towline.
//!
//! A relayed service is reached at `/.towline/relay/<hash>.<source>`. The hash is of its origin and
//! path, and is looked up among those advertised, so a client can name no other. The source is the
//! request that the registry challenged: a successor that has not seen the challenge repeats that.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{
    path::{mirror_parameter, without_query},
    target::{Server, Target},
};
use crate::hash;

/// Requests under this path go to the route's `realm`, less the prefix.
pub const REALM_PREFIX: &str = "/.towline/realm";
pub const RELAY_PREFIX: &str = "/.towline/relay/";

/// What follows [`RELAY_PREFIX`] in a path.
#[derive(Debug, PartialEq, Eq)]
pub struct TokenServiceId {
    hash: String,
    /// A path at the registry whose challenge names this token service.
    pub source: String,
}

impl TokenServiceId {
    /// `None` unless `realm` is a [`Server::TokenService`].
    pub fn new(realm: &Target, challenged: &str) -> Option<Self> {
        let path = without_query(challenged);
        let source = match mirror_parameter(challenged) {
            Some(parameter) => format!("{path}?{parameter}"),
            None => path.to_owned(),
        };
        let hash = hash(realm)?;
        Some(Self { hash, source })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (hash, source) = text.split_once('.')?;
        let source = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(source).ok()?).ok()?;
        // The source comes from a client, and goes into a request line.
        let is_path = source.starts_with('/') && source.bytes().all(|b| b.is_ascii_graphic());
        let hash = hash.to_owned();
        is_path.then_some(Self { hash, source })
    }

    /// Whether this id stands for `realm`.
    pub fn names(&self, realm: &Target) -> bool {
        hash(realm).is_some_and(|hash| hash == self.hash)
    }

    pub fn to_path(&self) -> String {
        let source = BASE64_URL_SAFE_NO_PAD.encode(&self.source);
        format!("{RELAY_PREFIX}{}.{source}", self.hash)
    }
}

/// Clients hold on to a realm across an upgrade, so this must never change between releases.
fn hash(realm: &Target) -> Option<String> {
    let Server::TokenService(host) = &realm.server else {
        return None;
    };
    let url = format!("{}{}", host.origin, without_query(&realm.path));
    Some(hash::sha256(url.as_bytes())[..32].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::{Host, Url};

    fn realm(url: &str) -> Target {
        let url = Url::parse(url).unwrap();
        Target::at(Server::TokenService(Host::of(&url)), url.rest)
    }

    fn id(url: &str) -> TokenServiceId {
        TokenServiceId::new(&realm(url), "/v2/").unwrap()
    }

    #[test]
    fn the_path_of_a_relay_is_the_same_in_every_release() {
        let path = id("https://auth/token").to_path();
        assert_eq!(
            path,
            "/.towline/relay/06d694fa512fb688231e0d35426a320b.L3YyLw"
        );
        assert_eq!(
            TokenServiceId::parse(&path[RELAY_PREFIX.len()..]),
            Some(id("https://auth/token"))
        );
    }

    #[test]
    fn the_source_keeps_no_secret_and_smuggles_no_request() {
        let id = TokenServiceId::new(&realm("https://auth"), "/v2/a?_state=secret&ns=b").unwrap();
        assert_eq!(id.source, "/v2/a?ns=b");
        for source in ["http://other/", "/ HTTP/1.1\r\n\r\nDELETE /"] {
            let text = format!("0.{}", BASE64_URL_SAFE_NO_PAD.encode(source));
            assert_eq!(TokenServiceId::parse(&text), None);
        }
    }
}
