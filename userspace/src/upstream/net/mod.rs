//! The way to a server: its name, its addresses, any proxy, and the errors met on that way.

pub mod address;
pub mod egress;
pub mod error;
pub mod resolver;
pub mod tls_failure;
pub mod tunnel;
