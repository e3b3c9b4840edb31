//! A cluster with nodes: starts it for a scenario, and changes its nodes.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::{
    cluster::{ControlPlane, Machine, Node, Options, Spec},
    cmd::Run,
    eventually, expect_text,
    rig::{Pair, ovn_rule},
    static_build::Variant,
};

use crate::{
    dist::chart,
    e2e::images::{self, Images},
};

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

    /// Creates a pod and waits until it is ready.
    pub fn start(&self, pod: &Value) -> Result<()> {
        start(&self.control, pod)
    }
}

pub fn start(control: &ControlPlane, pod: &Value) -> Result<()> {
    control.apply(pod)?;
    let mut wait = control.kubectl("wait --timeout 300s --for condition=Ready -f -");
    wait.feed(pod.to_string().as_bytes()).map(drop)
}
