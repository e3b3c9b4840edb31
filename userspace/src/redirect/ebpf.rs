//! Loads the kernel programs and keeps them attached.
//!
//! Links are never pinned: when this process ends, however it ends, the kernel detaches them.

use std::{
    collections::BTreeMap,
    fs::File,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use aya::{
    programs::{
        CgroupAttachMode, CgroupSockAddr, ProgramError, cgroup_sock_addr::CgroupSockAddrLink,
    },
    util::KernelVersion,
};
use rustix::thread::CapabilitySet;
use socket2::{Domain, Socket, Type};
use towline_common::Scope;

use super::{
    cgroup::Placement,
    maps::{Direct, Maps},
    memlock,
};
use crate::{problem::Problem, sys};

static OBJECT: &[u8] = aya::include_bytes_aligned!("towline.bpf.o");

// `getpeername` comes first, so that no socket is redirected without it.
const QUIET: [&str; 4] = [
    "towline_peer4",
    "towline_peer6",
    "towline_conn4",
    "towline_conn6",
];
const LOGGING: [&str; 4] = [
    "towline_peer4",
    "towline_peer6",
    "towline_log4",
    "towline_log6",
];

/// The programs, verified by the kernel and not attached yet.
pub struct Programs {
    object: aya::Ebpf,
    names: [&'static str; 4],
    log: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
    /// Whether the locked-memory limit left room for small maps alone.
    has_small_maps: bool,
}

impl Programs {
    pub fn load(log: bool) -> anyhow::Result<Self> {
        check_kernel()?;
        check_capabilities()?;
        memlock::within_limit(|loader, has_small_maps| Self::load_with(loader, has_small_maps, log))
    }

    fn load_with(
        loader: &mut aya::EbpfLoader,
        has_small_maps: bool,
        log: bool,
    ) -> anyhow::Result<Self> {
        let names = if log { LOGGING } else { QUIET };
        let mut object = loader.load(OBJECT).map_err(|error| {
            Problem::new(
                format!(
                    "the kernel refused towline's maps: {}",
                    crate::text::explain(&error)
                ),
                "check whether a seccomp, SELinux or AppArmor policy denies bpf()",
            )
        })?;
        let log = log
            .then(|| aya_log::EbpfLogger::init(&mut object))
            .transpose()?;
        // Without a logger nothing needs the ring, and its pages may be short.
        drop(object.take_map("AYA_LOGS"));
        let mut programs = Self {
            object,
            names,
            log,
            has_small_maps,
        };
        for name in names {
            match programs.get(name)?.load() {
                // The verifier's log is long, and its last lines hold the verdict.
                Err(ProgramError::LoadError {
                    io_error,
                    verifier_log,
                }) => {
                    let log = verifier_log.to_string();
                    let verdict = log.lines().rev().take(3).collect::<Vec<_>>().join("; ");
                    bail!("the kernel refused the program {name}: {io_error}: {verdict}");
                }
                other => other?,
            }
        }
        Ok(programs)
    }

    fn get(&mut self, name: &str) -> anyhow::Result<&mut CgroupSockAddr> {
        let program = self
            .object
            .program_mut(name)
            .with_context(|| format!("{name} is missing"))?;
        Ok(program.try_into()?)
    }

    fn attach(&mut self, cgroup: &File) -> anyhow::Result<Vec<CgroupSockAddrLink>> {
        let names = self.names;
        let attach = |name| {
            let program = self.get(name)?;
            // Links always share their hook, whatever this mode is called.
            let link = program.attach(cgroup, CgroupAttachMode::Single)?;
            Ok(program.take_link(link)?)
        };
        names.into_iter().map(attach).collect()
    }
}

/// Before 5.7 aya attaches without a link, and that would outlive the process. Anything later is
/// simply tried, since distributions backport.
pub fn check_kernel() -> anyhow::Result<()> {
    let too_old =
        KernelVersion::current().map_or(true, |kernel| kernel < KernelVersion::new(5, 7, 0));
    ensure!(
        !too_old,
        "Linux {} is too old for the eBPF redirect, which needs 5.8",
        sys::kernel_release()
    );
    Ok(())
}

pub fn check_capabilities() -> anyhow::Result<()> {
    let held = sys::capabilities();
    let needed = [
        (CapabilitySet::BPF, "CAP_BPF"),
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(c, _)| !held.contains(*c))
        .map(|(_, name)| *name)
        .collect();
    ensure!(
        missing.is_empty() || held.contains(CapabilitySet::SYS_ADMIN),
        Problem::new(
            format!("missing {}", missing.join(" and ")),
            "add BPF and NET_ADMIN to the container's capabilities and run it as user 0",
        )
    );
    Ok(())
}

pub struct Ebpf {
    /// By cgroup, with its inode, which tells when it was made anew.
    links: BTreeMap<PathBuf, (u64, Vec<CgroupSockAddrLink>)>,
    programs: Programs,
    pub maps: Maps,
    placement: Placement,
    /// Whether this process is in one of those cgroups.
    pub redirects_us: bool,
}

impl Ebpf {
    pub fn start(cgroups: &[PathBuf], log: bool) -> anyhow::Result<Self> {
        let mut programs = match Programs::load(log) {
            Err(_) if log => Programs::load(false).inspect(|_| {
                tracing::warn!(
                    "going on without --ebpf-log, for which this kernel wants CAP_PERFMON"
                );
            })?,
            loaded => loaded?,
        };
        if programs.has_small_maps {
            tracing::warn!("{}", memlock::shortage());
        }
        let maps = Maps::take(&mut programs.object)?;
        let placement = Placement::find(cgroups)?;
        let mut ebpf = Self {
            links: BTreeMap::new(),
            programs,
            maps,
            placement,
            redirects_us: false,
        };
        ebpf.attach()?;
        ebpf.learn_namespace()?;
        Ok(ebpf)
    }

    /// Attaches to the cgroups that have appeared since the last call. A failure detaches nothing.
    pub fn attach(&mut self) -> anyhow::Result<()> {
        let paths = self
            .placement
            .cgroups()
            .context("cannot list the node's cgroups")?;
        self.links.retain(|path, _| paths.contains(path));
        let mut outcome = Ok(());
        for path in paths {
            match self.attach_to(&path) {
                Ok(()) => {}
                Err(_) if matches!(self.placement, Placement::TopLevel(_)) && !path.exists() => {}
                Err(error) => {
                    outcome = Err(error.context(format!("cannot attach to {}", path.display())));
                }
            }
        }
        outcome
    }

    fn attach_to(&mut self, path: &Path) -> anyhow::Result<()> {
        let inode = path.metadata()?.ino();
        if self
            .links
            .get(path)
            .is_none_or(|(attached, _)| *attached != inode)
        {
            let links = self.programs.attach(&File::open(path)?)?;
            self.links.insert(path.to_owned(), (inode, links));
        }
        Ok(())
    }

    /// Confines the redirect to our network namespace, and tries it on a port of our own.
    fn learn_namespace(&mut self) -> anyhow::Result<()> {
        let any = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let socket = || Socket::new(Domain::IPV4, Type::STREAM, None);
        let (dead, client) = (socket()?, socket()?);
        let listener =
            TcpListener::bind(any).context("cannot listen on 127.0.0.1, as when lo is down")?;
        dead.bind(&any.into())?;
        let dialled = dead.local_addr()?;
        let port = dialled.as_socket().map_or(0, |address| address.port());

        let netns = sys::netns_cookie(&client).unwrap_or(0);
        let probe_socket = rustix::net::sockopt::socket_cookie(&client)?;
        self.maps.scope.set(
            0,
            Scope {
                netns,
                teacher: probe_socket,
            },
            0,
        )?;
        self.maps.set(port, &[listener.local_addr()?], &[])?;
        let redirected = client.connect_timeout(&dialled, Duration::from_secs(2));
        self.maps.remove(port);

        ensure!(
            self.maps.scope.get(&0, 0)?.netns != 0,
            "before Linux 5.14, towline must itself run in a cgroup that it attaches to"
        );
        self.redirects_us = redirected.is_ok();
        if self.placement.covers_us() {
            redirected
                .context("the programs are attached, but a test connection was not redirected")?;
        }
        Ok(())
    }

    /// Like [`Maps::set`], with a failure explained for the operator.
    pub fn route(
        &mut self,
        port: u16,
        listeners: &[SocketAddr],
        direct: &[SocketAddr],
    ) -> Result<Direct, Problem> {
        self.maps.set(port, listeners, direct).map_err(|error| {
            if self.programs.has_small_maps {
                memlock::shortage()
            } else {
                Problem::of(&error)
            }
        })
    }

    pub fn detach(&mut self) {
        self.links.clear();
    }

    pub fn cgroups(&self) -> impl Iterator<Item = &PathBuf> {
        self.links.keys()
    }

    /// Passes on what the programs log. Needs a runtime.
    pub fn relay_log(&mut self) -> anyhow::Result<()> {
        if let Some(mut logger) = self.programs.log.take() {
            let ring = sys::watch_readable(logger.as_fd().try_clone_to_owned()?)?;
            tokio::spawn(async move {
                while let Ok(mut ready) = ring.readable().await {
                    logger.flush();
                    ready.clear_ready();
                }
            });
        }
        Ok(())
    }
}
