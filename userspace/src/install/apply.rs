//! `towline install`: plans the objects, checks that they can be applied, applies them, waits for
//! the pods, and prunes what an earlier install left.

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

/// Returns the objects that an install would apply, as YAML. With `offline`, or if the cluster
/// cannot be reached, the platform and the nodes' images are not detected.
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

/// Installs or upgrades towline. If the check that its pods can start fails, the objects that were
/// applied for the check are rolled back.
pub async fn install(connection: &ConnectOptions, options: &InstallOptions) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let info = ClusterInfo::inspect(&cluster).await?;
    let mut plan = info.plan(&cluster.namespace, options)?;
    let manifests = Manifests::build(&plan)?;
    let existing = preflight::permissions(&cluster, &manifests.all()).await?;

    let prerequisites = manifests.prerequisites.clone();
    let manifests = match check_pods_can_start(&cluster, &info, options, &mut plan, manifests).await
    {
        Ok(manifests) => manifests,
        Err(error) => {
            undo::undo(&cluster, &prerequisites, &existing).await;
            return Err(error);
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

/// Applies only the objects that a pod needs in order to be admitted, and checks that a pod could
/// start. Returns the manifests to apply, which are rebuilt if admission makes pods always pull.
async fn check_pods_can_start(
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
    // With this value the DaemonSet states the policy that its pods get anyway. A survey takes that
    // as the sign that the pull has been tested.
    plan.values.set("image.pullPolicy", "Always");
    info.choose_images(plan, options)?;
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

/// Applies the DaemonSets and waits for their pods. Returns the number of nodes on which towline is
/// ready.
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

    // Apply the DaemonSets that may gain nodes first. A node that moves to another DaemonSet then
    // keeps its old pod until the new pod is ready.
    let installed = info.snapshot.installed_in(&cluster.namespace);
    let may_gain_nodes = |planned: &&PlannedDaemonSet| {
        let is_new = !installed
            .iter()
            .any(|old| old.name_any() == planned.set.name_any());
        is_new || !is_pinned(&planned.set)
    };
    let first: Vec<&PlannedDaemonSet> = all.iter().copied().filter(may_gain_nodes).collect();
    if first.len() < all.len() {
        apply(&first).await?;
        rollout.await_settled(&first).await?;
    }
    apply(&all).await?;
    rollout.await_ready(&all).await
}
