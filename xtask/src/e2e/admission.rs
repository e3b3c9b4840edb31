//! Admission policies that arrive after towline. They imitate those of UDS Core and Big Bang, with the API
//! server's own policies in place of their webhooks.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{
    cluster::{Machine, Node},
    cmd::Run,
    eventually, expect_text,
};

use super::{images::Images, objects::object, output::shown, world::World};

const EXEMPT: [&str; 3] = ["kube-system", "pepr-system", "zarf"];

pub fn run(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", true);
    World::with(images, std::slice::from_ref(&node), |world| {
        world.pause = 0.2;
        world.deploy_registry()?;
        world.await_images()?;
        choice_of_namespace(world)?;

        let install = format!(
            "install --preset zarf --airgap --namespace towline {}",
            world.config_flag()?
        );
        world.towline(&install).run()?;
        world
            .control
            .kubectl("-n towline create secret generic corporate --from-literal NO_PROXY=a")
            .run()?;
        world
            .towline(
                "install --set proxy.secret=corporate,proxy.https=http://ann:hunter2@proxy.invalid",
            )
            .run()?;
        world.towline("preload").run()?;
        expect_text(
            &world
                .towline("install --preset zarf --dry-run")
                .outcome(&[])?
                .text(),
            &["No setting changes in the namespace towline"],
        )?;
        shown("an installation stays in its namespace");

        mutated(world)?;
        deny_host_network(world, &EXEMPT)?;
        let report = await_problem(
            world,
            &[
                "a node that joins would get no towline",
                "disallow-host-namespaces",
            ],
        )?;
        shown("a policy that refuses new pods is a problem, and is named");
        relocate(world, &report)?;

        let joined = Node::boot(&world.control, 2, &node)?;
        joined.await_ready(&world.control)?;
        world.nodes.push(joined);
        world.await_routes(&[31999])?;
        world.expect_pulls(31999, "on a node that joins under the policy")?;
        eventually(60, "green status", || {
            world.towline("status --cluster").run()
        })
        .map(drop)
    })
}

/// Applies a policy on new pods outside these namespaces, and its binding.
fn apply_policy(
    world: &World,
    kind: &str,
    name: &str,
    exempt: &[&str],
    mut spec: Value,
) -> Result<()> {
    let outside =
        json!({ "key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": exempt });
    let pods = json!({ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] });
    spec["matchConstraints"] =
        json!({ "resourceRules": [pods], "namespaceSelector": { "matchExpressions": [outside] } });
    let (version, binding) = match kind {
        "Validating" => (
            "v1",
            json!({ "policyName": name, "validationActions": ["Deny"] }),
        ),
        _ => ("v1beta1", json!({ "policyName": name })),
    };
    let version = format!("admissionregistration.k8s.io/{version}");
    world.control.apply(&object(
        &version,
        &format!("{kind}AdmissionPolicy"),
        name,
        json!({ "spec": spec }),
    ))?;
    world.control.apply(&object(
        &version,
        &format!("{kind}AdmissionPolicyBinding"),
        name,
        json!({ "spec": binding }),
    ))
}

fn deny_host_network(world: &World, exempt: &[&str]) -> Result<()> {
    let rule = json!({ "expression": "!object.spec.?hostNetwork.orValue(false)", "message": "Sharing the host namespaces is disallowed" });
    apply_policy(
        world,
        "Validating",
        "disallow-host-namespaces",
        exempt,
        json!({ "validations": [rule] }),
    )
}

fn await_problem(world: &World, parts: &[&str]) -> Result<String> {
    eventually(30, "red status", || {
        let report = world.towline("status --cluster").fails()?;
        expect_text(&report, parts).map(|()| report)
    })
}

fn choice_of_namespace(world: &World) -> Result<()> {
    let chooses = |parts: &[&str]| {
        eventually(30, "install's choice", || {
            expect_text(
                &world
                    .towline("install --preset zarf --airgap --dry-run")
                    .outcome(&[])?
                    .text(),
                parts,
            )
        })
    };
    deny_host_network(world, &["towline"])?;
    chooses(&["Choosing the namespace towline", "disallow-host-namespaces"])?;
    world
        .control
        .kubectl("delete validatingadmissionpolicybinding disallow-host-namespaces")
        .run()?;
    chooses(&[
        "Choosing the namespace kube-system",
        "Installing in the namespace kube-system",
    ])?;
    shown("a new install for Zarf chooses kube-system, unless its pods are refused there");
    Ok(())
}

fn mutated(world: &World) -> Result<()> {
    let patch = "Object{spec: Object.spec{securityContext: Object.spec.securityContext{runAsNonRoot: true}}}";
    let mutation =
        json!({ "patchType": "ApplyConfiguration", "applyConfiguration": { "expression": patch } });
    let spec = json!({ "mutations": [mutation], "reinvocationPolicy": "Never" });
    apply_policy(world, "Mutating", "require-non-root", &EXEMPT, spec)?;
    let named = ["runAsNonRoot", "MutatingAdmissionPolicy require-non-root"];
    await_problem(world, &[named[0], named[1], "--move-from towline"])?;
    expect_text(
        &world.towline("install --set log.level=debug").fails()?,
        &named,
    )?;
    shown(
        "a policy that makes the kubelet refuse new pods is a problem, and install stops before it changes a pod",
    );
    Ok(())
}

/// Pastes the remedy in `report`.
fn relocate(world: &mut World, report: &str) -> Result<()> {
    let stored = world.towline("values").run()?;
    let refusal = world
        .paste_remedy(report)
        .err()
        .map(|error| format!("{error:#}"));
    expect_text(
        &refusal.unwrap_or_default(),
        &["the Secret corporate", "kube-system lacks"],
    )?;
    world
        .control
        .kubectl("-n kube-system create secret generic corporate --from-literal NO_PROXY=a")
        .run()?;
    world.under_load("the move to kube-system", |world| {
        world.paste_remedy(report)
    })?;

    ensure!(
        world.towline("values").run()? == stored,
        "the settings have changed"
    );
    let owned = |namespace: &str| {
        let kinds = "daemonsets,secrets,configmaps,clusterroles,clusterrolebindings";
        world
            .control
            .kubectl(&format!(
                "get {kinds} -A -o name --selector towline/installation={namespace}"
            ))
            .run()
    };
    ensure!(
        owned("towline")?.is_empty(),
        "left behind: {}",
        owned("towline")?
    );
    expect_text(
        &owned("kube-system")?,
        &[
            "towline-proxy-",
            "daemonset.apps/towline-preload",
            "/towline-kube-system\n",
        ],
    )?;
    shown("the move kept every setting and the preload, and left nothing behind");
    Ok(())
}
