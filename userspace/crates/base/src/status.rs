//! What `/status` answers and `towline status` shows.

use serde::{Deserialize, Serialize};

use crate::{
    cache_status::CacheStatus,
    clock,
    problem::Problem,
    route::{Backend, Mode, Scheme},
    text, version,
};

/// What the commands tell someone whose daemon has no route yet.
pub const HOW_ROUTES_APPEAR: &str =
    "a discovered namespace gets one with a NodePort, and Zarf's with `zarf init`";

/// The status of one daemon. A field that is missing from the JSON takes its default, so a command can
/// read the daemon of an earlier release during an upgrade.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    pub commit: String,
    /// The library that does all cryptography, and its version.
    pub crypto_module: String,
    /// Whether the node's kernel is in FIPS mode.
    pub node_in_fips_mode: bool,
    /// `ebpf` or `bind`.
    pub redirect: String,
    /// The cgroups that the eBPF programs are attached to.
    pub cgroups: Vec<String>,
    /// `None` from a release that does not confine itself.
    pub confinement: Option<Confinement>,
    pub ready: bool,
    /// Why the daemon is not ready.
    pub waiting_for: Vec<String>,
    /// What an operator should know, though pulls may work.
    pub warnings: Vec<String>,
    /// The same two lists, with cause and remedy apart.
    pub waiting_for_details: Vec<Problem>,
    pub warning_details: Vec<Problem>,
    pub routes: Vec<RouteStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheStatus>,
}

impl Status {
    /// The problem of a node in FIPS mode whose towline is not the FIPS build.
    pub fn fips_problem(&self) -> Option<Problem> {
        (self.node_in_fips_mode && !version::is_fips(&self.version)).then(|| {
            Problem::new(
                "the node is in FIPS mode, and its towline is not the FIPS build",
                "run `towline-fips install`, or with Helm use the image of `cargo xtask dist --fips`",
            )
        })
    }
}

/// What the daemon has left itself able to do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Confinement {
    pub capabilities: Vec<String>,
    /// Whether towline's own system call filter is in force.
    pub seccomp: bool,
    pub landlock: bool,
    /// The folders below which it can write.
    pub writable: Vec<String>,
    pub may_run_programs: bool,
    pub se_linux_type: Option<String>,
}

impl std::fmt::Display for Confinement {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let list = |items: &[String], none: &str| {
            if items.is_empty() {
                none.to_owned()
            } else {
                items.join(" and ")
            }
        };
        let with = |is_on| if is_on { "with" } else { "without" };
        write!(
            f,
            "keeps {}, writes to {}, {}; {} seccomp, {} Landlock",
            list(&self.capabilities, "no capability"),
            list(&self.writable, "no folder"),
            if self.may_run_programs {
                "may run programs"
            } else {
                "runs no program"
            },
            with(self.seccomp),
            with(self.landlock)
        )?;
        self.se_linux_type
            .iter()
            .try_for_each(|name| write!(f, ", as the SELinux type {name}"))
    }
}

/// The status of one route.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteStatus {
    pub port: u16,
    /// Where the route was configured or discovered.
    pub source: String,
    pub mode: Mode,
    pub upstream: String,
    pub encryption: Encryption,
    /// `namespace/name`, if the route leads to a Service.
    pub service: Option<String>,
    /// What precedes `/v2/` in the paths that manifests were last pulled from.
    pub path_prefix: String,
    pub endpoints: Vec<EndpointStatus>,
    pub health: Health,
    /// Whether the registry is away, and the cache answers in its place.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub served_from_cache: bool,
    pub in_flight: i64,
    /// Body bytes sent to clients.
    pub bytes: u64,
    /// Connections that the kernel program redirected.
    pub redirects: u64,
    pub last_error: Option<LastError>,
}

/// Whether the hop from towline to a route's registry is encrypted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encryption {
    /// Verified TLS.
    Tls,
    /// Plain HTTP.
    None,
    /// Plain HTTP that stays on the node.
    Local,
    /// What a later release may say.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Encryption {
    pub fn of(registry: &Backend) -> Self {
        match registry.origin.scheme {
            Scheme::Https => Self::Tls,
            Scheme::Http if registry.host_port.is_some() => Self::Local,
            Scheme::Http => Self::None,
        }
    }
}

/// One address of a route's registry, and whether it has failed lately.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    pub address: String,
    pub failing: bool,
}

/// A route's health, judged by what its clients got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Clients get what they ask for.
    Healthy,
    /// A pull has failed and none has got as far since, or there are no endpoints.
    Failing,
    /// No manifest, token or blob has been delivered yet.
    #[default]
    #[serde(other)]
    Unused,
}

/// The latest error that a client of a route got.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastError {
    pub time: String,
    pub message: String,
    /// The message, with cause and remedy apart.
    pub details: Problem,
}

impl LastError {
    pub fn now(problem: &Problem) -> Self {
        Self {
            time: clock::timestamp(clock::now()),
            message: text::one_line(&problem.to_string()),
            details: problem.clone(),
        }
    }
}
