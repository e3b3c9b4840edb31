//! The manual's first install without Zarf, with the slips that a newcomer makes.

use anyhow::{Result, ensure};
use xtask::{cluster::Machine, cmd::Run, eventually, expect_text, rig::Pair};

use super::{images::Images, objects, output::shown, world::World};

pub fn run(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", true);
    World::with(images, &[node], |world| {
        world.deploy_registry()?;
        world.await_images()?;
        expect_text(
            &world.towline("preload").fails()?,
            &["towline is not installed;"],
        )?;
        wrong_namespace(world)?;
        forgotten_ca(world)?;
        wrong_ca(world)?;
        image_beside_another_problem(world)
    })
}

/// What an install that succeeds has printed.
fn install(world: &World, flags: &str) -> Result<String> {
    let outcome = world.towline(&format!("install {flags}")).outcome(&[])?;
    ensure!(outcome.code == Some(0), "{}", outcome.text());
    Ok(outcome.text())
}

fn with_ca(ca: &Pair) -> String {
    format!("--discover registry --ca-file {}", ca.cert.display())
}

fn wrong_namespace(world: &World) -> Result<()> {
    let said = install(world, "--airgap --discover default")?;
    ensure!(!said.contains("- image"), "{said}");
    for said in [said, world.towline("status --cluster").run()?] {
        expect_text(&said, &["There is no route yet"])?;
    }
    shown("install and status say that a namespace without a NodePort gives no route");
    Ok(())
}

fn forgotten_ca(world: &World) -> Result<()> {
    expect_text(
        &install(world, "--discover registry")?,
        &[
            "warning: route 31999 does not work on node1",
            "--ca-file",
            "0 of 1 routes work",
        ],
    )?;
    expect_text(
        &install(world, &with_ca(&world.ca))?,
        &["1 of 1 routes work on node1"],
    )?;
    let unused = "No pull has used 31999";
    expect_text(&world.towline("status --cluster").run()?, &[unused])?;
    world.expect_pulls(
        31999,
        "once --discover has the CA that install has asked for",
    )?;
    let status = world.towline("status --cluster").run()?;
    ensure!(!status.contains(unused), "{status}");
    Ok(())
}

fn wrong_ca(world: &World) -> Result<()> {
    let flags = with_ca(&Pair::authority("Another CA")?);
    expect_text(
        &world.towline(&format!("install {flags}")).fails()?,
        &["route 31999 works on node1 now, and would stop", "--force"],
    )?;
    world.expect_pulls(31999, "after install has refused a wrong CA")?;
    expect_text(
        &install(world, &format!("{flags} --force"))?,
        &["0 of 1 routes work"],
    )?;
    install(world, &with_ca(&world.ca)).map(drop)
}

fn image_beside_another_problem(world: &World) -> Result<()> {
    let stuck = objects::pod("default/stuck", "node1", "127.0.0.1:30500/app:1");
    world.control.apply(&stuck)?;
    for (image, nodes) in [("127.0.0.1:31999/app:1", 1), ("127.0.0.1:31999/ap:1", 0)] {
        let answer =
            format!("{image} can be pulled on {nodes} of 1 nodes\nthe cluster has 1 problem");
        eventually(60, "doctor's answer", || {
            expect_text(
                &world
                    .towline(&format!("doctor {image} --cluster"))
                    .fails()?,
                &[&answer],
            )
        })?;
    }
    shown("doctor answers for its image, although another pod is stuck");
    Ok(())
}
