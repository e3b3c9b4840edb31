//! Two hundred pulls while everything behind towline keeps breaking.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::support::*;

const REPLICAS: [&str; 2] = ["10.99.0.2:5000", "10.99.0.3:5000"];
const IMAGES: u64 = 10;

#[test]
fn no_pull_fails_while_replicas_die_connections_break_and_the_ca_rotates() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let mut images = Vec::new();
    for seed in 0..IMAGES {
        images.push(Image::random(
            &scratch::folder("image")?,
            seed,
            &[2 * MIB, 300_000],
        )?);
        secure
            .registry
            .store(&[(&format!("chaos:{seed}"), &images[images.len() - 1])])?;
    }
    // On a slower link, most faults land in the middle of a blob.
    let _shaped = rig.shape("400mbit")?;
    let bundle = scratch::file("bundle.crt", secure.ca.pem()?)?;
    let flags = format!(
        "run --redirect ebpf --route 31999=https://registry.test:5000 --ca-file {}",
        bundle.display()
    );
    let towline = Towline::start(&mut with_hosts(
        "10.99.0.2 registry.test\n10.99.0.3 registry.test\n",
        &flags,
    )?)?;
    let (containerd, done) = (Containerd::start()?, AtomicBool::new(false));

    let pull_all = || {
        images.iter().enumerate().try_for_each(|(tag, image)| {
            let name = format!("{ROUTED}/chaos:{tag}");
            ensure!(
                clients::pull(&name, "")? == image.digest,
                "skopeo got a wrong digest"
            );
            expect_text(&containerd.pull(&name).run()?, &[&image.digest])?;
            containerd.forget(&name)
        })
    };
    let usage = || {
        // containerd 2 keeps each pull's connections open for half a minute.
        let (listing, owner) = (
            cmd::words("ss -Htnp state established src 127.0.0.1").run()?,
            format!("pid={},", towline.pid()),
        );
        let clients = listing.matches(&owner).count();
        Ok((
            towline.memory("Anonymous:"),
            towline.descriptors()?.saturating_sub(clients),
        ))
    };
    let (early, late) = thread::scope(|scope| {
        let faults = scope.spawn(|| wreck(&rig, &secure, &towline, &bundle, &done));
        let rounds = |count| {
            (0..count)
                .try_for_each(|_| pull_all())
                .and_then(|()| usage())
        };
        let usage = rounds(3).and_then(|early| Ok((early, rounds(7)?)));
        done.store(true, Relaxed);
        faults
            .join()
            .unwrap()
            .and(usage)
            .with_context(|| towline.log())
    })?;

    assert_eq!(towline.metric("failures_total")?, 0);
    assert!(
        towline.metric("resumes_total")? > 5,
        "the faults missed the blobs"
    );
    assert!(towline.metric(r#"reloads_total{kind="trust",result="success"}"#)? > 2);
    // The margins are the buffers and pooled connections that may be in use at either moment.
    assert!(
        late.0 < early.0 + 4096 && late.1 < early.1 + 16,
        "KiB and descriptors grew from {early:?} to {late:?}"
    );
    Ok(())
}

/// Cuts connections, kills replicas and moves them to a new CA, over and over.
fn wreck(
    rig: &Rig,
    secure: &Secure,
    towline: &Towline,
    bundle: &std::path::Path,
    done: &AtomicBool,
) -> Result<()> {
    let mut replicas = REPLICAS.map(|address| secure.registry.start(&rig.far, address).ok());
    let mut ca = secure.ca.clone();
    let trust = |pem: String| {
        let reloads = || towline.metric(r#"reloads_total{kind="trust",result="success"}"#);
        let before = reloads()?;
        fs::rename(scratch::file("next.crt", pem)?, bundle)?;
        eventually(5, "the reload", || check!(reloads()? > before))
    };
    for _ in (0..500).take_while(|_| !done.load(Relaxed)) {
        let next = Pair::authority("Next CA")?;
        trust(ca.pem()? + &next.pem()?)?;
        let registry = secure.registry.clone().tls(&next.issue(FAR_NAMES)?);
        for (replica, address) in replicas.iter_mut().zip(REPLICAS) {
            for _ in 0..4 {
                thread::sleep(Duration::from_millis(150));
                // Each connection that sends a packet in this moment is reset.
                let rule = "INPUT -i eth0 -p tcp ! --syn -j REJECT --reject-with tcp-reset";
                rig.far
                    .sh(&format!("iptables -A {rule}; iptables -D {rule}"))?;
            }
            *replica = None;
            *replica = Some(registry.start(&rig.far, address)?);
        }
        ca = next;
        trust(ca.pem()?)?;
    }
    Ok(())
}
