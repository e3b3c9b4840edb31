//! One pull, in containerd's order: the tag, the index, the manifest, the config, and then the layers,
//! three at a time.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use towline_base::{
    hash,
    image_check::{PullError, PullErrorKind},
    image_name::is_digest,
    login::{Login, Logins},
    problem::Problem,
};
use towline_proxy::forward::protocol::{
    headers::DIGEST, manifest::Descriptor, verdict::is_from_a_registry,
};

use super::{
    authorize,
    content::{self, Blobs, Listed, Verifier},
    image::RoutedImage,
    transport::{ReceivedBody, Transport},
};

/// containerd's default for `max_concurrent_downloads`.
const CONCURRENT_LAYERS: usize = 3;

/// The largest index or manifest. Distribution stores none that is larger.
const MAX_MANIFEST_SIZE: usize = 4 << 20;

/// The largest config. Real ones have a few KiB, and one with a long history some hundred.
const MAX_CONFIG_SIZE: usize = 16 << 20;

/// The most indexes on the way to a manifest. Real images have one, and rarely two.
const MAX_INDEXES: usize = 4;

/// The seconds that each phase of a pull took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Phases {
    pub total: f64,
    /// The first request, if it draws a challenge, and getting a token.
    pub login: f64,
    /// Resolving the tag to a digest.
    pub tag: f64,
    pub index: f64,
    pub manifest: f64,
    /// The config and the layers.
    pub layers: f64,
}

/// What one pull has measured.
#[derive(Clone, Debug, Default)]
pub struct PullRecord {
    pub phases: Phases,
    /// The size of each blob that was fetched, the config first.
    pub blob_sizes: Vec<u64>,
    /// The seconds until the head of each response of the registry.
    pub response_times: Vec<f64>,
    /// Summed over the blobs: the seconds until their heads, and until their ends.
    pub blob_waiting: f64,
    pub blob_time: f64,
    /// The seconds that this process spent on digests.
    pub hashing: f64,
}

/// The image that a node would run under a name.
pub(crate) struct Manifest {
    pub blobs: Blobs,
    /// `false` if the name leads straight to a manifest for another platform. Runtimes pull that, and cannot run it.
    pub is_for_this_node: bool,
}

/// Tries the logins in turn, as the kubelet does, until `pull` succeeds with one, or fails in a way that no login changes.
pub(crate) async fn with_each_login<'a, T>(
    logins: &'a Logins,
    pull: impl AsyncFn(&'a Login) -> Result<T, PullError>,
) -> Result<T, PullError> {
    let mut error = authorize::refusal("the registry", &Login::default());
    for login in logins.as_slice() {
        match pull(login).await {
            Err(next)
                if !matches!(
                    next.kind,
                    PullErrorKind::Unreached | PullErrorKind::Unusable
                ) =>
            {
                // A login that was taken tells more than one that was not.
                if error.kind == PullErrorKind::LoginRefused {
                    error = next;
                }
            }
            outcome => return outcome,
        }
    }
    Err(error)
}

/// The state of one pull. It has connections and a token of its own, as each of a runtime's pulls does.
pub(crate) struct Puller<'a> {
    transport: Transport,
    image: &'a RoutedImage,
    login: &'a Login,
    authorization: Mutex<Option<HeaderValue>>,
    record: Mutex<PullRecord>,
}

impl<'a> Puller<'a> {
    pub(crate) fn new(transport: Transport, image: &'a RoutedImage, login: &'a Login) -> Self {
        Self {
            transport,
            image,
            login,
            authorization: Mutex::default(),
            record: Mutex::default(),
        }
    }

    /// Pulls the whole image.
    pub(crate) async fn pull(self) -> Result<PullRecord, PullError> {
        let start = Instant::now();
        let manifest = self.fetch_manifest(self.resolve_tag().await?).await?;
        self.fetch_layers(&manifest.blobs.layers).await?;
        let mut record = self.record.into_inner();
        let phases = &mut record.phases;
        phases.total = start.elapsed().as_secs_f64();
        phases.layers = phases.total - (phases.login + phases.tag + phases.index + phases.manifest);
        Ok(record)
    }

    /// What the image's name refers to. The digest is empty unless the registry names both that and the size.
    pub(crate) async fn resolve_tag(&self) -> Result<Descriptor, PullError> {
        let (start, reference) = (Instant::now(), &self.image.name.reference);
        let (path, accept) = (
            format!("manifests/{reference}"),
            accepting(&content::any_document_type()),
        );
        let response = self.request(Method::HEAD, &path, accept).await;
        let mut record = self.record.lock();
        let response = response.map_err(|error| match error.kind {
            PullErrorKind::Failed if record.response_times.is_empty() => PullErrorKind::Unreached.with(error.problem),
            PullErrorKind::NotFound => error.kind.with(Problem::new(
                "the registry answered 404 Not Found",
                "check the image's name and tag, and that it has been pushed. If the registry's API lies below a path, let the runtime pull once first",
            )),
            _ => error,
        })?;
        record.phases.tag = start.elapsed().as_secs_f64() - record.phases.login;
        let text = |name| response.headers().get(name)?.to_str().ok();
        let size = text(header::CONTENT_LENGTH).and_then(|text| text.parse().ok());
        let mut digests = [Some(reference.as_str()), text(DIGEST)]
            .into_iter()
            .flatten();
        let known = digests.find(|text| is_digest(text)).zip(size);
        Ok(
            known.map_or_else(Descriptor::default, |(digest, size)| Descriptor {
                digest: digest.into(),
                size,
                media_type: media_type(response.headers()),
                ..Descriptor::default()
            }),
        )
    }

    /// Follows what [`Self::resolve_tag`] gave to the manifest for this node, and checks that against its config.
    pub(crate) async fn fetch_manifest(&self, mut next: Descriptor) -> Result<Manifest, PullError> {
        for indexes in 0..=MAX_INDEXES {
            let start = Instant::now();
            let listed = self.fetch_document(&next).await?;
            let seconds = start.elapsed().as_secs_f64();
            match listed {
                Listed::Entry(entry) => {
                    self.record.lock().phases.index += seconds;
                    next = entry;
                }
                Listed::Blobs(blobs) => {
                    self.record.lock().phases.manifest = seconds;
                    let matches = blobs.check_config(&self.fetch_config(&blobs.config).await?)?;
                    // An index's entry with a platform counts for more than the config.
                    let is_for_this_node = matches || next.platform.is_some();
                    if indexes > 0 && !is_for_this_node {
                        return Err(content::for_another_platform());
                    }
                    return Ok(Manifest {
                        blobs,
                        is_for_this_node,
                    });
                }
            }
        }
        Err(content::unusable(
            "the image's indexes lead to no manifest",
            "build the image again",
        ))
    }

    async fn fetch_document(&self, wanted: &Descriptor) -> Result<Listed, PullError> {
        let (reference, accept) = match wanted.digest.as_str() {
            "" => (
                self.image.name.reference.as_str(),
                accepting(&content::any_document_type()),
            ),
            digest => (digest, accepting(&wanted.media_type)),
        };
        let response = self
            .request(Method::GET, &format!("manifests/{reference}"), accept)
            .await;
        let response = response.map_err(|error| in_part("manifest", reference, error))?;
        let media_type = media_type(response.headers());
        let json = response.into_body().read_to_end(MAX_MANIFEST_SIZE).await?;
        let described = match wanted.digest.as_str() {
            "" => &Descriptor {
                digest: if is_digest(reference) {
                    reference.into()
                } else {
                    format!("sha256:{}", hash::sha256(&json))
                },
                size: json.len() as u64,
                media_type,
                ..Descriptor::default()
            },
            _ => wanted,
        };
        let mut verifier = Verifier::new(described);
        verifier.add(&json);
        verifier.finish("manifest")?;
        content::read_document(described, &json)
    }

    async fn fetch_config(&self, config: &Descriptor) -> Result<Vec<u8>, PullError> {
        if config.size > MAX_CONFIG_SIZE as u64 {
            let cause = format!(
                "the image's config is larger than {} MiB",
                MAX_CONFIG_SIZE >> 20
            );
            return Err(Problem::caused_by(cause).into());
        }
        let mut json = Vec::new();
        self.fetch_blob(config, |piece| json.extend_from_slice(piece))
            .await?;
        Ok(json)
    }

    pub(crate) async fn fetch_layers(&self, layers: &[Descriptor]) -> Result<(), PullError> {
        stream::iter(layers)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_LAYERS, |layer| self.fetch_blob(layer, |_| {}))
            .await
    }

    /// Reads a blob to its end, and checks its size and its digest.
    async fn fetch_blob(
        &self,
        blob: &Descriptor,
        mut see: impl FnMut(&[u8]),
    ) -> Result<(), PullError> {
        let (start, digest) = (Instant::now(), &blob.digest);
        let in_blob = |error| in_part("blob", digest, error);
        let response = self
            .request(
                Method::GET,
                &format!("blobs/{digest}"),
                accepting(&blob.media_type),
            )
            .await;
        let mut body = response.map_err(in_blob)?.into_body();
        let waiting = start.elapsed().as_secs_f64();
        let (mut verifier, mut hashing) = (Verifier::new(blob), 0.0);
        while let Some(piece) = body
            .read()
            .await
            .map_err(|problem| in_blob(problem.into()))?
        {
            let start = Instant::now();
            if !verifier.add(&piece) {
                break;
            }
            hashing += start.elapsed().as_secs_f64();
            see(&piece);
        }
        verifier.finish("blob")?;
        let mut record = self.record.lock();
        record.blob_sizes.push(blob.size);
        record.blob_waiting += waiting;
        record.blob_time += start.elapsed().as_secs_f64();
        record.hashing += hashing;
        Ok(())
    }

    /// Checks that the registry has each layer, in its size, by asking for its last byte. A HEAD would not do, since
    /// Distribution answers that from memory when the file is gone.
    pub(crate) async fn probe_layers(&self, layers: &[Descriptor]) -> Result<(), PullError> {
        for layer in layers.iter().filter(|layer| layer.size > 0) {
            let in_blob = |error| in_part("blob", &layer.digest, error);
            let mut headers = accepting(&layer.media_type);
            let range = format!("bytes={0}-{0}", layer.size - 1).try_into();
            headers.extend(range.ok().map(|range| (header::RANGE, range)));
            let response = self
                .request(Method::GET, &format!("blobs/{}", layer.digest), headers)
                .await;
            let (head, mut body) = response.map_err(in_blob)?.into_parts();
            let text = |name| head.headers.get(name)?.to_str().ok();
            let total = text(header::CONTENT_RANGE).or(text(header::CONTENT_LENGTH));
            if let Some(size) = total.and_then(|total| total.rsplit('/').next()?.parse().ok()) {
                content::check_size("blob", layer, size)?;
            }
            // A server that ignores the range sends all of the layer, of which one piece is enough.
            body.read()
                .await
                .map_err(|problem| in_blob(problem.into()))?;
        }
        Ok(())
    }

    /// Requests `path` in the repository, logging in if the registry asks for that.
    async fn request(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
    ) -> Result<Response<ReceivedBody>, PullError> {
        let start = Instant::now();
        let mut response = self.send(&method, path, &headers).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let repository = &self.image.name.repository;
            let answer =
                authorize::answer(&self.transport, response.headers(), repository, self.login)
                    .await?;
            if self.authorization.lock().replace(answer).is_none() && method == Method::HEAD {
                self.record.lock().phases.login = start.elapsed().as_secs_f64();
            }
            response = self.send(&method, path, &headers).await?;
        }
        if method == Method::HEAD && response.status() == StatusCode::METHOD_NOT_ALLOWED {
            return Box::pin(self.request(Method::GET, path, headers)).await;
        }
        let answered = Problem::caused_by(format!("the registry answered {}", response.status()));
        match response.status().as_u16() {
            200 => Ok(response),
            206 | 416 if headers.contains_key(header::RANGE) => Ok(response),
            401 | 403 => Err(authorize::refusal("the registry", self.login)),
            404 if is_from_a_registry(response.headers()) => Err(PullErrorKind::NotFound.with(answered)),
            404 => Err(answered
                .with_note("with none of a registry's headers")
                .or_remedy("check the image's name and the route. Under a path prefix, pull once on this node, so that the daemon learns it")
                .into()),
            _ => Err(answered.or_remedy("see the registry's log").into()),
        }
    }

    async fn send(
        &self,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<Response<ReceivedBody>, Problem> {
        let mut headers = headers.clone();
        if let Some(authorization) = self.authorization.lock().clone() {
            headers.insert(header::AUTHORIZATION, authorization);
        }
        let (start, url) = (Instant::now(), format!("{}/{path}", self.image.url()));
        let response = authorize::follow(&self.transport, method, url, headers).await?;
        self.record
            .lock()
            .response_times
            .push(start.elapsed().as_secs_f64());
        Ok(response)
    }
}

/// Names the manifest or blob that an error is about. If that is not found, the image is there but incomplete.
fn in_part(what: &str, reference: &str, error: PullError) -> PullError {
    let problem = error
        .problem
        .prefixed(format_args!("{what} {reference:.19}:"));
    match error.kind {
        PullErrorKind::NotFound => PullErrorKind::Unusable
            .with(problem.or_remedy("push the image again, and check the registry's storage")),
        kind => kind.with(problem),
    }
}

fn accepting(media_types: &str) -> HeaderMap {
    let accept = format!("{media_types}, */*").try_into();
    HeaderMap::from_iter([(
        header::ACCEPT,
        accept.unwrap_or(HeaderValue::from_static("*/*")),
    )])
}

/// containerd cuts off any parameters, and compares the rest as it is.
fn media_type(headers: &HeaderMap) -> String {
    let text = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    text.and_then(|text| text.split(';').next())
        .unwrap_or_default()
        .into()
}
