//! The way from towline to a route's registry, with the code that pulls use.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use futures_util::future::join_all;
use tokio::time::{Instant, timeout};

use super::{PATIENCE, Step, Verdict};
use crate::{
    route::{Addresses, Scheme},
    text,
    upstream::{Call, Peer, Pool, Request},
};

const EXPIRY_NOTICE: i64 = 14 * 24 * 60 * 60;

/// Stops at the first step that leaves nothing to go on with. `local` are the pods on this node.
pub async fn examine(peer: &Peer, local: &BTreeSet<IpAddr>, steps: &mut Vec<Step>) {
    let origin = &peer.backend.origin;
    let found = timeout(4 * PATIENCE, peer.addresses())
        .await
        .map_err(|_| format!("cannot resolve {}: DNS does not answer", origin.host));
    let addresses: Vec<_> = match found.and_then(|found| found.map_err(|error| error.to_string())) {
        Ok(Some(addresses)) => addresses.into_iter().map(Some).collect(),
        Ok(None) => vec![None],
        Err(problem) if peer.backend.addresses == Addresses::Resolve => {
            return steps.push(Step::fail(
                "endpoints",
                problem,
                "check the name; for one that only cluster DNS knows, use a `service` route",
            ));
        }
        Err(problem) => {
            return steps.push(Step::fail(
                "endpoints",
                problem,
                "check the Service, its selector and the registry's pods",
            ));
        }
    };
    steps.push(Step::ok(
        "endpoints",
        format!("{origin} at {}", list(&addresses)),
    ));

    let outcomes = join_all(
        addresses
            .iter()
            .map(|&address| peer.probe_tcp(address, PATIENCE)),
    )
    .await;
    let with = |wanted: fn(&Option<Result<(), _>>) -> bool| -> Vec<_> {
        addresses
            .iter()
            .zip(&outcomes)
            .filter(|(_, outcome)| wanted(outcome))
            .map(|(address, _)| *address)
            .collect()
    };
    let (open, silent) = (
        with(|outcome| matches!(outcome, Some(Ok(())))),
        with(Option::is_none),
    );
    let mut errors = outcomes
        .iter()
        .flatten()
        .filter_map(|outcome| outcome.as_ref().err());
    let error = errors
        .find(|error| !error.unroutable || open.is_empty())
        .map(ToString::to_string);
    match (&peer.proxy, open.is_empty()) {
        (None, _) => steps.push(Step::ok("proxy", "none applies")),
        (Some(proxy), false) => {
            steps.push(Step::ok(
                "proxy",
                format!("through {}", proxy.origin.host_and_port()),
            ));
        }
        (Some(proxy), true) => {
            let problem = error.unwrap_or_else(|| {
                format!("the proxy {} does not answer", proxy.origin.host_and_port())
            });
            return steps.push(Step::fail(
                "proxy",
                problem,
                "check the proxy's URL, or add the host to NO_PROXY",
            ));
        }
    }

    let is_local =
        |address: &Option<SocketAddr>| address.is_some_and(|address| local.contains(&address.ip()));
    let only_remote = addresses
        .iter()
        .all(|address| is_local(address) != silent.contains(address));
    steps.push(match error {
        Some(problem) => Step::fail("TCP", problem, "check that the registry runs, and on this port"),
        None if silent.is_empty() => Step::ok("TCP", format!("connected to {}", list(&open))),
        None if only_remote && peer.backend.addresses != Addresses::Resolve => Step::fail(
            "TCP",
            format!("only the endpoints on other nodes time out: {}", list(&silent)),
            "a NetworkPolicy probably shuts the nodes out; admit them, as the chart's `networkPolicy` does",
        ),
        None => Step::fail("TCP", format!("{} timed out", list(&silent)), "check firewalls and routes, and whether a proxy is needed"),
    });

    if !open.is_empty()
        && (origin.scheme == Scheme::Http
            || steps.push_mut(tls(peer, &open).await).verdict != Verdict::Fail)
    {
        steps.push(ping(peer).await);
    }
}

fn list(addresses: &[Option<SocketAddr>]) -> String {
    let name = |address: &Option<SocketAddr>| {
        address.map_or_else(
            || "what the proxy resolves".into(),
            |address| address.to_string(),
        )
    };
    addresses.iter().map(name).collect::<Vec<_>>().join(", ")
}

/// Tries every endpoint, since replicas may differ in the middle of a rotation.
async fn tls(peer: &Peer, addresses: &[Option<SocketAddr>]) -> Step {
    let mut certificates = Vec::new();
    for outcome in join_all(
        addresses
            .iter()
            .map(|&address| timeout(PATIENCE, peer.probe_tls(address))),
    )
    .await
    {
        match outcome {
            Ok(Ok(certificate)) => certificates.extend(certificate),
            Ok(Err(error)) => {
                return Step::fail("TLS", error.to_string(), "check that this port serves TLS");
            }
            Err(_) => {
                return Step::fail(
                    "TLS",
                    "the handshake timed out",
                    "check that this port serves TLS, and the path's MTU",
                );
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
        text::timestamp(first.not_after)
    );
    if first.not_after - text::now() < EXPIRY_NOTICE {
        Step::bad(Verdict::Warn, "TLS", facts, "renew it soon")
    } else {
        Step::ok("TLS", facts)
    }
}

async fn ping(peer: &Peer) -> Step {
    let request = Request {
        target: "/v2/".into(),
        ..Request::default()
    };
    let (pool, deadline) = (Pool::default(), Instant::now() + 2 * PATIENCE);
    let call = Call {
        pool: &pool,
        peer,
        request: &request,
        pin: None,
        deadline,
        retries: &<_>::default(),
    };
    match call.send(None).await.map(|response| response.status) {
        Ok(status) if matches!(status.as_u16(), 200 | 401) => {
            Step::ok("/v2/", format!("answers {status}"))
        }
        Ok(status) if status == 400 && peer.backend.origin.scheme == Scheme::Http => Step::fail(
            "/v2/",
            format!("answers {status} to plain HTTP"),
            "it probably wants TLS: use https://, or give `tls`",
        ),
        Ok(status) if status.is_server_error() => Step::fail(
            "/v2/",
            format!("answers {status}"),
            "see the registry's log",
        ),
        Ok(status) => Step::fail(
            "/v2/",
            format!("answers {status}, which no registry does"),
            "check the host and port",
        ),
        Err(error) => Step::fail("/v2/", error.to_string(), "see the registry's log"),
    }
}
