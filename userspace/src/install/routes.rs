//! Turns route flags and a config file into the content of the ConfigMap.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};

use crate::{
    config::{Config, ConfigError, Location, Sources},
    problem::Problem,
    route::{Mode, TlsSettings},
    text,
    trust::pem,
};

pub struct Routes {
    pub config: Config,
    /// `config.yaml`, and the CA files that it names.
    pub files: BTreeMap<String, String>,
}

impl Routes {
    pub fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let content = sources.read()?;
        let config = sources.combine(&content)?;
        if config == Config::default() {
            return Err(ConfigError::new(
                "no routes",
                "give --preset, --route, --discover or --config",
            ));
        }
        if let Some((place, _)) = config
            .tls_settings()
            .find(|(_, tls)| tls.files.identity.is_some())
        {
            return Err(ConfigError::new(
                place,
                "a client certificate belongs in a Secret; use the chart's `trust.secrets`",
            ));
        }

        let invalid = |error: &dyn std::fmt::Display| ConfigError::new("--config", error);
        let documents: Vec<Value> = serde_saphyr::from_multiple(&text::decode(&content))
            .map_err(|_| invalid(&"it is not plain YAML"))?;
        let from_file = |list| {
            documents
                .iter()
                .flat_map(move |document| super::cluster::items(&document[list]))
                .cloned()
        };
        let flag_routes = sources.flags.routes.iter().filter_map(|route| {
            let Location::Url(origin) = &route.registry.location else {
                return None;
            };
            Some(json!({ "port": route.port, "upstream": origin.to_string() }))
        });
        let mut routes: Vec<_> = flag_routes.chain(from_file("routes")).collect();
        let flag_namespaces = sources
            .flags
            .discover
            .iter()
            .map(|entry| json!({ "namespace": entry.namespace }));
        let mut discover: Vec<_> = flag_namespaces.chain(from_file("discover")).collect();

        let mut files = BTreeMap::new();
        for (entry, route) in routes.iter_mut().zip(&config.routes) {
            embed(entry, route.registry.tls.as_ref(), &mut files)?;
            if let Some(realm) = &route.realm {
                embed(&mut entry["realm"], realm.tls.as_ref(), &mut files)?;
            }
        }
        for (entry, parsed) in discover.iter_mut().zip(&config.discover) {
            embed(entry, parsed.tls.as_ref(), &mut files)?;
        }
        let yaml = serde_saphyr::to_string(&json!({ "routes": routes, "discover": discover }))
            .map_err(|error| invalid(&error))?;
        files.insert("config.yaml".into(), yaml);
        Ok(Self { config, files })
    }

    pub fn has_direct(&self) -> bool {
        let routes = self.config.routes.iter().map(|route| &route.policy);
        routes
            .chain(self.config.discover.iter().map(|entry| &entry.policy))
            .any(|policy| policy.mode == Mode::Direct)
    }
}

/// Writes an entry's `tls`, with its CA as one of `files`. Only certificates are copied: a key that
/// shares their file stays behind.
fn embed(
    entry: &mut Value,
    tls: Option<&TlsSettings>,
    files: &mut BTreeMap<String, String>,
) -> Result<(), ConfigError> {
    let Some(tls) = tls else { return Ok(()) };
    entry["tls"] = json!({});
    if let Some(name) = &tls.server_name {
        entry["tls"]["serverName"] = name.as_str().into();
    }
    if let Some(path) = &tls.files.ca {
        let bundle =
            read_bundle(path).map_err(|problem| ConfigError::new(path.display(), problem))?;
        let name = files
            .iter()
            .find(|(_, known)| **known == bundle)
            .map_or_else(
                || format!("ca-{}.crt", files.len() + 1),
                |(name, _)| name.clone(),
            );
        entry["tls"]["caFile"] = name.as_str().into();
        files.insert(name, bundle);
    }
    Ok(())
}

fn read_bundle(path: &Path) -> Result<String, String> {
    let content =
        text::read_limited(path, 1 << 20).map_err(|error| format!("cannot read it: {error}"))?;
    Ok(pem::certificates(&content)
        .map_err(|error| Problem::from(error).to_string())?
        .iter()
        .map(|der| pem::encode(der))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_file_travels_with_its_ca_and_without_a_key() {
        let (folder, pair) = (
            tempfile::tempdir().unwrap(),
            rcgen::generate_simple_self_signed(["a".into()]).unwrap(),
        );
        let yaml = "routes: [{port: '1', upstream: 'https://a', allowPush: yes, tls: {caFile: both.pem}}]\ndiscover:\n- namespace: b\n  tls:\n";
        std::fs::write(
            folder.path().join("both.pem"),
            pair.signing_key.serialize_pem() + &pair.cert.pem(),
        )
        .unwrap();
        std::fs::write(folder.path().join("c.yaml"), yaml).unwrap();
        let Routes { files, .. } = Routes::read(&Sources {
            file: Some(folder.path().join("c.yaml")),
            ..Sources::default()
        })
        .unwrap();

        assert_eq!(files["ca-1.crt"], pair.cert.pem());
        let config = Sources::default()
            .combine(files["config.yaml"].as_bytes())
            .unwrap();
        let ca_files: Vec<_> = config
            .tls_settings()
            .map(|(_, tls)| tls.files.ca.clone())
            .collect();
        assert_eq!(
            (ca_files, config.routes[0].policy.allow_push),
            (vec![Some("ca-1.crt".into()), None], true)
        );
    }
}
