//! An HTTP/1.1 client made for large bodies. Each function makes one attempt at one host; whether
//! to make another is the caller's decision. It knows nothing of registries.

mod address;
mod body;
pub mod chunked;
mod connect;
pub mod egress;
mod error;
mod exchange;
mod head;
pub mod http1;
mod limits;
pub mod local;
mod peer;
mod pool;
mod resolver;
pub mod tls_failure;
pub mod tunnel;
mod upload;

pub use address::{Address, EndpointHealth, Order};
pub use body::{Body, Length};
pub use connect::{Connection, connect, dial, reuse};
pub use egress::Egress;
pub use error::{Error, ErrorKind};
pub use exchange::{Response, exchange, exchange_upload};
pub use http1::Request;
pub use limits::MAX_HEAD;
pub use peer::{Network, Peer};
pub use pool::Pool;
pub use resolver::Freshness;
pub use upload::{Outgoing, Upload};
