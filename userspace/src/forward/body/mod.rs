//! A response body that outlives its upstream connections.
//!
//! It is a list of segments, delivered in order. One segment that streams is the plain case; with
//! `parallelRanges`, later ones are fetched ahead. All resume by the count of bytes delivered.

pub mod budget;
mod prefetch;
mod progress;
pub mod range;
mod reader;
mod segments;
#[cfg(test)]
mod server_model;
mod source;
mod stream;
#[cfg(test)]
mod tests;

pub(super) use segments::Body;
