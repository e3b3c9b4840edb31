//! `towline doctor`: follows a pull's path, step by step. It attaches nothing and writes nothing.

mod loopback;
mod node;
mod upstream;

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Serialize;

use crate::{
    admin,
    daemon::{Inputs, Settings},
    discovery::{Desired, Discovery},
    status::Status,
    text,
    upstream::Peer,
};

/// How long one step may wait for an answer.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Pulls can work, but someone should know.
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Step {
    pub route: Option<u16>,
    #[serde(rename = "step")]
    pub name: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Step {
    fn ok(step: &'static str, detail: impl AsRef<str>) -> Self {
        Self {
            route: None,
            name: step,
            verdict: Verdict::Ok,
            detail: text::one_line(detail.as_ref()),
            remedy: None,
        }
    }

    /// towline's errors end in their remedy, after a semicolon. `otherwise` is for those that don't.
    fn bad(
        verdict: Verdict,
        step: &'static str,
        problem: impl AsRef<str>,
        otherwise: &str,
    ) -> Self {
        let (detail, remedy) = problem
            .as_ref()
            .split_once("; ")
            .unwrap_or((problem.as_ref(), otherwise));
        Self {
            verdict,
            remedy: Some(text::one_line(remedy)),
            ..Self::ok(step, detail)
        }
    }

    fn fail(step: &'static str, problem: impl AsRef<str>, otherwise: &str) -> Self {
        Self::bad(Verdict::Fail, step, problem, otherwise)
    }
}

/// Hands each step to `report` as soon as it is known.
pub async fn examine(
    settings: Settings,
    admin: &admin::Address,
    mut report: impl FnMut(Step),
) -> anyhow::Result<()> {
    let Inputs {
        checked,
        mut trust,
        network,
    } = Inputs::read(&settings.sources)?;
    let daemon = admin.status().ok();
    let node = node::examine(&settings, daemon.as_ref(), &mut report);
    describe_daemon(daemon.as_ref())
        .into_iter()
        .for_each(&mut report);

    let desired = discover(Discovery::start(settings.sources, checked)).await;
    for problem in &desired.unsynced {
        let cause = problem
            .split_once(": ")
            .map_or(problem.as_str(), |(_, cause)| cause);
        report(Step::fail(
            "discovery",
            cause,
            "check the API server, and grant what it refuses",
        ));
    }
    for warning in desired.warnings.iter().filter(|warning| {
        !desired
            .unsynced
            .iter()
            .any(|known| known.ends_with(*warning))
    }) {
        report(Step::bad(
            Verdict::Warn,
            "discovery",
            warning,
            "check the Service",
        ));
    }

    // Without routes of its own, doctor still tries the daemon's from the outside.
    let served: Vec<_> = daemon
        .iter()
        .flat_map(|status| &status.routes)
        .map(|route| route.port)
        .collect();
    let mut routes: std::collections::BTreeMap<_, _> =
        served.iter().map(|&port| (port, None)).collect();
    for (port, route) in &desired.routes {
        let trust = trust.get(&route.registry.tls.files)?;
        let peer = Peer::new(
            route.registry.clone(),
            trust,
            &route.policy.proxy,
            <_>::default(),
            network.clone(),
        );
        routes.insert(*port, Some(peer));
    }
    if routes.is_empty() {
        report(Step::bad(
            Verdict::Warn,
            "routes",
            "there are none yet",
            "give the flags of `towline run`, or wait for a NodePort to appear",
        ));
    }
    let (node, local, served) = (&node, &desired.local, &served);
    let examine = |(port, peer): (u16, Option<Peer>)| async move {
        let mut steps = vec![loopback::untouched(port, node, served.contains(&port)).await];
        if let Some(peer) = peer {
            upstream::examine(&peer, local, &mut steps).await;
        }
        if node.redirects_us
            && served.contains(&port)
            && steps.iter().all(|step| step.verdict != Verdict::Fail)
        {
            steps.push(loopback::through_towline(port).await);
        }
        stream::iter(steps.into_iter().map(move |step| Step {
            route: Some(port),
            ..step
        }))
    };
    stream::iter(routes)
        .map(examine)
        .buffered(16)
        .flatten()
        .for_each(|step| {
            report(step);
            std::future::ready(())
        })
        .await;
    Ok(())
}

fn describe_daemon(daemon: Option<&Status>) -> Vec<Step> {
    let Some(status) = daemon else {
        return vec![Step::bad(
            Verdict::Warn,
            "daemon",
            "none answers on the admin address",
            "start `towline run`, or give --admin-listen",
        )];
    };
    let state = match status.waiting_for.first() {
        Some(reason) => Step::fail(
            "daemon",
            format!("not ready, waiting for {reason}"),
            "see the steps below",
        ),
        None => Step::ok(
            "daemon",
            format!(
                "towline {} is ready, with redirect {}",
                status.version, status.redirect
            ),
        ),
    };
    let warnings = status
        .warnings
        .iter()
        .map(|warning| Step::bad(Verdict::Warn, "daemon", warning, "see its log"));
    std::iter::once(state).chain(warnings).collect()
}

/// The routes, once each namespace has been listed or has failed to be.
async fn discover(discovery: Discovery) -> Desired {
    let settled = async {
        while discovery.is_pending() {
            discovery.changed().await;
        }
    };
    let _ = tokio::time::timeout(4 * PATIENCE, settled).await;
    discovery.desired()
}
