//! What a request's path means to a registry.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind<'a> {
    /// `/v2/`.
    Ping,
    Manifest,
    Blob,
    Upload {
        repository: &'a str,
    },
    Token,
    Other,
}

impl<'a> Kind<'a> {
    /// Reads from the end, because a repository may itself be called `blobs` or `manifests`.
    pub fn of(path: &'a str) -> Self {
        let Some(rest) = path.strip_prefix("/v2/").or((path == "/v2").then_some("")) else {
            return Self::Other;
        };
        let Some((parent, last)) = rest.rsplit_once('/') else {
            return if rest.is_empty() {
                Self::Ping
            } else {
                Self::Other
            };
        };
        if let Some(repository) = parent.strip_suffix("/blobs/uploads") {
            return Self::Upload { repository };
        }
        match parent.rsplit_once('/') {
            Some((repository, "blobs")) if last == "uploads" => Self::Upload { repository },
            Some((_, "blobs")) => Self::Blob,
            Some((_, "manifests")) => Self::Manifest,
            _ => Self::Other,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Ping => "ping",
            Self::Manifest => "manifest",
            Self::Blob => "blob",
            Self::Upload { .. } => "upload",
            Self::Token => "token",
            Self::Other => "other",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_read_from_the_end() {
        for (path, expected) in [
            ("/v2/", Kind::Ping),
            ("/v2", Kind::Ping),
            ("/v2/a/b/manifests/1", Kind::Manifest),
            ("/v2/manifests/blobs/sha256:ab", Kind::Blob),
            ("/v2/a/blobs/uploads/manifests/1", Kind::Manifest),
            ("/v2/a/b/blobs/uploads/", Kind::Upload { repository: "a/b" }),
            ("/v2/a/b/blobs/uploads", Kind::Upload { repository: "a/b" }),
            (
                "/v2/a/b/blobs/uploads/42",
                Kind::Upload { repository: "a/b" },
            ),
            ("/v2/a/tags/list", Kind::Other),
            ("/v2/_catalog", Kind::Other),
            ("/service/token", Kind::Other),
        ] {
            assert_eq!(Kind::of(path), expected, "{path}");
        }
    }
}
