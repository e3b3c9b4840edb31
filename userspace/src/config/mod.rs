//! The configuration, from flags and the YAML file, validated.

mod error;
mod file;
mod model;
#[cfg(test)]
mod tests;
mod values;
mod yaml;

use std::path::{Path, PathBuf};

pub use error::ConfigError;
pub use model::{Config, DiscoverConfig, Location, RouteConfig, ServiceRef, Target};
pub use values::{parse_duration, parse_name, parse_port, parse_server_name, parse_timeout};
pub use yaml::parse_yaml;

use crate::{problem::Problem, route::Policy, text_file};

/// Four times what a ConfigMap holds.
const MAX_FILE_SIZE: u64 = 4 << 20;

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
        text_file::read_limited(path, MAX_FILE_SIZE)
            .map_err(|error| ConfigError::new(path.display(), format!("cannot read it: {error}")))
    }

    /// Adds a file with this content to the flags, and checks the whole.
    pub fn combine(&self, content: &[u8]) -> Result<Config, ConfigError> {
        let path = self.file.as_deref().unwrap_or(Path::new("config"));
        let from_file = file::parse(path, content, &self.defaults)?;
        let mut config = self.flags.clone();
        config.is_file_empty = self.file.is_some() && from_file.is_none();
        let from_file = from_file.unwrap_or_default();
        config.routes.extend(from_file.routes);
        config.discover.extend(from_file.discover);
        config.warnings = from_file.warnings;
        if config.is_file_empty {
            let cause = format!("{}: it is empty", path.display());
            config
                .warnings
                .push(Problem::new(cause, "for no routes, write `routes: []`"));
        }
        config.validate(self.node_trust)?;
        Ok(config)
    }
}
