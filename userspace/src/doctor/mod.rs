//! `towline doctor`: follows a pull's path, step by step. It attaches nothing and writes nothing.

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
pub use merge::{Finding, Report, group};
use node::Node;
use step::STEP_TIMEOUT;
pub use step::{Step, StepVerdict, has_failed};

use crate::{
    admin,
    daemon::{Inputs, Settings},
    discovery::{Catalog, DesiredRoute, Discovery},
    forward::{RouteSnapshot, RouteState},
    metrics::Metrics,
    status::{Health, RouteStatus, Status},
};

/// How many routes are examined at a time.
const AT_ONCE: usize = 16;

/// What is known of one port.
#[derive(Default)]
struct Subject<'a> {
    /// If doctor's own flags give it a route.
    route_state: Option<Arc<RouteState>>,
    /// If the daemon serves it.
    served: Option<&'a RouteStatus>,
}

/// Hands each step to `report` as soon as it is known.
pub async fn examine(
    settings: Settings,
    admin: &admin::Address,
    mut report: impl FnMut(Step),
) -> anyhow::Result<()> {
    let Inputs {
        checked, network, ..
    } = Inputs::read(&settings.sources)?;
    let daemon = admin.status().await.ok();
    let node = node::examine(&settings, daemon.as_ref(), &mut report);
    describe_daemon(daemon.as_ref(), &mut report);

    let mut catalog = discover(Discovery::start(checked.config)).await;
    let changes = catalog.take_changes().into_iter();
    let desired: Vec<DesiredRoute> = changes.filter_map(|(_, desired)| desired).collect();
    describe_discovery(&mut catalog, &desired, &mut report);
    let local = catalog.endpoints_on_this_node();

    // Without routes of its own, doctor still tries the daemon's from the outside.
    let mut subjects: BTreeMap<u16, Subject> = BTreeMap::new();
    for route in daemon.iter().flat_map(|status| &status.routes) {
        subjects.entry(route.port).or_default().served = Some(route);
    }
    let metrics = Metrics::new("doctor");
    for DesiredRoute { mut route, .. } in desired {
        let port = route.port;
        route.policy.hold_timeout = 2 * STEP_TIMEOUT;
        route.policy.answer_timeout = Some(4 * STEP_TIMEOUT);
        let snapshot = RouteSnapshot::new(&route, None, &checked.trust, &network);
        let route_state = RouteState::new(snapshot, metrics.route(port));
        subjects.entry(port).or_default().route_state = Some(route_state);
    }
    if subjects.is_empty() {
        let remedy = "give the flags of `towline run`, or wait for a NodePort to appear";
        report(Step::warn("routes", "there are none yet", remedy));
    }

    let examine = |(port, subject)| examine_route(port, subject, &node, &local, admin);
    let mut routes = stream::iter(subjects).map(examine).buffered(AT_ONCE);
    while let Some(steps) = routes.next().await {
        steps.into_iter().for_each(&mut report);
    }
    Ok(())
}

async fn examine_route(
    port: u16,
    Subject {
        route_state,
        served,
    }: Subject<'_>,
    node: &Node,
    local: &BTreeSet<IpAddr>,
    admin: &admin::Address,
) -> Vec<Step> {
    let ping_path = format!("{}/v2/", served.map_or("", |route| &route.path_prefix));
    let mut steps = vec![loopback::untouched(port, node, served.is_some()).await];
    if let Some(route_state) = route_state
        && reach::examine(&route_state.snapshot().registry, local, &mut steps).await
    {
        registry::examine(route_state, &ping_path, &mut steps).await;
    }
    if node.redirects_us && served.is_some() && !has_failed(&steps) {
        steps.push(loopback::through_towline(port, &ping_path).await);
    }
    if served.is_some_and(|route| route.health == Health::Failing) && !has_failed(&steps) {
        steps.extend(recent_pulls(port, admin).await);
    }
    for step in &mut steps {
        step.route = Some(port);
    }
    steps
}

/// A fault that only real pulls meet. The daemon is asked anew, since doctor's own requests have
/// ended any failure to reach the registry.
async fn recent_pulls(port: u16, admin: &admin::Address) -> Option<Step> {
    let mut routes = admin.status().await.ok()?.routes.into_iter();
    let route = routes.find(|route| route.port == port && route.health == Health::Failing)?;
    let error = route.last_error?;
    let when = format!("none has succeeded since one failed at {}:", error.time);
    let problem = error.problem().prefixed(when);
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
        if let Some(reason) = status.reasons_to_wait().into_iter().next() {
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
    for warning in status.problems_to_know() {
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
    let of_routes = desired.iter().flat_map(|desired| &desired.warnings);
    for warning in summary.warnings.iter().chain(of_routes) {
        if !summary.unlisted.values().any(|known| known == warning) {
            let problem = warning.clone().or_remedy("check the Service");
            report(Step::new(StepVerdict::Warn, "discovery", problem));
        }
    }
}

/// The routes, once each namespace has been listed or has failed to be.
async fn discover(mut discovery: Discovery) -> Catalog {
    let settled = async {
        while discovery.catalog.is_pending() {
            discovery.learn().await;
        }
    };
    let _ = tokio::time::timeout(4 * STEP_TIMEOUT, settled).await;
    discovery.catalog
}
