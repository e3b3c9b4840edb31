//! A client for the API server that treats proxy settings as kubectl does.

use std::time::Duration;

use kube::{Client, Config};

use crate::{problem::Problem, text, upstream::egress::NoProxy};

pub fn client(mut config: Config, read_timeout: Duration) -> Result<Client, Problem> {
    config.connect_timeout = Some(Duration::from_secs(10));
    config.read_timeout = Some(read_timeout);
    config.proxy_url = proxy(&config, &NoProxy::read(|name| std::env::var(name).ok()))?;
    Client::try_from(config).map_err(|error| Problem::caused_by(text::explain(&error)))
}

/// kube exempts no subdomain of a bare domain, wants a scheme, and quotes the URL, password and
/// all, when it does not know the scheme.
fn proxy(config: &Config, exempt: &NoProxy) -> Result<Option<http::Uri>, Problem> {
    let server = &config.cluster_url;
    let host = server
        .host()
        .unwrap_or("")
        .trim_matches(['[', ']'])
        .to_ascii_lowercase();
    let applies = |_: &&http::Uri| !exempt.matches(&host, server.port_u16().unwrap_or(443));
    let Some(url) = config.proxy_url.as_ref().filter(applies) else {
        return Ok(None);
    };
    let usable = match url.scheme_str() {
        Some("http" | "https") => Some(url.clone()),
        Some(_) => None,
        None => format!("http://{url}").parse().ok(),
    };
    usable.map(Some).ok_or_else(|| {
        Problem::new(
            "the proxy's URL must start with http:// or https://",
            "mend it, or add the API server to NO_PROXY",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proxy_settings_mean_what_they_do_to_kubectl() {
        let via = |url: &str, exempt| {
            let mut config = Config::new("https://api.corp.example:6443".parse().unwrap());
            config.proxy_url = url.parse().ok();
            proxy(&config, &NoProxy::parse(exempt)).map(|url| url.map(|url| url.to_string()))
        };
        assert_eq!(via("http://proxy", "corp.example"), Ok(None));
        assert_eq!(
            via("ann:hunter2@proxy:3128", "other"),
            Ok(Some("http://ann:hunter2@proxy:3128/".into()))
        );
        assert!(
            !via("socks5://ann:hunter2@proxy", "")
                .unwrap_err()
                .to_string()
                .contains("hunter2")
        );
    }
}
