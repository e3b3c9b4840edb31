//! Deletes the objects that an earlier `install` or `preload` created and the current one does not
//! need.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DynamicObject;

use super::inventory::Inventory;
use crate::cluster::{
    api::{Cluster, ObjectId},
    pods,
};

/// Deletes `install`'s objects that are not in `wanted`. Keeps the ConfigMaps that a pod on an
/// unavailable node mounts, because the pod needs them if its node comes back.
pub async fn prune(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    let towline_pods: Vec<Pod> = cluster
        .list(Some(&cluster.namespace), pods::TOWLINE_SELECTOR)
        .await?;
    // Only pods that are not ready can be stranded: a ready pod of an earlier revision is about to
    // be deleted. So is a pod that lacks its image.
    let stranded = towline_pods.iter().filter(|pod| {
        !pods::is_terminating(*pod) && !pods::is_ready(pod) && pods::pull_failure(pod).is_none()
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

    let mut existing = Inventory::list(cluster).await?.of_install;
    existing.retain(|id| id.kind.kind != "ConfigMap" || !mounted.contains(&&id.name));
    delete_unwanted(cluster, &existing, wanted).await
}

/// Deletes `preload`'s objects that are not in `wanted`.
pub async fn prune_preload(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    delete_unwanted(cluster, &Inventory::list(cluster).await?.of_preload, wanted).await
}

async fn delete_unwanted(
    cluster: &Cluster,
    existing: &[ObjectId],
    wanted: &[DynamicObject],
) -> Result<()> {
    let wanted: Vec<ObjectId> = wanted.iter().map(ObjectId::of).collect();
    for id in existing.iter().filter(|id| !wanted.contains(id)) {
        cluster.delete(id).await?;
    }
    Ok(())
}
