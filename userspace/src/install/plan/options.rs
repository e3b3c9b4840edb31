//! What the administrator asks of an install.

use std::{path::PathBuf, time::Duration};

use crate::{config::Config, install::chart::Values};

pub struct InstallOptions {
    /// With the routes among them.
    pub values: Values,
    /// The same routes, as the daemon will read them.
    pub config: Config,
    pub is_for_zarf: bool,
    /// towline's image, in place of the one that the values name.
    pub image: Option<String>,
    pub airgap: Option<AirgapOptions>,
    pub timeout: Duration,
}

pub struct AirgapOptions {
    /// Static builds to send, in place of this program or for other architectures.
    pub binaries: Vec<PathBuf>,
    /// The image to borrow wherever a node has it, now or later.
    pub host_image: Option<String>,
}
