//! `towline preload`: keeps the images of the routed registries' own pods on every node.
//!
//! A registry that serves its own image cannot start on a node without it. The kubelet pulls and
//! keeps the image of any container, so a DaemonSet has one for each, in which towline's launcher
//! waits and nothing of the image runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail};
use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::DaemonSet,
        core::v1::{ConfigMap, Pod},
    },
};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};

use super::{
    airgap::{binaries::Binary, borrow::ARCHITECTURE_LABEL},
    apply::to_yaml,
    plan::{manifests::PlannedDaemonSet, platform::Platform},
    steps::{preflight, prune, rollout::Rollout},
};
use crate::{
    cluster::{
        api::{Cluster, ConnectOptions, OWNER_LABEL, to_dynamic},
        nodes,
        pods::{self, DAEMON_SET_LABEL, LAUNCHER_PATH, PRELOAD_NAME, REVISION_ANNOTATION},
        routing::installed_config,
        snapshot::ClusterSnapshot,
    },
    hash,
    problem::Problem,
    progress::progress,
};

pub struct Preload {
    /// Static builds whose launchers to use, beside this program's own.
    pub binaries: Vec<PathBuf>,
    pub timeout: Duration,
}

/// What the registries of one namespace need.
#[derive(Default)]
struct Needs<'a> {
    images: BTreeSet<&'a str>,
    pull_secrets: BTreeSet<&'a str>,
}

/// How the objects are made.
struct Blueprint<'a> {
    /// The namespace of towline itself.
    installation: &'a str,
    is_mixed: bool,
    /// OpenShift assigns user ids itself, and rejects others.
    sets_user: bool,
}

impl Preload {
    pub async fn dry_run(&self, connection: &ConnectOptions) -> Result<String> {
        let (objects, _) = self.plan(&Cluster::connect(connection).await?).await?;
        to_yaml(&objects)
    }

    pub async fn apply(&self, connection: &ConnectOptions) -> Result<()> {
        let cluster = Cluster::connect(connection).await?;
        let (objects, sets) = self.plan(&cluster).await?;
        preflight::permissions(&cluster, &objects).await?;
        for PlannedDaemonSet { set, .. } in &sets {
            if pods::always_pulls(&preflight::admission(&cluster, set).await?) {
                bail!(Problem::new(
                    "under AlwaysPullImages a registry pulls its image at each start even if the node has it, so preloading cannot help",
                    "have its image come from another registry, or turn the plugin off",
                ));
            }
        }
        cluster.apply_all(&objects).await?;
        let sets: Vec<_> = sets.iter().collect();
        let count = Rollout::new(&cluster, self.timeout, fault)
            .await_ready(&sets)
            .await?;
        prune::prune_preload(&cluster, &objects).await?;
        progress(format_args!(
            "The images are on {count} {}, and will be on those that join. Run this again when a registry's version changes.",
            if count == 1 { "node" } else { "nodes" }
        ));
        Ok(())
    }

    /// All objects, and the DaemonSets among them.
    async fn plan(&self, cluster: &Cluster) -> Result<(Vec<DynamicObject>, Vec<PlannedDaemonSet>)> {
        let snapshot = ClusterSnapshot::gather(cluster).await?;
        let needs = needs(cluster, &snapshot).await?;
        let binaries = Binary::for_nodes(&self.binaries, &snapshot.nodes)?;
        let blueprint = Blueprint {
            installation: &cluster.namespace,
            is_mixed: binaries.len() > 1,
            sets_user: !Platform::detect(cluster).await?.is_openshift(),
        };
        let mut objects = Vec::new();
        let mut sets = Vec::new();
        for (namespace, needs) in &needs {
            progress(format_args!(
                "Keeping {} on every node, from the namespace {namespace}.",
                nodes::format_names(&needs.images)
            ));
            for binary in &binaries {
                let launcher = blueprint.launcher(namespace, binary)?;
                let set = blueprint.daemon_set(namespace, needs, binary, &launcher)?;
                refuse_if_selected(&snapshot, &set)?;
                objects.extend([to_dynamic(&launcher), to_dynamic(&set)]);
                sets.push(PlannedDaemonSet {
                    set,
                    stands_by_on: Vec::new(),
                });
            }
        }
        Ok((objects, sets))
    }
}

/// By namespace. Images are spelled as the registries' pods spell them, since that is what the
/// kubelet's records of credentials go by.
async fn needs<'a>(
    cluster: &Cluster,
    snapshot: &'a ClusterSnapshot,
) -> Result<BTreeMap<String, Needs<'a>>> {
    let here = snapshot.daemon_sets.iter();
    let here: Vec<_> = here
        .filter(|set| set.namespace().as_ref() == Some(&cluster.namespace))
        .collect();
    let config = installed_config(cluster, here.iter().copied()).await?;
    let Some(config) = config.filter(|_| !here.is_empty()) else {
        bail!(Problem::new(
            format!(
                "there is no towline with readable routes in the namespace {}",
                cluster.namespace
            ),
            "install it first, or give --namespace",
        ));
    };
    let mut all: BTreeMap<String, Needs> = BTreeMap::new();
    let routed: Vec<_> = snapshot
        .services
        .iter()
        .filter(|service| !snapshot.routing(&config).ports_of(service).is_empty())
        .collect();
    for pod in routed
        .into_iter()
        .flat_map(|service| pods::behind_service(service, &snapshot.pods))
    {
        let needs = all.entry(pod.namespace().unwrap_or_default()).or_default();
        needs.images.extend(pods::images(pod));
        needs.pull_secrets.extend(pods::pull_secrets(pod));
    }
    if all.is_empty() {
        bail!(Problem::new(
            "no route leads to a Service that has pods",
            "run this once the registry is there, as after `zarf init`",
        ));
    }
    Ok(all)
}

impl Blueprint<'_> {
    fn metadata(&self, namespace: &str, name: &str) -> Value {
        let labels = json!({
            "app.kubernetes.io/name": PRELOAD_NAME,
            OWNER_LABEL: self.installation,
            "zarf.dev/agent": "ignore",
        });
        json!({ "name": name, "namespace": namespace, "labels": labels })
    }

    fn launcher(&self, namespace: &str, binary: &Binary) -> Result<ConfigMap> {
        let name = format!("{PRELOAD_NAME}-{:.12}", hash::sha256(&binary.launcher));
        Ok(ConfigMap {
            metadata: serde_json::from_value(self.metadata(namespace, &name))?,
            immutable: Some(true),
            binary_data: Some([("launcher".into(), ByteString(binary.launcher.clone()))].into()),
            data: None,
        })
    }

    fn daemon_set(
        &self,
        namespace: &str,
        needs: &Needs,
        binary: &Binary,
        launcher: &ConfigMap,
    ) -> Result<DaemonSet> {
        let mut name = PRELOAD_NAME.to_owned();
        let mut node_selector = json!({ "kubernetes.io/os": "linux" });
        if self.is_mixed {
            name = format!("{PRELOAD_NAME}-{}", binary.architecture);
            node_selector[ARCHITECTURE_LABEL] = binary.architecture.into();
        }
        let mut security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": { "drop": ["ALL"] },
            "seccompProfile": { "type": "RuntimeDefault" },
        });
        if self.sets_user {
            security["runAsUser"] = 65532.into();
            security["runAsGroup"] = 65532.into();
        }
        let container = |(number, image)| {
            json!({
                "name": format!("image-{number}"),
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": [LAUNCHER_PATH, "wait"],
                "securityContext": security,
                "resources": { "requests": { "cpu": "1m", "memory": "4Mi" }, "limits": { "cpu": "100m", "memory": "32Mi" } },
                "volumeMounts": [{ "name": "payload", "mountPath": "/payload", "readOnly": true }],
            })
        };
        // Unlike a plain ConfigMap volume, a projected one is in memory, which is never noexec.
        let sources = json!([{ "configMap": { "name": launcher.name_any() } }]);
        let pod = json!({
            "containers": needs.images.iter().enumerate().map(container).collect::<Vec<_>>(),
            "imagePullSecrets": needs.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            "volumes": [{ "name": "payload", "projected": { "defaultMode": 0o555, "sources": sources } }],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // As process 1 the launcher hears no signal but the last, and it has nothing to finish.
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{ "operator": "Exists" }],
            "nodeSelector": node_selector,
        });

        let metadata = self.metadata(namespace, &name);
        let mut labels = metadata["labels"].clone();
        labels[DAEMON_SET_LABEL] = name.as_str().into();
        let revision = &hash::sha256(pod.to_string().as_bytes())[..16];
        let spec = json!({
            "selector": { "matchLabels": { DAEMON_SET_LABEL: name } },
            "updateStrategy": { "rollingUpdate": { "maxUnavailable": "25%" } },
            "template": { "metadata": { "labels": labels, "annotations": { REVISION_ANNOTATION: revision } }, "spec": pod },
        });
        Ok(serde_json::from_value(
            json!({ "metadata": metadata, "spec": spec }),
        )?)
    }
}

/// Such a Service would send pulls to pods that serve nothing.
fn refuse_if_selected(snapshot: &ClusterSnapshot, set: &DaemonSet) -> Result<()> {
    let pod = pods::from_template(set);
    let mut neighbours = snapshot
        .services
        .iter()
        .filter(|service| service.namespace() == set.namespace());
    match neighbours.find(|service| pods::selects_labels(service, pod.labels())) {
        Some(service) => bail!(Problem::new(
            format!(
                "the Service {} would select the pods that keep the images",
                pods::full_name(service)
            ),
            "give it a selector that is particular to its own pods",
        )),
        None => Ok(()),
    }
}

fn fault(pod: &Pod) -> Option<Problem> {
    match pods::pull_failure(pod) {
        Some(why) => Some(Problem::new(
            format!("it cannot pull an image ({why})"),
            "the registry has to be up for this; see `towline status --cluster`",
        )),
        None => pods::fault(pod),
    }
}
