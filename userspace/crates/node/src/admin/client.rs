//! The client with which `status`, `doctor` and the probes query a running daemon.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use tokio::{
    net::{TcpStream, UnixStream},
    time::timeout,
};
use tokio_util::either::Either;
use towline_base::{problem::Problem, pull::Pulls, status::Status, text};
use towline_net::upstream::local;

/// How long a query may take. The admin thread waits for nothing, so only a frozen daemon takes longer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Where a running daemon's admin server listens.
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Address {
    /// Returns whether the status was 200, and the response's body.
    pub async fn get(&self, path: &str) -> anyhow::Result<(bool, String)> {
        self.send(Method::GET, path, String::new()).await
    }

    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> anyhow::Result<(bool, String)> {
        let ask = async {
            let stream = match self {
                Self::Tcp(at) => Either::Left(TcpStream::connect(at).await?),
                Self::Unix(at) => Either::Right(UnixStream::connect(at).await?),
            };
            let answer = local::send(stream, method, "localhost", path, body).await?;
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
            anyhow::anyhow!("no towline answers at {name} ({error})")
        })
    }

    pub async fn pulls(&self) -> anyhow::Result<Pulls> {
        self.get_json("/pulls").await
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        self.get_json("/status").await
    }

    async fn get_json<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let (_, body) = self.get(path).await?;
        let not_towline = |_| {
            Problem::new(
                format!(
                    "the admin address answers {path} with: {:.200}",
                    text::one_line(body.trim())
                ),
                "give towline's address with --admin-listen, or upgrade the daemon",
            )
        };
        Ok(serde_json::from_str(&body).map_err(not_towline)?)
    }
}
