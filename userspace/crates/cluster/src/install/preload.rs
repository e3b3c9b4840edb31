//! `towline preload`: keeps the images of the routed registries' own pods on every node.
//!
//! A registry that serves its own image cannot start on a node that lacks the image. The kubelet
//! pulls and keeps the image of any container, so `preload` creates a DaemonSet with one container
//! for each image. Each container runs only towline's launcher, which waits for ever. No program
//! from the image runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use k8s_openapi::{
    ByteString,
    api::{
        apps::v1::DaemonSet,
        core::v1::{Affinity, ConfigMap, Node, Pod, ResourceQuota, Secret, Service},
    },
};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};
use towline_base::{
    config::{Config, ZARF_NAMESPACE},
    hash,
    problem::Problem,
    progress::progress,
};
use towline_kube::zarf_objects;

use super::{
    airgap::{binaries::Binary, borrow::is_catch_all},
    plan::{manifests::PlannedDaemonSet, platform::Platform},
    preload_cache,
    prepare::to_yaml,
    steps::{
        judge::{Expected, PodState},
        preflight, prune,
        rollout::{self, Maker, Rollout},
    },
};
use crate::cluster::{
    api::{Cluster, ConnectOptions, Installer, OWNER_LABEL, ObjectId, to_dynamic},
    nodes,
    pods::{
        self, ARCHITECTURE_LABEL, DAEMON_SET_LABEL, LAUNCHER_PATH, PRELOAD_NAME,
        REVISION_ANNOTATION,
    },
    routing::installed_config,
    snapshot::ClusterSnapshot,
    used_images::used_images,
};
use crate::survey;

/// The options of `towline preload`. The command line builds them from its flags, and then calls
/// [`Self::apply`] or [`Self::dry_run`].
pub struct Preload {
    /// Static builds to take the launcher from, in place of the running program or for other
    /// architectures.
    pub binaries: Vec<PathBuf>,
    /// How long to wait for the images to reach every node.
    pub timeout: Duration,
}

/// The images of the registries in one namespace, and the secrets for pulling them.
#[derive(Default)]
struct RegistryImages<'a> {
    images: BTreeSet<&'a str>,
    pull_secrets: BTreeSet<&'a str>,
}

/// Builds `preload`'s ConfigMaps and DaemonSets.
struct ObjectBuilder<'a> {
    /// The namespace that towline is installed in, for the owner label.
    towline_namespace: &'a str,
    /// Whether the nodes have several architectures, which each need a DaemonSet.
    has_mixed_architectures: bool,
    /// Whether to set the containers' user and group ids. OpenShift assigns user ids itself, and
    /// rejects others.
    sets_user: bool,
    /// The priority class of towline's own pods.
    priority_class: &'a str,
    /// The affinity of towline's own pods, which keeps them off virtual nodes.
    affinity: Option<&'a Affinity>,
}

/// The objects that `preload` applies.
#[derive(Default)]
struct PreloadPlan {
    /// Every object, including the DaemonSets.
    objects: Vec<DynamicObject>,
    sets: Vec<PlannedDaemonSet>,
    nodes: Vec<Node>,
}

impl Preload {
    /// Returns the objects that [`Self::apply`] would apply, as YAML.
    pub async fn dry_run(&self, connection: &ConnectOptions) -> Result<String> {
        let cluster = Cluster::connect_to_installation(connection, Installer::Any).await?;
        let snapshot = ClusterSnapshot::gather(&cluster).await?;
        let config = own_config(&cluster, &snapshot).await?;
        if config.cache.is_some() {
            let count = used_images(&snapshot, &config).len();
            progress(format_args!(
                "This would fill the cache with the images that pods use, {count} in all."
            ));
        }
        to_yaml(&self.plan(&cluster, &snapshot, &config).await?.objects)
    }

    /// Fills the cache if there is one. Applies the objects, waits until the nodes have the images, and prunes what an earlier
    /// `preload` left.
    pub async fn apply(&self, connection: &ConnectOptions) -> Result<()> {
        let cluster = Cluster::connect_to_installation(connection, Installer::Any).await?;
        let snapshot = ClusterSnapshot::gather(&cluster).await?;
        let config = own_config(&cluster, &snapshot).await?;
        let plan = self.plan(&cluster, &snapshot, &config).await?;
        if config.cache.is_none() {
            return self.apply_plan(&cluster, plan).await;
        }
        // The registry's own image matters most, so another image that fails must not keep it off the nodes.
        let filled = preload_cache::fill(&cluster, (&snapshot, &config), self.timeout).await;
        let applied = self.apply_plan(&cluster, plan).await;
        filled.and(applied)
    }

    async fn apply_plan(&self, cluster: &Cluster, plan: PreloadPlan) -> Result<()> {
        let PreloadPlan {
            objects,
            sets,
            nodes,
        } = plan;
        if sets.is_empty() {
            return prune::prune_preload(cluster, &[]).await;
        }
        preflight::permissions(cluster, &objects).await?;
        let mut new_quotas = Vec::new();
        for quota in objects
            .iter()
            .filter(|object| ObjectId::of(object).is::<ResourceQuota>())
        {
            if cluster.get_dynamic(&ObjectId::of(quota)).await?.is_none() {
                new_quotas.push(quota.clone());
            }
        }
        cluster.apply_all(&new_quotas).await?;
        if let Err(refusal) = check_admission(cluster, &sets, &nodes).await {
            for quota in &new_quotas {
                cluster.delete(&ObjectId::of(quota)).await?;
            }
            return Err(refusal);
        }
        cluster.apply_all(&objects).await?;
        let expected: Vec<_> = sets
            .iter()
            .map(|planned| Expected::of(planned, &nodes))
            .collect();
        let mut rollout = Rollout::new(cluster, self.timeout);
        let count = rollout::require_ready(
            &rollout
                .await_pods(&expected, Maker::Controller, assess)
                .await?,
        )?;
        prune::prune_preload(cluster, &objects).await?;
        progress(format_args!(
            "The images are on {count} {}, and will be on those that join. Run this again when a registry's version changes.",
            if count == 1 { "node" } else { "nodes" }
        ));
        Ok(())
    }

    async fn plan(
        &self,
        cluster: &Cluster,
        snapshot: &ClusterSnapshot,
        config: &Config,
    ) -> Result<PreloadPlan> {
        let by_namespace = images_by_namespace(snapshot, config);
        if by_namespace.is_empty() {
            if config.cache.is_none() {
                progress(why_nothing_is_kept(cluster, snapshot).await?);
            }
            return Ok(PreloadPlan::default());
        }
        let mut own_sets = snapshot.daemon_sets.iter().filter(|set| is_catch_all(set));
        let own_set = own_sets.find(|set| set.namespace().as_ref() == Some(&cluster.namespace));
        let own_pod = own_set.and_then(pods::template_spec);
        // Where nodes pull at every start, only the cache helps.
        let own_policy =
            own_pod.and_then(|pod| pods::own_container(pod)?.image_pull_policy.as_deref());
        if config.cache.is_some() && own_policy == Some("Always") {
            return Ok(PreloadPlan::default());
        }
        let binaries = Binary::read_all(&self.binaries)?;
        let binaries = Binary::choose(
            &binaries,
            &Vec::from_iter(&snapshot.nodes),
            &BTreeSet::new(),
        )?;
        // Where towline's own pods need a quota for their priority class, as on GKE, so do these.
        let quotas: Vec<ResourceQuota> = cluster
            .list(Some(&cluster.namespace), pods::TOWLINE_SELECTOR)
            .await?;
        let builder = ObjectBuilder {
            priority_class: own_pod
                .and_then(|pod| pod.priority_class_name.as_deref())
                .unwrap_or_default(),
            affinity: own_pod.and_then(|pod| pod.affinity.as_ref()),
            towline_namespace: &cluster.namespace,
            has_mixed_architectures: binaries.len() > 1,
            sets_user: !Platform::detect(cluster).await?.is_openshift(),
        };
        let mut objects = Vec::new();
        let mut sets = Vec::new();
        for (namespace, registry) in &by_namespace {
            progress(format_args!(
                "Keeping {} on every node, from the namespace {namespace}.",
                nodes::format_names(&registry.images)
            ));
            if let Some(quota) = quotas.first() {
                let metadata = serde_json::from_value(builder.metadata(namespace, PRELOAD_NAME))?;
                objects.push(to_dynamic(&ResourceQuota {
                    metadata,
                    spec: quota.spec.clone(),
                    status: None,
                }));
            }
            for binary in &binaries {
                let launcher = builder.launcher_config_map(namespace, binary)?;
                let set = builder.daemon_set(namespace, registry, binary, &launcher)?;
                refuse_if_selected(snapshot, &set)?;
                objects.extend([to_dynamic(&launcher), to_dynamic(&set)]);
                sets.push(PlannedDaemonSet {
                    set,
                    has_image: None,
                });
            }
        }
        Ok(PreloadPlan {
            objects,
            sets,
            nodes: snapshot.nodes.clone(),
        })
    }
}

async fn check_admission(
    cluster: &Cluster,
    sets: &[PlannedDaemonSet],
    nodes: &[Node],
) -> Result<()> {
    for PlannedDaemonSet { set, .. } in sets {
        if pods::always_pulls(&preflight::admission(cluster, set, nodes, None).await?) {
            bail!(Problem::new(
                "under AlwaysPullImages a registry pulls its image at each start even if the node has it, so preloading cannot help",
                "run `towline install --cache 10Gi` and then this again, have its image come from another registry, or turn the plugin off",
            ));
        }
    }
    Ok(())
}

async fn own_config(cluster: &Cluster, snapshot: &ClusterSnapshot) -> Result<Config> {
    let installed: Vec<_> = snapshot
        .daemon_sets
        .iter()
        .filter(|set| set.namespace().as_ref() == Some(&cluster.namespace))
        .collect();
    ensure!(
        !snapshot.daemon_sets.is_empty(),
        Problem::new("towline is not installed", "install it first")
    );
    ensure!(
        !installed.is_empty(),
        Problem::new(
            format!(
                "towline is not installed in the namespace {}",
                cluster.namespace
            ),
            "give its --namespace"
        )
    );
    let config = installed_config(cluster, installed).await?;
    Ok(config.ok_or_else(|| {
        Problem::new(
            "towline's config file is missing or invalid",
            "install it again, which restores that",
        )
    })?)
}

/// Collects the images of the pods behind routed Services, by namespace. Each image is spelled as
/// the registry's pod spells it, because the kubelet's records of pull credentials go by that
/// spelling.
fn images_by_namespace<'a>(
    snapshot: &'a ClusterSnapshot,
    config: &Config,
) -> BTreeMap<String, RegistryImages<'a>> {
    let mut all: BTreeMap<String, RegistryImages> = BTreeMap::new();
    let routed: Vec<_> = snapshot
        .services
        .iter()
        .filter(|service| !snapshot.routing(config).ports_of(service).is_empty())
        .collect();
    for pod in routed
        .into_iter()
        .flat_map(|service| snapshot.behind(service))
    {
        let registry = all.entry(pod.namespace.clone()).or_default();
        registry.images.extend(pod.image_names());
        registry
            .pull_secrets
            .extend(pod.pull_secrets.iter().map(String::as_str));
    }
    all
}

/// Says why no pod has to hold a registry's image, or fails if one should.
async fn why_nothing_is_kept(cluster: &Cluster, snapshot: &ClusterSnapshot) -> Result<String> {
    if let Some(problem) = survey::dead_injectors(snapshot) {
        bail!(problem);
    } else if !snapshot.zarf_ports.is_empty() {
        return Ok(format!(
            "No preload is needed: in proxy mode, Zarf's injector serves the registry's image. It cannot on a node with a new pause image, so before you upgrade Kubernetes, {}.",
            survey::injector_remedies()
        ));
    }
    let state: Option<Secret> = cluster
        .get(Some(ZARF_NAMESPACE), zarf_objects::STATE_SECRET)
        .await?;
    let registry: Option<Service> = cluster
        .get(Some(ZARF_NAMESPACE), zarf_objects::REGISTRY)
        .await?;
    if state.is_none() || registry.is_some() {
        bail!(Problem::new(
            "no route leads to a Service that has pods",
            "run this once the registry is there, as after `zarf init`",
        ));
    }
    Ok("There is nothing to keep: Zarf uses an external registry.".into())
}

impl ObjectBuilder<'_> {
    fn metadata(&self, namespace: &str, name: &str) -> Value {
        let labels = json!({
            "app.kubernetes.io/name": PRELOAD_NAME,
            OWNER_LABEL: self.towline_namespace,
            "zarf.dev/agent": "ignore",
        });
        json!({ "name": name, "namespace": namespace, "labels": labels })
    }

    fn launcher_config_map(&self, namespace: &str, binary: &Binary) -> Result<ConfigMap> {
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
        registry: &RegistryImages,
        binary: &Binary,
        launcher: &ConfigMap,
    ) -> Result<DaemonSet> {
        let mut name = PRELOAD_NAME.to_owned();
        let node_selector =
            json!({ "kubernetes.io/os": "linux", ARCHITECTURE_LABEL: binary.architecture });
        if self.has_mixed_architectures {
            name = format!("{PRELOAD_NAME}-{}", binary.architecture);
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
        let container = |(number, image): (usize, &&str)| {
            json!({
                "name": format!("image-{number}"),
                "image": image,
                "imagePullPolicy": if pods::is_local_name(image) { "Never" } else { "IfNotPresent" },
                "command": [LAUNCHER_PATH, "wait"],
                "securityContext": security,
                "resources": { "requests": { "cpu": "1m", "memory": "4Mi" }, "limits": { "cpu": "100m", "memory": "32Mi" } },
                "volumeMounts": [{ "name": "payload", "mountPath": "/payload", "readOnly": true }],
            })
        };
        // Unlike a plain ConfigMap volume, a projected volume is in memory, and so is never mounted
        // noexec.
        let sources = json!([{ "configMap": { "name": launcher.name_any() } }]);
        let pod = json!({
            "containers": registry.images.iter().enumerate().map(container).collect::<Vec<_>>(),
            "imagePullSecrets": registry.pull_secrets.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>(),
            "volumes": [{ "name": "payload", "projected": { "defaultMode": 0o555, "sources": sources } }],
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // As process 1, the launcher ignores the stop signal and ends only on SIGKILL. The
            // launcher has no work to finish, so a grace period would only be a delay.
            "terminationGracePeriodSeconds": 0,
            // Under disk pressure the kubelet evicts all but critical pods, and then collects their images.
            "priorityClassName": self.priority_class,
            "tolerations": [{ "operator": "Exists" }],
            "nodeSelector": node_selector,
            "affinity": self.affinity,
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

/// Fails if a Service would select the DaemonSet's pods. That Service would send pulls to pods that
/// serve nothing.
fn refuse_if_selected(snapshot: &ClusterSnapshot, set: &DaemonSet) -> Result<()> {
    let pod = pods::from_template(set);
    let mut services_in_namespace = snapshot
        .services
        .iter()
        .filter(|service| service.namespace() == set.namespace());
    match services_in_namespace
        .find(|service| pods::selects(service, |key| pod.labels().get(key).map(String::as_str)))
    {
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

/// A preload pod's failed pull points to the registry, rather than to towline's image.
fn assess(pod: &Pod) -> PodState {
    match pods::pull_failure(pod) {
        Some(why) => PodState::Faulty(Problem::new(
            format!("it cannot pull an image ({why})"),
            "the registry has to be up for this; see `towline status --cluster`",
        )),
        None => PodState::of(pod),
    }
}
