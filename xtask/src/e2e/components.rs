//! The scripts of towline's Zarf components, run as Zarf runs them, on a cluster in which towline serves Zarf.

use std::fs;

use anyhow::{Result, ensure};
use xtask::{
    cmd,
    cmd::{Outcome, Run},
    expect_text,
    rig::{process::with_mounts, scratch},
};

use super::{output::shown, world::World};
use crate::dist::zarf::{INSTALL, PRELOAD, script};

pub fn run(world: &World) -> Result<()> {
    let succeeds = |arguments, flags, prelude, parts: &[&str]| {
        let outcome = component(world, arguments, flags, prelude)?;
        ensure!(outcome.code == Some(0), "{}", outcome.text());
        expect_text(&outcome.text(), parts)
    };
    succeeds(INSTALL, "", "uname() { echo Darwin; }", &["need Linux"])?;
    succeeds(PRELOAD, "", "", &["No preload is needed"])?;
    world
        .towline("install --route 32000=https://mirror.invalid")
        .run()?;
    let stored = world.towline("values").run()?;
    succeeds(INSTALL, "", "", &["No setting changes", "ready on 2 nodes"])?;
    ensure!(world.towline("values").run()? == stored);
    shown(
        "the components work from a read-only folder with a noexec home, and keep the stored settings",
    );

    let objects = || {
        world.control.kubectl("-n kube-system get daemonsets,configmaps -o custom-columns=:metadata.name,:metadata.generation").run()
    };
    world
        .control
        .kubectl("-n kube-system delete secret towline-values")
        .run()?;
    let before = objects()?;
    succeeds(
        INSTALL,
        "",
        "",
        &["would be lost", "routes[32000]", "the init goes on"],
    )?;
    ensure!(objects()? == before);
    shown("when the guard refuses, the component changes nothing, warns and succeeds");
    succeeds(INSTALL, "--force", "", &["ready on 2 nodes"])
}

/// `prelude` goes in front of the script.
fn component(world: &World, arguments: &str, flags: &str, prelude: &str) -> Result<Outcome> {
    let (home, work) = (scratch::folder("home")?, scratch::folder("work")?);
    let files = home.join(".towline-init");
    fs::create_dir(&files)?;
    fs::copy(
        &world.images.dist.binary,
        files.join(std::env::consts::ARCH),
    )?;
    let harden = format!(
        "mount --bind -o noexec {0} {0}; mount -t tmpfs -o ro,noexec work {1}; cd {1}",
        home.display(),
        work.display()
    );
    let mut shell = with_mounts(&harden, "sh");
    shell
        .arg("-ec")
        .arg(format!("{prelude}\n{}", script(arguments)));
    let mut command = world.control.command(shell.get_program().as_ref(), "");
    command
        .args(shell.get_args())
        .env("HOME", &home)
        .env("ZARF_VAR_TOWLINE_FLAGS", flags);
    let outcome = command.outcome(&[])?;
    ensure!(
        cmd!("ls", "-A", home).run()?.is_empty(),
        "the component has left files behind"
    );
    Ok(outcome)
}
