//! Removes what install and preload made: all of it, or what is no longer needed.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{Namespace, Pod},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, Discovery, ResourceExt,
    api::{DynamicObject, ListParams},
    discovery::{ApiGroup, Scope},
};
use tokio::time::{Duration, Instant, sleep};

use super::{
    cluster::{Cluster, Connection, Id, OWNER_LABEL, erase, explain_rbac, kind},
    facts::Facts,
    output::say,
    pods::{self, PRELOAD},
    routing::installed_config,
};
use crate::{config::Config, problem::Problem};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const MONITORING: &str = "monitoring.coreos.com/v1";

/// Every kind that install or preload makes but the namespace, with the DaemonSets first.
const KINDS: [(&str, &str); 14] = [
    ("apps/v1", "DaemonSet"),
    ("v1", "ConfigMap"),
    ("v1", "Secret"),
    ("v1", "ResourceQuota"),
    ("networking.k8s.io/v1", "NetworkPolicy"),
    ("cilium.io/v2", "CiliumNetworkPolicy"),
    (MONITORING, "PodMonitor"),
    (MONITORING, "PrometheusRule"),
    (RBAC, "RoleBinding"),
    (RBAC, "Role"),
    (RBAC, "ClusterRoleBinding"),
    (RBAC, "ClusterRole"),
    ("security.openshift.io/v1", "SecurityContextConstraints"),
    ("v1", "ServiceAccount"),
];

/// Longer than a drain, by default.
const STOP_PATIENCE: Duration = Duration::from_secs(150);

#[derive(Default)]
struct Inventory {
    of_install: Vec<Id>,
    of_preload: Vec<Id>,
}

impl Inventory {
    async fn take(cluster: &Cluster) -> Result<Self> {
        let mut inventory = Self::default();
        for (api_version, name) in KINDS {
            let owned = cluster.owned(&kind(api_version, name)).await;
            for (id, metadata) in owned.map_err(explain_rbac)? {
                if is_preload(&metadata) {
                    inventory.of_preload.push(id);
                } else {
                    inventory.of_install.push(id);
                }
            }
        }
        Ok(inventory)
    }
}

fn is_preload(metadata: &ObjectMeta) -> bool {
    let name = metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get("app.kubernetes.io/name"));
    name.is_some_and(|name| name == PRELOAD)
}

/// Deletes what an install made and no longer wants, but for what a pod would need if its node came
/// back.
pub async fn prune(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    let own: Vec<Pod> = cluster
        .list(Some(&cluster.namespace), pods::TOWLINE)
        .await?;
    // A ready pod that is not of the latest revision is about to be deleted, and so is one that
    // lacks its image.
    let stranded = own.iter().filter(|pod| {
        !pods::is_leaving(*pod) && !pods::is_ready(pod) && pods::pull_failure(pod).is_none()
    });
    let volumes = stranded
        .flat_map(|pod| &pod.spec)
        .flat_map(|spec| &spec.volumes)
        .flatten();
    let sources = volumes
        .flat_map(|volume| &volume.projected)
        .flat_map(|projected| &projected.sources)
        .flatten();
    let mounted: Vec<&String> = sources
        .filter_map(|source| Some(&source.config_map.as_ref()?.name))
        .collect();

    let mut made = Inventory::take(cluster).await?.of_install;
    made.retain(|id| id.kind.kind != "ConfigMap" || !mounted.contains(&&id.name));
    delete_unwanted(cluster, &made, wanted).await
}

pub async fn prune_preload(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    delete_unwanted(cluster, &Inventory::take(cluster).await?.of_preload, wanted).await
}

async fn delete_unwanted(cluster: &Cluster, made: &[Id], wanted: &[DynamicObject]) -> Result<()> {
    let wanted: Vec<Id> = wanted.iter().map(Id::of).collect();
    for id in made.iter().filter(|id| !wanted.contains(id)) {
        cluster.delete(id).await?;
    }
    Ok(())
}

/// Takes back the objects that were `applied`: those that existed `before` are as they were, and
/// the others are gone.
pub async fn undo(cluster: &Cluster, applied: &[DynamicObject], before: &[DynamicObject]) {
    for id in applied.iter().rev().map(Id::of) {
        let outcome = match before.iter().find(|old| Id::of(old) == id) {
            Some(old) => cluster.apply_all(&[for_applying(old)]).await,
            None => delete_and_wait(cluster, &id).await,
        };
        if let Err(error) = outcome {
            say(format_args!("warning: cannot take back {id}: {error:#}"));
        }
    }
}

/// An object that was read, without what the API server adds.
fn for_applying(stored: &DynamicObject) -> DynamicObject {
    let mut object = stored.clone();
    object.metadata.managed_fields = None;
    object.metadata.resource_version = None;
    object
        .data
        .as_object_mut()
        .map(|fields| fields.remove("status"));
    object
}

/// A namespace takes a moment to go, and would block an install that follows at once.
async fn delete_and_wait(cluster: &Cluster, id: &Id) -> Result<()> {
    cluster.delete(id).await?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while Instant::now() < deadline && cluster.get_any(id).await?.is_some() {
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}

pub async fn uninstall(connection: &Connection, force: bool, dry_run: bool) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let Inventory {
        of_install: mut doomed,
        of_preload,
    } = Inventory::take(&cluster).await?;
    let home: Option<Namespace> = cluster.get(None, &cluster.namespace).await?;
    let home = home
        .filter(|home| cluster.owns(home))
        .map(|home| Id::of(&erase(&home)));
    if doomed.is_empty() && of_preload.is_empty() && home.is_none() {
        say(format_args!(
            "`towline install` made nothing in the namespace {}.",
            cluster.namespace
        ));
        return Ok(());
    }

    let facts = Facts::gather(&cluster).await?;
    let own = facts.installed_in(&cluster.namespace);
    let successors = successors(&facts, &own);
    if !force {
        refuse_if_in_use(&cluster, &facts, &own, &successors).await?;
    }
    match successors.first() {
        Some(successor) => say(format_args!(
            "The DaemonSet {} takes over.",
            pods::full_name(*successor)
        )),
        None => doomed.extend(of_preload),
    }

    let delete = async |id: &Id| {
        if !dry_run {
            cluster.delete(id).await?;
        }
        say(format_args!(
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
            Ok(Some(stranger)) => say(format_args!("kept {home}, which holds {stranger}")),
            Err(error) => say(format_args!(
                "kept {home}, as its content cannot be listed: {error:#}"
            )),
        }
    }
    Ok(())
}

/// The other DaemonSets of towline, such as Helm's, if they are ready wherever one of `own` is.
fn successors<'a>(facts: &'a Facts, own: &[&'a DaemonSet]) -> Vec<&'a DaemonSet> {
    let nodes_of = |sets: &[&'a DaemonSet]| -> BTreeSet<&str> {
        let all = sets.iter().flat_map(|set| facts.pods_of(set));
        all.filter(|pod| pods::is_serving(pod))
            .map(pods::node_of)
            .collect()
    };
    let others: Vec<_> = facts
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
    facts: &Facts,
    own: &[&DaemonSet],
    successors: &[&DaemonSet],
) -> Result<()> {
    let ending = installed_config(cluster, own.iter().copied()).await?;
    let staying = installed_config(cluster, successors.iter().copied()).await?;
    let routes = |config: &Config, port| facts.routing(config).routes(port);
    let is_lost = |port: u16| {
        // If the config was edited into something unreadable, any port may be routed.
        let was_routed = ending.as_ref().is_none_or(|config| routes(config, port));
        was_routed && !staying.as_ref().is_some_and(|config| routes(config, port))
    };
    let users = facts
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
    let deadline = Instant::now() + STOP_PATIENCE;
    while Instant::now() < deadline {
        let left: Vec<Pod> = cluster
            .list(Some(&cluster.namespace), pods::TOWLINE)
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
