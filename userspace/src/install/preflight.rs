//! Finds out by dry runs what would block the install, while nothing is running yet.

use anyhow::{Result, anyhow, bail};
use serde_json::{Value, json};

use super::{
    cluster::{ApiError, Cluster, Id, explain_rbac, word},
    manifests::Manifests,
    output::say,
    pods,
};

/// Checks that every object may be applied, and that none is someone else's.
pub async fn permissions(cluster: &Cluster, manifests: &Manifests) -> Result<()> {
    for object in manifests.all() {
        let id = Id::of(object);
        match cluster.get(&id).await.map_err(explain_rbac)? {
            Some(old) if !cluster.owns(&old) => bail!(
                "{id} exists, and was not made by `towline install --namespace {}`; upgrade or remove it the way it was installed",
                cluster.namespace
            ),
            Some(old) if pods::is_leaving(&old) => {
                bail!("{id} is still being deleted; try again in a moment")
            }
            _ => {}
        }
        match (cluster.apply(object, true).await, &id.namespace) {
            (Err(ApiError { code: 404, .. }), Some(missing)) if *missing != cluster.namespace => {
                bail!(
                    "the namespace {missing} does not exist, so it can hold no Role; create it, or pass --cluster-wide for a read-only ClusterRole"
                )
            }
            // Our namespace, or the role that this binds, is yet to be made.
            (Ok(_) | Err(ApiError { code: 404, .. }), _) => {}
            (Err(refusal), _) => {
                return Err(explain_rbac(refusal).context(format!("cannot apply {id}")));
            }
        }
    }
    Ok(())
}

/// Submits each DaemonSet's pod to admission. The DaemonSet itself would be accepted, and then
/// never get a pod.
pub async fn admission(cluster: &Cluster, daemon_sets: &[Value]) -> Result<()> {
    for set in daemon_sets {
        let (template, namespace) = (&set["spec"]["template"], &cluster.namespace);
        let metadata = json!({ "name": "towline-preflight", "namespace": namespace, "labels": template["metadata"]["labels"] });
        let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] });
        let admitted = cluster.apply(&pod, true).await.map_err(|refusal| match &refusal.message {
            message if message.contains("violates PodSecurity") => anyhow!(
                "Pod Security blocks towline's pods, which use the host's network; leave out --namespace, or run \
                 `kubectl label --overwrite namespace {namespace} pod-security.kubernetes.io/enforce=privileged` ({message})"
            ),
            message if message.contains("security context constraint") => anyhow!(
                "no SecurityContextConstraints admits towline's pods; run \
                 `oc adm policy add-scc-to-user towline -z towline -n {namespace}` ({message})"
            ),
            message if message.contains("is forbidden: User") => explain_rbac(refusal),
            message => anyhow!("an admission policy blocks towline's pods; exempt the namespace {namespace} from it ({message})"),
        })?;

        let container = &admitted["spec"]["containers"][0];
        if container["imagePullPolicy"] != "Always" {
            continue;
        }
        let image = word(&container["image"]);
        if pods::borrowed_image(template).is_some() || pods::loopback_port(image).is_some() {
            bail!(
                "the AlwaysPullImages admission plugin (MicroK8s's cis-hardening turns it on) forbids using an image that is \
                 already on a node; run towline by its systemd unit, give an --image that nodes can pull, or turn the plugin off"
            );
        }
        say(format_args!(
            "note: AlwaysPullImages is on, so nodes must be able to pull {image} whenever towline starts."
        ));
    }
    Ok(())
}
