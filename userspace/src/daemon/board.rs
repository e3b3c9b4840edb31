//! What the control loop publishes, and the probes, `/status` and `/metrics` are answered from.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::route_report::RouteReport;
use crate::{
    admin,
    metrics::Metrics,
    problem::Problem,
    redirect::{Counters, Redirect},
    status::Status,
    sys, text,
};

/// A control loop that has posted nothing for this long is stuck.
const STUCK: Duration = Duration::from_secs(60);

pub struct StatusBoard {
    redirect: &'static str,
    counters: Option<Counters>,
    metrics: Arc<Metrics>,
    posted: Mutex<Posted>,
}

#[derive(Default)]
struct Posted {
    phase: Phase,
    routes: BTreeMap<u16, RouteReport>,
    /// The ports whose notices have a problem.
    not_serving: BTreeSet<u16>,
    /// By who reports them.
    warnings: BTreeMap<&'static str, BTreeSet<Problem>>,
    cgroups: Vec<String>,
    attach_error: Option<Problem>,
    shortage: Option<Problem>,
    /// When that was last looked at, which the control loop does each second.
    looked_at: Option<Instant>,
    node_expiry: Option<i64>,
    was_ready: bool,
}

#[derive(Default)]
enum Phase {
    #[default]
    Starting,
    /// Waiting for these first lists, without which routes are missing.
    Listing(Vec<Problem>),
    Running,
    Draining,
}

impl StatusBoard {
    pub fn new(redirect: &mut Redirect, metrics: Arc<Metrics>) -> Self {
        let board = Self {
            redirect: redirect.name(),
            counters: redirect.ebpf().map(|ebpf| ebpf.maps.counters.clone()),
            metrics,
            posted: Mutex::default(),
        };
        match redirect {
            Redirect::Ebpf(ebpf) => board.set_cgroups(ebpf.cgroups(), None),
            Redirect::Bind { fallback } => board.warn("redirect", fallback.clone()),
        }
        board
    }

    pub fn post(&self, report: RouteReport) {
        let port = report.desired.route.port;
        let mut posted = self.posted.lock();
        let old = posted
            .routes
            .get(&port)
            .map_or(&[][..], |old| &old.warnings);
        report
            .warnings
            .iter()
            .filter(|new| !old.contains(new))
            .for_each(log);
        if report.problem.is_some() {
            posted.not_serving.insert(port);
        } else {
            posted.not_serving.remove(&port);
        }
        posted.routes.insert(port, report);
    }

    pub fn remove(&self, port: u16) {
        let mut posted = self.posted.lock();
        posted.routes.remove(&port);
        posted.not_serving.remove(&port);
    }

    /// Replaces one reporter's warnings, and logs those that are new.
    pub fn warn(&self, reporter: &'static str, warnings: impl IntoIterator<Item = Problem>) {
        let new = BTreeSet::from_iter(warnings);
        let mut posted = self.posted.lock();
        let old = posted.warnings.entry(reporter).or_default();
        new.difference(old).for_each(log);
        *old = new;
    }

    /// A namespace that is added later does not take readiness away, unless a route waits for it.
    pub fn set_unlisted(&self, namespaces: BTreeMap<String, Problem>) {
        let reason = |(name, why): (String, Problem)| {
            why.prefixed(format_args!("the first list of the namespace {name}:"))
        };
        let phase = &mut self.posted.lock().phase;
        match phase {
            Phase::Running | Phase::Draining => {}
            _ if namespaces.is_empty() => *phase = Phase::Running,
            _ => *phase = Phase::Listing(namespaces.into_iter().map(reason).collect()),
        }
    }

    pub fn set_draining(&self) {
        let mut posted = self.posted.lock();
        posted.phase = Phase::Draining;
        posted.cgroups.clear();
    }

    pub fn set_cgroups<'a>(
        &self,
        attached: impl Iterator<Item = &'a PathBuf>,
        error: Option<Problem>,
    ) {
        self.warn("attach", error.clone());
        let mut posted = self.posted.lock();
        posted.cgroups = attached.map(|path| path.display().to_string()).collect();
        posted.attach_error = error;
    }

    /// Posts whether connections are being refused for lack of descriptors.
    pub fn set_shortage(&self, shortage: Option<Problem>) {
        self.warn("descriptors", shortage.clone());
        let mut posted = self.posted.lock();
        (posted.shortage, posted.looked_at) = (shortage, Some(Instant::now()));
    }

    pub fn set_node_expiry(&self, time: i64) {
        self.posted.lock().node_expiry = Some(time);
    }

    /// Logs the first time that the daemon is ready.
    pub fn announce_when_ready(&self) {
        let mut posted = self.posted.lock();
        if !posted.was_ready && posted.not_serving.is_empty() && posted.waiting_for().is_empty() {
            posted.was_ready = true;
            sys::trim_heap();
            tracing::info!("ready");
        }
    }

    pub async fn no_requests_in_flight(&self) {
        let is_busy = |report: &RouteReport| report.route_state.metrics.in_flight.get() > 0;
        // A pull has none for a moment between two layers.
        let mut quiet_looks = 0;
        while quiet_looks < 10 {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let is_any_busy = self.posted.lock().routes.values().any(is_busy);
            quiet_looks = if is_any_busy { 0 } else { quiet_looks + 1 };
        }
    }
}

fn log(warning: &Problem) {
    tracing::warn!("{}", text::one_line(&warning.to_string()));
}

impl Posted {
    /// What keeps this instance from being ready. No registry has to be up.
    fn waiting_for(&self) -> Vec<Problem> {
        let mut reasons = match &self.phase {
            Phase::Starting => vec![Problem::caused_by("the routes")],
            Phase::Listing(reasons) => reasons.clone(),
            Phase::Running => Vec::new(),
            Phase::Draining => {
                return vec![Problem::caused_by(
                    "pulls in flight to finish, to shut down",
                )];
            }
        };
        reasons.extend(self.attach_error.clone());
        reasons.extend(
            self.shortage
                .clone()
                .map(|problem| problem.prefixed("descriptors:")),
        );
        reasons.extend(self.not_serving.iter().filter_map(|port| {
            let problem = self.routes.get(port)?.problem.clone()?;
            Some(problem.prefixed(format_args!("route {port}:")))
        }));
        reasons
    }
}

fn messages(problems: &[Problem]) -> Vec<String> {
    problems.iter().map(ToString::to_string).collect()
}

impl admin::Subject for StatusBoard {
    fn is_alive(&self) -> bool {
        self.posted
            .lock()
            .looked_at
            .is_none_or(|time| time.elapsed() < STUCK)
    }

    fn waiting_for(&self) -> Vec<String> {
        messages(&self.posted.lock().waiting_for())
    }

    fn status(&self) -> Status {
        // Held throughout, so that no series of a route comes back after it has been retired.
        let posted = self.posted.lock();
        let waiting_for = posted.waiting_for();
        let of_routes: BTreeSet<_> = posted
            .routes
            .values()
            .flat_map(|report| &report.warnings)
            .collect();
        let warnings: Vec<_> = posted
            .warnings
            .values()
            .flatten()
            .chain(of_routes)
            .cloned()
            .collect();
        let route =
            |report: &RouteReport| report.status(self.counters.as_ref(), posted.node_expiry);
        self.metrics.ready.set(waiting_for.is_empty().into());
        self.metrics
            .warnings
            .set(warnings.len().try_into().unwrap_or(i64::MAX));
        Status {
            version: crate::VERSION.into(),
            cgroups: posted.cgroups.clone(),
            redirect: self.redirect.into(),
            ready: waiting_for.is_empty(),
            waiting_for: messages(&waiting_for),
            warnings: messages(&warnings),
            waiting_for_details: waiting_for,
            warning_details: warnings,
            routes: posted.routes.values().map(route).collect(),
        }
    }
}
