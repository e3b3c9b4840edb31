//! Follows one namespace's Services and EndpointSlices, as every node of the cluster does at once.
//!
//! So it lists once, resumes its watch from where it was, and pauses after anything that went wrong.

use std::{pin::pin, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::TryStreamExt;
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Resource, ResourceExt, api::WatchEvent};
use serde::de::DeserializeOwned;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::{
    calls::{Calls, Failure, MAX_WATCH_SECONDS},
    objects::{Event, Update},
};
use crate::problem::Problem;

/// Jitter lengthens each pause by up to as much again, which keeps the nodes of a cluster from
/// returning all at once.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_millis(7500))
    .without_max_times()
    .with_jitter();

/// The longest `Retry-After` that is honoured.
const MAX_ASKED_PAUSE: Duration = Duration::from_secs(300);

/// A watch that has lasted this long works, and one that has lasted the second is followed by
/// the next without a pause.
const WORKING: Duration = Duration::from_secs(1);
const STEADY: Duration = Duration::from_secs(5);

/// How long an answer may be overdue before that is reported.
const SILENCE: Duration = Duration::from_secs(10);

/// A restarting API server answers 403 until it has read the RBAC rules.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(30);

/// An event, and its namespace.
pub type Message = (Arc<str>, Event);

/// Watches until dropped.
pub struct Watch {
    _tasks: JoinSet<()>,
}

impl Watch {
    pub fn start(namespace: &str, sender: &mpsc::Sender<Message>) -> Self {
        let mut tasks = JoinSet::new();
        tasks.spawn(Follower::<Service, _>::new(namespace, sender, Event::Services).run());
        tasks.spawn(Follower::<EndpointSlice, _>::new(namespace, sender, Event::Slices).run());
        Self { _tasks: tasks }
    }
}

/// Follows the objects of the kind `K`, and tells of them as `T`.
struct Follower<K, T> {
    namespace: Arc<str>,
    sender: mpsc::Sender<Message>,
    event: fn(Update<T>) -> Event,
    /// Dropped after a failure, so that a rotated CA or token is taken up.
    calls: Option<Calls<K>>,
    /// The resource version up to which all has been told.
    position: Option<String>,
    access: Access,
    /// The problem that has been told, and still stands.
    problem: Option<Problem>,
}

/// What RBAC seems to allow.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Untried,
    Granted,
    /// It was granted, and all answers since then have been 403.
    InDoubtSince(Instant),
    Denied,
}

impl<K, T> Follower<K, T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned,
    T: From<K>,
{
    fn new(namespace: &str, sender: &mpsc::Sender<Message>, event: fn(Update<T>) -> Event) -> Self {
        Self {
            namespace: namespace.into(),
            sender: sender.clone(),
            event,
            calls: None,
            position: None,
            access: Access::Untried,
            problem: None,
        }
    }

    async fn run(mut self) {
        let mut pauses = PAUSES.build();
        let mut brief_watches = 0_u32;
        loop {
            let mut watched_since = None;
            let outcome = self.list_and_watch(&mut watched_since).await;
            let lasted = watched_since.map_or(Duration::ZERO, |since| since.elapsed());
            if lasted >= STEADY {
                (pauses, brief_watches) = (PAUSES.build(), 0);
                if outcome.is_ok() {
                    continue;
                }
            }
            let mut pause = pauses.next().unwrap_or_default();
            if !matches!(outcome, Err(Failure::Forbidden))
                && matches!(self.access, Access::InDoubtSince(_))
            {
                self.access = Access::Granted;
            }
            match outcome {
                Ok(()) | Err(Failure::Expired) => {
                    if outcome.is_err() {
                        self.position = None;
                    }
                    brief_watches += u32::from(lasted < WORKING);
                    if brief_watches >= 3 && lasted < WORKING {
                        let remedy = "check any proxy or load balancer before the API server";
                        self.interrupted(Problem::new("its watches end at once", remedy))
                            .await;
                    }
                }
                Err(Failure::Forbidden) => pause = pause.min(self.denied().await),
                Err(Failure::Other {
                    problem,
                    retry_after,
                }) => {
                    pause += retry_after.unwrap_or_default().min(MAX_ASKED_PAUSE);
                    self.interrupted(problem).await;
                }
            }
            sleep(pause).await;
        }
    }

    /// Lists if that is needed, and watches once.
    async fn list_and_watch(&mut self, watched_since: &mut Option<Instant>) -> Result<(), Failure> {
        let namespace = self.namespace.clone();
        let calls = match self.calls.take() {
            Some(calls) => calls,
            None => self.answer(Calls::new(&namespace)).await?,
        };
        let is_fresh = self.position.is_none();
        let position = match self.position.clone() {
            Some(position) => position,
            None => self.list(&calls).await?,
        };
        let seconds = fastrand::u32(MAX_WATCH_SECONDS / 2..=MAX_WATCH_SECONDS);
        let mut events = pin!(self.answer(calls.watch(&position, seconds)).await?);
        if self.access == Access::Denied && !is_fresh {
            // What was known before the denial is too old to be used again.
            return Err(Failure::Expired);
        }
        if self.access != Access::Denied {
            self.access = Access::Granted;
        }
        *watched_since = Some(Instant::now());

        let mut working = pin!(sleep(WORKING));
        let mut overdue = pin!(sleep(Duration::from_secs(seconds.into()) + SILENCE));
        loop {
            tokio::select! {
                event = events.try_next() => match event? {
                    Some(event) => self.pass_on(event).await?,
                    None => break,
                },
                () = &mut working, if self.problem.is_some() => self.restored().await,
                () = &mut overdue => return Err(silent().into()),
            }
        }
        self.calls = Some(calls);
        Ok(())
    }

    /// Returns the position of the list.
    async fn list(&mut self, calls: &Calls<K>) -> Result<String, Failure> {
        let list = self.answer(calls.list()).await?;
        let items = list
            .items
            .into_iter()
            .map(|object| (object.name_any(), object.into()));
        self.tell(Update::Listed(items.collect())).await;
        let position = list.metadata.resource_version.unwrap_or_default();
        Ok(self.position.insert(position).clone())
    }

    /// Waits for a call, and reports if that takes long. Asking again would only add to the load.
    async fn answer<A>(&mut self, call: impl Future<Output = A>) -> A {
        let mut call = pin!(call);
        if let Ok(answer) = timeout(SILENCE, &mut call).await {
            return answer;
        }
        self.interrupted(silent()).await;
        call.await
    }

    async fn pass_on(&mut self, event: WatchEvent<K>) -> Result<(), Failure> {
        let position = match event {
            WatchEvent::Added(object) | WatchEvent::Modified(object) => {
                let position = object.resource_version();
                self.tell(Update::Applied(object.name_any(), object.into()))
                    .await;
                position
            }
            WatchEvent::Deleted(object) => {
                self.tell(Update::Deleted(object.name_any())).await;
                object.resource_version()
            }
            WatchEvent::Bookmark(bookmark) => Some(bookmark.metadata.resource_version),
            WatchEvent::Error(status) => return Err(Failure::of_status(&status, None)),
        };
        self.position = position;
        Ok(())
    }

    /// Deals with a 403, and returns the time by which to ask again.
    async fn denied(&mut self) -> Duration {
        let doubted_for = match self.access {
            Access::Untried | Access::Denied => DENIAL_TIMEOUT,
            Access::InDoubtSince(since) => since.elapsed(),
            Access::Granted => {
                self.access = Access::InDoubtSince(Instant::now());
                Duration::ZERO
            }
        };
        if let Some(left) = DENIAL_TIMEOUT.checked_sub(doubted_for)
            && !left.is_zero()
        {
            let cause = "the API server answered 403, as it does for a moment while it restarts";
            self.interrupted(Problem::caused_by(cause)).await;
            return left;
        }
        self.access = Access::Denied;
        let problem = missing_role::<K>(&self.namespace);
        if self.problem.replace(problem.clone()).as_ref() != Some(&problem) {
            self.tell(Update::Forbidden(problem)).await;
        }
        Duration::MAX
    }

    async fn interrupted(&mut self, why: Problem) {
        let (plural, namespace) = (K::plural(&()), &self.namespace);
        let problem = why.prefixed(format_args!(
            "cannot watch {plural} in {namespace}, keeping the last known:"
        ));
        if self.problem.replace(problem.clone()).as_ref() != Some(&problem) {
            self.tell(Update::Interrupted(problem)).await;
        }
    }

    async fn restored(&mut self) {
        (self.access, self.problem) = (Access::Granted, None);
        self.tell(Update::Restored).await;
    }

    async fn tell(&self, update: Update<T>) {
        let _ = self
            .sender
            .send((self.namespace.clone(), (self.event)(update)))
            .await;
    }
}

fn silent() -> Problem {
    Problem::new(
        "the API server stays silent",
        "check it, the network between it and this node, and any `exec` plugin in the kubeconfig",
    )
}

fn missing_role<K: Resource<DynamicType = ()>>(namespace: &str) -> Problem {
    let (group, plural) = (K::group(&()), K::plural(&()));
    Problem::new(
        format!("403 Forbidden for the {plural} in {namespace}"),
        format!(
            "towline's service account needs a Role in the namespace {namespace} with \
             {{apiGroups: [\"{group}\"], resources: [{plural}], verbs: [list, watch]}}"
        ),
    )
}
