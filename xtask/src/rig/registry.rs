//! Distribution, the reference registry.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Net, Pair, Process, clients, scratch};
use crate::{cmd, cmd::Run, oci::Image};

/// The configuration of a registry. Several replicas may be started from it.
#[derive(Clone)]
pub struct Registry {
    pub storage: PathBuf,
    pub config: Value,
}

impl Registry {
    pub fn new() -> Result<Self> {
        let storage = scratch::folder("storage")?;
        let config = json!({
            "version": "0.1",
            "log": { "level": "error" },
            "storage": { "filesystem": { "rootdirectory": storage } },
        });
        Ok(Self { storage, config })
    }

    #[must_use]
    pub fn tls(mut self, pair: &Pair) -> Self {
        self.config["http"]["tls"] = json!({ "certificate": pair.cert, "key": pair.key });
        self
    }

    pub fn start(&self, net: &Net, address: &str) -> Result<Process> {
        let mut config = self.config.clone();
        config["http"]["addr"] = address.into();
        let file = scratch::file("registry.yml", config.to_string())?;
        net.run(|| Process::serve(&mut cmd!("docker-registry", "serve", file), address))
    }

    /// Stores images, each under a name like `app:1`, by way of a replica that lives just for that.
    pub fn store(&self, images: &[(&str, &Image)]) -> Result<()> {
        let config = json!({ "version": "0.1", "log": self.config["log"], "storage": self.config["storage"] });
        let net = Net::new()?;
        let _open = Self {
            storage: self.storage.clone(),
            config,
        }
        .start(&net, "127.0.0.1:5000")?;
        net.run(|| {
            images.iter().try_for_each(|(name, image)| {
                clients::push(image, &format!("127.0.0.1:5000/{name}"))
                    .run()
                    .map(drop)
            })
        })
    }

    /// Adds a login, and returns it as `user:password`. Checking it costs the registry little.
    pub fn require_password(&mut self) -> Result<&'static str> {
        self.require_password_at_cost("5")
    }

    /// The same at Zarf's bcrypt cost, which is 32 times the work for each request.
    pub fn require_password_as_zarf_does(&mut self) -> Result<&'static str> {
        self.require_password_at_cost("10")
    }

    fn require_password_at_cost(&mut self, cost: &str) -> Result<&'static str> {
        let file = scratch::file(
            "htpasswd",
            cmd!("htpasswd", "-nbBC", cost, "ann", "hunter2").run()?,
        )?;
        self.config["auth"] = json!({ "htpasswd": { "realm": "Registry", "path": file } });
        Ok("ann:hunter2")
    }
}
