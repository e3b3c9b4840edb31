//! `towline status`.

use super::paint::{self, Colour, Output, print};
use crate::{
    admin,
    install::{
        Connection,
        survey::{Node, Survey},
    },
    route::Mode,
    status::{Health, RouteStatus, Status},
    text::one_line,
};

pub fn show(address: &admin::Address, output: Output) -> anyhow::Result<bool> {
    let status = address.status()?;
    match output {
        Output::Json => paint::print_json(&status),
        Output::Text => describe(&status),
    }
    Ok(true)
}

fn describe(status: &Status) {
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
    if !status.cgroups.is_empty() {
        print(format_args!(
            "attached to {}",
            one_line(&status.cgroups.join(", "))
        ));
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

fn row(route: &RouteStatus) -> [(Colour, String); 8] {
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
        match route.health {
            Health::Healthy => (Colour::Green, "healthy".into()),
            Health::Failing => (Colour::Red, "failing".into()),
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

pub async fn show_cluster(connection: &Connection, output: Output) -> anyhow::Result<bool> {
    let survey = Survey::take(connection).await?;
    if output == Output::Json {
        paint::print_json(&survey);
        return Ok(survey.is_well());
    }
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
    print(paint::table(heading, survey.nodes.iter().map(node_row)));
    let mut notes = Vec::new();
    for Node {
        name,
        status,
        problem,
        ..
    } in &survey.nodes
    {
        let own = status.iter().flat_map(|status| {
            let failing = status
                .routes
                .iter()
                .filter(|route| route.health == Health::Failing);
            let errors = failing.filter_map(|route| {
                Some(format!(
                    "route {}: {}",
                    route.port,
                    route.last_error.as_ref()?.message
                ))
            });
            status
                .waiting_for
                .iter()
                .map(|reason| format!("waiting for {reason}"))
                .chain(status.warnings.clone())
                .chain(errors)
        });
        notes.extend(
            problem
                .clone()
                .into_iter()
                .chain(own)
                .map(|note| one_line(&format!("{name}: {note}"))),
        );
    }
    notes.extend(survey.problems.iter().map(|problem| one_line(problem)));
    if !notes.is_empty() {
        print(format_args!("\n{}", notes.join("\n")));
    }
    Ok(survey.is_well())
}

fn node_row(node: &Node) -> [(Colour, String); 8] {
    let cell = |text: &dyn Fn(&Status) -> String| {
        (
            Colour::Plain,
            node.status.as_ref().map_or_else(|| "-".into(), text),
        )
    };
    let routes = |status: &Status| match status
        .routes
        .iter()
        .filter(|route| route.health == Health::Failing)
        .count()
    {
        0 => status.routes.len().to_string(),
        failing => format!("{} ({failing} failing)", status.routes.len()),
    };
    [
        (Colour::Plain, node.name.clone()),
        match &node.status {
            Some(status) if status.ready => (Colour::Green, "ready".into()),
            Some(_) => (Colour::Red, "not ready".into()),
            None => (Colour::Red, "no answer".into()),
        },
        cell(&|status| status.version.clone()),
        cell(&|status| status.redirect.clone()),
        cell(&routes),
        cell(&|status| {
            status
                .routes
                .iter()
                .map(|route| route.in_flight)
                .sum::<i64>()
                .to_string()
        }),
        cell(&|status| paint::bytes(status.routes.iter().map(|route| route.bytes).sum())),
        (
            Colour::Plain,
            node.pod.clone().unwrap_or_else(|| "-".into()),
        ),
    ]
}
