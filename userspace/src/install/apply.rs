//! `towline install`, step by step.

use anyhow::Result;
use kube::{ResourceExt, api::DynamicObject};

use super::{
    airgap::borrow::is_pinned,
    plan::{
        cluster_info::ClusterInfo,
        manifests::{InstallPlan, Manifests, PlannedDaemonSet},
        options::InstallOptions,
    },
    steps::{preflight, prune, pull_proof, rollout::Rollout, undo},
};
use crate::{
    cluster::{
        api::{Cluster, ConnectOptions, to_dynamic},
        pods,
    },
    progress::progress,
    survey,
};

/// What would be applied, as YAML. With `offline`, or no cluster to ask, nothing is detected.
pub async fn dry_run(
    connection: &ConnectOptions,
    options: &InstallOptions,
    offline: bool,
) -> Result<String> {
    let mut info = ClusterInfo::default();
    if !offline {
        match Cluster::connect(connection).await {
            Ok(cluster) => info = ClusterInfo::inspect(&cluster).await?,
            Err(error) => progress(format_args!(
                "note: not detecting the platform or its images: {error:#}"
            )),
        }
    }
    to_yaml(&Manifests::build(&info.plan(connection.namespace(), options)?)?.all())
}

pub fn to_yaml(objects: &[DynamicObject]) -> Result<String> {
    let document = |object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?));
    objects.iter().map(document).collect()
}

pub async fn install(connection: &ConnectOptions, options: &InstallOptions) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let info = ClusterInfo::inspect(&cluster).await?;
    let mut plan = info.plan(&cluster.namespace, options)?;
    let manifests = Manifests::build(&plan)?;
    let before = preflight::permissions(&cluster, &manifests.all()).await?;

    let prerequisites = manifests.prerequisites.clone();
    let manifests = match try_out(&cluster, &info, options, &mut plan, manifests).await {
        Ok(manifests) => manifests,
        Err(refusal) => {
            undo::undo(&cluster, &prerequisites, &before).await;
            return Err(refusal);
        }
    };
    cluster.apply_all(&manifests.supporting).await?;
    let nodes = roll_out(&cluster, &info, &manifests, options).await?;
    prune::prune(&cluster, &manifests.all()).await?;

    progress(format_args!(
        "towline is ready on {nodes} {}.",
        if nodes == 1 { "node" } else { "nodes" }
    ));
    survey::report_warnings(&cluster).await;
    if options.is_for_zarf {
        progress(
            "Next: zarf init. After that, `towline preload` lets its registry move between nodes.",
        );
    }
    Ok(())
}

/// Applies only what a pod needs in order to be admitted, and finds out whether one could start.
async fn try_out(
    cluster: &Cluster,
    info: &ClusterInfo,
    options: &InstallOptions,
    plan: &mut InstallPlan,
    manifests: Manifests,
) -> Result<Manifests> {
    cluster.apply_all(&manifests.prerequisites).await?;
    let mut always_pulls = false;
    for PlannedDaemonSet { set, .. } in &manifests.daemon_sets {
        always_pulls |= pods::always_pulls(&preflight::admission(cluster, set).await?);
    }
    if !always_pulls {
        return Ok(manifests);
    }
    progress("Pods here pull their image at every start, as under AlwaysPullImages.");
    // The DaemonSet then says what its pods do, and so shows that this has been tried.
    plan.values.set("image.pullPolicy", "Always");
    info.borrow(plan, options)?;
    let manifests = Manifests::build(plan)?;
    let routing = info.snapshot.routing(&options.config);
    pull_proof::prove(
        cluster,
        &manifests.daemon_sets,
        &info.snapshot.nodes,
        routing,
    )
    .await?;
    progress(
        "Every node can pull it. They have to whenever towline starts, so keep that registry up.",
    );
    Ok(manifests)
}

/// Returns on how many nodes towline is ready.
async fn roll_out(
    cluster: &Cluster,
    info: &ClusterInfo,
    manifests: &Manifests,
    options: &InstallOptions,
) -> Result<usize> {
    let mut rollout = Rollout::new(cluster, options.timeout, pods::fault);
    let apply = async |sets: &[&PlannedDaemonSet]| {
        let objects: Vec<_> = sets
            .iter()
            .map(|planned| to_dynamic(&planned.set))
            .collect();
        cluster.apply_all(&objects).await
    };
    let all: Vec<&PlannedDaemonSet> = manifests.daemon_sets.iter().collect();

    // A node that moves to another DaemonSet keeps its old pod until the new one is ready.
    let installed = info.snapshot.installed_in(&cluster.namespace);
    let gains_nodes = |planned: &&PlannedDaemonSet| {
        let is_new = !installed
            .iter()
            .any(|old| old.name_any() == planned.set.name_any());
        is_new || !is_pinned(&planned.set)
    };
    let first: Vec<&PlannedDaemonSet> = all.iter().copied().filter(gains_nodes).collect();
    if first.len() < all.len() {
        apply(&first).await?;
        rollout.await_settled(&first).await?;
    }
    apply(&all).await?;
    rollout.await_ready(&all).await
}
