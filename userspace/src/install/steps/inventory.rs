//! Finds the objects that `install` and `preload` have created, by their owner label.

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::cluster::{
    api::{Cluster, ObjectId, api_resource, explain_rbac},
    pods::PRELOAD_NAME,
};

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const MONITORING: &str = "monitoring.coreos.com/v1";

/// The `apiVersion` and name of every kind that `install` or `preload` creates, except Namespace.
/// Objects are deleted in this order, so DaemonSets come first.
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

/// The objects in the cluster that belong to one installation, split by the command that created
/// them. Pruning and `uninstall` delete from these lists.
#[derive(Default)]
pub struct Inventory {
    pub of_install: Vec<ObjectId>,
    pub of_preload: Vec<ObjectId>,
}

impl Inventory {
    pub async fn list(cluster: &Cluster) -> Result<Self> {
        let mut inventory = Self::default();
        for (api_version, kind) in KINDS {
            let owned = cluster.owned(&api_resource(api_version, kind)).await;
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

/// Whether `towline preload` created the object or, for a pod, its DaemonSet.
pub fn is_preload(metadata: &ObjectMeta) -> bool {
    let name = metadata
        .labels
        .as_ref()
        .and_then(|labels| labels.get("app.kubernetes.io/name"));
    name.is_some_and(|name| name == PRELOAD_NAME)
}
