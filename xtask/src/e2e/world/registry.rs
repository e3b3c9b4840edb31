//! The TLS registry in a scenario's cluster, and the route to it.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::{cluster::Node, cmd::Run, rig::scratch};

use super::cluster::World;
use crate::e2e::{
    images,
    objects::{self, object},
};

impl World<'_> {
    /// Starts a TLS registry on the last node, behind NodePort 31999.
    pub fn deploy_registry(&self) -> Result<()> {
        self.control.namespace("registry")?;
        let pair = self.ca.issue("DNS:registry.registry.svc.cluster.local")?;
        let data = json!({ "crt": pair.pem()?, "key": fs::read_to_string(&pair.key)? });
        self.control.apply(&object(
            "v1",
            "Secret",
            "registry/tls",
            json!({ "stringData": data }),
        ))?;
        self.control.apply(&objects::service(
            "registry/registry",
            Some("registry"),
            31999,
        ))?;
        self.add_replica("registry", self.nodes.last().context("no node")?)
    }

    /// Starts the registry anew on `node`, with `more` variables.
    pub fn restart_registry(&self, node: &str, more: &[(&str, &str)]) -> Result<()> {
        self.control
            .kubectl("-n registry delete pod registry")
            .run()?;
        self.start_registry("registry", node, more)
    }

    pub fn add_replica(&self, name: &str, node: &Node) -> Result<()> {
        self.start_registry(name, &node.name, &[])
    }

    fn start_registry(&self, name: &str, node: &str, more: &[(&str, &str)]) -> Result<()> {
        let mut variables = vec![
            ("REGISTRY_HTTP_TLS_CERTIFICATE", "/volume/crt"),
            ("REGISTRY_HTTP_TLS_KEY", "/volume/key"),
        ];
        variables.extend(more);
        let mut pod = objects::pod(&format!("registry/{name}"), node, images::REGISTRY);
        pod["metadata"]["labels"]["app"] = "registry".into();
        self.start(&objects::serving(
            pod,
            &variables,
            json!({ "secret": { "secretName": "tls" } }),
        ))
    }

    /// The chart's values for the registry.
    pub fn values(&self) -> Result<Value> {
        let route = json!({ "port": 31999, "service": { "namespace": "registry", "name": "registry" }, "tls": { "caFile": "ca.crt" } });
        Ok(json!({ "routes": [route], "trust": { "files": { "ca.crt": self.ca.pem()? } } }))
    }

    /// The same route, as a flag of `towline install`.
    pub fn config_flag(&self) -> Result<String> {
        let mut routes = self.values()?["routes"].take();
        routes[0]["tls"]["caFile"] = json!(self.ca.cert);
        let file = scratch::file("config.yaml", json!({ "routes": routes }).to_string())?;
        Ok(format!("--config {}", file.display()))
    }
}
