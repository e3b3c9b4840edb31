//! What `install` prints last: the new pods' warnings, and whether their routes work.
//!
//! A pod is ready whatever its registries do, so a wrong CA or port would otherwise show only in the first pull.

use std::collections::{BTreeMap, BTreeSet};

use towline_base::{
    doctor_report::DoctorReport,
    progress::progress,
    status::{HOW_ROUTES_APPEAR, Status},
    text::one_line,
};

use super::{
    ask::{self, NodeResult},
    command::NodeCommand,
};
use crate::cluster::{api::Cluster, nodes};

/// The most routes whose failure is printed. A discovered namespace may have hundreds of NodePorts.
const MAX_FAILURES: usize = 10;

/// Nothing here fails the install: a registry may be meant to come later.
pub(crate) async fn report_on_install(cluster: &Cluster) {
    let (snapshot, results) = match ask::own_statuses(cluster).await {
        Ok(found) => found,
        Err(error) => {
            return progress(format_args!(
                "note: not asking the pods for warnings: {error:#}"
            ));
        }
    };
    print_warnings(&results);

    // Nodes share their routes, so one stands for the rest.
    let mut answers = results
        .iter()
        .filter_map(|result| Some((result.node.as_str(), result.outcome.as_ref().ok()?)));
    match answers.next() {
        Some((_, status)) if status.routes.is_empty() => {
            progress(format_args!("There is no route yet: {HOW_ROUTES_APPEAR}."));
        }
        Some((node, _)) => {
            let pod = ask::serving_pods(&snapshot)[node];
            match ask::ask_pod(cluster, pod, NodeCommand::Doctor).await {
                Some(report) => print_routes(node, &report),
                None => progress(
                    "note: the routes were not tried; `towline doctor --cluster` does that",
                ),
            }
        }
        None => {}
    }
}

/// Prints each distinct warning, such as of a fallback to bind, with the nodes that have it.
fn print_warnings(results: &[NodeResult<Status>]) {
    let mut nodes_by_warning: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for result in results {
        let warnings = match &result.outcome {
            Ok(status) => status.warnings.clone(),
            Err(problem) if result.pod.is_some() => vec![problem.to_string()],
            Err(_) => Vec::new(),
        };
        for warning in warnings {
            nodes_by_warning
                .entry(warning)
                .or_default()
                .push(&result.node);
        }
    }
    for (warning, names) in nodes_by_warning {
        progress(format_args!(
            "warning on {}: {warning}",
            nodes::format_names(names)
        ));
    }
}

fn print_routes(node: &str, report: &DoctorReport) {
    let mut failures = BTreeMap::new();
    for (port, step) in report.failures() {
        failures.entry(port).or_insert_with(|| step.problem());
    }
    for (port, problem) in failures.iter().take(MAX_FAILURES) {
        progress(one_line(&format!(
            "warning: route {port} does not work on {node}: {problem}"
        )));
    }
    let ports: BTreeSet<_> = report.steps.iter().filter_map(|step| step.route).collect();
    progress(format_args!(
        "{} of {} routes work on {node}.",
        ports.len() - failures.len(),
        ports.len()
    ));
}
