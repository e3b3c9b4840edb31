//! Holds a plan against what is installed: says what it changes, and refuses a loss that no flag asked for.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, api::DynamicObject};
use towline_base::{
    config::{Config, ConfigError},
    problem::Problem,
    version,
};

use super::{
    changes::{self, Change},
    guard::{Basis, Guard},
    summary::{self, SettingsSummary},
};
use crate::{
    cluster::{pods, routing::config_name, scheduling},
    install::{
        chart::{self, Values},
        plan::{draft::Plan, facts::Facts},
        settings::request::InstallRequest,
    },
};

/// What a plan is compared with, apart from the live objects.
pub(crate) struct Baselines {
    /// The objects that the chart has when it is given no value.
    defaults: SettingsSummary,
    /// After an unfinished install, the objects that the stored settings stand for.
    stored: Option<SettingsSummary>,
    /// The stored values and the desired ones. `None` for an installation that has stored none.
    values: Option<[SettingsSummary; 2]>,
}

impl Baselines {
    pub(crate) fn of(facts: &Facts, plan: &Plan) -> Result<Self> {
        let (previous, defaults) = (facts.previous(), Values::default());
        let render = |values: &Values| {
            anyhow::Ok(SettingsSummary::of(&chart::render(
                &plan.namespace,
                values,
            )?))
        };
        let stored = previous.settings().map(|settings| &settings.values);
        let with_platform = |mut values| {
            facts
                .platform
                .adapt(&Vec::from_iter(&facts.snapshot.nodes), &mut values)
                .ok()?;
            render(&values).ok()
        };
        let old = stored.or(previous.is_empty().then_some(&defaults));
        Ok(Self {
            defaults: render(&defaults)?,
            stored: stored
                .filter(|_| previous.is_unfinished)
                .cloned()
                .and_then(with_platform),
            values: old
                .map(|old| [old, &plan.desired.settings.values].map(SettingsSummary::of_values)),
        })
    }

    /// The defaults that the plan has a value for. A first install removes no setting, though `--airgap` has no `image`.
    fn before_first_install(&self, planned: &SettingsSummary) -> SettingsSummary {
        let mut defaults = self.defaults.clone();
        defaults
            .settings
            .retain(|key, _| planned.settings.contains_key(key));
        defaults
    }
}

/// What to tell the administrator, and whether the plan may be carried out.
pub(crate) struct Review {
    pub lines: Vec<String>,
    pub verdict: Result<()>,
}

/// `objects` are the plan's, as the API server would store them.
pub(crate) fn review(
    facts: &Facts,
    plan: &Plan,
    baselines: &Baselines,
    objects: &[DynamicObject],
    request: &InstallRequest,
) -> Review {
    let (previous, namespace) = (facts.previous(), &plan.namespace);
    let planned = SettingsSummary::of(objects);
    let live = if previous.is_empty() {
        baselines.before_first_install(&planned)
    } else {
        SettingsSummary::of(previous.current())
    };
    let mut all = changes::between(&live, &planned);
    if let Some([old, new]) = &baselines.values {
        changes::complete(&mut all, changes::between(old, new));
    }

    let basis = match previous.settings() {
        _ if request.reset => Basis::Reset,
        Some(_) => Basis::Stored,
        None => Basis::Unrecorded,
    };
    let guard = Guard {
        basis,
        named: &plan.desired.named,
        defaults: &baselines.defaults,
        planned: &planned,
    };
    // What only an unfinished install has added was never a setting. It may go, unless pods use it.
    let mut losses = changes::between(baselines.stored.as_ref().unwrap_or(&live), &planned);
    losses.retain(|change| !request.force && guard.refuses(change));
    if losses.is_empty()
        && plan.desired.config == Config::default()
        && plan.values.get("allowEmptyRoutes") != true
    {
        let remedy = if previous.is_empty() {
            "give --preset, --route, --discover or --config"
        } else {
            "give some, or pass --set allowEmptyRoutes=true"
        };
        return Review {
            lines: Vec::new(),
            verdict: Err(ConfigError::new("no routes", remedy).into()),
        };
    }

    let mut lines = plan.notes.clone();
    if previous.is_unfinished {
        lines.push("An earlier install has not finished. This one takes over, and starts from the stored settings.".into());
    }
    lines.push(match (facts.installation.is_empty(), all.is_empty()) {
        (true, _) => format!("Installing in the namespace {namespace}:"),
        (false, true) => format!("No setting changes in the namespace {namespace}."),
        (false, false) => format!("Changes in the namespace {namespace}:"),
    });
    lines.extend(changes::lines(&all));
    if !losses.is_empty() {
        lines.push("These would be lost, and no flag asks for that:".into());
        lines.extend(changes::lines(&losses));
    }
    Review {
        lines,
        verdict: refuse(facts, plan, &losses, basis, request),
    }
}

fn refuse(
    facts: &Facts,
    plan: &Plan,
    losses: &[Change],
    basis: Basis,
    request: &InstallRequest,
) -> Result<()> {
    let nodes = &facts.snapshot.nodes;
    if !nodes.is_empty() && !nodes.iter().any(|node| is_planned_on(plan, node)) {
        bail!(Problem::new(
            "it would be ready on no node, because no Linux node matches the nodeSelector, affinity and tolerations",
            "correct those, or run this again once there is such a node",
        ));
    }
    if !losses.is_empty() {
        let cause = match basis {
            Basis::Unrecorded => {
                "this installation has stored no settings yet, so it needs all of its flags once more"
            }
            _ => "this would lose the settings that are listed above",
        };
        bail!(Problem::new(
            cause,
            "give those settings too, or pass --force to lose them"
        ));
    }
    if request.force {
        return Ok(());
    }
    if let Some(state) = facts
        .previous()
        .state
        .as_ref()
        .filter(|state| version::is_fips(&state.version) && !version::IS_FIPS)
    {
        bail!(Problem::new(
            format!(
                "towline {} is installed, and this is not the FIPS build",
                state.version
            ),
            "run `towline-fips install`, or pass --force to replace it"
        ));
    }
    refuse_ports_in_use(facts, plan)
}

fn is_planned_on(plan: &Plan, node: &Node) -> bool {
    plan.manifests
        .daemon_sets
        .iter()
        .any(|planned| scheduling::is_on(&planned.set, node))
}

/// Fails if pods use images on a port that is routed now, and that their node would lose. A port counts if the stored
/// settings, a DaemonSet or a serving pod have it. Where a config cannot be read, any port may have been in it.
fn refuse_ports_in_use(facts: &Facts, plan: &Plan) -> Result<()> {
    let (snapshot, previous) = (&facts.snapshot, facts.previous());
    let sets = previous.daemon_sets();
    let serving = sets
        .iter()
        .flat_map(|set| snapshot.pods_of(set))
        .filter(|pod| pods::is_serving(pod));
    let specs = sets
        .iter()
        .filter_map(pods::template_spec)
        .chain(serving.filter_map(|pod| pod.spec.as_ref()));
    let names: BTreeSet<_> = specs.filter_map(config_name).collect();
    let live = names
        .into_iter()
        .map(|name| summary::config_in(&previous.live, name));
    let old: Vec<_> = live
        .chain(previous.settings().map(|stored| stored.config().ok()))
        .collect();

    let is_left = |node: &&Node| {
        sets.iter().any(|set| scheduling::is_on(set, node)) && !is_planned_on(plan, node)
    };
    let left_nodes = snapshot
        .nodes
        .iter()
        .filter(is_left)
        .map(ResourceExt::name_any)
        .collect();
    let routes = |config, port| snapshot.routing(config).is_routed(port);
    let was_routed = |port| {
        old.iter()
            .any(|old| old.as_ref().is_none_or(|old| routes(old, port)))
    };
    match snapshot.users_of_lost_ports(
        was_routed,
        |port| routes(&plan.desired.config, port),
        &left_nodes,
    ) {
        Some(users) => bail!(Problem::new(
            users,
            "keep those routes on their nodes, or pass --force to drop them anyway"
        )),
        None => Ok(()),
    }
}
