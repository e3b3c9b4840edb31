//! `towline install` and `uninstall`, and the view of a whole cluster. These run on an
//! administrator's machine, with the administrator's credentials.

mod borrow;
mod cluster;
mod detect;
mod manifests;
mod options;
mod output;
mod payload;
mod pods;
mod preflight;
mod remove;
mod rollout;
mod routes;
pub mod survey;

use anyhow::Result;
pub use cluster::Connection;
use cluster::{Cluster, Id};
use detect::Facts;
use manifests::{Choices, Manifests};
pub use options::{NodeTrustChoice, Options};
use output::say;
use payload::Payload;
pub use remove::uninstall;
pub use routes::Routes;

use crate::config::ConfigError;

/// What would be applied, as YAML. With `offline`, or no cluster to ask, nothing is detected.
pub async fn dry_run(connection: &Connection, options: &Options, offline: bool) -> Result<String> {
    let cluster = if offline {
        None
    } else {
        Some(Cluster::connect(connection).await)
    };
    let cluster = cluster.and_then(|cluster| {
        cluster
            .inspect_err(|error| {
                say(format_args!(
                    "note: not detecting OpenShift, CRI-O or images: {error:#}"
                ));
            })
            .ok()
    });
    let facts = match &cluster {
        Some(cluster) => Facts::gather(cluster).await?,
        None => Facts::default(),
    };
    let manifests = plan(connection.namespace(), options, &facts)?;
    let documents = manifests
        .all()
        .map(|object| Ok(format!("---\n{}", serde_saphyr::to_string(object)?)));
    documents.collect()
}

pub async fn install(connection: &Connection, options: &Options) -> Result<()> {
    let cluster = Cluster::connect(connection).await?;
    let facts = Facts::gather(&cluster).await?;
    let manifests = plan(&cluster.namespace, options, &facts)?;

    preflight::permissions(&cluster, &manifests).await?;
    cluster.apply_all(&manifests.foundation).await?;
    preflight::admission(&cluster, &manifests.daemon_sets).await?;
    cluster.apply_all(&manifests.support).await?;

    // A node that moves to a new DaemonSet keeps its old pod until the new one is ready.
    let known = |set: &&serde_json::Value| {
        facts
            .daemon_sets
            .iter()
            .any(|old| *old.name == set["metadata"]["name"])
    };
    let new: Vec<_> = manifests
        .daemon_sets
        .iter()
        .filter(|set| !known(set))
        .cloned()
        .collect();
    let mut progress = rollout::Progress::new(&cluster, options.timeout);
    if !new.is_empty() && !facts.daemon_sets.is_empty() {
        cluster.apply_all(&new).await?;
        progress.await_ready(&new).await?;
    }
    cluster.apply_all(&manifests.daemon_sets).await?;
    let nodes = progress.await_ready(&manifests.daemon_sets).await?;
    remove::prune(&cluster, &manifests.all().map(Id::of).collect::<Vec<_>>()).await?;

    say(format_args!(
        "towline is ready on {nodes} {}.",
        if nodes == 1 { "node" } else { "nodes" }
    ));
    if options.zarf {
        say("Next: zarf init");
    }
    Ok(())
}

/// Decides what to apply, and says what the administrator should know about that.
fn plan(namespace: &str, options: &Options, facts: &Facts) -> Result<Manifests> {
    let node_trust = match &options.node_trust {
        NodeTrustChoice::At(folder) => Some(folder.as_str()),
        NodeTrustChoice::Detect => facts.has_cri_o().then_some("/etc/containers/certs.d"),
        NodeTrustChoice::Off => None,
    };
    if let Some(folder) = node_trust {
        if options.routes.has_direct() {
            let problem =
                "it cannot speak TLS to the runtime; use `mode: proxy`, or pass --no-node-trust";
            return Err(ConfigError::new("mode: direct", problem).into());
        }
        let why = if facts.has_cri_o() {
            "CRI-O wants TLS on loopback. "
        } else {
            ""
        };
        say(format_args!(
            "{why}Mounting each node's {folder} and /var/lib/towline writable, for towline's certificate."
        ));
    }
    if let Some(openshift) = &facts.openshift {
        openshift.advise(options);
    }

    let airgap = if options.airgap {
        let payload = Payload::pack(options.binary.as_deref(), facts)?;
        let groups = borrow::assign(facts, options.host_image.as_deref())?;
        for group in &groups {
            say(format_args!(
                "Borrowing {} on {}.",
                group.image,
                group.describe_nodes()
            ));
        }
        Some((payload, groups))
    } else {
        None
    };
    let mut manifests = Manifests::build(&Choices {
        namespace,
        routes: &options.routes,
        cluster_wide: options.cluster_wide || options.zarf,
        openshift: facts.openshift.is_some(),
        zarf_grant: options.grant_zarf_scc && facts.openshift.is_some(),
        node_trust,
        image: options.image.as_deref(),
        airgap,
    })?;
    if facts.has_foreign_namespace {
        // Its Pod Security level is its owner's decision.
        manifests
            .foundation
            .retain(|object| object["kind"] != "Namespace");
    }
    Ok(manifests)
}
