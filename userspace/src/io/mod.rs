//! Moves bytes cheaply: borrowed buffers, and TLS that decrypts in place. It knows nothing of HTTP.

mod buffer;
mod conn;
mod stream;
mod tls;

pub use buffer::{SMALL_READ, take};
pub use conn::{Conn, Piece};
pub use stream::Stream;
pub use tls::TlsError;
