//! Merges the reports of many nodes, for `towline doctor --cluster`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::step::{Step, StepVerdict};
use crate::problem::Problem;

/// One node's report. `towline doctor --output json` prints it, and `--cluster` reads it from each
/// pod.
#[derive(Deserialize, Serialize)]
pub struct Report {
    pub ok: bool,
    pub steps: Vec<Step>,
}

/// A warning or a failure in the output of `doctor --cluster`, with the nodes that report it. A
/// finding without nodes is about the cluster.
#[derive(Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub step: Step,
    pub nodes: Vec<String>,
}

impl Finding {
    pub fn of_cluster(verdict: StepVerdict, problem: Problem) -> Self {
        Self {
            step: Step::new(verdict, "cluster", problem),
            nodes: Vec::new(),
        }
    }
}

/// Merges equal warnings and failures into one finding each, failures first. `reports` has each
/// node's name, with its report or the reason why there is none.
pub fn group(reports: impl Iterator<Item = (String, Result<Report, Problem>)>) -> Vec<Finding> {
    let mut nodes_by_step: BTreeMap<Step, Vec<String>> = BTreeMap::new();
    for (node, report) in reports {
        let steps = match report {
            Ok(report) => report.steps,
            Err(problem) => vec![Step::new(StepVerdict::Fail, "node", problem)],
        };
        for step in steps
            .into_iter()
            .filter(|step| step.verdict != StepVerdict::Ok)
        {
            nodes_by_step.entry(step).or_default().push(node.clone());
        }
    }
    let mut findings: Vec<_> = nodes_by_step
        .into_iter()
        .map(|(step, nodes)| Finding { step, nodes })
        .collect();
    findings.sort_by_key(|finding| finding.step.verdict != StepVerdict::Fail);
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_findings_are_one_and_failures_come_first() {
        let report = |cause: &str| {
            let steps = vec![
                Step::ok("kernel", cause),
                Step::warn("hook", "odd", "look"),
                Step::fail("TCP", cause, "fix"),
            ];
            Ok(Report { ok: false, steps })
        };
        let reports = [
            ("a", report("x")),
            ("b", report("y")),
            ("c", report("x")),
            ("d", Err(Problem::caused_by("down"))),
        ];
        let findings = group(
            reports
                .into_iter()
                .map(|(node, report)| (node.into(), report)),
        );
        let lines: Vec<_> = findings
            .iter()
            .map(|finding| format!("{} {}", finding.step.detail, finding.nodes.concat()))
            .collect();
        assert_eq!(lines, ["x ac", "y b", "down d", "odd abc"]);
    }
}
