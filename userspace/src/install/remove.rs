//! Removes what install made: all of it, or what a newer install no longer needs.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use kube::{
    Api, Discovery, ResourceExt,
    api::{DynamicObject, ListParams},
    discovery::Scope,
};
use serde_json::Value;
use tokio::time::{Duration, Instant, sleep};

use super::{
    cluster::{Cluster, Connection, Id, explain_rbac, items, word},
    output::say,
    pods,
};
use crate::config::Sources;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// Everything that install makes but the namespace, with the DaemonSets first.
async fn inventory(cluster: &Cluster) -> Result<Vec<Value>> {
    let home = Some(cluster.namespace.as_str());
    let mut all = Vec::new();
    for (api_version, kind, namespace) in [
        ("apps/v1", "DaemonSet", home),
        ("v1", "ConfigMap", home),
        (RBAC, "RoleBinding", None),
        (RBAC, "Role", None),
        (RBAC, "ClusterRoleBinding", None),
        (RBAC, "ClusterRole", None),
        (
            "security.openshift.io/v1",
            "SecurityContextConstraints",
            None,
        ),
        ("v1", "ServiceAccount", home),
    ] {
        all.extend(
            cluster
                .owned(api_version, kind, namespace)
                .await
                .map_err(explain_rbac)?,
        );
    }
    Ok(all)
}

/// Deletes all but `wanted`, and but the ConfigMaps that a pod would need if its node came back.
pub async fn prune(cluster: &Cluster, wanted: &[Id]) -> Result<()> {
    let mut staying = cluster
        .list("v1", "Pod", Some(&cluster.namespace), pods::TOWLINE)
        .await?;
    // A ready pod that is not of the latest revision is about to be deleted.
    staying.retain(|pod| !pods::is_leaving(pod) && !pods::is_ready(pod));
    let volumes = staying
        .iter()
        .flat_map(|pod| items(&pod["spec"]["volumes"]));
    let mounted: Vec<_> = volumes
        .flat_map(|volume| items(&volume["projected"]["sources"]))
        .map(|source| word(&source["configMap"]["name"]))
        .collect();
    for id in inventory(cluster).await?.iter().map(Id::of) {
        if !wanted.contains(&id) && !mounted.contains(&id.name.as_str()) {
            cluster.delete(&id).await?;
        }
    }
    Ok(())
}

pub async fn uninstall(connection: &Connection, force: bool, dry_run: bool) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let objects = inventory(&cluster).await?;
    let home = Id::new("v1", "Namespace", None, &cluster.namespace);
    let owns_home = cluster
        .get(&home)
        .await?
        .is_some_and(|home| cluster.owns(&home));
    if objects.is_empty() && !owns_home {
        say(format_args!(
            "`towline install` made nothing in the namespace {}.",
            cluster.namespace
        ));
        return Ok(());
    }
    if !force {
        refuse_if_in_use(&cluster, &objects).await?;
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
    for object in &objects {
        delete(&Id::of(object)).await?;
    }
    // Pods withdraw their certificates as they stop.
    let deadline = Instant::now() + Duration::from_secs(if dry_run { 0 } else { 150 });
    let owned = |pod: &Value| !pod["metadata"]["annotations"][super::manifests::REVISION].is_null();
    while Instant::now() < deadline
        && cluster
            .list("v1", "Pod", Some(&cluster.namespace), pods::TOWLINE)
            .await?
            .iter()
            .any(owned)
    {
        sleep(Duration::from_millis(500)).await;
    }
    if owns_home {
        match stranger(&cluster).await {
            Ok(None) => delete(&home).await?,
            Ok(Some(stranger)) => say(format_args!("kept {home}, which holds {stranger}")),
            Err(error) => {
                say(format_args!(
                    "kept {home}, as its content cannot be listed: {error:#}"
                ));
            }
        }
    }
    Ok(())
}

async fn refuse_if_in_use(cluster: &Cluster, objects: &[Value]) -> Result<()> {
    let yaml = objects
        .iter()
        .find_map(|object| object["data"]["config.yaml"].as_str());
    let config = Sources::default().combine(yaml.unwrap_or("").as_bytes());
    let mut ports = BTreeSet::new();
    if let Ok(config) = &config {
        ports.extend(config.routes.iter().map(|route| u64::from(route.port)));
        for entry in &config.discover {
            let services = cluster
                .list("v1", "Service", Some(&entry.namespace), "")
                .await?;
            ports.extend(
                services
                    .iter()
                    .flat_map(|service| items(&service["spec"]["ports"]))
                    .filter_map(|port| port["nodePort"].as_u64()),
            );
        }
    }
    let mut users = cluster
        .list("v1", "Pod", None, "")
        .await
        .map_err(explain_rbac)?;
    users.retain(|pod| !matches!(word(&pod["status"]["phase"]), "Succeeded" | "Failed"));
    // If the config was edited into something unreadable, any port may be routed.
    users.retain(|pod| {
        pods::loopback_ports(pod).any(|port| config.is_err() || ports.contains(&port.into()))
    });
    if let Some(first) = users.first() {
        let more = if users.len() > 1 {
            format!(" and {} more use", users.len() - 1)
        } else {
            " uses".into()
        };
        bail!(
            "{}{more} images on routed ports, and could not pull them again; pass --force to uninstall anyway",
            Id::of(first)
        );
    }
    Ok(())
}

/// An object in the namespace that neither install nor Kubernetes itself made.
async fn stranger(cluster: &Cluster) -> Result<Option<String>> {
    const AUTOMATIC: [&str; 6] = [
        "default",
        "builder",
        "deployer",
        "kube-root-ca.crt",
        "openshift-service-ca.crt",
        "system:",
    ];
    let discovery = Discovery::new(cluster.client.clone()).run().await?;
    for (resource, can) in discovery
        .groups()
        .flat_map(kube::discovery::ApiGroup::recommended_resources)
    {
        if can.scope == Scope::Cluster
            || !can.supports_operation("deletecollection")
            || resource.kind == "Event"
        {
            continue;
        }
        let api = Api::<DynamicObject>::namespaced_with(
            cluster.client.clone(),
            &cluster.namespace,
            &resource,
        );
        for object in api
            .list_metadata(
                &ListParams::default().labels(&format!("!{}", super::cluster::OWNER_LABEL)),
            )
            .await?
        {
            let name = object.name_any();
            let stock = ["ServiceAccount", "ConfigMap", "RoleBinding"]
                .contains(&resource.kind.as_str())
                && AUTOMATIC
                    .iter()
                    .any(|known| name == *known || known.ends_with(':') && name.starts_with(known));
            if !stock && object.owner_references().is_empty() {
                return Ok(Some(format!("{} {name}", resource.kind)));
            }
        }
    }
    Ok(None)
}
