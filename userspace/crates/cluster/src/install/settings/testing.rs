//! Makes requests from short descriptions, for tests.

use std::{fs, path::PathBuf};

use tempfile::TempDir;
use towline_base::{
    config::{ConfigError, DiscoverConfig, Location, RouteConfig, ServerSpec},
    route::{Policy, TlsSettings},
};

use super::request::InstallRequest;
use crate::install::chart::Assignment;

/// A folder with the key pairs `a.pem` and `b.pem`, and config and values files.
pub(crate) struct Files {
    folder: TempDir,
    pair_a: (String, String),
}

impl Files {
    pub(crate) fn new() -> Self {
        let pair = || {
            let issued = rcgen::generate_simple_self_signed(["a".into()]).unwrap();
            (issued.cert.pem(), issued.signing_key.serialize_pem())
        };
        let (files, b) = (
            Self {
                folder: tempfile::tempdir().unwrap(),
                pair_a: pair(),
            },
            pair(),
        );
        for (name, content) in [
            ("a.pem", &*format!("{}{}", files.pair_a.1, files.pair_a.0)),
            ("b.pem", &b.0),
            (
                "two-routes.yaml",
                "routes:\n- {port: '1', upstream: 'https://a', allowPush: yes, tls: {caFile: a.pem}}\n\
                 - {port: 2, upstream: 'https://a', tls: {caFile: a.pem, certFile: a.pem, keyFile: a.pem}}\n",
            ),
            (
                "bare-route.yaml",
                "routes: [{port: 1, upstream: 'https://a'}]",
            ),
            ("route-4.yaml", "routes: [{port: 4, upstream: 'http://a'}]"),
        ] {
            fs::write(files.path(name), content).unwrap();
        }
        files
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The certificate and the key in `a.pem`.
    pub(crate) fn pair_a(&self) -> &(String, String) {
        &self.pair_a
    }
}

/// Reads words like `route=1 ca=a.pem set=a=b`, which stand for the flags of those names. Every route
/// leads to `https://a`.
pub(crate) fn request(files: &Files, flags: &str) -> Result<InstallRequest, ConfigError> {
    let mut request = InstallRequest::default();
    for word in flags.split_whitespace() {
        let (routes, place) = (&mut request.routes, word.to_owned());
        match word.split_once('=').unwrap_or((word, "")) {
            ("preset", _) => request.is_for_zarf = true,
            ("airgap", _) => request.airgap = true,
            ("reset", _) => request.reset = true,
            ("image", image) => request.image = Some(image.into()),
            ("set", text) => request
                .assignments
                .extend(Assignment::parse_all(text).unwrap()),
            ("values", name) => request.read_values_file(&files.path(name))?,
            ("config", name) => {
                routes.file = Some(files.path(name));
                request.config_file = routes.read()?;
            }
            ("route", port) => routes.flags.routes.push(RouteConfig {
                place,
                port: port.parse().unwrap(),
                registry: ServerSpec {
                    location: Location::Url("https://a".parse().unwrap()),
                    tls: Some(TlsSettings::default()),
                },
                realm: None,
                policy: Policy::default(),
            }),
            ("ca", name) => {
                let tls = match routes.flags.routes.last_mut() {
                    Some(route) => &mut route.registry.tls,
                    None => &mut routes.flags.discover[0].tls,
                };
                tls.get_or_insert_default().files.ca = Some(files.path(name));
            }
            ("discover", name) => routes.flags.discover.push(DiscoverConfig {
                zarf_proxy: false,
                place,
                namespace: name.into(),
                tls: None,
                policy: Policy::default(),
            }),
            _ => panic!("{word} is no flag"),
        }
    }
    Ok(request)
}
