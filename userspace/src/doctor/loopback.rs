//! What becomes of a connection to `127.0.0.1:<port>`, without towline and with it.

use std::{io, net::SocketAddr, time::Duration};

use http::{Method, Response, StatusCode};
use hyper::{body::Incoming, ext::ReasonPhrase};
use tokio::{net::TcpSocket, time::timeout};
use towline_common::BYPASS_MARK;

use super::{
    node::Node,
    registry::{realm_of, serves_tokens},
    step::{STEP_TIMEOUT, Step},
};
use crate::{route::Url, upstream::local};

const UNTOUCHED: &str = "without towline";

pub async fn untouched(port: u16, node: &Node, served: bool) -> Step {
    let address = SocketAddr::from(([127, 0, 0, 1], port));
    if served && !node.ebpf {
        return Step::ok(
            UNTOUCHED,
            format!("not tried, since towline itself binds {address}"),
        );
    }
    let held = TcpSocket::new_v4().and_then(|socket| {
        socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind(address))
    });
    let held = held.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse);
    let (what, bindable) = match ask(address, "/v2/", served, STEP_TIMEOUT).await {
        Ok(_) => {
            return Step::ok(
                UNTOUCHED,
                format!("{address} works, so this node may not need towline"),
            );
        }
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => ("is refused", !held),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Step::warn(
                UNTOUCHED,
                "cannot bypass the redirect",
                "run doctor with CAP_NET_ADMIN",
            );
        }
        Err(error) if error.kind() == io::ErrorKind::TimedOut => ("hangs", false),
        Err(_) => ("gives no HTTP answer", false),
    };
    let finding = format!(
        "{address} {what}{}",
        if held {
            ", and another process holds the port"
        } else {
            ""
        }
    );
    if node.ebpf || bindable {
        return Step::ok(UNTOUCHED, finding);
    }
    Step::fail(
        UNTOUCHED,
        finding,
        "binding cannot work here, as under OVN: use --redirect ebpf, with BPF and NET_ADMIN",
    )
}

/// Makes the first requests of a pull: the ping, and the request for a token if that is towline's.
pub async fn through_towline(port: u16, ping_path: &str) -> Step {
    const STEP: &str = "with towline";
    // Long enough for a held request's 503, which names its cause.
    const LIMIT: Duration = Duration::from_secs(25);
    let address = SocketAddr::from(([127, 0, 0, 1], port));
    let steps = async {
        let ping = ask(address, ping_path, false, LIMIT).await?;
        let mut finding = format!("GET {ping_path} answers {}", status_line(&ping));
        let mut works = matches!(ping.status(), StatusCode::OK | StatusCode::UNAUTHORIZED);
        if let Some(Ok(realm)) = realm_of(ping.headers()).as_deref().map(Url::parse)
            && realm.authority == address.to_string()
        {
            let token = ask(address, realm.rest, false, LIMIT).await?;
            finding = format!("{finding}, and the token service {}", status_line(&token));
            works &= serves_tokens(token.status());
        }
        io::Result::Ok(if works {
            Step::ok(STEP, finding)
        } else {
            Step::fail(STEP, finding, "see the daemon's log")
        })
    };
    steps.await.unwrap_or_else(|error| {
        let remedy = "see `towline status`, and any other program on the hook";
        Step::fail(STEP, format!("{address} fails: {error}"), remedy)
    })
}

/// The status, with the server's own words for it. towline's name the cause of a failure.
fn status_line(answer: &Response<Incoming>) -> String {
    let status = answer.status();
    let phrase = match answer.extensions().get::<ReasonPhrase>() {
        Some(own) => String::from_utf8_lossy(own.as_bytes()),
        None => status.canonical_reason().unwrap_or_default().into(),
    };
    format!("{:?} {} {phrase}", answer.version(), status.as_u16())
}

async fn ask(
    address: SocketAddr,
    path: &str,
    bypass: bool,
    limit: Duration,
) -> io::Result<Response<Incoming>> {
    let socket = TcpSocket::new_v4()?;
    if bypass {
        socket2::SockRef::from(&socket).set_mark(BYPASS_MARK)?;
    }
    let exchange = async {
        let tcp = socket.connect(address).await?;
        local::ask(tcp, Method::GET, &address.to_string(), path).await
    };
    timeout(limit, exchange).await?
}
