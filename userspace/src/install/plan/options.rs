//! The administrator's options for `towline install`.

use std::{path::PathBuf, time::Duration};

use crate::{config::Config, install::chart::Values};

/// The options of one install. The command line builds them from its flags.
pub struct InstallOptions {
    /// The chart's values, including the routes.
    pub values: Values,
    /// The routes in `values`, parsed as the daemon will parse them.
    pub config: Config,
    /// Whether `--preset zarf` was given.
    pub is_for_zarf: bool,
    /// towline's image, which overrides the image in `values`.
    pub image: Option<String>,
    pub airgap: Option<AirgapOptions>,
    /// How long to wait for the pods to become ready.
    pub timeout: Duration,
}

/// The further options of `towline install --airgap`.
pub struct AirgapOptions {
    /// Static builds to send, in place of the running program or for other architectures.
    pub binaries: Vec<PathBuf>,
    /// The image to borrow on every node that has it, or that gets it later.
    pub host_image: Option<String>,
}
