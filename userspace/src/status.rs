//! What `/status` answers and `towline status` shows.

use serde::{Deserialize, Serialize};

use crate::route::Mode;

/// Fields may be missing when the daemon and the command are of different releases.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub version: String,
    /// `ebpf` or `bind`.
    pub redirect: String,
    pub cgroups: Vec<String>,
    pub ready: bool,
    /// Why it is not ready.
    pub waiting_for: Vec<String>,
    /// What an operator should know, though pulls may work.
    pub warnings: Vec<String>,
    pub routes: Vec<RouteStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteStatus {
    pub port: u16,
    pub source: String,
    pub mode: Mode,
    pub upstream: String,
    /// `namespace/name`, if it leads to a Service.
    pub service: Option<String>,
    pub endpoints: Vec<EndpointStatus>,
    pub health: Health,
    pub in_flight: i64,
    pub bytes: u64,
    /// Connections that the kernel program redirected.
    pub redirects: u64,
    pub last_error: Option<LastError>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    pub address: String,
    pub failing: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// The registry answered the last request.
    Healthy,
    /// It did not, or has no endpoints.
    Failing,
    /// No request has been forwarded yet.
    #[default]
    #[serde(other)]
    Unused,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastError {
    pub time: String,
    pub message: String,
}
