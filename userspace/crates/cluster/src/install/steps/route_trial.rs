//! Refuses a change under which a route that works now would stop.
//!
//! A new CA or URL may be the wrong one, a new proxy may not reach a registry, and a new version may refuse what an older one took, such as a token service
//! in plain HTTP. So `doctor` runs in the trial pod, and where that fails, in the pod that serves the same node.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;
use towline_base::doctor_report::DoctorReport;

use crate::{
    cluster::{api::Cluster, pods},
    survey::{NodeCommand, ask_pod},
};

/// Fails if a route works in the `old` pod and not in the `trial` pod. A pod that cannot be asked,
/// as without the right to exec, refuses nothing.
pub(crate) async fn compare(cluster: &Cluster, old: &Pod, trial: &Pod) -> Result<()> {
    let doctor = |pod| ask_pod::<DoctorReport>(cluster, pod, NodeCommand::Doctor);
    let Some(new) = doctor(trial)
        .await
        .filter(|new| new.upstream_failures().next().is_some())
    else {
        return Ok(());
    };
    let Some(old) = doctor(old).await else {
        return Ok(());
    };
    // The registry may have been away for a moment, so only a failure that comes again counts.
    let again = doctor(trial).await;
    let is_lost = |port| old.passes(port) && again.as_ref().is_some_and(|again| again.fails(port));
    if let Some((port, step)) = new.upstream_failures().find(|(port, _)| is_lost(*port)) {
        let node = pods::node_of(trial);
        let problem = step
            .problem()
            .prefixed(format!("route {port} works on {node} now, and would stop:"));
        bail!(problem.and_remedy("pass --force to install anyway"));
    }
    Ok(())
}
