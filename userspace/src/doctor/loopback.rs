//! What becomes of a connection to `127.0.0.1:<port>`, without towline and with it.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpSocket,
    time::timeout,
};
use towline_common::BYPASS_MARK;

use super::{PATIENCE, Step, Verdict, node::Node};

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
    let (what, bindable) = match ask(address, served, PATIENCE).await {
        Ok(line) if line.starts_with("HTTP/") => {
            return Step::ok(
                UNTOUCHED,
                format!("{address} works, so this node may not need towline"),
            );
        }
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => ("is refused", !held),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Step::bad(
                Verdict::Warn,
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

pub async fn through_towline(port: u16) -> Step {
    const STEP: &str = "with towline";
    // Long enough for a held request's 503, which names its cause.
    match ask(
        ([127, 0, 0, 1], port).into(),
        false,
        Duration::from_secs(25),
    )
    .await
    {
        Ok(line) if matches!(line.split(' ').nth(1), Some("200" | "401")) => {
            Step::ok(STEP, format!("GET /v2/ answers {}", line.trim()))
        }
        Ok(line) => Step::fail(
            STEP,
            format!("GET /v2/ answers {}", line.trim()),
            "see the daemon's log",
        ),
        Err(error) => Step::fail(
            STEP,
            format!("127.0.0.1:{port} fails: {error}"),
            "see `towline status`, and any other program on the hook",
        ),
    }
}

/// The status line of `GET /v2/`. No other path is safe to try on Zarf's injector.
async fn ask(address: SocketAddr, bypass: bool, limit: Duration) -> io::Result<String> {
    let socket = TcpSocket::new_v4()?;
    if bypass {
        socket2::SockRef::from(&socket).set_mark(BYPASS_MARK)?;
    }
    let exchange = async {
        let (mut tcp, mut line) = (socket.connect(address).await?, Vec::new());
        tcp.write_all(
            format!("GET /v2/ HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n").as_bytes(),
        )
        .await?;
        BufReader::new(tcp.take(600))
            .read_until(b'\n', &mut line)
            .await?;
        Ok(String::from_utf8_lossy(&line).into_owned())
    };
    timeout(limit, exchange).await?
}
