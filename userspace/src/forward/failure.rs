//! A request that towline itself answers with an error, in the OCI distribution format.

use http::{HeaderValue, Response, StatusCode, header};

use crate::upstream::{self, Kind};

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
        }
    }

    pub fn to_json(&self, port: u16) -> String {
        let code = match self.status.as_u16() {
            403 => "DENIED",
            400..500 => "UNSUPPORTED",
            503 => "UNAVAILABLE",
            _ => "UNKNOWN",
        };
        let message = format!("towline: route {port}: {}", self.message);
        serde_json::json!({ "errors": [{ "code": code, "message": message }] }).to_string()
    }

    pub fn to_response(&self, port: u16) -> Response<String> {
        let mut response = Response::new(self.to_json(port));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        // A pull starts with HEAD, whose answer has no body. What containerd then shows in the
        // pod's events is the status line, so the cause goes there too.
        let printable = |c: char| {
            if c == ' ' || c.is_ascii_graphic() {
                c
            } else {
                '?'
            }
        };
        let cause: String = self.message.chars().map(printable).take(400).collect();
        let phrase = format!(
            "{} (towline: {cause})",
            self.status.canonical_reason().unwrap_or("")
        );
        if let Ok(phrase) = hyper::ext::ReasonPhrase::try_from(phrase) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

/// containerd retries a 503 but never a 502, which suits what waiting can and cannot mend.
impl From<upstream::Error> for Failure {
    fn from(error: upstream::Error) -> Self {
        let status = match error.kind {
            Kind::Unreachable | Kind::Interrupted => StatusCode::SERVICE_UNAVAILABLE,
            Kind::Permanent => StatusCode::BAD_GATEWAY,
            Kind::Client => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error.to_string())
    }
}
