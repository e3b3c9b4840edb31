//! An egress proxy's URL.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::origin::Origin;

/// Which proxy a route uses.
#[derive(Clone, Debug, PartialEq)]
pub enum ProxyChoice {
    /// The environment's, except toward a Service.
    Default,
    None,
    Via(Proxy),
}

impl FromStr for ProxyChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim() {
            "none" | "direct" | "" => Ok(Self::None),
            url => url.parse().map(Self::Via),
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Proxy {
    pub origin: Origin,
    /// The value of `Proxy-Authorization`.
    pub authorization: Option<String>,
}

/// Reads `[http://][user[:password]@]host[:port]`. Errors never quote the text.
impl FromStr for Proxy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = match text.trim().split_once("://") {
            None => text.trim(),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => {
                return Err(
                    "a proxy URL must start with http://, also for HTTPS traffic, which \
                            stays encrypted inside the tunnel"
                        .into(),
                );
            }
        };
        // The last `@` ends the credentials, so that one in a password need not be encoded.
        let (credentials, host) = rest
            .rsplit_once('@')
            .map_or((None, rest), |(c, h)| (Some(c), h));
        let origin = format!("http://{host}")
            .parse()
            .map_err(|error| format!("{error}"))?;
        let authorization = credentials.map(|credentials| {
            let mut pair: Vec<u8> = percent_encoding::percent_decode_str(credentials).collect();
            if !credentials.contains(':') {
                pair.push(b':');
            }
            format!("Basic {}", BASE64_STANDARD.encode(pair))
        });
        Ok(Self {
            origin,
            authorization,
        })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Proxy({})", self.origin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_percent_decoded() {
        for (url, pair) in [
            ("http://corp%5Cann:p%40ss%3A@proxy:3128/", "corp\\ann:p@ss:"),
            ("ann:p@ss@proxy:3128", "ann:p@ss"),
            ("http://token@proxy:3128", "token:"),
        ] {
            let proxy: Proxy = url.parse().unwrap();
            assert_eq!(
                proxy.authorization,
                Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
            );
            assert_eq!(format!("{proxy:?}"), "Proxy(http://proxy:3128)");
        }
    }

    #[test]
    fn errors_keep_the_password_to_themselves() {
        for url in [
            "socks5://a:hunter2@proxy",
            "http://a:hunter2@proxy:x",
            "http://a:hunter2",
        ] {
            assert!(!url.parse::<Proxy>().unwrap_err().contains("hunter2"));
        }
    }
}
