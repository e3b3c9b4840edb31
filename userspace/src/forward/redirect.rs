//! Whether a redirect may be followed, and where it leads.

use crate::route::{Backend, Origin, Scheme, Url};

pub const MAX_HOPS: usize = 5;

/// A place that a request is sent to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    /// `None` is the registry itself.
    pub origin: Option<Origin>,
    pub target: String,
}

/// Errors leave out the URL's path and query, which may be signed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RedirectError {
    #[error("a blob was redirected to something that is no HTTP URL without credentials")]
    Malformed,
    #[error(
        "a blob was redirected from HTTPS to plain {0}; set allowHttpRedirects on the route to \
         accept that"
    )]
    Downgrade(Origin),
}

impl Hop {
    /// Resolves `location` against this hop. Path and query keep every byte.
    pub fn follow(
        &self,
        location: &[u8],
        registry: &Backend,
        allow_http: bool,
    ) -> Result<Self, RedirectError> {
        let location = std::str::from_utf8(location).map_err(|_| RedirectError::Malformed)?;
        let location = location.split('#').next().unwrap_or("");
        if location.is_empty() || location.bytes().any(|byte| byte <= b' ' || byte == 0x7f) {
            return Err(RedirectError::Malformed);
        }
        let here = self.origin.as_ref().unwrap_or(&registry.origin);
        let first = location.split(['/', '?']).next().unwrap_or("");
        if !location.starts_with("//") && !first.contains(':') {
            return Ok(Self {
                origin: self.origin.clone(),
                target: self.join(location),
            });
        }

        let Url { origin, rest } =
            Url::parse_from(here.scheme, location).map_err(|_| RedirectError::Malformed)?;
        let target = if rest.starts_with('/') {
            rest.to_owned()
        } else {
            format!("/{rest}")
        };
        if registry.is_known_as(&origin) {
            return Ok(Self {
                origin: None,
                target,
            });
        }
        if here.scheme == Scheme::Https && origin.scheme == Scheme::Http && !allow_http {
            return Err(RedirectError::Downgrade(origin));
        }
        Ok(Self {
            origin: Some(origin),
            target,
        })
    }

    fn join(&self, mut relative: &str) -> String {
        let path = self.target.split('?').next().unwrap_or("");
        if relative.starts_with('/') {
            return relative.to_owned();
        }
        if relative.starts_with('?') {
            return format!("{path}{relative}");
        }
        let parent = |path: &'_ str| path.rfind('/').unwrap_or(0);
        let mut folder = &path[..parent(path)];
        while let Some((dots @ ("." | ".."), rest)) = relative.split_once('/') {
            if dots == ".." {
                folder = &folder[..parent(folder)];
            }
            relative = rest;
        }
        format!("{folder}/{relative}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::route::TlsSettings;

    fn follow(location: &str) -> Result<String, RedirectError> {
        let registry = Backend::at("https://reg".parse().unwrap(), TlsSettings::default());
        let start = Hop {
            origin: None,
            target: "/v2/a/blobs/d?ns=x/y".into(),
        };
        let Hop { origin, target } = start.follow(location.as_bytes(), &registry, false)?;
        Ok(origin.map(|origin| origin.to_string()).unwrap_or_default() + &target)
    }

    #[test]
    fn locations_resolve_and_keep_their_bytes() {
        for (location, expected) in [
            (
                "https://s3/a/../b%2Fc//d?sig=%2b+|{}#part",
                "https://s3/a/../b%2Fc//d?sig=%2b+|{}",
            ),
            ("//s3?x", "https://s3/?x"),
            ("https://reg:443/store", "/store"),
            ("/store?u=http://x", "/store?u=http://x"),
            ("e", "/v2/a/blobs/e"),
            ("./../../e?f", "/v2/e?f"),
            ("../../../../../e", "/e"),
            ("?g", "/v2/a/blobs/d?g"),
        ] {
            assert_eq!(follow(location).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn odd_and_downgrading_locations_are_refused() {
        for location in [
            "",
            "file:///etc/passwd",
            "https://u:p@s3/",
            "https://s3/a b",
            "data:x",
        ] {
            assert_eq!(
                follow(location),
                Err(RedirectError::Malformed),
                "{location}"
            );
        }
        assert!(matches!(
            follow("http://s3/a"),
            Err(RedirectError::Downgrade(_))
        ));
    }
}
