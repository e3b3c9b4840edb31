//! CRI-O's pull code, as skopeo and podman have it, with verification on and default settings.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow, ensure};
use xtask::{
    cluster::Machine, cmd::Run, eventually, expect_text, rig::clients::containers_tool, tools,
};

use super::{images::Images, output::shown, world::World};

const CERTS: &str = "/etc/containers/certs.d";

const CLIENTS: [(&str, &str); 2] = [
    (
        "skopeo",
        "copy -q docker://127.0.0.1:31999/app:1 dir:/run/pulled",
    ),
    (
        "podman",
        "--storage-driver vfs --cgroup-manager cgroupfs --events-backend none pull -q 127.0.0.1:31999/app:1",
    ),
];

pub fn run(images: &Images) -> Result<()> {
    tools::debian(&[("podman", "podman")])?;
    World::with(
        images,
        &[images.node(Machine::Confined, "nftables", false)],
        |world| {
            let (world, node) = (&*world, &world.nodes[0]);
            let pull = |(program, arguments)| {
                node.adopt(containers_tool(program, Some(&node.path(CERTS)?)).words(arguments))
            };
            world.deploy_registry()?;
            let mut values = world.values()?;
            world.helm(&values)?;
            for client in CLIENTS {
                expect_text(&pull(client)?.fails()?, &["HTTP response to HTTPS client"])?;
            }
            eventually(20, "the route to show it", || {
                expect_text(
                    &world.towline("status --cluster").fails()?,
                    &["a client insists on TLS", "nodeTrust.dir"],
                )
            })?;
            shown("skopeo and podman fail without node trust, and status says why");
            if images.runtime.is_cri_o() {
                world.expect_failed_pull(31999, "HTTP response to HTTPS client")?;
                expect_text(
                    &world.towline("doctor --cluster").fails()?,
                    &["CRI-O on node1 wants TLS"],
                )?;
            }

            values["nodeTrust"]["dir"] = CERTS.into();
            world.helm(&values)?;
            world.expect_pulls(31999, "by the runtime, with node trust on")?;
            let (certificate, done) = (
                node.sh(&format!("cat {CERTS}/127.0.0.1:31999/towline.crt"))?,
                AtomicBool::new(false),
            );
            let count = std::thread::scope(|scope| {
                let pulls = scope.spawn(|| {
                    let clients = CLIENTS
                        .into_iter()
                        .cycle()
                        .take(2000)
                        .take_while(|_| !done.load(Relaxed));
                    clients
                        .map(|client| pull(client)?.run().map(|_| 1))
                        .sum::<Result<u32>>()
                });
                values["podAnnotations"]["release"] = "next".into();
                let upgraded = world.helm(&values);
                done.store(true, Relaxed);
                upgraded.and(pulls.join().map_err(|_| anyhow!("a client panicked"))?)
            })?;
            ensure!(
                count > 2
                    && node.sh(&format!("cat {CERTS}/127.0.0.1:31999/towline.crt"))? == certificate
            );
            CLIENTS
                .into_iter()
                .try_for_each(|client| pull(client)?.run().map(drop))?;
            shown(format_args!(
                "with it, 0 of {count} pulls failed across an upgrade"
            ));

            world
                .control
                .helm("uninstall --namespace towline towline")
                .run()?;
            eventually(60, "the certificates to go", || {
                node.sh(&format!("[ -z \"$(ls {CERTS})\" ]"))
            })?;
            shown("the last instance removes its certificates");
            Ok(())
        },
    )
}
