//! `towline doctor` on set-ups that are really broken.

use std::{net::TcpListener, process::Command};

use xtask::rig::{Scratch, process::with_mounts};

use crate::support::*;

fn doctor(flags: &str) -> Result<Command> {
    towline("doctor", &format!("--redirect ebpf {flags}"))
}

/// Expects exit code 1, with the first failure at this step and in these words.
fn names(doctor: &mut Command, step: &str, parts: &[&str]) -> Result<()> {
    let outcome = doctor.words("--output json").outcome(&[])?;
    let report: Value = serde_json::from_str(&outcome.stdout).context(outcome.stderr)?;
    let failed = report["steps"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|step| step["verdict"] == "fail");
    let failed = failed.filter(|failed| {
        failed["step"] == step && failed["remedy"].is_string() && outcome.code == Some(1)
    });
    expect_text(
        &failed
            .with_context(|| format!("{step} should fail: {report:#}"))?
            .to_string(),
        parts,
    )
}

#[test]
fn a_healthy_node_passes_with_and_without_a_daemon() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let (_registry, _containerd) = (secure.start(&rig)?, Containerd::start()?);
    let always = [
        "accepts the eBPF programs",
        ") is covered",
        "other programs on the connect hook",
        "issued by \"Corp CA\"",
        "answers 200 OK",
    ];
    let report = doctor(&secure.flags())?.run()?;
    expect_text(&report, &always).and(expect_text(
        &report,
        &[
            "none answers",
            "add --cluster",
            "127.0.0.1:31999 is refused",
        ],
    ))?;
    assert!(Conn::open(ROUTED).is_err() && !report.contains('\x1b'));

    let (_held, _towline) = (rig.imitate_ovn()?, run(&secure.flags())?);
    let report = doctor(&secure.flags())?.run()?;
    expect_text(&report, &always).and(expect_text(
        &report,
        &[
            "hangs, and another process holds the port",
            "ok    with towline",
        ],
    ))
}

#[test]
fn a_port_that_works_anyway_and_company_on_the_hook_are_noted() -> Result<()> {
    let (rig, cgroup) = (Rig::new()?, Scratch::get()?.top.join("shared"));
    std::fs::create_dir(&cgroup)?;
    let flags = format!(
        "--route 31999={} --cgroup {}",
        says(&rig, "")?.url(),
        cgroup.display()
    );
    let other = format!(
        "--route 1=http://10.99.0.2 --admin-listen 127.0.0.1:0 --cgroup {}",
        cgroup.display()
    );
    let _all = [run(&flags)?, run(&other)?, run(&other)?];
    let _native = Script::serve(TcpListener::bind(ROUTED)?, |_, _, conn| {
        conn.reply("200 OK", "")
    })?;
    expect_text(
        &doctor(&flags)?.run()?,
        &[
            "other programs on the connect hook: 2",
            "127.0.0.1:31999 works",
        ],
    )
}

#[test]
fn faults_of_the_node_are_named() -> Result<()> {
    let rig = Rig::new()?;
    let flags = format!("doctor --route 31999={}", says(&rig, "")?.url());
    let strict = format!("{flags} --redirect ebpf");
    names(
        &mut wrapped("setpriv --bounding-set -all,+bpf", &strict)?,
        "capabilities",
        &["missing CAP_NET_ADMIN"],
    )?;
    names(
        &mut wrapped("setarch --uname-2.6", &strict)?,
        "kernel",
        &["Linux 2.6", "too old"],
    )?;
    let mut unmounted = with_mounts("umount -a -l -t cgroup2", BINARY);
    names(
        Towline::confine(&mut unmounted)?
            .env_remove("TOWLINE_CGROUP")
            .words(&strict),
        "cgroup",
        &["no cgroup2"],
    )?;

    let (_containerd, elsewhere) = (Containerd::start()?, Scratch::get()?.top.join("elsewhere"));
    std::fs::create_dir(&elsewhere)?;
    names(
        wrapped("env", &strict)?.arg("--cgroup").arg(elsewhere),
        "runtime",
        &["containerd (process", "outside"],
    )?;

    let _held = rig.imitate_ovn()?;
    names(
        &mut wrapped("setpriv --bounding-set -all", &flags)?,
        "without towline",
        &["hangs", "holds the port", "--redirect ebpf"],
    )
}

#[test]
fn faults_of_the_network_are_named() -> Result<()> {
    let rig = Rig::new()?;
    black_hole(&rig, "81")?;
    names(
        &mut doctor("--route 1=http://registry.invalid")?,
        "endpoints",
        &["cannot resolve registry.invalid"],
    )?;
    names(
        &mut doctor("--route 1=http://10.99.0.2:80")?,
        "TCP",
        &["refused the connection"],
    )?;
    names(
        &mut doctor("--route 1=http://10.99.0.2:81")?,
        "TCP",
        &["timed out", "firewalls"],
    )?;
    names(
        doctor("--route 1=https://10.99.0.2")?.env("HTTPS_PROXY", "10.99.0.4:1"),
        "proxy",
        &["the proxy 10.99.0.4:1 refused"],
    )?;
    names(
        &mut doctor("--discover zarf")?,
        "discovery",
        &["set KUBECONFIG"],
    )?;

    let _website = rig
        .far
        .run(|| xtask::rig::nginx("server { listen 80; }", 1, "10.99.0.2:80"))?;
    names(
        &mut doctor("--route 1=http://10.99.0.2")?,
        "/v2/",
        &["404", "no registry"],
    )?;
    names(
        &mut doctor("--route 1=https://10.99.0.2:80")?,
        "TLS",
        &["does not speak TLS"],
    )
}

#[test]
fn faults_of_trust_are_named() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let expired = secure.ca.issue(FAR_NAMES)?.expired(&secure.ca)?;
    let _expired = Registry::new()?
        .tls(&expired)
        .start(&rig.far, "10.99.0.3:5000")?;
    secure.registry.config["http"]["tls"]["clientcas"] = json!([secure.ca.cert]);
    let (_registry, flags) = (secure.start(&rig)?, secure.flags());
    names(
        &mut doctor(&format!("--route 1=https://{REGISTRY}"))?,
        "TLS",
        &["unknown issuer", "Corp CA"],
    )?;
    names(
        &mut doctor(&format!("{flags} --server-name other.test"))?,
        "TLS",
        &["not for the name other.test"],
    )?;
    names(
        &mut doctor(&flags.replace("0.2:", "0.3:"))?,
        "TLS",
        &["expired on"],
    )?;
    names(
        &mut doctor(&flags)?,
        "/v2/",
        &["requires a client certificate"],
    )?;
    names(
        &mut doctor(&format!("--route 1=http://{REGISTRY}"))?,
        "/v2/",
        &["probably wants TLS"],
    )?;

    // With no flags, it finds the daemon and tries its routes.
    let _towline = run(&flags)?;
    names(
        &mut doctor("")?,
        "with towline",
        &["502", "requires a client certificate"],
    )
}
