//! Stopping, and handing over to a successor.

use std::{
    net::TcpStream,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use nix::sys::signal::Signal;

use crate::support::*;

#[test]
fn overlapping_instances_hand_over_with_no_failed_connection() -> Result<()> {
    let rig = Rig::new()?;
    let (_held, script) = (rig.imitate_ovn()?, says(&rig, "far")?);
    let (done, served) = (AtomicBool::new(false), AtomicU32::new(0));
    let mut current = run_for(&script, "")?;
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            while !done.load(Relaxed) && served.fetch_add(1, Relaxed) < 20_000 {
                ask(ROUTED, "GET /v2/")?.expect(200)?;
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            Ok(())
        });
        let upgrades = (0..4).try_for_each(|_| {
            std::mem::replace(&mut current, run_for(&script, "")?).stop()?;
            eventually(5, "the successor to serve", || {
                current.metric("requests_total").map(drop)
            })
        });
        done.store(true, Relaxed);
        client.join().unwrap().and(upgrades)
    })?;
    // The admin port was busy at first.
    eventually(5, "the admin port", || {
        ask("127.0.0.1:9731", "GET /readyz")?.expect(200).map(drop)
    })
}

/// Starts a download that is too large for the sockets' buffers, and sends SIGTERM.
fn terminate_during_pull(flags: &str) -> Result<(Towline, Conn, Message, Rig)> {
    let rig = Rig::new()?;
    let towline = run_for(
        &rig.script(|_, _, conn| conn.reply("200 OK", vec![7; 64 * MIB]))?,
        flags,
    )?;
    let mut conn = Conn::open(ROUTED)?;
    conn.send(GET_BLOB)?;
    let head = conn.head()?;
    towline.signal(Signal::SIGTERM)?;
    towline.await_log(&["draining"])?;
    Ok((towline, conn, head, rig))
}

#[test]
fn sigterm_detaches_and_lets_a_pull_finish() -> Result<()> {
    let (mut towline, mut conn, mut answer, _rig) = terminate_during_pull("")?;
    assert!(TcpStream::connect(ROUTED).is_err() && towline.admin("/readyz").is_err());
    conn.body(&mut answer)?;
    assert_eq!(answer.body.len(), 64 * MIB);
    assert!(towline.wait(10)?.success());
    Ok(())
}

#[test]
fn the_drain_ends_at_its_timeout() -> Result<()> {
    let (mut towline, mut conn, mut answer, _rig) = terminate_during_pull("--drain-timeout 1s")?;
    assert!(towline.wait(10)?.success());
    assert!(conn.body(&mut answer).is_err());
    towline.await_log(&["stopping before all pulls have finished"])
}
