//! Inspects the cluster, and combines the result with the administrator's options into an
//! [`InstallPlan`].

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};

use super::{manifests::InstallPlan, options::InstallOptions, platform::Platform};
use crate::{
    cluster::{
        api::{ApiError, Cluster, OWNER_LABEL, explain_rbac},
        nodes,
        snapshot::ClusterSnapshot,
    },
    config::ConfigError,
    install::airgap::{
        binaries::Binary,
        borrow::{ImageChooser, NodeGroup},
        payload::Payload,
    },
    progress::progress,
};

/// What `install` knows about a cluster before changing it. The default is empty, for a dry run
/// without a cluster.
#[derive(Default)]
pub struct ClusterInfo {
    pub snapshot: ClusterSnapshot,
    platform: Platform,
    /// Whether towline's namespace exists and was not created by `install`.
    has_foreign_namespace: bool,
    /// The ConfigMaps of earlier installs, whose payload may be reused.
    config_maps: Vec<ConfigMap>,
}

impl ClusterInfo {
    pub async fn inspect(cluster: &Cluster) -> Result<Self> {
        let snapshot = ClusterSnapshot::gather(cluster).await?;
        let namespace = cluster.namespace.as_str();
        let inspect = async {
            let existing_namespace: Option<Namespace> = cluster.get(None, namespace).await?;
            Ok::<_, ApiError>(Self {
                snapshot,
                platform: Platform::detect(cluster).await?,
                has_foreign_namespace: existing_namespace
                    .is_some_and(|found| !cluster.owns(&found)),
                config_maps: cluster
                    .list(Some(namespace), &format!("{OWNER_LABEL}={namespace}"))
                    .await?,
            })
        };
        inspect
            .await
            .map_err(explain_rbac)
            .context("cannot inspect the cluster")
    }

    /// Decides what to apply, and prints what the administrator should know about those decisions.
    pub fn plan(&self, namespace: &str, options: &InstallOptions) -> Result<InstallPlan> {
        let mut values = options.values.clone();
        // Leave someone else's namespace alone: its Pod Security level is its owner's decision.
        values.set("namespace.create", !self.has_foreign_namespace);
        self.platform
            .adapt(&self.snapshot.nodes, &mut values)?
            .iter()
            .for_each(progress);

        if let Some(trust_dir) = values
            .get("nodeTrust.dir")
            .as_str()
            .filter(|dir| !dir.is_empty())
        {
            if options.config.has_direct_mode() {
                let problem = "it cannot speak TLS to the runtime; use `mode: proxy`, or pass --no-node-trust";
                bail!(ConfigError::new("mode: direct", problem));
            }
            let state_dir = values
                .get("nodeTrust.stateDir")
                .as_str()
                .unwrap_or_default();
            progress(format_args!(
                "Mounting each node's {trust_dir} and {state_dir} writable, for towline's certificate."
            ));
        }
        self.platform
            .advise(&options.config, options.is_for_zarf, &values)
            .iter()
            .for_each(progress);

        let mut plan = InstallPlan {
            namespace: namespace.into(),
            values,
            image: options.image.clone(),
            payloads: Vec::new(),
            groups: Vec::new(),
        };
        if let Some(airgap) = &options.airgap {
            for binary in Binary::for_nodes(&airgap.binaries, &self.snapshot.nodes)? {
                plan.payloads
                    .push(Payload::pack(&binary, &self.config_maps)?);
            }
        }
        self.choose_images(&mut plan, options)?;
        Ok(plan)
    }

    /// For `--airgap`, chooses the images to borrow and stores them in `plan.groups`. Prints the
    /// choice unless `plan` already had the same one.
    pub fn choose_images(&self, plan: &mut InstallPlan, options: &InstallOptions) -> Result<()> {
        let Some(airgap) = &options.airgap else {
            return Ok(());
        };
        let installed = self.snapshot.installed_in(&plan.namespace);
        let routing = self.snapshot.routing(&options.config);
        let mut chooser = ImageChooser::new(
            &self.snapshot,
            &installed,
            routing,
            airgap.host_image.as_deref(),
        )?;
        chooser.always_pulls = plan.values.get("image.pullPolicy") == "Always";
        let architectures: Vec<_> = plan
            .payloads
            .iter()
            .map(|payload| payload.architecture)
            .collect();
        let groups = chooser.groups(&architectures)?;
        if groups != plan.groups {
            for group in &groups {
                progress(describe(group, &groups));
            }
        }
        plan.groups = groups;
        Ok(())
    }
}

/// The progress line that says which image a group borrows, and on which nodes.
fn describe(group: &NodeGroup, all: &[NodeGroup]) -> String {
    let NodeGroup {
        image,
        architecture,
        ..
    } = group;
    let groups_of_architecture = all
        .iter()
        .filter(|other| other.architecture == *architecture)
        .count();
    let node_kind = if groups_of_architecture < all.len() {
        format!("{architecture} nodes")
    } else {
        "nodes".into()
    };
    let names = nodes::format_names(&group.nodes);
    if groups_of_architecture == 1 {
        format!("Borrowing {image} on all {node_kind}.")
    } else if !group.is_catch_all {
        format!("Borrowing {image} on {names}.")
    } else {
        let current_nodes = if names.is_empty() {
            "no node yet"
        } else {
            &names
        };
        format!(
            "Borrowing {image} on {current_nodes}. On all other {node_kind} a pod stands by, as ErrImageNeverPull, until they have it."
        )
    }
}
