//! From what the administrator asks and what the cluster is like, to what install will apply.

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

/// What install knows of a cluster. By default that is nothing, as for a dry run without one.
#[derive(Default)]
pub struct ClusterInfo {
    pub snapshot: ClusterSnapshot,
    platform: Platform,
    /// Whether the namespace exists and is not install's own.
    has_foreign_namespace: bool,
    /// Those of earlier installs.
    config_maps: Vec<ConfigMap>,
}

impl ClusterInfo {
    pub async fn inspect(cluster: &Cluster) -> Result<Self> {
        let snapshot = ClusterSnapshot::gather(cluster).await?;
        let namespace = cluster.namespace.as_str();
        let rest = async {
            let home: Option<Namespace> = cluster.get(None, namespace).await?;
            Ok::<_, ApiError>(Self {
                snapshot,
                platform: Platform::detect(cluster).await?,
                has_foreign_namespace: home.is_some_and(|home| !cluster.owns(&home)),
                config_maps: cluster
                    .list(Some(namespace), &format!("{OWNER_LABEL}={namespace}"))
                    .await?,
            })
        };
        rest.await
            .map_err(explain_rbac)
            .context("cannot inspect the cluster")
    }

    /// Decides what to apply, and says what the administrator should know about that.
    pub fn plan(&self, namespace: &str, options: &InstallOptions) -> Result<InstallPlan> {
        let mut values = options.values.clone();
        // The Pod Security level of someone else's namespace is its owner's decision.
        values.set("namespace.create", !self.has_foreign_namespace);
        self.platform
            .adapt(&self.snapshot.nodes, &mut values)?
            .iter()
            .for_each(progress);

        if let Some(folder) = values
            .get("nodeTrust.dir")
            .as_str()
            .filter(|dir| !dir.is_empty())
        {
            if options.config.has_direct_mode() {
                let problem = "it cannot speak TLS to the runtime; use `mode: proxy`, or pass --no-node-trust";
                bail!(ConfigError::new("mode: direct", problem));
            }
            let state = values
                .get("nodeTrust.stateDir")
                .as_str()
                .unwrap_or_default();
            progress(format_args!(
                "Mounting each node's {folder} and {state} writable, for towline's certificate."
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
        self.borrow(&mut plan, options)?;
        Ok(plan)
    }

    /// Chooses the images to borrow, if any are, and says so unless they are as before.
    pub fn borrow(&self, plan: &mut InstallPlan, options: &InstallOptions) -> Result<()> {
        let Some(airgap) = &options.airgap else {
            return Ok(());
        };
        let installed = self.snapshot.installed_in(&plan.namespace);
        let routing = self.snapshot.routing(&options.config);
        let mut borrower = ImageChooser::new(
            &self.snapshot,
            &installed,
            routing,
            airgap.host_image.as_deref(),
        )?;
        borrower.always_pulls = plan.values.get("image.pullPolicy") == "Always";
        let architectures: Vec<_> = plan
            .payloads
            .iter()
            .map(|payload| payload.architecture)
            .collect();
        let groups = borrower.groups(&architectures)?;
        if groups != plan.groups {
            for group in &groups {
                progress(describe(group, &groups));
            }
        }
        plan.groups = groups;
        Ok(())
    }
}

fn describe(group: &NodeGroup, all: &[NodeGroup]) -> String {
    let NodeGroup {
        image,
        architecture,
        ..
    } = group;
    let peers = all
        .iter()
        .filter(|other| other.architecture == *architecture)
        .count();
    let kind = if peers < all.len() {
        format!("{architecture} nodes")
    } else {
        "nodes".into()
    };
    let own = nodes::format_names(&group.nodes);
    if peers == 1 {
        format!("Borrowing {image} on all {kind}.")
    } else if !group.is_catch_all {
        format!("Borrowing {image} on {own}.")
    } else {
        let today = if own.is_empty() { "no node yet" } else { &own };
        format!(
            "Borrowing {image} on {today}. On all other {kind} a pod stands by, as ErrImageNeverPull, until they have it."
        )
    }
}
