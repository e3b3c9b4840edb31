//! `towline install` against the real API server. Its nodes are bare objects, and OpenShift is an
//! imitation made of custom resources and an admission policy.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{
    check,
    cluster::{ControlPlane, Options},
    cmd::Run,
    eventually, expect_text,
    rig::scratch,
};

use super::{chart, images::Images, objects::object, shown};

const ZARF: &str = "install --preset zarf";

struct Stage<'a> {
    control: ControlPlane,
    images: &'a Images,
}

pub fn run(images: &Images) -> Result<()> {
    let stage = Stage {
        control: ControlPlane::start(&Options::default())?,
        images,
    };
    stage.obstacles()?;
    stage.removal()?;
    stage.openshift()?;
    chart::values(&stage.control)
}

impl Stage<'_> {
    fn towline(&self, arguments: &str) -> Command {
        self.control.command(&self.images.dist.binary, arguments)
    }

    fn refuses(&self, arguments: &str, parts: &[&str]) -> Result<()> {
        expect_text(&self.towline(arguments).fails()?, parts)
    }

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
        self.towline("uninstall --namespace default").run()?;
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
        self.towline(&format!("{ZARF} --namespace edge")).run()?;
        ensure!(owned()?.contains("clusterrole."));
        self.towline(
            "install --discover default --namespace edge --image mirror.invalid/towline:2",
        )
        .run()?;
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
            &self
                .towline("uninstall --namespace edge")
                .outcome(&[])?
                .text(),
            &["kept Namespace edge, which holds Secret mine"],
        )?;
        ensure!(owned()?.trim() == "namespace/edge");
        self.control.kubectl("-n edge delete secret mine").run()?;
        self.towline("uninstall --namespace edge").run()?;
        eventually(60, "the namespace to go", || check!(owned()?.is_empty()))?;
        shown("an upgrade prunes, RBAC is minimal, and uninstall removes only what install made");
        Ok(())
    }

    fn openshift(&self) -> Result<()> {
        let control = &self.control;
        chart::define(
            control,
            "security.openshift.io",
            "SecurityContextConstraints",
            "securitycontextconstraints",
            "Cluster",
        )?;
        chart::define(control, "config.openshift.io", "Image", "images", "Cluster")?;
        let sources =
            json!({ "spec": { "registrySources": { "allowedRegistries": ["mirror.invalid"] } } });
        control.apply(&object(
            "config.openshift.io/v1",
            "Image",
            "cluster",
            sources,
        ))?;
        let info = json!({ "containerRuntimeVersion": "cri-o://1.35.0", "architecture": "s390x" });
        let node = json!({ "metadata": { "labels": { "kubernetes.io/os": "linux" } }, "status": { "nodeInfo": info } });
        control
            .kubectl("create -f -")
            .feed(object("v1", "Node", "worker", node).to_string().as_bytes())?;
        self.refuses(
            &format!("{ZARF} --airgap"),
            &["the node worker is s390x", "--binary"],
        )?;

        let advice = [
            "/etc/containers/certs.d and /var/lib/towline writable",
            "oc adm policy add-scc-to-group",
            "add 127.0.0.1:31999",
        ];
        expect_text(
            &self
                .towline(&format!("{ZARF} --dry-run"))
                .outcome(&[])?
                .stderr,
            &advice,
        )?;
        let ours = chart::parse(
            control,
            &self
                .towline(&format!("{ZARF} --grant-zarf-scc --dry-run"))
                .run()?,
        )?;
        let values = "discover[0].namespace=zarf,rbac.clusterWide=true,openshift.enabled=true,openshift.zarfGrant=true,nodeTrust.dir=/etc/containers/certs.d";
        let helms = chart::parse(control, &crate::manifests::render(values)?)?;
        ensure!(ours.len() == helms.len());
        for (ours, helms) in ours
            .into_iter()
            .map(essence)
            .zip(helms.into_iter().map(essence))
        {
            ensure!(
                ours == helms,
                "install has\n{ours}\nwhere the chart has\n{helms}"
            );
        }
        shown(
            "on imitated OpenShift with CRI-O, install gives its advice and the same objects as the chart",
        );

        let rules = json!([{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] }]);
        let checks = json!([{ "expression": "false", "message": "unable to validate against any security context constraint" }]);
        let policy = json!({ "spec": { "matchConstraints": { "resourceRules": rules }, "validations": checks } });
        let binding = json!({ "spec": { "policyName": "scc", "validationActions": ["Deny"] } });
        control.apply(&object(
            "admissionregistration.k8s.io/v1",
            "ValidatingAdmissionPolicy",
            "scc",
            policy,
        ))?;
        control.apply(&object(
            "admissionregistration.k8s.io/v1",
            "ValidatingAdmissionPolicyBinding",
            "scc",
            binding,
        ))?;
        eventually(30, "the refusal", || {
            self.refuses(
                &format!("{ZARF} --timeout 1s"),
                &["no SecurityContextConstraints admits", "oc adm policy"],
            )
        })?;
        control.get("securitycontextconstraints towline")?;
        shown("install names a refusal by an SCC");
        Ok(())
    }
}

/// An object without install's own marks, and with the order of named items left out.
fn essence(value: Value) -> Value {
    match value {
        Value::Object(mut fields) => {
            fields.retain(|key, value| {
                !["towline/installation", "config.yaml"].contains(&key.as_str())
                    && value.get("towline/revision").is_none()
            });
            fields
                .into_iter()
                .map(|(key, value)| (key, essence(value)))
                .collect()
        }
        Value::Array(mut items) => {
            items.sort_by_key(|item| item["name"].to_string());
            items.into_iter().map(essence).collect()
        }
        other => other,
    }
}
