//! A binary's software bill of materials, in CycloneDX. cargo-cyclonedx writes one for each package of the
//! workspace. This joins those of the program, its launcher and its eBPF object, and adds the C libraries.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::PathBuf,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::{
    cmd::{Run, cargo},
    sha256, static_build, tools,
};

use super::{binary::Binary, c_libraries};

/// The packages that a binary is made of. The first carries the others.
const PARTS: [&str; 3] = ["towline", "towline-launcher", "towline-ebpf"];

/// The folder of each crate's source, by its name and version.
pub type Crates = BTreeMap<(String, String), PathBuf>;

/// The crates that are compiled into `binary`. `cargo metadata` alone, and so cargo-cyclonedx, would also name
/// optional ones that are not.
pub fn crates_in(binary: &Binary) -> Result<Crates> {
    let mut tree = String::new();
    for part in PARTS {
        let arguments = "tree --locked --edges normal --prefix none --target";
        let mut command = cargo(&format!("{arguments} {} --package {part}", binary.target));
        if part == PARTS[0] {
            command.words(binary.variant.cargo_arguments());
        }
        tree += &command.run()?;
    }
    let is_built = |(name, version): &(String, String)| {
        let words = [name.clone(), format!("v{version}")];
        tree.lines().any(|line| line.split(' ').take(2).eq(&words))
    };
    let crates = packages(binary)?.into_iter().map(|package| {
        let manifest = PathBuf::from(text(&package["manifest_path"]));
        (identity(&package), manifest.with_file_name(""))
    });
    Ok(crates.filter(|(identity, _)| is_built(identity)).collect())
}

pub fn describe(binary: &Binary, crates: &Crates) -> Result<Value> {
    let parts = generate(binary)?;
    let mut components = BTreeMap::new();
    let mut graph: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for part in &parts {
        let all = list(&part["components"]).chain([&part["metadata"]["component"]]);
        for component in all.filter(|component| crates.contains_key(&identity(component))) {
            components.insert(text(&component["bom-ref"]), component.clone());
        }
        for node in list(&part["dependencies"]) {
            let edges = graph.entry(text(&node["ref"])).or_default();
            edges.extend(list(&node["dependsOn"]).map(text));
        }
    }

    let reference = |name: &str| {
        let found = components.iter().find(|(_, found)| found["name"] == name);
        found
            .map(|(reference, _)| reference.clone())
            .with_context(|| format!("the SBOM lacks {name}"))
    };
    let root = reference(PARTS[0])?;
    for part in &PARTS[1..] {
        graph
            .entry(root.clone())
            .or_default()
            .insert(reference(part)?);
    }
    let aws_lc = c_libraries::aws_lc_crate(binary.variant);
    let aws_lc = crates.iter().find(|((name, _), _)| name == aws_lc);
    let mut libraries = Vec::new();
    for library in c_libraries::of(binary, aws_lc.context("AWS-LC is not built")?.1)? {
        let own = text(&library.component["bom-ref"]);
        graph
            .entry(reference(library.user)?)
            .or_default()
            .insert(own.clone());
        libraries.push((own, library.component));
    }
    components.extend(libraries);

    let dependencies = components.keys().map(|reference| {
        let edges = graph.get(reference).into_iter().flatten();
        let edges: Vec<_> = edges.filter(|to| components.contains_key(*to)).collect();
        json!({ "ref": reference, "dependsOn": edges })
    });
    let mut sbom = parts[0].clone();
    sbom["dependencies"] = dependencies.collect();
    let subject = &mut sbom["metadata"]["component"];
    subject["version"] = binary.variant.version().into();
    subject["hashes"] = json!([{ "alg": "SHA-256", "content": sha256(&binary.content) }]);
    subject["properties"] = json!([{ "name": "towline:commit", "value": static_build::commit() }]);
    components.remove(&root);
    sbom["components"] = components.into_values().collect();
    Ok(sbom)
}

/// Runs cargo-cyclonedx, and returns its document for each of [`PARTS`].
fn generate(binary: &Binary) -> Result<Vec<Value>> {
    let mut command = cargo("cyclonedx --format json --spec-version 1.5 --no-build-deps");
    tools::search_first(
        &mut command,
        &tools::cargo_installed("cargo-cyclonedx", "0.5.10")?,
    )?;
    command
        .words(&format!(
            "--override-filename sbom --target {}",
            binary.target
        ))
        .words(binary.variant.cargo_arguments())
        // With a fixed time it also leaves out the random serial number.
        .env("SOURCE_DATE_EPOCH", "0")
        .run()?;

    // It writes beside each manifest, and names the workspace's packages by their whole paths.
    let root = xtask::root().display().to_string();
    let mut documents = BTreeMap::new();
    for package in packages(binary)?
        .iter()
        .filter(|package| package["source"].is_null())
    {
        let file = PathBuf::from(text(&package["manifest_path"])).with_file_name("sbom.json");
        let id = text(&package["id"]);
        let folder = file
            .parent()
            .and_then(|folder| folder.strip_prefix(&root).ok());
        let folder = folder.context("a package lies outside the workspace")?;
        let url = id.split_once('#').map_or("", |(url, _)| url);
        let workspace = url.trim_end_matches(&*folder.to_string_lossy());
        let document = fs::read_to_string(&file)?.replace(workspace, "path+file:///");
        documents.insert(text(&package["name"]), serde_json::from_str(&document)?);
        fs::remove_file(file)?;
    }
    let take = |part: &&str| {
        documents
            .remove(*part)
            .with_context(|| format!("no SBOM for {part}"))
    };
    PARTS.iter().map(take).collect()
}

/// The packages that Cargo knows of, for this binary's target and features.
fn packages(binary: &Binary) -> Result<Vec<Value>> {
    let metadata = cargo("metadata --locked --format-version 1 --filter-platform")
        .arg(&binary.target)
        .words(binary.variant.cargo_arguments())
        .run()?;
    let mut metadata: Value = serde_json::from_str(&metadata)?;
    Ok(serde_json::from_value(metadata["packages"].take())?)
}

/// The name and version of a package or a component.
fn identity(package: &Value) -> (String, String) {
    (text(&package["name"]), text(&package["version"]))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
