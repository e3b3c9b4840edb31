//! `towline run`: start-up order, the control loop, and the drain.

mod active;
mod signals;
mod table;

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use parking_lot::{Mutex, MutexGuard};
use signals::StopSignals;
use table::Table;
use tokio::{
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use crate::{
    admin,
    config::{Config, ConfigError, Location, Sources, Target},
    discovery::{Checked, Discovery},
    metrics::Metrics,
    node_trust::NodeTrust,
    problem::Problem,
    redirect::{self, Redirect},
    route::{Backend, Scheme},
    serve::Workers,
    status::Status,
    sys,
    trust::TrustStore,
    upstream::{Egress, Network},
};

/// A `connect` that the old program has just rewritten needs this long, at most, to arrive.
const DETACH_GRACE: Duration = Duration::from_millis(200);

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

/// Everything that the administrator supplied, read and found usable.
pub struct Inputs {
    pub checked: Checked,
    pub trust: TrustStore,
    pub network: Arc<Network>,
}

impl Inputs {
    pub fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let config = sources.load()?;
        let egress = Egress::from_environment();
        let network = Arc::new(Network::new(egress));
        let mut trust = TrustStore::new();
        check_environment(&config, &network, &trust)?;
        let checked = Checked::new(config, &mut trust)?;
        Ok(Self {
            checked,
            trust,
            network,
        })
    }
}

/// A variable that cannot be used is an error only if a route's own server depends on it.
fn check_environment(
    config: &Config,
    network: &Network,
    trust: &TrustStore,
) -> Result<(), ConfigError> {
    for route in &config.routes {
        for Target { location, tls } in route.targets() {
            let Location::Url(host) = location else {
                continue;
            };
            let refuse = |problem: &Problem| ConfigError::new(&route.place, problem);
            let backend = Backend::at(host.clone(), tls.clone().unwrap_or_default());
            let proxy = network.proxy_for(&backend, &route.policy.proxy);
            proxy.map_err(|problem| refuse(&problem))?;
            let needs_roots = host.origin.scheme == Scheme::Https && backend.tls.files.ca.is_none();
            if let Some(problem) = trust.lacks_system_roots().filter(|_| needs_roots) {
                return Err(refuse(&problem.clone().prefixed("SSL_CERT_FILE:")));
            }
        }
    }
    Ok(())
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Table>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock()
    }
}

impl admin::Subject for Shared {
    fn waiting_for(&self) -> Vec<String> {
        let reasons = self.lock().waiting_for();
        reasons.iter().map(ToString::to_string).collect()
    }

    fn status(&self) -> Status {
        self.lock().status()
    }
}

pub fn run(settings: Settings) -> anyhow::Result<()> {
    let Inputs {
        checked,
        trust,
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
    let file_limit = sys::raise_file_limit();
    let mut redirect = Redirect::start(settings.redirect, &settings.cgroups, settings.ebpf_log)?;
    sys::drop_capabilities().context("cannot drop capabilities")?;
    crate::log_queue::start_writing();
    // The loader parsed the kernel's BTF, which is megabytes.
    sys::trim_heap();
    tracing::info!(
        version = crate::VERSION,
        redirect = redirect.name(),
        "starting"
    );

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        if let Some(ebpf) = redirect.ebpf() {
            ebpf.relay_log()?;
        }
        let metrics = Metrics::new(redirect.name());
        let workers = Workers::start(file_limit, metrics.refused.clone())?;
        let table = Table::new(
            redirect,
            trust,
            node_trust,
            network,
            workers.clone(),
            metrics.clone(),
        );
        let table = Shared(Arc::new(Mutex::new(table)));

        let admin = admin::Admin::new(table.clone(), metrics.clone());
        admin.listen(settings.admin_listen, admin::Access::All);
        if let Some(address) = settings.metrics_listen {
            admin.listen(address, admin::Access::Metrics);
        }
        if let Some(path) = &settings.admin_socket {
            admin
                .listen_privately(path)
                .with_context(|| format!("--admin-socket {}", path.display()))?;
        }

        let stopping = stop_on_signal(&table, &workers, settings.drain_timeout)?;
        let discovery = Discovery::start(settings.sources, checked);
        tokio::select! {
            () = stopping => {}
            () = control(&table, discovery, &metrics) => {}
        }
        table.lock().finish();
        Ok(())
    });
    // A DNS lookup may still be hanging.
    runtime.shutdown_background();
    outcome
}

/// Keeps the table in line with the world, without end.
async fn control(table: &Shared, mut discovery: Discovery, metrics: &Metrics) {
    let every = |milliseconds| {
        let mut timer = interval(Duration::from_millis(milliseconds));
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        timer
    };
    let (mut config_poll, mut maintenance) = (every(500), every(1000));
    let mut findings = JoinSet::new();
    let mut announced = false;
    loop {
        tokio::select! {
            () = discovery.changed() => table.lock().reconcile(discovery.desired()),
            Some(Ok(finding)) = findings.join_next() => table.lock().conclude(&finding),
            _ = maintenance.tick() => table.lock().maintain(),
            _ = config_poll.tick() => {
                if let Some(good) = discovery.poll_config(&mut table.lock().trust) {
                    metrics.count_reload("config", good);
                }
            }
        }
        let mut table = table.lock();
        table.check(&mut findings);
        if !announced && findings.is_empty() && table.waiting_for().is_empty() {
            announced = true;
            sys::trim_heap();
            tracing::info!("ready");
        }
    }
}

/// The returned future ends when it is time to exit.
fn stop_on_signal(
    table: &Shared,
    workers: &Workers,
    limit: Duration,
) -> std::io::Result<impl Future<Output = ()>> {
    let mut signals = StopSignals::listen()?;
    Ok(async move {
        signals.any().await;
        let listeners = table.lock().begin_drain();
        tracing::info!(connections = workers.connections(), "detached; draining");
        let drain = async {
            sleep(DETACH_GRACE).await;
            for listener in listeners {
                listener.close().await;
            }
            workers.drained().await;
        };
        tokio::select! {
            () = drain => return,
            () = sleep(limit) => {}
            () = signals.interrupt() => {}
        }
        tracing::warn!(
            connections = workers.connections(),
            "stopping before all pulls have finished"
        );
    })
}
