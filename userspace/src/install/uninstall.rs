//! `towline uninstall`: removes all that install and preload made.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Namespace, Pod},
};
use kube::{
    Api, Discovery, ResourceExt,
    api::{DynamicObject, ListParams},
    discovery::{ApiGroup, Scope},
};
use tokio::time::{Duration, Instant, sleep};

use super::steps::inventory::{Inventory, is_preload};
use crate::{
    cluster::{
        api::{Cluster, ConnectOptions, OWNER_LABEL, ObjectId, to_dynamic},
        pods,
        routing::installed_config,
        snapshot::ClusterSnapshot,
    },
    config::Config,
    problem::Problem,
    progress::progress,
};

/// Longer than a drain, by default.
const STOP_TIMEOUT: Duration = Duration::from_secs(150);

pub async fn uninstall(connection: &ConnectOptions, force: bool, dry_run: bool) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let Inventory {
        of_install: mut doomed,
        of_preload,
    } = Inventory::take(&cluster).await?;
    let home: Option<Namespace> = cluster.get(None, &cluster.namespace).await?;
    let home = home
        .filter(|home| cluster.owns(home))
        .map(|home| ObjectId::of(&to_dynamic(&home)));
    if doomed.is_empty() && of_preload.is_empty() && home.is_none() {
        progress(format_args!(
            "`towline install` made nothing in the namespace {}.",
            cluster.namespace
        ));
        return Ok(());
    }

    let snapshot = ClusterSnapshot::gather(&cluster).await?;
    let own = snapshot.installed_in(&cluster.namespace);
    let successors = successors(&snapshot, &own);
    if !force {
        refuse_if_in_use(&cluster, &snapshot, &own, &successors).await?;
    }
    match successors.first() {
        Some(successor) => progress(format_args!(
            "The DaemonSet {} takes over.",
            pods::full_name(*successor)
        )),
        None => doomed.extend(of_preload),
    }

    let delete = async |id: &ObjectId| {
        if !dry_run {
            cluster.delete(id).await?;
        }
        progress(format_args!(
            "{} {id}",
            if dry_run { "would delete" } else { "deleted" }
        ));
        anyhow::Ok(())
    };
    for id in &doomed {
        delete(id).await?;
    }
    if !dry_run {
        await_stop(&cluster, &own).await?;
    }
    if let Some(home) = home {
        match stranger(&cluster).await {
            Ok(None) => delete(&home).await?,
            Ok(Some(stranger)) => progress(format_args!("kept {home}, which holds {stranger}")),
            Err(error) => progress(format_args!(
                "kept {home}, as its content cannot be listed: {error:#}"
            )),
        }
    }
    Ok(())
}

/// The other DaemonSets of towline, such as Helm's, if they are ready wherever one of `own` is.
fn successors<'a>(snapshot: &'a ClusterSnapshot, own: &[&'a DaemonSet]) -> Vec<&'a DaemonSet> {
    let nodes_of = |sets: &[&'a DaemonSet]| -> BTreeSet<&str> {
        let all = sets.iter().flat_map(|set| snapshot.pods_of(set));
        all.filter(|pod| pods::is_serving(pod))
            .map(pods::node_of)
            .collect()
    };
    let others: Vec<_> = snapshot
        .daemon_sets
        .iter()
        .filter(|set| !own.contains(set))
        .collect();
    let covered = nodes_of(&others);
    if !own.is_empty() && !covered.is_empty() && nodes_of(own).is_subset(&covered) {
        others
    } else {
        Vec::new()
    }
}

async fn refuse_if_in_use(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    own: &[&DaemonSet],
    successors: &[&DaemonSet],
) -> Result<()> {
    let ending = installed_config(cluster, own.iter().copied()).await?;
    let staying = installed_config(cluster, successors.iter().copied()).await?;
    let routes = |config: &Config, port| snapshot.routing(config).is_routed(port);
    let is_lost = |port: u16| {
        // If the config was edited into something unreadable, any port may be routed.
        let was_routed = ending.as_ref().is_none_or(|config| routes(config, port));
        was_routed && !staying.as_ref().is_some_and(|config| routes(config, port))
    };
    let users = snapshot
        .pods
        .iter()
        .filter(|pod| !pods::has_ended(pod) && !is_preload(&pod.metadata));
    let users: Vec<_> = users
        .filter(|pod| {
            pods::images(pod)
                .filter_map(pods::loopback_port)
                .any(is_lost)
        })
        .collect();
    let Some(first) = users.first() else {
        return Ok(());
    };
    let verb = match users.len() - 1 {
        0 => "uses".into(),
        more => format!("and {more} more use"),
    };
    bail!(Problem::new(
        format!(
            "Pod {} {verb} images on routed ports, and could not pull them again",
            pods::full_name(*first)
        ),
        "pass --force to uninstall anyway",
    ))
}

/// Pods withdraw their certificates as they stop.
async fn await_stop(cluster: &Cluster, sets: &[&DaemonSet]) -> Result<()> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    while Instant::now() < deadline {
        let left: Vec<Pod> = cluster
            .list(Some(&cluster.namespace), pods::TOWLINE_SELECTOR)
            .await?;
        if !left
            .iter()
            .any(|pod| sets.iter().any(|set| pods::belongs_to(pod, set)))
        {
            break;
        }
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

/// An object in the namespace that neither install nor Kubernetes itself made.
async fn stranger(cluster: &Cluster) -> Result<Option<String>> {
    const AUTOMATIC: [&str; 5] = [
        "default",
        "builder",
        "deployer",
        "kube-root-ca.crt",
        "openshift-service-ca.crt",
    ];
    let discovery = Discovery::new(cluster.client.clone()).run().await?;
    let unowned = ListParams::default().labels(&format!("!{OWNER_LABEL}"));
    for (resource, abilities) in discovery.groups().flat_map(ApiGroup::recommended_resources) {
        let goes_with_namespace = abilities.scope == Scope::Namespaced
            && abilities.supports_operation("deletecollection");
        if !goes_with_namespace || resource.kind == "Event" {
            continue;
        }
        let api = Api::<DynamicObject>::namespaced_with(
            cluster.client.clone(),
            &cluster.namespace,
            &resource,
        );
        for object in api.list_metadata(&unowned).await? {
            let name = object.name_any();
            let is_stock = ["ServiceAccount", "ConfigMap", "RoleBinding"]
                .contains(&resource.kind.as_str())
                && (AUTOMATIC.contains(&name.as_str()) || name.starts_with("system:"));
            if !is_stock && object.owner_references().is_empty() {
                return Ok(Some(format!("{} {name}", resource.kind)));
            }
        }
    }
    Ok(None)
}
