//! What a server's answer says of the route's health.

use http::{HeaderMap, Method, StatusCode, header};

use super::{health::Stage, kind::Kind, target::Server};
use crate::problem::Problem;

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The client got past this stage of a pull.
    Passed(Stage),
    /// The client gets the answer, and its pull fails.
    Failed(Problem),
    /// Likewise, but the answer is from a host that the client knows nothing of. So towline answers
    /// in its place, and names it.
    RefusedElsewhere(Problem),
}

/// The stage of a pull that a request belongs to.
pub fn stage(kind: Kind, method: &Method) -> Stage {
    match kind {
        Kind::Blob if method == Method::GET => Stage::Blob,
        Kind::Blob | Kind::Manifest if method.is_safe() => Stage::Manifest,
        Kind::Token => Stage::Token,
        _ => Stage::Reach,
    }
}

pub fn judge(
    kind: Kind,
    method: &Method,
    server: &Server,
    status: StatusCode,
    headers: &HeaderMap,
) -> Verdict {
    let answered = |remedy: &str| {
        let cause = format!(
            "{server} answered {status} to a request for {}",
            subject(kind)
        );
        Problem::new(cause, remedy)
    };
    let is_elsewhere = matches!(server, Server::Other(_));
    let is_pull = method.is_safe() && matches!(kind, Kind::Ping | Kind::Manifest | Kind::Blob);
    match status.as_u16() {
        ..=399 | 412 | 416 => Verdict::Passed(stage(kind, method)),
        // The registry works, though that shows nothing of its storage.
        404 => Verdict::Passed(stage(kind, method).min(Stage::Manifest)),
        401 | 403 if is_elsewhere => Verdict::RefusedElsewhere(answered(
            "check the registry's access to it and the clocks. It gets no login from towline, so \
             if it needs one, set `followRedirects: false`",
        )),
        _ if is_elsewhere => Verdict::RefusedElsewhere(answered("see that host's log")),
        429 => Verdict::Failed(answered("raise its rate limit, or pull less often")),
        500.. => Verdict::Failed(answered("see its log, and that of any ingress before it")),
        // A challenge or a denial is about one client.
        401 | 403 => Verdict::Passed(Stage::Reach),
        _ if is_pull && !is_json(headers) => Verdict::Failed(answered(
            "that is no registry's answer: check the route's port, and whether it needs https://",
        )),
        _ => Verdict::Passed(Stage::Reach),
    }
}

fn subject(kind: Kind) -> &'static str {
    match kind {
        Kind::Ping => "/v2/",
        Kind::Manifest => "a manifest",
        Kind::Blob => "a blob",
        Kind::Upload => "an upload",
        Kind::Token => "a token",
        Kind::Other => "something else than an image",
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
        forward::simulation::header_map,
        route::{Host, Url},
    };

    fn verdict(kind: Kind, method: &Method, server: &Server, status: u16, headers: &str) -> String {
        let status = StatusCode::from_u16(status).unwrap();
        match judge(kind, method, server, status, &header_map(headers)) {
            Verdict::Passed(stage) => format!("passed {stage:?}"),
            Verdict::Failed(problem) => format!("failed: {problem}"),
            Verdict::RefusedElsewhere(problem) => format!("named: {problem}"),
        }
    }

    #[test]
    fn only_what_fails_pulls_is_a_failure() {
        const JSON: &str = "content-type: application/json";
        for (kind, method, status, headers, expected) in [
            (Kind::Blob, Method::GET, 200, "", "passed Blob"),
            (Kind::Blob, Method::GET, 416, "", "passed Blob"),
            (Kind::Blob, Method::HEAD, 200, "", "passed Manifest"),
            (Kind::Blob, Method::GET, 404, "", "passed Manifest"),
            (Kind::Manifest, Method::PUT, 201, "", "passed Reach"),
            (Kind::Manifest, Method::HEAD, 401, "", "passed Reach"),
            (Kind::Manifest, Method::HEAD, 403, "", "passed Reach"),
            (Kind::Manifest, Method::GET, 400, JSON, "passed Reach"),
            (Kind::Manifest, Method::PUT, 400, "", "passed Reach"),
            (Kind::Token, Method::GET, 200, "", "passed Token"),
            (Kind::Token, Method::GET, 400, "", "passed Reach"),
            (
                Kind::Ping,
                Method::GET,
                400,
                "content-type: text/html",
                "needs https://",
            ),
            (Kind::Manifest, Method::GET, 429, JSON, "rate limit"),
            (
                Kind::Manifest,
                Method::GET,
                500,
                JSON,
                "failed: the registry answered 500",
            ),
            (Kind::Token, Method::POST, 503, JSON, "for a token"),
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
            let verdict = verdict(Kind::Blob, &Method::GET, &storage, status, "");
            assert!(verdict.contains(expected), "{status}: {verdict}");
        }
    }
}
