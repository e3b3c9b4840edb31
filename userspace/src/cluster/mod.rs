//! A cluster as an administrator's commands see it, with the administrator's credentials.

pub mod api;
pub mod nodes;
pub mod pods;
pub mod routing;
pub mod snapshot;
