//! The order in which to try a server's addresses.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::route::Origin;

/// How long an address that failed is tried last.
const PENALTY: Duration = Duration::from_secs(30);

/// How long a DNS answer is used before asking again.
const DNS_LIFETIME: Duration = Duration::from_secs(10);

/// What has been learnt about one server. It outlives changes to the route.
#[derive(Default)]
pub struct Endpoints(Mutex<State>);

#[derive(Default)]
struct State {
    turn: usize,
    failed: HashMap<SocketAddr, Instant>,
    resolved: Option<(Origin, Instant, Vec<SocketAddr>)>,
}

impl Endpoints {
    /// Takes turns among `addresses`, with those that failed lately at the end.
    pub fn spread(&self, addresses: &mut [SocketAddr]) {
        let mut state = self.lock();
        state.failed.retain(|_, when| when.elapsed() < PENALTY);
        // The first address is of the preferred family; the other family is a fallback.
        let preferred = addresses.first().map(SocketAddr::is_ipv4);
        let rank = |a: &SocketAddr| (state.failed.get(a).copied(), Some(a.is_ipv4()) != preferred);
        addresses.sort_by_key(rank);
        let best = addresses
            .iter()
            .take_while(|a| rank(a) == rank(&addresses[0]))
            .count();
        addresses[..best].rotate_left(state.turn.checked_rem(best).unwrap_or(0));
        state.turn = state.turn.wrapping_add(1);
    }

    pub fn is_failing(&self, address: SocketAddr) -> bool {
        self.lock()
            .failed
            .get(&address)
            .is_some_and(|when| when.elapsed() < PENALTY)
    }

    /// Resolves the origin's host. While DNS fails, the last answer stands.
    pub async fn resolve(&self, origin: &Origin) -> io::Result<Vec<SocketAddr>> {
        if let Some(ip) = origin.ip() {
            return Ok(vec![(ip, origin.port).into()]);
        }
        let known = match &self.lock().resolved {
            Some((of, when, known)) if of == origin && when.elapsed() < DNS_LIFETIME => {
                return Ok(known.clone());
            }
            Some((of, _, known)) if of == origin => Some(known.clone()),
            _ => None,
        };
        let lookup = tokio::net::lookup_host((origin.host.as_str(), origin.port));
        let addresses: Vec<_> = match known {
            Some(known) => match tokio::time::timeout(Duration::from_secs(1), lookup).await {
                Ok(Ok(found)) => found.collect(),
                _ => known,
            },
            None => lookup.await?.collect(),
        };
        self.lock().resolved = Some((origin.clone(), Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    /// The addresses from the latest DNS answer.
    pub fn resolved(&self) -> Vec<SocketAddr> {
        self.lock()
            .resolved
            .as_ref()
            .map(|(.., known)| known.clone())
            .unwrap_or_default()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reports on the address that a connection went to.
pub struct Blame(pub Arc<Endpoints>, pub Option<SocketAddr>);

impl Blame {
    pub fn failed(&self) {
        if let Some(address) = self.1 {
            self.0.lock().failed.insert(address, Instant::now());
        }
    }

    pub fn answered(&self) {
        if let Some(address) = self.1 {
            self.0.lock().failed.remove(&address);
        }
    }
}

/// Orders `addresses` by rendezvous hashing, so that a key keeps its first choice while others come
/// and go.
///
/// An upload may outlive this process, so the hash must never change between releases.
pub fn pin(addresses: &mut [SocketAddr], key: &str) {
    addresses.sort_by_cached_key(|address| {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let input = [key.as_bytes(), &ip.octets(), &address.port().to_be_bytes()].concat();
        ring::digest::digest(&ring::digest::SHA256, &input)
            .as_ref()
            .to_vec()
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(last: &[u8]) -> Vec<SocketAddr> {
        last.iter()
            .map(|&last| ([10, 0, 0, last], 5000).into())
            .collect()
    }

    fn first_choices(endpoints: &Endpoints, addresses: &[SocketAddr]) -> Vec<SocketAddr> {
        let choose = |_| {
            let mut order = addresses.to_vec();
            endpoints.spread(&mut order);
            order[0]
        };
        (0..4).map(choose).collect()
    }

    #[test]
    fn requests_take_turns_and_avoid_a_failing_endpoint() {
        let (endpoints, all) = (Arc::new(Endpoints::default()), hosts(&[1, 2, 3]));
        assert_eq!(first_choices(&endpoints, &all), hosts(&[1, 2, 3, 1]));
        Blame(endpoints.clone(), Some(all[1])).failed();
        assert_eq!(first_choices(&endpoints, &all), hosts(&[1, 3, 1, 3]));
    }

    #[test]
    fn the_second_family_is_only_a_fallback() {
        let all = [hosts(&[1])[0], "[fd00::1]:5000".parse().unwrap()];
        assert_eq!(first_choices(&Endpoints::default(), &all), hosts(&[1; 4]));
    }

    #[test]
    fn the_pinned_order_is_the_same_in_every_release() {
        let mut addresses = hosts(&[1, 2, 3, 4]);
        pin(&mut addresses, "team/app");
        assert_eq!(addresses, hosts(&[1, 4, 3, 2]));
    }
}
