//! A limit on CPU time, as Kubernetes sets one for a container.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use xtask::rig::{Process, Scratch};

/// Where cgroup v1 has its CPU controller.
const V1_MOUNT: &str = "/sys/fs/cgroup/cpu";

/// Holds a proxy to its limit, until this is dropped.
pub enum Quota {
    /// A cgroup that was made for the limit.
    V1(PathBuf),
    /// The `cpu.max` of the proxy's own cgroup.
    V2(PathBuf),
}

impl Quota {
    /// `process` must have the cgroup that `Proxy::account` gives it.
    pub fn apply(process: &Process, millicores: u32) -> Result<Self> {
        // The kernel's default period is 100,000 µs.
        let (microseconds, name) = (
            (millicores * 100).to_string(),
            format!("proxy-{}", process.pid()),
        );
        if !fs::exists(format!("{V1_MOUNT}/cpu.cfs_quota_us"))? {
            let top = &Scratch::get()?.top;
            fs::write(top.join("cgroup.subtree_control"), "+cpu")
                .context("this part needs the CPU controller in the benchmark's cgroup")?;
            let limit = top.join(name).join("cpu.max");
            fs::write(&limit, microseconds)?;
            return Ok(Self::V2(limit));
        }
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let home = own.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|name| name == "cpu")
                .then_some(path)
        });
        let cgroup = PathBuf::from(format!("{V1_MOUNT}{}", home.unwrap_or(""))).join(name);
        fs::create_dir(&cgroup)?;
        let quota = Self::V1(cgroup.clone());
        fs::write(cgroup.join("cpu.cfs_quota_us"), microseconds)?;
        for pid in process.family() {
            fs::write(cgroup.join("cgroup.procs"), pid.to_string())?;
        }
        Ok(quota)
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = match self {
            Self::V2(limit) => fs::write(limit, "max"),
            Self::V1(cgroup) => {
                let members = fs::read_to_string(cgroup.join("cgroup.procs"));
                for pid in members.unwrap_or_default().lines() {
                    let _ = fs::write(cgroup.with_file_name("cgroup.procs"), pid);
                }
                fs::remove_dir(cgroup)
            }
        };
    }
}
