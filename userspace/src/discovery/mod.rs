//! From the configuration and Kubernetes to the routes that should exist.

pub mod api;
mod calls;
mod catalog;
mod choose;
mod objects;
mod resolve;
mod watch;

use std::{collections::BTreeMap, sync::Arc};

pub use catalog::{Catalog, DesiredRoute};
use tokio::sync::mpsc;
use watch::{Message, Watch};

use crate::config::Config;

/// How many of the API server's events may wait. The rest stay in its connections.
const QUEUE: usize = 256;

pub struct Discovery {
    pub catalog: Catalog,
    watches: BTreeMap<String, Watch>,
    sender: mpsc::Sender<Message>,
    events: mpsc::Receiver<Message>,
}

impl Discovery {
    /// Needs a runtime.
    pub fn start(config: Arc<Config>) -> Self {
        let (sender, events) = mpsc::channel(QUEUE);
        let mut discovery = Self {
            catalog: Catalog::default(),
            watches: BTreeMap::new(),
            sender,
            events,
        };
        discovery.configure(config);
        discovery
    }

    pub fn configure(&mut self, config: Arc<Config>) {
        let desired = config.namespaces();
        self.watches.retain(|name, _| desired.contains(name));
        for name in desired {
            let start = |name: &String| Watch::start(name, &self.sender);
            self.watches.entry(name).or_insert_with_key(start);
        }
        self.catalog.configure(config);
    }

    /// Waits for news from the API server, and enters it in the catalog. It can be cancelled
    /// without loss.
    pub async fn learn(&mut self) {
        let mut messages = Vec::new();
        self.events.recv_many(&mut messages, QUEUE).await;
        for (namespace, event) in messages {
            self.catalog.apply(&namespace, event);
        }
    }
}
