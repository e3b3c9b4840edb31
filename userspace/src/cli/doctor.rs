//! `towline doctor`: runs the checks on this node or on every node, and prints the results.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, builder::BoolishValueParser};
use serde_json::{Value, json};
use towline_base::{
    doctor_report::{DoctorReport, Step, StepVerdict, has_failed},
    text::{self, one_line},
};
use towline_cluster::{
    cluster::{api::ConnectOptions, nodes},
    survey::{NodeCommand, Scope, Survey},
};
use towline_node::doctor::{self, Finding, ImageToTry};

use super::{
    login::{LoginArgs, parse_object_name},
    paint::{self, Colour, Output, print},
    run::RunArgs,
    survey::{conclusion, with_warnings},
};
use crate::bundle::{self, Bundle};

/// The arguments of `doctor`, apart from those that it shares with other commands.
#[derive(Args)]
pub(crate) struct DoctorArgs {
    /// An image, as a pod names it, of which to fetch the manifest and one layer, and look for the others
    image: Option<String>,

    /// Try this pod's images on its node, with its pull secrets; implies --cluster
    #[arg(long, env = "TOWLINE_POD", value_name = "NAMESPACE/NAME", value_parser = parse_object_name, conflicts_with_all = ["image", "node"])]
    pub pod: Option<(String, String)>,

    /// Fetch all of the image's layers, and check their digests
    #[arg(long, env = "TOWLINE_WHOLE_IMAGE", value_parser = BoolishValueParser::new())]
    whole_image: bool,

    #[command(flatten)]
    login: LoginArgs,

    /// Also write a .tar.gz with the findings, status, pulls, logs and metrics, and without credentials
    #[arg(long, env = "TOWLINE_BUNDLE", value_name = "FILE")]
    bundle: Option<PathBuf>,
}

impl DoctorArgs {
    async fn image(&self, connection: &ConnectOptions) -> Result<Option<ImageToTry>> {
        let Some(name) = &self.image else {
            return Ok(None);
        };
        let name = name.parse()?;
        Ok(Some(ImageToTry {
            logins: self.login.logins(&name, connection).await?,
            name,
            is_whole: self.whole_image,
        }))
    }

    /// Checks this node, and returns whether no step failed.
    pub(crate) async fn show(
        &self,
        run: &RunArgs,
        connection: &ConnectOptions,
        output: Output,
    ) -> Result<bool> {
        let (image, sources) = (self.image(connection).await?, run.settings()?.sources);
        let bundle = self.bundle.as_deref().map(Bundle::create).transpose()?;
        let findings = examine_node(run, image.as_ref(), output).await;
        if let Some(mut bundle) = bundle {
            add_findings(&mut bundle, &findings)?;
            bundle::node::add(&mut bundle, &run.admin.address(), &sources).await?;
            bundle.finish()?;
        }
        Ok(conclude(&findings?, output))
    }

    /// Checks one pod, or the cluster and every node. Returns whether there is a node and no check failed.
    pub(crate) async fn show_cluster(&self, scope: &Scope, output: Output) -> Result<bool> {
        let (image, survey) = (
            self.image(&scope.connection).await?,
            Survey::begin(scope).await?,
        );
        let bundle = self.bundle.as_deref().map(Bundle::create).transpose()?;
        let findings = match &self.pod {
            Some(pod) => examine_pod(&survey, pod, output).await,
            None => examine_cluster(&survey, image.as_ref(), output).await,
        };
        if let Some(mut bundle) = bundle {
            add_findings(&mut bundle, &findings)?;
            bundle::cluster::add(&mut bundle, &survey).await?;
            bundle.finish()?;
        }
        Ok(conclude(&findings?, output))
    }
}

/// A bundle is needed most when doctor itself fails, so its error does not stop the rest.
fn add_findings(bundle: &mut Bundle, findings: &Result<Value>) -> Result<()> {
    let content = findings
        .as_ref()
        .map_err(|error| text::explain(error.as_ref()));
    bundle.add("findings.json", content.cloned())
}

fn conclude(findings: &Value, output: Output) -> bool {
    if output == Output::Json {
        paint::print_json(findings);
    }
    findings["ok"] == true
}

/// Returns the document for `--output json`. Text output shows each step as it ends.
async fn examine_node(args: &RunArgs, image: Option<&ImageToTry>, output: Output) -> Result<Value> {
    let mut steps: Vec<Step> = Vec::new();
    let report = |step: Step| {
        if output == Output::Text {
            print_step_after(steps.last(), &step);
        }
        steps.push(step);
    };
    doctor::examine(args.settings()?, &args.admin.address(), image, report).await?;
    Ok(json!(DoctorReport {
        ok: !has_failed(&steps),
        steps
    }))
}

/// The same for `--pod`.
async fn examine_pod(
    survey: &Survey,
    (namespace, name): &(String, String),
    output: Output,
) -> Result<Value> {
    let (node, steps) = survey.examine_pod(namespace, name).await?;
    if output == Output::Text {
        let previous = std::iter::once(None).chain(steps.iter().map(Some));
        previous
            .zip(&steps)
            .for_each(|(previous, step)| print_step_after(previous, step));
    }
    Ok(
        json!({ "ok": !has_failed(&steps), "pod": format!("{namespace}/{name}"), "node": node, "steps": steps }),
    )
}

/// The same for `--cluster`.
async fn examine_cluster(
    survey: &Survey,
    image: Option<&ImageToTry>,
    output: Output,
) -> Result<Value> {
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

    let texts = image.map(|image| (image.name.to_string(), String::from(image.logins.clone())));
    let command = match image.zip(texts.as_ref()) {
        Some((asked, (image, logins))) => NodeCommand::DoctorWithImage {
            image,
            logins,
            is_whole: asked.is_whole,
        },
        None => NodeCommand::Doctor,
    };
    let results = survey.ask_nodes::<DoctorReport>(command).await;
    let total = results.len();
    let reports = || results.iter().flat_map(|result| &result.outcome);
    let passed = reports().filter(|report| report.ok).count();
    let pulled = reports().filter(|report| report.has_pulled_image()).count();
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
        if let Some(ImageToTry { name, .. }) = image {
            print(format_args!(
                "{name} can be pulled on {pulled} of {total} nodes"
            ));
        }
        let count = |verdict, findings: &[Finding]| {
            findings
                .iter()
                .filter(|finding| finding.step.verdict == verdict)
                .count()
        };
        print(with_warnings(
            conclusion(count(StepVerdict::Fail, &findings), passed, total),
            count(StepVerdict::Warn, &findings) + count(StepVerdict::Warn, &node_findings),
        ));
    }
    findings.extend(node_findings);
    let ok = total > 0
        && findings
            .iter()
            .all(|finding| finding.step.verdict != StepVerdict::Fail);
    Ok(json!({ "ok": ok, "nodes": total, "passed": passed, "findings": findings }))
}

/// Prints a step, apart from the `previous` one if that is about another route.
fn print_step_after(previous: Option<&Step>, step: &Step) {
    match step.route {
        route if route == previous.and_then(|previous| previous.route) => {}
        Some(port) => print(format_args!("\nroute {port}")),
        None => print(""),
    }
    print_step(step);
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
        one_line(&name.to_string()),
        one_line(detail)
    ));
    if let Some(remedy) = remedy {
        print(format_args!("{:23}-> {}", "", one_line(remedy)));
    }
}
