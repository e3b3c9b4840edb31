//! `readAhead`: makes the requests early that a client is about to make, as that client.

mod manifest;
pub mod walker;
