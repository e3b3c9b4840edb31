//! Tells where connections to an address really arrive.

use std::{io, net::SocketAddr, time::Duration};

use http::{HeaderName, HeaderValue, Method, StatusCode};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::timeout,
};
use towline_common::SELF_TEST_PRIORITY;

use super::frontend::Frontend;
use crate::{sys, upstream::local};

const PATH: &str = "/.towline/self-test";
/// Earlier releases look for these words, and send no more than them.
const ANSWER: &str = "this is towline, on port ";
const FRONTEND_ID: HeaderName = HeaderName::from_static("towline-frontend");

/// On loopback the kernel completes a connection at once, however busy the listener is.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Who got a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SelfTestResult {
    Ours,
    AnotherTowline,
    /// A server that is no towline.
    OtherServer,
    /// It was taken and never answered.
    NoResponse,
    NoConnection,
    /// There was no descriptor to find out with, here or there.
    Unknown,
}

pub(super) fn is_self_test<B>(request: &http::Request<B>) -> bool {
    request.method() == Method::OPTIONS && request.uri().path() == PATH
}

pub(super) fn answer(frontend: &Frontend, port: u16) -> http::Response<String> {
    let mut response = http::Response::new(format!("{ANSWER}{port}"));
    response
        .headers_mut()
        .insert(FRONTEND_ID, frontend.id.into());
    response
}

pub async fn self_test(address: SocketAddr, frontend: &Frontend) -> SelfTestResult {
    let tcp = match timeout(CONNECT_TIMEOUT, connect(address)).await {
        Ok(Ok(tcp)) => tcp,
        Ok(Err(error)) if sys::is_shortage(&error) => return SelfTestResult::Unknown,
        _ => return SelfTestResult::NoConnection,
    };
    let ask = async {
        let answer = local::ask(tcp, Method::OPTIONS, &address.to_string(), PATH).await?;
        if answer.headers().get(FRONTEND_ID) == Some(&HeaderValue::from(frontend.id)) {
            return Ok(SelfTestResult::Ours);
        }
        let status = answer.status();
        let text = local::text(answer).await?;
        io::Result::Ok(if text.starts_with(ANSWER) {
            SelfTestResult::AnotherTowline
        } else if status == StatusCode::SERVICE_UNAVAILABLE && text.contains("towline") {
            SelfTestResult::Unknown
        } else {
            SelfTestResult::OtherServer
        })
    };
    match timeout(ANSWER_TIMEOUT, ask).await {
        Ok(result) => result.unwrap_or(SelfTestResult::NoConnection),
        Err(_) => SelfTestResult::NoResponse,
    }
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        TcpSocket::new_v6()?
    };
    // Where that is not supported, as under qemu-user, there is no eBPF either.
    let _ = socket2::SockRef::from(&socket).set_priority(SELF_TEST_PRIORITY);
    socket.connect(address).await
}
