//! What `towline install` stores, and the changes that it refuses.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{
    cmd::Run,
    expect_text,
    rig::{Pair, scratch},
};

use crate::e2e::{objects, output::shown, stage::Stage};

const PASSWORD: &str = "hunter2";

pub fn run(stage: &Stage) -> Result<()> {
    stage.control.namespace("registry")?;
    first_install(stage)?;
    stored_settings(stage)?;
    losses(stage)?;
    images(stage)?;
    stage.uninstall()
}

/// The installation's objects, without what the API server changes on its own.
fn installed(stage: &Stage) -> Result<Vec<Value>> {
    let kinds = "daemonsets,configmaps,secrets,networkpolicies,roles,rolebindings";
    let mut list = stage
        .control
        .get(&format!("-A --selector towline/installation {kinds}"))?;
    let objects = list["items"].as_array_mut().into_iter().flatten();
    Ok(objects
        .map(|object| {
            json!([
                object["kind"],
                object["metadata"]["name"],
                object["spec"],
                object["data"],
                object["rules"]
            ])
        })
        .collect())
}

/// Installs in the namespace `edge`, from files that are deleted afterwards.
fn first_install(stage: &Stage) -> Result<()> {
    let ca = Pair::authority("Registry CA")?;
    let client = ca.issue("")?;
    let tls = json!({ "caFile": ca.cert, "certFile": client.cert, "keyFile": client.key });
    let routes = json!({ "routes": [{ "port": 31999, "upstream": "https://registry.invalid", "tls": tls }] });
    let config = scratch::file("config.yaml", routes.to_string())?;
    let said = stage.install(&format!(
        "install --namespace edge --config {} --route 32000=http://other.invalid --set proxy.http=http://ann:{PASSWORD}@proxy.invalid
         --set networkPolicy.enabled=true,networkPolicy.namespace=registry,networkPolicy.nodeCIDRs={{10.0.0.0/8}}",
        config.display()
    ))?;
    expect_text(
        &said,
        &[
            "Installing in the namespace edge",
            "+ routes[31999].upstream",
        ],
    )?;
    ensure!(
        !said.contains(PASSWORD) && !said.contains("Next:"),
        "{said}"
    );
    for file in [config, ca.cert, client.cert, client.key] {
        std::fs::remove_file(file)?;
    }
    Ok(())
}

fn stored_settings(stage: &Stage) -> Result<()> {
    let before = installed(stage)?;
    expect_text(
        &stage.install("install")?,
        &["No setting changes in the namespace edge"],
    )?;
    ensure!(
        installed(stage)? == before,
        "an install without flags changed something"
    );

    let dry_run = stage
        .towline("install --dry-run --set log.level=debug")
        .outcome(&[])?;
    expect_text(&dry_run.stderr, &["log.level", "debug"])?;
    expect_text(&dry_run.stdout, &["kind: DaemonSet", "registry.invalid"])?;
    let values = stage.towline("values").run()?;
    expect_text(
        &values,
        &[
            "registry.invalid",
            "other.invalid",
            "10.0.0.0/8",
            "<hidden>",
        ],
    )?;
    for output in [dry_run.text(), values] {
        let has_secret = [PASSWORD, "PRIVATE KEY", "kind: Secret"]
            .iter()
            .any(|part| output.contains(part));
        ensure!(!has_secret, "a stored secret was printed:\n{output}");
    }
    ensure!(installed(stage)? == before, "the dry run changed something");

    let said = stage.install("install --preset zarf")?;
    expect_text(&said, &["+ discover[zarf]", "Next: zarf init"])?;
    ensure!(
        !said.contains("\n  - "),
        "the preset removed something:\n{said}"
    );
    expect_text(
        &json!(installed(stage)?).to_string(),
        &[
            "NetworkPolicy",
            "BEGIN CERTIFICATE",
            "towline-proxy-",
            "32000",
        ],
    )?;
    shown("install keeps what it was told, finds its namespace, and prints no stored secret");
    Ok(())
}

fn losses(stage: &Stage) -> Result<()> {
    let before = installed(stage)?;
    stage.refuses(
        "install --reset --route 31999=https://registry.invalid",
        &[
            "would be lost",
            "routes[31999].tls.caFile",
            "networkPolicy",
            "proxy.http",
            "--force",
        ],
    )?;
    stage.refuses(
        "install --route 31999=http://registry.invalid",
        &["routes[31999].tls", "--force"],
    )?;
    stage.control.apply(&objects::pod(
        "default/user",
        "bare1",
        "127.0.0.1:32000/app:1",
    ))?;
    let drop_route = "install --set routes[0]=null";
    stage.refuses(drop_route, &["default/user", "32000", "--force"])?;
    ensure!(
        installed(stage)? == before,
        "a refused install changed something"
    );

    expect_text(
        &stage.install(&format!("{drop_route} --force"))?,
        &["- routes[32000]"],
    )?;
    stage.control.kubectl("delete pod user --force").run()?;
    stage.install("install --set networkPolicy.enabled=false")?;
    stage
        .control
        .kubectl("-n registry get networkpolicy towline")
        .fails()?;
    stage.install("install --reset --force --route 31999=https://registry.invalid")?;
    let left = json!(installed(stage)?).to_string();
    ensure!(
        !left.contains("CERTIFICATE")
            && !left.contains("towline-proxy")
            && !left.contains("zarf\\n"),
        "{left}"
    );
    shown(
        "a port in use, a CA, a Secret or a policy goes only if a flag names it, or with --force",
    );
    Ok(())
}

fn images(stage: &Stage) -> Result<()> {
    let container = || {
        let mut set = stage.control.get("-n edge daemonset towline")?;
        anyhow::Ok(set["spec"]["template"]["spec"]["containers"][0].take())
    };
    ensure!(container()?["imagePullPolicy"] == "Never");
    stage.refuses(
        "install --set image.pullPolicy=Always",
        &["unverified", "port 443"],
    )?;
    stage.refuses(
        "install --image 127.0.0.1:31999/towline:1",
        &["through itself"],
    )?;
    stage.install("install --set image.repository=m.invalid/t,image.tag=v2")?;
    ensure!(
        container()?["image"] == "m.invalid/t:v2"
            && container()?["imagePullPolicy"] == "IfNotPresent"
    );
    let pinned = format!("m.invalid/t@sha256:{}", xtask::sha256(b""));
    stage.install(&format!("install --image {pinned}"))?;
    ensure!(container()?["image"] == pinned);
    shown(
        "an image behind towline is refused, localhost/towline is never pulled, and a digest pins one",
    );
    Ok(())
}
