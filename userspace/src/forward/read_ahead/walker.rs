//! Walks from a manifest to what it lists, and fetches that before the client asks.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, header};
use prometheus_client::metrics::counter::Counter;
use tokio::time::timeout;
use tracing::{Instrument, debug};

use super::manifest::{self, Descriptor, MAX_MANIFEST};
use crate::{
    forward::{
        body::{Body, budget::Reservation},
        fetch::{attempts::RetryPolicy, run::Fetch},
        protocol::{
            headers,
            path::{ApiPath, RequestKind, without_query},
            rewrite::Rewriter,
            target::{Server, Target},
        },
        state::{
            health::{self, HealthVerdict},
            outage::Hold,
            read_ahead_store::{Key, LIFETIME, StoredResponse},
        },
    },
    io::LARGE_READ,
    upstream::Pool,
};

/// What a read costs beyond its content: a connection, a task, and the request's headers.
const OVERHEAD: u64 = 128 << 10;

/// From a tag's HEAD, a pull goes to an index, a manifest and blobs.
const MAX_DEPTH: u8 = 3;

/// A read is only a guess, so it is not held for a registry that is away or busy.
const HOLD: Hold = Hold::OneTry(Duration::from_secs(3));

/// Follows one client's pull from a manifest onwards.
#[derive(Clone)]
pub struct ManifestWalker {
    /// A GET with the client's headers.
    fetch: Fetch<Pool>,
    /// The repository's path, and the query of the client's request.
    repository: String,
    query: String,
    depth: u8,
}

impl ManifestWalker {
    /// For a request for a manifest that has been answered with 200.
    pub fn new(fetch: &Fetch<Pool>, path: &str) -> Self {
        let ApiPath {
            prefix, repository, ..
        } = ApiPath::of(path);
        let mut fetch = Fetch {
            method: Method::GET,
            ..fetch.clone()
        };
        // Without an encoding, the answer suits any client, and has the size that its descriptor says.
        headers::remove_where(&mut fetch.headers, |name| {
            headers::is_conditional(name)
                || name == header::ACCEPT_ENCODING
                || name == header::RANGE
        });
        Self {
            fetch,
            repository: format!("{prefix}/v2/{repository}"),
            query: path[without_query(path).len()..].into(),
            depth: 0,
        }
    }

    pub fn after_head(&self, headers: &HeaderMap) {
        if let Some(manifest) = manifest::after_head(headers) {
            self.start(RequestKind::Manifest, &manifest);
        }
    }

    pub fn after_document(&self, json: &[u8]) {
        if self.depth < MAX_DEPTH {
            for (kind, descriptor) in manifest::after_document(json, manifest::architecture()) {
                self.start(kind, &descriptor);
            }
        }
    }

    fn start(&self, kind: RequestKind, descriptor: &Descriptor) {
        let Some(memory) = Reservation::try_new(descriptor.size + OVERHEAD) else {
            return debug!("there is no room to read {} ahead", descriptor.digest);
        };
        let folder = if kind == RequestKind::Blob {
            "blobs"
        } else {
            "manifests"
        };
        let path = format!(
            "{}/{folder}/{}{}",
            self.repository, descriptor.digest, self.query
        );
        let mut next = Self {
            depth: self.depth + 1,
            ..self.clone()
        };
        descriptor.predict_accept(kind, &mut next.fetch.headers);
        let (route, size) = (&self.fetch.route, descriptor.size);
        debug!("reading {} ahead", descriptor.digest);
        route.read_ahead_store.start(
            Key::new(&path, &next.fetch.headers),
            route.metrics.read_ahead(),
            |received| {
                async move {
                    let (headers, content) = next.read(&path, size, &received).await?;
                    if kind == RequestKind::Manifest {
                        // Before the client has it, so that its next requests find these under way.
                        next.after_document(&content);
                    }
                    Some(StoredResponse {
                        headers,
                        body: memory.cover(content.into()),
                    })
                }
                .in_current_span()
            },
        );
    }

    /// Anything but a plain, whole answer is left for the client's own request to meet.
    async fn read(
        &self,
        path: &str,
        size: u64,
        received: &Counter,
    ) -> Option<(HeaderMap, Vec<u8>)> {
        let (fetch, start) = (&self.fetch, Target::new(Server::Registry, path));
        let retry_policy = RetryPolicy::new(&fetch.route.snapshot().policy, HOLD);
        let mut answer = Box::pin(fetch.run(&start, retry_policy, None)).await.ok()?;
        let (status, headers) = (answer.response.status, &mut answer.response.headers);
        headers::strip_hop_by_hop(headers);
        let verdict = health::judge(
            ApiPath::of(path).kind,
            &fetch.method,
            &answer.target.server,
            status,
            headers,
        );
        if status != StatusCode::OK
            || !matches!(verdict, HealthVerdict::Passed(_))
            || Rewriter::concerns(headers)
        {
            return None;
        }
        let (headers, mut body) = Body::new(fetch.clone(), start, answer);
        let size = usize::try_from(size).ok()?;
        let gather = async {
            let mut content = Vec::with_capacity(size);
            while let Some(piece) = body.read_in_order(LARGE_READ).await.ok()? {
                received.inc_by(piece.len() as u64);
                if content.len() + piece.len() > size {
                    return None;
                }
                content.extend_from_slice(&piece);
            }
            (content.len() == size).then_some(content)
        };
        // The client hears nothing meanwhile. On a link so slow, it is better off with a stream.
        let Ok(content) = timeout(LIFETIME, gather).await else {
            debug!("the link is too slow to read ahead");
            fetch.route.read_ahead_store.pause();
            return None;
        };
        Some((headers, content?))
    }
}

/// Copies a manifest on its way to the client, to follow it once it is whole.
pub struct ManifestCopy {
    walker: ManifestWalker,
    json: Vec<u8>,
    _memory: Reservation,
}

impl ManifestCopy {
    pub fn new(walker: ManifestWalker) -> Option<Self> {
        Some(Self {
            walker,
            json: Vec::new(),
            _memory: Reservation::try_new(MAX_MANIFEST)?,
        })
    }

    /// One that is too long stays cut off, and so is no JSON.
    pub fn copy(&mut self, piece: &[u8]) {
        let room = usize::try_from(MAX_MANIFEST).unwrap_or(0) - self.json.len();
        self.json.extend_from_slice(&piece[..piece.len().min(room)]);
    }

    pub fn finish(self) {
        self.walker.after_document(&self.json);
    }
}
