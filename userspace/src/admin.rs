//! `/healthz`, `/readyz`, `/status` and `/metrics`, served off the data path, and a client for them.

use std::{
    convert::Infallible,
    fs, io,
    net::SocketAddr,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::either::Either;

use crate::{metrics::Metrics, status::Status, upstream::local};

/// For each listener, so that one that is exposed can neither starve the probes nor the pulls.
const MAX_CONNECTIONS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);

/// What is reported on.
pub trait Subject: Send + Sync + 'static {
    /// Empty when ready.
    fn waiting_for(&self) -> Vec<String>;
    /// Also brings the metrics up to date.
    fn status(&self) -> Status;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    All,
    Metrics,
}

#[derive(Clone)]
pub struct Admin {
    subject: Arc<dyn Subject>,
    metrics: Arc<Metrics>,
}

impl Admin {
    pub fn new(subject: impl Subject, metrics: Arc<Metrics>) -> Self {
        Self {
            subject: Arc::new(subject),
            metrics,
        }
    }

    /// Serves on `address` as soon as that is free. During an upgrade, the predecessor has it.
    pub fn listen(&self, address: SocketAddr, access: Access) {
        let admin = self.clone();
        tokio::spawn(async move {
            let mut reported = false;
            let listener = loop {
                match TcpListener::bind(address).await {
                    Ok(listener) => break listener,
                    Err(_) if std::mem::replace(&mut reported, true) => {}
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                        tracing::info!(
                            "{address} is in use, as during an upgrade; listening there once it is free"
                        );
                    }
                    Err(error) => {
                        tracing::warn!("cannot listen on {address} yet, still trying: {error}");
                    }
                }
                sleep(Duration::from_millis(250)).await;
            };
            let mut connections = JoinSet::new();
            loop {
                admin
                    .serve(
                        listener.accept().await.map(|(tcp, _)| tcp),
                        access,
                        &mut connections,
                    )
                    .await;
            }
        });
    }

    /// Serves on a Unix socket, which unlike a port tells apart two pods on the host's network.
    pub fn listen_privately(&self, path: &Path) -> io::Result<()> {
        if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let (admin, listener) = (self.clone(), UnixListener::bind(path)?);
        tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                admin
                    .serve(
                        listener.accept().await.map(|(unix, _)| unix),
                        Access::All,
                        &mut connections,
                    )
                    .await;
            }
        });
        Ok(())
    }

    async fn serve<S>(&self, accepted: io::Result<S>, access: Access, connections: &mut JoinSet<()>)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let Ok(stream) = accepted else {
            return sleep(Duration::from_millis(100)).await;
        };
        let admin = self.clone();
        connections.spawn(async move {
            let service = service_fn(|request| {
                std::future::ready(Ok::<_, Infallible>(admin.answer(&request, access)))
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            let _ = timeout(TIMEOUT, connection).await;
        });
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
    }

    fn answer<B>(&self, request: &Request<B>, access: Access) -> Response<String> {
        const TEXT: &str = "text/plain; charset=utf-8";
        let (status, kind, body) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n".into())
            }
            "/metrics" => {
                self.subject.status();
                (
                    StatusCode::OK,
                    "text/plain; version=0.0.4; charset=utf-8",
                    self.metrics.encode(),
                )
            }
            _ if access == Access::Metrics => {
                (StatusCode::NOT_FOUND, TEXT, "try /metrics\n".into())
            }
            "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => match self.subject.waiting_for().as_slice() {
                [] => (StatusCode::OK, TEXT, "ok\n".into()),
                reasons => (
                    StatusCode::SERVICE_UNAVAILABLE,
                    TEXT,
                    format!("waiting for {}\n", reasons.join("\nwaiting for ")),
                ),
            },
            "/status" => {
                let json = serde_json::to_string(&self.subject.status()).unwrap_or_default();
                (StatusCode::OK, "application/json", json)
            }
            _ => (
                StatusCode::NOT_FOUND,
                TEXT,
                "try /healthz, /readyz, /status or /metrics\n".into(),
            ),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        response
    }
}

/// Where a running daemon can be asked.
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// Whether the answer was 200, and its body.
    pub async fn get(&self, path: &str) -> anyhow::Result<(bool, String)> {
        let ask = async {
            let stream = match self {
                Self::Tcp(at) => Either::Left(TcpStream::connect(at).await?),
                Self::Unix(at) => Either::Right(UnixStream::connect(at).await?),
            };
            let answer = local::ask(stream, Method::GET, "localhost", path).await?;
            Ok((
                answer.status() == StatusCode::OK,
                local::text(answer).await?,
            ))
        };
        let answer: io::Result<_> = async { timeout(TIMEOUT, ask).await? }.await;
        answer.map_err(|error| {
            let name = match self {
                Self::Tcp(at) => at.to_string(),
                Self::Unix(at) => at.display().to_string(),
            };
            anyhow::anyhow!("no towline answers at {name} ({error}); is it running?")
        })
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        let (_, body) = self.get("/status").await?;
        serde_json::from_str(&body)
            .map_err(|_| anyhow::anyhow!("what answers on the admin address is not towline"))
    }
}
