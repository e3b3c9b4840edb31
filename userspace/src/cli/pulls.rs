//! `towline pulls`: prints the history of pulls, of this node or of every node.

use serde::Serialize;
use towline_base::{
    pull::{Pull, PullResult, Pulls},
    text::one_line,
};
use towline_cluster::survey::{NodeCommand, Scope, Survey};
use towline_node::admin;

use super::{
    paint::{self, Colour, Output, print},
    status::suggest_cluster,
};

/// The document that `--cluster --output json` prints.
#[derive(Serialize)]
struct ClusterPulls {
    nodes: Vec<NodePulls>,
}

#[derive(Serialize)]
struct NodePulls {
    name: String,
    pulls: Vec<Pull>,
    /// Why the node could not be asked.
    problem: Option<String>,
}

/// Prints this node's pulls. Returns `true` even if some have failed, since they are history.
pub(crate) async fn show(address: &admin::Address, output: Output) -> anyhow::Result<bool> {
    let history = address
        .pulls()
        .await
        .map_err(|error| suggest_cluster(&error))?;
    match output {
        Output::Json => paint::print_json(&history),
        Output::Text => print_pulls(
            "ROUTE",
            history
                .pulls
                .iter()
                .map(|pull| (pull.route.to_string(), pull))
                .collect(),
        ),
    }
    Ok(true)
}

/// Prints the pulls of all nodes. Returns whether there is a node, and every node has answered.
pub(crate) async fn show_cluster(scope: &Scope, output: Output) -> anyhow::Result<bool> {
    let results = Survey::begin(scope)
        .await?
        .ask_nodes::<Pulls>(NodeCommand::Pulls)
        .await;
    anyhow::ensure!(
        !results.is_empty(),
        "no node runs towline; `towline status --cluster` says why"
    );
    let nodes: Vec<_> = results
        .into_iter()
        .map(|result| NodePulls {
            name: result.node,
            problem: result.outcome.as_ref().err().map(ToString::to_string),
            pulls: result.outcome.unwrap_or_default().pulls,
        })
        .collect();
    let is_complete = nodes.iter().all(|node| node.problem.is_none());
    if output == Output::Json {
        paint::print_json(&ClusterPulls { nodes });
        return Ok(is_complete);
    }
    let of_nodes = nodes.iter().flat_map(|node| {
        node.pulls
            .iter()
            .map(|pull| (format!("{}:{}", node.name, pull.route), pull))
    });
    print_pulls("NODE:ROUTE", of_nodes.collect());
    for NodePulls { name, problem, .. } in &nodes {
        if let Some(problem) = problem {
            print(format_args!(
                "{} {}",
                Colour::Red.paint("no answer from"),
                one_line(&format!("{name}: {problem}"))
            ));
        }
    }
    Ok(is_complete)
}

/// Prints a row for each pull with its place, the oldest first, and then the causes.
fn print_pulls(place_heading: &str, mut pulls: Vec<(String, &Pull)>) {
    if pulls.is_empty() {
        return print("no pulls yet");
    }
    pulls.sort_by_key(|(_, pull)| &pull.time);
    let heading = [
        "TIME",
        place_heading,
        "IMAGE",
        "RESULT",
        "TOOK",
        "HELD",
        "REGISTRY",
        "TRANSFER",
        "RUNTIME",
        "SIZE",
        "RETRIES",
        "RESUMES",
        "ENDPOINT",
    ];
    print(paint::table(
        heading,
        pulls.iter().map(|(place, pull)| row(place, pull)),
    ));
    let mut separator = "\n";
    for (place, pull) in &pulls {
        if let Some(cause) = &pull.cause {
            let line = format!(
                "{} {place} {} {}: {cause}",
                pull.time,
                image(pull),
                pull.result.label()
            );
            print(format_args!(
                "{}{}",
                std::mem::take(&mut separator),
                one_line(&line)
            ));
        }
    }
}

fn image(pull: &Pull) -> &str {
    if pull.image.is_empty() {
        "(not named yet)"
    } else {
        &pull.image
    }
}

fn row(place: &str, pull: &Pull) -> [(Colour, String); 13] {
    let plain = |text: &str| (Colour::Plain, text.to_owned());
    let seconds = |seconds: f64| plain(&format!("{seconds:.1}s"));
    let colour = match pull.result {
        PullResult::Delivered => Colour::Green,
        PullResult::Failed => Colour::Red,
        PullResult::Refused => Colour::Yellow,
        PullResult::Abandoned | PullResult::Running => Colour::Plain,
    };
    [
        plain(&pull.time),
        plain(place),
        plain(image(pull)),
        (colour, pull.result.label().into()),
        seconds(pull.seconds),
        seconds(pull.time_spent.held),
        seconds(pull.time_spent.registry),
        seconds(pull.time_spent.transfer),
        seconds(pull.time_spent.runtime),
        plain(&paint::bytes(pull.bytes)),
        plain(&pull.retries.to_string()),
        plain(&pull.resumes.to_string()),
        plain(&sources(pull)),
    ]
}

/// The registry's endpoint, and what the cache has given.
fn sources(pull: &Pull) -> String {
    let cache = pull.cache.unwrap_or_default();
    let mut sources = Vec::from_iter(pull.endpoint.clone());
    sources.extend(cache.in_outage.then(|| "the cache, in an outage".into()));
    for (bytes, place) in [(cache.disk_bytes, "disk"), (cache.peer_bytes, "peers")] {
        sources.extend((bytes > 0).then(|| format!("{} from {place}", paint::bytes(bytes))));
    }
    if sources.is_empty() {
        "-".into()
    } else {
        sources.join(", ")
    }
}
