//! `--airgap`: runs towline without its image. The binary travels in ConfigMaps, and starts in an
//! image that the node already has.

pub mod binaries;
pub mod borrow;
mod candidates;
pub mod payload;
