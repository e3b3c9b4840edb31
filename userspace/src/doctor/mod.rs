//! `towline doctor`: checks each step of a pull's path on this node. doctor attaches no eBPF
//! program and writes no file.

mod loopback;
mod merge;
mod node;
mod reach;
mod registry;
mod step;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use futures_util::{StreamExt, stream};
pub use merge::{Finding, Report, blame_dead_nodes, group};
use node::Node;
use step::STEP_TIMEOUT;
pub use step::{Step, StepVerdict, has_failed};

use crate::{
    admin,
    daemon::{
        Inputs, Settings,
        takeover::{Probe, Takeover},
    },
    discovery::{Catalog, DesiredRoute, Discovery},
    forward::{RouteSnapshot, RouteState},
    metrics::Metrics,
    redirect,
    status::{Health, RouteStatus, Status},
};

/// How many routes are examined at a time. Their timeouts then overlap, which keeps the run short,
/// while a node with thousands of routes does not open connections for all of them at once.
const MAX_CONCURRENT_ROUTES: usize = 16;

/// What doctor knows of one port: from its own configuration, from the daemon, or from both.
#[derive(Default)]
struct RouteToExamine<'a> {
    /// doctor's own instance of the route, if doctor's flags or config file define one.
    route_state: Option<Arc<RouteState>>,
    /// The daemon's status of the route, if the daemon serves this port.
    daemon_status: Option<&'a RouteStatus>,
}

/// Examines the node, the daemon and each route. Hands each step to `report` as soon as it is
/// known.
pub async fn examine(
    settings: Settings,
    admin: &admin::Address,
    mut report: impl FnMut(Step),
) -> anyhow::Result<()> {
    let Inputs {
        checked,
        network,
        error,
        ..
    } = Inputs::read(&settings.sources)?;
    if let Some(error) = error {
        report(Step::fail("config", error.to_string(), "fix the file"));
    }
    let daemon = admin.status().await.ok();
    let node = node::examine(&settings, daemon.as_ref(), &mut report);
    describe_daemon(daemon.as_ref(), &mut report);

    let has_ebpf = daemon
        .as_ref()
        .map_or(settings.redirect != redirect::Choice::Bind, |status| {
            status.redirect == "ebpf"
        });
    let mut catalog = discover(Discovery::start(checked.config, has_ebpf)).await;
    let changes = catalog.take_changes().into_iter();
    let desired: Vec<DesiredRoute> = changes.filter_map(|(_, desired)| desired).collect();
    describe_discovery(&mut catalog, &desired, &mut report);
    let local_endpoints = catalog.endpoints_on_this_node();

    // The daemon's routes count too. Where doctor has no configuration for one, it still tries that
    // route as a client would.
    let mut routes: BTreeMap<u16, RouteToExamine> = BTreeMap::new();
    for route in daemon.iter().flat_map(|status| &status.routes) {
        routes.entry(route.port).or_default().daemon_status = Some(route);
    }
    let metrics = Metrics::new("doctor");
    for desired in desired {
        let (port, mut takeover) = (desired.route.port, Takeover::TAKEN);
        if let Some((probe, shared)) =
            Probe::new(&desired, &checked.trust, &network).zip(desired.shared.as_ref())
        {
            takeover = Takeover::Undecided.after(probe.run().await, port, shared);
        }
        if let Takeover::LeftAlone(warning) = takeover {
            // A runtime that needs node trust cannot use the port's owner.
            let verdict = if settings.node_trust_dir.is_some() {
                StepVerdict::Fail
            } else {
                StepVerdict::Warn
            };
            if let Some(warning) = warning {
                report(Step::new(verdict, "discovery", warning));
            }
            continue;
        }
        if matches!(takeover, Takeover::TakenUntil(_)) {
            // This node may not be meant to have the server, so its absence matters only if pulls fail.
            routes.retain(|&other, route| {
                other != port
                    || route
                        .daemon_status
                        .is_some_and(|status| status.health == Health::Failing)
            });
            continue;
        }
        let mut route = takeover.route(&desired);
        // doctor has to report within seconds, so it does not wait as long as a pull would.
        route.policy.hold_timeout = 2 * STEP_TIMEOUT;
        route.policy.answer_timeout = Some(4 * STEP_TIMEOUT);
        let snapshot = RouteSnapshot::new(&route, None, &checked.trust, &network);
        let route_state = RouteState::new(snapshot, metrics.route(port));
        routes.entry(port).or_default().route_state = Some(route_state);
    }
    if routes.is_empty() {
        let remedy = "give the flags of `towline run`, or wait for a NodePort to appear";
        report(Step::warn("routes", "there are none yet", remedy));
    }

    let examine = |(port, route)| examine_route(port, route, &node, &local_endpoints, admin);
    let mut results = stream::iter(routes)
        .map(examine)
        .buffered(MAX_CONCURRENT_ROUTES);
    while let Some(steps) = results.next().await {
        steps.into_iter().for_each(&mut report);
    }
    Ok(())
}

async fn examine_route(
    port: u16,
    RouteToExamine {
        route_state,
        daemon_status,
    }: RouteToExamine<'_>,
    node: &Node,
    local_endpoints: &BTreeSet<IpAddr>,
    admin: &admin::Address,
) -> Vec<Step> {
    let ping_path = format!(
        "{}/v2/",
        daemon_status.map_or("", |route| &route.path_prefix)
    );
    let mut steps = vec![loopback::without_towline(port, node, daemon_status.is_some()).await];
    if let Some(route_state) = route_state
        && reach::examine(
            &route_state.snapshot().registry,
            local_endpoints,
            &mut steps,
        )
        .await
    {
        registry::examine(route_state, &ping_path, &mut steps).await;
    }
    if node.reaches_daemon && daemon_status.is_some() && !has_failed(&steps) {
        steps.push(loopback::through_towline(port, &ping_path).await);
    }
    if daemon_status.is_some_and(|route| route.health == Health::Failing) && !has_failed(&steps) {
        steps.extend(recent_pulls(port, admin).await);
    }
    for step in &mut steps {
        step.route = Some(port);
    }
    steps
}

/// Reports a failure that real pulls meet and doctor's requests do not. The daemon's status is
/// fetched again, since doctor's successful requests have cleared any failure to reach the
/// registry.
async fn recent_pulls(port: u16, admin: &admin::Address) -> Option<Step> {
    let mut routes = admin.status().await.ok()?.routes.into_iter();
    let route = routes.find(|route| route.port == port && route.health == Health::Failing)?;
    let error = route.last_error?;
    let when = format!("none has succeeded since one failed at {}:", error.time);
    let problem = error.details.prefixed(when);
    Some(Step::fail_with("pulls", problem, "see the daemon's log"))
}

fn describe_daemon(daemon: Option<&Status>, report: &mut impl FnMut(Step)) {
    let Some(status) = daemon else {
        let remedy = "start `towline run`, or give --admin-listen";
        return report(Step::warn(
            "daemon",
            "none answers on the admin address",
            remedy,
        ));
    };
    report(
        if let Some(reason) = status.waiting_for_details.first().cloned() {
            let problem = reason.prefixed("not ready, waiting for");
            Step::fail_with("daemon", problem, "see the steps below")
        } else {
            let Status {
                version, redirect, ..
            } = status;
            Step::ok(
                "daemon",
                format!("towline {version} is ready, with redirect {redirect}"),
            )
        },
    );
    for warning in status
        .warning_details
        .iter()
        .cloned()
        .chain(status.fips_problem())
    {
        report(Step::new(
            StepVerdict::Warn,
            "daemon",
            warning.or_remedy("see its log"),
        ));
    }
}

fn describe_discovery(
    catalog: &mut Catalog,
    desired: &[DesiredRoute],
    report: &mut impl FnMut(Step),
) {
    let summary = catalog.take_summary().unwrap_or_default();
    for problem in summary.unlisted.values() {
        let remedy = "check the API server, and grant what it refuses";
        report(Step::fail_with("discovery", problem.clone(), remedy));
    }
    let route_warnings = desired.iter().flat_map(|desired| &desired.warnings);
    for warning in summary.warnings.iter().chain(route_warnings) {
        if !summary.unlisted.values().any(|known| known == warning) {
            let problem = warning.clone().or_remedy("check the Service");
            report(Step::new(StepVerdict::Warn, "discovery", problem));
        }
    }
}

/// Runs discovery until each namespace has been listed or has failed, or else until a timeout.
async fn discover(mut discovery: Discovery) -> Catalog {
    let settled = async {
        while discovery.catalog.is_pending() {
            discovery.apply_events().await;
        }
    };
    let _ = tokio::time::timeout(4 * STEP_TIMEOUT, settled).await;
    discovery.catalog
}
