//! The real binary on the real kernel, each test on a throwaway node of its own.
//!
//! `cargo xtask test` installs what these need and runs them.

mod chaos;
mod command_line;
mod differential;
mod direct;
mod doctor;
mod egress;
mod faults;
mod half_close;
mod health;
mod ingress;
mod kernel;
mod lifecycle;
mod limits;
mod names;
mod node_trust;
mod observability;
mod parallel;
mod protocol;
mod pulls;
mod pushes;
mod storage;
mod support;
mod tokens;
mod trust;
mod waiting;
