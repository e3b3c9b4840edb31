//! `cargo xtask dist`: the static binaries, their image, a Zarf component, an SBOM and checksums.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use flate2::Compression;
use serde_json::json;
use xtask::{
    cmd,
    cmd::Run,
    oci::{self, Builder, Image},
    sha256,
    static_build::{self, host, write_program},
    tools,
};

use crate::{ebpf, sbom, zarf};

/// The name under which the image archive imports, and the chart's default.
pub const IMAGE: &str = concat!("localhost/towline:", env!("CARGO_PKG_VERSION"));

pub const ARM64: &str = "aarch64-unknown-linux-gnu";

/// Ends a binary that carries the launcher, after that and its length in eight little-endian bytes.
/// `towline install` looks for it.
const LAUNCHER_MARK: &[u8] = b"towline-launcher";

/// The launcher has its own entry point and no C library, and so nothing that could relocate it.
const LAUNCHER_FLAGS: &[&str] = &["-Crelocation-model=static", "-Clink-arg=-nostartfiles"];

/// `kubectl apply` copies an object into an annotation of at most 256 KiB. This much fits there in base64.
const MAX_LAUNCHER_SIZE: usize = 184 << 10;

pub struct Dist {
    /// For this machine. Those for other architectures lie beside it, as `towline-<architecture>`.
    pub binary: PathBuf,
    pub archive: PathBuf,
}

/// Builds for this machine, and for these further `targets`.
pub fn build(targets: &[String]) -> Result<Dist> {
    let host = host()?;
    let mut binaries = vec![(oci::architecture(), own_binary(&host)?)];
    for target in targets.iter().filter(|target| **target != host) {
        binaries.push((architecture(target)?, own_binary(target)?));
    }

    let folder = xtask::target_dir().join("dist");
    let _ = fs::remove_dir_all(&folder);
    let dist = Dist {
        binary: folder.join("towline"),
        archive: folder.join("towline-image.tar"),
    };
    write_archive(&binaries, &folder.join("layout"), &dist.archive)?;
    let mut files = Vec::new();
    for (architecture, content) in &binaries {
        let name = if files.is_empty() {
            "towline".into()
        } else {
            format!("towline-{architecture}")
        };
        write_program(&folder.join(&name), content)?;
        files.push((*architecture, name));
    }
    fs::write(folder.join("zarf.yaml"), zarf::components(&files)?)?;
    let sbom = serde_json::to_string_pretty(&sbom::list(&host)?)?;
    fs::write(folder.join("towline.cdx.json"), sbom)?;

    let mut sums = String::new();
    let names = files.iter().map(|(_, name)| name.as_str());
    for name in names.chain(["towline-image.tar", "towline.cdx.json", "zarf.yaml"]) {
        writeln!(sums, "{}  {name}", sha256(&fs::read(folder.join(name))?))?;
    }
    fs::write(folder.join("SHA256SUMS"), &sums)?;
    eprintln!("wrote {}:\n{sums}", folder.display());
    Ok(dist)
}

/// What OCI and Kubernetes call it.
fn architecture(target: &str) -> Result<&'static str> {
    match target {
        ARM64 => Ok("arm64"),
        "x86_64-unknown-linux-gnu" => Ok("amd64"),
        _ => bail!("--target must be {ARM64} or x86_64-unknown-linux-gnu"),
    }
}

/// This checkout's static program, with its launcher appended.
fn own_binary(target: &str) -> Result<Vec<u8>> {
    let launcher = build_static(
        xtask::root(),
        target,
        "towline-launcher",
        "launcher",
        LAUNCHER_FLAGS,
    )?;
    ensure!(
        launcher.len() <= MAX_LAUNCHER_SIZE,
        "the launcher has {} bytes, which `kubectl apply` refuses in a ConfigMap",
        launcher.len()
    );
    with_program(xtask::root(), target, &launcher)
}

/// The same for an earlier release at `source`, whose launcher has the C library.
pub fn released_binary(source: &Path) -> Result<Vec<u8>> {
    let host = host()?;
    with_program(
        source,
        &host,
        &build_static(source, &host, "towline-launcher", "launcher", &[])?,
    )
}

fn with_program(source: &Path, target: &str, launcher: &[u8]) -> Result<Vec<u8>> {
    let program = build_static(source, target, "towline", "release", &[])?;
    let length = launcher.len() as u64;
    Ok([&program, launcher, &length.to_le_bytes()[..], LAUNCHER_MARK].concat())
}

fn build_static(
    source: &Path,
    target: &str,
    package: &str,
    profile: &str,
    flags: &[&str],
) -> Result<Vec<u8>> {
    let (mut build, program) = static_build::command(source, target, package, profile, flags);
    if target != host()? {
        build = cross(build, target)?;
    }
    build.show()?;
    Ok(fs::read(program)?)
}

/// Adds Debian's cross compiler, and builds the standard library if the toolchain has none for it.
fn cross(mut build: std::process::Command, target: &str) -> Result<std::process::Command> {
    let needs: &[tools::Need] = if target == ARM64 {
        &[
            ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu"),
            ("/usr/aarch64-linux-gnu/lib/libc.a", "libc6-dev-arm64-cross"),
        ]
    } else {
        &[
            ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu"),
            ("/usr/x86_64-linux-gnu/lib/libc.a", "libc6-dev-amd64-cross"),
        ]
    };
    tools::debian(needs)?;
    let variable = format!(
        "CARGO_TARGET_{}_LINKER",
        target.to_uppercase().replace('-', "_")
    );
    build.env(variable, needs[0].0);

    let libraries = cmd!("rustc", "--print", "target-libdir", "--target", target).run()?;
    if Path::new(libraries.trim()).exists() {
        return Ok(build);
    }
    build.words("-Z build-std=std,panic_abort");
    ebpf::with_library_source(build)
}

/// One image, or an index of one for each architecture.
fn write_archive(binaries: &[(&str, Vec<u8>)], layout: &Path, archive: &Path) -> Result<()> {
    let config = json!({ "Entrypoint": ["/towline"], "Cmd": ["run"], "User": "65532:65532", "Env": ["PATH=/"] });
    let mut images = Vec::new();
    for (architecture, content) in binaries {
        let builder = Builder::new(layout)?.architecture(architecture);
        images.push(
            builder
                .files(&[("towline", content)], Compression::default())?
                .finish(IMAGE, &config)?,
        );
    }
    if images.len() > 1 {
        Image::write_index(IMAGE, &images)?;
    }
    images[0].archive(archive)?;
    Ok(fs::remove_dir_all(layout)?)
}
