//! TLS toward the runtime.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use nix::sys::signal::Signal;

use crate::support::*;

fn inspect(certs: &Path, host: &str) -> Result<String> {
    clients::containers_tool("skopeo", Some(certs))
        .words(&format!("inspect docker://{host}:31999/app:1"))
        .run()
}

#[test]
fn a_verifying_client_trusts_the_node_across_an_upgrade() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let (_registry, certs, state) = (
        secure.start(&rig)?,
        scratch::folder("certs.d")?,
        scratch::folder("state")?,
    );
    let plain = run(&secure.flags())?;
    expect_text(
        &format!("{:#}", inspect(&certs, "127.0.0.1").unwrap_err()),
        &["HTTP response to HTTPS client"],
    )?;
    plain.stop()?;

    let flags = format!(
        "{} --node-trust-dir {} --state-dir {}",
        secure.flags(),
        certs.display(),
        state.display()
    );
    let (old, published) = (run(&flags)?, certs.join(ROUTED).join("towline.crt"));
    for host in ["127.0.0.1", "localhost"] {
        expect_text(&inspect(&certs, host)?, &[&secure.image.digest])?;
    }
    let facts = cmd!("openssl", "x509", "-noout", "-text", "-in", published).run()?;
    expect_text(
        &facts,
        &[
            "CA:FALSE",
            "IP Address:127.0.0.1, IP Address:0:0:0:0:0:0:0:1, DNS:localhost\n",
        ],
    )?;
    assert_eq!(
        fs::metadata(state.join("node.key"))?.permissions().mode() & 0o777,
        0o600
    );

    // Each scheme gets URLs of its own kind.
    let location = |scheme: &str| {
        let mut curl = cmd!(
            "curl",
            "-si",
            "-XPOST",
            "--cacert",
            published,
            format!("{scheme}://{ROUTED}/v2/a/blobs/uploads/")
        );
        expect_text(
            &clients::without_proxy(&mut curl).run()?,
            &[&format!("location: {scheme}://{ROUTED}/v2/a/")],
        )
    };
    location("http").and_then(|()| location("https"))?;

    let (before, new) = (fs::read(&published)?, run(&flags)?);
    old.stop()?;
    assert_eq!(fs::read(&published)?, before);
    inspect(&certs, "127.0.0.1")?;
    new.stop()?;
    assert_eq!(fs::read_dir(&certs)?.count(), 0);
    Ok(())
}

#[test]
fn only_towlines_own_files_are_touched_and_they_come_back() -> Result<()> {
    let (_rig, certs, state) = (
        Rig::new()?,
        scratch::folder("certs.d")?,
        scratch::folder("state")?,
    );
    let (folder, config) = (
        certs.join(ROUTED),
        scratch::file(
            "config.yaml",
            "routes: [{port: 31999, upstream: 'http://10.99.0.2'}]",
        )?,
    );
    fs::create_dir(&folder)?;
    fs::write(folder.join("ca.crt"), "someone else's")?;
    let flags = format!(
        "--config {} --node-trust-dir {} --state-dir {}",
        config.display(),
        certs.display(),
        state.display()
    );
    let exists =
        |path: &Path, wanted| eventually(5, "the file", || check!(path.exists() == wanted));

    let mut towline = run(&flags)?;
    fs::remove_file(folder.join("towline.crt"))?;
    exists(&folder.join("towline.crt"), true)?;
    fs::write(
        &config,
        "routes: [{port: 32000, upstream: 'http://10.99.0.2'}]",
    )?;
    eventually(5, "the new route", || Conn::open("127.0.0.1:32000"))?;
    assert!(
        certs.join("127.0.0.1:32000/towline.crt").exists() && !folder.join("towline.crt").exists()
    );

    // What a killed instance leaves, the next one clears.
    towline.signal(Signal::SIGKILL)?;
    towline.wait(5)?;
    fs::write(&config, "routes: []")?;
    run(&flags)?.stop()?;
    assert_eq!(
        (
            fs::read_dir(&certs)?.count(),
            fs::read_to_string(folder.join("ca.crt"))?
        ),
        (1, "someone else's".into())
    );
    Ok(())
}

#[test]
fn a_long_download_over_tls_reuses_its_memory() -> Result<()> {
    let (rig, certs) = (Rig::new()?, scratch::folder("certs.d")?);
    let blob = vec![0; 128 * MIB];
    let registry = rig.script(move |_, _, conn| conn.reply("200 OK", &blob))?;
    let flags = trust_flags(&certs, &scratch::folder("state")?);
    let towline = run_for(&registry, &format!("--redirect bind {flags}"))?;
    let page_faults = || -> Result<usize> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", towline.pid()))?;
        Ok(stat.split(' ').nth(9).context("no such field")?.parse()?)
    };
    let before = page_faults()?;
    let mut curl = cmd!(
        "curl",
        "-fsSk",
        "-o",
        "/dev/null",
        format!("https://{ROUTED}/v2/a/blobs/b")
    );
    clients::without_proxy(&mut curl).run()?;
    // Memory that goes back to the kernel after each piece takes a fault for most pages of the blob.
    let faults = page_faults()? - before;
    check!(faults < 128 * MIB / 4096 / 8, "{faults} page faults")
}
