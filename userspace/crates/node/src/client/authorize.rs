//! Follows redirects, and answers a registry's challenge with the login or with a token.

use std::fmt::Write;

use http::{HeaderMap, HeaderValue, Method, Response, header};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use towline_base::{
    image_check::{PullError, PullErrorKind},
    login::Login,
    problem::Problem,
    route::Url,
};
use towline_proxy::forward::{
    MAX_REDIRECTS,
    protocol::{
        challenge,
        target::{Server, Target, is_redirect},
    },
};

use super::transport::{ReceivedBody, Transport};

/// The largest response of a token service. A token has to fit into a request's head.
const MAX_TOKEN_SIZE: usize = 1 << 20;

/// Sends a request, and follows any redirects that the route leaves to the client. Only the first host gets
/// `Authorization`.
pub(crate) async fn follow(
    transport: &Transport,
    method: &Method,
    mut location: String,
    mut headers: HeaderMap,
) -> Result<Response<ReceivedBody>, Problem> {
    let mut first_origin = None;
    for _ in 0..=MAX_REDIRECTS {
        let url = Url::parse(&location).map_err(|error| {
            Problem::caused_by(format!("the registry named another server, but {error}"))
        })?;
        if *first_origin.get_or_insert_with(|| url.origin.clone()) != url.origin {
            headers.remove(header::AUTHORIZATION);
        }
        let response = transport.send(method, &url, headers.clone()).await?;
        let next = response.headers().get(header::LOCATION);
        location = match next.and_then(|next| next.to_str().ok()) {
            Some(_) if !is_redirect(response.status()) => return Ok(response),
            Some(next) if next.starts_with("//") => format!("{}:{next}", url.origin.scheme),
            Some(next) if challenge::has_http_scheme(next) => next.into(),
            Some(next) => format!(
                "{}{}",
                url.origin,
                Target::at(Server::Registry, url.rest).resolve_relative(next)
            ),
            None => return Ok(response),
        };
    }
    Err(Problem::caused_by("the registry redirects without end"))
}

/// The `Authorization` that answers the challenge in the `headers` of a 401.
pub(crate) async fn answer(
    transport: &Transport,
    headers: &HeaderMap,
    repository: &str,
    login: &Login,
) -> Result<HeaderValue, PullError> {
    let basic = login.encoded().and_then(|login| credential("Basic", login));
    let mut challenges = headers.get_all(header::WWW_AUTHENTICATE).iter();
    let Some(url) = challenges.find_map(|value| token_url(value.to_str().ok()?, repository)) else {
        return basic.ok_or_else(|| refusal("the registry", login));
    };
    let headers = basic.map(|basic| (header::AUTHORIZATION, basic));
    let response = follow(transport, &Method::GET, url, headers.into_iter().collect()).await?;
    match response.status().as_u16() {
        200 => {}
        401 | 403 => return Err(refusal("the token service", login)),
        _ => {
            let cause = format!("the token service answered {}", response.status());
            return Err(Problem::new(cause, "see its log").into());
        }
    }
    let body = response.into_body().read_to_end(MAX_TOKEN_SIZE).await?;
    let grant: Value = serde_json::from_slice(&body).unwrap_or_default();
    // Harbor sends both fields, and leaves one empty.
    ["access_token", "token"]
        .into_iter()
        .find_map(|name| grant[name].as_str().filter(|token| !token.is_empty()))
        .and_then(|token| credential("Bearer", token))
        .ok_or_else(|| {
            Problem::new("the token service's answer holds no token", "see its log").into()
        })
}

/// The error for a `server` that has turned the client away.
pub(crate) fn refusal(server: &str, login: &Login) -> PullError {
    PullErrorKind::LoginRefused.with(match login.encoded() {
        Some(_) => Problem::new(
            format!("{server} refuses the login"),
            "check the password, and that this user may pull the image",
        ),
        None => Problem::new(
            format!("{server} wants a login"),
            "give a --pull-secret NAMESPACE/NAME that names the image's host and port, or set REGISTRY_LOGIN to user:password",
        ),
    })
}

fn credential(scheme: &str, value: &str) -> Option<HeaderValue> {
    format!("{scheme} {value}").try_into().ok()
}

/// Where to ask for a token to pull `repository`, if this is a Bearer challenge.
fn token_url(challenge: &str, repository: &str) -> Option<String> {
    let mut url = challenge::bearer_realm(challenge)?;
    let scope = challenge::parameter(challenge, "scope");
    let scope = scope.unwrap_or_else(|| format!("repository:{repository}:pull"));
    let service = challenge::parameter(challenge, "service");
    let scopes = scope.split_whitespace().map(|scope| ("scope", scope));
    for (name, value) in scopes.chain(service.as_deref().map(|service| ("service", service))) {
        let separator = if url.contains('?') { '&' } else { '?' };
        let _ = write!(
            url,
            "{separator}{name}={}",
            utf8_percent_encode(value, NON_ALPHANUMERIC)
        );
    }
    Some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_asked_for_with_the_challenges_scope_and_service() {
        for (challenge, url) in [
            (
                r#"Bearer realm="http://a/t",service="b c",scope="x:y z""#,
                Some("http://a/t?scope=x%3Ay&scope=z&service=b%20c"),
            ),
            (
                r#"Bearer realm="http://a/t?v=2""#,
                Some("http://a/t?v=2&scope=repository%3Aapp%3Apull"),
            ),
            (r#"Basic realm="http://a/""#, None),
        ] {
            assert_eq!(token_url(challenge, "app").as_deref(), url);
        }
    }
}
