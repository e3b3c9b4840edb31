//! Walks from a manifest to the content that it lists, and fetches that before the client asks.

use std::time::Duration;

use http::{HeaderMap, Method, StatusCode, header};
use prometheus_client::metrics::counter::Counter;
use tokio::time::timeout;
use tracing::{Instrument, debug};

use super::manifest::{self, Descriptor, MAX_MANIFEST_SIZE};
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
            read_ahead_store::{READ_AHEAD_LIFETIME, RequestKey, StoredResponse},
        },
    },
    io::LARGE_READ,
    upstream::Pool,
};

/// The memory that is reserved for each read beyond its content. The amount is an allowance for a
/// connection, a task and the request's headers, so that tiny reads use up the budget too.
const MEMORY_OVERHEAD: u64 = 128 << 10;

/// The most levels that are read ahead from one request. A pull needs three: from a tag's HEAD to
/// an index, a manifest and blobs.
const MAX_DEPTH: u8 = 3;

/// A read-ahead is only a guess, so it does not wait for a registry that is unavailable or busy.
/// The 3 s let a distant registry connect, and limit the delay for a client that waits for the
/// read.
const HOLD: Hold = Hold::SingleAttempt(Duration::from_secs(3));

/// Reads ahead for one client's pull. `request` makes a walker when a manifest request succeeds,
/// and each read continues with a copy of the walker, one level deeper.
#[derive(Clone)]
pub struct ManifestWalker {
    /// A GET with the client's headers.
    fetch: Fetch<Pool>,
    /// `<prefix>/v2/<repository>`, from the client's request.
    repository_path: String,
    /// The query of the client's request with its `?`, or empty.
    query: String,
    /// How many reads lie between the client's request and this walker.
    depth: u8,
}

impl ManifestWalker {
    /// A walker for the client's request for the manifest at `path`, which got a 200.
    pub fn new(fetch: &Fetch<Pool>, path: &str) -> Self {
        let ApiPath {
            prefix, repository, ..
        } = ApiPath::of(path);
        let mut fetch = Fetch {
            method: Method::GET,
            ..fetch.clone()
        };
        // Without a content encoding, the response suits any client, and has its descriptor's size.
        headers::remove_where(&mut fetch.headers, |name| {
            headers::is_conditional(name)
                || name == header::ACCEPT_ENCODING
                || name == header::RANGE
        });
        Self {
            fetch,
            repository_path: format!("{prefix}/v2/{repository}"),
            query: path[without_query(path).len()..].into(),
            depth: 0,
        }
    }

    /// Starts reading the manifest that the response to a HEAD describes.
    pub fn after_head(&self, headers: &HeaderMap) {
        if let Some(manifest) = manifest::described_by_head(headers) {
            self.start_read(RequestKind::Manifest, &manifest);
        }
    }

    /// Starts reading the content that the index or manifest `json` lists.
    pub fn after_document(&self, json: &[u8]) {
        if self.depth < MAX_DEPTH {
            for (kind, descriptor) in manifest::next_requests(json, manifest::architecture()) {
                self.start_read(kind, &descriptor);
            }
        }
    }

    /// Starts reading one manifest or blob into the route's store, if the memory budget allows.
    fn start_read(&self, kind: RequestKind, descriptor: &Descriptor) {
        let Some(memory) = Reservation::try_new(descriptor.size + MEMORY_OVERHEAD) else {
            return debug!("there is no room to read {} ahead", descriptor.digest);
        };
        let folder = if kind == RequestKind::Blob {
            "blobs"
        } else {
            "manifests"
        };
        let path = format!(
            "{}/{folder}/{}{}",
            self.repository_path, descriptor.digest, self.query
        );
        let mut next = Self {
            depth: self.depth + 1,
            ..self.clone()
        };
        descriptor.predict_accept(kind, &mut next.fetch.headers);
        let (route, size) = (&self.fetch.route, descriptor.size);
        debug!("reading {} ahead", descriptor.digest);
        route.read_ahead_store.start(
            RequestKey::new(&path, &next.fetch.headers),
            route.metrics.read_ahead(),
            |received| {
                async move {
                    let (headers, content) = next.read(&path, size, &received).await?;
                    if kind == RequestKind::Manifest {
                        // Start the next reads before the client gets this manifest, so that its
                        // next requests find them under way.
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

    /// Fetches `path`, and returns the headers and the body. Returns `None` for anything but a
    /// complete 200 of `size` bytes that needs no rewriting. The client's own request then goes to
    /// the registry, and meets any error itself.
    async fn read(
        &self,
        path: &str,
        size: u64,
        received: &Counter,
    ) -> Option<(HeaderMap, Vec<u8>)> {
        let (fetch, start) = (&self.fetch, Target::new(Server::Registry, path));
        let retry_policy = RetryPolicy::new(&fetch.route.snapshot().policy, HOLD);
        let mut fetched = Box::pin(fetch.run(&start, retry_policy, None)).await.ok()?;
        let (status, headers) = (fetched.response.status, &mut fetched.response.headers);
        headers::strip_hop_by_hop(headers);
        let verdict = health::judge(
            ApiPath::of(path).kind,
            &fetch.method,
            &fetched.target.server,
            status,
            headers,
        );
        if status != StatusCode::OK
            || !matches!(verdict, HealthVerdict::Passed(_))
            || Rewriter::applies_to(headers)
        {
            return None;
        }
        let (headers, mut body) = Body::new(fetch.clone(), start, fetched);
        let size = usize::try_from(size).ok()?;
        let read_body = async {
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
        // A client that waits for this read receives nothing until the body is complete. On a link
        // this slow, the client is better off with a stream.
        let Ok(content) = timeout(READ_AHEAD_LIFETIME, read_body).await else {
            debug!("the link is too slow to read ahead");
            fetch.route.read_ahead_store.pause();
            return None;
        };
        Some((headers, content?))
    }
}

/// Collects a manifest while a `Download` streams it to the client, so that the walker can parse
/// the manifest once it is complete.
pub struct ManifestCopy {
    walker: ManifestWalker,
    json: Vec<u8>,
    _memory: Reservation,
}

impl ManifestCopy {
    /// `None` if the memory budget has no room for a manifest.
    pub fn new(walker: ManifestWalker) -> Option<Self> {
        Some(Self {
            walker,
            json: Vec::new(),
            _memory: Reservation::try_new(MAX_MANIFEST_SIZE)?,
        })
    }

    /// Appends the next piece of the body. An oversized manifest is truncated, so it fails to parse
    /// and nothing is read ahead.
    pub fn copy(&mut self, piece: &[u8]) {
        let room = usize::try_from(MAX_MANIFEST_SIZE).unwrap_or(0) - self.json.len();
        self.json.extend_from_slice(&piece[..piece.len().min(room)]);
    }

    /// Starts reading the content that the complete manifest lists.
    pub fn finish(self) {
        self.walker.after_document(&self.json);
    }
}
