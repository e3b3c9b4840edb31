//! An air-gapped install, and then a replay of what `zarf init` does to a cluster.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xtask::{
    check,
    cluster::{Kernel, Machine, Runtime},
    cmd,
    cmd::Run,
    eventually, expect_text,
    rig::clients,
};

use super::{
    images::{self, Images},
    objects::{self, object},
    output::shown,
    world::{OVN, World},
};

pub fn run(images: &Images) -> Result<()> {
    for (machine, proxy) in [
        (Machine::Confined, OVN),
        (Machine::Guest(Kernel::V6_1), "ipvs"),
    ] {
        if machine != Machine::Confined && images.runtime != Runtime::Debian {
            continue;
        }
        let mut node = images.bare_node(machine, proxy, images::PAUSE);
        node.images.push(images.injector.clone());
        World::with(images, &[node], |world| {
            let ovn = proxy == OVN;
            world.await_images()?;
            let report = world
                .towline("install --preset zarf --airgap")
                .outcome(&[])?
                .text();
            expect_text(
                &report,
                &[
                    &format!("Borrowing {} on all nodes", images::PAUSE),
                    "node1: ready",
                    "Choosing the namespace kube-system",
                    "Next: zarf init",
                ],
            )?;
            world.expect_redirect("ebpf")?;
            ensure!(world.pods()?[0]["metadata"]["labels"]["zarf.dev/agent"] == "ignore");
            shown(format_args!(
                "installed with no image, on {}",
                if ovn { "the OVN imitation" } else { "IPVS" }
            ));

            init(world, ovn)?;
            world.control.kubectl("delete namespace zarf").run()?;
            eventually(10, "the routes to go", || {
                check!(World::status(&world.nodes[0])?["routes"] == json!([]))
            })?;
            init(world, ovn)?;
            shown("a second init works after a destroy");

            expect_text(
                &world.towline("uninstall").fails()?,
                &["images on routed ports", "--force"],
            )?;
            world.towline("uninstall --force").run()?;
            world.expect_failed_pull(31999, "dial tcp 127.0.0.1:31999")
        })?;
    }
    Ok(())
}

fn init(world: &World, ovn: bool) -> Result<()> {
    let (control, node) = (&world.control, &world.nodes[0].name);
    let expose = |name: &str, node_port| {
        control.apply(&objects::service(
            &format!("zarf/{name}"),
            Some(name),
            node_port,
        ))?;
        let service = format!("-n zarf service {name}");
        if ovn {
            world.imitate_ovn(&service)?;
        }
        Ok::<_, anyhow::Error>(control.get(&service)?["spec"]["ports"][0]["nodePort"].clone())
    };
    control.namespace("zarf")?;
    let seed_port = expose("zarf-injector", 0)?;
    world.start(&objects::serving(
        objects::pod("zarf/zarf-injector", node, images::INJECTOR),
        &[],
        json!({ "emptyDir": {} }),
    ))?;

    let logins = cmd!("htpasswd", "-nbB", "zarf", "secret").run()?;
    control.apply(&object(
        "v1",
        "Secret",
        "zarf/logins",
        json!({ "stringData": { "htpasswd": logins } }),
    ))?;
    let variables = [
        ("REGISTRY_AUTH_HTPASSWD_REALM", "Registry Realm"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", "/volume/htpasswd"),
        ("REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY", "/dev/shm"),
    ];
    expose("zarf-docker-registry", 31999)?;
    let registry = objects::pod(
        "zarf/zarf-docker-registry",
        node,
        &format!("127.0.0.1:{seed_port}/library/registry:2"),
    );
    world.start(&objects::serving(
        registry,
        &variables,
        json!({ "secret": { "secretName": "logins" } }),
    ))?;
    control
        .kubectl("-n zarf delete pod,service zarf-injector")
        .run()?;
    shown(format_args!(
        "the registry's image came from the injector on port {seed_port}"
    ));

    // Zarf pushes through a port-forward, which does not involve towline.
    let pod = control.get("-n zarf pod zarf-docker-registry")?;
    let target = format!(
        "{}:5000/app:1",
        pod["status"]["podIP"].as_str().context("no address")?
    );
    control.net.run(|| {
        clients::push(&world.images.app, &target)
            .words("--dest-creds zarf:secret")
            .run()
    })?;
    let secret = "-n zarf create secret docker-registry pull --docker-server 127.0.0.1:31999 --docker-username zarf --docker-password secret";
    control.kubectl(secret).run()?;
    let mut workload = objects::pod("zarf/workload", node, "127.0.0.1:31999/app:1");
    workload["spec"]["imagePullSecrets"] = json!([{ "name": "pull" }]);
    world.start(&workload)?;
    shown("a workload with a pull secret runs from 127.0.0.1:31999");
    Ok(())
}
