//! Seeded sequences of installs that go wrong, while pods restart and nodes come and go.
//!
//! After every step, each node that worked before must pull through exactly the routes of the last
//! successful install. Any other node must make status red, and the repair that status names must make
//! it green.

use std::collections::BTreeSet;

use anyhow::Result;
use nix::sys::signal::Signal;
use serde_json::json;
use xtask::{
    check,
    cluster::{Machine, Node, Spec},
    cmd::Run,
    eventually, expect_text,
    rig::{Process, scratch},
};

use super::{
    images::{self, Images},
    objects,
    output::shown,
    world::{NodeObject, World},
};

#[derive(Clone, Copy, Debug)]
enum Step {
    NoFlags,
    AddRoute,
    /// An install that has to fail. It also gives a new route, which no node may get.
    Fail(Mistake),
    /// SIGKILL as soon as a good install has printed this.
    Kill(&'static str),
    /// SIGKILL while the pods of an install without `--airgap` fail.
    KillMistaken,
    /// SIGTERM in the middle of a rollout.
    Interrupt,
    /// A daemon dies, and its pod is unready until the kubelet has restarted it.
    CrashPod,
    /// A node joins, with a newer sandbox image than the others.
    Join,
    /// A node dies, an install runs, and the node is replaced by one with the newer sandbox image.
    Replace,
}

#[derive(Clone, Copy, Debug)]
enum Mistake {
    ForgottenAirgap,
    AbsentSecret,
    AbsentCaFile,
    /// The new route's port is taken on the last node, so the rollout fails after other nodes have changed.
    TakenPort,
}

/// What an install prints as it reaches each of its steps.
const PREPARED: &str = "Changes in";
const TRIAL: &str = "Trying the new pod";
const ROLLOUT: &str = ": starting";
const PARTLY_DONE: &str = ": ready";

const STEPS: [Step; 16] = [
    Step::NoFlags,
    Step::AddRoute,
    Step::Fail(Mistake::ForgottenAirgap),
    Step::Fail(Mistake::AbsentSecret),
    Step::Fail(Mistake::AbsentCaFile),
    Step::Fail(Mistake::TakenPort),
    Step::Kill(PREPARED),
    Step::Kill(TRIAL),
    Step::Kill(ROLLOUT),
    Step::Kill(PARTLY_DONE),
    Step::KillMistaken,
    Step::Interrupt,
    Step::CrashPod,
    Step::CrashPod,
    Step::Join,
    Step::Replace,
];

pub fn run(images: &Images, seed: u64) -> Result<()> {
    let mut steps = STEPS;
    fastrand::Rng::with_seed(seed).shuffle(&mut steps);
    let node = images.node(Machine::Confined, "nftables", true);
    World::with(images, &[node.clone(), node], |world| {
        // A node without a pod lacks one for seconds, which this still catches.
        world.pause = 0.3;
        world.deploy_registry()?;
        world.await_images()?;
        let mut sequence = Sequence {
            world,
            ports: BTreeSet::new(),
            last_port: 31998,
            knows_next_image: false,
        };
        sequence.first_install()?;
        for step in steps {
            println!("   seed {seed}: {step:?}");
            sequence.take(step)?;
            sequence.expect_stored_routes()?;
            sequence.expect_green()?;
        }
        sequence.unrouted_port()
    })
}

struct Sequence<'a, 'b> {
    world: &'a mut World<'b>,
    /// The routes of the last successful install.
    ports: BTreeSet<u16>,
    /// The highest port that any install has been given.
    last_port: u16,
    /// Whether a successful install has seen a node with the newer sandbox image.
    knows_next_image: bool,
}

impl Sequence<'_, '_> {
    fn first_install(&mut self) -> Result<()> {
        let report = self.world.towline("status --cluster").fails()?;
        expect_text(&report, &["towline is not installed"])?;
        self.world.paste_remedy(&report)?;
        let install = self.with_new_route("--reset --airgap")?;
        self.world.towline(&install).run()?;
        self.ports.insert(self.last_port);
        self.expect_stored_routes()
    }

    /// The arguments of an install with these flags, and a config of the stored routes and a new one.
    fn with_new_route(&mut self, flags: &str) -> Result<String> {
        self.last_port += 1;
        let mut route = self.world.values()?["routes"][0].take();
        route["tls"]["caFile"] = json!(self.world.ca.cert);
        let on_port = |port: &u16| {
            route["port"] = json!(port);
            route.clone()
        };
        let routes: Vec<_> = self
            .ports
            .iter()
            .chain([&self.last_port])
            .map(on_port)
            .collect();
        let file = scratch::file("config.yaml", json!({ "routes": routes }).to_string())?;
        Ok(format!("install --config {} {flags}", file.display()))
    }

    fn take(&mut self, step: Step) -> Result<()> {
        match step {
            Step::NoFlags => self
                .world
                .under_load("no flags", |world| world.towline("install").run().map(drop)),
            Step::AddRoute => self.add_route(),
            Step::Fail(mistake) => self.fail(mistake),
            Step::Kill(line) => self.kill(line),
            Step::KillMistaken => {
                let install = self.with_new_route("--reset")?;
                let process = self.start_until(&install, TRIAL)?;
                eventually(60, "a trial pod", || {
                    expect_text(
                        &self
                            .world
                            .control
                            .kubectl("get pods --all-namespaces")
                            .run()?,
                        &["towline-trial"],
                    )
                })?;
                drop(process);
                self.crash_pod()
            }
            Step::Interrupt => {
                let install = self.with_new_route("")?;
                let mut process = self.start_until(&install, ROLLOUT)?;
                self.world.under_load("an interrupted install", |_| {
                    process.signal(Signal::SIGTERM)?;
                    check!(process.wait(200)?.code() == Some(1), "{}", process.log())
                })
            }
            Step::CrashPod => self.crash_pod(),
            Step::Join => self.join(),
            Step::Replace => self.replace(),
        }
    }

    fn add_route(&mut self) -> Result<()> {
        let install = self.with_new_route("")?;
        self.world.under_load("a new route", |world| {
            world.towline(&install).run().map(drop)
        })?;
        self.ports.insert(self.last_port);
        Ok(())
    }

    fn fail(&mut self, mistake: Mistake) -> Result<()> {
        let (flags, cause) = match mistake {
            Mistake::ForgottenAirgap => ("--reset", "cannot get the image localhost/towline"),
            Mistake::AbsentSecret => ("--set proxy.secret=absent", "\"absent\" not found"),
            Mistake::AbsentCaFile => (
                "--set discover[0].namespace=default,discover[0].tls.caFile=/etc/absent.crt",
                "/etc/absent.crt",
            ),
            Mistake::TakenPort => ("--redirect bind --timeout 30s", "--timeout ran out"),
        };
        let install = self.with_new_route(flags)?;
        if let (Mistake::TakenPort, Some(node)) = (mistake, self.world.nodes.last()) {
            node.sh(&format!(
                "timeout 120 socat TCP-LISTEN:{},fork /dev/null >/dev/null 2>&1 &",
                self.last_port
            ))?;
        }
        self.world.under_load("a failed install", |world| {
            expect_text(&world.towline(&install).fails()?, &[cause, "Rolling back"])
        })
    }

    fn start_until(&self, install: &str, line: &str) -> Result<Process> {
        let process = Process::start(&mut self.world.towline(install))?;
        process.until(120, line, || expect_text(&process.log(), &[line]))?;
        Ok(process)
    }

    fn kill(&mut self, line: &str) -> Result<()> {
        let install = self.with_new_route("")?;
        drop(self.start_until(&install, line)?);
        if [PREPARED, TRIAL].contains(&line) {
            return Ok(());
        }
        // Kubernetes finishes a rollout that has begun, with a pod that has passed its trial on every
        // node. The stored routes keep working, and status says how to return to only those.
        self.world
            .under_load("the rollout of a killed install, and its repair", |world| {
                let report = eventually(60, "green status", || {
                    world.towline("status --cluster").run()
                })?;
                expect_text(&report, &["under way, or was killed"])?;
                world.paste_remedy(&report)
            })
    }

    fn crash_pod(&self) -> Result<()> {
        let node = &self.world.nodes[0];
        let restarts = || {
            let pods = self.world.pods()?;
            let own = pods
                .iter()
                .filter(|pod| pod["spec"]["nodeName"] == node.name);
            anyhow::Ok(
                own.filter_map(|pod| {
                    pod["status"]["containerStatuses"][0]["restartCount"].as_u64()
                })
                .sum::<u64>(),
            )
        };
        let before = restarts()?;
        node.sh(r#"kill -9 $(ps -o pid,args | awk '$2 == "/run/towline/towline" && $3 == "run" { print $1 }')"#)?;
        eventually(90, "the restart", || check!(restarts()? > before))
    }

    fn newer_node(&self) -> Spec {
        self.world
            .images
            .bare_node(Machine::Confined, "nftables", images::NEXT_PAUSE)
    }

    fn join(&mut self) -> Result<()> {
        let node = Node::boot(&self.world.control, 3, &self.newer_node())?;
        node.await_ready(&self.world.control)?;
        self.world.nodes.push(node);
        self.repair_new_node("node3")
    }

    fn replace(&mut self) -> Result<()> {
        self.world.nodes[0].process.signal_group(Signal::SIGKILL)?;
        let install = self.with_new_route("")?;
        self.world.towline(&install).run()?;
        self.ports.insert(self.last_port);
        let report = self.world.towline("status --cluster").fails()?;
        expect_text(&report, &["node1: ", "the node is down"])?;
        shown("a dead node causes no rollback, and makes status red");

        let spec = self.newer_node();
        World::replace_node(
            &self.world.control,
            &mut self.world.nodes,
            0,
            &spec,
            NodeObject::Deleted,
        )?;
        self.repair_new_node("node1")
    }

    /// Only the first node with the newer sandbox image needs a repair, whatever has failed since.
    fn repair_new_node(&mut self, name: &str) -> Result<()> {
        self.world.await_images()?;
        if std::mem::replace(&mut self.knows_next_image, true) {
            return Ok(());
        }
        let report = eventually(90, "red status", || {
            let report = self.world.towline("status --cluster").fails()?;
            expect_text(
                &report,
                &[&format!("{name}: towline is not running: the node lacks")],
            )?;
            Ok(report)
        })?;
        self.world.paste_remedy(&report)
    }

    /// Every node pulls through each stored route, and has no other.
    fn expect_stored_routes(&self) -> Result<()> {
        let ports: Vec<_> = self.ports.iter().copied().collect();
        self.world.await_routes(&ports)?;
        for node in &self.world.nodes {
            for port in 31999..=self.last_port {
                let image = format!("127.0.0.1:{port}/app:1");
                let fetch = format!("ctr -n check content fetch --plain-http {image} 2>&1");
                if self.ports.contains(&port) {
                    node.sh(&fetch)?;
                } else {
                    // A pod that is terminating may still serve a port that was dropped.
                    let what = format!("{image} to fail on {}", node.name);
                    eventually(15, &what, || check!(node.sh(&fetch).is_err()))?;
                }
            }
        }
        Ok(())
    }

    fn expect_green(&self) -> Result<()> {
        eventually(60, "green status", || {
            self.world.towline("status --cluster").run().map(drop)
        })
    }

    /// A pod pulls from a NodePort that has no route.
    fn unrouted_port(&self) -> Result<()> {
        let (world, control) = (&self.world, &self.world.control);
        control.apply(&objects::service(
            "registry/second",
            Some("registry"),
            30500,
        ))?;
        control.apply(&objects::pod(
            "default/stuck",
            "node1",
            "127.0.0.1:30500/app:1",
        ))?;
        let report = eventually(90, "red status", || {
            world.towline("status --cluster").fails()
        })?;
        expect_text(
            &report,
            &[
                "default/stuck on node1 fails to pull 127.0.0.1:30500/app:1 from the loopback port 30500",
            ],
        )?;
        world.paste_remedy(&report)?;
        for node in &world.nodes {
            eventually(30, "the route", || {
                expect_text(&World::status(node)?["routes"].to_string(), &["30500"])
            })?;
        }
        shown("status names a pull from a port without a route, and its remedy adds the route");
        Ok(())
    }
}
