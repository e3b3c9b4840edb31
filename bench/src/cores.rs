//! Keeps the load and the proxy on different cores.

use anyhow::{Context, Result};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

/// Which core a thread belongs on.
#[derive(Clone, Copy)]
pub enum Core {
    /// For the client and the origin.
    Load,
    Proxy,
}

/// Pins this thread, and so whatever it goes on to start.
pub fn pin(core: Core) -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    let mut cores = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    let mut set = CpuSet::new();
    set.set(
        match core {
            Core::Load => cores.next(),
            Core::Proxy => cores.next_back(),
        }
        .context("no core to run on")?,
    )?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}
