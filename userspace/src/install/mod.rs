//! `towline install`, `uninstall` and `preload`. These commands run on an administrator's machine,
//! with the administrator's credentials.

mod airgap;
mod apply;
mod chart;
mod plan;
mod preload;
mod steps;
mod uninstall;

pub use apply::{dry_run, install};
pub use chart::Values;
pub use plan::{
    options::{AirgapOptions, InstallOptions},
    routes::{add_discovery, add_routes},
};
pub use preload::Preload;
pub use uninstall::uninstall;
