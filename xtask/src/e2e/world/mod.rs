//! A cluster with nodes, and the things that scenarios do to one.

mod cluster;
mod daemons;
mod pulls;
mod registry;

pub use cluster::{NodeObject, OVN, World};
