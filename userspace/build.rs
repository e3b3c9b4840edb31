//! Tells the program which commit it is built from.

use std::{env, process::Command};

/// Names the commit where the source has no `.git`. `cargo xtask dist` sets it too, to mark local changes.
const VARIABLE: &str = "TOWLINE_BUILD_COMMIT";

fn main() {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    let commit = env::var(VARIABLE).ok().or_else(checked_out);
    let commit = commit.as_deref().unwrap_or("unknown");
    println!("cargo::rustc-env=COMMIT={commit}");
}

/// The workspace's commit. `cargo install --git` builds in a checkout too.
fn checked_out() -> Option<String> {
    // Every commit, reset and checkout is appended to that log.
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    println!("cargo::rerun-if-changed={log}");
    git(&["rev-parse", "--short=12", "HEAD"])
}

/// The folder is named, so that git does not find the repository of some folder above the workspace.
fn git(arguments: &[&str]) -> Option<String> {
    let mut git = Command::new("git");
    let output = git.arg("--git-dir=../.git").args(arguments).output().ok()?;
    let line = String::from_utf8(output.stdout).ok()?;
    output.status.success().then(|| line.trim().into())
}
