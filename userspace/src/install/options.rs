//! What the administrator asks of an install.

use std::{path::PathBuf, time::Duration};

use super::routes::Routes;

#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct Options {
    pub routes: Routes,
    pub zarf: bool,
    pub grant_zarf_scc: bool,
    pub cluster_wide: bool,
    pub image: Option<String>,
    pub airgap: bool,
    pub binary: Option<PathBuf>,
    pub host_image: Option<String>,
    pub node_trust: NodeTrustChoice,
    pub timeout: Duration,
}

pub enum NodeTrustChoice {
    /// On where a node runs CRI-O.
    Detect,
    At(String),
    Off,
}
