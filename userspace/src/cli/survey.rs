//! `towline status --cluster`: prints the cluster-wide findings, and a row for each route and each node.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use towline_base::{
    problem::Problem,
    status::{Encryption, HOW_ROUTES_APPEAR, Health, RouteStatus, Status},
    text::one_line,
};
use towline_cluster::{
    cluster::nodes,
    survey::{NodeCommand, NodeResult, Scope, StuckPod, Survey},
};

use super::{
    paint::{self, Colour, Output, print},
    status::{describe_cache, encryption_cell},
};

/// The document that `--output json` prints.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ClusterStatus {
    nodes: Vec<NodeStatus>,
    /// The cluster-wide problems, which no single pod of towline can see.
    problems: Vec<String>,
    warnings: Vec<String>,
    stuck_pods: Vec<StuckPod>,
}

/// One node's entry in the JSON document, and its row in the table.
#[derive(Serialize)]
struct NodeStatus {
    name: String,
    pod: Option<String>,
    status: Option<Status>,
    /// Why `status` is `None`, or a failure that it does not show.
    problem: Option<String>,
}

/// Prints the status. Returns whether there is a node, every node is healthy, and the cluster has
/// no problem.
pub(crate) async fn show(scope: &Scope, output: Output) -> anyhow::Result<bool> {
    let survey = Survey::begin(scope).await?;
    let findings = survey.findings().await?;
    let messages = |list: &[Problem]| {
        list.iter()
            .map(|problem| one_line(&problem.to_string()))
            .collect::<Vec<_>>()
    };
    let problems = messages(&findings.problems);
    let warnings = messages(&findings.warnings);
    // Print the findings before asking the nodes. A node that has just died delays the table until
    // the request to that node times out.
    if output == Output::Text {
        print_findings(&findings.problems, &findings.warnings);
    }

    let results = survey.ask_nodes(NodeCommand::Status).await;
    let nodes: Vec<_> = results
        .into_iter()
        .map(|result| NodeStatus::new(result, &survey))
        .collect();
    let is_healthy =
        problems.is_empty() && !nodes.is_empty() && nodes.iter().all(NodeStatus::is_healthy);
    match output {
        Output::Text => {
            if !nodes.is_empty() {
                print_routes(&nodes);
                print_caches(&nodes);
                print_nodes(&nodes);
                print_unused(&nodes);
            }
            let passed = nodes.iter().filter(|node| node.is_healthy()).count();
            let statuses = nodes.iter().flat_map(|node| &node.status);
            let of_nodes: BTreeSet<_> = statuses.flat_map(|status| &status.warnings).collect();
            let conclusion = conclusion(problems.len(), passed, nodes.len());
            print(format_args!(
                "\n{}",
                with_warnings(conclusion, warnings.len() + of_nodes.len())
            ));
        }
        Output::Json => paint::print_json(&ClusterStatus {
            nodes,
            problems,
            warnings,
            stuck_pods: findings.stuck_pods,
        }),
    }
    Ok(is_healthy)
}

pub(crate) fn print_findings(problems: &[Problem], warnings: &[Problem]) {
    for (list, mark) in [
        (problems, Colour::Red.paint("problem:")),
        (warnings, Colour::Yellow.paint("warning:")),
    ] {
        for finding in list {
            print(format_args!("{mark} {}", one_line(&finding.to_string())));
        }
    }
}

/// Adds the number of `warnings` to a command's last line.
pub(crate) fn with_warnings(conclusion: String, warnings: usize) -> String {
    match warnings {
        0 => conclusion,
        1 => format!("{conclusion}, with 1 warning"),
        _ => format!("{conclusion}, with {warnings} warnings"),
    }
}

/// The last line of `status --cluster` and `doctor --cluster`. It says that the nodes pass only if the
/// cluster has no `problems` either.
pub(crate) fn conclusion(problems: usize, passed: usize, total: usize) -> String {
    let cluster = match (problems, total) {
        (0, 0) => return "no node matches towline's nodeSelector, affinity and tolerations".into(),
        (0, _) => return format!("{passed} of {total} nodes pass"),
        (1, _) => "the cluster has 1 problem".into(),
        _ => format!("the cluster has {problems} problems"),
    };
    match total - passed {
        0 => cluster,
        failed => format!("{cluster}, and {failed} of {total} nodes fail"),
    }
}

/// Prints a row for each route that any node has.
fn print_routes(nodes: &[NodeStatus]) {
    let mut routes: BTreeMap<(u16, &str, Encryption), Vec<Health>> = BTreeMap::new();
    for route in nodes
        .iter()
        .flat_map(|node| &node.status)
        .flat_map(|status| &status.routes)
    {
        let destination = route.service.as_deref().unwrap_or(&route.upstream);
        routes
            .entry((route.port, destination, route.encryption))
            .or_default()
            .push(route.health);
    }
    let row = |((port, destination, encryption), healths): ((u16, &str, _), Vec<Health>)| {
        let failing = healths
            .iter()
            .filter(|health| **health == Health::Failing)
            .count();
        [
            (Colour::Plain, port.to_string()),
            (Colour::Plain, destination.to_owned()),
            encryption_cell(encryption),
            (Colour::Plain, healths.len().to_string()),
            (
                if failing > 0 {
                    Colour::Red
                } else {
                    Colour::Plain
                },
                failing.to_string(),
            ),
        ]
    };
    if !routes.is_empty() {
        print(format_args!(
            "{}\n",
            paint::table(
                ["ROUTE", "LEADS TO", "ENCRYPTED", "NODES", "FAILING"],
                routes.into_iter().map(row)
            )
        ));
    }
}

/// Status knows a route only by its pulls, so this says where there have been none.
fn print_unused(nodes: &[NodeStatus]) {
    let statuses = || nodes.iter().flat_map(|node| &node.status);
    let mut is_used: BTreeMap<u16, bool> = BTreeMap::new();
    for route in statuses().flat_map(|status| &status.routes) {
        *is_used.entry(route.port).or_default() |= route.health != Health::Unused;
    }
    let unused = is_used.iter().filter(|(_, is_used)| !**is_used);
    let unused: Vec<_> = unused.map(|(port, _)| port.to_string()).collect();
    if !unused.is_empty() {
        print(format_args!(
            "\nNo pull has used {} since the pods started. `towline doctor --cluster` tries each route.",
            nodes::format_names(unused)
        ));
    } else if is_used.is_empty() && statuses().next().is_some() {
        print(format_args!(
            "\nThere is no route yet: {HOW_ROUTES_APPEAR}."
        ));
    }
}

/// Prints a row for each node that has a cache.
fn print_caches(nodes: &[NodeStatus]) {
    let row = |node: &NodeStatus| {
        let [space, peers] = describe_cache(node.status.as_ref()?.cache.as_ref()?);
        Some([node.name.clone(), space, peers].map(|text| (Colour::Plain, text)))
    };
    let rows: Vec<_> = nodes.iter().filter_map(row).collect();
    if !rows.is_empty() {
        print(format_args!(
            "{}\n",
            paint::table(["NODE", "CACHE", "PEERS"], rows.into_iter())
        ));
    }
}

/// Prints the table of nodes, the builds that they run, and then each distinct note with the nodes that it applies to.
fn print_nodes(nodes: &[NodeStatus]) {
    let heading = [
        "NODE",
        "STATE",
        "VERSION",
        "REDIRECT",
        "ROUTES",
        "IN FLIGHT",
        "SENT",
        "POD",
    ];
    print(paint::table(heading, nodes.iter().map(NodeStatus::row)));
    let builds: BTreeSet<_> = nodes
        .iter()
        .flat_map(|node| &node.status)
        .map(|status| (&status.version, &status.commit, &status.crypto_module))
        .collect();
    for (version, commit, module) in builds {
        print(one_line(&format!(
            "{version} is commit {commit}, with {module}"
        )));
    }
    let mut nodes_by_note: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for node in nodes {
        for note in node.notes() {
            nodes_by_note.entry(note).or_default().push(&node.name);
        }
    }
    if !nodes_by_note.is_empty() {
        print("");
    }
    for (note, names) in nodes_by_note {
        print(one_line(&format!("{}: {note}", nodes::format_names(names))));
    }
}

fn failing_routes(status: &Status) -> impl Iterator<Item = &RouteStatus> {
    status
        .routes
        .iter()
        .filter(|route| route.health == Health::Failing)
}

impl NodeStatus {
    fn new(
        NodeResult {
            node, pod, outcome, ..
        }: NodeResult<Status>,
        survey: &Survey,
    ) -> Self {
        let problem = match &outcome {
            Ok(status) => survey
                .unseen_failure(&node, status)
                .or_else(|| status.fips_problem()),
            Err(problem) => Some(problem.clone()),
        };
        Self {
            name: node,
            pod,
            problem: problem.as_ref().map(ToString::to_string),
            status: outcome.ok(),
        }
    }

    fn is_healthy(&self) -> bool {
        self.problem.is_none()
            && self
                .status
                .as_ref()
                .is_some_and(|status| status.ready && failing_routes(status).count() == 0)
    }

    /// The lines about this node that go below the table: what the daemon waits for, its warnings
    /// and its failing routes, or else why there is no status.
    fn notes(&self) -> Vec<String> {
        let Some(status) = &self.status else {
            return self.problem.iter().cloned().collect();
        };
        let waits = status
            .waiting_for
            .iter()
            .map(|reason| format!("waiting for {reason}"));
        let errors = failing_routes(status).map(|route| {
            let message = route
                .last_error
                .as_ref()
                .map(|error| error.message.as_str());
            format!(
                "route {}: {}",
                route.port,
                message.unwrap_or("it has no ready endpoints")
            )
        });
        waits
            .chain(status.warnings.clone())
            .chain(errors)
            .chain(self.problem.clone())
            .collect()
    }

    fn row(&self) -> [(Colour, String); 8] {
        let cell = |text: fn(&Status) -> String| {
            (
                Colour::Plain,
                self.status.as_ref().map_or_else(|| "-".into(), text),
            )
        };
        let (colour, state) = match &self.status {
            Some(_) if self.is_healthy() => (Colour::Green, "ready"),
            Some(status) if status.ready => (Colour::Red, "failing"),
            Some(_) => (Colour::Red, "not ready"),
            None => (Colour::Red, "no answer"),
        };
        [
            (Colour::Plain, self.name.clone()),
            (colour, state.into()),
            cell(|status| status.version.clone()),
            cell(|status| status.redirect.clone()),
            cell(|status| {
                let name = |route: &RouteStatus| {
                    format!(
                        "{}{}",
                        route.port,
                        if route.health == Health::Failing {
                            " (failing)"
                        } else {
                            ""
                        }
                    )
                };
                let mut routes: Vec<_> = status.routes.iter().collect();
                routes.sort_by_key(|route| route.health != Health::Failing);
                if routes.is_empty() {
                    "none".into()
                } else {
                    nodes::format_names(routes.into_iter().map(name))
                }
            }),
            cell(|status| {
                status
                    .routes
                    .iter()
                    .map(|route| route.in_flight)
                    .sum::<i64>()
                    .to_string()
            }),
            cell(|status| paint::bytes(status.routes.iter().map(|route| route.bytes).sum())),
            (
                Colour::Plain,
                self.pod.clone().unwrap_or_else(|| "-".into()),
            ),
        ]
    }
}
