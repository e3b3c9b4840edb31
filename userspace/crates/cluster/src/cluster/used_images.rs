//! The images that pods pull through towline.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use towline_base::config::{Config, ZARF_NAMESPACE};
use towline_kube::zarf_objects;

use super::{pods, snapshot::ClusterSnapshot, workloads::Workload};

/// One image on a routed port.
#[derive(Default)]
pub(crate) struct UsedImage<'a> {
    pub pods: Vec<&'a Workload>,
    /// Whether a routed registry runs it, and so cannot start without it.
    pub is_registrys_own: bool,
    /// Whether a pod in such a registry's namespace does, as Zarf's agent.
    pub is_in_registrys_namespace: bool,
}

impl<'a> UsedImage<'a> {
    /// The pods, by their namespace and their pull secrets.
    pub(crate) fn by_secrets(&self) -> BTreeMap<(&'a str, &'a [String]), Vec<&'a Workload>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for &pod in &self.pods {
            let key = (pod.namespace.as_str(), pod.pull_secrets.as_slice());
            groups.entry(key).or_default().push(pod);
        }
        groups
    }
}

/// Images by their names.
pub(crate) type UsedImages<'a> = BTreeMap<&'a str, UsedImage<'a>>;

/// The Services that routes lead to.
pub(crate) fn registries<'a>(snapshot: &'a ClusterSnapshot, config: &Config) -> Vec<&'a Service> {
    let routing = snapshot.routing(config);
    let is_proxied = config.follows_zarf_proxy() && !snapshot.zarf_ports.is_empty();
    let is_registry = |service: &&Service| {
        let is_zarfs = service.namespace().as_deref() == Some(ZARF_NAMESPACE)
            && service.name_any() == zarf_objects::REGISTRY;
        (is_proxied && is_zarfs) || !routing.ports_of(service).is_empty()
    };
    snapshot.services.iter().filter(is_registry).collect()
}

/// The images of all pods that have not ended.
pub(crate) fn used_images<'a>(snapshot: &'a ClusterSnapshot, config: &Config) -> UsedImages<'a> {
    images_of(snapshot.running_pods(), snapshot, config)
}

pub(crate) fn images_of<'a>(
    workloads: impl IntoIterator<Item = &'a Workload>,
    snapshot: &ClusterSnapshot,
    config: &Config,
) -> UsedImages<'a> {
    let (routing, registries) = (snapshot.routing(config), registries(snapshot, config));
    let namespaces: BTreeSet<_> = registries
        .iter()
        .filter_map(|service| service.namespace())
        .collect();

    let (mut routed, mut images) = (BTreeMap::new(), BTreeMap::<_, UsedImage>::new());
    for pod in workloads {
        for name in pod.image_names().collect::<BTreeSet<_>>() {
            let port = pods::loopback_port(name);
            if port.is_some_and(|port| {
                *routed
                    .entry(port)
                    .or_insert_with(|| routing.is_routed(port))
            }) {
                let image = images.entry(name).or_default();
                image.pods.push(pod);
                image.is_registrys_own |= registries.iter().any(|service| pod.is_behind(service));
                image.is_in_registrys_namespace |= namespaces.contains(&pod.namespace);
            }
        }
    }
    images
}
