//! Installs the chart in a scenario's cluster, and looks at towline's pods there.

use anyhow::Result;
use serde_json::{Value, json};
use xtask::{check, cluster::Node, cmd::Run, eventually, rig::scratch};

use super::cluster::World;

impl World<'_> {
    /// Installs or upgrades the chart, and waits until only its new pods are left.
    pub fn helm(&self, values: &Value) -> Result<()> {
        self.helm_with_chart(&xtask::root().join("deploy/chart"), values)
    }

    pub fn helm_with_chart(&self, chart: &std::path::Path, values: &Value) -> Result<()> {
        self.control.namespace("towline")?;
        self.control
            .kubectl(
                "label --overwrite namespace towline pod-security.kubernetes.io/enforce=privileged",
            )
            .run()?;
        let mut helm = self
            .control
            .helm("upgrade --install --namespace towline towline");
        helm.arg(chart)
            .arg("--values")
            .arg(scratch::file("values.json", values.to_string())?)
            .run()?;
        self.control
            .kubectl("-n towline rollout status --timeout 400s daemonset/towline")
            .run()?;
        self.await_single_pods()
    }

    pub fn await_single_pods(&self) -> Result<()> {
        eventually(200, "the old pods to go", || {
            check!(self.pods()?.len() == self.nodes.len())
        })
    }

    /// towline's pods.
    pub fn pods(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            self.control
                .get("pods --all-namespaces --selector app.kubernetes.io/name=towline")?["items"]
                .take(),
        )?)
    }

    /// The daemon's status on a node.
    pub fn status(node: &Node) -> Result<Value> {
        eventually(20, "the status", || {
            Ok(serde_json::from_str(
                &node.sh("curl -fsS http://127.0.0.1:9731/status")?,
            )?)
        })
    }

    pub fn expect_redirect(&self, mode: &str) -> Result<()> {
        self.nodes.iter().try_for_each(|node| {
            let status = Self::status(node)?;
            check!(
                status["redirect"] == mode && status["warnings"] == json!([]),
                "{status}"
            )
        })
    }

    /// Waits until every node is ready with exactly these routes, and returns the first node's status.
    pub fn await_routes(&self, ports: &[u16]) -> Result<Value> {
        for node in &self.nodes {
            eventually(
                90,
                &format!("the routes {ports:?} on {}", node.name),
                || {
                    let status = Self::status(node)?;
                    let routes = status["routes"].as_array().into_iter().flatten();
                    let found: Vec<_> = routes.map(|route| &route["port"]).collect();
                    check!(
                        status["ready"] == true && json!(found) == json!(ports),
                        "{status}"
                    )
                },
            )?;
        }
        Self::status(&self.nodes[0])
    }
}
