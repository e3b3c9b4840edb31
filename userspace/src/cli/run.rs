//! The flags of `towline run`, and their conversion to the daemon's settings. `doctor` takes the
//! same flags, and `install` takes those that define routes.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use towline_base::{
    config::{
        self, Config, ConfigError, DiscoverConfig, Location, RouteConfig, ServerSpec, Sources,
    },
    route::{Host, Policy, Scheme, TlsSettings, TrustFiles},
};
use towline_node::{admin, daemon::Settings, redirect};

use super::logging::LogArgs;

/// The flags of `run`, `doctor` and `bench`.
#[derive(Args)]
pub(crate) struct RunArgs {
    #[command(flatten)]
    pub routes: RouteArgs,

    /// How long a request may wait for a registry that is unavailable or busy [default: 20s]
    #[arg(long, env = "TOWLINE_HOLD_TIMEOUT", value_name = "D", value_parser = config::parse_timeout, help_heading = "Routes")]
    hold_timeout: Option<Duration>,

    /// How long a registry that has a request may take to answer [default: 5m, or the hold timeout if longer]
    #[arg(long, env = "TOWLINE_ANSWER_TIMEOUT", value_name = "D", value_parser = config::parse_timeout, help_heading = "Routes")]
    answer_timeout: Option<Duration>,

    /// How long a blob may stand still before it is resumed [default: 15s]
    #[arg(long, env = "TOWLINE_STALL_TIMEOUT", value_name = "D", value_parser = config::parse_timeout, help_heading = "Routes")]
    stall_timeout: Option<Duration>,

    /// Fetch an image's manifests and small layers before the runtime asks for them
    #[arg(long, env = "TOWLINE_READ_AHEAD", value_parser = BoolishValueParser::new(), num_args = 0..=1, default_value = "false", default_missing_value = "true", hide_default_value = true, hide_possible_values = true, value_name = "BOOL", action = clap::ArgAction::Set, help_heading = "Routes")]
    read_ahead: bool,

    /// How connections to a routed port get to towline
    #[arg(
        long,
        env = "TOWLINE_REDIRECT",
        value_enum,
        default_value = "auto",
        help_heading = "Node"
    )]
    redirect: redirect::Choice,

    /// A cgroup v2 directory to attach to; repeatable [default: all of the node]
    #[arg(
        long,
        env = "TOWLINE_CGROUP",
        value_name = "PATH",
        value_delimiter = ',',
        help_heading = "Node"
    )]
    cgroup: Vec<PathBuf>,

    /// Also speak TLS to the runtime, and keep a certificate for that in DIR/<host:port>/
    #[arg(
        long,
        env = "TOWLINE_NODE_TRUST_DIR",
        value_name = "DIR",
        help_heading = "Node"
    )]
    node_trust_dir: Option<PathBuf>,

    /// Where the key for --node-trust-dir is kept
    #[arg(
        long,
        env = "TOWLINE_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/towline",
        help_heading = "Node"
    )]
    state_dir: PathBuf,

    /// How long pulls in flight get to finish after a signal to stop
    #[arg(long, env = "TOWLINE_DRAIN_TIMEOUT", value_name = "D", default_value = "2m", value_parser = config::parse_duration, help_heading = "Node")]
    drain_timeout: Duration,

    #[command(flatten)]
    pub admin: AdminArgs,

    /// A second address, which serves /metrics alone
    #[arg(long, env = "TOWLINE_METRICS_LISTEN", value_name = "ADDR", value_parser = parse_listen, help_heading = "Observing")]
    metrics_listen: Option<SocketAddr>,

    #[command(flatten)]
    pub log: LogArgs,

    /// Log each redirect from the kernel; older kernels want `CAP_PERFMON` for this
    #[arg(long, env = "TOWLINE_EBPF_LOG", value_parser = BoolishValueParser::new(), help_heading = "Observing")]
    ebpf_log: bool,

    /// Start only if the config file would load, without serving its routes; for install's trial pods
    #[arg(long, env = "TOWLINE_CHECK_CONFIG", value_parser = BoolishValueParser::new(), hide = true)]
    pub check_config: bool,
}

/// The flags that say where the daemon's admin server listens. `status`, `probe` and `doctor` use
/// the same flags to find that server.
#[derive(Args)]
pub(crate) struct AdminArgs {
    /// The address of /healthz, /readyz, /status and /metrics
    #[arg(long, env = "TOWLINE_ADMIN_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:9731", value_parser = parse_listen, help_heading = "Observing")]
    admin_listen: SocketAddr,

    /// A Unix socket with the same content, which belongs to one instance alone
    #[arg(
        long,
        env = "TOWLINE_ADMIN_SOCKET",
        value_name = "PATH",
        help_heading = "Observing"
    )]
    admin_socket: Option<PathBuf>,
}

impl AdminArgs {
    /// The address at which to query the daemon: the Unix socket if one is given, or else TCP.
    pub(crate) fn address(&self) -> admin::Address {
        self.admin_socket
            .clone()
            .map_or(admin::Address::Tcp(self.admin_listen), admin::Address::Unix)
    }
}

/// The flags that define routes, shared by `run`, `doctor` and `install`.
#[derive(Args)]
pub(crate) struct RouteArgs {
    /// A YAML file of routes, reloaded when it changes
    #[arg(
        long,
        env = "TOWLINE_CONFIG",
        value_name = "FILE",
        help_heading = "Routes"
    )]
    pub config: Option<PathBuf>,

    /// Lead 127.0.0.1:PORT to the registry at URL; repeatable
    #[arg(
        long,
        env = "TOWLINE_ROUTE",
        value_name = "PORT=URL",
        value_delimiter = ',',
        hide_env_values = true,
        help_heading = "Routes"
    )]
    route: Vec<String>,

    /// Route every TCP NodePort of this namespace's Services; repeatable
    #[arg(long, env = "TOWLINE_DISCOVER", value_name = "NAMESPACE", value_delimiter = ',', value_parser = config::parse_name, help_heading = "Routes")]
    pub discover: Vec<String>,

    /// The CAs to trust, in place of the system's: for each https:// --route, or without one for --discover
    #[arg(
        long,
        env = "TOWLINE_CA_FILE",
        hide_env_values = true,
        value_parser = config::parse_trust_path,
        value_name = "FILE",
        help_heading = "Routes"
    )]
    ca_file: Option<PathBuf>,

    /// A client certificate for the same routes, which makes them pull-only
    #[arg(
        long,
        env = "TOWLINE_CERT_FILE",
        hide_env_values = true,
        value_parser = config::parse_trust_path,
        value_name = "FILE",
        requires = "key_file",
        help_heading = "Routes"
    )]
    cert_file: Option<PathBuf>,

    /// The client certificate's key
    #[arg(
        long,
        env = "TOWLINE_KEY_FILE",
        hide_env_values = true,
        value_parser = config::parse_trust_path,
        value_name = "FILE",
        requires = "cert_file",
        help_heading = "Routes"
    )]
    key_file: Option<PathBuf>,

    /// The name to verify for the same routes, in place of the server's host
    #[arg(long, env = "TOWLINE_SERVER_NAME", value_name = "NAME", value_parser = config::parse_server_name, help_heading = "Routes")]
    server_name: Option<String>,
}

impl RouteArgs {
    pub(crate) fn is_empty(&self) -> bool {
        self.config.is_none() && self.route.is_empty() && self.discover.is_empty()
    }

    /// Parses the routes that the flags define, and pairs them with the config file's path.
    /// `node_trust` says whether towline also speaks TLS to the runtime.
    pub(crate) fn sources(
        &self,
        defaults: Policy,
        node_trust: bool,
    ) -> Result<Sources, ConfigError> {
        let identity = self.cert_file.clone().zip(self.key_file.clone());
        let tls = TlsSettings {
            files: TrustFiles {
                ca: self.ca_file.clone(),
                identity,
            },
            server_name: self.server_name.clone(),
            secret: None,
        };

        let mut flags = Config::default();
        for (index, text) in self.route.iter().enumerate() {
            // Errors do not quote the flag's value, because the URL might hold a password.
            let (port, url) = text.split_once('=').unwrap_or(("", ""));
            let port = config::parse_port(port).map_err(|problem| {
                ConfigError::new(
                    format!("--route number {}", index + 1),
                    format!("expected PORT=URL, and {problem}"),
                )
            })?;
            let place = format!("--route {port}");
            let host: Host = url
                .parse()
                .map_err(|problem| ConfigError::new(&place, problem))?;
            let tls = (host.origin.scheme == Scheme::Https).then(|| tls.clone());
            let registry = ServerSpec {
                location: Location::Url(host),
                tls,
            };
            flags.routes.push(RouteConfig {
                place,
                port,
                registry,
                realm: None,
                policy: defaults.clone(),
            });
        }
        // Beside an https:// route the flags are that route's, since a discovered registry may speak plain HTTP.
        let has_https_route = flags.tls_settings().next().is_some();
        let discover_tls = (tls != TlsSettings::default() && !has_https_route).then_some(tls);
        if discover_tls.is_some() && self.discover.is_empty() {
            return Err(ConfigError::new(
                "--ca-file, --cert-file and --server-name",
                "they apply to the https:// --route or the --discover beside them, and there is none; repeat that flag, or give `tls` in the config file",
            ));
        }
        flags
            .discover
            .extend(self.discover.iter().map(|namespace| DiscoverConfig {
                place: format!("--discover {namespace}"),
                namespace: namespace.clone(),
                tls: discover_tls.clone(),
                zarf_proxy: false,
                policy: defaults.clone(),
            }));
        Ok(Sources {
            flags,
            file: self.config.clone(),
            defaults,
            node_trust,
        })
    }
}

impl RunArgs {
    pub(crate) fn settings(&self) -> Result<Settings, ConfigError> {
        let mut defaults = Policy::default();
        defaults.hold_timeout = self.hold_timeout.unwrap_or(defaults.hold_timeout);
        defaults.answer_timeout = self.answer_timeout;
        defaults.read_ahead = self.read_ahead;
        defaults.stall_timeout = self.stall_timeout.unwrap_or(defaults.stall_timeout);
        Ok(Settings {
            sources: self
                .routes
                .sources(defaults, self.node_trust_dir.is_some())?,
            redirect: self.redirect,
            cgroups: self.cgroup.clone(),
            ebpf_log: self.ebpf_log,
            node_trust_dir: self.node_trust_dir.clone(),
            state_dir: self.state_dir.clone(),
            admin_listen: self.admin.admin_listen,
            admin_socket: self.admin.admin_socket.clone(),
            metrics_listen: self.metrics_listen,
            drain_timeout: self.drain_timeout,
        })
    }
}

/// Parses a listen address. Besides `IP:PORT`, accepts `:9731`, `localhost:9731`, and an IPv6
/// address without brackets, which is how the downward API gives one.
fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
    let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
        let host = match host.trim_matches(['[', ']']) {
            "" => "0.0.0.0",
            "localhost" => "127.0.0.1",
            other => other,
        };
        Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
    });
    parsed.ok_or("expected an IP address and a port, as in 127.0.0.1:9731")
}
