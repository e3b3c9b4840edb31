//! The flags of `install`, `values`, `preload` and `uninstall`, and their conversion to calls into the
//! `install` module.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, builder::BoolishValueParser};
use serde_json::Value;
use towline_base::{
    config::{self, ConfigError},
    progress::progress,
    route::Policy,
};
use towline_cluster::{
    cluster::api::ConnectOptions,
    install::{self, Assignment, InstallRequest, Outcome, Preload},
};
use towline_node::redirect;

use super::{paint, run::RouteArgs};

/// The flags that choose a cluster and towline's namespace, shared by every command that talks to
/// the API server as an administrator.
#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// The kubeconfig to use [default: as kubectl]
    #[arg(long, env = "TOWLINE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// Its context to use
    #[arg(long, env = "TOWLINE_CONTEXT", value_name = "NAME")]
    context: Option<String>,

    /// towline's own namespace [default: that of the only installation, or else towline; for a new one with --preset zarf, kube-system]
    #[arg(long, short, env = "TOWLINE_NAMESPACE", value_name = "NAME", value_parser = config::parse_name)]
    namespace: Option<String>,
}

impl From<ClusterArgs> for ConnectOptions {
    fn from(
        ClusterArgs {
            kubeconfig,
            context,
            namespace,
        }: ClusterArgs,
    ) -> Self {
        Self {
            kubeconfig,
            context,
            namespace,
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// Serve Zarf's registry in either of its modes, also before Zarf is there
    Zarf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DryRun {
    #[value(alias = "false")]
    None,
    /// Without asking the cluster, and so without the stored settings
    Client,
    /// With the stored settings, and what the cluster tells of its platform and its images
    #[value(alias = "true")]
    Server,
}

/// `--dry-run` of a command that can do nothing without the cluster.
#[derive(Args)]
struct DryRunArgs {
    /// Change nothing, and print what would be done
    #[arg(long, env = "TOWLINE_DRY_RUN", value_enum, num_args = 0..=1, default_value = "none", default_missing_value = "server")]
    dry_run: ServerDryRun,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ServerDryRun {
    #[value(alias = "false")]
    None,
    #[value(alias = "true")]
    Server,
}

/// The flags of `towline install`.
#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub(crate) struct InstallArgs {
    /// Routes and permissions for a known tool
    #[arg(long, env = "TOWLINE_PRESET", value_enum)]
    preset: Option<Preset>,

    /// Pull nothing: send this binary in ConfigMaps, and run it in an image that the nodes have
    #[arg(long, env = "TOWLINE_AIRGAP", value_parser = BoolishValueParser::new())]
    airgap: bool,

    /// A static binary to send in place of this one, or for another architecture; repeatable
    #[arg(long, env = "TOWLINE_BINARY", value_name = "FILE")]
    binary: Vec<PathBuf>,

    /// The image to run it in, on the nodes that have it now or after an upgrade [default: each node's sandbox image]
    #[arg(long, env = "TOWLINE_HOST_IMAGE", value_name = "IMAGE")]
    host_image: Option<String>,

    /// towline's image [default: the one in the image archive]
    #[arg(long, env = "TOWLINE_IMAGE", conflicts_with = "airgap")]
    image: Option<String>,

    /// Watch by a read-only ClusterRole, for namespaces that come and go
    #[arg(long, env = "TOWLINE_CLUSTER_WIDE", value_parser = BoolishValueParser::new())]
    cluster_wide: bool,

    /// Also speak TLS to the runtime, with a certificate in this folder of each node [default: /etc/containers/certs.d under CRI-O]
    #[arg(long, env = "TOWLINE_NODE_TRUST_DIR", value_name = "DIR", value_parser = parse_absolute)]
    node_trust_dir: Option<String>,

    /// Do not, even under CRI-O
    #[arg(long, env = "TOWLINE_NO_NODE_TRUST", value_parser = BoolishValueParser::new(), conflicts_with = "node_trust_dir")]
    no_node_trust: bool,

    /// On OpenShift, let Zarf's pods run with their fixed user ids and host ports
    #[arg(long, env = "TOWLINE_GRANT_ZARF_SCC", value_parser = BoolishValueParser::new())]
    grant_zarf_scc: bool,

    /// How connections to a routed port get to towline [default: auto, or on OpenShift ebpf]
    #[arg(long, env = "TOWLINE_REDIRECT", value_enum)]
    redirect: Option<redirect::Choice>,

    /// Keep pulled images on the nodes, in up to SIZE on each, so that pods start while the registry is away; `off` removes them
    #[arg(long, env = "TOWLINE_CACHE", value_name = "SIZE", value_parser = parse_cache_size)]
    cache: Option<String>,

    /// A file of the chart's values, as for Helm; repeatable
    #[arg(long, env = "TOWLINE_VALUES", value_name = "FILE")]
    values: Vec<PathBuf>,

    /// Values of the chart, as for Helm, such as `metrics.rules=true`; repeatable
    #[arg(
        long,
        env = "TOWLINE_SET",
        value_name = "KEY=VALUE",
        hide_env_values = true
    )]
    set: Vec<String>,

    /// Move the installation in this namespace to the one in --namespace, with its settings
    #[arg(long, env = "TOWLINE_MOVE_FROM", value_name = "NAME", value_parser = config::parse_name)]
    move_from: Option<String>,

    /// Run as towline's Zarf component: air-gapped unless installed otherwise, and only warning while Zarf is served
    #[arg(long, env = "TOWLINE_ZARF_COMPONENT", value_parser = BoolishValueParser::new(), hide = true)]
    zarf_component: bool,

    /// Start from no settings, in place of the stored ones
    #[arg(long, env = "TOWLINE_RESET", value_parser = BoolishValueParser::new())]
    reset: bool,

    /// Go ahead although that stops a working route, drops a port or a node that pods use, or the cache in an outage, or loses a setting that no flag names
    #[arg(long, env = "TOWLINE_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,

    /// How long to wait for the pods, before the install is rolled back
    #[arg(long, env = "TOWLINE_TIMEOUT", value_name = "D", default_value = "10m", value_parser = config::parse_duration)]
    timeout: Duration,

    /// Change nothing, and print what would be done
    #[arg(long, env = "TOWLINE_DRY_RUN", value_enum, num_args = 0..=1, default_value = "none", default_missing_value = "server")]
    dry_run: DryRun,
    #[command(flatten)]
    routes: RouteArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl InstallArgs {
    pub(crate) async fn execute(self) -> anyhow::Result<()> {
        let request = self.request()?;
        let connection = &self.cluster.into();
        let outcome = match (&self.move_from, self.dry_run) {
            (Some(_), DryRun::Client) => {
                let cause = "a move has to ask the cluster; use --dry-run";
                return Err(ConfigError::new("--dry-run=client", cause).into());
            }
            (Some(source), _) => Box::pin(install::relocate(connection, &request, source)).await?,
            (None, DryRun::Client) => {
                Outcome::DryRun(install::client_dry_run(connection, &request)?)
            }
            (None, DryRun::None) if self.zarf_component => {
                return Box::pin(install::install_for_zarf(connection, request)).await;
            }
            (None, _) => Box::pin(install::install(connection, &request)).await?,
        };
        match outcome {
            Outcome::DryRun(yaml) => paint::print(yaml.trim_end()),
            Outcome::Installed { next_step } => next_step.iter().for_each(progress),
        }
        Ok(())
    }

    /// Reads and checks the flags and the files that they name, as far as that needs no cluster.
    fn request(&self) -> Result<InstallRequest, ConfigError> {
        let routes = self
            .routes
            .sources(Policy::default(), self.node_trust_dir.is_some())?;
        let config_file = routes.read()?;
        routes.combine(&config_file)?;
        let mut request = InstallRequest {
            flag_values: self.flag_values(),
            routes,
            config_file,
            is_for_zarf: self.preset.is_some(),
            image: self.image.clone(),
            airgap: self.airgap,
            host_image: self.host_image.clone(),
            binaries: self.binary.clone(),
            is_dry_run: self.dry_run != DryRun::None,
            reset: self.reset,
            force: self.force,
            timeout: self.timeout,
            ..InstallRequest::default()
        };
        for file in &self.values {
            request.read_values_file(file)?;
        }
        for argument in &self.set {
            let assignments = Assignment::parse_all(argument)
                .map_err(|problem| ConfigError::new("--set", problem))?;
            request.assignments.extend(assignments);
        }
        Ok(request)
    }

    /// The chart's values that have flags of their own.
    fn flag_values(&self) -> Vec<(&'static str, Value)> {
        let mut values = Vec::new();
        if self.cluster_wide || self.preset.is_some() {
            values.push(("rbac.clusterWide", true.into()));
        }
        if self.grant_zarf_scc {
            values.push(("openshift.zarfGrant", true.into()));
        }
        if self.node_trust_dir.is_some() || self.no_node_trust {
            values.push((
                "nodeTrust.dir",
                self.node_trust_dir.as_deref().unwrap_or_default().into(),
            ));
        }
        if let Some(name) = self.redirect.and_then(|choice| choice.to_possible_value()) {
            values.push(("redirect", name.get_name().into()));
        }
        values.extend(
            self.cache
                .as_deref()
                .map(|size| ("cache.size", size.into())),
        );
        values
    }
}

/// Runs `towline values`.
pub(crate) async fn show_values(cluster: ClusterArgs) -> anyhow::Result<()> {
    paint::print(install::stored_values(&cluster.into()).await?.trim_end());
    Ok(())
}

/// The flags of `towline preload`.
#[derive(Args)]
pub(crate) struct PreloadArgs {
    /// A static binary whose launcher to use in place of this one's, or for another architecture; repeatable
    #[arg(long, env = "TOWLINE_BINARY", value_name = "FILE")]
    binary: Vec<PathBuf>,

    /// How long to wait for the images to arrive
    #[arg(long, env = "TOWLINE_TIMEOUT", value_name = "D", default_value = "10m", value_parser = config::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    mode: DryRunArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl PreloadArgs {
    pub(crate) async fn execute(self) -> anyhow::Result<()> {
        let preload = Preload {
            binaries: self.binary,
            timeout: self.timeout,
        };
        let connection = self.cluster.into();
        if self.mode.dry_run == ServerDryRun::None {
            return preload.apply(&connection).await;
        }
        paint::print(preload.dry_run(&connection).await?.trim_end());
        Ok(())
    }
}

/// The flags of `towline uninstall`.
#[derive(Args)]
pub(crate) struct UninstallArgs {
    /// Go ahead although pods use images on routed ports, or only the cache serves a route
    #[arg(long, env = "TOWLINE_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,
    #[command(flatten)]
    mode: DryRunArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl UninstallArgs {
    pub(crate) async fn execute(self) -> anyhow::Result<()> {
        install::uninstall(
            &self.cluster.into(),
            self.force,
            self.mode.dry_run == ServerDryRun::Server,
        )
        .await
    }
}

/// The chart's `cache.size`.
fn parse_cache_size(text: &str) -> Result<String, String> {
    if config::parse_bool(text) == Ok(false) {
        return Ok(String::new());
    }
    let bytes = config::parse_size(text).map_err(|problem| format!("{problem}, or `off`"))?;
    Ok(match bytes.div_ceil(1 << 20) {
        mebibytes if mebibytes.is_multiple_of(1024) || mebibytes > 999_999 => {
            format!("{}Gi", mebibytes / 1024)
        }
        mebibytes => format!("{mebibytes}Mi"),
    })
}

fn parse_absolute(path: &str) -> Result<String, &'static str> {
    if path.starts_with('/') {
        Ok(path.into())
    } else {
        Err("it must be an absolute path on the nodes")
    }
}
