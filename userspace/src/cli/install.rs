//! The flags of `install`, `preload` and `uninstall`, and their conversion to calls into the
//! `install` module.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, builder::BoolishValueParser};

use super::{paint, run::RouteArgs};
use crate::{
    cluster::api::ConnectOptions,
    config::{self, Config, ConfigError},
    install::{self, AirgapOptions, InstallOptions, Preload, Values},
    redirect,
    route::Policy,
};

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

    /// towline's own namespace [default: towline]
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
    /// Discover the zarf namespace, before it exists
    Zarf,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DryRun {
    #[value(alias = "false")]
    None,
    /// Without asking the cluster
    Client,
    /// With what the cluster tells of its platform and its images
    #[value(alias = "true")]
    Server,
}

#[derive(Args)]
struct DryRunArgs {
    /// Change nothing, and print what would be done
    #[arg(long, env = "TOWLINE_DRY_RUN", value_enum, num_args = 0..=1, require_equals = true, default_value = "none", default_missing_value = "server")]
    dry_run: DryRun,
}

/// The flags of `towline install`.
#[derive(Args)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags")]
pub struct InstallArgs {
    /// Routes and permissions for a known tool
    #[arg(long, env = "TOWLINE_PRESET", value_enum)]
    preset: Option<Preset>,

    /// Pull nothing: send this binary in ConfigMaps, and run it in an image that the nodes have
    #[arg(long, env = "TOWLINE_AIRGAP", value_parser = BoolishValueParser::new())]
    airgap: bool,

    /// A static binary to send in place of this one, or for another architecture; repeatable
    #[arg(long, env = "TOWLINE_BINARY", value_name = "FILE", requires = "airgap")]
    binary: Vec<PathBuf>,

    /// The image to run it in, on the nodes that have it now or after an upgrade [default: each node's sandbox image]
    #[arg(
        long,
        env = "TOWLINE_HOST_IMAGE",
        value_name = "IMAGE",
        requires = "airgap"
    )]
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

    /// On OpenShift, let Zarf's pods run with their fixed user ids
    #[arg(long, env = "TOWLINE_GRANT_ZARF_SCC", value_parser = BoolishValueParser::new(), requires = "preset")]
    grant_zarf_scc: bool,

    /// How connections to a routed port get to towline [default: auto, or on OpenShift ebpf]
    #[arg(long, env = "TOWLINE_REDIRECT", value_enum)]
    redirect: Option<redirect::Choice>,

    /// A file of the chart's values, as for Helm; repeatable
    #[arg(long, env = "TOWLINE_VALUES", value_name = "FILE")]
    values: Vec<PathBuf>,

    /// One of the chart's values, such as `metrics.rules=true`; repeatable
    #[arg(
        long,
        env = "TOWLINE_SET",
        value_name = "KEY=VALUE",
        hide_env_values = true
    )]
    set: Vec<String>,

    /// How long to wait for the pods
    #[arg(long, env = "TOWLINE_TIMEOUT", value_name = "D", default_value = "10m", value_parser = config::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    mode: DryRunArgs,
    #[command(flatten)]
    routes: RouteArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl InstallArgs {
    pub async fn execute(self) -> anyhow::Result<()> {
        let is_for_zarf = matches!(self.preset, Some(Preset::Zarf));
        let mut values = self.chart_values(is_for_zarf)?;
        let sources = self
            .routes
            .sources(Policy::default(), self.node_trust_dir.is_some())?;
        let mut config = install::add_routes(&sources, &mut values)?;
        if is_for_zarf {
            config = install::add_discovery("zarf", &mut values)?;
        }
        if config == Config::default() {
            return Err(ConfigError::new(
                "no routes",
                "give --preset, --route, --discover or --config",
            )
            .into());
        }
        let options = InstallOptions {
            values,
            config,
            is_for_zarf,
            image: self.image,
            airgap: self.airgap.then_some(AirgapOptions {
                binaries: self.binary,
                host_image: self.host_image,
            }),
            timeout: self.timeout,
        };
        match (self.mode.dry_run, &self.cluster.into()) {
            (DryRun::None, connection) => install::install(connection, &options).await,
            (mode, connection) => install::dry_run(connection, &options, mode == DryRun::Client)
                .await
                .map(|yaml| paint::print(yaml.trim_end())),
        }
    }

    /// Builds the chart's values from the flags. As in Helm, a later source overrides an earlier
    /// one: first `--values` files, then `--set`, then the other flags.
    fn chart_values(&self, is_for_zarf: bool) -> Result<Values, ConfigError> {
        let mut values = Values::default();
        for file in &self.values {
            values.merge_file(file)?;
        }
        for assignment in &self.set {
            values.assign(assignment)?;
        }
        if self.cluster_wide || is_for_zarf {
            values.set("rbac.clusterWide", true);
        }
        if self.grant_zarf_scc {
            values.set("openshift.zarfGrant", true);
        }
        if self.node_trust_dir.is_some() || self.no_node_trust {
            values.set(
                "nodeTrust.dir",
                self.node_trust_dir.as_deref().unwrap_or_default(),
            );
        }
        if let Some(name) = self.redirect.and_then(|choice| choice.to_possible_value()) {
            values.set("redirect", name.get_name());
        }
        Ok(values)
    }
}

/// The flags of `towline preload`.
#[derive(Args)]
pub struct PreloadArgs {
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
    pub async fn execute(self) -> anyhow::Result<()> {
        let preload = Preload {
            binaries: self.binary,
            timeout: self.timeout,
        };
        let connection = self.cluster.into();
        if self.mode.dry_run == DryRun::None {
            return preload.apply(&connection).await;
        }
        paint::print(preload.dry_run(&connection).await?.trim_end());
        Ok(())
    }
}

/// The flags of `towline uninstall`.
#[derive(Args)]
pub struct UninstallArgs {
    /// Go ahead although pods use images on routed ports
    #[arg(long, env = "TOWLINE_FORCE", value_parser = BoolishValueParser::new())]
    force: bool,
    #[command(flatten)]
    mode: DryRunArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl UninstallArgs {
    pub async fn execute(self) -> anyhow::Result<()> {
        install::uninstall(
            &self.cluster.into(),
            self.force,
            self.mode.dry_run != DryRun::None,
        )
        .await
    }
}

fn parse_absolute(path: &str) -> Result<String, &'static str> {
    if path.starts_with('/') {
        Ok(path.into())
    } else {
        Err("it must be an absolute path on the nodes")
    }
}
