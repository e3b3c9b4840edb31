//! What the administrator supplies in files: read at the start, and again when it changes.

use std::{sync::Arc, time::Duration};

use super::file_thread::FileWork;
use crate::{
    config::{Config, ConfigError, Location, Sources, Target},
    metrics::Metrics,
    problem::Problem,
    route::{Backend, Scheme, TrustFiles},
    trust::{TrustSet, TrustStore},
    upstream::{Egress, Network},
};

/// A configuration whose trust files have all been read.
pub struct Checked {
    pub config: Arc<Config>,
    pub trust: TrustSet,
}

impl Checked {
    fn new(config: Config, store: &mut TrustStore) -> Result<Self, ConfigError> {
        let system_roots = TrustFiles::default();
        let named = config
            .tls_settings()
            .map(|(place, tls)| (place, &tls.files));
        let mut trust = TrustSet::default();
        for (place, files) in named.chain([("the system roots", &system_roots)]) {
            trust
                .load(files, store)
                .map_err(|error| ConfigError::new(place, error))?;
        }
        Ok(Self {
            config: Arc::new(config),
            trust,
        })
    }
}

/// Everything that the administrator supplied, read and found usable.
pub struct Inputs {
    pub checked: Checked,
    pub store: TrustStore,
    pub network: Arc<Network>,
}

impl Inputs {
    pub fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let config = sources.load()?;
        let network = Arc::new(Network::new(Egress::from_environment()));
        let mut store = TrustStore::new();
        check_environment(&config, &network, &store)?;
        let checked = Checked::new(config, &mut store)?;
        Ok(Self {
            checked,
            store,
            network,
        })
    }
}

/// A variable that cannot be used is an error only if a route's own server depends on it.
fn check_environment(
    config: &Config,
    network: &Network,
    trust: &TrustStore,
) -> Result<(), ConfigError> {
    for route in &config.routes {
        for Target { location, tls } in route.targets() {
            let Location::Url(host) = location else {
                continue;
            };
            let refuse = |problem: &Problem| ConfigError::new(&route.place, problem);
            let backend = Backend::at(host.clone(), tls.clone().unwrap_or_default());
            let proxy = network.proxy_for(&backend, &route.policy.proxy);
            proxy.map_err(|problem| refuse(&problem))?;
            let needs_roots = host.origin.scheme == Scheme::Https && backend.tls.files.ca.is_none();
            if let Some(problem) = trust.lacks_system_roots().filter(|_| needs_roots) {
                return Err(refuse(&problem.clone().prefixed("SSL_CERT_FILE:")));
            }
        }
    }
    Ok(())
}

/// Follows the config file and the trust files.
pub struct Reloader {
    sources: Sources,
    /// The last good one.
    config: Arc<Config>,
    store: TrustStore,
    metrics: Arc<Metrics>,
    /// The config file at the previous step.
    content: Result<Vec<u8>, ConfigError>,
    is_content_dealt_with: bool,
    /// Why that content is not in use.
    broken: Option<ConfigError>,
}

/// Asks for the files to be taken as they are now.
pub struct ReloadNow;

pub struct Reloaded {
    /// The configuration, if it has changed.
    pub checked: Option<Checked>,
    pub warnings: Vec<Problem>,
}

impl Reloader {
    pub fn new(
        sources: Sources,
        config: Arc<Config>,
        store: TrustStore,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            sources,
            config,
            store,
            metrics,
            content: Ok(Vec::new()),
            is_content_dealt_with: false,
            broken: None,
        }
    }

    /// Content counts once two steps in a row have seen it, so a half-written file does not.
    fn poll_config(&mut self, is_urgent: bool) -> Option<Checked> {
        let content = self.sources.read();
        let has_changed = content != self.content;
        if has_changed {
            (self.content, self.is_content_dealt_with) = (content, false);
        }
        if !is_urgent && (has_changed || self.is_content_dealt_with) {
            return None;
        }
        let config = self.parse();
        // A trust file that it names may yet appear, so that kind of failure is tried again.
        self.is_content_dealt_with = config.is_err();
        let checked = match config.and_then(|config| Checked::new(config, &mut self.store)) {
            Ok(checked) => checked,
            Err(error) => {
                if self.broken.replace(error.clone()) != Some(error) {
                    self.metrics.count_reload("config", false);
                }
                return None;
            }
        };
        self.is_content_dealt_with = true;
        if self.broken.take().is_none() && checked.config == self.config && !is_urgent {
            return None;
        }
        tracing::info!("reloaded the config file");
        self.metrics.count_reload("config", true);
        self.config = checked.config.clone();
        Some(checked)
    }

    fn parse(&self) -> Result<Config, ConfigError> {
        let config = self
            .sources
            .combine(self.content.as_ref().map_err(Clone::clone)?)?;
        match &self.sources.file {
            Some(path) if config.is_file_empty && !self.config.is_file_empty => {
                Err(ConfigError::new(
                    path.display(),
                    "it is empty; to remove all routes, write `routes: []`",
                ))
            }
            _ => Ok(config),
        }
    }
}

impl FileWork for Reloader {
    type Order = ReloadNow;
    type Report = Reloaded;

    const NAME: &str = "reload";
    const ACTIVITY: &str = "reading the config file and the trust files";
    const INTERVAL: Duration = Duration::from_millis(500);

    fn step(&mut self, orders: Vec<ReloadNow>) -> Reloaded {
        let is_urgent = !orders.is_empty();
        if is_urgent {
            self.store.hasten();
        }
        for is_good in self.store.refresh() {
            self.metrics.count_reload("trust", is_good);
        }
        let checked = self.poll_config(is_urgent && self.sources.file.is_some());
        let mut warnings = self.store.warnings();
        warnings.extend(self.broken.iter().map(|error| {
            let cause = format!("{error} (keeping the last good config)");
            Problem::new(cause, "mend the file, no restart needed")
        }));
        Reloaded { checked, warnings }
    }
}
