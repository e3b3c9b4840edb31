//! Gets one response: tries addresses, waits for a server that is away, and follows redirects.

mod admit;
pub mod attempts;
pub mod retry;
pub mod run;
#[cfg(test)]
pub mod simulation;
pub mod transport;
