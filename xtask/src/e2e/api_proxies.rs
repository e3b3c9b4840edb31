//! The commands reach the real API server through each kind of proxy that kubectl can use.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::{
    cluster::{ADDRESS, ControlPlane},
    cmd::Run,
    expect_text,
    rig::{proxies, scratch},
};

use super::{images::Images, output::shown};

/// This thread has to be in the cluster's network.
pub fn run(control: &ControlPlane, images: &Images) -> Result<()> {
    let pair = control.ca.issue(&format!("IP:{ADDRESS}"))?;
    let _proxies = [
        proxies::http(ADDRESS, "")?,
        proxies::https(ADDRESS, &pair)?,
        proxies::socks(ADDRESS)?,
    ];
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&control.admin)?)?;
    for (scheme, port) in [("http", 3128), ("https", 3129), ("socks5", 1080)] {
        let mut uninstall = |login: &str| {
            kubeconfig["clusters"][0]["cluster"]["proxy-url"] =
                format!("{scheme}://{login}@{ADDRESS}:{port}").into();
            let mut command = control.command(&images.dist.binary, "uninstall --kubeconfig");
            command
                .arg(scratch::file("kubeconfig", kubeconfig.to_string())?)
                .env("NO_PROXY", "*");
            anyhow::Ok(command)
        };
        uninstall(proxies::LOGIN)?.run()?;
        let refusal = uninstall("ann:hunter-3")?.fails()?;
        expect_text(&refusal, &["check the credentials"])?;
        ensure!(!refusal.contains("hunter"), "{refusal}");
    }
    shown(
        "a kubeconfig's proxy-url may be http, https or socks5, with a login, whatever NO_PROXY says",
    );
    Ok(())
}
