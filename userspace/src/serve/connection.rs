//! One client connection, from its first byte to its close.

use std::{
    io::{Read, Write},
    sync::Arc,
};

use http::StatusCode;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use super::{
    frontend::Frontend,
    respond::Responder,
    socket::{
        client::{Client, Io},
        half_close::Probing,
    },
    workers::{BRIEF_IDLE, WorkerSlot},
};
use crate::{
    forward::{Failure, Stage, request::Context},
    io::{LARGE_READ, SMALL_READ},
    problem::Problem,
    route::Scheme,
    upstream::{MAX_HEAD, net::tls_failure},
};

/// The first byte of a TLS handshake, with which no HTTP method starts.
const TLS_HANDSHAKE: u8 = 0x16;

pub async fn serve(
    tcp: std::net::TcpStream,
    frontend: Arc<Frontend>,
    is_ipv6: bool,
    slot: WorkerSlot,
) {
    let Ok(tcp) = tokio::net::TcpStream::from_std(tcp) else {
        return;
    };
    let client = Client::new(tcp);
    let mut sweeps = slot.sweeps();
    let idle_too_long = async {
        while sweeps.changed().await.is_ok() && !client.activity.is_idle_for(*sweeps.borrow()) {}
    };
    let mut is_closing = frontend.is_closing.subscribe();
    let idle_while_closing = async {
        let _ = is_closing.wait_for(|&is_closing| is_closing).await;
        client.activity.settled(BRIEF_IDLE).await;
    };
    let responder = |scheme| Responder {
        frontend: frontend.clone(),
        client: client.clone(),
        context: Context {
            route: frontend.route_state.clone(),
            pool: slot.pool(),
            scheme,
            is_ipv6,
        },
    };
    let talk = async {
        let mut first = [0];
        if !matches!(client.tcp.peek(&mut first).await, Ok(1)) {
            return;
        }
        let io = Io(client.clone());
        if first[0] == TLS_HANDSHAKE {
            Box::pin(speak_tls(io, responder(Scheme::Https))).await;
        } else {
            speak_http(io, responder(Scheme::Http)).await;
        }
        client.close().await;
    };
    tokio::select! {
        biased;
        () = talk => {}
        () = idle_too_long => {}
        () = idle_while_closing => {}
    }
}

async fn speak_tls(mut io: Io, responder: Responder) {
    let frontend = &responder.frontend;
    let Some(config) = frontend.tls() else {
        frontend.expect_fallback();
        // containerd tries TLS first, and falls back only on an answer that starts with "HTTP/".
        let problem = Problem::new(
            "this port speaks plain HTTP",
            "for TLS, run towline with --node-trust-dir",
        );
        let answer = raw_answer(StatusCode::BAD_REQUEST, problem, frontend);
        let _ = io.write_all(&answer).await;
        return;
    };
    match TlsAcceptor::from(config).accept(io).await {
        Ok(mut tls) => {
            // A whole piece goes out in one write, and so wakes the client once.
            tls.get_mut()
                .1
                .set_buffer_limit(Some(LARGE_READ + SMALL_READ));
            speak_http(tls, responder).await;
        }
        Err(error) if let Some(what) = tls_failure::find(&error) => {
            let problem = what.prefixed("a client gave up its TLS handshake: it");
            let remedy = "check that the runtime reads its certificates from the --node-trust-dir";
            frontend.fail_handshake(&problem.or_remedy(remedy));
        }
        Err(_) => {}
    }
}

async fn speak_http(io: impl AsyncRead + AsyncWrite + Unpin, responder: Responder) {
    let responder = &responder;
    // Boxed, so that a long download does not keep the room that its request needed.
    let service = service_fn(|request| Box::pin(responder.respond(request)));
    let io = Probing::new(io, &responder.client.hang_up);
    // hyper's buffer limit also makes it write each large piece before it asks for the next.
    // Errors here are a client's hang-up or bad syntax, or a short body that is already logged.
    let _ = http1::Builder::new()
        .max_buf_size(MAX_HEAD)
        .max_header_size(MAX_HEAD)
        .half_close(true)
        .writev(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .serve_connection(TokioIo::new(io), service)
        .await;
}

/// Turns a connection away at once, since its descriptor is what is scarce.
pub fn refuse(mut tcp: &std::net::TcpStream, frontend: &Frontend, problem: Problem) {
    frontend.route_state.fail(Stage::Reach, &problem);
    let _ = tcp.read(&mut [0; 8192]);
    let _ = tcp.write(&raw_answer(
        StatusCode::SERVICE_UNAVAILABLE,
        problem,
        frontend,
    ));
    let _ = tcp.shutdown(std::net::Shutdown::Write);
}

/// An error response for a connection that hyper does not serve.
fn raw_answer(status: StatusCode, problem: Problem, frontend: &Frontend) -> Vec<u8> {
    let body = Failure::new(status, problem).to_json(frontend.route_state.port);
    let length = body.len();
    let headers = "content-type: application/json\r\nconnection: close";
    format!("HTTP/1.1 {status}\r\n{headers}\r\ncontent-length: {length}\r\n\r\n{body}").into_bytes()
}
