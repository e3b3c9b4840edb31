//! Tracks a route's health, judged by the responses that its clients got.
//!
//! A pull has stages, and a registry may pass the early ones and fail a later one every time. So a
//! route stays failing until a later request gets at least as far as the one that failed.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderMap, Method, StatusCode, header};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    forward::protocol::{path::RequestKind, target::Server},
    problem::Problem,
    status::{Health, LastError},
};

/// After this long, a success at any stage resolves a failure, since nobody may want the failed
/// image any more. The kubelet repeats a failed pull at least every five minutes, so a failure that
/// still matters is renewed within this time.
const FAILURE_LIFETIME: Duration = Duration::from_secs(600);

/// The stages of a pull, in order. Each success or failure that is reported to [`RouteHealth`]
/// names its stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Getting any response from the registry.
    Reach,
    Token,
    Manifest,
    Blob,
}

/// The successes and failures of one route's requests. Requests write to it, and the daemon reads
/// it for the route's status.
#[derive(Default)]
pub struct RouteHealth(Mutex<HealthRecord>);

#[derive(Default)]
struct HealthRecord {
    has_succeeded: bool,
    /// The latest failure of each stage that no request has passed since.
    unresolved: BTreeMap<Stage, StageFailure>,
    /// The latest failure or refusal, whether resolved or not.
    last_error: Option<LastError>,
    /// What precedes `/v2/` in the path of the latest successful request for a manifest. `doctor`
    /// pings the registry under this prefix.
    path_prefix: String,
}

struct StageFailure {
    when: Instant,
    error: LastError,
}

impl RouteHealth {
    /// Records that a request has passed a stage. That resolves failures up to this stage, but only
    /// those from before the request `began`, so that one layer of a pull does not hide the failure
    /// of another.
    pub fn succeeded(&self, passed: Stage, began: Instant) {
        let mut record = self.0.lock();
        record.has_succeeded = true;
        record
            .unresolved
            .retain(|&failed_at, StageFailure { when, .. }| {
                let is_resolved = failed_at <= passed && *when <= began;
                !is_resolved && when.elapsed() < FAILURE_LIFETIME
            });
    }

    pub fn failed(&self, failed_at: Stage, problem: &Problem) {
        let error = LastError::now(problem);
        let mut record = self.0.lock();
        record.last_error = Some(error.clone());
        let when = Instant::now();
        record
            .unresolved
            .insert(failed_at, StageFailure { when, error });
    }

    /// Records a request that towline refused. The problem shows as the last error, but does not
    /// make the route failing.
    pub fn refused(&self, problem: &Problem) {
        self.0.lock().last_error = Some(LastError::now(problem));
    }

    pub fn set_path_prefix(&self, prefix: &str) {
        prefix.clone_into(&mut self.0.lock().path_prefix);
    }

    pub fn path_prefix(&self) -> String {
        self.0.lock().path_prefix.clone()
    }

    /// The route's health, with the latest unresolved error if it is failing, and otherwise the
    /// last error.
    pub fn summary(&self) -> (Health, Option<LastError>) {
        let record = self.0.lock();
        match record
            .unresolved
            .values()
            .max_by_key(|failure| failure.when)
        {
            Some(failure) => (Health::Failing, Some(failure.error.clone())),
            None if record.has_succeeded => (Health::Healthy, record.last_error.clone()),
            None => (Health::Unused, record.last_error.clone()),
        }
    }
}

/// What a response means for the route's health, as [`judge`] tells `request` and read-ahead.
#[derive(Debug, PartialEq, Eq)]
pub enum HealthVerdict {
    /// The client got past this stage of a pull.
    Passed(Stage),
    /// The client gets the response, and its pull fails.
    Failed(Problem),
    /// The pull fails on a response from a redirect's target, which the client does not know of.
    /// towline therefore sends its own error in place of the response, and names that host.
    FailedAtOtherHost(Problem),
}

/// The stage of a pull that a request belongs to. Only a GET counts for the blob stage, and a write
/// counts only as reaching the registry.
pub fn stage(kind: RequestKind, method: &Method) -> Stage {
    match kind {
        RequestKind::Blob if method == Method::GET => Stage::Blob,
        RequestKind::Blob | RequestKind::Manifest if method.is_safe() => Stage::Manifest,
        RequestKind::Token => Stage::Token,
        _ => Stage::Reach,
    }
}

/// Decides what a response from `server` means for the route's health.
pub fn judge(
    kind: RequestKind,
    method: &Method,
    server: &Server,
    status: StatusCode,
    headers: &HeaderMap,
) -> HealthVerdict {
    let problem = |remedy: &str| {
        let cause = format!(
            "{server} answered {status} to a request for {}",
            describe_kind(kind)
        );
        Problem::new(cause, remedy)
    };
    let is_other_host = matches!(server, Server::Other(_));
    let is_pull = method.is_safe()
        && matches!(
            kind,
            RequestKind::Ping | RequestKind::Manifest | RequestKind::Blob
        );
    match status.as_u16() {
        ..=399 | 412 | 416 => HealthVerdict::Passed(stage(kind, method)),
        // A 404 shows that the registry works, but not that its storage does.
        404 => HealthVerdict::Passed(stage(kind, method).min(Stage::Manifest)),
        401 | 403 if is_other_host => HealthVerdict::FailedAtOtherHost(problem(
            "check the registry's access to it and the clocks. It gets no login from towline, so \
             if it needs one, set `followRedirects: false`",
        )),
        _ if is_other_host => HealthVerdict::FailedAtOtherHost(problem("see that host's log")),
        429 => HealthVerdict::Failed(problem("raise its rate limit, or pull less often")),
        500.. => HealthVerdict::Failed(problem("see its log, and that of any ingress before it")),
        // A challenge or a denial concerns one client, and not the route.
        401 | 403 => HealthVerdict::Passed(Stage::Reach),
        _ if is_pull && !is_json(headers) => HealthVerdict::Failed(problem(
            "that is no registry's answer: check the route's port, and whether it needs https://",
        )),
        _ => HealthVerdict::Passed(Stage::Reach),
    }
}

/// What a request of this kind asks for, in the words of an error message.
fn describe_kind(kind: RequestKind) -> &'static str {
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
    fn a_failure_lasts_until_a_request_gets_as_far() {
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
    fn a_failing_route_shows_the_unresolved_error() {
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
            HealthVerdict::FailedAtOtherHost(problem) => format!("named: {problem}"),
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
