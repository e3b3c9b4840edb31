//! `cargo xtask manifests`: renders the chart into the plain manifests for those without Helm.

use std::fs;

use anyhow::{Result, ensure};
use xtask::{cmd, cmd::Run, renders::RENDERS, tools};

/// The chart with these values, in YAML.
pub fn render(values: &str) -> Result<String> {
    let mut helm = cmd!(
        tools::kubernetes("helm")?,
        "template",
        "towline",
        xtask::root().join("deploy/chart")
    );
    let text = helm
        .words("--namespace towline --set namespace.create=true --values -")
        .feed(values.as_bytes())?;
    // Releases of Helm differ in blank lines.
    Ok(text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .flat_map(|line| [line, "\n"])
        .collect())
}

pub fn run(check: bool) -> Result<()> {
    let folder = xtask::root().join("deploy/manifests");
    for (name, values) in RENDERS {
        let with = if values == "{}" {
            "its default values"
        } else {
            values
        };
        let text = format!(
            "# Rendered by `cargo xtask manifests` from deploy/chart, with {with}\n{}",
            render(values)?
        );
        let file = folder.join(name).with_extension("yaml");
        if check {
            ensure!(
                fs::read_to_string(&file)? == text,
                "{} is stale; run `cargo xtask manifests`",
                file.display()
            );
        } else {
            fs::create_dir_all(folder.join("variants"))?;
            fs::write(file, text)?;
        }
    }
    println!("deploy/manifests matches the chart");
    Ok(())
}
