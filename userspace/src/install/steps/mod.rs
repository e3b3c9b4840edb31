//! The steps that install, preload and uninstall take in a cluster.

pub mod inventory;
pub mod preflight;
pub mod prune;
pub mod pull_proof;
pub mod rollout;
pub mod undo;
