//! Records all traffic between a cluster's nodes, as someone on their network could.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use nix::sys::signal::Signal;
use xtask::{
    cluster::ControlPlane,
    cmd,
    cmd::Run,
    rig::{Process, scratch},
    tools,
};

use super::output::shown;

pub struct Capture {
    tcpdump: Process,
    file: PathBuf,
}

impl Capture {
    /// Leaves out port 2222, over which scenarios send their own scripts to the nodes.
    pub fn start(control: &ControlPlane) -> Result<Self> {
        tools::debian(&[("tcpdump", "tcpdump")])?;
        let file = scratch::folder("capture")?.join("nodes.pcap");
        let mut command = cmd!("tcpdump", "-w", file);
        command.words("-i br0 -Z root --immediate-mode -B 65536 not port 2222");
        let tcpdump = control.net.run(|| Process::start(&mut command))?;
        tcpdump.await_log(&["listening on br0"])?;
        Ok(Self { tcpdump, file })
    }

    /// Stops, and returns which of plain HTTP, the `login` and its password were seen.
    pub fn readable(mut self, login: &str) -> Result<Vec<&'static str>> {
        self.tcpdump.signal(Signal::SIGINT)?;
        self.tcpdump.wait(20)?;
        let large = cmd!(
            "tcpdump",
            "-n",
            "-c",
            "1",
            "-r",
            self.file,
            "src port 5000 and greater 8000"
        )
        .run()?;
        ensure!(!large.is_empty(), "no blob went from one node to another");
        let seen = String::from_utf8_lossy(&fs::read(&self.file)?).into_owned();
        fs::remove_file(&self.file)?;
        let secrets = [
            ("plain HTTP", "HTTP/1.1\r\n"),
            ("the login", &BASE64_STANDARD.encode(login)),
            (
                "the password",
                login
                    .split_once(':')
                    .map_or(login, |(_, password)| password),
            ),
        ];
        Ok(secrets
            .into_iter()
            .filter(|(_, text)| seen.contains(text))
            .map(|(name, _)| name)
            .collect())
    }

    pub fn expect_encrypted(self, login: &str) -> Result<()> {
        let readable = self.readable(login)?;
        ensure!(
            readable.is_empty(),
            "a capture between the nodes shows {readable:?}"
        );
        shown("a capture between the nodes has the blobs, and neither plain HTTP nor the password");
        Ok(())
    }
}
