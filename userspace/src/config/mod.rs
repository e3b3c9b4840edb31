//! The configuration, from flags and the YAML file, validated.

mod file;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    path::{Path, PathBuf},
};

use towline_common::MAX_ROUTES;

use crate::{
    route::{Mode, Origin, Policy, Scheme, TlsSettings, guard},
    text,
};

/// Four times what a ConfigMap holds.
const MAX_FILE_SIZE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    pub fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self {
            place: text::one_line(&place.to_string()),
            problem: text::one_line(&problem.to_string()),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub routes: Vec<RouteConfig>,
    pub discover: Vec<DiscoverConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RouteConfig {
    /// The flag or line that it came from.
    pub place: String,
    pub port: u16,
    pub registry: Target,
    pub realm: Option<Target>,
    pub policy: Policy,
}

/// A namespace whose NodePorts all become routes.
#[derive(Clone, Debug, PartialEq)]
pub struct DiscoverConfig {
    pub place: String,
    pub namespace: String,
    pub tls: Option<TlsSettings>,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub location: Location,
    pub tls: Option<TlsSettings>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Url(Origin),
    Service(ServiceRef),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceRef {
    pub namespace: String,
    pub name: String,
    /// A port's name or number. A Service with one TCP port needs none.
    pub port: Option<String>,
}

/// Everything that a [`Config`] is made from.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub flags: Config,
    pub file: Option<PathBuf>,
    /// What the file leaves unsaid.
    pub defaults: Policy,
    pub node_trust: bool,
}

impl Sources {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.combine(&self.read()?)
    }

    /// The file's bytes; none if there is no file.
    pub fn read(&self) -> Result<Vec<u8>, ConfigError> {
        let Some(path) = &self.file else {
            return Ok(Vec::new());
        };
        text::read_limited(path, MAX_FILE_SIZE)
            .map_err(|error| ConfigError::new(path.display(), format!("cannot read it: {error}")))
    }

    /// Adds a file with this content to the flags, and checks the whole.
    pub fn combine(&self, content: &[u8]) -> Result<Config, ConfigError> {
        let path = self.file.as_deref().unwrap_or(Path::new("config"));
        let from_file = file::parse(path, &text::decode(content), &self.defaults)?;
        let mut config = self.flags.clone();
        config.routes.extend(from_file.routes);
        config.discover.extend(from_file.discover);
        config.validate(self.node_trust)?;
        Ok(config)
    }
}

impl RouteConfig {
    fn targets(&self) -> impl Iterator<Item = &Target> {
        std::iter::once(&self.registry).chain(&self.realm)
    }
}

impl Config {
    /// The namespaces that have to be watched.
    pub fn namespaces(&self) -> BTreeSet<String> {
        let named = self
            .routes
            .iter()
            .flat_map(RouteConfig::targets)
            .filter_map(|target| {
                let Location::Service(service) = &target.location else {
                    return None;
                };
                Some(service.namespace.clone())
            });
        named
            .chain(self.discover.iter().map(|entry| entry.namespace.clone()))
            .collect()
    }

    /// All TLS settings, each with the place that it was given in.
    pub fn tls_settings(&self) -> impl Iterator<Item = (&str, &TlsSettings)> {
        let routes = self
            .routes
            .iter()
            .flat_map(|r| r.targets().map(|t| (&r.place, &t.tls)));
        let discovered = self.discover.iter().map(|entry| (&entry.place, &entry.tls));
        routes
            .chain(discovered)
            .filter_map(|(place, tls)| Some((place.as_str(), tls.as_ref()?)))
    }

    fn validate(&self, node_trust: bool) -> Result<(), ConfigError> {
        if let Some(extra) = self.routes.get(MAX_ROUTES as usize) {
            let problem = format!("towline serves at most {MAX_ROUTES} routes");
            return Err(ConfigError::new(&extra.place, problem));
        }
        let ports = unique(
            "port",
            self.routes.iter().map(|route| (route.port, &route.place)),
        )?;
        unique(
            "namespace",
            self.discover
                .iter()
                .map(|entry| (&entry.namespace, &entry.place)),
        )?;

        for route in &self.routes {
            let fail = |problem: String| ConfigError::new(&route.place, problem);
            let mut encrypted = route.registry.tls.is_some();
            for target in route.targets() {
                let Location::Url(origin) = &target.location else {
                    continue;
                };
                encrypted |= origin.scheme == Scheme::Https;
                if guard::is_redirected_host(&origin.host) && ports.contains_key(&origin.port) {
                    return Err(fail(format!(
                        "the upstream {origin} would loop back into the route for port {}; give \
                         the registry's real address",
                        origin.port
                    )));
                }
            }
            check_direct(&route.policy, encrypted, route.realm.is_some(), node_trust)
                .map_err(fail)?;
        }
        self.discover.iter().try_for_each(|entry| {
            check_direct(&entry.policy, entry.tls.is_some(), false, node_trust)
                .map_err(|problem| ConfigError::new(&entry.place, problem))
        })
    }
}

fn unique<'a, K: std::hash::Hash + Eq + Copy + fmt::Display>(
    what: &str,
    entries: impl Iterator<Item = (K, &'a String)>,
) -> Result<HashMap<K, &'a String>, ConfigError> {
    let mut seen = HashMap::new();
    for (key, place) in entries {
        if let Some(first) = seen.insert(key, place) {
            let problem = format!("duplicate {what} {key}, first given at {first}; remove one");
            return Err(ConfigError::new(place, problem));
        }
    }
    Ok(seen)
}

fn check_direct(policy: &Policy, tls: bool, realm: bool, node_trust: bool) -> Result<(), String> {
    let conflicts = [
        (tls, "speak TLS to the registry"),
        (
            node_trust,
            "speak TLS to the runtime, as --node-trust-dir asks",
        ),
        (realm, "relay a realm"),
        (policy.parallel_ranges > 1, "fetch parallelRanges"),
        (
            matches!(policy.proxy, crate::route::ProxyChoice::Via(_)),
            "use a proxy",
        ),
    ];
    match conflicts
        .iter()
        .find(|(applies, _)| *applies && policy.mode == Mode::Direct)
    {
        Some((_, task)) => Err(format!(
            "with `mode: direct` no byte passes through towline, so it cannot {task}; use `mode: proxy`"
        )),
        None => Ok(()),
    }
}

/// Reads a TCP port.
pub fn parse_port(text: &str) -> Result<u16, String> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| "the port must be a number from 1 to 65535".into())
}

/// Reads `20s`, `1m 30s`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, String> {
    let seconds = text.trim().parse().map(std::time::Duration::from_secs);
    let duration = seconds
        .ok()
        .or_else(|| humantime::parse_duration(text.trim()).ok());
    duration
        .filter(|duration| duration.as_secs() <= 24 * 60 * 60)
        .ok_or_else(|| format!("{text:?} is not a duration of up to a day, such as 20s or 5m"))
}

/// Like [`parse_duration`], where zero would fail every request.
pub fn parse_timeout(text: &str) -> Result<std::time::Duration, String> {
    Some(parse_duration(text)?)
        .filter(|d| !d.is_zero())
        .ok_or_else(|| "it must not be zero".into())
}

/// Reads the name of a namespace or Service, which ends up in API paths.
pub fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    let legal = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-';
    if (1..=63).contains(&name.len()) && name.bytes().all(legal) && name.trim_matches('-') == name {
        Ok(name.to_owned())
    } else {
        Err(format!(
            "{text:?} is not a Kubernetes name: up to 63 lower-case letters, digits and -"
        ))
    }
}

/// Reads the name that a server's certificate must carry.
pub fn parse_server_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    match rustls::pki_types::ServerName::try_from(name.as_str()) {
        Ok(_) => Ok(name),
        Err(_) => Err("a server name is a DNS name or IP address, with no scheme or port".into()),
    }
}
