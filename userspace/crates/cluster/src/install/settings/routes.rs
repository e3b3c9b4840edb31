//! Lays routes over those in the chart's values: a route by its port, and a namespace by its name.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use towline_base::config::{self, ConfigError, Location, Sources, ZARF_NAMESPACE};

use super::{
    files::Files,
    list::List,
    named::{Named, entry_key},
};
use crate::install::chart::Values;

/// The config file's two lists, with each entry as it was written.
#[derive(Default, Deserialize)]
struct RawConfig {
    routes: Option<Vec<Value>>,
    discover: Option<Vec<Value>>,
}

/// Applies the route flags and the config file, whose bytes are `content`. An entry of the file
/// replaces the old one. A flag changes only the keys that it names.
pub(crate) fn lay_over(
    sources: &Sources,
    content: &[u8],
    values: &mut Values,
    named: &mut Named,
) -> Result<(), ConfigError> {
    let config = sources.combine(content)?;
    sources.require_complete(&config)?;
    if config.cache.is_some() {
        return Err(ConfigError::new(
            "--config",
            "its `cache` is for a node without Kubernetes; remove that, and pass --cache SIZE",
        ));
    }
    let mut files = Files::of(values);
    let [mut routes, mut discover] = ["routes", "discover"].map(|list| List::of(list, values));
    for route in &sources.flags.routes {
        if let Location::Url(host) = &route.registry.location {
            let mut entry = json!({ "port": route.port, "upstream": host.to_string() });
            files.embed_tls(&mut entry, route.registry.tls.as_ref())?;
            change_route(entry, &mut routes, named);
        }
    }
    for parsed in &sources.flags.discover {
        let mut entry = json!({ "namespace": parsed.namespace });
        files.embed_tls(&mut entry, parsed.tls.as_ref())?;
        change_discover(entry, &mut discover, named);
    }

    let mut parsed_routes = config.routes[sources.flags.routes.len()..].iter();
    let mut parsed_discover = config.discover[sources.flags.discover.len()..].iter();
    for raw in config::parse_yaml::<RawConfig>(Path::new("--config"), content)? {
        for (mut entry, route) in raw.routes.into_iter().flatten().zip(&mut parsed_routes) {
            files.embed_tls(&mut entry, route.registry.tls.as_ref())?;
            if let Some(realm) = &route.realm {
                files.embed_tls(&mut entry["realm"], realm.tls.as_ref())?;
            }
            named.add_replaced_entry(routes.put(entry));
        }
        for (mut entry, parsed) in raw.discover.into_iter().flatten().zip(&mut parsed_discover) {
            files.embed_tls(&mut entry, parsed.tls.as_ref())?;
            named.add_replaced_entry(discover.put(entry));
        }
    }
    files.store(values);
    routes.store(values);
    discover.store(values);
    Ok(())
}

/// Turns `zarfProxy` on in the entry for Zarf's namespace, unless that sets the key. With `adds_entry`, a missing entry is added.
pub(crate) fn suggest_zarf_proxy(adds_entry: bool, values: &mut Values) {
    let (mut discover, zarf) = (
        List::of("discover", values),
        json!({ "namespace": ZARF_NAMESPACE }),
    );
    if adds_entry {
        discover.add_if_absent(zarf.clone());
    }
    if let Some(Value::Object(entry)) = discover.find(&zarf) {
        entry.entry("zarfProxy").or_insert(true.into());
    }
    discover.store(values);
}

/// Applies the entry that a `--route` flag makes, and keeps the route's other keys.
fn change_route(flag: Value, routes: &mut List, named: &mut Named) {
    let key = entry_key("routes", &flag);
    name_tls(&key, &flag, named);
    named.add(format!("{key}.upstream"));
    let Some(Value::Object(route)) = routes.find(&flag) else {
        routes.put(flag);
        return;
    };
    route.remove("service");
    route.insert("upstream".into(), flag["upstream"].clone());
    if flag.get("tls").is_none() {
        route.remove("tls");
    }
    change_tls(&flag, route);
}

/// The same for a `--discover` flag.
fn change_discover(flag: Value, discover: &mut List, named: &mut Named) {
    name_tls(&entry_key("discover", &flag), &flag, named);
    match discover.find(&flag) {
        Some(Value::Object(entry)) => change_tls(&flag, entry),
        _ => _ = discover.put(flag),
    }
}

/// Notes that the flag asks for each of its keys of `tls`, in the entry that has this `key`.
fn name_tls(key: &str, flag: &Value, named: &mut Named) {
    named.add_leaves(&format!("{key}.tls"), flag.get("tls").unwrap_or(&json!({})));
}

/// Sets the keys of `tls` that the flag has, and keeps the entry's others.
fn change_tls(flag: &Value, entry: &mut Map<String, Value>) {
    if let Some(Value::Object(given)) = flag.get("tls") {
        let old = entry.get("tls").and_then(Value::as_object);
        let mut tls = old.cloned().unwrap_or_default();
        tls.extend(given.clone());
        entry.insert("tls".into(), tls.into());
    }
}
