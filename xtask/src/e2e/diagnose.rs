//! `doctor` and `status --cluster`, on faults that take a cluster to make.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{cluster::Machine, cmd::Run, eventually, expect_text};

use super::{images::Images, objects, shown, world::World};

pub fn run(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", false);
    World::with(images, &[node.clone(), node], |world| {
        world.deploy_registry()?;
        world.add_replica("local", &world.nodes[0])?;
        let mut values = world.values()?;
        (values["routes"][0]["holdTimeout"], values["nodeSelector"]) =
            ("1s".into(), json!({ "towline": "yes" }));
        world
            .control
            .kubectl("label nodes --all towline=yes")
            .run()?;
        world.helm(&values)?;
        let survey: Value =
            serde_json::from_str(&world.towline("status --cluster --output json").run()?)?;
        ensure!(
            survey["nodes"][1]["status"]["routes"][0]["port"] == 31999,
            "{survey}"
        );

        let mut doctor = world.control.kubectl("-n towline exec");
        doctor
            .arg(survey["nodes"][0]["pod"].as_str().unwrap_or(""))
            .words("-- /towline doctor");
        print!(
            "{}{}",
            world.towline("status --cluster").run()?,
            doctor.run()?
        );

        // This network enforces no NetworkPolicy, so a firewall rule does what one would.
        world.nodes[1].sh("iptables -A FORWARD -p tcp --dport 5000 -j DROP")?;
        expect_text(
            &doctor.fails()?,
            &[
                "only the endpoints on other nodes time out: 10.244.2.",
                "NetworkPolicy",
            ],
        )?;
        shown("doctor suspects a NetworkPolicy");

        world
            .control
            .kubectl("-n registry delete pods --all")
            .run()?;
        world.control.apply(&objects::pod(
            "registry/registry",
            "node1",
            "127.0.0.1:31999/registry:2",
        ))?;
        world.control.kubectl("label node node2 towline-").run()?;
        let findings = [
            "node2: towline is not running",
            "registry/registry on node1 is stuck pulling its image from itself",
        ];
        eventually(60, "the findings", || {
            expect_text(&world.towline("status --cluster").fails()?, &findings)
        })?;
        shown("status names a node without towline, and a registry that pulls from itself");
        Ok(())
    })
}
