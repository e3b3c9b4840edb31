//! Records one request, however it ends: in the metrics, the route's health and the access log.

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

/// Records the progress of one request. `request` creates the recorder, and passes it to the
/// `Download` if the body streams. Dropping the recorder ends the request and logs it.
pub struct RequestRecorder {
    route: Arc<RouteState>,
    kind: RequestKind,
    /// The stage of a pull that the request belongs to, against which a failure counts.
    stage: Stage,
    began: Instant,
    status: Option<StatusCode>,
    /// The stage that the request will have passed once its response body is complete.
    pending_stage: Option<Stage>,
    /// The bytes of the response body that have been sent.
    bytes: u64,
    /// The method and path, if the access log is on. The query is left out, as it may hold a
    /// secret.
    access_log_fields: Option<(Method, String)>,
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
            pending_stage: None,
            bytes: 0,
            access_log_fields: is_logged.then(|| (method.clone(), path.to_owned())),
        }
    }

    /// Records the status that the client gets, and the time to the first byte.
    pub fn responded(&mut self, status: StatusCode) {
        self.status = Some(status);
        let metrics = &self.route.metrics;
        metrics.count_request(self.kind.label(), status.as_u16());
        metrics
            .first_byte
            .observe(self.began.elapsed().as_secs_f64());
    }

    /// Arranges for `stage` to count as passed once the response body is complete.
    pub fn pass_when_complete(&mut self, stage: Stage) {
        self.pending_stage = Some(stage);
        if stage == Stage::Blob {
            // A blob takes a while, and its client may hang up when it has seen enough. So the
            // registry counts as reached without waiting for the body.
            self.route.health.succeeded(Stage::Reach, Instant::now());
        }
    }

    /// Counts bytes of the response body that go to the client.
    pub fn sent(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
        self.route.metrics.response_bytes.inc_by(bytes as u64);
    }

    /// Records that the response body is complete, so that the pending stage has been passed.
    pub fn whole(&mut self) {
        if let Some(stage) = self.pending_stage.take() {
            // A response shows that the registry is reachable, even if the request began before the
            // last failure.
            self.route.health.succeeded(Stage::Reach, Instant::now());
            self.route.health.succeeded(stage, self.began);
        }
    }

    /// Records that the request failed at its own stage.
    pub fn failed(&mut self, problem: &Problem) {
        self.pending_stage = None;
        self.route.report_failure(self.stage, problem);
    }

    /// Records that towline responds with its own error. A 4xx is a refusal of this request, and
    /// does not make the route failing.
    pub fn gave_up(&mut self, failure: &Failure) {
        self.responded(failure.status);
        if failure.is_registry_unavailable {
            self.route.report_failure(Stage::Reach, &failure.problem);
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
        if let Some((method, path)) = &self.access_log_fields {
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
