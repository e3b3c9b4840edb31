//! `towline install`: prepares a plan, and carries it out unless a signal comes.

use anyhow::{Context, Result};
use futures_util::future;
use tokio::signal::unix::{SignalKind, signal};
use towline_base::{progress::progress, sys};

use super::{
    namespace,
    plan::{draft::Plan, facts::Facts, manifests},
    prepare,
    settings::request::InstallRequest,
    state::Installation,
    steps::{
        cache_files::OldCache,
        change::{self, Failure, unless},
        judge::Expected,
        preflight,
    },
};
use crate::{
    cluster::{
        api::{Cluster, ConnectOptions},
        pods,
    },
    survey,
};

/// What an install that has succeeded leaves to print.
pub enum Outcome {
    /// The objects, as YAML.
    DryRun(String),
    /// With the preset for Zarf, the administrator may have a `next_step`.
    Installed { next_step: Option<&'static str> },
}

/// Installs or upgrades towline. If that fails or is interrupted, it is rolled back.
pub async fn install(connection: &ConnectOptions, request: &InstallRequest) -> Result<Outcome> {
    let cluster = namespace::connect(connection, request)
        .await
        .inspect_err(|_| {
            if request.is_dry_run {
                progress("note: --dry-run=client needs no cluster");
            }
        })?;
    install_in(&cluster, request, None)
        .await
        .map_err(|failure| failure.error)
}

/// Like [`install`], in the cluster's namespace. See [`Facts::inherited`].
pub(crate) async fn install_in(
    cluster: &Cluster,
    request: &InstallRequest,
    inherited: Option<Installation>,
) -> Result<Outcome, Failure> {
    let (facts, plan) = prepare::prepare(cluster, request, inherited).await?;
    if request.is_dry_run {
        return Ok(Outcome::DryRun(prepare::dry_run(&facts, &plan, request)?));
    }
    let mut objects = manifests::to_send(&plan.manifests.all(), &facts.installation.live);
    objects.push(plan.state.to_secret(&cluster.namespace, None));
    preflight::permissions(cluster, &objects).await?;

    let planned = &plan.manifests.daemon_sets;
    let (own, others) = (
        facts.snapshot.installed_in(&cluster.namespace),
        facts.snapshot.daemon_sets.iter(),
    );
    let staying = others
        .filter(|set| !own.contains(set))
        .chain(planned.iter().map(|planned| &planned.set));
    let old_cache = OldCache::find(&own, staying);
    if old_cache.is_some() && !request.force {
        OldCache::refuse_in_outage(cluster).await?;
    }

    // A terminal that is lost may send SIGHUP more than once, and nobody is there to ask for anything by it.
    let stop_rollback = any_of(vec![SignalKind::interrupt(), SignalKind::terminate()]);
    let nodes = change::run(
        cluster,
        (&facts, &plan, request),
        interrupted(),
        stop_rollback,
    )
    .await?;
    progress(format_args!(
        "towline is ready on {nodes} {}.",
        if nodes == 1 { "node" } else { "nodes" }
    ));
    let report = async {
        if let Some(old_cache) = old_cache {
            let expected = planned
                .iter()
                .map(|planned| Expected::of(planned, &facts.snapshot.nodes));
            old_cache
                .remove(cluster, &expected.collect::<Vec<_>>())
                .await;
        }
        survey::report_on_install(cluster).await;
        Ok(())
    };
    let reported = unless(interrupted(), report)
        .await
        .context("towline is installed");
    reported.map_err(|error| Failure {
        error,
        is_harmless: false,
    })?;
    Ok(Outcome::Installed {
        next_step: next_step(&facts, &plan),
    })
}

fn next_step(facts: &Facts, plan: &Plan) -> Option<&'static str> {
    let snapshot = &facts.snapshot;
    let (mut services, is_for_zarf) = (snapshot.services.iter(), plan.desired.settings.is_for_zarf);
    let has_zarf = !snapshot.zarf_ports.is_empty()
        || services.any(|service| pods::full_name(service) == "zarf/zarf-docker-registry");
    let has_new_cache = !plan.values.text("cache.size").is_empty()
        && facts
            .previous()
            .settings()
            .is_none_or(|stored| stored.values.text("cache.size").is_empty());
    if is_for_zarf && !has_zarf {
        Some("Next: zarf init --registry-mode=proxy")
    } else if has_new_cache {
        Some("Next: `towline preload` fills the cache with the images that pods use.")
    } else if is_for_zarf && snapshot.zarf_ports.is_empty() && snapshot.preloads.is_empty() {
        Some("Next: `towline preload` lets Zarf's registry move between nodes.")
    } else {
        None
    }
}

/// Waits for Ctrl-C, SIGTERM or the loss of the terminal.
pub(crate) async fn interrupted() {
    any_of(vec![
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ])
    .await;
}

/// Waits for one of these signals, which from then on do not end the process. Under `nohup`, SIGHUP stays ignored.
async fn any_of(mut kinds: Vec<SignalKind>) {
    kinds.retain(|&kind| {
        kind != SignalKind::hangup() || !sys::is_signal_ignored(kind.as_raw_value())
    });
    let wait = async |kind| match signal(kind) {
        Ok(mut signals) => signals.recv().await,
        Err(_) => future::pending().await,
    };
    future::select_all(kinds.into_iter().map(|kind| Box::pin(wait(kind)))).await;
}
