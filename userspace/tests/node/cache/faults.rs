//! Disks and peers that fail.

use std::{fs, os::unix::fs::FileExt};

use super::site::*;
use crate::support::*;

/// Two nodes of which the first has the image, and the second is yet to start.
fn with_one_copy() -> Result<(Site, Process, CacheNode)> {
    let site = Site::new(2)?;
    let (registry, node) = (site.start_registry()?, site.start_node(0)?);
    site.pull(&node)?;
    site.await_copies(&[&node], 1)?;
    Ok((site, registry, node))
}

/// The second node, which has no room for a layer, and so takes each from the first.
fn start_without_room(site: &Site, first: &CacheNode) -> Result<(CacheNode, Disk)> {
    let disk = Disk::new()?;
    let node = site.start_node_in(1, &disk.0.join("cache"))?;
    await_agreement(&[first, &node])?;
    Ok((node, disk))
}

#[test]
fn a_full_or_read_only_or_vanished_disk_fails_no_pull() -> Result<()> {
    let site = Site::new(1)?;
    let (_registry, disk) = (site.start_registry()?, Disk::of_size("8m")?);
    let folder = disk.0.join("cache");
    let remount = |options: &str| cmd!("mount", "-o", format!("remount,{options}"), disk.0).run();
    remount("ro")?;
    let node = site.start_node_in(0, &folder)?;
    site.pull(&node)?;
    await_warning(
        &node.towline,
        &["the cache cannot use", "Read-only", "Pulls go on"],
    )?;

    remount("rw")?;
    assert!(fs::write(disk.0.join("ballast"), vec![0; 9 * MIB]).is_err());
    site.pull(&node)?;
    disk.make_room()?;
    for _ in 0..2 {
        node.towline.until(30, "the cache to work again", || {
            site.pull(&node)?;
            check!(node.file(site.large_layer()).exists())
        })?;
        eventually(10, "the folder to go", || Ok(fs::remove_dir_all(&folder)?))?;
        site.pull(&node)?;
    }
    node.await_saved(&["accepted"])
}

#[test]
fn the_cache_gives_way_before_the_kubelet_would_collect_images_except_for_pinned_ones() -> Result<()>
{
    let site = Site::new(1)?;
    let other = Image::random(&scratch::folder("image")?, 2, &[3 * MIB])?;
    site.registry.store(&[("other:1", &other)])?;
    let (_registry, disk) = (site.start_registry()?, Disk::of_size("20m")?);
    let node = site.start_node_in(0, &disk.0.join("cache"))?;
    site.pull(&node)?;
    site.await_copies(&[&node], 1)?;
    let job = |job: Value| -> Result<Value> {
        let mut command = towline("cache", "")?;
        command.env("TOWLINE_ADMIN_SOCKET", &node.towline.socket);
        Ok(serde_json::from_str(
            &command.feed(format!("{job}\n").as_bytes())?,
        )?)
    };
    let names = ["app:1", "other:1"].map(|name| format!("{}/{name}", node.address));
    assert!(job(json!({ "pin": [names[1]] }))?["cause"].is_string());
    assert_eq!(job(json!({ "pin": [names[0]] }))?, Value::Null);
    assert_eq!(
        job(json!({ "pull": [[names[1], "YW5uOmh1bnRlcjI="]] }))?,
        json!([null])
    );
    let await_counts = |expected: [u8; 2]| {
        node.towline.until(30, "the copies", || {
            let counts = job(json!({ "count": names }))?;
            check!(
                counts[0]["copies"] == expected[0] && counts[1]["copies"] == expected[1],
                "{counts}"
            )
        })
    };
    await_counts([1, 1])?;
    fs::write(disk.0.join("ballast"), vec![0; 13 * MIB + MIB / 2])?;
    await_counts([1, 0])?;
    await_warning(&node.towline, &["to leave 20% of the disk"])
}

#[test]
fn a_cache_that_starts_on_a_nearly_full_disk_says_that_it_has_no_room() -> Result<()> {
    let site = Site::new(1)?;
    let (_registry, disk) = (site.start_registry()?, Disk::of_size("40m")?);
    // The first leaves the cache nothing, and the second less than a layer.
    for ballast in [34 * MIB, 31 * MIB] {
        fs::write(disk.0.join("ballast"), vec![0; ballast])?;
        let node = site.start_node_in(0, &disk.0.join("cache"))?;
        await_warning(&node.towline, &["to leave 20% of the disk"])?;
        disk.make_room()?;
        node.towline.until(10, "the warning to go", || {
            let status = node.towline.status()?;
            check!(status["warnings"] == json!([]), "{status}")
        })?;
    }
    Ok(())
}

#[test]
fn a_disk_that_hangs_fails_no_pull() -> Result<()> {
    let site = Site::new(1)?;
    let (_registry, [node]) = (site.start_registry()?, site.start_nodes()?);
    site.pull(&node)?;
    site.await_copies(&[&node], 1)?;
    // Opening a pipe waits for ever.
    let file = node.file(site.large_layer());
    fs::remove_file(&file)?;
    cmd!("mkfifo", file).run()?;
    for _ in 0..3 {
        within(0.0..10.0, || site.pull(&node))?;
    }
    await_warning(&node.towline, &["is slow, so pulls pass it over"])?;
    node.towline.stop()
}

#[test]
fn a_damaged_file_fails_no_pull_here_or_on_a_peer_and_is_replaced() -> Result<()> {
    let (site, _registry, first) = with_one_copy()?;
    let (second, _disk) = start_without_room(&site, &first)?;
    let path = first.file(site.large_layer());
    let content = fs::read(&path)?;
    for node in [&first, &second] {
        fs::File::options()
            .write(true)
            .open(&path)?
            .write_all_at(b"rot", 2 * MIB as u64)?;
        let resumes = node.towline.metric("resumes_total")?;
        site.pull(node)?;
        assert_eq!(node.towline.metric("resumes_total")?, resumes + 1);
        first.towline.until(30, "a good copy", || {
            first.ask("HEAD app/manifests/1", LOGIN)?;
            std::thread::sleep(std::time::Duration::from_secs(3));
            check!(fs::read(&path)? == content)
        })?;
    }
    check!(second.bytes_from("peer") > MIB as u64)
}

#[test]
fn a_lying_peer_costs_one_pull_and_loses_that_copy() -> Result<()> {
    let (site, _registry, liar) = with_one_copy()?;
    let (node, _disk) = start_without_room(&site, &liar)?;
    // The first two blocks change places together with their checksums.
    let path = liar.file(site.large_layer());
    for (path, block) in [(path.clone(), 64 << 10), (path.with_extension("crc"), 4)] {
        let mut content = fs::read(&path)?;
        content[..2 * block].rotate_left(block);
        fs::write(path, content)?;
    }
    assert!(site.pull(&node).is_err());
    node.towline.await_log(&["sent other content"])?;
    site.pull(&node)?;
    liar.towline
        .await_log(&["removing", "its file has other content"])
}

#[test]
fn a_peer_that_is_frozen_or_firewalled_costs_a_short_wait_and_is_reported() -> Result<()> {
    let (site, _registry, peer) = with_one_copy()?;
    let (node, _disk) = start_without_room(&site, &peer)?;
    site.pull(&node)?;
    assert!(node.bytes_from("peer") > 3 * MIB as u64);

    peer.towline.signal(nix::sys::signal::Signal::SIGSTOP)?;
    within(0.0..10.0, || site.pull(&node))?;
    peer.towline.signal(nix::sys::signal::Signal::SIGCONT)?;
    let rule = "INPUT -p tcp --dport 9740 -j DROP";
    site.rig.node.sh(&format!("iptables -A {rule}"))?;
    within(0.0..10.0, || site.pull(&node))?;
    node.towline.until(40, "a warning", || {
        let warnings = node.towline.status()?["warnings"].to_string();
        expect_text(
            &warnings,
            &["cannot reach 10.99.0.1:9740", "allow TCP port 9740"],
        )
    })?;
    assert_eq!(
        node.towline.metric("cache_peers{state=\"unreachable\"}")?,
        1
    );

    site.rig.node.sh(&format!("iptables -D {rule}"))?;
    node.towline.until(30, "the peer", || {
        check!(node.towline.status()?["cache"]["reachablePeers"] == 1)
    })
}

#[test]
fn a_slow_peer_is_left_for_the_registry_midway_and_will_do_in_an_outage() -> Result<()> {
    let (site, registry, peer) = with_one_copy()?;
    let (node, _disk) = start_without_room(&site, &peer)?;
    site.rig.node.sh("ip link set lo mtu 1500
         tc qdisc add dev lo root handle 1: htb
         tc class add dev lo parent 1: classid 1:1 htb rate 8mbit
         tc filter add dev lo parent 1: protocol ip u32 match ip sport 9740 0xffff flowid 1:1")?;
    site.pull(&node)?;
    let from_peer = node.bytes_from("peer");
    assert!(node.towline.metric("resumes_total")? == 1 && from_peer < 3 * MIB as u64);
    drop(registry);
    site.pull(&node)?;
    check!(node.bytes_from("peer") > from_peer + 3 * MIB as u64)
}
