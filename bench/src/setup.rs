//! How each proxy is configured and started.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use xtask::{
    cmd,
    cmd::Run,
    rig::{Process, Towline, nginx, scratch},
};

use crate::{context::Bench, origin};

/// Which sides of a proxy have TLS.
#[derive(Clone, Copy, PartialEq)]
pub struct Sides {
    pub registry_tls: bool,
    pub runtime_tls: bool,
}

impl Sides {
    pub const PLAIN: Self = Self {
        registry_tls: false,
        runtime_tls: false,
    };
    pub const TLS_REGISTRY: Self = Self {
        registry_tls: true,
        runtime_tls: false,
    };
    pub const ALL: [Self; 4] = [
        Self::PLAIN,
        Self {
            registry_tls: false,
            runtime_tls: true,
        },
        Self::TLS_REGISTRY,
        Self {
            registry_tls: true,
            runtime_tls: true,
        },
    ];

    /// In the direction of a pull.
    pub fn name(self) -> String {
        let name = |has_tls| if has_tls { "TLS" } else { "plain" };
        format!("{} to {}", name(self.registry_tls), name(self.runtime_tls))
    }
}

/// What a peer is set up to be best at. towline has one setting for all.
#[derive(Clone, Copy, PartialEq)]
pub enum Tuning {
    Cpu,
    /// For small requests, which are slower with large buffers or pipes.
    Latency,
    /// With small buffers. A send buffer of under two loopback segments would stall on delayed ACKs.
    Memory,
}

#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub registry: &'a str,
    pub sides: Sides,
    pub tuning: Tuning,
}

impl Setup<'_> {
    /// In front of the fast origin.
    pub fn new(sides: Sides, tuning: Tuning) -> Self {
        let registry = if sides.registry_tls {
            origin::TLS
        } else {
            origin::PLAIN
        };
        Self {
            registry,
            sides,
            tuning,
        }
    }

    fn scheme(self) -> &'static str {
        if self.sides.registry_tls {
            "https"
        } else {
            "http"
        }
    }
}

pub fn start_towline(
    bench: &Bench,
    binary: &Path,
    setup: Setup,
    address: &str,
    certs: &Path,
) -> Result<Process> {
    let port = address.rsplit(':').next().context("no port")?;
    let mut command = Towline::command(binary, "run")?;
    command.words(&format!(
        "--redirect ebpf --admin-listen 127.0.0.1:0 --route {port}={}://{}",
        setup.scheme(),
        setup.registry
    ));
    if setup.sides.registry_tls {
        command.arg("--ca-file").arg(&bench.ca.cert);
    }
    if setup.sides.runtime_tls {
        command
            .arg("--node-trust-dir")
            .arg(certs)
            .arg("--state-dir")
            .arg(scratch::folder("state")?);
    }
    Ok(Towline::start(&mut command)?.into())
}

pub fn start_nginx(bench: &Bench, setup: Setup, address: &str) -> Result<Process> {
    let mut listen = address.to_owned();
    if setup.sides.runtime_tls {
        listen += " ssl";
    }
    if setup.tuning == Tuning::Memory {
        listen += " sndbuf=96k rcvbuf=64k";
    }
    let config = include_str!("../nginx.conf")
        .replace("@LISTEN@", &listen)
        .replace("@SCHEME@", setup.scheme())
        .replace("@REGISTRY@", setup.registry)
        .replace(
            "@BUFFER@",
            if setup.tuning == Tuning::Cpu {
                "256k"
            } else {
                "8k"
            },
        )
        .replace("@CERTIFICATE@", &bench.server.cert.to_string_lossy())
        .replace("@KEY@", &bench.server.key.to_string_lossy())
        .replace("@CA@", &bench.ca.cert.to_string_lossy());
    nginx(&config, 1, address)
}

pub fn start_haproxy(bench: &Bench, setup: Setup, address: &str) -> Result<Process> {
    let mut listen = address.to_owned();
    if setup.sides.runtime_tls {
        let both = bench.server.pem()? + &fs::read_to_string(&bench.server.key)?;
        listen = format!(
            "{listen} ssl crt {}",
            scratch::file("both.pem", both)?.display()
        );
    }
    let verify = format!(
        "ssl verify required ca-file {} verifyhost registry.test",
        bench.ca.cert.display()
    );
    let (buffer, tuning, splicing) = match setup.tuning {
        Tuning::Cpu => (
            "262144",
            "tune.pipesize 1048576",
            "option splice-request\noption splice-response",
        ),
        Tuning::Latency => ("16384", "", ""),
        Tuning::Memory => (
            "16384",
            "tune.rcvbuf.client 65536\ntune.rcvbuf.server 65536\ntune.sndbuf.client 98304\ntune.sndbuf.server 98304",
            "",
        ),
    };
    let config = include_str!("../haproxy.cfg")
        .replace("@LISTEN@", &listen)
        .replace("@REGISTRY@", setup.registry)
        .replace(
            "@VERIFY@",
            if setup.sides.registry_tls {
                &verify
            } else {
                ""
            },
        )
        .replace("@BUFFER@", buffer)
        .replace("@TUNING@", tuning)
        .replace("@SPLICING@", splicing);
    Process::serve(
        &mut cmd!(
            "haproxy",
            "-db",
            "-f",
            scratch::file("haproxy.cfg", config)?
        ),
        address,
    )
}

pub fn start_socat(bench: &Bench, setup: Setup, address: &str) -> Result<Process> {
    let (port, registry) = (
        address.rsplit(':').next().context("no port")?,
        setup.registry,
    );
    let [ca, cert, key] =
        [&bench.ca.cert, &bench.server.cert, &bench.server.key].map(|path| path.display());
    let mut from = if setup.sides.runtime_tls {
        format!("OPENSSL-LISTEN:{port},cert={cert},key={key},verify=0")
    } else {
        format!("TCP-LISTEN:{port}")
    };
    let mut to = if setup.sides.registry_tls {
        format!("OPENSSL:{registry},cafile={ca},verify=1")
    } else {
        format!("TCP:{registry}")
    };
    from += ",fork,reuseaddr,backlog=4096,nodelay";
    // `TCP_CONGESTION` is "reno", as in towline.
    from += ",setsockopt-listen=6:13:x72656e6f";
    to += ",nodelay";
    if setup.tuning == Tuning::Memory {
        from += ",sndbuf=98304,rcvbuf=65536";
        to += ",sndbuf=98304,rcvbuf=65536";
    }
    let buffer = if setup.tuning == Tuning::Cpu {
        "262144"
    } else {
        "8192"
    };
    Process::serve(&mut cmd!("socat", "-b", buffer, from, to), address)
}
