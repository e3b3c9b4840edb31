//! One list or one watch. These are all of the daemon's API calls.
//!
//! kube's watcher hides `Retry-After`, lists again after a refused watch, and says nothing of a
//! server that has fallen silent. So only its client is used.

use std::{
    io,
    marker::PhantomData,
    time::{Duration, SystemTime},
};

use futures_util::{Stream, StreamExt};
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::{
    Client, Resource,
    api::{ListParams, ObjectList, WatchEvent, WatchParams},
    client::Body,
    config::Kubeconfig,
    core::{self, Status},
};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::api::{self, ApiServer};
use crate::{forward::retry_after, problem::Problem, text};

/// A watch is asked to last for up to this long. An API server sends something at least that often,
/// if only the watch's end.
pub const MAX_WATCH_SECONDS: u32 = 60;

/// Several times the largest object that etcd stores.
const MAX_OBJECT: usize = 16 << 20;

/// Some tens of thousands of objects.
const MAX_LIST: usize = 128 << 20;

/// Why a call failed.
pub enum Failure {
    /// The API server does not have our position. That is routine, and takes a new list.
    Expired,
    Forbidden,
    Other {
        problem: Problem,
        retry_after: Option<Duration>,
    },
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Other {
            problem,
            retry_after: None,
        }
    }
}

impl Failure {
    fn of_error(error: &(dyn std::error::Error + 'static)) -> Self {
        Problem::caused_by(api::explain(error)).into()
    }

    /// `asked_pause` is from the response's head, and counts before one in the status.
    pub fn of_status(status: &Status, asked_pause: Option<Duration>) -> Self {
        let details = status.details.as_ref();
        let mut causes = details.into_iter().flat_map(|details| &details.causes);
        // Our position is in the future after etcd has been restored from a backup.
        let is_too_new = causes.any(|cause| cause.reason == "ResourceVersionTooLarge");
        let seconds = details.map_or(0, |details| details.retry_after_seconds);
        match status.code {
            403 => Self::Forbidden,
            code if code == 410 || is_too_new => Self::Expired,
            code => Self::Other {
                problem: Problem::caused_by(format!(
                    "the API server answered {code}: {:.300}",
                    text::one_line(&status.message)
                )),
                retry_after: asked_pause.or(Some(Duration::from_secs(seconds.into()))),
            },
        }
    }
}

/// A client for the objects of one kind in one namespace.
pub struct Calls<K> {
    client: Client,
    requests: core::Request,
    kind: PhantomData<fn() -> K>,
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned> Calls<K> {
    /// Reads the credentials and the CA as they are now.
    pub async fn new(namespace: &str) -> Result<Self, Problem> {
        let built = tokio::task::spawn_blocking(build_client).await;
        Ok(Self {
            client: built.map_err(|error| Problem::caused_by(error.to_string()))??,
            requests: core::Request::new(K::url_path(&(), Some(namespace))),
            kind: PhantomData,
        })
    }

    /// From the API server's cache, which spares etcd.
    pub async fn list(&self) -> Result<ObjectList<K>, Failure> {
        let body = self
            .send(self.requests.list(&ListParams::default().match_any()))
            .await?;
        let json = Limited::new(body, MAX_LIST)
            .collect()
            .await
            .map_err(|error| Failure::of_error(&*error))?;
        serde_json::from_slice(&json.to_bytes()).map_err(|error| Failure::of_error(&error))
    }

    /// The changes after `position`, for so many seconds.
    pub async fn watch(
        &self,
        position: &str,
        seconds: u32,
    ) -> Result<impl Stream<Item = Result<WatchEvent<K>, Failure>> + use<K>, Failure> {
        let terms = WatchParams::default().timeout(seconds);
        let body = self.send(self.requests.watch(&terms, position)).await?;
        let bytes = StreamReader::new(body.map_err(io::Error::other).into_data_stream());
        let lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(MAX_OBJECT));
        Ok(lines.map(|line| {
            let line = line.map_err(|error| Failure::of_error(&error))?;
            serde_json::from_str(&line).map_err(|error| Failure::of_error(&error))
        }))
    }

    async fn send(
        &self,
        request: Result<Request<Vec<u8>>, core::request::Error>,
    ) -> Result<Body, Failure> {
        let request = request.map_err(|error| Failure::of_error(&error))?;
        let response = self.client.send(request.map(Body::from)).await;
        let (head, body) = response
            .map_err(|error| Failure::of_error(&error))?
            .into_parts();
        if head.status == StatusCode::OK {
            return Ok(body);
        }
        let text = Limited::new(body, 64 << 10)
            .collect()
            .await
            .unwrap_or_default()
            .to_bytes();
        // A load balancer answers in plain text, and so does the API server's own rate limit.
        let plain = |_| Status::failure(String::from_utf8_lossy(&text).trim(), "");
        let status = serde_json::from_slice(&text).unwrap_or_else(plain);
        let asked_pause = retry_after(&head.headers, SystemTime::now());
        Err(Failure::of_status(
            &status.with_code(head.status.as_u16()),
            asked_pause,
        ))
    }
}

/// This reads files, and runs a kubeconfig's `exec` plugin.
fn build_client() -> Result<Client, Problem> {
    let from_kubeconfig = async { ApiServer::from_kubeconfig(Kubeconfig::read()?, None).await };
    let found = Handle::current()
        .block_on(from_kubeconfig)
        .ok()
        .or_else(ApiServer::in_cluster);
    let mut server = found.ok_or_else(|| {
        let cause = "found neither a pod's service account nor a usable kubeconfig";
        Problem::new(cause, "set KUBECONFIG")
    })?;
    server.config.default_retry = false;
    server.client(Duration::from_secs((MAX_WATCH_SECONDS + 30).into()))
}
