//! Makes a guest boot this machine's systemd, with the runtime and the kubelet as units.

use std::{fs, path::Path};

use anyhow::Result;

use super::disk::add_programs;
use crate::{cmd, cmd::Run, tools};

/// The cgroup hierarchies that systemd mounts.
#[derive(Clone, Copy, PartialEq)]
pub enum Cgroups {
    Unified,
    /// The controllers in v1, beside an empty v2.
    Hybrid,
}

/// Each service's name, and what follows its `[Unit]`.
const SERVICES: [(&str, &str); 4] = [
    (
        "shell",
        "[Service]\nKillMode=process\nExecStart=socat TCP-LISTEN:2222,fork,reuseaddr EXEC:/bin/sh,stderr",
    ),
    (
        "kube-proxy",
        "[Service]\nExecStart=sh -c 'exec xargs kube-proxy </node/kube-proxy.flags >/var/log/kube-proxy 2>&1'",
    ),
    (
        "containerd",
        "[Service]\nType=notify\nDelegate=yes\nKillMode=process\nTimeoutStartSec=300\nStandardOutput=append:/var/log/runtime\n\
         ExecStart=containerd --config /node/containerd.toml",
    ),
    (
        "kubelet",
        "After=containerd.service\n[Service]\nRestart=always\nTimeoutStartSec=300\nStandardOutput=append:/var/log/kubelet\n\
         ExecStartPre=sh -c '[ -e /var/imported ] || for archive in /node/*.tar; do ctr -n k8s.io images import $$archive; done; touch /var/imported'\n\
         ExecStart=sh -c 'exec kubelet --config /node/kubelet.json --kubeconfig /node/kubelet.conf --node-ip 10.77.0.1$$(cat /node/number)'",
    ),
];

/// Adds systemd and the units to a node's `files`. `boot.sh` copies `files/root` over the guest's own.
pub(super) fn prepare(files: &Path, cgroups: Cgroups) -> Result<()> {
    tools::debian(&[("/lib/systemd/systemd", "systemd")])?;
    let root = files.join("root");
    let units = root.join("lib/systemd/system");
    add_programs(
        &root,
        [
            "/lib/systemd/systemd",
            "/lib/systemd/systemd-journald",
            "systemctl",
            "journalctl",
            "systemd-run",
        ],
    )?;
    fs::create_dir_all(&units)?;
    let journal = "cp /lib/systemd/system/systemd-journald.service /lib/systemd/system/systemd-journald.socket .
                   ln -s /usr/bin/systemd-journald /usr/bin/systemd ..";
    cmd!("sh", "-ec", journal).current_dir(&units).run()?;

    let services = SERVICES
        .map(|(name, _)| format!("{name}.service"))
        .join(" ");
    for (name, content) in [
        ("sysinit", "DefaultDependencies=no\nWants=systemd-journald.service\nAfter=systemd-journald.service".into()),
        ("basic", "Requires=sysinit.target".into()),
        ("multi-user", format!("Requires=basic.target\nWants={services}")),
    ] {
        fs::write(units.join(format!("{name}.target")), format!("[Unit]\n{content}\n"))?;
    }
    for (name, content) in SERVICES {
        fs::write(
            units.join(format!("{name}.service")),
            format!("[Unit]\n{content}\n"),
        )?;
    }
    let config = fs::read_to_string(files.join("containerd.toml"))?
        + "containerd.runtimes.runc.runtime_type = 'io.containerd.runc.v2'\n\
           containerd.runtimes.runc.options.SystemdCgroup = true\n";
    fs::write(files.join("containerd.toml"), config)?;
    let is_unified = u8::from(cgroups == Cgroups::Unified);
    Ok(fs::write(
        files.join("systemd.flags"),
        format!("systemd.unified_cgroup_hierarchy={is_unified}"),
    )?)
}
