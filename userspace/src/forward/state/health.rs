//! A route's health, which is what its clients got.
//!
//! A pull has stages, and a registry may pass the early ones and fail a later one every time. So a
//! failure stands until a later request gets at least as far.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderMap, Method, StatusCode, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    forward::protocol::{path::RequestKind, target::Server},
    problem::Problem,
    status::{Health, LastError},
};

/// After this long any success ends a failure, since nobody may want that image any more. The
/// kubelet repeats a failed pull at least every five minutes.
const FAILURE_LIFETIME: Duration = Duration::from_secs(600);

/// The stages of a pull, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Getting any answer from the registry.
    Reach,
    Token,
    Manifest,
    Blob,
}

#[derive(Default)]
pub struct RouteHealth(Mutex<HealthRecord>);

#[derive(Default)]
struct HealthRecord {
    has_succeeded: bool,
    /// The latest failure of each stage that no request has got past since.
    standing: BTreeMap<Stage, (Instant, LastError)>,
    last_error: Option<LastError>,
    /// What precedes `/v2/` in the paths that manifests come from.
    path_prefix: String,
}

impl RouteHealth {
    /// Notes that a request that `began` then has passed this stage.
    pub fn succeeded(&self, passed: Stage, began: Instant) {
        let mut state = self.0.lock();
        state.has_succeeded = true;
        state.standing.retain(|&failed_at, (when, _)| {
            let is_disproved = failed_at <= passed && *when <= began;
            !is_disproved && when.elapsed() < FAILURE_LIFETIME
        });
    }

    pub fn failed(&self, failed_at: Stage, problem: &Problem) {
        let error = LastError::now(problem);
        let mut state = self.0.lock();
        state.last_error = Some(error.clone());
        state.standing.insert(failed_at, (Instant::now(), error));
    }

    /// Notes a request that towline turned down, which says nothing of the route's health.
    pub fn refused(&self, problem: &Problem) {
        self.0.lock().last_error = Some(LastError::now(problem));
    }

    pub fn saw_path_prefix(&self, prefix: &str) {
        prefix.clone_into(&mut self.0.lock().path_prefix);
    }

    pub fn path_prefix(&self) -> String {
        self.0.lock().path_prefix.clone()
    }

    /// The health, with the error that explains it or else the last one.
    pub fn summary(&self) -> (Health, Option<LastError>) {
        let state = self.0.lock();
        match state.standing.values().max_by_key(|(when, _)| *when) {
            Some((_, error)) => (Health::Failing, Some(error.clone())),
            None if state.has_succeeded => (Health::Healthy, state.last_error.clone()),
            None => (Health::Unused, state.last_error.clone()),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum HealthVerdict {
    /// The client got past this stage of a pull.
    Passed(Stage),
    /// The client gets the answer, and its pull fails.
    Failed(Problem),
    /// Likewise, but the answer is from a host that the client knows nothing of. So towline answers
    /// in its place, and names it.
    RefusedElsewhere(Problem),
}

/// The stage of a pull that a request belongs to.
pub fn stage(kind: RequestKind, method: &Method) -> Stage {
    match kind {
        RequestKind::Blob if method == Method::GET => Stage::Blob,
        RequestKind::Blob | RequestKind::Manifest if method.is_safe() => Stage::Manifest,
        RequestKind::Token => Stage::Token,
        _ => Stage::Reach,
    }
}

pub fn judge(
    kind: RequestKind,
    method: &Method,
    server: &Server,
    status: StatusCode,
    headers: &HeaderMap,
) -> HealthVerdict {
    let answered = |remedy: &str| {
        let cause = format!(
            "{server} answered {status} to a request for {}",
            subject(kind)
        );
        Problem::new(cause, remedy)
    };
    let is_elsewhere = matches!(server, Server::Other(_));
    let is_pull = method.is_safe()
        && matches!(
            kind,
            RequestKind::Ping | RequestKind::Manifest | RequestKind::Blob
        );
    match status.as_u16() {
        ..=399 | 412 | 416 => HealthVerdict::Passed(stage(kind, method)),
        // The registry works, though that shows nothing of its storage.
        404 => HealthVerdict::Passed(stage(kind, method).min(Stage::Manifest)),
        401 | 403 if is_elsewhere => HealthVerdict::RefusedElsewhere(answered(
            "check the registry's access to it and the clocks. It gets no login from towline, so \
             if it needs one, set `followRedirects: false`",
        )),
        _ if is_elsewhere => HealthVerdict::RefusedElsewhere(answered("see that host's log")),
        429 => HealthVerdict::Failed(answered("raise its rate limit, or pull less often")),
        500.. => HealthVerdict::Failed(answered("see its log, and that of any ingress before it")),
        // A challenge or a denial is about one client.
        401 | 403 => HealthVerdict::Passed(Stage::Reach),
        _ if is_pull && !is_json(headers) => HealthVerdict::Failed(answered(
            "that is no registry's answer: check the route's port, and whether it needs https://",
        )),
        _ => HealthVerdict::Passed(Stage::Reach),
    }
}

fn subject(kind: RequestKind) -> &'static str {
    match kind {
        RequestKind::Ping => "/v2/",
        RequestKind::Manifest => "a manifest",
        RequestKind::Blob => "a blob",
        RequestKind::Upload => "an upload",
        RequestKind::Token => "a token",
        RequestKind::Other => "something else than an image",
    }
}

fn is_json(headers: &HeaderMap) -> bool {
    let media_type = headers.get(header::CONTENT_TYPE);
    media_type.is_some_and(|value| value.to_str().is_ok_and(|text| text.contains("json")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        forward::fetch::simulation::header_map,
        route::{Host, Url},
    };

    fn failing_at(stage: Stage) -> RouteHealth {
        let health = RouteHealth::default();
        assert_eq!(health.summary().0, Health::Unused);
        health.failed(stage, &Problem::caused_by("it broke"));
        health
    }

    #[test]
    fn a_failure_stands_until_a_request_gets_as_far() {
        for (failed, passed, expected) in [
            (Stage::Reach, Stage::Reach, Health::Healthy),
            (Stage::Token, Stage::Reach, Health::Failing),
            (Stage::Token, Stage::Manifest, Health::Healthy),
            (Stage::Manifest, Stage::Token, Health::Failing),
            (Stage::Blob, Stage::Manifest, Health::Failing),
            (Stage::Blob, Stage::Blob, Health::Healthy),
        ] {
            let health = failing_at(failed);
            health.succeeded(passed, Instant::now());
            assert_eq!(health.summary().0, expected, "{failed:?} {passed:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn another_layer_of_the_same_pull_hides_no_failure() {
        let began = Instant::now();
        tokio::time::advance(Duration::from_secs(1)).await;
        let health = failing_at(Stage::Blob);
        health.succeeded(Stage::Blob, began);
        assert_eq!(health.summary().0, Health::Failing);
    }

    #[tokio::test(start_paused = true)]
    async fn an_old_failure_ends_with_any_success_but_not_by_itself() {
        let health = failing_at(Stage::Blob);
        tokio::time::advance(FAILURE_LIFETIME).await;
        assert_eq!(health.summary().0, Health::Failing);
        health.succeeded(Stage::Reach, Instant::now());
        assert_eq!(health.summary().0, Health::Healthy);
    }

    #[test]
    fn a_failing_route_shows_the_error_that_stands() {
        let health = failing_at(Stage::Blob);
        health.refused(&Problem::caused_by("pull-only"));
        assert_eq!(health.summary().1.unwrap().message, "it broke");
        health.succeeded(Stage::Blob, Instant::now());
        assert_eq!(health.summary().1.unwrap().message, "pull-only");
    }

    fn verdict(
        kind: RequestKind,
        method: &Method,
        server: &Server,
        status: u16,
        headers: &str,
    ) -> String {
        let status = StatusCode::from_u16(status).unwrap();
        match judge(kind, method, server, status, &header_map(headers)) {
            HealthVerdict::Passed(stage) => format!("passed {stage:?}"),
            HealthVerdict::Failed(problem) => format!("failed: {problem}"),
            HealthVerdict::RefusedElsewhere(problem) => format!("named: {problem}"),
        }
    }

    #[test]
    fn only_what_fails_pulls_is_a_failure() {
        const JSON: &str = "content-type: application/json";
        for (kind, method, status, headers, expected) in [
            (RequestKind::Blob, Method::GET, 200, "", "passed Blob"),
            (RequestKind::Blob, Method::GET, 416, "", "passed Blob"),
            (RequestKind::Blob, Method::HEAD, 200, "", "passed Manifest"),
            (RequestKind::Blob, Method::GET, 404, "", "passed Manifest"),
            (RequestKind::Manifest, Method::PUT, 201, "", "passed Reach"),
            (RequestKind::Manifest, Method::HEAD, 401, "", "passed Reach"),
            (RequestKind::Manifest, Method::HEAD, 403, "", "passed Reach"),
            (
                RequestKind::Manifest,
                Method::GET,
                400,
                JSON,
                "passed Reach",
            ),
            (RequestKind::Manifest, Method::PUT, 400, "", "passed Reach"),
            (RequestKind::Token, Method::GET, 200, "", "passed Token"),
            (RequestKind::Token, Method::GET, 400, "", "passed Reach"),
            (
                RequestKind::Ping,
                Method::GET,
                400,
                "content-type: text/html",
                "needs https://",
            ),
            (RequestKind::Manifest, Method::GET, 429, JSON, "rate limit"),
            (
                RequestKind::Manifest,
                Method::GET,
                500,
                JSON,
                "failed: the registry answered 500",
            ),
            (RequestKind::Token, Method::POST, 503, JSON, "for a token"),
        ] {
            let verdict = verdict(kind, &method, &Server::Registry, status, headers);
            assert!(verdict.contains(expected), "{kind:?} {status}: {verdict}");
        }
    }

    #[test]
    fn a_refusal_from_another_origin_names_that_host() {
        let storage = Server::Other(Host::of(&Url::parse("https://s3").unwrap()));
        for (status, expected) in [
            (206, "passed"),
            (404, "passed"),
            (400, "named: the redirect's target https://s3 answered 400"),
            (403, "followRedirects: false"),
            (503, "named"),
        ] {
            let verdict = verdict(RequestKind::Blob, &Method::GET, &storage, status, "");
            assert!(verdict.contains(expected), "{status}: {verdict}");
        }
    }
}
