//! Rolls back the objects that an install applied before it found that its pods could not start.

use anyhow::Result;
use kube::api::DynamicObject;
use tokio::time::{Duration, Instant, sleep};

use crate::{
    cluster::api::{Cluster, ObjectId},
    progress::progress,
};

/// How long to wait for a deleted object to go. A namespace needs some time, but one that is stuck
/// must not hold back the install's error for long.
const DELETE_TIMEOUT: Duration = Duration::from_secs(60);

/// Rolls back the `applied` objects, in reverse order: restores those that are in `before`, and
/// deletes the others. A failure only prints a warning.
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

/// Copies a stored object without the fields that the API server adds, so that it can be applied.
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

/// Deletes the object and waits for it to go. A namespace takes a moment to go, and until then
/// would block the next install.
async fn delete_and_wait(cluster: &Cluster, id: &ObjectId) -> Result<()> {
    cluster.delete(id).await?;
    let deadline = Instant::now() + DELETE_TIMEOUT;
    while Instant::now() < deadline && cluster.get_dynamic(id).await?.is_some() {
        sleep(Duration::from_millis(250)).await;
    }
    Ok(())
}
