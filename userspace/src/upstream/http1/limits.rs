//! The limits on what a server may send, and the error for what breaks them or HTTP's syntax.

use std::io;

/// The largest head of a request or a response. Tokens reach a few kilobytes.
pub const MAX_HEAD: usize = 64 << 10;

/// In a response. From some 3,000 names whose hashes collide, a `HeaderMap` would panic.
pub const MAX_HEADERS: usize = 2000;

/// Before one response. A server that reports its progress sends one every few seconds.
pub const MAX_INFORMATIONAL: usize = 1000;

pub fn invalid(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
