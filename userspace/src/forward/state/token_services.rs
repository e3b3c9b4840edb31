//! The token services that a route's registry has advertised.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::forward::protocol::{
    path::without_query,
    relay::TokenServiceId,
    target::{Server, Target},
};

/// Some registries have a token path for each repository. One that was dropped is asked for again.
const MAX_TOKEN_SERVICES: usize = 64;

/// Without their queries, the most recently advertised last.
#[derive(Default)]
pub struct TokenServices(Mutex<VecDeque<Target>>);

impl TokenServices {
    pub fn remember(&self, realm: &Target) {
        let realm = Target::new(realm.server.clone(), without_query(&realm.path));
        let mut known = self.0.lock();
        known.retain(|other| *other != realm);
        if known.len() == MAX_TOKEN_SERVICES {
            known.pop_front();
        }
        known.push_back(realm);
    }

    pub fn contains(&self, target: &Target) -> bool {
        let path = without_query(&target.path);
        let is_it = |known: &Target| known.server == target.server && known.path == path;
        self.0.lock().iter().any(is_it)
    }

    pub fn find(&self, id: &TokenServiceId) -> Option<Target> {
        let known = self.0.lock();
        let mut known = known.iter();
        known.find(|realm| id.names(realm)).cloned()
    }

    pub fn latest(&self) -> Option<Server> {
        self.0.lock().back().map(|realm| realm.server.clone())
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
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
    fn an_id_stands_only_for_the_advertised_origin_and_path() {
        let token_services = TokenServices::default();
        token_services.remember(&realm("https://auth/token?a=b"));
        assert_eq!(
            token_services.find(&id("https://auth/token")),
            Some(realm("https://auth/token"))
        );
        assert!(token_services.contains(&realm("https://auth/token?c")));
        for other in [
            "https://auth/admin",
            "http://auth/token",
            "https://auth:1/token",
        ] {
            assert_eq!(token_services.find(&id(other)), None);
            assert!(!token_services.contains(&realm(other)));
        }
        token_services.clear();
        assert_eq!(token_services.find(&id("https://auth/token")), None);
    }

    #[test]
    fn the_least_recently_advertised_realm_makes_way() {
        let token_services = TokenServices::default();
        for number in (0..MAX_TOKEN_SERVICES).chain([0, MAX_TOKEN_SERVICES]) {
            token_services.remember(&realm(&format!("https://auth/{number}")));
        }
        let has = |number| token_services.contains(&realm(&format!("https://auth/{number}")));
        assert_eq!([has(0), has(1), has(2)], [true, false, true]);
    }
}
