//! Checks the links between the manual's pages, and those from the alerts to the runbook.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

/// The anchor that a heading gets on GitHub and GitLab.
fn anchor(heading: &str) -> String {
    let kept = heading
        .trim()
        .chars()
        .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

/// Fails unless `link`, in the file `from`, leads to a file and to a heading in it.
fn follow(from: &Path, link: &str) -> Result<()> {
    let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() {
        from.into()
    } else {
        from.with_file_name(file)
    };
    let text = fs::read_to_string(target)?;
    let mut headings = text.lines().filter_map(|line| line.strip_prefix('#'));
    ensure!(
        wanted.is_empty()
            || headings.any(|heading| anchor(heading.trim_start_matches('#')) == wanted),
        "there is no such heading"
    );
    Ok(())
}

#[test]
fn the_manual_has_no_dead_link() -> Result<()> {
    let docs = crate::root().join("docs");
    let pages = crate::files_in(&docs)?
        .into_iter()
        .map(|page| docs.join(page));
    let pages = pages
        .chain(["README.md", "CHANGELOG.md", "SECURITY.md"].map(|page| crate::root().join(page)));
    let mut dead = Vec::new();
    for page in pages.filter(|page| page.extension() == Some("md".as_ref())) {
        let text = fs::read_to_string(&page)?;
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        let own = links.filter(|link| !link.contains("://") && follow(&page, link).is_err());
        dead.extend(own.map(|link| format!("{}: {link}", page.display())));
    }
    crate::check!(dead.is_empty(), "{dead:#?}")
}

#[test]
fn the_manual_has_a_runbook_entry_that_each_alert_links_to() -> Result<()> {
    let rules = include_str!("../../../deploy/chart/files/alerts.yaml");
    for rule in rules.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap_or_default();
        let link = format!("docs/runbook.md#{}", anchor(name));
        crate::expect_text(rule, &[&format!("runbook_url: {link}\n")])?;
        follow(&crate::root().join("README.md"), &link).context(link)?;
    }
    Ok(())
}
