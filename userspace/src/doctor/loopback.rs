//! What becomes of a connection to `127.0.0.1:<port>`, without towline and with it.

use std::{io, net::SocketAddr, time::Duration};

use http::StatusCode;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpSocket,
    time::timeout,
};
use towline_common::BYPASS_MARK;

use super::{
    node::Node,
    registry::serves_tokens,
    step::{PATIENCE, Step},
};
use crate::{forward::bearer_realm, route::Url};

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
    let (what, bindable) = match ask(address, "/v2/", served, PATIENCE).await {
        Ok(answer) if answer.status.is_some() => {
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
        _ => ("gives no HTTP answer", false),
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
        let mut finding = format!("GET {ping_path} answers {}", ping.line);
        let mut works = matches!(ping.status, Some(StatusCode::OK | StatusCode::UNAUTHORIZED));
        if let Some(Ok(realm)) = ping.realm.as_deref().map(Url::parse)
            && realm.authority == address.to_string()
        {
            let token = ask(address, realm.rest, false, LIMIT).await?;
            finding = format!("{finding}, and the token service {}", token.line);
            works &= token.status.is_some_and(serves_tokens);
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

/// What doctor reads of a response.
struct Head {
    line: String,
    /// `None` if the answer is not HTTP.
    status: Option<StatusCode>,
    realm: Option<String>,
}

async fn ask(address: SocketAddr, path: &str, bypass: bool, limit: Duration) -> io::Result<Head> {
    let socket = TcpSocket::new_v4()?;
    if bypass {
        socket2::SockRef::from(&socket).set_mark(BYPASS_MARK)?;
    }
    let exchange = async {
        let mut tcp = socket.connect(address).await?;
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n");
        tcp.write_all(request.as_bytes()).await?;
        let mut lines = BufReader::new(tcp.take(64 << 10)).lines();
        let line = lines.next_line().await?.unwrap_or_default();
        let code = line
            .strip_prefix("HTTP/")
            .and_then(|rest| rest.split(' ').nth(1));
        let status = code.and_then(|code| code.parse().ok());
        let mut realm = None;
        while status.is_some()
            && let Some(header) = lines.next_line().await?
            && let Some((name, value)) = header.split_once(':')
        {
            if name.eq_ignore_ascii_case("www-authenticate") {
                realm = realm.or_else(|| bearer_realm(value));
            }
        }
        Ok(Head {
            line,
            status,
            realm,
        })
    };
    timeout(limit, exchange).await?
}
