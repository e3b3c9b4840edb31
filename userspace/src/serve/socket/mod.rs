//! A client's socket, and all that relies on how hyper behaves.

mod activity;
pub mod buffers;
pub mod client;
pub mod half_close;
mod input;
mod output;
pub mod request_body;
pub mod response_writer;
