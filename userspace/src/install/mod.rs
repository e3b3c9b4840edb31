//! `towline install`, `uninstall` and `preload`, and the view of a whole cluster. These run on an
//! administrator's machine, with the administrator's credentials.

mod apply;
mod binaries;
mod borrow;
mod candidates;
mod chart;
mod cluster;
mod facts;
mod manifests;
mod nodes;
mod options;
mod output;
mod payload;
mod plan;
mod platform;
mod pods;
mod preflight;
mod preload;
mod pull_proof;
mod remove;
mod rollout;
mod routes;
mod routing;
pub mod survey;

pub use apply::{dry_run, install};
pub use chart::Values;
pub use cluster::Connection;
pub use nodes::enumerate;
pub use options::{Airgap, Options};
pub use preload::Preload;
pub use remove::uninstall;
pub use routes::{add_discovery, add_routes};
