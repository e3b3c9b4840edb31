//! One client connection, from its first byte to its close.

use std::{
    convert::Infallible,
    io::{Read, Write},
    sync::Arc,
};

use http::StatusCode;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use super::{
    Forwarder,
    client::{Client, Io},
    failure::Failure,
    service::{self, Session},
    workers::{BRIEF_IDLE, Seat},
};
use crate::{route::Scheme, upstream::http1::MAX_HEAD};

/// The first byte of a TLS handshake, with which no HTTP method starts.
const TLS_HANDSHAKE: u8 = 0x16;

pub async fn serve(tcp: std::net::TcpStream, route: Arc<Forwarder>, ipv6: bool, seat: Seat) {
    let Ok(tcp) = tokio::net::TcpStream::from_std(tcp) else {
        return;
    };
    let client = Client::new(tcp);
    let mut sweep = seat.workers.sweep.subscribe();
    let idle =
        async { while sweep.changed().await.is_ok() && !client.is_idle_for(*sweep.borrow()) {} };
    let mut closing = route.closing.subscribe();
    let closed = async {
        let _ = closing.wait_for(|&closing| closing).await;
        while !client.is_idle_for(BRIEF_IDLE) {
            tokio::time::sleep(BRIEF_IDLE / 4).await;
        }
    };
    let session = |scheme| Session {
        route: route.clone(),
        client: client.clone(),
        pool: seat.worker.pool.clone(),
        scheme,
        ipv6,
    };
    let talk = async {
        let mut first = [0];
        if !matches!(client.tcp.peek(&mut first).await, Ok(1)) {
            return;
        }
        let io = Io(client.clone());
        if first[0] == TLS_HANDSHAKE {
            Box::pin(speak_tls(io, session(Scheme::Https))).await;
        } else {
            speak_http(io, session(Scheme::Http)).await;
        }
        client.close().await;
    };
    tokio::select! {
        biased;
        () = talk => {}
        () = idle => {}
        () = closed => {}
    }
}

async fn speak_tls(mut io: Io, session: Session) {
    let Some(config) = session.route.current().server.clone() else {
        // containerd tries TLS first, and falls back only on an answer that starts with "HTTP/".
        let problem = "this port speaks plain HTTP; for TLS, run towline with --node-trust-dir";
        let _ = io
            .write_all(&canned(
                &Failure::new(StatusCode::BAD_REQUEST, problem),
                session.route.port,
            ))
            .await;
        return;
    };
    match TlsAcceptor::from(config).accept(io).await {
        Ok(tls) => speak_http(tls, session).await,
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            session.route.record.warn(&format!(
                "a client gave up its TLS handshake ({error}); does it read the --node-trust-dir?"
            ));
        }
        Err(_) => {}
    }
}

async fn speak_http(io: impl AsyncRead + AsyncWrite + Unpin, session: Session) {
    let session = &session;
    let service = service_fn(|request| {
        // Boxed, so that a long download does not keep the room that its request needed.
        Box::pin(async { Ok::<_, Infallible>(service::respond(session, request).await) })
    });
    // hyper's buffer limit also makes it write each large piece before it asks for the next.
    // Errors here are a client's hang-up or bad syntax, or a short body that is already logged.
    let _ = http1::Builder::new()
        .max_buf_size(MAX_HEAD)
        .writev(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(io), service)
        .await;
}

/// Turns a connection away at once, since its descriptor is what is scarce.
pub fn refuse(mut tcp: &std::net::TcpStream, port: u16, file_limit: u64) {
    let problem =
        format!("too many connections for the limit of {file_limit} open files; try again");
    let _ = tcp.read(&mut [0; 8192]);
    let _ = tcp.write(&canned(
        &Failure::new(StatusCode::SERVICE_UNAVAILABLE, problem),
        port,
    ));
    let _ = tcp.shutdown(std::net::Shutdown::Write);
}

fn canned(failure: &Failure, port: u16) -> Vec<u8> {
    let (status, body) = (failure.status, failure.to_json(port));
    let head = "content-type: application/json\r\nconnection: close\r\ncontent-length";
    format!("HTTP/1.1 {status}\r\n{head}: {}\r\n\r\n{body}", body.len()).into_bytes()
}
