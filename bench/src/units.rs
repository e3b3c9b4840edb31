//! Sizes in bytes.

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
