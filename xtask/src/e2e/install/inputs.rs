//! Differential tests of the command line: `--set` against Helm, and kubeconfigs against kubectl.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{
    cluster::ADDRESS,
    cmd::{self, Outcome, Run},
    expect_text,
    rig::scratch,
};

use crate::e2e::{chart, output::shown, stage::Stage};

pub fn run(stage: &Stage) -> Result<()> {
    set_flag(stage)?;
    kubeconfigs(stage)?;
    exec_plugin(stage)
}

/// Arguments of `--set` as people type them, right and wrong.
const ARGUMENTS: [&str; 20] = [
    "image.repository=m/t,image.tag=v2",
    "image.repository=m/t,image.tag=2",
    r"proxy.noProxy=a\,b",
    "proxy.noProxy=a,b",
    r"nodeSelector.kubernetes\.io/arch=amd64",
    "image.pullSecrets={a,b}",
    r"image.pullSecrets={a\,b,c},log.access=true",
    "image.pullSecrets[0]=a,image.pullSecrets[1]=b",
    "image.pullSecrets={a",
    "tolerations[0].key=a,tolerations[0].operator=Exists",
    "tolerations[-1].key=a",
    "tolerations[a].key=a",
    "resources.limits.cpu=null",
    "resources.limits=null",
    "log.access=TRUE",
    "maxSurge=3",
    "podAnnotations.a=007",
    "podAnnotations.a=1.5",
    "podAnnotations.a=b=c, podAnnotations.d=",
    "log.level",
];

/// Seeded arguments, made of the characters that the grammar knows.
fn random_arguments() -> impl Iterator<Item = String> {
    const PATHS: [&str; 8] = [
        "podAnnotations.a",
        r"podAnnotations.a\.b",
        "podAnnotations.a.b",
        "podAnnotations.a[0]",
        "proxy.noProxy",
        "image.pullSecrets",
        "image.pullSecrets[0]",
        "image.pullSecrets[1]",
    ];
    const PIECES: [&str; 16] = [
        "a", "b", "0", "17", "-", "null", "True", " ", ".", "=", r"\,", r"\", "{", "}", ",", "é",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    (0..150).map(move |_| {
        let value: String = (0..random.usize(..5))
            .map(|_| PIECES[random.usize(..PIECES.len())])
            .collect();
        format!("{}={value}", PATHS[random.usize(..PATHS.len())])
    })
}

/// The pod in rendered YAML, without what only install adds. `None` if the tool refused.
fn rendered_pod(outcome: &Outcome) -> Result<Option<Value>> {
    ensure!(matches!(outcome.code, Some(0..=2)), "{}", outcome.text());
    let objects: Vec<Value> = serde_saphyr::from_multiple(&outcome.stdout)?;
    let set = objects
        .into_iter()
        .find(|object| object["kind"] == "DaemonSet");
    set.map(|set| Ok(chart::essence(set)?["spec"].take()))
        .transpose()
}

fn set_flag(stage: &Stage) -> Result<()> {
    const COMMON: &str = "--namespace default --set discover[0].namespace=a --set";
    let (mut accepted, mut refused, mut differences) = (0, 0, Vec::new());
    for argument in ARGUMENTS
        .map(String::from)
        .into_iter()
        .chain(random_arguments())
    {
        let mut helm = stage.control.helm(&format!("template towline {COMMON}"));
        let helm = helm
            .arg(&argument)
            .arg(xtask::root().join("deploy/chart"))
            .outcome(&[])?;
        let ours = stage
            .towline(&format!("install --dry-run=client {COMMON}"))
            .arg(&argument)
            .outcome(&[])?;
        let (expected, actual) = (rendered_pod(&helm)?, rendered_pod(&ours)?);
        if actual != expected {
            let said = |outcome: &Outcome| cmd::tail(&outcome.stderr, 2);
            differences.push(format!(
                "{argument:?}: install says {:?}, and Helm {:?}",
                said(&ours),
                said(&helm)
            ));
        }
        *(if expected.is_some() {
            &mut accepted
        } else {
            &mut refused
        }) += 1;
    }
    ensure!(
        differences.is_empty(),
        "--set differs from Helm's for\n{}",
        differences.join("\n")
    );
    ensure!(
        accepted > 40 && refused > 10,
        "{accepted} accepted, {refused} refused"
    );
    shown(format_args!(
        "--set gives Helm's pod for {accepted} arguments, and refuses the {refused} that Helm refuses"
    ));
    Ok(())
}

/// The administrator's kubeconfig after `change`, in a file of its own.
fn variant(stage: &Stage, change: impl FnOnce(&mut Value)) -> Result<PathBuf> {
    let mut config: Value = serde_json::from_slice(&fs::read(&stage.control.admin)?)?;
    change(&mut config);
    scratch::file("kubeconfig", serde_saphyr::to_string(&config)?)
}

fn kubeconfigs(stage: &Stage) -> Result<()> {
    let cluster = |key: &'static str, value: Value| {
        variant(stage, |config| {
            config["clusters"][0]["cluster"][key] = value;
        })
    };
    let user = |key: &'static str, value: Value| {
        variant(stage, |config| config["users"][0]["user"][key] = value)
    };
    let (good, absent) = (
        variant(stage, |_| {})?,
        scratch::folder("empty")?.join("absent"),
    );
    let text = fs::read_to_string(&good)?;
    let broken = scratch::file("broken", "clusters: [")?;
    let wrapped = variant(stage, |config| {
        let data = &mut config["users"][0]["user"]["client-key-data"];
        let lines: Vec<_> = data
            .as_str()
            .unwrap_or_default()
            .as_bytes()
            .chunks(76)
            .map(String::from_utf8_lossy)
            .collect();
        *data = (lines.join("\n") + "\n").into();
    })?;
    let lists = [
        vec![good.clone()],
        vec![absent.clone(), good.clone()],
        vec![PathBuf::new(), good.clone(), absent.clone()],
        vec![absent],
        vec![scratch::file("empty", "")?, good.clone()],
        vec![broken.clone(), good.clone()],
        vec![good.clone(), broken.clone()],
        vec![
            variant(stage, |config| config["users"] = Value::Null)?,
            good.clone(),
        ],
        vec![
            variant(stage, |config| config["current-context"] = "".into())?,
            good.clone(),
        ],
        vec![
            variant(stage, |config| config["current-context"] = "other".into())?,
            good,
        ],
        vec![wrapped],
        vec![scratch::file(
            "windows",
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        )?],
        vec![cluster("certificate-authority", "".into())?],
        vec![cluster("server", format!("{ADDRESS}:6443").into())?],
        vec![cluster(
            "server",
            format!("https://{ADDRESS}:6443/").into(),
        )?],
        vec![cluster("server", "https://".into())?],
        vec![cluster("proxy-url", "".into())?],
        vec![cluster("certificate-authority-data", "not base64".into())?],
        vec![user("client-certificate", "".into())?],
        vec![user("token", "".into())?],
        vec![user("client-key-data", "".into())?],
    ];
    let mut differences = Vec::new();
    for (index, list) in lists.iter().enumerate() {
        let list = std::env::join_paths(list)?;
        let kubectl = stage
            .control
            .kubectl("get namespaces")
            .env("KUBECONFIG", &list)
            .outcome(&[])?;
        let ours = stage
            .towline("install --preset zarf --dry-run")
            .env("KUBECONFIG", &list)
            .outcome(&[])?;
        if (ours.code == Some(0)) != (kubectl.code == Some(0)) || !matches!(ours.code, Some(0..=2))
        {
            differences.push(format!(
                "list {index}: towline says {}where kubectl says {}",
                ours.stderr,
                kubectl.text()
            ));
        }
    }
    ensure!(differences.is_empty(), "{}", differences.concat());

    // These variables are what makes a client take itself for a pod.
    let mut in_pod = stage.towline("status --cluster");
    in_pod
        .env("KUBECONFIG", &broken)
        .env("KUBERNETES_SERVICE_HOST", ADDRESS)
        .env("KUBERNETES_SERVICE_PORT", "6443");
    expect_text(&in_pod.fails()?, &[&broken.to_string_lossy(), "line 1"])?;
    shown(format_args!(
        "towline and kubectl agree on {} KUBECONFIG lists, and a broken file is named",
        lists.len()
    ));
    Ok(())
}

fn exec_plugin(stage: &Stage) -> Result<()> {
    let control = &stage.control;
    control.kubectl("create clusterrolebinding plugin --clusterrole cluster-admin --serviceaccount default:default").run()?;
    let token = control.kubectl("create token default").run()?;
    let client = control.ca.issue_to("/O=system:masters/CN=admin", "")?;
    for status in [
        json!({ "token": token.trim() }),
        json!({ "clientCertificateData": client.pem()?, "clientKeyData": fs::read_to_string(&client.key)? }),
    ] {
        const API: &str = "client.authentication.k8s.io/v1";
        let credential = json!({ "apiVersion": API, "kind": "ExecCredential", "status": status });
        let (answer, runs) = (
            scratch::file("credential", credential.to_string())?,
            scratch::file("runs", "")?,
        );
        let script = format!("echo run >>{}; cat {}", runs.display(), answer.display());
        let exec = json!({ "apiVersion": API, "command": "sh", "args": ["-c", script], "interactiveMode": "Never" });
        let file = variant(stage, |config| {
            config["users"][0]["user"] = json!({ "exec": exec });
        })?;
        stage
            .towline("install --preset zarf --dry-run --kubeconfig")
            .arg(file)
            .run()?;
        ensure!(
            fs::read_to_string(runs)? == "run\n",
            "the exec plugin did not run exactly once"
        );
    }
    control.kubectl("delete clusterrolebinding plugin").run()?;
    shown("an exec plugin runs once, for a token and for a certificate");
    Ok(())
}
