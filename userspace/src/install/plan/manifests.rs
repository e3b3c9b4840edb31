//! Builds the objects to apply: renders the chart, adds `install`'s owner label and revision
//! annotation, and for `--airgap` adds the payload's ConfigMaps and a DaemonSet for each node
//! group.

use anyhow::{Context, Result};
use k8s_openapi::{
    api::{
        apps::v1::DaemonSet,
        core::v1::{
            ConfigMap, Namespace, NodeSelectorRequirement, NodeSelectorTerm, PodSpec,
            ResourceQuota, Secret, ServiceAccount,
        },
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::json;

use crate::{
    cluster::{
        api::{OWNER_LABEL, ObjectId, to_dynamic},
        pods::{DAEMON_SET_LABEL, REVISION_ANNOTATION},
    },
    hash,
    install::{
        airgap::{
            borrow::{ARCHITECTURE_LABEL, NodeGroup},
            payload::{Payload, PayloadPart},
        },
        chart::{self, Values},
    },
};

/// Every input that decides which objects are applied. `ClusterInfo::plan` makes the plan, and
/// [`Manifests::build`] turns it into objects.
pub struct InstallPlan {
    pub namespace: String,
    pub values: Values,
    /// towline's image from `--image`, which overrides the image in `values`.
    pub image: Option<String>,
    /// The packed binary for each architecture. Empty without `--airgap`.
    pub payloads: Vec<Payload>,
    /// Which image each node borrows. Empty without `--airgap`.
    pub groups: Vec<NodeGroup>,
}

/// The objects of one install. `install` applies the fields in the order of their declaration.
#[derive(Default)]
pub struct Manifests {
    /// The objects that must exist before a pod can be admitted, with the namespace first.
    pub prerequisites: Vec<DynamicObject>,
    /// All other objects except the DaemonSets, such as configuration and RBAC.
    pub supporting: Vec<DynamicObject>,
    pub daemon_sets: Vec<PlannedDaemonSet>,
}

/// A DaemonSet that `install` or `preload` will apply, and whose rollout it waits for.
pub struct PlannedDaemonSet {
    pub set: DaemonSet,
    /// The nodes that other DaemonSets serve. If this DaemonSet has a pod on such a node, the pod
    /// only stands by for its image, and is not waited for.
    pub stands_by_on: Vec<String>,
}

impl Manifests {
    pub fn build(plan: &InstallPlan) -> Result<Self> {
        let mut manifests = Self::default();
        let mut chart_set = None;
        for object in render(plan, &plan.values)? {
            let id = ObjectId::of(&object);
            let admits_pods = id.is::<ServiceAccount>()
                || id.is::<ResourceQuota>()
                || id.kind.kind == "SecurityContextConstraints";
            if id.is::<Namespace>() {
                manifests.prerequisites.insert(0, object);
            } else if admits_pods {
                manifests.prerequisites.push(object);
            } else if id.is::<DaemonSet>() {
                chart_set = Some(object.try_parse::<DaemonSet>()?);
            } else {
                manifests.supporting.push(object);
            }
        }
        let mut chart_set = chart_set.context("the chart has no DaemonSet")?;
        let mounted_config = manifests.mounted_config();

        for payload in &plan.payloads {
            manifests.add_payload(plan, payload, &chart_set.metadata)?;
        }
        if plan.payloads.is_empty() {
            if let Some(image) = &plan.image {
                set_image(pod_spec(&mut chart_set), image);
            }
            manifests.daemon_sets.push(PlannedDaemonSet {
                set: chart_set,
                stands_by_on: Vec::new(),
            });
        }
        for PlannedDaemonSet { set, .. } in &mut manifests.daemon_sets {
            let template = &mut set.spec.get_or_insert_default().template;
            // The revision covers the mounted configuration too. New routes therefore replace the
            // pods, and a finished rollout means that those routes are live.
            let revision = hash::sha256(json!([template, mounted_config]).to_string().as_bytes());
            let annotations = template
                .metadata
                .get_or_insert_default()
                .annotations
                .get_or_insert_default();
            annotations.insert(REVISION_ANNOTATION.into(), revision[..16].into());
        }
        Ok(manifests)
    }

    /// Every object, in the order in which `install` applies them.
    pub fn all(&self) -> Vec<DynamicObject> {
        let sets = self
            .daemon_sets
            .iter()
            .map(|planned| to_dynamic(&planned.set));
        self.prerequisites
            .iter()
            .chain(&self.supporting)
            .cloned()
            .chain(sets)
            .collect()
    }

    /// The content of the ConfigMap and the Secret that pods mount.
    fn mounted_config(&self) -> Vec<serde_json::Value> {
        let is_mounted = |object: &&DynamicObject| {
            let id = ObjectId::of(object);
            id.name == "towline" && (id.is::<ConfigMap>() || id.is::<Secret>())
        };
        self.supporting
            .iter()
            .filter(is_mounted)
            .map(|object| object.data.clone())
            .collect()
    }

    /// Adds one architecture's payload ConfigMaps and DaemonSets. The ConfigMaps copy all their
    /// metadata except the name from `base_metadata`.
    fn add_payload(
        &mut self,
        plan: &InstallPlan,
        payload: &Payload,
        base_metadata: &ObjectMeta,
    ) -> Result<()> {
        for PayloadPart { name, files } in &payload.parts {
            self.supporting.push(to_dynamic(&ConfigMap {
                metadata: ObjectMeta {
                    name: Some(name.clone()),
                    ..base_metadata.clone()
                },
                immutable: Some(true),
                binary_data: Some(files.clone()),
                data: None,
            }));
        }
        let mut values = plan.values.clone();
        let names: Vec<_> = payload.parts.iter().map(|part| &part.name).collect();
        values.set(
            "payload",
            json!({ "configMaps": names, "sha256": payload.sha256 }),
        );
        if plan.payloads.len() > 1 {
            values.merge(json!({ "nodeSelector": { ARCHITECTURE_LABEL: payload.architecture } }));
        }
        let rendered = render(plan, &values)?
            .into_iter()
            .find(|object| ObjectId::of(object).is::<DaemonSet>());
        let set: DaemonSet = rendered
            .context("the chart has no DaemonSet")?
            .try_parse()?;

        let groups = plan.groups.iter();
        for group in groups.filter(|group| group.architecture == payload.architecture) {
            let others = plan.groups.iter().filter(|other| *other != group);
            self.daemon_sets.push(PlannedDaemonSet {
                set: for_group(set.clone(), group),
                stands_by_on: others.flat_map(|other| other.nodes.clone()).collect(),
            });
        }
        Ok(())
    }
}

/// Renders the chart, and puts the owner label on every object.
fn render(plan: &InstallPlan, values: &Values) -> Result<Vec<DynamicObject>> {
    let mut objects = chart::render(&plan.namespace, values)?;
    for object in &mut objects {
        object
            .labels_mut()
            .insert(OWNER_LABEL.into(), plan.namespace.clone());
    }
    Ok(objects)
}

fn pod_spec(set: &mut DaemonSet) -> &mut PodSpec {
    set.spec
        .get_or_insert_default()
        .template
        .spec
        .get_or_insert_default()
}

fn set_image(pod: &mut PodSpec, image: &str) {
    for container in &mut pod.containers {
        container.image = Some(image.into());
    }
}

/// Adapts the chart's DaemonSet to one node group: its name, selector, image and nodes.
fn for_group(mut set: DaemonSet, group: &NodeGroup) -> DaemonSet {
    set.metadata.name = Some(group.name.clone());
    let spec = set.spec.get_or_insert_default();
    for labels in [
        &mut spec.selector.match_labels,
        &mut spec.template.metadata.get_or_insert_default().labels,
    ] {
        labels
            .get_or_insert_default()
            .insert(DAEMON_SET_LABEL.into(), group.name.clone());
    }
    let pod = pod_spec(&mut set);
    set_image(pod, &group.image);
    if !group.is_catch_all {
        pin(pod, &group.nodes);
    }
    set
}

/// Narrows the pod's node affinity to these nodes. A node matches if any term matches, and a term
/// matches if all its requirements do. A requirement on a field takes only one value, so every
/// existing term is repeated for each node.
fn pin(pod: &mut PodSpec, nodes: &[String]) {
    let affinity = pod
        .affinity
        .get_or_insert_default()
        .node_affinity
        .get_or_insert_default();
    let required = affinity
        .required_during_scheduling_ignored_during_execution
        .get_or_insert_default();
    let mut terms = std::mem::take(&mut required.node_selector_terms);
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    for node in nodes {
        for mut term in terms.iter().cloned() {
            term.match_fields
                .get_or_insert_default()
                .push(NodeSelectorRequirement {
                    key: "metadata.name".into(),
                    operator: "In".into(),
                    values: Some(vec![node.clone()]),
                });
            required.node_selector_terms.push(term);
        }
    }
}
