//! The way to a route's registry, with the code that pulls use: DNS, the proxy, TCP and TLS.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::step::{STEP_TIMEOUT, Step, StepVerdict};
use crate::{
    clock,
    problem::Problem,
    route::{Addresses, Scheme},
    upstream::{self, Address, ErrorKind, Freshness, Peer, Pool},
};

const EXPIRY_NOTICE: i64 = 14 * 24 * 60 * 60;

/// Stops at the first step that leaves nothing to go on with, and returns whether there was none.
/// `local` are the pods on this node.
pub async fn examine(peer: &Arc<Peer>, local: &BTreeSet<IpAddr>, steps: &mut Vec<Step>) -> bool {
    let addresses = match addresses(peer).await {
        Ok(addresses) => addresses,
        Err(step) => {
            steps.push(step);
            return false;
        }
    };
    let origin = &peer.backend.origin;
    steps.push(Step::ok(
        "endpoints",
        format!("{origin} at {}", list(&addresses)),
    ));

    let dialled = Dialled::try_all(peer, &addresses).await;
    if steps.push_mut(proxy(peer, &dialled)).verdict == StepVerdict::Fail {
        return false;
    }
    steps.push(tcp(peer, &dialled, local));
    if dialled.open.is_empty() {
        return false;
    }
    origin.scheme == Scheme::Http
        || steps.push_mut(tls(peer, &dialled.open).await).verdict != StepVerdict::Fail
}

async fn addresses(peer: &Peer) -> Result<Vec<Address>, Step> {
    let problem = match timeout(4 * STEP_TIMEOUT, peer.addresses(Freshness::Routine)).await {
        Ok(Ok(addresses)) => return Ok(addresses),
        Ok(Err(error)) => error.problem,
        Err(_) => peer.lookup_timed_out().problem,
    };
    let (name, remedy) = match (&peer.backend.addresses, &peer.proxy) {
        (Addresses::Missing(_), _) => (
            "endpoints",
            "check the Service, its selector and the registry's pods",
        ),
        (_, Some(_)) => ("proxy", "check the proxy's URL"),
        (_, None) => (
            "endpoints",
            "check the name; for one that only cluster DNS knows, use a `service` route",
        ),
    };
    Err(Step::fail_with(name, problem, remedy))
}

/// What came of dialling each address.
#[derive(Default)]
struct Dialled {
    open: Vec<Address>,
    silent: Vec<Address>,
    /// The first that matters. An address family that the node lacks does not, if another works.
    problem: Option<Problem>,
}

impl Dialled {
    async fn try_all(peer: &Peer, addresses: &[Address]) -> Self {
        let dial = |&address| timeout(STEP_TIMEOUT, upstream::dial(peer, address));
        let outcomes = join_all(addresses.iter().map(dial)).await;
        let mut dialled = Self::default();
        let mut errors = Vec::new();
        for (&address, outcome) in addresses.iter().zip(outcomes) {
            match outcome {
                Ok(Ok(_)) => dialled.open.push(address),
                Ok(Err(error)) => errors.push(error),
                Err(_) => dialled.silent.push(address),
            }
        }
        if !dialled.open.is_empty() {
            errors.retain(|error| error.kind != ErrorKind::Unroutable);
        }
        dialled.problem = errors.into_iter().next().map(|error| error.problem);
        dialled
    }
}

fn proxy(peer: &Peer, dialled: &Dialled) -> Step {
    let Some(proxy) = &peer.proxy else {
        return Step::ok("proxy", "none applies");
    };
    let proxy = proxy.origin.host_and_port();
    if !dialled.open.is_empty() {
        return Step::ok("proxy", format!("through {proxy}"));
    }
    let silence = || Problem::caused_by(format!("the proxy {proxy} does not answer"));
    let problem = dialled.problem.clone().unwrap_or_else(silence);
    Step::fail_with(
        "proxy",
        problem,
        "check the proxy's URL, or add the host to NO_PROXY",
    )
}

fn tcp(
    peer: &Peer,
    Dialled {
        open,
        silent,
        problem,
    }: &Dialled,
    local: &BTreeSet<IpAddr>,
) -> Step {
    let is_local = |address: &Address| local.contains(&address.dial.ip());
    let only_remote_are_silent = open.iter().all(is_local) && !silent.iter().any(is_local);
    if let Some(problem) = problem {
        Step::fail_with(
            "TCP",
            problem.clone(),
            "check that the registry runs, and on this port",
        )
    } else if silent.is_empty() {
        Step::ok("TCP", format!("connected to {}", list(open)))
    } else if only_remote_are_silent && peer.backend.service.is_some() {
        Step::fail(
            "TCP",
            format!(
                "only the endpoints on other nodes time out: {}",
                list(silent)
            ),
            "a NetworkPolicy probably shuts the nodes out; admit them, as the chart's `networkPolicy` does",
        )
    } else {
        Step::fail(
            "TCP",
            format!("{} timed out", list(silent)),
            "check firewalls and routes, and whether a proxy is needed",
        )
    }
}

fn list(addresses: &[Address]) -> String {
    let names: Vec<_> = addresses.iter().map(ToString::to_string).collect();
    names.join(", ")
}

/// Tries every endpoint, since replicas may differ in the middle of a rotation.
async fn tls(peer: &Arc<Peer>, addresses: &[Address]) -> Step {
    let connect = |&address| {
        timeout(
            STEP_TIMEOUT,
            upstream::connect(Pool::default(), peer.clone(), address),
        )
    };
    let mut certificates = Vec::new();
    for outcome in join_all(addresses.iter().map(connect)).await {
        match outcome {
            Ok(Ok(connection)) => certificates.extend(connection.certificate()),
            Ok(Err(error)) => {
                return Step::fail_with("TLS", error.problem, "check that this port serves TLS");
            }
            Err(_) => {
                let remedy = "check that this port serves TLS, and the path's MTU";
                return Step::fail("TLS", "the handshake timed out", remedy);
            }
        }
    }
    let Some(first) = certificates
        .iter()
        .min_by_key(|certificate| certificate.not_after)
    else {
        return Step::ok("TLS", "verified");
    };
    let facts = format!(
        "issued by \"{}\" for {}, valid until {}",
        first.issuer,
        first.names.join(", "),
        clock::timestamp(first.not_after)
    );
    if first.not_after - clock::now() < EXPIRY_NOTICE {
        Step::warn("TLS", facts, "renew it soon")
    } else {
        Step::ok("TLS", facts)
    }
}
