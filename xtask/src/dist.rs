//! `cargo xtask dist`: the static binary, its image, an SBOM and their checksums.

use std::{
    collections::BTreeSet,
    fmt::Write,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use serde_json::{Value, json};
use xtask::{
    cmd,
    cmd::{Run, cargo},
    oci::Builder,
    sha256,
};

/// The name under which the image archive imports, and the chart's default.
pub const IMAGE: &str = concat!("localhost/towline:", env!("CARGO_PKG_VERSION"));

/// Ends a binary that carries the launcher, after that and its length in eight little-endian bytes.
/// `towline install` looks for it.
const LAUNCHER_MARK: &[u8] = b"towline-launcher";

pub struct Dist {
    pub binary: PathBuf,
    pub archive: PathBuf,
}

pub fn build() -> Result<Dist> {
    let host = cmd!("rustc", "--print", "host-tuple")
        .run()?
        .trim()
        .to_owned();
    let mut binary = build_static(&host, "towline", "release")?;
    let launcher = build_static(&host, "towline-launcher", "launcher")?;
    ensure!(
        launcher.len() <= 1 << 20,
        "the launcher has {} bytes, which no ConfigMap holds",
        launcher.len()
    );
    binary.extend(
        [
            &launcher,
            &(launcher.len() as u64).to_le_bytes()[..],
            LAUNCHER_MARK,
        ]
        .concat(),
    );

    let folder = xtask::target_dir().join("dist");
    let _ = fs::remove_dir_all(&folder);
    let dist = Dist {
        binary: folder.join("towline"),
        archive: folder.join("towline-image.tar"),
    };
    let config = json!({ "Entrypoint": ["/towline"], "Cmd": ["run"], "User": "65532:65532", "Env": ["PATH=/"] });
    let image = Builder::new(&folder.join("layout"))?
        .files(&[("towline", &binary)], Compression::default())?
        .finish(IMAGE, &config)?;
    image.archive(&dist.archive)?;
    fs::remove_dir_all(image.folder)?;
    fs::write(&dist.binary, binary)?;
    fs::set_permissions(&dist.binary, fs::Permissions::from_mode(0o755))?;
    fs::write(
        folder.join("towline.cdx.json"),
        serde_json::to_string_pretty(&sbom(&host)?)?,
    )?;

    let mut sums = String::new();
    for name in ["towline", "towline-image.tar", "towline.cdx.json"] {
        writeln!(sums, "{}  {name}", sha256(&fs::read(folder.join(name))?))?;
    }
    fs::write(folder.join("SHA256SUMS"), &sums)?;
    eprintln!("wrote {}:\n{sums}", folder.display());
    Ok(dist)
}

/// With an explicit target, the flag spares build scripts and macros, which cannot be static.
fn build_static(target: &str, package: &str, profile: &str) -> Result<Vec<u8>> {
    cargo(&format!(
        "build --locked --target {target} --package {package} --profile {profile}"
    ))
    .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
    .show()?;
    Ok(fs::read(
        xtask::target_dir().join(Path::new(target).join(profile).join(package)),
    )?)
}

/// Every crate in the binary, the launcher and the eBPF object, in CycloneDX.
fn sbom(target: &str) -> Result<Value> {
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
