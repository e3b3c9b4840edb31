//! `towline install` against the real API server, whose nodes are bare objects.

use anyhow::{Result, ensure};
use serde_json::json;
use xtask::{check, cluster::bare, cmd::Run, eventually, expect_text, rig::scratch};

use super::{
    chart,
    images::Images,
    output::shown,
    platforms,
    stage::{Stage, ZARF},
};

pub fn run(images: &Images) -> Result<()> {
    let mut stage = Stage::start(images)?;
    stage.obstacles()?;
    stage.no_ready_node()?;
    bare::set_nodes(&stage.control, 1, &json!({}))?;
    stage.removal()?;
    platforms::run(&mut stage)?;
    chart::values(&stage)
}

impl Stage<'_> {
    fn obstacles(&self) -> Result<()> {
        let tenant = scratch::file("tenant.conf", self.control.kubeconfig("/CN=tenant")?)?;
        self.refuses(
            &format!("{ZARF} --kubeconfig {}", tenant.display()),
            &["RBAC blocks it", "\"tenant\" cannot"],
        )?;
        self.refuses(&format!("{ZARF} --context other"), &["kubeconfig", "other"])?;
        self.refuses(
            "install --discover absent",
            &["namespace absent does not exist", "--cluster-wide"],
        )?;
        self.refuses(
            &format!("{ZARF} --airgap --binary /bin/sh"),
            &["linked dynamically", "--binary"],
        )?;
        self.control.kubectl("get namespace towline").fails()?;

        self.refuses(
            &format!("{ZARF} --namespace default"),
            &["Pod Security blocks", "kubectl label"],
        )?;
        self.control.kubectl("get serviceaccount towline").fails()?;
        self.refuses(
            &format!("{ZARF} --set metrics.rules=true"),
            &["does not know the kind PrometheusRule"],
        )?;
        self.refuses(
            &format!("{ZARF} --set metrics.rulez=true"),
            &["--set", "rulez"],
        )?;
        self.control.kubectl("create configmap towline").run()?;
        self.refuses(
            &format!("{ZARF} --namespace default"),
            &["ConfigMap default/towline exists"],
        )?;
        self.control.kubectl("delete configmap towline").run()?;
        shown(
            "install names RBAC, Pod Security, a missing namespace, a dynamic binary and someone else's object",
        );
        Ok(())
    }

    fn removal(&self) -> Result<()> {
        let owned = || {
            self.control.kubectl("get -A -o name -l towline/installation ns,ds,cm,sa,role,rolebinding,clusterrole,clusterrolebinding").run()
        };
        self.install(&format!("{ZARF} --namespace edge"))?;
        ensure!(owned()?.contains("clusterrole."));
        self.install(
            "install --discover default --namespace edge --image mirror.invalid/towline:2",
        )?;
        let (objects, account) = (owned()?, "--as system:serviceaccount:edge:towline");
        ensure!(
            !objects.contains("clusterrole") && objects.contains("rolebinding."),
            "{objects}"
        );
        self.control
            .kubectl(&format!("auth can-i watch endpointslices {account}"))
            .run()?;
        for denied in [
            "list secrets",
            "list configmaps",
            "list pods",
            "list nodes",
            "get services",
            "list services -n kube-system",
        ] {
            self.control
                .kubectl(&format!("auth can-i {denied} {account}"))
                .fails()?;
        }

        self.towline("uninstall --namespace edge --dry-run").run()?;
        ensure!(owned()? == objects);
        self.control
            .kubectl("-n edge create secret generic mine")
            .run()?;
        expect_text(
            &self.install("uninstall --namespace edge")?,
            &["kept Namespace edge, which holds Secret mine"],
        )?;
        ensure!(owned()?.trim() == "namespace/edge");
        self.control.kubectl("-n edge delete secret mine").run()?;
        self.towline("uninstall --namespace edge").run()?;
        eventually(60, "the namespace to go", || check!(owned()?.is_empty()))?;
        shown("an upgrade prunes, RBAC is minimal, and uninstall removes only what install made");
        Ok(())
    }

    fn no_ready_node(&self) -> Result<()> {
        self.refuses(
            &format!("{ZARF} --timeout 2s"),
            &["ready on no node", "no Linux node matches"],
        )?;
        let not_ready = json!([{ "type": "Ready", "status": "False", "message": "cni plugin not initialized" }]);
        bare::set_nodes(&self.control, 1, &json!({ "conditions": not_ready }))?;
        eventually(20, "the refusal", || {
            self.refuses(
                &format!("{ZARF} --timeout 2s"),
                &["no node is Ready (bare1: cni plugin not initialized)"],
            )
        })?;
        self.install("uninstall")?;
        eventually(60, "the namespace to go", || {
            self.control.kubectl("get namespace towline").fails()
        })?;
        shown("install fails, with the reason, when it ends with no Ready node");
        Ok(())
    }
}
