//! Installs that are signalled, killed or overtaken, or that would take towline from nodes. The simulation tries many more
//! orders. These show that real signals and a real API server behave as it assumes.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use xtask::{cluster::bare, cmd::Run, eventually, expect_text, rig::Process};

use crate::e2e::{objects, output::shown, stage::Stage};

const TRIAL: &str = "Trying the new pod";

pub fn run(stage: &Stage) -> Result<()> {
    first_node(stage)?;
    signals(stage)?;
    two_at_once(stage)?;
    killed_in_rollout(stage)?;
    selectors(stage)?;
    stage.uninstall()
}

fn route(port: u16) -> String {
    format!("install --route {port}=http://registry.invalid")
}

fn template(stage: &Stage) -> Result<Value> {
    Ok(stage.control.get("-n towline daemonset towline")?["spec"]["template"].take())
}

/// The config file that the DaemonSet names.
fn live_config(stage: &Stage) -> Result<String> {
    let name = template(stage)?["spec"]["volumes"][0]["configMap"]["name"].take();
    let map = format!("-n towline configmap {}", name.as_str().unwrap_or_default());
    Ok(stage.control.get(&map)?["data"].to_string())
}

/// The exit code, once pods have been allowed to start and stop.
fn end_of(stage: &Stage, process: &mut Process) -> Result<Option<i32>> {
    Ok(bare::with_kubelets(&stage.control, || process.wait(120))?
        .0
        .code())
}

/// Starts an install while no pod starts, so that it stays in its trial.
fn start_trial(stage: &Stage, command: &mut std::process::Command) -> Result<Process> {
    let process = Process::start(command)?;
    let pods = "-n towline get pods --selector towline/probe --field-selector status.phase=Pending";
    process.await_log(&[TRIAL])?;
    process.until(60, "a trial pod", || {
        expect_text(&stage.control.kubectl(pods).run()?, &["Pending"])
    })?;
    Ok(process)
}

/// As after Zarf's k3s component.
fn first_node(stage: &Stage) -> Result<()> {
    stage.control.kubectl("delete nodes --all").run()?;
    let component = "install --preset zarf --zarf-component --namespace towline";
    let mut install = stage.start_until(&mut stage.towline(component), "Waiting for a node")?;
    bare::set_nodes(&stage.control, 2, &json!({}))?;
    ensure!(end_of(stage, &mut install)? == Some(0), "{}", install.log());
    let said = stage.towline("uninstall --dry-run").outcome(&[])?.text();
    ensure!(
        said.lines().count() < 20 && said.contains("ConfigMaps that hold the binary"),
        "{said}"
    );
    stage.install("install --image mirror.invalid/towline:1")?;
    shown("the component waits for a new cluster's first node");
    Ok(())
}

fn signals(stage: &Stage) -> Result<()> {
    let before = template(stage)?;
    for (flags, signal) in [
        ("", Signal::SIGHUP),
        ("--preset zarf --zarf-component", Signal::SIGTERM),
    ] {
        // The scenarios themselves may run under nohup.
        let mut env = stage
            .control
            .command("env".as_ref(), "--default-signal=HUP");
        env.arg(&stage.images.dist.binary)
            .words(&route(32000))
            .words(flags);
        let mut install = start_trial(stage, &mut env)?;
        install.signal(signal)?;
        ensure!(end_of(stage, &mut install)? == Some(1), "{}", install.log());
        expect_text(&install.log(), &["Rolling back", "interrupted"])?;
        let secret = stage.control.get("-n towline secret towline-values")?;
        ensure!(secret["metadata"]["annotations"].is_null() && template(stage)? == before);
    }
    shown("SIGHUP rolls an install back, and SIGTERM fails the component");

    let mut nohup = stage.control.command("nohup".as_ref(), "");
    let mut install = start_trial(
        stage,
        nohup.arg(&stage.images.dist.binary).words(&route(32000)),
    )?;
    install.signal(Signal::SIGHUP)?;
    let trials = "-n towline delete pods --selector towline/probe --force";
    for _ in 0..2 {
        eventually(20, "another trial pod", || {
            expect_text(&stage.control.kubectl(trials).run()?, &["deleted"])
        })?;
        ensure!(template(stage)? == before, "a deleted trial pod has passed");
    }
    ensure!(end_of(stage, &mut install)? == Some(0), "{}", install.log());
    shown("under nohup it goes on, and a trial pod that is deleted is made again");

    let mut install = start_trial(stage, &mut stage.towline(&route(32003)))?;
    eventually(60, "the install to give up", || {
        stage.control.kubectl(trials).run()?;
        xtask::check!(!install.is_running())
    })?;
    expect_text(&install.log(), &["8 pods were made, and each was deleted"])?;
    shown("but not without end");
    Ok(())
}

fn two_at_once(stage: &Stage) -> Result<()> {
    let mut earlier = start_trial(stage, &mut stage.towline(&route(32001)))?;
    earlier.signal(Signal::SIGSTOP)?;
    stage.install(&route(32002))?;
    earlier.signal(Signal::SIGCONT)?;
    ensure!(end_of(stage, &mut earlier)? == Some(1), "{}", earlier.log());
    expect_text(&earlier.log(), &["another install has taken over"])?;
    expect_text(&live_config(stage)?, &["32002"])?;

    let mut both = [
        Process::start(&mut stage.towline(&route(32003)))?,
        Process::start(&mut stage.towline(&route(32004)))?,
    ];
    let codes = [end_of(stage, &mut both[0])?, end_of(stage, &mut both[1])?];
    let kept = [stage.towline("values").run()?, live_config(stage)?];
    for (code, port) in codes.iter().zip(["32003", "32004"]) {
        ensure!(
            *code != Some(0) || kept.iter().all(|routes| routes.contains(port)),
            "{port} is lost"
        );
    }
    ensure!(
        codes.contains(&Some(0)),
        "{}{}",
        both[0].log(),
        both[1].log()
    );

    // The claim's writes rest on this.
    let apply = |name| {
        stage.control.apply(&objects::object(
            "v1",
            "ConfigMap",
            name,
            json!({ "metadata": { "resourceVersion": "1" } }),
        ))
    };
    apply("default/once")?;
    ensure!(apply("default/once").is_err());
    shown(
        "an install that is overtaken writes nothing more, and none that succeeds loses its route",
    );
    Ok(())
}

fn killed_in_rollout(stage: &Stage) -> Result<()> {
    drop(stage.start_until(&mut stage.towline(&route(32005)), "waiting for its turn")?);
    let status = "-n towline rollout status --timeout 60s daemonset/towline";
    bare::with_kubelets(&stage.control, || stage.control.kubectl(status).run())?;
    stage.control.apply(&objects::pod(
        "default/user",
        "bare2",
        "127.0.0.1:32005/app:1",
    ))?;
    stage.refuses("install", &["- routes[32005]", "default/user", "--force"])?;
    stage.refuses(
        &format!("{} --set log.level=debug --timeout 1s", route(32005)),
        &["Rolling back"],
    )?;
    expect_text(&live_config(stage)?, &["32005"])?;
    stage.install(&route(32005))?;
    shown(
        "a port that a killed install has opened, and that is in use, outlives a refused and a failed install",
    );
    Ok(())
}

fn selectors(stage: &Stage) -> Result<()> {
    let (control, before) = (&stage.control, template(stage)?);
    control.kubectl("label node bare1 pool=main").run()?;
    stage.refuses(
        "install --set nodeSelector.pool=mian --force",
        &["no Linux node matches"],
    )?;
    stage.refuses(
        "install --set nodeSelector.pool=main",
        &["default/user", "--force"],
    )?;
    ensure!(template(stage)? == before);
    control.kubectl("delete pod user --force").run()?;
    expect_text(
        &stage.install("install --set nodeSelector.pool=main")?,
        &["ready on 1 node"],
    )?;
    shown(
        "a selector of no node is refused, and so is one that leaves a node whose pods use a route",
    );
    Ok(())
}
