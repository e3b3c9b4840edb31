//! Upgrades and outages on two nodes, while pulls go on.

use anyhow::{Result, ensure};
use serde_json::json;
use xtask::{
    check,
    cluster::{Machine, Options},
    eventually, expect_text,
};

use super::{images::Images, output::shown, world::World};

pub fn run(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", false);
    World::with(images, &[node.clone(), node], |world| {
        world.deploy_registry()?;
        world.expect_failed_pull(31999, "connection refused")?;
        let mut values = world.values()?;
        world.helm(&values)?;
        world.expect_pulls(31999, "on both nodes")?;

        for node in &world.nodes {
            node.sh(&format!(
                "ctr -n k8s.io images tag localhost/towline:{} localhost/towline:next",
                env!("CARGO_PKG_VERSION")
            ))?;
        }
        values["image"]["tag"] = "next".into();
        world.under_load("a rolling upgrade", |world| world.helm(&values))?;
        ensure!(
            world
                .pods()?
                .iter()
                .all(|pod| pod["spec"]["containers"][0]["image"] == "localhost/towline:next")
        );

        world.under_load("an API server outage", |world| {
            let warnings = |world: &World| {
                Ok::<_, anyhow::Error>(World::status(&world.nodes[0])?["warnings"].clone())
            };
            world.control.stop_api();
            eventually(30, "towline to notice", || {
                expect_text(&warnings(world)?.to_string(), &["keeping the last known"])
            })?;
            world.control.start_api(&Options::default())?;
            eventually(60, "towline to recover", || {
                check!(warnings(world)? == json!([]))
            })
        })?;

        values["redirect"] = "bind".into();
        world.helm(&values)?;
        values["image"]["tag"] = "".into();
        world.helm(&values)?;
        world.expect_redirect("bind")?;
        shown("an upgrade from bind to bind completes");
        world.expect_pulls(31999, "after it")
    })
}
