//! `towline doctor`: runs the checks on this node or on every node, and prints the results.

use serde_json::json;

use super::{
    paint::{self, Colour, Output, print},
    run::RunArgs,
    survey::conclusion,
};
use crate::{
    cluster::{api::ConnectOptions, nodes},
    doctor::{self, Finding, Report, Step, StepVerdict},
    survey::{NodeCommand, Survey},
    text::one_line,
};

/// Checks this node, and returns whether no step failed. Text output shows each step as it ends.
pub async fn show(args: &RunArgs, output: Output) -> anyhow::Result<bool> {
    let mut steps: Vec<Step> = Vec::new();
    let report = |step: Step| {
        if output == Output::Text {
            let starts_route = steps.last().is_none_or(|last| last.route != step.route);
            if let (true, Some(port)) = (starts_route, step.route) {
                print(format_args!("\nroute {port}"));
            }
            print_step(&step);
        }
        steps.push(step);
    };
    doctor::examine(args.settings()?, &args.admin.address(), report).await?;
    let ok = !doctor::has_failed(&steps);
    if output == Output::Json {
        paint::print_json(&Report { ok, steps });
    }
    Ok(ok)
}

/// Checks the cluster and every node, for `--cluster`. Returns whether there is a node and no check
/// failed.
pub async fn show_cluster(connection: &ConnectOptions, output: Output) -> anyhow::Result<bool> {
    let survey = Survey::begin(connection).await?;
    let cluster_findings = survey.findings().await?;
    let problems = cluster_findings
        .problems
        .into_iter()
        .map(|problem| Finding::of_cluster(StepVerdict::Fail, problem));
    let warnings = cluster_findings
        .warnings
        .into_iter()
        .map(|problem| Finding::of_cluster(StepVerdict::Warn, problem));
    let mut findings: Vec<_> = problems.chain(warnings).collect();
    if output == Output::Text {
        findings.iter().for_each(print_finding);
    }

    let results = survey.ask_nodes::<Report>(NodeCommand::Doctor).await;
    let total = results.len();
    let passed = results
        .iter()
        .filter(|result| result.outcome.as_ref().is_ok_and(|report| report.ok))
        .count();
    let silent = results.iter().filter(|result| result.is_silent);
    let dead = survey.addresses_on_dead_nodes(
        &silent
            .map(|result| result.node.as_str())
            .collect::<Vec<_>>(),
    );
    let mut node_findings = doctor::group(
        results
            .into_iter()
            .map(|result| (result.node, result.outcome)),
    );
    doctor::blame_dead_nodes(&mut node_findings, &dead);
    if output == Output::Text {
        node_findings.iter().for_each(print_finding);
        let problems = findings
            .iter()
            .filter(|finding| finding.step.verdict == StepVerdict::Fail);
        print(conclusion(problems.count(), passed, total));
    }
    findings.extend(node_findings);
    let ok = total > 0
        && findings
            .iter()
            .all(|finding| finding.step.verdict != StepVerdict::Fail);
    if output == Output::Json {
        paint::print_json(
            &json!({ "ok": ok, "nodes": total, "passed": passed, "findings": findings }),
        );
    }
    Ok(ok)
}

/// Prints a step, and below it the nodes that reported it.
fn print_finding(Finding { step, nodes }: &Finding) {
    print_step(step);
    if !nodes.is_empty() {
        let route = step
            .route
            .map(|port| format!("route {port}, "))
            .unwrap_or_default();
        print(format_args!(
            "{:23}{route}on {}",
            "",
            one_line(&nodes::format_names(nodes))
        ));
    }
}

/// Prints a step and its remedy. The step may come from a pod, so its text is untrusted and is
/// escaped.
fn print_step(
    Step {
        name,
        verdict,
        detail,
        remedy,
        ..
    }: &Step,
) {
    let mark = match verdict {
        StepVerdict::Ok => Colour::Green.paint("ok  "),
        StepVerdict::Warn => Colour::Yellow.paint("warn"),
        StepVerdict::Fail => Colour::Red.paint("FAIL"),
    };
    print(format_args!(
        "{mark}  {:<15}  {}",
        one_line(name),
        one_line(detail)
    ));
    if let Some(remedy) = remedy {
        print(format_args!("{:23}-> {}", "", one_line(remedy)));
    }
}
