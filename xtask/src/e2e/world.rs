//! A cluster with nodes, and the things that scenarios do to one.

use std::{
    fs,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xtask::{
    check,
    cluster::{ControlPlane, Machine, Node, Options, Spec},
    cmd::Run,
    eventually, expect_text,
    rig::{Pair, ovn_rule, scratch},
    static_build::Variant,
};

use super::{
    images::{self, Images},
    objects::{self, object},
    output::shown,
};
use crate::dist::chart;

/// kube-proxy as it has to be under [`World::imitate_ovn`].
pub const OVN: &str = "iptables --iptables-localhost-nodeports=false";

pub struct World<'a> {
    pub nodes: Vec<Node>,
    pub control: ControlPlane,
    pub images: &'a Images,
    /// The registry's.
    pub ca: Pair,
    /// The seconds between two pulls of [`World::under_load`], on a confined node.
    pub pause: f32,
    /// The script with which [`World::under_load`] pulls once.
    pub pull: String,
}

impl Images {
    /// A node that has the sandbox and registry images, and towline's unless it is air-gapped.
    pub fn node(&self, machine: Machine, proxy: &'static str, airgap: bool) -> Spec {
        let mut spec = self.bare_node(machine, proxy, images::PAUSE);
        spec.images.push(self.registry.clone());
        spec.images
            .extend((!airgap).then(|| self.dist.archive.clone()));
        spec
    }

    /// A script that pulls an image with the runtime's own client, and keeps nothing. `login` may be empty.
    pub fn pull_script(&self, image: &str, login: &str) -> String {
        let flag = |name| {
            if login.is_empty() {
                String::new()
            } else {
                format!("{name} '{login}'")
            }
        };
        if self.runtime.is_cri_o() {
            return format!(
                "rm -rf /run/pulled; skopeo copy -q {} docker://{image} dir:/run/pulled",
                flag("--src-creds")
            );
        }
        let (fetch, remove) = (
            format!("content fetch --plain-http {}", flag("--user")),
            "images rm --sync",
        );
        format!("ctr -n load {fetch} {image} && {{ ctr -n load {remove} {image} || true; }}")
    }

    /// Runs the first command that a report quotes, in a shell in the release's folder, as an operator would paste it.
    pub fn paste_remedy(&self, control: &ControlPlane, report: &str) -> Result<()> {
        let remedy = report
            .split('`')
            .nth(1)
            .with_context(|| format!("no command in:\n{report}"))?;
        let release = self.dist.binary.with_file_name("");
        // The nodes know the image only by its tag.
        chart::package(Variant::Standard, r#""""#, &release)?;
        let folders = std::env::join_paths([&release, &ControlPlane::programs()?])?;
        let mut shell = control.command("sh".as_ref(), "-c");
        shell
            .arg(format!("PATH={}:$PATH; {remedy}", folders.display()))
            .current_dir(release)
            .run()
            .map(drop)
    }

    /// A node that has only its sandbox image, which is one of the two pause images.
    pub fn bare_node(&self, machine: Machine, proxy: &'static str, sandbox: &str) -> Spec {
        let archive = if sandbox == images::PAUSE {
            &self.pause
        } else {
            &self.next_pause
        };
        Spec {
            machine,
            proxy,
            sandbox_image: sandbox.into(),
            images: vec![archive.clone()],
            runtime: self.runtime.clone(),
            shared: None,
            systemd: None,
            kernel_arguments: "",
            security: None,
        }
    }
}

/// What becomes of a Node when its machine is re-imaged.
#[derive(Clone, Copy, PartialEq)]
pub enum NodeObject {
    Kept,
    Deleted,
}

impl<'a> World<'a> {
    /// Runs a scenario on a new cluster. If it fails, the error shows the cluster's state.
    pub fn with(
        images: &'a Images,
        specs: &[Spec],
        scenario: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let control = ControlPlane::start(&Options::default())?;
        let nodes = (1..)
            .zip(specs)
            .map(|(number, spec)| Node::boot(&control, number, spec))
            .collect::<Result<Vec<_>>>()?;
        nodes
            .iter()
            .try_for_each(|node| node.await_ready(&control))?;
        let mut world = Self {
            nodes,
            control,
            images,
            ca: Pair::authority("Registry CA")?,
            pause: 0.0,
            pull: images.pull_script("127.0.0.1:31999/app:1", ""),
        };
        scenario(&mut world)
            .and_then(|()| world.expect_no_denied_call())
            .inspect_err(|_| {
                for what in [
                    "get pods -A -o wide",
                    "get events -A --field-selector type=Warning,reason!=MissingClusterDNS",
                    "-n towline logs --prefix -l app.kubernetes.io/name=towline",
                    "-n kube-system logs --prefix -l app.kubernetes.io/name=towline",
                ] {
                    let outcome = world.control.kubectl(what).outcome(&[]);
                    eprintln!(
                        "--- kubectl {what}\n{}",
                        outcome
                            .map(|outcome| xtask::cmd::tail(&outcome.text(), 25))
                            .unwrap_or_default()
                    );
                }
            })
    }

    /// A scenario's build dies of a system call that its filter denies, and the kubelet would hide that by a restart.
    fn expect_no_denied_call(&self) -> Result<()> {
        const BY_SIGSYS: &str = "159";
        let codes = "get pods -A -o jsonpath={..terminated.exitCode}";
        let codes = self.control.kubectl(codes).outcome(&[])?.stdout;
        ensure!(
            !codes.split_whitespace().any(|code| code == BY_SIGSYS),
            "a container made a system call that its filter denies"
        );
        Ok(())
    }

    pub fn towline(&self, arguments: &str) -> Command {
        self.control.command(&self.images.dist.binary, arguments)
    }

    pub fn paste_remedy(&self, report: &str) -> Result<()> {
        self.images.paste_remedy(&self.control, report)
    }

    /// Waits until each node lists the image that it has for its sandboxes.
    pub fn await_images(&self) -> Result<()> {
        self.nodes.iter().try_for_each(|node| {
            eventually(90, "the node's images", || {
                let status = self.control.get(&format!("node {}", node.name))?["status"].take();
                expect_text(&status["images"].to_string(), &[&node.sandbox_image])
            })
        })
    }

    /// Ends a node without warning, and boots a new one under its name.
    pub fn replace_node(
        control: &ControlPlane,
        nodes: &mut Vec<Node>,
        index: usize,
        spec: &Spec,
        object: NodeObject,
    ) -> Result<()> {
        let name = nodes.remove(index).name;
        if object == NodeObject::Deleted {
            Self::forget_node(control, &name)?;
        }
        let node = Node::boot(control, u8::try_from(index)? + 1, spec)?;
        eventually(120, "its kubelet", || {
            node.sh("curl -fsS http://127.0.0.1:10248/healthz")
        })?;
        node.await_ready(control)?;
        nodes.insert(index, node);
        Ok(())
    }

    /// Deletes a Node whose machine is gone, and its pods, over which the garbage collector would take a minute.
    pub fn forget_node(control: &ControlPlane, name: &str) -> Result<()> {
        control.kubectl(&format!("delete node {name}")).run()?;
        let orphans =
            format!("delete pods --all-namespaces --force --field-selector spec.nodeName={name}");
        control.kubectl(&orphans).run().map(drop)
    }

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

    /// Creates a pod and waits until it is ready.
    pub fn start(&self, pod: &Value) -> Result<()> {
        start(&self.control, pod)
    }

    /// On every node, translates a NodePort for all local addresses and holds it open.
    pub fn imitate_ovn(&self, service: &str) -> Result<()> {
        let spec = &self.control.get(service)?["spec"];
        let (port, ip) = (
            spec["ports"][0]["nodePort"].to_string().parse()?,
            spec["clusterIP"].as_str().context("no ClusterIP")?,
        );
        let hold = format!("socat TCP6-LISTEN:{port},ipv6only=0,fork /dev/null >/dev/null 2>&1 &");
        self.nodes.iter().try_for_each(|node| {
            node.sh(&format!(
                "{}; {hold}",
                ovn_rule(port, &format!("{ip}:5000"))
            ))
            .map(drop)
        })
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

    fn app(node: &str, port: u16) -> Value {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        objects::pod(
            &format!("default/app-{}", COUNT.fetch_add(1, Ordering::Relaxed)),
            node,
            &format!("127.0.0.1:{port}/app:1"),
        )
    }

    /// Runs a pod on this node, pulled from this port, and deletes it again.
    pub fn run_app(control: &ControlPlane, node: &str, port: u16) -> Result<()> {
        let pod = Self::app(node, port);
        start(control, &pod).and_then(|()| delete(control, &pod))
    }

    /// Runs a pod on each node, pulled from this port.
    pub fn expect_pulls(&self, port: u16, circumstances: &str) -> Result<()> {
        for node in &self.nodes {
            Self::run_app(&self.control, &node.name, port)?;
        }
        shown(format_args!(
            "a pod from 127.0.0.1:{port} runs {circumstances}"
        ));
        Ok(())
    }

    /// Expects a pod's pull to fail for this cause.
    pub fn expect_failed_pull(&self, port: u16, cause: &str) -> Result<()> {
        let pod = Self::app(&self.nodes[0].name, port);
        self.control.apply(&pod)?;
        let events = format!(
            "events --for pod/{}",
            pod["metadata"]["name"].as_str().unwrap_or("")
        );
        eventually(200, "a failed pull", || {
            expect_text(
                &self.control.kubectl(&events).run()?,
                &["Failed to pull", cause],
            )
        })?;
        shown(format_args!("without towline, the pull fails: {cause}"));
        delete(&self.control, &pod)
    }

    /// Does `work` while containerd pulls again and again on every node. No pull may fail.
    pub fn under_load(
        &mut self,
        what: &str,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        const LOOP: &str = "rm -f /run/stop /run/stopped; : >/run/pulls
            (for _ in $(seq 5000); do
               pull >/dev/null && echo pulled || echo FAILED
               if [ -e /run/stop ]; then break; fi
               sleep $pause
             done; touch /run/stopped) >>/run/pulls 2>&1 &";
        for node in &self.nodes {
            // A guest has one emulated processor. Pulls without a pause leave so little of it that a pod
            // takes minutes to start.
            let pause = if node.machine == Machine::Confined {
                self.pause
            } else {
                5.0
            };
            node.sh(&format!(
                "pause={pause}; pull() {{ {}; }}; {LOOP}",
                self.pull
            ))?;
        }
        work(self)?;
        let mut count = 0;
        for node in &self.nodes {
            let log = node.sh(
                "touch /run/stop; while [ ! -e /run/stopped ]; do sleep 0.2; done; cat /run/pulls",
            )?;
            let other: Vec<_> = log.lines().filter(|line| *line != "pulled").collect();
            ensure!(
                !log.contains("FAILED"),
                "pulls failed on {}: {other:#?}",
                node.name
            );
            let pulled = log.matches("pulled").count();
            ensure!(
                pulled > 2,
                "{} made only {pulled} pulls, which proves too little",
                node.name
            );
            count += pulled;
        }
        shown(format_args!("{what}: 0 of {count} pulls failed"));
        Ok(())
    }
}

pub fn start(control: &ControlPlane, pod: &Value) -> Result<()> {
    control.apply(pod)?;
    let mut wait = control.kubectl("wait --timeout 300s --for condition=Ready -f -");
    wait.feed(pod.to_string().as_bytes()).map(drop)
}

fn delete(control: &ControlPlane, pod: &Value) -> Result<()> {
    let mut delete = control.kubectl("delete --wait=false -f -");
    delete.feed(pod.to_string().as_bytes()).map(drop)
}
