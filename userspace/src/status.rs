//! What `/status` answers and `towline status` shows.

use serde::{Deserialize, Serialize};

use crate::{clock, problem::Problem, route::Mode, text};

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
    /// The same two lists, with cause and remedy apart.
    pub waiting_for_details: Vec<Problem>,
    pub warning_details: Vec<Problem>,
    pub routes: Vec<RouteStatus>,
}

impl Status {
    pub fn reasons_to_wait(&self) -> Vec<Problem> {
        details(&self.waiting_for_details, &self.waiting_for)
    }

    pub fn problems_to_know(&self) -> Vec<Problem> {
        details(&self.warning_details, &self.warnings)
    }
}

/// A daemon of an earlier release sends only the messages.
fn details(problems: &[Problem], messages: &[String]) -> Vec<Problem> {
    if problems.is_empty() {
        messages.iter().map(Problem::caused_by).collect()
    } else {
        problems.to_vec()
    }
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
    /// What precedes `/v2/` in the paths that manifests were last pulled from.
    pub path_prefix: String,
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
    /// Clients get what they ask for.
    Healthy,
    /// A pull has failed and none has got as far since, or there are no endpoints.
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
    /// The message, with cause and remedy apart.
    #[serde(default)]
    pub details: Option<Problem>,
}

impl LastError {
    pub fn now(problem: &Problem) -> Self {
        Self {
            time: clock::timestamp(clock::now()),
            message: text::one_line(&problem.to_string()),
            details: Some(problem.clone()),
        }
    }

    pub fn problem(&self) -> Problem {
        let whole_message = || Problem::caused_by(&*self.message);
        self.details.clone().unwrap_or_else(whole_message)
    }
}
