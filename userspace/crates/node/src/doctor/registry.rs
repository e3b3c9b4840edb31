//! The steps that make the first requests of a pull through doctor's own instance of the route: the
//! ping, and the request for a token if the ping's response has a challenge. No other path is safe
//! to try on Zarf's injector.

use std::sync::Arc;

use http::{HeaderMap, Request, Response, StatusCode, header};
use towline_base::{
    doctor_report::{Step, StepName},
    problem::Problem,
    route::{Scheme, Url, guard},
};
use towline_net::upstream::local::USER_AGENT;
use towline_proxy::forward::{ConnectionContext, RouteState, bearer_realm, handle, problem_in};

pub(crate) async fn examine(route: Arc<RouteState>, ping_path: &str, steps: &mut Vec<Step>) {
    let context = ConnectionContext::own(route, false);
    let response = match get(&context, ping_path).await {
        Ok(response) => response,
        Err(problem) => {
            return steps.push(Step::fail_with(
                StepName::Ping,
                problem,
                "see the registry's log",
            ));
        }
    };
    steps.push(judge_ping(
        response.status(),
        context.route.snapshot().registry.backend.origin.scheme,
    ));
    if let Some(realm) = realm_of(response.headers()) {
        steps.push(check_token_service(&context, &realm).await);
    }
}

/// The `realm` parameter of the first Bearer challenge, which is the token service's URL.
pub(crate) fn realm_of(headers: &HeaderMap) -> Option<String> {
    let challenges = headers.get_all(header::WWW_AUTHENTICATE).into_iter();
    challenges
        .filter_map(|value| value.to_str().ok())
        .find_map(bearer_realm)
}

fn judge_ping(status: StatusCode, scheme: Scheme) -> Step {
    let answers = format!("answers {status}");
    match status.as_u16() {
        200 | 401 => Step::ok(StepName::Ping, answers),
        400 if scheme == Scheme::Http => Step::fail(
            StepName::Ping,
            format!("{answers} to plain HTTP"),
            "it probably wants TLS: use https://, or for a Service give --ca-file or `tls`",
        ),
        429 | 500.. => Step::fail(StepName::Ping, answers, "see the registry's log"),
        _ => Step::fail(
            StepName::Ping,
            format!("{answers}, which no registry does"),
            "check the host and port. If its API lies below a path, let the runtime pull once first",
        ),
    }
}

/// Requests a token if towline relays the token service. `realm` is the challenge's parameter as a
/// client gets it, after towline's rewriting.
async fn check_token_service(context: &ConnectionContext, realm: &str) -> Step {
    let Ok(Url { origin, rest, .. }) = Url::parse(realm) else {
        return Step::fail(
            StepName::Token,
            "the realm is no usable URL",
            "see the registry's configuration",
        );
    };
    let is_on_loopback = guard::is_redirected_host(&origin.host);
    if !is_on_loopback {
        return Step::warn(
            StepName::Token,
            format!("{origin} is left to the client, and containerd will not verify it"),
            "leave followRedirects on, to have it relayed",
        );
    }
    if origin.port != context.route.port {
        return Step::ok(StepName::Token, format!("{origin} is left to the client"));
    }
    let service = context
        .route
        .token_relay
        .describe_latest()
        .unwrap_or_default();
    match get(context, if rest.is_empty() { "/" } else { rest }).await {
        Ok(response) if serves_tokens(response.status()) => Step::ok(
            StepName::Token,
            format!("{service} answers {}", response.status()),
        ),
        Ok(response) => Step::fail(
            StepName::Token,
            format!("{service} answers {}", response.status()),
            "see its log, and the realm in the registry's configuration",
        ),
        Err(problem) => Step::fail_with(StepName::Token, problem, "see the token service's log"),
    }
}

/// Whether this status shows a working token service. doctor has no login and names no scope, so a
/// refusal proves as much as a token would.
pub(crate) fn serves_tokens(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..300 | 400 | 401 | 403 | 405)
}

/// Sends a GET through the route, and drops the body. An error response that towline itself made is
/// returned as its problem.
async fn get(context: &ConnectionContext, path: &str) -> Result<Response<()>, Problem> {
    let request = Request::get(path)
        .header(header::USER_AGENT, USER_AGENT)
        .body(());
    let request = request.map_err(|_| Problem::caused_by("its path cannot be requested"))?;
    let response = handle(context, request.into_parts().0, None).await;
    problem_in(response.headers()).map_or(Ok(response.map(drop)), Err)
}
