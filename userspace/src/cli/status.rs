//! `towline status`: prints the status of the daemon on this node.

use towline_base::{
    cache_status::CacheStatus,
    problem::Problem,
    route::Mode,
    status::{Encryption, Health, RouteStatus, Status},
    text::one_line,
};
use towline_cluster::cluster::nodes;
use towline_node::admin;

use super::paint::{self, Colour, Output, print};

/// Queries the daemon and prints its status. Returns `true` even if the daemon is not ready.
pub(crate) async fn show(address: &admin::Address, output: Output) -> anyhow::Result<bool> {
    let status = address
        .status()
        .await
        .map_err(|error| suggest_cluster(&error))?;
    match output {
        Output::Json => paint::print_json(&status),
        Output::Text => print_status(&status),
    }
    Ok(true)
}

/// For a command that has found no daemon. Most often it runs on a workstation.
pub(crate) fn suggest_cluster(error: &anyhow::Error) -> Problem {
    Problem::of(error)
        .or_remedy("add --cluster to ask a cluster's nodes, or check that it runs here")
}

fn print_status(status: &Status) {
    let state = if status.ready {
        Colour::Green.paint("ready")
    } else {
        Colour::Red.paint("not ready")
    };
    print(format_args!(
        "towline {}, {state}, redirect {}",
        one_line(&status.version),
        one_line(&status.redirect)
    ));
    let build = format!("commit {}, {}", status.commit, status.crypto_module);
    print(one_line(&build));
    if !status.cgroups.is_empty() {
        print(format_args!(
            "attached to {}",
            one_line(&status.cgroups.join(", "))
        ));
    }
    if let Some(confinement) = &status.confinement {
        print(one_line(&confinement.to_string()));
    }
    if let Some(cache) = &status.cache {
        let [space, peers] = describe_cache(cache);
        print(one_line(&format!(
            "cache in {}: {space} used, {} manifests known, peers: {peers}",
            cache.dir, cache.images
        )));
    }
    for reason in &status.waiting_for {
        print(format_args!(
            "{} {}",
            Colour::Red.paint("waiting for"),
            one_line(reason)
        ));
    }
    for warning in &status.warnings {
        print(format_args!(
            "{} {}",
            Colour::Yellow.paint("warning:"),
            one_line(warning)
        ));
    }
    if status.routes.is_empty() {
        return print("\nno routes");
    }
    let heading = [
        "PORT",
        "MODE",
        "UPSTREAM",
        "ENCRYPTED",
        "HEALTH",
        "IN FLIGHT",
        "SENT",
        "ENDPOINTS",
        "SOURCE",
    ];
    print(format_args!(
        "\n{}",
        paint::table(heading, status.routes.iter().map(row))
    ));
    for route in &status.routes {
        if let Some(error) = &route.last_error {
            print(one_line(&format!(
                "last error of {}, {}: {}",
                route.port, error.time, error.message
            )));
        }
    }
}

fn row(route: &RouteStatus) -> [(Colour, String); 9] {
    let plain = |text: String| (Colour::Plain, text);
    let endpoints = route.endpoints.iter().map(|endpoint| {
        format!(
            "{}{}",
            endpoint.address,
            if endpoint.failing { " (failing)" } else { "" }
        )
    });
    [
        plain(route.port.to_string()),
        plain(
            if route.mode == Mode::Direct {
                "direct"
            } else {
                "proxy"
            }
            .into(),
        ),
        plain(route.upstream.clone()),
        encryption_cell(route.encryption),
        match route.health {
            Health::Failing => (Colour::Red, "failing".into()),
            _ if route.served_from_cache => (Colour::Yellow, "from the cache".into()),
            Health::Healthy => (Colour::Green, "healthy".into()),
            Health::Unused => plain("unused".into()),
        },
        plain(route.in_flight.to_string()),
        plain(paint::bytes(route.bytes)),
        plain(
            endpoints
                .reduce(|all, next| format!("{all}, {next}"))
                .unwrap_or_else(|| "none".into()),
        ),
        plain(route.source.clone()),
    ]
}

/// A cache's use of its space, and its peers.
pub(crate) fn describe_cache(cache: &CacheStatus) -> [String; 2] {
    let mut peers = format!("{} of {} reachable", cache.reachable_peers, cache.peers);
    if !cache.unreachable_peers.is_empty() {
        peers = format!(
            "{peers}, not {}",
            nodes::format_names(&cache.unreachable_peers)
        );
    }
    [
        format!(
            "{} of {}",
            paint::bytes(cache.used),
            paint::bytes(cache.size)
        ),
        peers,
    ]
}

/// The cell in the column ENCRYPTED.
pub(crate) fn encryption_cell(encryption: Encryption) -> (Colour, String) {
    let (colour, text) = match encryption {
        Encryption::Tls => (Colour::Green, "yes"),
        Encryption::None => (Colour::Yellow, "no"),
        Encryption::Local => (Colour::Plain, "no, stays on the node"),
        Encryption::Unknown => (Colour::Plain, "-"),
    };
    (colour, text.into())
}
