//! Packs the static binary into immutable ConfigMaps, for the launcher in `deploy/launcher`.

use std::{fs, io::Read, path::Path};

use anyhow::{Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::DeflateEncoder};
use serde_json::{Value, json};

use super::{cluster::word, detect::Facts, pods};
use crate::{config::ConfigError, text};

/// A ConfigMap holds 1 MiB.
const CHUNK: usize = 768 << 10;

/// `cargo xtask dist` appends the launcher, its length in eight little-endian bytes, and this.
const LAUNCHER_MARK: &[u8] = b"towline-launcher";

pub struct Payload {
    pub sha256: String,
    /// Each ConfigMap's name and `binaryData`.
    pub parts: Vec<(String, Value)>,
}

impl Payload {
    pub fn pack(given: Option<&Path>, facts: &Facts) -> Result<Self> {
        let name = given.map_or_else(
            || "this binary".to_owned(),
            |path| path.display().to_string(),
        );
        let unfit = |problem: &str| {
            ConfigError::new(
                "--airgap",
                format!(
                    "{name} {problem}; pass --binary with a static build from `cargo xtask dist` for the nodes' architecture"
                ),
            )
        };
        let file = fs::read(given.unwrap_or(Path::new("/proc/self/exe")))
            .map_err(|error| unfit(&format!("cannot be read ({error})")))?;
        let architecture = static_architecture(&file).map_err(unfit)?;
        let (binary, launcher) = split(&file).ok_or_else(|| unfit("carries no launcher"))?;
        for node in &facts.nodes {
            let other = word(&node["status"]["nodeInfo"]["architecture"]);
            if !other.is_empty() && other != architecture {
                let mixed =
                    "--airgap serves one architecture, so a mixed cluster needs the image archives";
                bail!(unfit(&format!(
                    "is for {architecture}, but the node {} is {other} ({mixed})",
                    pods::name(node)
                )));
            }
        }

        let mut packed = Vec::new();
        DeflateEncoder::new(binary, Compression::default()).read_to_end(&mut packed)?;
        let chunks = packed
            .chunks(CHUNK)
            .enumerate()
            .map(|(number, chunk)| (format!("chunk-{number:03}-{}", text::sha256(chunk)), chunk));
        let files = std::iter::once(("launcher".to_owned(), launcher)).chain(chunks);
        let data: Vec<_> = files
            .map(|(name, content)| json!({ name: BASE64_STANDARD.encode(content) }))
            .collect();
        Ok(Self {
            sha256: text::sha256(binary),
            parts: name_parts(&text::sha256(&file), &data, &facts.config_maps),
        })
    }
}

/// Kubelets cache an immutable ConfigMap by its name, so a damaged payload is replaced under new
/// names. An intact one is used again.
fn name_parts(sha256: &str, data: &[Value], existing: &[Value]) -> Vec<(String, Value)> {
    let edition = |edition: usize| -> Vec<_> {
        let name = |number| format!("towline-payload-{sha256:.12}-{edition}-{number}");
        data.iter()
            .enumerate()
            .map(|(number, data)| (name(number), data.clone()))
            .collect()
    };
    let found = |name: &str| existing.iter().find(|map| pods::name(map) == name);
    let intact = |parts: &Vec<(String, Value)>| {
        parts
            .iter()
            .all(|(name, data)| found(name).is_none_or(|map| map["binaryData"] == *data))
    };
    let editions = (0..=existing.len()).map(edition).filter(intact);
    editions
        .min_by_key(|parts| {
            parts
                .iter()
                .filter(|(name, _)| found(name).is_none())
                .count()
        })
        .unwrap_or_default()
}

/// The program and its launcher.
fn split(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, len) = file.strip_suffix(LAUNCHER_MARK)?.split_last_chunk()?;
    rest.split_at_checked(
        rest.len()
            .checked_sub(u64::from_le_bytes(*len).try_into().ok()?)?,
    )
}

/// The architecture of a static ELF program, as Kubernetes calls it.
fn static_architecture(elf: &[u8]) -> Result<&'static str, &'static str> {
    const INTERPRETER: usize = 3;
    let unknown = "is not a 64-bit Linux program";
    let number = |at: usize, len: usize| {
        let bytes = elf
            .get(at..)
            .and_then(|rest| rest.get(..len))
            .ok_or(unknown)?
            .iter();
        let push = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
        Ok::<_, &str>(if elf[5] == 2 {
            bytes.fold(0, push)
        } else {
            bytes.rfold(0, push)
        })
    };
    if !elf.starts_with(b"\x7fELF\x02") {
        return Err(unknown);
    }
    let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    for entry in 0..entries {
        if number(table.saturating_add(entry * entry_size), 4)? == INTERPRETER {
            return Err("is linked dynamically, and a borrowed image has no C library");
        }
    }
    let known = [
        (62, "amd64"),
        (183, "arm64"),
        (21, "ppc64le"),
        (22, "s390x"),
        (243, "riscv64"),
    ];
    let machine = number(18, 2)?;
    known
        .iter()
        .find(|(code, _)| *code == machine)
        .map(|(_, name)| *name)
        .ok_or(unknown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_static_program_for_the_nodes_architecture_is_packed() {
        let mut elf = [
            &b"\x7fELF\x02\x01"[..],
            &[0; 58],
            b"L",
            &1_u64.to_le_bytes(),
            LAUNCHER_MARK,
        ]
        .concat();
        elf[18] = 183;
        let pack = |content: &[u8], architecture| {
            let file = tempfile::NamedTempFile::new().unwrap();
            fs::write(&file, content).unwrap();
            let nodes = vec![json!({ "status": { "nodeInfo": { "architecture": architecture } } })];
            Payload::pack(
                Some(file.path()),
                &Facts {
                    nodes,
                    ..Facts::default()
                },
            )
            .map_err(|error| error.to_string())
        };
        assert_eq!(
            pack(&elf, "arm64").unwrap().parts[0].1,
            json!({ "launcher": "TA==" })
        );
        assert!(pack(&elf, "amd64").err().unwrap().contains("is for arm64"));
        assert!((0..elf.len()).all(|len| {
            pack(&elf[..len], "arm64")
                .err()
                .unwrap()
                .contains("--binary")
        }));
        assert!(
            pack(&fs::read("/bin/sh").unwrap(), "")
                .err()
                .unwrap()
                .contains("linked dynamically")
        );
    }

    #[test]
    fn a_damaged_payload_gets_new_names_and_keeps_them() {
        let stored = |edition: u8, data: u8| json!({ "metadata": { "name": format!("towline-payload-x-{edition}-0") }, "binaryData": data });
        let name = |existing: &[Value]| name_parts("x", &[7.into()], existing)[0].0.clone();
        assert_eq!(name(&[stored(0, 7)]), "towline-payload-x-0-0");
        assert_eq!(name(&[stored(0, 9)]), "towline-payload-x-1-0");
        assert_eq!(name(&[stored(1, 7)]), "towline-payload-x-1-0");
    }
}
