//! One request's registry semantics: where it goes, how long it waits, what is rewritten, how its
//! body is resumed, and what it says of the route's health. `request` is the place to start.

mod admit;
mod answer;
pub mod body;
mod challenge;
mod download;
mod failure;
mod fetch;
mod forwarder;
mod headers;
mod health;
mod history;
mod holds;
mod kind;
mod log;
mod memory;
mod pins;
mod plan;
mod question;
mod read_ahead;
mod realms;
pub mod request;
mod retry;
pub mod rewrite;
mod running;
mod shelf;
#[cfg(test)]
mod simulation;
mod successors;
mod tally;
pub mod target;
mod transport;
mod verdict;

pub use challenge::bearer_realm;
pub use download::Download;
pub use failure::Failure;
pub use forwarder::Forwarder;
pub use health::Stage;
pub use log::RateLimit;
pub use plan::Plan;
pub use retry::retry_after;
