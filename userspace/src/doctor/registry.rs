//! The first requests of a pull, made through a forwarder of doctor's own: the ping, and the
//! request for a token that its answer calls for. No other path is safe to try on Zarf's injector.

use std::sync::Arc;

use http::{HeaderMap, Request, Response, StatusCode, header};

use super::step::Step;
use crate::{
    forward::{
        RouteState, bearer_realm,
        request::{self, Context},
    },
    problem::Problem,
    route::{Scheme, Url, guard},
    upstream::Pool,
};

pub async fn examine(route: Arc<RouteState>, ping_path: &str, steps: &mut Vec<Step>) {
    let context = Context {
        route,
        pool: Pool::default(),
        scheme: Scheme::Http,
        is_ipv6: false,
    };
    let answer = match get(&context, ping_path).await {
        Ok(answer) => answer,
        Err(problem) => {
            return steps.push(Step::fail_with("/v2/", problem, "see the registry's log"));
        }
    };
    steps.push(judge_ping(
        answer.status(),
        context.route.snapshot().registry.backend.origin.scheme,
    ));
    if let Some(realm) = realm_of(answer.headers()) {
        steps.push(token(&context, &realm).await);
    }
}

pub fn realm_of(headers: &HeaderMap) -> Option<String> {
    let challenges = headers.get_all(header::WWW_AUTHENTICATE).into_iter();
    challenges
        .filter_map(|value| value.to_str().ok())
        .find_map(bearer_realm)
}

fn judge_ping(status: StatusCode, scheme: Scheme) -> Step {
    let answers = format!("answers {status}");
    match status.as_u16() {
        200 | 401 => Step::ok("/v2/", answers),
        400 if scheme == Scheme::Http => Step::fail(
            "/v2/",
            format!("{answers} to plain HTTP"),
            "it probably wants TLS: use https://, or give `tls`",
        ),
        429 | 500.. => Step::fail("/v2/", answers, "see the registry's log"),
        _ => Step::fail(
            "/v2/",
            format!("{answers}, which no registry does"),
            "check the host and port. Under a path prefix, pull once, so that the daemon learns it",
        ),
    }
}

async fn token(context: &Context, realm: &str) -> Step {
    let Ok(Url { origin, rest, .. }) = Url::parse(realm) else {
        return Step::fail(
            "token",
            "the realm is no usable URL",
            "see the registry's configuration",
        );
    };
    let is_on_loopback = guard::is_redirected_host(&origin.host);
    if !is_on_loopback {
        return Step::warn(
            "token",
            format!("{origin} is left to the client, and containerd will not verify it"),
            "leave followRedirects on, to have it relayed",
        );
    }
    if origin.port != context.route.port {
        return Step::ok("token", format!("{origin} is left to the client"));
    }
    let service = context.route.token_service().unwrap_or_default();
    match get(context, if rest.is_empty() { "/" } else { rest }).await {
        Ok(answer) if serves_tokens(answer.status()) => {
            Step::ok("token", format!("{service} answers {}", answer.status()))
        }
        Ok(answer) => Step::fail(
            "token",
            format!("{service} answers {}", answer.status()),
            "see its log, and the realm in the registry's configuration",
        ),
        Err(problem) => Step::fail_with("token", problem, "see the token service's log"),
    }
}

/// doctor has no login and names no scope, so a refusal shows as much as a token would.
pub fn serves_tokens(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..300 | 400 | 401 | 403 | 405)
}

/// Fails if it is towline that answers.
async fn get(context: &Context, path: &str) -> Result<Response<()>, Problem> {
    let request = Request::get(path).body(());
    let request = request.map_err(|_| Problem::caused_by("its path cannot be requested"))?;
    let mut answer = request::answer(context, request.into_parts().0, None).await;
    match answer.extensions_mut().remove() {
        Some(problem) => Err(problem),
        None => Ok(answer.map(drop)),
    }
}
