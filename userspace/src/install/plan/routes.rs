//! Turns the route flags and the config file into the chart's values. The certificates and keys
//! that the routes name are copied into the values too.

use std::path::Path;

use rustls::pki_types::PrivateKeyDer;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    config::{self, Config, ConfigError, Location, Sources},
    install::chart::Values,
    problem::Problem,
    progress::progress,
    route::TlsSettings,
    text_file,
    trust::pem::{self, PemError},
};

/// The largest certificate or key file that is read. The content goes into a ConfigMap or a Secret,
/// which holds at most 1 MiB.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// The config file's two lists, with each entry as it was written.
#[derive(Default, Deserialize)]
struct RawConfig {
    routes: Option<Vec<Value>>,
    discover: Option<Vec<Value>>,
}

/// Appends the routes of `sources` to those in `values`. Returns the combined configuration.
pub fn add_routes(sources: &Sources, values: &mut Values) -> Result<Config, ConfigError> {
    let content = sources.read()?;
    let config = sources.combine(&content)?;
    // The daemon gets a regenerated file rather than the original, and so would not repeat these
    // warnings.
    for warning in &config.warnings {
        progress(format_args!("warning: {warning}"));
    }

    let mut routes = Vec::new();
    for route in &sources.flags.routes {
        if let Location::Url(host) = &route.registry.location {
            routes.push(json!({ "port": route.port, "upstream": host.to_string() }));
        }
    }
    let flag_namespaces = sources.flags.discover.iter();
    let mut discover: Vec<_> = flag_namespaces
        .map(|entry| json!({ "namespace": entry.namespace }))
        .collect();
    for raw in config::parse_yaml::<RawConfig>(Path::new("--config"), &content)? {
        routes.extend(raw.routes.into_iter().flatten());
        discover.extend(raw.discover.into_iter().flatten());
    }

    for (entry, route) in routes.iter_mut().zip(&config.routes) {
        embed_tls(entry, route.registry.tls.as_ref(), values)?;
        if let Some(realm) = &route.realm {
            embed_tls(&mut entry["realm"], realm.tls.as_ref(), values)?;
        }
    }
    for (entry, parsed) in discover.iter_mut().zip(&config.discover) {
        embed_tls(entry, parsed.tls.as_ref(), values)?;
    }
    append(values, "routes", routes);
    append(values, "discover", discover);
    config_of(values)
}

/// Adds a `discover` entry for the namespace, unless `values` has one. Returns the combined
/// configuration.
pub fn add_discovery(namespace: &str, values: &mut Values) -> Result<Config, ConfigError> {
    let discovered = config_of(values)?.discover;
    if !discovered.iter().any(|entry| entry.namespace == namespace) {
        append(values, "discover", vec![json!({ "namespace": namespace })]);
    }
    config_of(values)
}

fn append(values: &mut Values, list: &str, more: Vec<Value>) {
    let given = values.get(list).as_array().cloned().unwrap_or_default();
    values.set(list, [given, more].concat());
}

/// Parses and validates the routes in `values`, as the daemon will.
fn config_of(values: &Values) -> Result<Config, ConfigError> {
    let file = json!({ "routes": values.get("routes"), "discover": values.get("discover") });
    let sources = Sources {
        file: Some("the routes".into()),
        ..Sources::default()
    };
    sources.combine(file.to_string().as_bytes())
}

/// Rewrites an entry's `tls` to name files that the chart mounts beside the config file, and adds
/// those files to `values`. Only the needed PEM blocks are copied, so a key that shares a file with
/// a CA never reaches the ConfigMap.
fn embed_tls(
    entry: &mut Value,
    tls: Option<&TlsSettings>,
    values: &mut Values,
) -> Result<(), ConfigError> {
    let Some(tls) = tls else { return Ok(()) };
    let mut keys = json!({});
    if let Some(name) = &tls.server_name {
        keys["serverName"] = name.as_str().into();
    }
    if let Some(ca) = &tls.files.ca {
        keys["caFile"] = add_file(values, "files", "ca-N.crt", &read_pem(ca, certificates)?).into();
    }
    if let Some((certificate, key)) = &tls.files.identity {
        keys["certFile"] = add_file(
            values,
            "secretFiles",
            "tls-N.crt",
            &read_pem(certificate, certificates)?,
        )
        .into();
        keys["keyFile"] = add_file(
            values,
            "secretFiles",
            "tls-N.key",
            &read_pem(key, private_key)?,
        )
        .into();
    }
    entry["tls"] = keys;
    Ok(())
}

/// Adds `content` to the chart's `trust.<list>`, and returns its file name. The name is `pattern`
/// with `N` replaced by the lowest number that is unused or already has this content.
fn add_file(values: &mut Values, list: &str, pattern: &str, content: &str) -> String {
    let files = values
        .get(&format!("trust.{list}"))
        .as_object()
        .cloned()
        .unwrap_or_default();
    let names = (1..=files.len() + 1).map(|number| pattern.replace('N', &number.to_string()));
    let mut names = names.filter(|name| files.get(name).is_none_or(|known| known == content));
    let name = names.next().unwrap_or_default();
    values.merge(json!({ "trust": { list: { &name: content } } }));
    name
}

/// Reads a file, and returns the PEM blocks that `to_pem` extracts from it.
fn read_pem(
    path: &Path,
    to_pem: fn(&[u8]) -> Result<String, PemError>,
) -> Result<String, ConfigError> {
    let content = text_file::read_limited(path, MAX_FILE_SIZE)
        .map_err(|error| ConfigError::new(path.display(), format!("cannot read it: {error}")))?;
    to_pem(&content).map_err(|error| ConfigError::new(path.display(), Problem::from(error)))
}

fn certificates(file: &[u8]) -> Result<String, PemError> {
    Ok(pem::certificates(file)?
        .iter()
        .map(|der| pem::encode(der))
        .collect())
}

fn private_key(file: &[u8]) -> Result<String, PemError> {
    let key = pem::private_key(file)?;
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    Ok(pem::encode_as(label, key.secret_der()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_file_travels_with_its_files_and_a_key_only_in_the_secret() {
        let folder = tempfile::tempdir().unwrap();
        let pair = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
        let (certificate, key) = (pair.cert.pem(), pair.signing_key.serialize_pem());
        std::fs::write(
            folder.path().join("both.pem"),
            format!("{key}{certificate}"),
        )
        .unwrap();
        let yaml = "routes:\n- {port: '1', upstream: 'https://a', allowPush: yes, tls: {caFile: both.pem}}\n\
                    - {port: 2, upstream: 'https://a', tls: {caFile: both.pem, certFile: both.pem, keyFile: both.pem}}\n\
                    discover:\n- namespace: b\n  tls:\n";
        std::fs::write(folder.path().join("c.yaml"), yaml).unwrap();
        let sources = Sources {
            file: Some(folder.path().join("c.yaml")),
            ..Sources::default()
        };
        let mut values = Values::default();
        values.set("discover", json!([{ "namespace": "from-values" }]));
        let config = add_routes(&sources, &mut values).unwrap();

        assert_eq!(
            values.get("trust.files"),
            &json!({ "ca-1.crt": certificate })
        );
        assert_eq!(
            values.get("trust.secretFiles"),
            &json!({ "tls-1.crt": certificate, "tls-1.key": key })
        );
        let ca_files: Vec<_> = config
            .tls_settings()
            .map(|(_, tls)| tls.files.ca.clone())
            .collect();
        assert_eq!(
            ca_files,
            [Some("ca-1.crt".into()), Some("ca-1.crt".into()), None]
        );
        assert!(config.routes[0].policy.allow_push && config.discover.len() == 2);
    }
}
