//! The checksums of a release, and their signature.

use std::{fmt::Write, fs, path::Path, process::Command};

use anyhow::{Context, Result};
use xtask::{cmd, cmd::Run, sha256, tools};

const FILE: &str = "SHA256SUMS";

/// Lists every file below `folder` as `sha256sum` does.
pub fn write(folder: &Path) -> Result<()> {
    let mut sums = String::new();
    for file in xtask::files_in(folder)? {
        let hash = sha256(&fs::read(folder.join(&file))?);
        writeln!(sums, "{hash}  {}", file.display())?;
    }
    Ok(fs::write(folder.join(FILE), sums)?)
}

/// Fails unless cosign can use `key`.
pub fn check_key(key: &str) -> Result<()> {
    cmd!(tools::for_release("cosign")?, "public-key", "--key", key)
        .show()
        .context("--sign: cosign cannot use that key; `cosign generate-key-pair` makes one, and COSIGN_PASSWORD takes its password")
}

/// The command that writes `SHA256SUMS.sigstore.json`. It uses neither a transparency log nor any other service.
pub fn sign(folder: &Path, key: &str) -> Result<Command> {
    let mut command = cmd!(tools::for_release("cosign")?, "sign-blob", "--key", key);
    command
        .words("--yes --use-signing-config=false --tlog-upload=false --bundle")
        .args([format!("{FILE}.sigstore.json"), FILE.into()].map(|name| folder.join(name)));
    Ok(command)
}

#[cfg(test)]
mod tests {
    use xtask::expect_text;

    use super::*;

    /// Runs a command with no network at all.
    fn offline(command: &Command, folder: &Path) -> Command {
        let mut offline = cmd!("unshare", "--net", command.get_program());
        offline
            .args(command.get_args())
            .current_dir(folder)
            .env("COSIGN_PASSWORD", "throwaway");
        offline
    }

    #[test]
    fn the_manuals_commands_accept_a_signed_release_and_refuse_one_changed_byte() -> Result<()> {
        let manual = include_str!("../../../docs/release.md");
        let mut scripts = manual
            .split("```sh\n")
            .filter_map(|rest| rest.split("```").next());
        let script = scripts.find(|script| script.starts_with("cosign verify-blob"));
        let script = script.context("the manual has no such command")?;

        let (top, cosign) = (tempfile::tempdir()?, tools::for_release("cosign")?);
        let (top, folder) = (top.path(), top.path().join("dist"));
        fs::create_dir_all(folder.join("docs"))?;
        fs::write(folder.join("towline"), "a program")?;
        fs::write(folder.join("docs/install.md"), "a page")?;
        let make_keys = || offline(&cmd!(cosign, "generate-key-pair"), top).run();
        make_keys()?;
        write(&folder)?;
        offline(&sign(&folder, "cosign.key")?, top).run()?;

        let mut verify = offline(&cmd!("sh", "-c", script), &folder);
        tools::search_first(&mut verify, &cosign.with_file_name(""))?;
        verify.run()?;
        for (file, says) in [
            ("towline", "towline: FAILED"),
            ("docs/install.md", "install.md: FAILED"),
            (FILE, "signature"),
        ] {
            let original = fs::read(folder.join(file))?;
            let mut changed = original.clone();
            changed[0] ^= 1;
            fs::write(folder.join(file), changed)?;
            expect_text(&verify.fails()?, &[says])?;
            fs::write(folder.join(file), original)?;
        }

        verify.run()?;
        fs::remove_file(top.join("cosign.key"))?;
        make_keys()?;
        expect_text(&verify.fails()?, &["signature"])
    }
}
