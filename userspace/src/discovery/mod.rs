//! From flags, the config file and Kubernetes to the routes that should exist.

pub mod api;
mod choose;
mod cluster;
mod resolve;
mod watch;

use std::{collections::BTreeMap, sync::Arc};

pub use resolve::Desired;
use tokio::sync::Notify;
use watch::Watch;

use crate::{
    config::{Config, ConfigError, Sources},
    problem::Problem,
    trust::{Trust, TrustStore},
};

/// A configuration whose trust files have all been read.
pub struct Checked {
    config: Config,
    /// Keeps them loaded, also for routes that do not exist yet.
    _trust: Vec<Trust>,
}

impl Checked {
    pub fn new(config: Config, store: &mut TrustStore) -> Result<Self, ConfigError> {
        let load = |(place, tls): (&str, &crate::route::TlsSettings)| {
            store
                .get(&tls.files)
                .map_err(|error| ConfigError::new(place, error))
        };
        let trust = config.tls_settings().map(load).collect::<Result<_, _>>()?;
        Ok(Self {
            config,
            _trust: trust,
        })
    }
}

pub struct Discovery {
    sources: Sources,
    checked: Checked,
    /// The config file at the previous poll, and whether that content has been dealt with.
    seen: (Result<Vec<u8>, ConfigError>, bool),
    broken: Option<ConfigError>,
    watches: BTreeMap<String, Watch>,
    changed: Arc<Notify>,
}

impl Discovery {
    /// Needs a runtime.
    pub fn start(sources: Sources, checked: Checked) -> Self {
        let (seen, watches) = ((Ok(Vec::new()), false), BTreeMap::new());
        let mut discovery = Self {
            sources,
            checked,
            seen,
            broken: None,
            watches,
            changed: Arc::default(),
        };
        discovery.sync_watches();
        discovery
    }

    /// Waits until [`Discovery::desired`] may have something new.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Whether some list has neither arrived nor failed yet.
    pub fn is_pending(&self) -> bool {
        self.watches
            .values()
            .map(Watch::state)
            .any(|state| state.services.is_pending() || state.slices.is_pending())
    }

    pub fn desired(&self) -> Desired {
        let states: Vec<_> = self
            .watches
            .iter()
            .map(|(name, watch)| (name.as_str(), watch.state()))
            .collect();
        let mut desired = resolve::resolve(
            &self.checked.config,
            states.iter().map(|(name, state)| (*name, &**state)),
        );
        desired
            .warnings
            .extend(self.checked.config.warnings.clone());
        if let Some(error) = &self.broken {
            let cause = format!("{error} (keeping the last good config)");
            desired
                .warnings
                .push(Problem::new(cause, "mend the file, no restart needed"));
        }
        desired
    }

    /// Takes up an edit of the config file. If there was one, says whether it was good.
    ///
    /// Content counts once two polls in a row have seen it, so a half-written file does not.
    pub fn poll_config(&mut self, store: &mut TrustStore) -> Option<bool> {
        let content = self.sources.read();
        if content != self.seen.0 {
            self.seen = (content, false);
            return None;
        } else if self.seen.1 {
            return None;
        }
        let config = content.and_then(|content| match &self.sources.file {
            Some(path) if content.is_empty() && self.checked.config != self.sources.flags => {
                Err(ConfigError::new(
                    path.display(),
                    "it is empty; to remove all routes, write `routes: []`",
                ))
            }
            _ => self.sources.combine(&content),
        });
        // A trust file that it names may yet appear, so that kind of failure is tried again.
        self.seen.1 = config.is_err();
        let checked = match config.and_then(|config| Checked::new(config, store)) {
            Ok(checked) => checked,
            Err(error) if self.broken.as_ref() == Some(&error) => return None,
            Err(error) => {
                self.broken = Some(error);
                self.changed.notify_one();
                return Some(false);
            }
        };
        self.seen.1 = true;
        if self.broken.take().is_none() && checked.config == self.checked.config {
            return None;
        }
        tracing::info!("reloaded the config file");
        self.checked = checked;
        self.sync_watches();
        Some(true)
    }

    fn sync_watches(&mut self) {
        let wanted = self.checked.config.namespaces();
        self.watches.retain(|name, _| wanted.contains(name));
        for name in wanted {
            self.watches
                .entry(name.clone())
                .or_insert_with(|| Watch::start(name, self.changed.clone()));
        }
        self.changed.notify_one();
    }
}
