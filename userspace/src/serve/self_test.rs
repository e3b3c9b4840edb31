//! Tells whether connections to an address really arrive at towline.

use std::{io, net::SocketAddr, time::Duration};

use http::Method;
use tokio::net::{TcpListener, TcpStream};

use crate::upstream::local;

const PATH: &str = "/.towline/self-test";
const ANSWER: &str = "this is towline, on port ";
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) fn is_self_test<B>(request: &http::Request<B>) -> bool {
    request.method() == Method::OPTIONS && request.uri().path() == PATH
}

pub(super) fn answer(port: u16) -> String {
    format!("{ANSWER}{port}")
}

/// Whether a connection to `address` arrives at a towline, rather than being refused, diverted or
/// swallowed by a firewall rule.
pub async fn self_test(address: SocketAddr) -> bool {
    let ask = async {
        let tcp = TcpStream::connect(address).await?;
        let answer = local::ask(tcp, Method::OPTIONS, &address.to_string(), PATH).await?;
        let answer = local::text(answer).await?;
        let Some((_, port)) = answer.split_once(ANSWER) else {
            return Ok(false);
        };
        if port != address.port().to_string() {
            // A predecessor's eBPF program took the connection, and will not be there for long. It
            // leaves this address alone, while the rules that divert NodePorts do not.
            let twin = TcpListener::bind(("127.0.0.2", address.port())).await?;
            tokio::try_join!(TcpStream::connect(twin.local_addr()?), twin.accept())?;
        }
        io::Result::Ok(true)
    };
    matches!(tokio::time::timeout(PATIENCE, ask).await, Ok(Ok(true)))
}
