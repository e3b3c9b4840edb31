//! `towline run`: the order in which the daemon starts. `control` is what it does from then on.

mod active;
mod board;
mod certificates;
mod check;
mod control;
mod file_thread;
mod inputs;
mod route_report;
mod schedule;
mod signals;
mod table;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use board::StatusBoard;
use certificates::Certificates;
use check::CheckContext;
use control::Control;
use file_thread::FileThread;
pub use inputs::Inputs;
use inputs::Reloader;
use signals::StopSignals;
use table::Table;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    admin::{Access, Admin},
    config::{ConfigError, Sources},
    discovery::Discovery,
    log_queue,
    metrics::Metrics,
    node_trust::NodeTrust,
    redirect::{self, Redirect},
    serve::Workers,
    sys,
};

pub struct Settings {
    pub sources: Sources,
    pub redirect: redirect::Choice,
    pub cgroups: Vec<PathBuf>,
    pub ebpf_log: bool,
    pub node_trust_dir: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub admin_listen: SocketAddr,
    pub admin_socket: Option<PathBuf>,
    pub metrics_listen: Option<SocketAddr>,
    pub drain_timeout: Duration,
}

pub fn run(settings: &Settings) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let control = start(settings)?;
        control
            .run(StopSignals::listen()?, settings.drain_timeout)
            .await;
        Ok(())
    });
    // A DNS lookup may still be hanging.
    runtime.shutdown_background();
    outcome
}

fn start(settings: &Settings) -> anyhow::Result<Control> {
    // First of all, since this signal would otherwise end the process.
    let hangups = signal(SignalKind::hangup())?;
    let Inputs {
        checked,
        store,
        network,
    } = Inputs::read(&settings.sources)?;
    for path in &settings.cgroups {
        redirect::cgroup::check(path).map_err(|error| ConfigError::new("--cgroup", error))?;
    }
    let open_trust = |folder: &PathBuf| NodeTrust::open(folder, &settings.state_dir);
    let node_trust = settings
        .node_trust_dir
        .as_ref()
        .map(open_trust)
        .transpose()?;

    // No thread exists yet, so all of them inherit the reduced capabilities.
    sys::raise_file_limit();
    let mut redirect = Redirect::start(settings.redirect, &settings.cgroups, settings.ebpf_log)?;
    sys::drop_capabilities().context("cannot drop capabilities")?;
    log_queue::start_writing();
    // The loader parsed the kernel's BTF, which is megabytes.
    sys::trim_heap();
    tracing::info!(
        version = crate::VERSION,
        redirect = redirect.name(),
        "starting"
    );
    if let Some(ebpf) = redirect.ebpf() {
        ebpf.relay_log()?;
    }

    let metrics = Metrics::new(redirect.name());
    let board = Arc::new(StatusBoard::new(&mut redirect, metrics.clone()));
    board.warn("proxies", network.warnings());
    start_admin(settings, board.clone(), metrics.clone())?;
    let workers = Workers::start(metrics.refused.clone())?;
    let context = CheckContext {
        method: redirect.method(),
        workers: workers.clone(),
        network,
    };
    let tls = node_trust.as_ref().map(NodeTrust::server);
    let reloader = Reloader::new(
        settings.sources.clone(),
        checked.config.clone(),
        store,
        metrics.clone(),
    );
    Ok(Control {
        discovery: Discovery::start(checked.config),
        table: Table::new(
            redirect,
            context,
            checked.trust,
            tls,
            metrics,
            board.clone(),
        ),
        reloader: FileThread::start(reloader)?,
        certificates: node_trust
            .map(Certificates::new)
            .map(FileThread::start)
            .transpose()?,
        is_beside_another_key: false,
        hangups,
        workers,
        board,
    })
}

fn start_admin(
    settings: &Settings,
    board: Arc<StatusBoard>,
    metrics: Arc<Metrics>,
) -> anyhow::Result<()> {
    let admin = Admin::start(board, metrics)?;
    admin.listen(settings.admin_listen, Access::All);
    if let Some(address) = settings.metrics_listen {
        admin.listen(address, Access::Metrics);
    }
    if let Some(path) = &settings.admin_socket {
        admin
            .listen_privately(path)
            .with_context(|| format!("--admin-socket {}", path.display()))?;
    }
    Ok(())
}
