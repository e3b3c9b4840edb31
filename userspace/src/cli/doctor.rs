//! `towline doctor`.

use serde_json::json;

use super::{
    paint::{self, Colour, Output, print},
    run::RunArgs,
};
use crate::{
    cluster::{api::ConnectOptions, nodes},
    doctor::{self, Finding, Report, Step, StepVerdict},
    survey::{NodeCommand, Survey},
    text::one_line,
};

pub async fn show(args: &RunArgs, output: Output) -> anyhow::Result<bool> {
    let mut steps: Vec<Step> = Vec::new();
    let report = |step: Step| {
        if output == Output::Text {
            let starts_route = steps.last().is_none_or(|last| last.route != step.route);
            if let (true, Some(port)) = (starts_route, step.route) {
                print(format_args!("\nroute {port}"));
            }
            describe(&step);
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

pub async fn show_cluster(connection: &ConnectOptions, output: Output) -> anyhow::Result<bool> {
    let survey = Survey::begin(connection).await?;
    let of_cluster = survey.findings().await?;
    let problems = of_cluster
        .problems
        .into_iter()
        .map(|problem| Finding::of_cluster(StepVerdict::Fail, problem));
    let warnings = of_cluster
        .warnings
        .into_iter()
        .map(|problem| Finding::of_cluster(StepVerdict::Warn, problem));
    let mut findings: Vec<_> = problems.chain(warnings).collect();
    if output == Output::Text {
        findings.iter().for_each(describe_finding);
    }

    let answers = survey.ask_nodes::<Report>(NodeCommand::Doctor).await;
    let total = answers.len();
    let passed = answers
        .iter()
        .filter(|answer| answer.outcome.as_ref().is_ok_and(|report| report.ok))
        .count();
    let of_nodes = doctor::group(
        answers
            .into_iter()
            .map(|answer| (answer.node, answer.outcome)),
    );
    if output == Output::Text {
        of_nodes.iter().for_each(describe_finding);
        print(format_args!("{passed} of {total} nodes pass"));
    }
    findings.extend(of_nodes);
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

fn describe_finding(Finding { step, nodes }: &Finding) {
    describe(step);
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

/// A step from a pod is text from outside.
fn describe(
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
