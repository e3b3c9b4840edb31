//! The software bill of materials.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::{
    cmd,
    cmd::{Run, cargo},
};

/// Every crate in the binary, the launcher and the eBPF object, in CycloneDX.
pub fn list(target: &str) -> Result<Value> {
    let tree = format!(
        "tree --locked --target {target} --edges normal --prefix none -p towline -p towline-launcher -p towline-ebpf"
    );
    let listing = cargo(&tree).args(["--format", "{p}|{l}|"]).run()?;
    let mut crates = BTreeSet::new();
    for line in listing.lines().filter(|line| !line.is_empty()) {
        let (name, rest) = line
            .split_once(" v")
            .context("unexpected output of cargo tree")?;
        crates.insert((name, rest.split([' ', '|']).next(), rest.split('|').nth(1)));
    }
    let component = |(name, version, license): (&str, Option<&str>, Option<&str>)| {
        let (version, license) = (
            version.unwrap_or(""),
            license.unwrap_or("").replace('/', " OR "),
        );
        let purl = format!("pkg:cargo/{name}@{}", version.replace('+', "%2B"));
        json!({ "type": "library", "name": name, "version": version, "purl": purl, "licenses": [{ "expression": license }] })
    };
    let mut components: Vec<_> = crates.into_iter().map(component).collect();
    if let Some(version) = cmd!("getconf", "GNU_LIBC_VERSION")
        .run()
        .unwrap_or_default()
        .trim()
        .strip_prefix("glibc ")
    {
        components.push(json!({ "type": "library", "name": "glibc", "version": version, "licenses": [{ "expression": "LGPL-2.1-or-later" }] }));
    }
    let subject =
        json!({ "type": "application", "name": "towline", "version": env!("CARGO_PKG_VERSION") });
    Ok(
        json!({ "bomFormat": "CycloneDX", "specVersion": "1.5", "version": 1, "metadata": { "component": subject }, "components": components }),
    )
}
