//! The chart's values: its defaults, overridden by what the administrator gives and by what
//! `install` detects.

use std::path::Path;

use serde_json::{Value, json};

use crate::{config::ConfigError, text_file};

const DEFAULTS: &str = include_str!("../../../../deploy/chart/values.yaml");
const SCHEMA: &str = include_str!("../../../../deploy/chart/values.schema.json");

/// The largest `--values` file that is read. The limit matches the 1 MiB that a ConfigMap holds.
const MAX_FILE_SIZE: u64 = 1 << 20;

/// The values that the chart is rendered with. The command line sets the administrator's values,
/// and the install plan adds what the cluster needs. A `path` is a list of keys joined by dots, as
/// for Helm's `--set`.
#[derive(Clone)]
pub struct Values {
    /// The defaults, with every override merged in.
    all: Value,
    /// Each override of the defaults, kept so that [`Self::suggest`] can tell what has been set.
    overrides: Vec<Value>,
}

impl Default for Values {
    fn default() -> Self {
        Self {
            all: serde_saphyr::from_str(DEFAULTS).expect("the chart's values are valid YAML"),
            overrides: Vec::new(),
        }
    }
}

impl Values {
    /// Merges a `--values` file, and validates the result.
    pub fn merge_file(&mut self, path: &Path) -> Result<(), ConfigError> {
        let refuse = |problem: String| ConfigError::new(path.display(), problem);
        let content = text_file::read_limited(path, MAX_FILE_SIZE)
            .map_err(|error| refuse(format!("cannot read it: {error}")))?;
        for document in crate::config::parse_yaml(path, &content)? {
            match document {
                Value::Object(_) => self.merge(document),
                _ => return Err(refuse("it must be a map of the chart's values".into())),
            }
        }
        self.validate().map_err(refuse)
    }

    /// Applies one `--set path=value`, and validates the result. As in Helm, the value is a string
    /// unless it is a whole number, `true`, `false` or `null`.
    pub fn assign(&mut self, assignment: &str) -> Result<(), ConfigError> {
        // The error does not quote the assignment, because the value might hold a password.
        let parts = assignment
            .split_once('=')
            .filter(|(path, _)| !path.contains('['));
        let (path, text) = parts.ok_or_else(|| {
            ConfigError::new("--set", "expected KEY=VALUE; a list needs --values")
        })?;
        let value = match serde_json::from_str(text) {
            Ok(value @ (Value::Bool(_) | Value::Null)) => value,
            Ok(Value::Number(number)) if number.is_i64() => Value::Number(number),
            _ => text.into(),
        };
        self.set(path.trim(), value);
        self.validate()
            .map_err(|problem| ConfigError::new("--set", problem))
    }

    pub fn merge(&mut self, more: Value) {
        merge(&mut self.all, &more);
        self.overrides.push(more);
    }

    pub fn set(&mut self, path: &str, value: impl Into<Value>) {
        let nest = |inner, key: &str| json!({ key: inner });
        self.merge(path.rsplit('.').fold(value.into(), nest));
    }

    /// Sets a value unless its default has already been overridden. Returns whether the value was
    /// set.
    pub fn suggest(&mut self, path: &str, value: impl Into<Value>) -> bool {
        let is_unset = !self.is_overridden(path);
        if is_unset {
            self.set(path, value);
        }
        is_unset
    }

    fn is_overridden(&self, path: &str) -> bool {
        self.overrides
            .iter()
            .any(|layer| layer.pointer(&pointer(path)).is_some())
    }

    /// The value at `path`, or null if there is none.
    pub fn get(&self, path: &str) -> &Value {
        self.all.pointer(&pointer(path)).unwrap_or(&Value::Null)
    }

    pub(super) fn all(&self) -> &Value {
        &self.all
    }

    /// Checks the values against the chart's schema. The error names the key but never its value,
    /// which might hold a password.
    fn validate(&self) -> Result<(), String> {
        let mut schemas = boon::Schemas::new();
        let mut compiler = boon::Compiler::new();
        let schema = serde_json::from_str(SCHEMA).expect("the chart's schema is valid JSON");
        compiler
            .add_resource("urn:values", schema)
            .expect("the name is a URL");
        let schema = compiler.compile("urn:values", &mut schemas);
        let Err(error) = schemas.validate(&self.all, schema.expect("the chart's schema is valid"))
        else {
            return Ok(());
        };
        let mut deepest = &error;
        while let Some(cause) = deepest.causes.first() {
            deepest = cause;
        }
        let key = deepest.instance_location.to_string().replace('/', ".");
        let key = key.strip_prefix('.').unwrap_or("the top level");
        Err(match &deepest.kind {
            boon::ErrorKind::Pattern { want, .. } => format!("{key} must match {want}"),
            other => format!("{key}: {other}; see the chart's values.yaml"),
        })
    }
}

/// Converts a dotted path to a JSON pointer.
fn pointer(path: &str) -> String {
    format!("/{}", path.replace('.', "/"))
}

/// Merges `more` into `target` as Helm does: maps are merged, a null removes its key, and any other
/// value replaces the old one.
fn merge(target: &mut Value, more: &Value) {
    let (Value::Object(target), Value::Object(more)) = (&mut *target, more) else {
        return target.clone_from(more);
    };
    for (key, value) in more {
        if value.is_null() {
            target.remove(key);
        } else {
            merge(target.entry(key).or_insert(Value::Null), value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_administrator_sets_beats_defaults_and_suggestions() {
        let mut values = Values::default();
        for assignment in [
            "resources.limits.cpu=null",
            "metrics.port=1",
            "seLinuxType=a=b",
        ] {
            values.assign(assignment).unwrap();
        }
        assert!(!values.suggest("seLinuxType", "spc_t") && values.suggest("metrics.expose", true));
        assert_eq!(
            values.get("resources.limits"),
            &json!({ "memory": "512Mi" })
        );
        assert_eq!(
            (values.get("metrics.port"), values.get("seLinuxType")),
            (&json!(1), &json!("a=b"))
        );
    }

    #[test]
    fn a_mistake_names_its_key_and_no_password() {
        for (yaml, expected) in [
            ("metrics: {rulez: true}", "rulez"),
            ("redirect: iptables", "redirect: value must be one of"),
            (
                "routes: [{port: 1, upstream: 'https://a:hunter2@b'}]",
                "routes.0.upstream must match",
            ),
            ("- a", "must be a map"),
            ("proxy: {https: 'a:hunter2@b', https: c}", "line 1"),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, yaml).unwrap();
            let error = Values::default()
                .merge_file(file.path())
                .unwrap_err()
                .to_string();
            assert!(
                error.contains(expected) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
