//! Deletes the objects that an earlier install or preload made and the present one does not want.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::api::DynamicObject;

use super::inventory::Inventory;
use crate::cluster::{
    api::{Cluster, ObjectId},
    pods,
};

/// Deletes what an install made and no longer wants, but for what a pod would need if its node came
/// back.
pub async fn prune(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    let own: Vec<Pod> = cluster
        .list(Some(&cluster.namespace), pods::TOWLINE_SELECTOR)
        .await?;
    // A ready pod that is not of the latest revision is about to be deleted, and so is one that
    // lacks its image.
    let stranded = own.iter().filter(|pod| {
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

    let mut made = Inventory::take(cluster).await?.of_install;
    made.retain(|id| id.kind.kind != "ConfigMap" || !mounted.contains(&&id.name));
    delete_unwanted(cluster, &made, wanted).await
}

pub async fn prune_preload(cluster: &Cluster, wanted: &[DynamicObject]) -> Result<()> {
    delete_unwanted(cluster, &Inventory::take(cluster).await?.of_preload, wanted).await
}

async fn delete_unwanted(
    cluster: &Cluster,
    made: &[ObjectId],
    wanted: &[DynamicObject],
) -> Result<()> {
    let wanted: Vec<ObjectId> = wanted.iter().map(ObjectId::of).collect();
    for id in made.iter().filter(|id| !wanted.contains(id)) {
        cluster.delete(id).await?;
    }
    Ok(())
}
