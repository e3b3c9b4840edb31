//! Real egress proxies, in this thread's network. Each wants the login `ann:hunter-2`.

use anyhow::Result;

use super::{Pair, Process, scratch};
use crate::{cmd, tools::Need};

pub const NEEDS: &[Need] = &[
    ("tinyproxy", "tinyproxy-bin"),
    ("microsocks", "microsocks"),
    ("socat", "socat"),
];

pub const LOGIN: &str = "ann:hunter-2";

/// tinyproxy on port 3128, with these further lines of configuration.
pub fn http(ip: &str, extra: &str) -> Result<Process> {
    let login = LOGIN.replace(':', " ");
    let config = format!("Port 3128\nListen {ip}\nBasicAuth {login}\n{extra}\n");
    let mut tinyproxy = cmd!(
        "tinyproxy",
        "-d",
        "-c",
        scratch::file("proxy.conf", config)?
    );
    Process::serve(&mut tinyproxy, &format!("{ip}:3128"))
}

/// TLS on port 3129, in front of [`http`].
pub fn https(ip: &str, pair: &Pair) -> Result<Process> {
    let (cert, key) = (pair.cert.display(), pair.key.display());
    let listen =
        format!("OPENSSL-LISTEN:3129,bind={ip},fork,reuseaddr,verify=0,cert={cert},key={key}");
    let mut socat = cmd!("socat", listen, format!("TCP:{ip}:3128"));
    Process::serve(&mut socat, &format!("{ip}:3129"))
}

/// microsocks on port 1080.
pub fn socks(ip: &str) -> Result<Process> {
    let mut microsocks = cmd!("microsocks", "-i", ip, "-u", "ann", "-P", "hunter-2");
    Process::serve(&mut microsocks, &format!("{ip}:1080"))
}
