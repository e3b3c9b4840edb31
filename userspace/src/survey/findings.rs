//! Finds the problems that no single node can see, from the cluster's objects alone.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::ResourceExt;

use super::{ask::serving_pods, registries, rollouts, unrouted};
use crate::{
    cluster::{
        api::{ApiError, Cluster, explain_rbac},
        nodes, pods,
        routing::{installed_config, node_ports},
        snapshot::ClusterSnapshot,
        workloads::Workload,
    },
    config::Config,
    problem::Problem,
};

/// The first version of CRI-O that does not fall back to plain HTTP on loopback.
const FIRST_CRI_O_REQUIRING_TLS: [u32; 2] = [1, 35];

/// The cluster-wide problems and warnings that `status --cluster` and `doctor --cluster` print.
#[derive(Default)]
pub struct Findings {
    /// Faults that make pulls fail, either already or after the next restart.
    pub problems: Vec<Problem>,
    /// Risks that do not fail pulls yet, and checks that could not run.
    pub warnings: Vec<Problem>,
}

/// Runs every check. The findings are sorted and have no duplicates.
pub async fn gather(cluster: &Cluster, snapshot: &ClusterSnapshot) -> Result<Findings> {
    let mut findings = Findings::default();
    let Some(first_set) = snapshot.daemon_sets.first() else {
        findings.problems.push(nothing_installed(snapshot));
        return Ok(findings);
    };
    let config = installed_config(cluster, &snapshot.daemon_sets)
        .await
        .map_err(explain_rbac)?;
    match &config {
        Some(config) => findings.problems.extend(unrouted::failing_pulls(snapshot, snapshot.routing(config), first_set)),
        None => findings.warnings.push(Problem::new(
            "towline's config file is missing or invalid, so its routes are not checked against the cluster",
            "run `towline install` or `helm upgrade` again, which restores it",
        )),
    }
    let config = config.unwrap_or_default();
    for registry in registries::self_hosted(snapshot, snapshot.routing(&config)) {
        findings.problems.extend(registry.deadlock(snapshot));
        findings.warnings.extend(registry.deadlock_risk(snapshot));
    }
    findings.problems.extend(registries::stale_preloads(
        snapshot,
        snapshot.routing(&config),
    ));
    for set in &snapshot.daemon_sets {
        findings
            .warnings
            .extend(rollouts::unfinished_install(cluster, set).await);
        findings
            .problems
            .extend(rollouts::stuck(cluster, snapshot, set).await);
    }
    findings.problems.extend(zarf_proxy_mode(snapshot, &config));
    findings.check_node_trust(snapshot);

    // These checks create a dry-run pod and access reviews, which read-only credentials do not
    // allow. A failure to run them is therefore only a warning.
    for set in &snapshot.daemon_sets {
        let checks = async {
            findings.check_pull_policy(cluster, snapshot, set).await?;
            findings.check_permissions(cluster, set).await
        };
        if let Err(error) = checks.await {
            let cause = format!(
                "cannot check admission and permissions for {}: {error}",
                pods::full_name(set)
            );
            findings.warnings.push(Problem::caused_by(cause));
        }
    }
    for list in [&mut findings.problems, &mut findings.warnings] {
        list.sort();
        list.dedup();
    }
    Ok(findings)
}

/// The remedy discovers the namespace of a NodePort that pods pull from, if there is one besides Zarf's.
fn nothing_installed(snapshot: &ClusterSnapshot) -> Problem {
    let images = snapshot.workloads.iter().flat_map(Workload::image_names);
    let ports: BTreeSet<u16> = images.filter_map(pods::loopback_port).collect();
    let mut services = snapshot.services.iter();
    let registry = services.find(|service| node_ports(service).any(|port| ports.contains(&port)));
    let remedy = match registry
        .and_then(ResourceExt::namespace)
        .filter(|namespace| namespace != "zarf")
    {
        Some(namespace) => format!("run `towline install --discover {namespace} --airgap`"),
        None => "for Zarf's registry, run `towline install --preset zarf --airgap`".into(),
    };
    Problem::new("towline is not installed", remedy)
}

/// Reports Zarf's proxy mode if towline discovers the `zarf` namespace. In proxy mode Zarf's
/// registry has no NodePort, and Zarf runs a proxy of its own that CRI-O cannot use.
fn zarf_proxy_mode(snapshot: &ClusterSnapshot, config: &Config) -> Option<Problem> {
    let mut in_zarf = snapshot
        .workloads
        .iter()
        .filter(|pod| pod.namespace == "zarf");
    let has_proxy = in_zarf.any(|pod| pod.owner.as_deref() == Some("zarf-registry-proxy"));
    (has_proxy
        && config
            .discover
            .iter()
            .any(|entry| entry.namespace == "zarf"))
    .then(|| {
        Problem::new(
            "Zarf is in proxy mode, in which its registry has no NodePort for towline to route",
            "run `zarf init --registry-mode=nodeport`",
        )
    })
}

impl Findings {
    /// Reports CRI-O nodes on which towline runs without node trust, and so without TLS.
    fn check_node_trust(&mut self, snapshot: &ClusterSnapshot) {
        const REMEDY: &str = "run `towline install` again, or set the chart's nodeTrust.dir to /etc/containers/certs.d";
        let serving = serving_pods(snapshot);
        let lacks_trust = |name: &str| {
            let container = serving.get(name).and_then(|pod| pods::main_container(pod));
            container.is_some_and(|container| {
                !container
                    .env
                    .iter()
                    .flatten()
                    .any(|variable| variable.name == "TOWLINE_NODE_TRUST_DIR")
            })
        };
        let affected = |requires_tls: bool| {
            nodes::names_where(&snapshot.nodes, |node| {
                let version = nodes::runtime_version(node, "cri-o");
                version.is_some_and(|version| {
                    (*version >= FIRST_CRI_O_REQUIRING_TLS[..]) == requires_tls
                }) && lacks_trust(&node.name_any())
            })
        };
        if let Some(names) = affected(true) {
            let cause = format!(
                "CRI-O on {names} wants TLS on loopback, and towline runs there without node trust"
            );
            self.problems.push(Problem::new(cause, REMEDY));
        }
        if let Some(names) = affected(false) {
            let cause = format!(
                "CRI-O on {names} will want TLS on loopback from 1.35, and towline runs there without node trust"
            );
            self.warnings.push(Problem::new(cause, REMEDY));
        }
    }

    /// Reports `AlwaysPullImages` if it was turned on after the install. Pods from before the
    /// plugin keep running, so the need to pull would only show when they are replaced.
    async fn check_pull_policy(
        &mut self,
        cluster: &Cluster,
        snapshot: &ClusterSnapshot,
        set: &DaemonSet,
    ) -> Result<(), ApiError> {
        let next_pod = pods::from_template(set);
        let has_unproven_pods = snapshot
            .pods_of(set)
            .any(|pod| !pods::always_pulls(pod) || pods::pull_failure(pod).is_some());
        if pods::always_pulls(&next_pod) || !has_unproven_pods {
            return Ok(());
        }
        if pods::always_pulls(&cluster.create(&next_pod, true).await?) {
            let image: String = pods::images(&next_pod).collect();
            if pods::is_local_name(&image) {
                self.problems.push(Problem::new(
                    format!("AlwaysPullImages has been turned on, so a new pod of towline would pull {image}, unverified, from whatever holds its node's port 443"),
                    "install again with the image of a registry that nodes can pull from, or turn the plugin off",
                ));
                return Ok(());
            }
            self.problems.push(Problem::new(
                format!("AlwaysPullImages has been turned on, so a new pod of towline starts only where {image} can be pulled"),
                "run `towline install` again, which tries that on each node. With Helm, try it, and set image.pullPolicy to Always",
            ));
        }
        Ok(())
    }

    /// Checks that the DaemonSet's service account may still list and watch Services and
    /// EndpointSlices in the namespaces that its routes use.
    async fn check_permissions(
        &mut self,
        cluster: &Cluster,
        set: &DaemonSet,
    ) -> Result<(), ApiError> {
        let account_namespace = set.namespace().unwrap_or_default();
        let account =
            pods::template_spec(set).and_then(|spec| spec.service_account_name.as_deref());
        let account = account.unwrap_or("default");
        for namespace in installed_config(cluster, [set])
            .await?
            .unwrap_or_default()
            .namespaces()
        {
            let lost_permission = |resource: &str| {
                Problem::new(
                    format!(
                        "towline's service account {account_namespace}/{account} may no longer list and watch {resource} in {namespace}"
                    ),
                    "run `towline install` or `helm upgrade` again, which restores its Role",
                )
            };
            if !may_watch(
                cluster,
                (&account_namespace, account),
                &namespace,
                ("", "services"),
            )
            .await?
            {
                self.problems.push(lost_permission("services"));
            } else if !may_watch(
                cluster,
                (&account_namespace, account),
                &namespace,
                ("discovery.k8s.io", "endpointslices"),
            )
            .await?
            {
                self.warnings
                    .push(lost_permission("endpointslices").with_note("using ClusterIPs instead"));
            }
        }
        Ok(())
    }
}

/// Asks the API server whether the service account may both list and watch a resource in
/// `namespace`.
async fn may_watch(
    cluster: &Cluster,
    (account_namespace, account): (&str, &str),
    namespace: &str,
    (group, resource): (&str, &str),
) -> Result<bool, ApiError> {
    for verb in ["list", "watch"] {
        let groups = [
            "system:authenticated".into(),
            "system:serviceaccounts".into(),
            format!("system:serviceaccounts:{account_namespace}"),
        ];
        let spec = SubjectAccessReviewSpec {
            user: Some(format!(
                "system:serviceaccount:{account_namespace}:{account}"
            )),
            groups: Some(groups.into()),
            resource_attributes: Some(ResourceAttributes {
                namespace: Some(namespace.into()),
                group: Some(group.into()),
                resource: Some(resource.into()),
                verb: Some(verb.into()),
                ..ResourceAttributes::default()
            }),
            ..SubjectAccessReviewSpec::default()
        };
        let review = cluster
            .create(
                &SubjectAccessReview {
                    spec,
                    ..Default::default()
                },
                false,
            )
            .await?;
        if !review.status.is_some_and(|status| status.allowed) {
            return Ok(false);
        }
    }
    Ok(true)
}
