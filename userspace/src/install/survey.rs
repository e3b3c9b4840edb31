//! `towline status --cluster`: each node's status, by running `towline status` in its pod.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::AttachParams};
use serde::Serialize;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use super::{
    cluster::{Cluster, Connection, Id, explain_rbac, items, word},
    pods,
};
use crate::status::{Health, Status};

#[derive(Serialize)]
pub struct Survey {
    pub nodes: Vec<Node>,
    /// What is wrong beyond towline's own pods.
    pub problems: Vec<String>,
}

#[derive(Serialize)]
pub struct Node {
    pub name: String,
    pub pod: Option<String>,
    pub status: Option<Status>,
    /// Why there is no status.
    pub problem: Option<String>,
}

impl Survey {
    pub async fn take(connection: &Connection) -> Result<Self> {
        let cluster = Cluster::connect(connection).await?;
        let mut own = cluster
            .list("v1", "Pod", connection.namespace.as_deref(), pods::TOWLINE)
            .await
            .map_err(explain_rbac)?;
        // During an upgrade, the older pod is the one that serves.
        own.sort_by_key(|pod| {
            (
                pods::is_leaving(pod),
                !pods::is_ready(pod),
                word(&pod["metadata"]["creationTimestamp"]).to_owned(),
            )
        });
        let nodes = pods::linux_nodes(&cluster).await.map_err(explain_rbac)?;
        let visits = nodes
            .iter()
            .map(|node| visit(&cluster, pods::name(node), &own));
        let nodes: Vec<_> = stream::iter(visits).buffered(16).collect().await;
        Ok(Self {
            problems: deadlocks(&cluster, &nodes).await?,
            nodes,
        })
    }

    pub fn is_well(&self) -> bool {
        self.problems.is_empty()
            && self.nodes.iter().all(|node| {
                node.status.as_ref().is_some_and(|status| {
                    status.ready
                        && status
                            .routes
                            .iter()
                            .all(|route| route.health != Health::Failing)
                })
            })
    }
}

async fn visit(cluster: &Cluster, node: &str, own: &[Value]) -> Node {
    let pod = own.iter().find(|pod| pods::node_of(pod) == node);
    let outcome = match pod.map(|pod| (pod, pods::fault(pod))) {
        None => Err("towline is not running: the node has no pod of it".into()),
        Some((_, Some(fault))) => Err(format!("towline is not running: {fault}")),
        Some((pod, None)) => {
            match tokio::time::timeout(Duration::from_secs(20), ask(cluster, pod)).await {
                Ok(status) => status.map_err(|error| {
                    format!(
                        "its pod cannot be asked: {}",
                        crate::text::explain(error.as_ref())
                    )
                }),
                Err(_) => Err("its pod does not answer".into()),
            }
        }
    };
    Node {
        name: node.into(),
        pod: pod.map(|pod| pods::name(pod).into()),
        problem: outcome.as_ref().err().cloned(),
        status: outcome.ok(),
    }
}

async fn ask(cluster: &Cluster, pod: &Value) -> Result<Status> {
    let container = &pod["spec"]["containers"][0];
    let binary = container["readinessProbe"]["exec"]["command"][0]
        .as_str()
        .unwrap_or("/towline");
    let api = Api::<Pod>::namespaced(cluster.client.clone(), word(&pod["metadata"]["namespace"]));
    let params = AttachParams::default()
        .container(word(&container["name"]))
        .stderr(false);
    let mut process = api
        .exec(
            pods::name(pod),
            [binary, "status", "--output", "json"],
            &params,
        )
        .await?;
    let mut json = Vec::new();
    process
        .stdout()
        .context("it has no output")?
        .take(64 << 20)
        .read_to_end(&mut json)
        .await?;
    serde_json::from_slice(&json).context("`towline status` failed in it")
}

/// Registry pods that wait for their image from the very Service that they are meant to serve.
async fn deadlocks(cluster: &Cluster, nodes: &[Node]) -> Result<Vec<String>> {
    let routes = || {
        nodes
            .iter()
            .flat_map(|node| &node.status)
            .flat_map(|status| &status.routes)
    };
    let mut found = Vec::new();
    for pod in cluster
        .list("v1", "Pod", None, "")
        .await
        .map_err(explain_rbac)?
    {
        let containers = ["initContainerStatuses", "containerStatuses"]
            .into_iter()
            .flat_map(|list| items(&pod["status"][list]));
        let mut stuck = containers.filter(|status| {
            matches!(
                word(&status["state"]["waiting"]["reason"]),
                "ImagePullBackOff" | "ErrImagePull"
            )
        });
        let Some(port) = stuck.find_map(|status| pods::loopback_port(word(&status["image"])))
        else {
            continue;
        };
        let namespace = word(&pod["metadata"]["namespace"]);
        let serves = |service: &Value| {
            let (selector, id) = (
                service["spec"]["selector"].as_object(),
                format!("{namespace}/{}", pods::name(service)),
            );
            let selects = selector.is_some_and(|labels| {
                labels
                    .iter()
                    .all(|(key, value)| pod["metadata"]["labels"][key] == *value)
            });
            let by_node_port = items(&service["spec"]["ports"])
                .iter()
                .any(|exposed| exposed["nodePort"] == port);
            selects
                && (by_node_port
                    || routes()
                        .any(|route| route.port == port && route.service.as_ref() == Some(&id)))
        };
        if cluster
            .list("v1", "Service", Some(namespace), "")
            .await?
            .iter()
            .any(serves)
        {
            found.push(format!(
                "the registry's {} on {} is stuck pulling its image from itself (port {port}); move it to a node that has the image, or import the image there",
                Id::of(&pod),
                pods::node_of(&pod)
            ));
        }
    }
    Ok(found)
}
