//! The maps that steer the kernel programs.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use aya::{
    Ebpf,
    maps::{Array, HashMap, Map, MapData, MapError, PerCpuHashMap, PerCpuValues},
};
use towline_common::{Address, Counts, EndpointKey, MAX_DIRECT_ENDPOINTS, Route, RouteKey, Scope};

pub struct Maps {
    pub scope: Array<MapData, Scope>,
    routes: HashMap<MapData, RouteKey, Route>,
    endpoints: HashMap<MapData, EndpointKey, Address>,
    counts: PerCpuHashMap<MapData, u16, Counts>,
    cpus: usize,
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
            counts: take(object, "COUNTS")?,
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
    ) -> anyhow::Result<()> {
        if self.counts.get(&port, 0).is_err() {
            self.counts.insert(
                port,
                PerCpuValues::try_from(vec![Counts::default(); self.cpus])?,
                0,
            )?;
        }
        for listener in listeners {
            let route = RouteKey {
                port,
                family: if listener.is_ipv4() { 4 } else { 6 },
            };
            // A connection that draws a slot in the moment it is emptied goes to the listener.
            let usable = direct
                .iter()
                .filter(|endpoint| endpoint.is_ipv4() == listener.is_ipv4());
            let mut filled = 0_u16;
            for (slot, endpoint) in (0..MAX_DIRECT_ENDPOINTS).zip(usable) {
                self.endpoints
                    .insert(EndpointKey { route, slot }, address(*endpoint), 0)?;
                filled += 1;
            }
            self.routes.insert(
                route,
                Route {
                    listener: listener.port(),
                    endpoints: filled,
                },
                0,
            )?;
            self.clear_slots(route, filled.into());
        }
        Ok(())
    }

    pub fn remove(&mut self, port: u16) {
        for family in [4, 6] {
            let _ = self.routes.remove(&RouteKey { port, family });
            self.clear_slots(RouteKey { port, family }, 0);
        }
        let _ = self.counts.remove(&port);
    }

    fn clear_slots(&mut self, route: RouteKey, mut slot: u32) {
        while self.endpoints.remove(&EndpointKey { route, slot }).is_ok() {
            slot += 1;
        }
    }

    pub fn counts(&self, port: u16) -> Counts {
        let per_cpu = self.counts.get(&port, 0);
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
