//! Accounts for one request, however it ends: in the metrics, the route's health and the access log.

use std::sync::Arc;

use http::{Method, StatusCode};
use tokio::time::Instant;

use super::{
    protocol::{failure::Failure, path::RequestKind},
    state::{
        health::{self, Stage},
        route::RouteState,
    },
};
use crate::problem::Problem;

pub struct RequestRecorder {
    route: Arc<RouteState>,
    kind: RequestKind,
    stage: Stage,
    began: Instant,
    status: Option<StatusCode>,
    /// What the request will have passed once its body is whole.
    passes: Option<Stage>,
    bytes: u64,
    /// Method and path, for the access log. The query may hold a secret.
    access: Option<(Method, String)>,
}

impl RequestRecorder {
    pub fn begin(route: &Arc<RouteState>, kind: RequestKind, method: &Method, path: &str) -> Self {
        route.metrics.in_flight.inc();
        let is_logged = tracing::enabled!(target: "access", tracing::Level::INFO);
        Self {
            route: route.clone(),
            kind,
            stage: health::stage(kind, method),
            began: Instant::now(),
            status: None,
            passes: None,
            bytes: 0,
            access: is_logged.then(|| (method.clone(), path.to_owned())),
        }
    }

    pub fn answered(&mut self, status: StatusCode) {
        self.status = Some(status);
        let metrics = &self.route.metrics;
        metrics.count_request(self.kind.label(), status.as_u16());
        metrics
            .first_byte
            .observe(self.began.elapsed().as_secs_f64());
    }

    pub fn passes_when_whole(&mut self, stage: Stage) {
        self.passes = Some(stage);
        if stage == Stage::Blob {
            // A blob takes a while, and its client may hang up when it has seen enough.
            self.route.health.succeeded(Stage::Reach, Instant::now());
        }
    }

    pub fn sent(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
        self.route.metrics.response_bytes.inc_by(bytes as u64);
    }

    pub fn whole(&mut self) {
        if let Some(stage) = self.passes.take() {
            // An answer shows that the registry is back, even to a request from before it failed.
            self.route.health.succeeded(Stage::Reach, Instant::now());
            self.route.health.succeeded(stage, self.began);
        }
    }

    pub fn failed(&mut self, problem: &Problem) {
        self.passes = None;
        self.route.fail(self.stage, problem);
    }

    /// towline answers the request itself.
    pub fn gave_up(&mut self, failure: &Failure) {
        self.answered(failure.status);
        if failure.is_registry_away {
            self.route.fail(Stage::Reach, &failure.problem);
        } else if failure.status.is_server_error() {
            self.failed(&failure.problem);
        } else {
            self.route.health.refused(&failure.problem);
            self.route.log.warn(&failure.problem);
        }
    }
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        let metrics = &self.route.metrics;
        let seconds = self.began.elapsed().as_secs_f64();
        metrics.in_flight.dec();
        if self.stage == Stage::Blob && self.status.is_some_and(|status| status.is_success()) {
            metrics.blob_duration.observe(seconds);
        }
        if let Some((method, path)) = &self.access {
            tracing::info!(
                target: "access",
                route = self.route.port,
                %method,
                path,
                status = self.status.map(|status| status.as_u16()),
                bytes = self.bytes,
                seconds,
                "request"
            );
        }
    }
}
