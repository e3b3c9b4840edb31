//! The objects to apply: what the chart renders, with install's marks and its payload.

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
            payload::Payload,
        },
        chart::{self, Values},
    },
};

/// All that decides what is applied.
pub struct InstallPlan {
    pub namespace: String,
    pub values: Values,
    pub image: Option<String>,
    /// Both are empty unless the install is air-gapped.
    pub payloads: Vec<Payload>,
    pub groups: Vec<NodeGroup>,
}

/// In the order in which they are applied.
#[derive(Default)]
pub struct Manifests {
    /// What must exist before a pod can be tried.
    pub prerequisites: Vec<DynamicObject>,
    pub supporting: Vec<DynamicObject>,
    pub daemon_sets: Vec<PlannedDaemonSet>,
}

pub struct PlannedDaemonSet {
    pub set: DaemonSet,
    /// The nodes that other DaemonSets serve. A pod of this one only stands by there.
    pub stands_by_on: Vec<String>,
}

impl Manifests {
    pub fn build(plan: &InstallPlan) -> Result<Self> {
        let mut manifests = Self::default();
        let mut plain_set = None;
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
                plain_set = Some(object.try_parse::<DaemonSet>()?);
            } else {
                manifests.supporting.push(object);
            }
        }
        let mut plain_set = plain_set.context("the chart has no DaemonSet")?;
        let settings = manifests.settings();

        for payload in &plan.payloads {
            manifests.add_payload(plan, payload, &plain_set.metadata)?;
        }
        if plan.payloads.is_empty() {
            if let Some(image) = &plan.image {
                set_image(pod_spec(&mut plain_set), image);
            }
            manifests.daemon_sets.push(PlannedDaemonSet {
                set: plain_set,
                stands_by_on: Vec::new(),
            });
        }
        for PlannedDaemonSet { set, .. } in &mut manifests.daemon_sets {
            let template = &mut set.spec.get_or_insert_default().template;
            // With the settings in it, a finished rollout means that the new routes are live.
            let revision = hash::sha256(json!([template, settings]).to_string().as_bytes());
            let annotations = template
                .metadata
                .get_or_insert_default()
                .annotations
                .get_or_insert_default();
            annotations.insert(REVISION_ANNOTATION.into(), revision[..16].into());
        }
        Ok(manifests)
    }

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
    fn settings(&self) -> Vec<serde_json::Value> {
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

    /// Adds one architecture's ConfigMaps and DaemonSets.
    fn add_payload(
        &mut self,
        plan: &InstallPlan,
        payload: &Payload,
        like: &ObjectMeta,
    ) -> Result<()> {
        for (name, files) in &payload.parts {
            self.supporting.push(to_dynamic(&ConfigMap {
                metadata: ObjectMeta {
                    name: Some(name.clone()),
                    ..like.clone()
                },
                immutable: Some(true),
                binary_data: Some(files.clone()),
                data: None,
            }));
        }
        let mut values = plan.values.clone();
        let names: Vec<_> = payload.parts.iter().map(|(name, _)| name).collect();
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

/// Narrows the pod's node affinity to these nodes. A node matches if any term matches, a term
/// matches if all its requirements do, and a requirement on a field takes one value.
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
