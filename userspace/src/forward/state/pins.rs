//! Which endpoint a request goes to first.
//!
//! Reads take turns. But replicas may not share their storage or the state of an upload, so a
//! repository's push stays on one. So does all of a node's traffic to a Service with session
//! affinity. A hash chooses that endpoint, so that a successor process chooses the same, and a pin
//! keeps it while others are added.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::affinity::Affinity;
use crate::{
    forward::protocol::target::Server,
    upstream::{Address, Order, Peer},
};

/// Clients choose the repositories. Past this many, a further one goes by its hash alone.
const MAX_PINS: usize = 1024;

#[derive(Default)]
pub struct Pins(Mutex<HashMap<String, Arc<Mutex<Pin>>>>);

struct Pin {
    endpoint: SocketAddr,
    until: Instant,
}

/// Keeps a pin from running out, however long an upload takes.
pub struct InUse {
    pin: Arc<Mutex<Pin>>,
    lasts: Duration,
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut pin = self.pin.lock();
        pin.until = pin.until.max(Instant::now() + self.lasts);
    }
}

fn holds(pin: &Arc<Mutex<Pin>>) -> bool {
    let is_in_use = Arc::strong_count(pin) > 1;
    is_in_use || Instant::now() < pin.lock().until
}

impl Pins {
    /// Leaves only the ways to the pinned endpoint, if the request has one and that has not left.
    /// Another would not know the upload, or would vouch for a blob that the pinned one lacks.
    pub fn insist(&self, addresses: &mut Vec<Address>, affinity: Affinity) {
        if affinity.lasts().is_some()
            && let Some(pinned) = self.endpoint(affinity)
            && addresses.iter().any(|one| one.endpoint == Some(pinned))
        {
            addresses.retain(|one| one.endpoint == Some(pinned));
        }
    }

    /// Puts the best of the server's addresses first.
    pub fn sort(
        &self,
        addresses: &mut Vec<Address>,
        server: &Server,
        affinity: Affinity,
        peer: &Peer,
    ) {
        if addresses.len() < 2 {
            return;
        }
        let near = &peer.backend.near;
        let order = match (affinity.key(), server) {
            (Some(key), _) if affinity.lasts().is_some() => Order::PinnedBy(key),
            (_, Server::Registry | Server::Realm) => Order::InTurn { near },
            _ => Order::AsListed,
        };
        peer.health.sort(addresses, order);
        if matches!(affinity, Affinity::Session { .. }) {
            addresses.sort_by_key(|address| !address.is_among(near));
        }
        if let Some(pinned) = self.endpoint(affinity) {
            addresses.sort_by_key(|address| address.endpoint != Some(pinned));
        }
        // A write may continue an upload that a predecessor began, so it keeps to the hash.
        if affinity.key().is_some() && !matches!(affinity, Affinity::Write(_)) {
            let is_failing = |endpoint| peer.health.is_failing(endpoint);
            addresses.sort_by_cached_key(|address| address.endpoint.is_some_and(is_failing));
        }
    }

    fn endpoint(&self, affinity: Affinity) -> Option<SocketAddr> {
        let pins = self.0.lock();
        if pins.is_empty() {
            return None;
        }
        let pin = pins.get(&affinity.id()?).filter(|pin| holds(pin))?;
        Some(pin.lock().endpoint)
    }

    /// Notes that `address` has served a request, or has been sent an upload.
    pub fn pin(&self, affinity: Affinity, address: Address) -> Option<InUse> {
        let (lasts, id, endpoint) = (affinity.lasts()?, affinity.id()?, address.endpoint?);
        let mut pins = self.0.lock();
        if !pins.contains_key(&id) {
            pins.retain(|_, pin| holds(pin));
            if pins.len() == MAX_PINS {
                return None;
            }
        }
        let until = Instant::now();
        let new = || Arc::new(Mutex::new(Pin { endpoint, until }));
        let pin = pins.entry(id).or_insert_with(new).clone();
        pin.lock().endpoint = endpoint;
        Some(InUse { pin, lasts })
    }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use tokio::time::advance;

    use super::*;
    use crate::forward::{
        fetch::simulation::{self, address},
        protocol::target::Target,
        state::affinity::{AFTER_CHECK, AFTER_WRITE},
    };

    /// The hash ranks the hosts 1, 4, 3, 2 for this repository, on port 5000.
    const UPLOAD: &str = "POST /v2/team/app/blobs/uploads/";
    const CHUNK: &str = "PATCH /v2/team/app/blobs/uploads/1";
    const CHECK: &str = "HEAD /v2/team/app/manifests/1";

    struct Route {
        pins: Pins,
        peer: Arc<Peer>,
    }

    fn at(host: u8) -> Address {
        Address::direct((address(host).dial.ip(), 5000).into())
    }

    impl Route {
        fn new(affinity: Option<Duration>, near: &[u8]) -> Self {
            let mut route = simulation::route(&[1]);
            route.registry.affinity = affinity;
            route.registry.near = near.iter().map(|&host| at(host).dial).collect();
            Self {
                pins: Pins::default(),
                peer: simulation::snapshot(&route).registry,
            }
        }

        /// Sends a request to the choice with this `rank` among `hosts`, and returns that host.
        fn begin(&self, request: &str, hosts: &[u8], rank: usize) -> (u8, Option<InUse>) {
            let (method, path) = request.split_once(' ').unwrap();
            let target = Target::new(Server::Registry, path);
            let affinity = Affinity::of(&method.parse().unwrap(), &target, &self.peer);
            let mut addresses = hosts.iter().map(|&host| at(host)).collect();
            self.pins
                .sort(&mut addresses, &target.server, affinity, &self.peer);
            let host = hosts.iter().find(|&&host| at(host) == addresses[rank]);
            (*host.unwrap(), self.pins.pin(affinity, addresses[rank]))
        }

        fn send(&self, request: &str, hosts: &[u8]) -> u8 {
            self.begin(request, hosts, 0).0
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_push_stays_until_its_writes_have_stopped_for_ten_minutes() {
        let route = Route::new(None, &[]);
        assert_eq!(route.send("HEAD /v2/team/app/blobs/sha256:0", &[2, 3]), 3);
        assert_eq!(
            route.send("HEAD /v2/team/app/blobs/sha256:1", &[1, 2, 3]),
            3
        );
        advance(AFTER_CHECK).await;
        assert_eq!([(); 2].map(|()| route.send(CHECK, &[2, 3])), [2, 3]);
        let (host, upload) = route.begin(UPLOAD, &[2, 3], 0);
        assert_eq!(host, 3);
        advance(2 * AFTER_WRITE).await;
        assert_eq!(route.send(CHECK, &[1, 2, 3]), 3);
        drop(upload);
        for request in [
            UPLOAD,
            CHUNK,
            "PUT /v2/team/app/manifests/1",
            "DELETE /v2/team/app/blobs/b",
        ] {
            advance(AFTER_WRITE / 10 * 9).await;
            assert_eq!(route.send(CHECK, &[1, 2, 3]), 3);
            assert_eq!(route.send(request, &[1, 2, 3]), 3, "{request}");
        }
        let read = || route.send("GET /v2/team/app/blobs/sha256:0", &[1, 2, 3]);
        assert_ne!(read(), read());
        assert_eq!(route.send("POST /v2/other/blobs/uploads/", &[2]), 2);
        advance(AFTER_WRITE).await;
        assert_eq!(route.send(UPLOAD, &[1, 2, 3]), 1);
    }

    #[test]
    fn a_pin_moves_when_its_endpoint_leaves_or_is_given_up() {
        let route = Route::new(None, &[]);
        assert_eq!(route.send(UPLOAD, &[1, 3, 4]), 1);
        assert_eq!(route.begin(UPLOAD, &[1, 3, 4], 1).0, 4);
        assert_eq!(route.send(CHUNK, &[1, 3, 4]), 4);
        assert_eq!(route.send(CHUNK, &[2, 3]), 3);
        assert_eq!(route.send(CHUNK, &[1, 2, 3, 4]), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn affinity_keeps_all_requests_on_one_endpoint_for_its_time() {
        let route = Route::new(Some(Duration::from_secs(60)), &[1]);
        assert_eq!(route.send("GET /v2/", &[2]), 2);
        for request in ["GET /v2/", UPLOAD, CHECK, "GET /v2/a/blobs/b"] {
            advance(Duration::from_secs(59)).await;
            assert_eq!(route.send(request, &[1, 2, 3, 4]), 2);
        }
        advance(Duration::from_secs(60)).await;
        assert_eq!(route.send("GET /v2/", &[1, 2, 3, 4]), 1);
    }

    #[test]
    fn without_a_pin_a_check_avoids_a_failing_endpoint_and_a_write_does_not() {
        for (request, expected) in [("HEAD /v2/team/app/blobs/b", 4), (CHUNK, 1)] {
            let route = Route::new(None, &[]);
            route.peer.health.failed(at(1));
            assert_eq!(route.send(request, &[1, 3, 4]), expected);
        }
    }

    #[test]
    fn a_push_insists_on_its_endpoint_unless_that_has_left() {
        let route = Route::new(None, &[]);
        route.send(UPLOAD, &[3]);
        for (hosts, expected) in [(&[1, 3][..], &[3][..]), (&[3], &[3]), (&[1, 2], &[1, 2])] {
            let mut addresses = hosts.iter().map(|&host| at(host)).collect();
            route
                .pins
                .insist(&mut addresses, Affinity::Write("team/app"));
            assert!(
                addresses
                    .into_iter()
                    .eq(expected.iter().map(|&host| at(host))),
                "{hosts:?}"
            );
        }
    }

    #[test]
    fn a_registry_and_its_realm_each_have_their_own_affinity() {
        let route = Route::new(Some(Duration::from_secs(60)), &[]);
        let targets = [Server::Registry, Server::Realm].map(|server| Target::new(server, "/"));
        let [registry, realm] = targets
            .each_ref()
            .map(|target| Affinity::of(&Method::GET, target, &route.peer));
        assert!(matches!(realm, Affinity::Session { is_realm: true, .. }));
        route.pins.pin(registry, at(1));
        route.pins.pin(realm, at(2));
        assert_eq!(route.pins.endpoint(registry), at(1).endpoint);
    }

    #[test]
    fn the_number_of_pins_is_bounded() {
        let route = Route::new(None, &[]);
        for number in 0..=MAX_PINS {
            route.send(&format!("POST /v2/{number}/blobs/uploads/"), &[1]);
        }
        assert_eq!(route.pins.0.lock().len(), MAX_PINS);
    }
}
