//! How the programs that are released are built and written, so that the benchmark measures the same.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;

use crate::{
    cmd,
    cmd::{Run, cargo},
};

pub fn host() -> Result<String> {
    Ok(cmd!("rustc", "--print", "host-tuple").run()?.trim().into())
}

/// The command that builds a package of the workspace at `source`, and where it leaves the program.
///
/// With an explicit target, the flags spare build scripts and macros, which cannot be static.
pub fn command(
    source: &Path,
    target: &str,
    package: &str,
    profile: &str,
    more_flags: &[&str],
) -> (Command, PathBuf) {
    let flags = [&["-Ctarget-feature=+crt-static"], more_flags].concat();
    let mut build = cargo(&format!(
        "build --locked --target {target} --package {package} --profile {profile}"
    ));
    build
        .current_dir(source)
        .env("CARGO_TARGET_DIR", crate::target_dir())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    let program = crate::target_dir().join(target).join(profile).join(package);
    (build, program)
}

pub fn write_program(path: &Path, content: &[u8]) -> Result<()> {
    fs::write(path, content)?;
    Ok(fs::set_permissions(
        path,
        fs::Permissions::from_mode(0o755),
    )?)
}
