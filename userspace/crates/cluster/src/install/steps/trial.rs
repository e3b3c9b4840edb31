//! Starts the new pod once on each node that has towline, before any DaemonSet is changed.
//!
//! A failed rollout is rolled back, but an install that is killed cannot do that. Its DaemonSet would keep
//! a template that cannot start, and Kubernetes deletes an old pod that is unready for a moment. So a
//! template reaches a DaemonSet only after it has run wherever there is something to lose.
//!
//! A trial pod loads the new config and its trust files, but serves no route, so it takes no pull.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::{EnvVar, Node, Pod};
use kube::ResourceExt;
use towline_base::problem::Problem;

use super::{
    api::ClusterApi,
    judge::{Expected, PodState, Progress},
    purpose::Purpose,
    rollout::Rollout,
    test_pods,
};
use crate::{
    cluster::{nodes, pods, scheduling, snapshot::ClusterSnapshot},
    install::plan::manifests::{PlannedDaemonSet, START_ANNOTATION},
};

/// Fails unless the new pod becomes ready on each node that has towline, and no pod that started in the same way.
/// Unless `is_forced`, also fails if the change would stop a route.
pub(super) async fn run(
    rollout: &mut Rollout<'_, impl ClusterApi>,
    snapshot: &ClusterSnapshot,
    sets: &[PlannedDaemonSet],
    is_forced: bool,
) -> Result<()> {
    let api = rollout.observer.api;
    let installed = snapshot.installed_in(api.namespace());
    let serving = installed.iter().flat_map(|set| snapshot.pods_of(set));
    let serving: Vec<&Pod> = serving.filter(|pod| pods::is_serving(pod)).collect();
    let serving_on: BTreeMap<_, _> = serving
        .iter()
        .map(|&pod| (pods::node_of(pod), pod))
        .collect();
    let can_start_pods = nodes::can_start_pods(&snapshot.nodes);
    let has_towline = |node: &Node| installed.iter().any(|set| scheduling::is_on(set, node));

    let (mut has_run, mut is_needed) = (false, false);
    for planned in sets {
        let start = pods::template_annotation(&planned.set, START_ANNOTATION);
        let alike = serving
            .iter()
            .filter(|pod| pod.annotations().get(START_ANNOTATION) == start);
        let alike: BTreeSet<&str> = alike.map(|pod| pods::node_of(pod)).collect();
        let untried = snapshot.nodes.iter().filter(|node| {
            planned.serves(node) && has_towline(node) && !alike.contains(node.name_any().as_str())
        });
        is_needed |= untried.clone().next().is_some();
        has_run |= !alike.is_empty();
        let nodes: Vec<_> = untried
            .filter(|node| can_start_pods(node))
            .map(ResourceExt::name_any)
            .collect();
        if nodes.is_empty() {
            continue;
        }
        api.say(format_args!(
            "Trying the new pod beside the old one on each node, {} in all.",
            nodes.len()
        ));

        let mut set = test_pods::template(Purpose::Trial, &planned.set);
        for container in &mut pods::template_spec_mut(&mut set).containers {
            container.env.get_or_insert_default().push(EnvVar {
                name: "TOWLINE_CHECK_CONFIG".into(),
                value: Some("true".into()),
                value_from: None,
            });
        }
        // Nodes share their routes, so one node of each batch stands for the rest.
        let compare = async |batch: &[Progress]| {
            let mut passed = batch.iter().filter(|one| one.state == PodState::Ready);
            has_run |= passed.clone().next().is_some();
            let pair = passed.find_map(|one| Some((*serving_on.get(one.node)?, one.pod.as_ref()?)));
            match pair {
                Some((old, trial)) if !is_forced => api.compare_routes(old, trial).await,
                _ => Ok(()),
            }
        };
        test_pods::run(
            rollout,
            &Expected { set: &set, nodes },
            PodState::of,
            compare,
        )
        .await?;
    }
    if is_needed && !has_run {
        bail!(Problem::new(
            "no node that has towline is up to try the new pod on",
            "run this again once one is"
        ));
    }
    Ok(())
}
