//! A link with latency. The kernel may lack netem, so two TUN devices hand packets over late.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsRawFd,
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{errno::Errno, libc};

use super::{Net, Rig};

/// The node's way to the far side's `10.99.0.3` takes `round_trip`, until this is dropped.
pub struct Delayed<'a>(&'a Rig);

impl<'a> Delayed<'a> {
    pub fn new(rig: &'a Rig, round_trip: Duration) -> Result<Self> {
        let (near, far) = (
            device(&rig.node, "10.98.0.1", "10.98.0.2")?,
            device(&rig.far, "10.98.0.2", "10.98.0.1")?,
        );
        rig.node.sh("ip route add 10.99.0.3 dev late")?;
        carry(near.try_clone()?, far.try_clone()?, round_trip / 2);
        carry(far, near, round_trip / 2);
        Ok(Self(rig))
    }
}

impl Drop for Delayed<'_> {
    fn drop(&mut self) {
        for net in [&self.0.node, &self.0.far] {
            let _ = net.sh("ip link delete late");
        }
    }
}

/// TCP sees an ordinary MTU, and hands over many segments in one packet, which keeps the carrying cheap.
fn device(net: &Net, own: &str, peer: &str) -> Result<File> {
    let file = net.run(|| open_tun(b"late"))?;
    net.sh(&format!(
        "ip link set late txqueuelen 10000 up; ip addr add {own} peer {peer} dev late"
    ))?;
    Ok(file)
}

#[expect(unsafe_code, reason = "the ioctls of TUN have no safe wrapper")]
fn open_tun(name: &[u8]) -> Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    // `struct ifreq`: the name, and then the flags.
    let mut request = [0_u8; 40];
    request[..name.len()].copy_from_slice(name);
    let flags = libc::IFF_TUN | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    request[16..18].copy_from_slice(&i16::try_from(flags)?.to_ne_bytes());
    // SAFETY: the kernel reads and writes an `ifreq`, which has the size of `request`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    Errno::result(result)?;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: this ioctl takes its argument by value.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) })?;
    Ok(file)
}

/// Its threads end when the device is deleted.
fn carry(mut from: File, mut to: File, delay: Duration) {
    let (sender, line) = mpsc::channel::<(Instant, Vec<u8>)>();
    std::thread::spawn(move || {
        let mut packet = vec![0; 1 << 17];
        while let Ok(len) = from.read(&mut packet) {
            let _ = sender.send((Instant::now() + delay, packet[..len].to_vec()));
        }
    });
    std::thread::spawn(move || {
        for (due, packet) in line {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write(&packet);
        }
    });
}
