//! The tables of config keys and of chart values, from the chart's schema and its `values.yaml`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{check_generated, code, row};

#[test]
fn the_manual_lists_each_key_of_the_config_file() -> Result<()> {
    let schema: Value =
        serde_json::from_str(include_str!("../../../deploy/chart/values.schema.json"))?;
    let mut keys: BTreeMap<String, (Vec<&str>, &Value)> = BTreeMap::new();
    for list in ["routes", "discover"] {
        let fields = |object| {
            schema
                .pointer(object)
                .and_then(Value::as_object)
                .into_iter()
                .flatten()
        };
        let entry = format!("/properties/{list}/items/properties");
        let own = fields(&entry)
            .filter(|(key, _)| *key != "tls")
            .map(|(key, field)| (key.clone(), field));
        let tls =
            fields("/definitions/tls/properties").map(|(key, field)| (format!("tls.{key}"), field));
        for (key, field) in own.chain(tls) {
            keys.entry(key).or_insert((Vec::new(), field)).0.push(list);
        }
    }
    let mut keys = Vec::from_iter(keys);
    // The keys that say what an entry is come first.
    keys.sort_by_key(|(_, (lists, _))| (lists.len(), lists[0] == "discover"));
    let mut table = row(&["Key", "In", "Default", "Meaning"]) + "|---|---|---|---|\n";
    for (key, (lists, field)) in keys {
        let meaning = field["description"]
            .as_str()
            .with_context(|| format!("{key} has no description"))?;
        let default = field
            .get("default")
            .map(Value::to_string)
            .unwrap_or_default();
        let lists = if lists.len() == 1 {
            code(lists[0])
        } else {
            "both".into()
        };
        table += &row(&[
            &code(&key),
            &lists,
            &code(default.trim_matches('"')),
            meaning,
        ]);
    }
    check_generated("configuration.md", &table)
}

#[test]
fn the_manual_lists_each_value_of_the_chart() -> Result<()> {
    let mut table = row(&["Value", "Default", "Meaning"]) + "|---|---|---|\n";
    let (mut path, mut comment) = (Vec::new(), Vec::new());
    let mut lines = include_str!("../../../deploy/chart/values.yaml")
        .lines()
        .peekable();
    while let Some(line) = lines.next() {
        let text = line.trim_start();
        if let Some(words) = text.strip_prefix("# ") {
            comment.push(words);
        } else if let Some((key, value)) = text.split_once(':') {
            path.truncate((line.len() - text.len()) / 2);
            path.push(key);
            let item = lines.next_if(|next| next.trim_start().starts_with("- "));
            let default = item.map_or(value.trim().into(), |item| {
                format!("[{{{}}}]", &item.trim()[2..])
            });
            if !default.is_empty() {
                let name = path.join(".");
                ensure!(!comment.is_empty(), "{name} has no comment in values.yaml");
                table += &row(&[&code(&name), &code(&default), &comment.join(" ")]);
            }
            comment.clear();
        }
    }
    check_generated("chart-values.md", &table)
}
