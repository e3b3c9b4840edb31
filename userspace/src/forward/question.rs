//! What a fetch asks, wherever it is sent.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method};

use super::{forwarder::Forwarder, target::Target};
use crate::upstream;

/// A request, less its target and any body that streams.
#[derive(Clone)]
pub struct Fetch<T> {
    pub route: Arc<Forwarder>,
    pub transport: T,
    pub method: Method,
    pub headers: HeaderMap,
    /// The form of a POST for a token, which is held in memory so that it can be repeated.
    pub form: Bytes,
}

impl<T> Fetch<T> {
    /// What is sent to `target`, whose server may see these `headers`.
    pub(super) fn request<'a>(
        &'a self,
        target: &'a Target,
        headers: &'a HeaderMap,
    ) -> upstream::Request<'a> {
        let method = self.method_at(target);
        upstream::Request {
            method,
            target: &target.path,
            host: target.host.as_deref(),
            headers,
            body: if method == Method::POST {
                &self.form
            } else {
                &[]
            },
        }
    }

    pub(super) fn method_at(&self, target: &Target) -> &Method {
        if target.becomes_get && self.method == Method::POST {
            &Method::GET
        } else {
            &self.method
        }
    }
}
