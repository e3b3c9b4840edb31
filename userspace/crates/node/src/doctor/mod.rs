//! `towline doctor`: checks each step of a pull's path on this node. doctor attaches no eBPF
//! program and writes no file.

mod image;
mod loopback;
mod merge;
mod node;
mod reach;
mod registry;
mod timeout;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use futures_util::{StreamExt, stream};
pub use image::ImageToTry;
pub use merge::{Finding, blame_dead_nodes, group};
use node::Node;
use timeout::STEP_TIMEOUT;
use towline_base::{
    doctor_report::{Step, StepName, StepVerdict, has_failed},
    status::{HOW_ROUTES_APPEAR, Health, RouteStatus, Status},
};
use towline_proxy::forward::RouteState;

use crate::{
    admin,
    client::{OwnRoutes, RoutedImage, Way},
    daemon::{
        Inputs, Settings,
        takeover::{ComparisonResult, Takeover},
    },
    discovery::{Catalog, DesiredRoute},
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
    /// The image that doctor was given, if it is pulled through this port.
    image: Option<(RoutedImage, &'a ImageToTry)>,
}

/// Examines the node, the daemon, each route, and the `image` if there is one. Hands each step to
/// `report` as soon as it is known.
pub async fn examine(
    settings: Settings,
    admin: &admin::Address,
    image: Option<&ImageToTry>,
    mut report: impl FnMut(Step),
) -> anyhow::Result<()> {
    let inputs = Inputs::read(&settings.sources)?;
    if let Some(error) = &inputs.error {
        report(Step::fail(
            StepName::Config,
            error.to_string(),
            "fix the file",
        ));
    }
    let daemon = admin.status().await.ok();
    let node = node::examine(&settings, daemon.as_ref(), &mut report);
    describe_daemon(daemon.as_ref(), &mut report);

    let mut own_routes = OwnRoutes::discover(inputs, &settings, daemon.as_ref()).await;
    describe_discovery(&mut own_routes.catalog, &own_routes.desired, &mut report);
    let local_endpoints = own_routes.catalog.endpoints_on_this_node();

    // The daemon's routes count too. Where doctor has no configuration for one, it still tries that
    // route as a client would.
    let mut routes: BTreeMap<u16, RouteToExamine> = BTreeMap::new();
    for route in daemon.iter().flat_map(|status| &status.routes) {
        routes.entry(route.port).or_default().daemon_status = Some(route);
    }
    for desired in &own_routes.desired {
        let port = desired.route.port;
        let daemon_status = routes.get(&port).and_then(|route| route.daemon_status);
        let is_taken = daemon_status.is_some_and(|status| status.health != Health::Failing);
        let compared = own_routes.compare(desired, is_taken).await;
        let is_absent = matches!(
            compared,
            Some(ComparisonResult::NoOwner | ComparisonResult::Neither)
        );
        let takeover = compared.map_or(Takeover::TAKEN, |result| Takeover::Undecided.after(result));
        if let Some(problem) = takeover.left_alone() {
            // A runtime that needs node trust cannot use Zarf's pod.
            let pulls_work =
                matches!(takeover, Takeover::LeftToOwner(_)) && settings.node_trust_dir.is_none();
            let verdict = if pulls_work {
                StepVerdict::Warn
            } else {
                StepVerdict::Fail
            };
            report(Step::new(verdict, StepName::Discovery, problem.clone()));
            routes.remove(&port);
            continue;
        }
        if is_absent
            && desired
                .shared
                .as_ref()
                .is_some_and(|shared| !shared.is_on_every_node)
        {
            // This node may not be meant to have the server, so its absence matters only if pulls fail.
            routes.retain(|&other, route| {
                other != port
                    || route
                        .daemon_status
                        .is_some_and(|status| status.health == Health::Failing)
            });
            continue;
        }
        let mut route = takeover.route(desired);
        // doctor has to report within seconds, so it does not wait as long as a pull would.
        route.policy.hold_timeout = 2 * STEP_TIMEOUT;
        route.policy.answer_timeout = Some(4 * STEP_TIMEOUT);
        routes.entry(port).or_default().route_state = Some(own_routes.instantiate(&route));
    }
    if let Some(asked) = image {
        match RoutedImage::new(&asked.name, own_routes.ports(), daemon.as_ref()) {
            Ok(image) => {
                let port = image.address.port();
                routes.entry(port).or_default().image = Some((image, asked));
            }
            Err(problem) => report(Step::new(StepVerdict::Fail, StepName::Image, problem)),
        }
    }
    if routes.is_empty() {
        let remedy = if daemon.is_some() {
            HOW_ROUTES_APPEAR
        } else {
            "add --cluster, or give the flags of `towline run`"
        };
        report(Step::warn(StepName::Routes, "there are none yet", remedy));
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
        image,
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
    if let Some(route_state) = &route_state
        && reach::examine(
            &route_state.snapshot().registry,
            local_endpoints,
            &mut steps,
        )
        .await
    {
        registry::examine(route_state.clone(), &ping_path, &mut steps).await;
    }
    let is_served = node.reaches_daemon && daemon_status.is_some();
    if is_served && !has_failed(&steps) {
        steps.push(loopback::through_towline(port, &ping_path).await);
    }
    if let Some((image, asked)) = image.filter(|_| !has_failed(&steps)) {
        let way = if is_served { Way::Towline } else { Way::Direct };
        Box::pin(image::examine(&image, asked, way, route_state, &mut steps)).await;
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
    Some(Step::fail_with(
        StepName::Pulls,
        problem,
        "see the daemon's log",
    ))
}

fn describe_daemon(daemon: Option<&Status>, report: &mut impl FnMut(Step)) {
    let Some(status) = daemon else {
        let remedy = "add --cluster to check a cluster's nodes; or start `towline run`, or give --admin-listen";
        return report(Step::warn(
            StepName::Daemon,
            "none answers on this machine",
            remedy,
        ));
    };
    report(
        if let Some(reason) = status.waiting_for_details.first().cloned() {
            let problem = reason.prefixed("not ready, waiting for");
            Step::fail_with(StepName::Daemon, problem, "see the steps below")
        } else {
            let Status {
                version, redirect, ..
            } = status;
            Step::ok(
                StepName::Daemon,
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
            StepName::Daemon,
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
        report(Step::fail_with(
            StepName::Discovery,
            problem.clone(),
            remedy,
        ));
    }
    let route_warnings = desired.iter().flat_map(|desired| &desired.warnings);
    for warning in summary.warnings.iter().chain(route_warnings) {
        if !summary.unlisted.values().any(|known| known == warning) {
            let problem = warning.clone().or_remedy("check the Service");
            report(Step::new(StepVerdict::Warn, StepName::Discovery, problem));
        }
    }
}
