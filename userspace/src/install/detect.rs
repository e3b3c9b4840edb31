//! What install finds out about a cluster before it changes anything.

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    cluster::{Cluster, Id, explain_rbac, items, word},
    options::Options,
    output::say,
    pods,
};

#[derive(Default)]
pub struct Facts {
    /// The Linux nodes.
    pub nodes: Vec<Value>,
    pub openshift: Option<OpenShift>,
    /// Whether the namespace exists and is not install's own.
    pub has_foreign_namespace: bool,
    /// What an earlier install left.
    pub daemon_sets: Vec<DaemonSet>,
    pub pods: Vec<Value>,
    pub config_maps: Vec<Value>,
}

pub struct DaemonSet {
    pub name: String,
    /// `None` if it runs towline's own image.
    pub borrowed: Option<String>,
}

pub struct OpenShift {
    allowed_registries: Vec<Value>,
}

impl Facts {
    pub async fn gather(cluster: &Cluster) -> Result<Self> {
        let namespace = Some(cluster.namespace.as_str());
        let gather = async {
            let groups = cluster.client.list_api_groups().await?.groups;
            let mut openshift = None;
            if groups
                .iter()
                .any(|group| group.name == "security.openshift.io")
            {
                let policy = cluster
                    .get(&Id::new("config.openshift.io/v1", "Image", None, "cluster"))
                    .await?
                    .unwrap_or_default();
                openshift = Some(OpenShift {
                    allowed_registries: items(
                        &policy["spec"]["registrySources"]["allowedRegistries"],
                    )
                    .to_vec(),
                });
            }
            let home = cluster
                .get(&Id::new("v1", "Namespace", None, &cluster.namespace))
                .await?;
            let daemon_set = |set: &Value| DaemonSet {
                name: word(&set["metadata"]["name"]).into(),
                borrowed: pods::borrowed_image(&set["spec"]["template"]).map(Into::into),
            };
            Ok::<_, super::cluster::ApiError>(Self {
                nodes: pods::linux_nodes(cluster).await?,
                openshift,
                has_foreign_namespace: home.is_some_and(|home| !cluster.owns(&home)),
                daemon_sets: cluster
                    .owned("apps/v1", "DaemonSet", namespace)
                    .await?
                    .iter()
                    .map(daemon_set)
                    .collect(),
                pods: cluster.list("v1", "Pod", namespace, pods::TOWLINE).await?,
                config_maps: cluster.owned("v1", "ConfigMap", namespace).await?,
            })
        };
        gather
            .await
            .map_err(explain_rbac)
            .context("cannot inspect the cluster")
    }

    pub fn has_cri_o(&self) -> bool {
        self.nodes.iter().any(|node| {
            word(&node["status"]["nodeInfo"]["containerRuntimeVersion"]).starts_with("cri-o")
        })
    }
}

impl OpenShift {
    pub fn advise(&self, options: &Options) {
        say(
            "Found OpenShift: adding the SecurityContextConstraints `towline`, and the cluster's CA bundle.",
        );
        if options.zarf && !options.grant_zarf_scc {
            say(
                "Zarf's own pods have fixed user ids, which OpenShift rejects. Pass --grant-zarf-scc, or run:",
            );
            say("  oc adm policy add-scc-to-group nonroot-v2 system:serviceaccounts:zarf");
        }
        if self.allowed_registries.is_empty() {
            return;
        }
        let ports = options
            .routes
            .config
            .routes
            .iter()
            .map(|route| route.port)
            .chain(options.zarf.then_some(31999));
        let mut blocked: Vec<_> = ports.map(|port| format!("127.0.0.1:{port}")).collect();
        blocked.retain(|address| {
            !self
                .allowed_registries
                .iter()
                .any(|allowed| allowed == address)
        });
        let loopback = self.allowed_registries.iter().filter(|allowed| {
            word(allowed).starts_with("127.0.0.1:") && **allowed != "127.0.0.1:31999"
        });
        if options.zarf && loopback.count() == 0 {
            blocked.push("the injector's port, which `zarf init --injector-port` fixes".into());
        }
        if !blocked.is_empty() {
            say(format_args!(
                "warning: allowedRegistries in image.config.openshift.io/cluster would block pulls; add {}",
                blocked.join(" and ")
            ));
        }
    }
}
