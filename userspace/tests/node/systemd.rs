//! The notice to systemd, which the container runtime's start waits for.

use std::{fs, os::unix::net::UnixDatagram, time::Duration};

use crate::support::*;

#[test]
fn the_notice_waits_for_no_file_and_readiness_does() -> Result<()> {
    let (rig, secure, folder) = (Rig::new()?, Secure::new()?, scratch::folder("unit")?);
    let _registry = secure.start(&rig)?;
    let systemd = UnixDatagram::bind(folder.join("notify"))?;
    systemd.set_read_timeout(Some(Duration::from_secs(20)))?;
    let late = folder.join("ca.crt");
    let flags = format!(
        "--route 31999=https://{REGISTRY} --ca-file {}",
        late.display()
    );
    let towline = Towline::spawn(run_command(&flags)?.env("NOTIFY_SOCKET", folder.join("notify")))?;

    let mut notice = [0; 64];
    let length = systemd.recv(&mut notice)?;
    assert_eq!(&notice[..length], b"READY=1\n");
    await_unready(&towline, &["a usable config", "ca.crt"])?;
    fs::copy(&secure.ca.cert, late)?;
    await_all_clear(&towline)?;
    secure.pull("")
}
