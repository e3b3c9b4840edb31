//! A thousand stalled streams, and a flood of unfinished requests, under the chart's memory limit, in a guest, where cgroup v2 charges
//! socket buffers to the pod.

use std::{net::TcpListener, thread, time::Duration};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use xtask::{
    check,
    cluster::{ADDRESS, Kernel, Machine, Node},
    eventually, expect_text,
    rig::http::Script,
};

use super::{images::Images, output::shown, world::World};

const STREAMS: usize = 1000;

pub fn run(images: &Images) -> Result<()> {
    let spec = images.node(Machine::Guest(Kernel::V6_1), "nftables", false);
    World::with(images, &[spec], |world| {
        let origin = world.control.net.run(stalling_origin)?;
        world.deploy_registry()?;
        let mut values = world.values()?;
        values["routes"] =
            json!([values["routes"][0], { "port": 32000, "upstream": origin.url() }]);
        world.helm(&values)?;
        let node = &world.nodes[0];
        // As on a node of 16 GiB. A small guest's own limit on TCP would come before the pod's.
        node.sh("echo 190000 255000 380000 >/proc/sys/net/ipv4/tcp_mem; head -c 1048576 /dev/zero >/run/layer")?;
        ensure!(of_container(node, "cat memory.max")? == 512 << 20);

        for (streams, options) in [
            ("downloads", "--limit-rate 1"),
            ("uploads", "-H Expect: -T /run/layer"),
        ] {
            let before = origin.seen().len();
            // The clients share one emulated processor with towline, and must leave it some.
            node.sh(&format!(
                "renice -n 19 -p $(sh -c 'echo $PPID') >/dev/null
                 for _ in 1 2 3 4; do
                   curl -sZ --parallel-immediate --parallel-max 250 {options} 'http://127.0.0.1:32000/v2/a/blobs/[1-250]' >/dev/null 2>&1 &
                   echo $!
                 done >/run/clients"
            ))?;
            eventually(300, "the streams", || {
                check!(origin.seen().len() >= before + STREAMS)
            })?;
            // A slow curl still lets its kernel take gigabytes, which keeps an emulated processor busy for minutes.
            node.sh("kill -STOP $(cat /run/clients)")?;
            await_stall(node)?;
            world.expect_pulls(31999, &format!("beside {STREAMS} stalled {streams}"))?;
            let in_flight = World::status(node)?["routes"][1]["inFlight"].clone();
            ensure!(in_flight == STREAMS, "only {in_flight} are left");
            let peak = of_container(node, "cat memory.peak")? >> 20;
            shown(format_args!(
                "the container's memory has peaked at {peak} MiB"
            ));
            node.sh("kill -KILL $(cat /run/clients)")?;
        }
        flood_of_heads(world)?;
        ensure!(of_container(node, "sed -n 's/^oom_kill //p' memory.events")? == 0);
        ensure!(world.pods()?[0]["status"]["containerStatuses"][0]["restartCount"] == 0);
        shown("nothing was killed under the chart's limit of 512Mi");
        Ok(())
    })
}

/// An unprivileged user sends 9,000 heads of 60 kB, and finishes none. Each shell keeps its connections open.
fn flood_of_heads(world: &World) -> Result<()> {
    let node = &world.nodes[0];
    let flood = r#"head=$(printf 'GET /v2/ HTTP/1.1\r\nx: %060000d' 0); trap '' PIPE; ulimit -n 4096
        for _ in {1..3000}; do exec {fd}<>/dev/tcp/127.0.0.1/32000 && printf %s "$head" >&$fd; done
        touch /tmp/flooded-$$; exec sleep 600"#;
    let flood = BASE64_STANDARD.encode(flood);
    node.sh(&format!(
        "echo {flood} | base64 -d >/tmp/flood; chmod 644 /tmp/flood
         for _ in 1 2 3; do
           /usr/bin/setpriv --reuid 65534 --clear-groups bash /tmp/flood >/dev/null 2>&1 &
           echo $!
         done >/run/clients"
    ))?;
    eventually(300, "the first resets", || {
        expect_text(
            &World::status(node)?["warnings"].to_string(),
            &["memory limit of 512 MiB"],
        )
    })?;
    world.expect_pulls(31999, "during a flood of unfinished heads")?;
    eventually(600, "the whole flood", || {
        node.sh("[ $(ls /tmp/flooded-* | wc -l) = 3 ]")
    })?;
    world.expect_pulls(31999, "after 9,000 unfinished heads")?;
    let current = of_container(node, "cat memory.current")? >> 20;
    shown(format_args!("the container holds {current} MiB"));
    node.sh("kill -KILL $(cat /run/clients)").map(drop)
}

/// Waits until every buffer is full, so that the container's sockets take no more memory.
fn await_stall(node: &Node) -> Result<()> {
    let mut last = 0;
    eventually(300, "the streams to stall", || {
        thread::sleep(Duration::from_secs(5));
        let now = of_container(node, "sed -n 's/^sock //p' memory.stat")? >> 20;
        check!(now <= std::mem::replace(&mut last, now))
    })
}

/// Sends blobs of 1 GiB, and reads no upload.
fn stalling_origin() -> Result<Script> {
    let listener = TcpListener::bind((ADDRESS, 0))?;
    let socket = socket2::SockRef::from(&listener);
    socket.listen(4096)?;
    socket.set_tcp_notsent_lowat(64 << 10)?;
    Script::serve(listener, |_, request, conn| {
        if request.line.starts_with("PUT") {
            thread::sleep(Duration::from_secs(500));
        }
        conn.begin("200 OK\ncontent-length: 1073741824")?;
        let piece = vec![0; 64 << 10];
        (0..16 << 10).try_for_each(|_| conn.write(&piece))
    })
}

/// The number that a command prints in the daemon's cgroup.
fn of_container(node: &Node, command: &str) -> Result<u64> {
    let daemon = r#"ps -o pid,args | awk '$2 == "/towline" && $3 == "run" { print $1 }'"#;
    let script = format!("cd /sys/fs/cgroup$(cut -d: -f3- /proc/$({daemon})/cgroup); {command}");
    Ok(node.sh(&script)?.trim().parse()?)
}
