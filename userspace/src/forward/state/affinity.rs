//! Which requests have to stay on one endpoint of a server.

use std::{sync::LazyLock, time::Duration};

use http::Method;

use crate::{
    forward::protocol::{
        path::{ApiPath, RequestKind},
        target::{Server, Target},
    },
    hash, sys,
    upstream::Peer,
};

/// How long a repository's pin outlasts its last write, and a check that no write has followed.
pub(super) const AFTER_WRITE: Duration = Duration::from_secs(600);
pub(super) const AFTER_CHECK: Duration = Duration::from_secs(60);

static NODE: LazyLock<String> = LazyLock::new(sys::node_name);

/// How a request is tied to an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity<'a> {
    /// Part of a push to this repository.
    Write(&'a str),
    /// A client asks for a blob before it pushes it, and so before there is a pin.
    BlobCheck(&'a str),
    /// This also starts each pull, so it is tied only while a push is under way.
    ManifestCheck(&'a str),
    /// Any request to a Service with session affinity.
    Session {
        is_realm: bool,
        lasts: Duration,
    },
    None,
}

impl<'a> Affinity<'a> {
    pub fn of(method: &Method, target: &'a Target, peer: &Peer) -> Self {
        if let Some(lasts) = peer.backend.affinity {
            let is_realm = target.server == Server::Realm;
            return Self::Session { is_realm, lasts };
        }
        if !target.server.is_registry() {
            return Self::None;
        }
        let ApiPath {
            kind, repository, ..
        } = ApiPath::of(&target.path);
        match (kind, method) {
            (RequestKind::Blob, &Method::HEAD) => Self::BlobCheck(repository),
            (RequestKind::Manifest, &Method::HEAD) => Self::ManifestCheck(repository),
            (RequestKind::Blob | RequestKind::Manifest, &Method::GET) => Self::None,
            (RequestKind::Upload | RequestKind::Blob | RequestKind::Manifest, _) => {
                Self::Write(repository)
            }
            _ => Self::None,
        }
    }

    /// For how long its pin outlasts it. `None` if it makes no pin, and does not wait for one.
    pub(super) fn lasts(self) -> Option<Duration> {
        match self {
            Self::Write(_) => Some(AFTER_WRITE),
            Self::BlobCheck(_) => Some(AFTER_CHECK),
            Self::Session { lasts, .. } => Some(lasts),
            Self::ManifestCheck(_) | Self::None => None,
        }
    }

    /// What is hashed to choose the endpoint.
    pub(super) fn key(self) -> Option<&'a str> {
        match self {
            Self::Write(repository)
            | Self::BlobCheck(repository)
            | Self::ManifestCheck(repository) => Some(repository),
            Self::Session { .. } => Some(NODE.as_str()),
            Self::None => None,
        }
    }

    /// What its pin is kept under. A repository's name may be as long as a request's head.
    pub(super) fn id(self) -> Option<String> {
        match self {
            Self::Session { is_realm, .. } => Some(format!("affinity {is_realm}")),
            _ => self.key().map(|key| hash::sha256(key.as_bytes())),
        }
    }
}
