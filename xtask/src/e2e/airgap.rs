//! What happens to an air-gapped install over a cluster's life.

use std::fs;

use anyhow::{Context, Result, ensure};
use xtask::{
    check,
    cluster::{Kernel, Machine, Node},
    cmd::Run,
    eventually, expect_text,
    rig::scratch,
};

use super::{
    images::{self, Images},
    output::shown,
    world::World,
};

pub fn run(images: &Images) -> Result<()> {
    let mut guest = images.node(Machine::Guest(Kernel::V6_1), "ipvs", true);
    guest.images = vec![images.pause.clone(), images.injector.clone()];
    World::with(
        images,
        &[guest, images.node(Machine::Confined, "nftables", true)],
        |world| {
            world.deploy_registry()?;
            let install = format!("install --airgap {}", world.config_flag()?);
            world.await_images()?;
            world.towline(&install).run()?;
            world.expect_pulls(31999, "after an air-gapped install")?;
            let before = world.pods()?;
            world.towline(&install).run()?;
            ensure!(
                world
                    .pods()?
                    .iter()
                    .zip(&before)
                    .all(|(now, before)| now["metadata"]["uid"] == before["metadata"]["uid"])
            );
            shown("installing again changes nothing");

            upgrade(world, &install)?;
            collect_and_reboot(world)?;
            damage(world, &install)?;
            join(world, &install)
        },
    )
}

fn payload(world: &World) -> Result<Vec<String>> {
    let names = world
        .control
        .kubectl("-n towline get configmaps -o name")
        .run()?;
    Ok(names
        .lines()
        .filter(|name| name.contains("payload"))
        .map(Into::into)
        .collect())
}

fn upgrade(world: &mut World, install: &str) -> Result<()> {
    // Another release: the same program with one more byte ahead of the launcher.
    let mut binary = fs::read(&world.images.dist.binary)?;
    let launcher = u64::from_le_bytes(
        *binary[..binary.len() - 16]
            .last_chunk()
            .context("no launcher")?,
    );
    binary.insert(binary.len() - 24 - usize::try_from(launcher)?, 0);
    let (next, old) = (
        format!(
            "{install} --binary {}",
            scratch::file("towline", binary)?.display()
        ),
        payload(world)?,
    );
    world.under_load("an air-gapped upgrade that was interrupted once", |world| {
        let interrupted = xtask::rig::Process::start(&mut world.towline(&next))?;
        interrupted.until(300, "the rollout to begin", || {
            expect_text(&interrupted.log(), &["starting"])
        })?;
        drop(interrupted);
        world.towline(&next).run()?;
        world.await_single_pods()
    })?;
    ensure!(
        payload(world)?.iter().all(|name| !old.contains(name)),
        "old chunks remain"
    );
    Ok(())
}

fn collect_and_reboot(world: &World) -> Result<()> {
    let node = &world.nodes[0];
    node.sh("echo --image-gc-high-threshold 1 --image-gc-low-threshold 0 >/etc/kubelet.flags; kill $(pidof kubelet)")?;
    eventually(400, "an unused image to be collected", || {
        check!(
            !node
                .sh("ctr -n k8s.io images ls -q")?
                .contains(images::INJECTOR)
        )
    })?;
    shown("the kubelet collected unused images");

    let boot = || node.sh("cat /proc/sys/kernel/random/boot_id");
    let before = boot()?;
    node.sh("(sleep 1; sync; reboot -f) >/dev/null 2>&1 &")?;
    eventually(300, "the reboot", || check!(boot()? != before))?;
    eventually(400, "towline to return", || {
        check!(World::status(node)?["ready"] == true)
    })?;
    world.expect_pulls(31999, "after that and a reboot")
}

fn damage(world: &World, install: &str) -> Result<()> {
    world.towline(install).run()?;
    let name = payload(world)?.pop().context("no chunk")?;
    let mut chunk = world.control.get(&format!("-n towline {name}"))?;
    chunk["binaryData"]
        .as_object_mut()
        .into_iter()
        .flatten()
        .for_each(|(_, data)| *data = "AAAA".into());
    world
        .control
        .kubectl("replace --force -f -")
        .feed(chunk.to_string().as_bytes())?;
    // A restart empties the kubelet's cache of immutable objects.
    world.nodes[1].sh("kill $(pidof kubelet)")?;
    world
        .control
        .kubectl("-n towline delete pods --field-selector spec.nodeName=node2")
        .run()?;
    eventually(120, "the report", || {
        expect_text(
            &world.towline("status --cluster").fails()?,
            &["node2: towline is not running", "of the payload is damaged"],
        )
    })?;
    world.towline(install).run()?;
    world.expect_pulls(31999, "after a damaged chunk was named and replaced")
}

fn join(world: &mut World, install: &str) -> Result<()> {
    let spec = world
        .images
        .bare_node(Machine::Confined, "nftables", images::NEXT_PAUSE);
    let node = Node::boot(&world.control, 3, &spec)?;
    node.await_ready(&world.control)?;
    eventually(120, "the report", || {
        expect_text(
            &world.towline("status --cluster").fails()?,
            &["node3: towline is not running: the node lacks the borrowed image"],
        )
    })?;
    world.under_load(
        "repairing a node that joined with another sandbox image",
        |world| {
            eventually(90, "its images", || {
                expect_text(
                    &world.control.get("node node3")?.to_string(),
                    &[images::NEXT_PAUSE],
                )
            })?;
            world.towline(install).run().map(drop)
        },
    )?;
    world.nodes.push(node);
    world.towline("status --cluster").run()?;
    world.expect_pulls(31999, "on each node of the mixed cluster")
}
