//! Follows one namespace's Services and EndpointSlices. These are all of the daemon's API calls.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::TryStreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{core::v1::Service, discovery::v1::EndpointSlice},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    config::Kubeconfig,
    runtime::watcher::{self, Event},
};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::{sync::Notify, task::JoinSet, time::Instant};

use super::{
    api::{self, ApiServer},
    cluster::{Listing, Namespace},
};
use crate::{problem::Problem, text};

/// How long one watch request lasts. A silently lost connection is noticed soon after.
const WATCH_SECONDS: u32 = 60;

/// Jitter lengthens each pause by up to as much again, which keeps the nodes of a cluster from
/// returning all at once.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_millis(7500))
    .without_max_times()
    .with_jitter();

/// Watches until dropped.
pub struct Watch {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

struct Shared {
    name: String,
    state: Mutex<Namespace>,
    changed: Arc<Notify>,
}

impl Watch {
    pub fn start(name: String, changed: Arc<Notify>) -> Self {
        let shared = Arc::new(Shared {
            name,
            state: Mutex::default(),
            changed,
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(follow::<Service, _>(shared.clone(), |state| {
            &mut state.services
        }));
        tasks.spawn(follow::<EndpointSlice, _>(shared.clone(), |state| {
            &mut state.slices
        }));
        Self {
            shared,
            _tasks: tasks,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, Namespace> {
        self.shared.state.lock()
    }
}

type Pick<T> = fn(&mut Namespace) -> &mut Listing<T>;

impl Shared {
    fn update<T>(&self, pick: Pick<T>, change: impl FnOnce(&mut Listing<T>)) {
        change(pick(&mut self.state.lock()));
        self.changed.notify_one();
    }
}

trait Watchable:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + DeserializeOwned
    + Send
    + 'static
{
}
impl Watchable for Service {}
impl Watchable for EndpointSlice {}

enum Ending {
    /// The API server no longer has our position, which is routine.
    Expired,
    Forbidden,
    Failed(Problem),
}

/// kube's own backoff starts over with every list, so it never slows down while lists fail.
async fn follow<K: Watchable, T: From<K>>(shared: Arc<Shared>, pick: Pick<T>) {
    let (plural, namespace) = (K::plural(&()), &shared.name);
    let mut pauses = PAUSES.build();
    loop {
        let mut synced_at = None;
        let ending = session::<K, T>(&shared, pick, &mut synced_at).await;
        if synced_at.is_some_and(|at: Instant| at.elapsed() > Duration::from_secs(5)) {
            pauses = PAUSES.build();
        }
        shared.update(pick, |listing| match ending {
            Ending::Expired => {}
            Ending::Forbidden => {
                listing.forbidden = true;
                listing.problem = Some(missing_role::<K>(namespace));
            }
            Ending::Failed(why) => {
                let what = format!("cannot watch {plural} in {namespace}, keeping the last known:");
                listing.problem = Some(why.prefixed(what));
            }
        });
        tokio::time::sleep(pauses.next().unwrap_or_default()).await;
    }
}

fn missing_role<K: Watchable>(namespace: &str) -> Problem {
    let (group, plural) = (K::group(&()), K::plural(&()));
    Problem::new(
        format!("403 Forbidden for the {plural} in {namespace}"),
        format!(
            "towline's service account needs a Role in the namespace {namespace} with \
             {{apiGroups: [\"{group}\"], resources: [{plural}], verbs: [list, watch]}}"
        ),
    )
}

/// Lists and watches until something fails. A new client each time takes up a rotated CA or token.
async fn session<K: Watchable, T: From<K>>(
    shared: &Shared,
    pick: Pick<T>,
    synced_at: &mut Option<Instant>,
) -> Ending {
    let client = match client().await {
        Ok(client) => client,
        Err(why) => return Ending::Failed(why),
    };
    let settings = watcher::Config::default()
        .any_semantic()
        .timeout(WATCH_SECONDS);
    let mut events = std::pin::pin!(watcher::watcher(
        Api::<K>::namespaced(client, &shared.name),
        settings
    ));
    // A list replaces what we have only once it is whole.
    let mut listed = BTreeMap::new();
    loop {
        match events.try_next().await {
            Ok(Some(Event::Init)) => listed.clear(),
            Ok(Some(Event::InitApply(object))) => {
                _ = listed.insert(object.name_any(), object.into());
            }
            Ok(Some(Event::InitDone)) => {
                *synced_at = Some(Instant::now());
                let items = std::mem::take(&mut listed);
                shared.update(pick, |listing| {
                    *listing = Listing {
                        items,
                        synced: true,
                        ..Listing::default()
                    }
                });
            }
            Ok(Some(Event::Apply(object))) => {
                shared.update(pick, |listing| {
                    _ = listing.items.insert(object.name_any(), object.into());
                });
            }
            Ok(Some(Event::Delete(object))) => {
                shared.update(pick, |listing| _ = listing.items.remove(&object.name_any()));
            }
            Ok(None) => return Ending::Expired,
            Err(error) => return ending(&error),
        }
    }
}

async fn client() -> Result<Client, Problem> {
    let from_kubeconfig = async { ApiServer::from_kubeconfig(Kubeconfig::read()?, None).await };
    let found = from_kubeconfig.await.ok().or_else(ApiServer::in_cluster);
    let mut server = found.ok_or_else(|| {
        let cause = "found neither a pod's service account nor a usable kubeconfig";
        Problem::new(cause, "set KUBECONFIG")
    })?;
    server.config.default_retry = false;
    server.client(Duration::from_secs((WATCH_SECONDS + 10).into()))
}

fn ending(error: &watcher::Error) -> Ending {
    use watcher::Error as E;
    let (E::WatchError(status)
    | E::InitialListFailed(kube::Error::Api(status))
    | E::WatchStartFailed(kube::Error::Api(status))
    | E::WatchFailed(kube::Error::Api(status))) = error
    else {
        return Ending::Failed(Problem::caused_by(api::explain(error)));
    };
    match status.code {
        410 => Ending::Expired,
        403 => Ending::Forbidden,
        code => Ending::Failed(Problem::caused_by(format!(
            "the API server answered {code}: {}",
            text::one_line(&status.message)
        ))),
    }
}
