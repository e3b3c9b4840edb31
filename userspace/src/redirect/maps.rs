//! The maps that steer the kernel programs.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuHashMap, PerCpuValues},
};
use parking_lot::Mutex;
use towline_common::{Address, Counts, EndpointKey, MAX_DIRECT_ENDPOINTS, Route, RouteKey, Scope};

pub struct Maps {
    pub scope: Array<MapData, Scope>,
    routes: HashMap<MapData, RouteKey, Route>,
    endpoints: HashMap<MapData, EndpointKey, Address>,
    pub counters: Counters,
    cpus: usize,
}

/// The programs' counts of connections, which any thread may read.
#[derive(Clone)]
pub struct Counters(Arc<Mutex<PerCpuHashMap<MapData, u16, Counts>>>);

/// What became of a route's direct endpoints.
#[derive(Clone, Copy, PartialEq)]
pub enum Direct {
    AsAsked,
    /// The map is full, so the listener gets the connections.
    NoRoom,
}

impl Maps {
    pub fn take(object: &mut Ebpf) -> anyhow::Result<Self> {
        fn take<M: TryFrom<Map, Error = MapError>>(
            object: &mut Ebpf,
            name: &str,
        ) -> anyhow::Result<M> {
            Ok(object
                .take_map(name)
                .with_context(|| format!("the map {name} is missing"))?
                .try_into()?)
        }
        Ok(Self {
            scope: take(object, "SCOPE")?,
            routes: take(object, "ROUTES")?,
            endpoints: take(object, "ENDPOINTS")?,
            counters: Counters(Arc::new(Mutex::new(take(object, "COUNTS")?))),
            cpus: aya::util::nr_cpus()
                .map_err(|(_, error)| error)
                .context("cannot count CPUs")?,
        })
    }

    /// Sends `port` to the listener of each address family, or to that family's `direct` endpoints.
    pub fn set(
        &mut self,
        port: u16,
        listeners: &[SocketAddr],
        direct: &[SocketAddr],
    ) -> anyhow::Result<Direct> {
        self.counters.add(port, self.cpus)?;
        let mut outcome = Direct::AsAsked;
        for (family, is_ipv4) in [(4, true), (6, false)] {
            let key = RouteKey { port, family };
            let Some(listener) = listeners.iter().find(|one| one.is_ipv4() == is_ipv4) else {
                self.remove_family(key);
                continue;
            };
            let usable = direct.iter().filter(|one| one.is_ipv4() == is_ipv4);
            let endpoints = self.fill_slots(key, usable).unwrap_or_else(|_| {
                outcome = Direct::NoRoom;
                0
            });
            self.routes.insert(
                key,
                Route {
                    listener: listener.port(),
                    endpoints,
                },
                0,
            )?;
            // A connection that draws a slot in the moment it is emptied goes to the listener.
            self.clear_slots(key, endpoints.into());
        }
        Ok(outcome)
    }

    /// Returns how many it filled.
    fn fill_slots<'a>(
        &mut self,
        route: RouteKey,
        endpoints: impl Iterator<Item = &'a SocketAddr>,
    ) -> Result<u16, MapError> {
        let mut filled = 0;
        for (slot, endpoint) in (0..MAX_DIRECT_ENDPOINTS).zip(endpoints) {
            self.endpoints
                .insert(EndpointKey { route, slot }, address(*endpoint), 0)?;
            filled += 1;
        }
        Ok(filled)
    }

    pub fn remove(&mut self, port: u16) {
        for family in [4, 6] {
            self.remove_family(RouteKey { port, family });
        }
        let _ = self.counters.0.lock().remove(&port);
    }

    fn remove_family(&mut self, key: RouteKey) {
        let _ = self.routes.remove(&key);
        self.clear_slots(key, 0);
    }

    fn clear_slots(&mut self, route: RouteKey, mut slot: u32) {
        while self.endpoints.remove(&EndpointKey { route, slot }).is_ok() {
            slot += 1;
        }
    }
}

impl Counters {
    fn add(&self, port: u16, cpus: usize) -> anyhow::Result<()> {
        let mut map = self.0.lock();
        if map.get(&port, 0).is_err() {
            map.insert(
                port,
                PerCpuValues::try_from(vec![Counts::default(); cpus])?,
                0,
            )?;
        }
        Ok(())
    }

    pub fn get(&self, port: u16) -> Counts {
        let per_cpu = self.0.lock().get(&port, 0);
        per_cpu
            .iter()
            .flat_map(|values| values.iter())
            .fold(Counts::default(), |sum, one| Counts {
                proxied: sum.proxied + one.proxied,
                direct: sum.direct + one.direct,
            })
    }
}

fn address(from: SocketAddr) -> Address {
    let octets = match from.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let ip = std::array::from_fn(|word| u32::from_ne_bytes(octets.as_chunks().0[word]));
    Address {
        ip,
        port: from.port().into(),
    }
}
