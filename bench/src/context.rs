//! What all parts of the benchmark share.

use std::path::PathBuf;

use xtask::rig::{Pair, Rig};

pub const BASELINE: &str = "baseline";

/// The network, the certificates and the binary of one run.
pub struct Bench {
    pub rig: Rig,
    pub ca: Pair,
    /// For the origin, and for the peers toward their clients.
    pub server: Pair,
    pub binary: PathBuf,
    /// An earlier towline, for the contender [`BASELINE`].
    pub baseline: Option<PathBuf>,
    pub quick: bool,
}

impl Bench {
    /// These contenders, and the baseline if there is one.
    pub fn with_baseline(&self, names: &[&'static str]) -> Vec<&'static str> {
        let baseline = self.baseline.as_ref().map(|_| BASELINE);
        names.iter().copied().chain(baseline).collect()
    }

    /// The first value in a quick run, and otherwise the second.
    pub fn pick<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}
