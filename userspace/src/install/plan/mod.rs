//! Works out the objects to apply, from the administrator's options and what the cluster is like.

pub mod cluster_info;
pub mod manifests;
pub mod options;
pub mod platform;
pub mod routes;
