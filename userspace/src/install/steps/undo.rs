//! Takes back what an install has applied.

use anyhow::Result;
use kube::api::DynamicObject;
use tokio::time::{Duration, Instant, sleep};

use crate::{
    cluster::api::{Cluster, ObjectId},
    progress::progress,
};

/// Takes back the objects that were `applied`: those that existed `before` are as they were, and
/// the others are gone.
pub async fn undo(cluster: &Cluster, applied: &[DynamicObject], before: &[DynamicObject]) {
    for id in applied.iter().rev().map(ObjectId::of) {
        let outcome = match before.iter().find(|old| ObjectId::of(old) == id) {
            Some(old) => cluster.apply_all(&[for_applying(old)]).await,
            None => delete_and_wait(cluster, &id).await,
        };
        if let Err(error) = outcome {
            progress(format_args!("warning: cannot take back {id}: {error:#}"));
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
async fn delete_and_wait(cluster: &Cluster, id: &ObjectId) -> Result<()> {
    cluster.delete(id).await?;
    let deadline = Instant::now() + Duration::from_secs(60);
    while Instant::now() < deadline && cluster.get_dynamic(id).await?.is_some() {
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}
