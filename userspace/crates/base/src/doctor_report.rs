//! The report of `towline doctor`, step by step: what was checked, the verdict, and the remedy.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{problem::Problem, text};

/// One node's report. `towline doctor --output json` prints it, and `--cluster` reads it from each
/// pod.
#[derive(Deserialize, Serialize)]
pub struct DoctorReport {
    pub ok: bool,
    pub steps: Vec<Step>,
}

impl DoctorReport {
    /// Whether a step of this route has failed.
    pub fn fails(&self, port: u16) -> bool {
        self.failures().any(|(failed, _)| failed == port)
    }

    /// Whether this route's registry was asked, and no step failed.
    pub fn passes(&self, port: u16) -> bool {
        let is_ping = |step: &Step| step.route == Some(port) && step.name == StepName::Ping;
        self.steps.iter().any(is_ping) && !self.fails(port)
    }

    /// Whether doctor was given an image, and has got through its last step.
    pub fn has_pulled_image(&self) -> bool {
        self.steps
            .iter()
            .any(|step| step.name == StepName::Blob && step.verdict != StepVerdict::Fail)
    }

    /// The routes' failed steps, each with its route's port.
    pub fn failures(&self) -> impl Iterator<Item = (u16, &Step)> {
        self.steps
            .iter()
            .filter(|step| step.verdict == StepVerdict::Fail)
            .filter_map(|step| Some((step.route?, step)))
    }

    /// The failures on the way to a registry. They do not depend on the daemon.
    pub fn upstream_failures(&self) -> impl Iterator<Item = (u16, &Step)> {
        use StepName::{Ping, Proxy, Tcp, Tls, Token};
        self.failures()
            .filter(|(_, step)| matches!(step.name, Proxy | Tcp | Tls | Ping | Token))
    }
}

/// The outcome of a [`Step`]. Only `Fail` makes `doctor` exit with an error.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepVerdict {
    Ok,
    /// Pulls can work, but someone should know.
    Warn,
    Fail,
}

/// What a [`Step`] has checked, in about the order of the report.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepName {
    Cluster,
    Pod,
    Secret,
    Node,
    Config,
    Kernel,
    Capabilities,
    Cgroup,
    Runtime,
    Hook,
    Daemon,
    Discovery,
    Routes,
    Image,
    #[serde(rename = "without towline")]
    WithoutTowline,
    Endpoints,
    Proxy,
    #[serde(rename = "TCP")]
    Tcp,
    #[serde(rename = "TLS")]
    Tls,
    #[serde(rename = "/v2/")]
    Ping,
    Token,
    #[serde(rename = "with towline")]
    WithTowline,
    Manifest,
    Blob,
    Pulls,
    /// A step of a later release, which a pod may run.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for StepName {
    /// The same words as in JSON.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

/// One check and its outcome, which the command line prints as a line of the report.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Step {
    /// The port of the route that was checked. `None` for a step that is about no single route.
    pub route: Option<u16>,
    #[serde(rename = "step")]
    pub name: StepName,
    pub verdict: StepVerdict,
    /// What was found. For a warning or a failure, this is the cause.
    pub detail: String,
    pub remedy: Option<String>,
    /// The IP addresses of the endpoints that timed out. Only `--cluster` can tell whether their nodes
    /// are up.
    #[serde(default, rename = "timedOut", skip_serializing_if = "Vec::is_empty")]
    pub timed_out: Vec<String>,
    /// Whether the step failed for its login. Only the command that has read the pull secrets can name the one at fault.
    #[serde(
        default,
        rename = "loginRefused",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_login_refused: bool,
}

impl Step {
    pub fn new(verdict: StepVerdict, name: StepName, problem: Problem) -> Self {
        Self {
            route: None,
            name,
            verdict,
            detail: text::one_line(&problem.cause),
            remedy: problem
                .remedy
                .map(|remedy| text::one_line(&remedy.to_string())),
            timed_out: Vec::new(),
            is_login_refused: false,
        }
    }

    pub fn ok(name: StepName, detail: impl Into<String>) -> Self {
        Self::new(StepVerdict::Ok, name, Problem::caused_by(detail))
    }

    pub fn warn(name: StepName, cause: impl Into<String>, remedy: &str) -> Self {
        Self::new(StepVerdict::Warn, name, Problem::new(cause, remedy))
    }

    pub fn fail(name: StepName, cause: impl Into<String>, remedy: &str) -> Self {
        Self::new(StepVerdict::Fail, name, Problem::new(cause, remedy))
    }

    /// A failure for a problem that other code reported. `default_remedy` applies if the problem
    /// has no remedy.
    pub fn fail_with(name: StepName, problem: Problem, default_remedy: &str) -> Self {
        Self::new(StepVerdict::Fail, name, problem.or_remedy(default_remedy))
    }

    /// The cause and the remedy of a warning or a failure.
    pub fn problem(&self) -> Problem {
        Problem {
            cause: self.detail.clone(),
            remedy: self.remedy.clone().map(Into::into),
        }
    }
}

pub fn has_failed(steps: &[Step]) -> bool {
    steps.iter().any(|step| step.verdict == StepVerdict::Fail)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_keeps_its_name_whether_or_not_this_release_knows_it() {
        for (text, name) in [
            ("token", StepName::Token),
            ("/v2/", StepName::Ping),
            ("TLS", StepName::Tls),
            ("later", StepName::Other("later".into())),
        ] {
            assert_eq!(name.to_string(), text);
            assert!(serde_json::from_value::<StepName>(text.into()).unwrap() == name);
        }
    }
}
