//! What all parts of the benchmark share.

use std::path::PathBuf;

use xtask::rig::{Pair, Rig};

/// The network, the certificates and the binary of one run.
pub struct Bench {
    pub rig: Rig,
    pub ca: Pair,
    /// For the origin, and for the peers toward their clients.
    pub server: Pair,
    pub binary: PathBuf,
    pub quick: bool,
}

impl Bench {
    /// The first value in a quick run, and otherwise the second.
    pub fn pick<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}
