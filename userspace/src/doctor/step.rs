//! One line of doctor's report.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{problem::Problem, text};

/// How long one step may wait for an answer.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StepVerdict {
    Ok,
    /// Pulls can work, but someone should know.
    Warn,
    Fail,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Step {
    pub route: Option<u16>,
    #[serde(rename = "step")]
    pub name: String,
    pub verdict: StepVerdict,
    pub detail: String,
    pub remedy: Option<String>,
}

impl Step {
    pub(super) fn new(verdict: StepVerdict, name: &'static str, problem: Problem) -> Self {
        Self {
            route: None,
            name: name.into(),
            verdict,
            detail: text::one_line(&problem.cause),
            remedy: problem.remedy.map(|remedy| text::one_line(&remedy)),
        }
    }

    pub(super) fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self::new(StepVerdict::Ok, name, Problem::caused_by(detail))
    }

    pub(super) fn warn(name: &'static str, cause: impl Into<String>, remedy: &str) -> Self {
        Self::new(StepVerdict::Warn, name, Problem::new(cause, remedy))
    }

    pub(super) fn fail(name: &'static str, cause: impl Into<String>, remedy: &str) -> Self {
        Self::new(StepVerdict::Fail, name, Problem::new(cause, remedy))
    }

    /// A failure for a problem from elsewhere. `otherwise` is the remedy if that has none.
    pub(super) fn fail_with(name: &'static str, problem: Problem, otherwise: &str) -> Self {
        Self::new(StepVerdict::Fail, name, problem.or_remedy(otherwise))
    }
}

pub fn has_failed(steps: &[Step]) -> bool {
    steps.iter().any(|step| step.verdict == StepVerdict::Fail)
}
