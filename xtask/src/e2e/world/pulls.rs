//! Pulls on a scenario's nodes: by a pod, or again and again while something else happens.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::{
    cluster::{ControlPlane, Machine},
    cmd::Run,
    eventually, expect_text,
};

use super::cluster::{World, start};
use crate::e2e::{images::Images, objects, output::shown};

impl World<'_> {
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

impl Images {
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
}

fn delete(control: &ControlPlane, pod: &Value) -> Result<()> {
    let mut delete = control.kubectl("delete --wait=false -f -");
    delete.feed(pod.to_string().as_bytes()).map(drop)
}
