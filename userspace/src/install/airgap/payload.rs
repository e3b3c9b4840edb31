//! Packs a static binary into immutable ConfigMaps, for the launcher in `deploy/launcher`.

use std::{collections::BTreeMap, io::Read};

use flate2::{Compression, read::DeflateEncoder};
use k8s_openapi::{ByteString, api::core::v1::ConfigMap};
use kube::ResourceExt;

use super::binaries::Binary;
use crate::hash;

/// A ConfigMap holds 1 MiB.
const CHUNK: usize = 768 << 10;

/// A ConfigMap's `binaryData`.
type Files = BTreeMap<String, ByteString>;

pub struct Payload {
    pub architecture: &'static str,
    pub sha256: String,
    /// Each ConfigMap's name and content.
    pub parts: Vec<(String, Files)>,
}

impl Payload {
    /// `existing` are the ConfigMaps of earlier installs.
    pub fn pack(binary: &Binary, existing: &[ConfigMap]) -> std::io::Result<Self> {
        let mut packed = Vec::new();
        DeflateEncoder::new(&binary.program[..], Compression::default())
            .read_to_end(&mut packed)?;
        let file = |name: String, content: &[u8]| Files::from([(name, ByteString(content.into()))]);
        let mut contents = vec![file("launcher".into(), &binary.launcher)];
        for (number, chunk) in packed.chunks(CHUNK).enumerate() {
            contents.push(file(
                format!("chunk-{number:03}-{}", hash::sha256(chunk)),
                chunk,
            ));
        }
        let release = hash::sha256(&[&binary.program[..], &binary.launcher].concat());
        Ok(Self {
            architecture: binary.architecture,
            sha256: hash::sha256(&binary.program),
            parts: name_parts(&release, &contents, existing),
        })
    }
}

/// Kubelets cache an immutable ConfigMap by its name, so a damaged payload is replaced under new
/// names. An intact one is used again.
fn name_parts(release: &str, contents: &[Files], existing: &[ConfigMap]) -> Vec<(String, Files)> {
    let edition = |edition: usize| -> Vec<_> {
        let name = |number| format!("towline-payload-{release:.12}-{edition}-{number}");
        (0..contents.len()).map(name).collect()
    };
    let find = |name: &String| existing.iter().find(|map| map.name_any() == *name);
    let is_intact = |names: &Vec<String>| {
        let mut parts = names.iter().zip(contents);
        parts.all(|(name, files)| {
            find(name).is_none_or(|map| map.binary_data.as_ref() == Some(files))
        })
    };
    let missing = |names: &Vec<String>| names.iter().filter(|name| find(name).is_none()).count();
    let best = (0..=existing.len())
        .map(edition)
        .filter(is_intact)
        .min_by_key(missing);
    best.into_iter()
        .flatten()
        .zip(contents.iter().cloned())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_payload_gets_new_names_and_keeps_them() {
        let files = |byte| Files::from([("chunk".into(), ByteString(vec![byte]))]);
        let name = |edition: u8, byte| {
            let mut stored = ConfigMap {
                binary_data: Some(files(byte)),
                ..ConfigMap::default()
            };
            stored.metadata.name = Some(format!("towline-payload-x-{edition}-0"));
            name_parts("x", &[files(7)], &[stored]).remove(0).0
        };
        assert_eq!(name(0, 7), "towline-payload-x-0-0");
        assert_eq!(name(0, 9), "towline-payload-x-1-0");
        assert_eq!(name(1, 7), "towline-payload-x-1-0");
    }
}
