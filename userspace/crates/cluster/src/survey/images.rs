//! `towline images`: whether each image that pods or CronJobs use from a route could be pulled again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::Serialize;
use tokio::time::Instant;
use towline_base::{
    config::Config, image_check::PullErrorKind, problem::Problem, progress::progress,
};

use super::{
    ask::PROGRESS_INTERVAL,
    cache::CacheClient,
    image_checks::{ImageChecks, ImageVerdict},
    stuck_pods::is_on_loopback,
    zarf_secrets,
};
use crate::cluster::{
    api::{Cluster, explain_rbac},
    cron_jobs, nodes, pods,
    snapshot::ClusterSnapshot,
    used_images::{images_of, registries},
    workloads::Workload,
};

/// The document that `--output json` prints.
#[derive(Serialize)]
pub struct ImagesReport {
    pub ok: bool,
    pub images: Vec<ImageReport>,
    /// What keeps new pods from pulling, whatever their images.
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageReport {
    pub image: String,
    /// How many pods and CronJobs use it.
    pub users: usize,
    /// Whether all of those could pull it, from the registry or else from the cache.
    pub can_be_pulled: bool,
    /// Whether the registry has all of it. `None` if the registry does not say.
    pub in_registry: Option<bool>,
    /// Whether the registry takes a login of each user. `None` if the registry does not say.
    pub secrets_open_it: Option<bool>,
    /// How many nodes have it in the cache. `None` without a cache.
    pub copies: Option<usize>,
    pub errors: Vec<ImageError>,
}

/// Why the registry does not give an image to some of its users.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageError {
    #[serde(flatten)]
    pub problem: Problem,
    pub users: Vec<String>,
    /// Whether the cache gives it to them all the same.
    pub from_cache: bool,
}

impl ImagesReport {
    pub(super) fn problems_mut(&mut self) -> impl Iterator<Item = &mut Problem> {
        let errors = self.images.iter_mut().flat_map(|image| &mut image.errors);
        errors
            .map(|error| &mut error.problem)
            .chain(&mut self.problems)
            .chain(&mut self.warnings)
    }
}

/// With a `node`, only its pods count, and they are checked on another.
pub(super) async fn report(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    config: &Config,
    node: Option<&str>,
) -> Result<ImagesReport> {
    let (future_pods, warning) = match node {
        Some(_) => (Vec::new(), None),
        None => cron_jobs::future_pods(cluster)
            .await
            .map_err(explain_rbac)
            .context("cannot list the CronJobs")?,
    };
    let users = snapshot
        .running_pods()
        .filter(|pod| node.is_none_or(|node| node == pod.node))
        .chain(&future_pods);
    let mut images = images_of(users.clone(), snapshot, config);
    let unrouted = users
        .clone()
        .flat_map(Workload::image_names)
        .filter(|name| !images.contains_key(name) && is_on_loopback(name));
    let mut warnings = Vec::from_iter(warning);
    warnings.extend(not_checked(&unrouted.collect()));
    warnings.extend(
        node.iter()
            .flat_map(|node| registries_only_on(node, snapshot, config)),
    );
    images.retain(|name, image| {
        image.pods.retain(|pod| pod.would_pull(name));
        !image.pods.is_empty()
    });

    progress(format_args!(
        "Checking the images in use, {} in all.",
        images.len()
    ));
    let checks = ImageChecks {
        cluster,
        snapshot,
        avoided_node: node,
        tries_cache: true,
    };
    let mut last_progress = Instant::now();
    let verdicts = checks.run(&images, |done, total| {
        if last_progress.elapsed() >= PROGRESS_INTERVAL {
            progress(format_args!("  {done} of {total} checks done"));
            last_progress = Instant::now();
        }
    });
    let mut by_image = BTreeMap::<_, Vec<_>>::new();
    for verdict in verdicts
        .await
        .map_err(explain_rbac)
        .context("cannot read the pull secrets")?
    {
        by_image.entry(verdict.image).or_default().push(verdict);
    }
    let mut counts = BTreeMap::new();
    if config.cache.is_some() {
        let names: Vec<_> = by_image.keys().copied().collect();
        match CacheClient::new(cluster, snapshot).count(&names).await {
            Ok(found) => counts = found,
            Err(problem) => warnings.push(problem),
        }
    }
    let report = |(image, mut verdicts): (&str, Vec<ImageVerdict>)| {
        let copies = counts.get(image).map(|count| count.copies);
        // A single copy may be that of the node which is to go.
        if node.is_some() && copies < Some(2) {
            for verdict in &mut verdicts {
                verdict.answer.is_from_cache = false;
            }
        }
        ImageReport::new(image, &verdicts, copies)
    };
    let reports: Vec<_> = by_image.into_iter().map(report).collect();
    let of_zarf = zarf_secrets::findings(cluster, users).await;
    warnings.extend(of_zarf.warnings);
    Ok(ImagesReport {
        ok: of_zarf.problems.is_empty() && reports.iter().all(|report| report.can_be_pulled),
        images: reports,
        problems: of_zarf.problems,
        warnings,
    })
}

fn not_checked(images: &BTreeSet<&str>) -> Option<Problem> {
    (!images.is_empty()).then(|| {
        Problem::new(
            format!("images on loopback ports without a route are not checked: {}", nodes::format_names(images)),
            "give those ports routes, unless new pods get other names, as after a switch of Zarf's mode",
        )
    })
}

/// The checks ask a registry that runs. These would not run any more without the node.
fn registries_only_on(node: &str, snapshot: &ClusterSnapshot, config: &Config) -> Vec<Problem> {
    let mut services = registries(snapshot, config);
    services.retain(|service| {
        let ready = snapshot.behind(service).filter(|pod| pod.is_ready);
        ready.map(|pod| pod.node.as_str()).collect::<BTreeSet<_>>() == [node].into()
    });
    let warning = |service| {
        Problem::new(
            format!(
                "the registry {} runs only on {node}, so without that node, only copies in the cache can be pulled until it has moved",
                pods::full_name(service)
            ),
            "check that its volume and its own image are available to other nodes",
        )
    };
    services.into_iter().map(warning).collect()
}

impl ImageReport {
    fn new(image: &str, verdicts: &[ImageVerdict], copies: Option<usize>) -> Self {
        use PullErrorKind::{LoginRefused, NotFound, Unusable};
        let kinds: Vec<_> = verdicts
            .iter()
            .map(|verdict| Some(verdict.answer.error.as_ref()?.kind))
            .collect();
        let has = |kind| kinds.contains(&kind);
        let mut errors = BTreeMap::<_, Vec<_>>::new();
        for ImageVerdict { pods, answer, .. } in verdicts {
            if let Some(error) = &answer.error {
                let users = errors
                    .entry((&error.problem, answer.is_from_cache))
                    .or_default();
                users.extend(pods.iter().map(ToString::to_string));
            }
        }
        let error = |((problem, from_cache), users): ((&Problem, _), _)| ImageError {
            problem: problem.clone(),
            users,
            from_cache,
        };
        Self {
            image: image.into(),
            users: verdicts.iter().map(|verdict| verdict.pods.len()).sum(),
            can_be_pulled: verdicts
                .iter()
                .all(|verdict| verdict.answer.failure().is_none()),
            in_registry: if has(None) && !has(Some(Unusable)) {
                Some(true)
            } else {
                (has(Some(NotFound)) || has(Some(Unusable))).then_some(false)
            },
            secrets_open_it: if has(Some(LoginRefused)) {
                Some(false)
            } else {
                kinds
                    .iter()
                    .all(|kind| matches!(kind, None | Some(NotFound | Unusable)))
                    .then_some(true)
            },
            copies,
            errors: errors.into_iter().map(error).collect(),
        }
    }
}
