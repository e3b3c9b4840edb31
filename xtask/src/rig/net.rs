//! Network namespaces without names, which vanish with their last user.

use std::{fs::File, os::fd::AsRawFd};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use super::Scratch;
use crate::cmd::{Run, words};

pub struct Net(File);

impl Net {
    pub fn new() -> Result<Self> {
        Scratch::get()?;
        on_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
            words("ip link set lo up").run()?;
            Ok(Self(File::open("/proc/thread-self/ns/net")?))
        })
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self(self.0.try_clone()?))
    }

    /// Moves this thread in, and so the sockets, threads and processes that it goes on to make.
    pub fn enter(&self) -> Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_thread(|| self.enter().and_then(|()| work()))
    }

    /// Runs a shell script inside.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.run(|| crate::cmd!("sh", "-ec", script).run())
    }

    /// What `ip link ... netns` calls it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
