//! Moves bytes cheaply: borrowed buffers, and TLS that decrypts in place. It knows nothing of HTTP.

mod buffer;
mod conn;
mod tls;

pub use buffer::{SMALL_READ, take};
pub use conn::{Conn, Piece};
