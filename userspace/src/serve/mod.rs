//! The side toward clients: listeners, worker threads, admission, and hyper on each connection.

mod activity;
mod buffers;
mod client;
mod connection;
mod frontend;
mod half_close;
mod input;
mod intake;
mod listener;
mod output;
mod pump;
mod respond;
mod self_test;
mod workers;

pub use frontend::Frontend;
pub use listener::Listener;
pub use self_test::{Arrival, self_test};
pub use workers::Workers;
