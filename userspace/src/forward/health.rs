//! A route's health, which is what its clients got.
//!
//! A pull has stages, and a registry may pass the early ones and fail a later one every time. So a
//! failure stands until a later request gets at least as far.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    problem::Problem,
    status::{Health, LastError},
};

/// After this long any success ends a failure, since nobody may want that image any more. The
/// kubelet repeats a failed pull at least every five minutes.
const FAILURE_LIFETIME: Duration = Duration::from_secs(600);

/// The stages of a pull, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Getting any answer from the registry.
    Reach,
    Token,
    Manifest,
    Blob,
}

#[derive(Default)]
pub struct RouteHealth(Mutex<State>);

#[derive(Default)]
struct State {
    has_succeeded: bool,
    /// The latest failure of each stage that no request has got past since.
    standing: BTreeMap<Stage, (Instant, LastError)>,
    last_error: Option<LastError>,
    /// What precedes `/v2/` in the paths that manifests come from.
    path_prefix: String,
}

impl RouteHealth {
    /// Notes that a request that `began` then has passed this stage.
    pub(super) fn succeeded(&self, passed: Stage, began: Instant) {
        let mut state = self.0.lock();
        state.has_succeeded = true;
        state.standing.retain(|&failed_at, (when, _)| {
            let is_disproved = failed_at <= passed && *when <= began;
            !is_disproved && when.elapsed() < FAILURE_LIFETIME
        });
    }

    pub(super) fn failed(&self, failed_at: Stage, problem: &Problem) {
        let error = LastError::now(problem);
        let mut state = self.0.lock();
        state.last_error = Some(error.clone());
        state.standing.insert(failed_at, (Instant::now(), error));
    }

    /// Notes a request that towline turned down, which says nothing of the route's health.
    pub(super) fn refused(&self, problem: &Problem) {
        self.0.lock().last_error = Some(LastError::now(problem));
    }

    pub(super) fn saw_path_prefix(&self, prefix: &str) {
        prefix.clone_into(&mut self.0.lock().path_prefix);
    }

    pub fn path_prefix(&self) -> String {
        self.0.lock().path_prefix.clone()
    }

    /// The health, with the error that explains it or else the last one.
    pub fn summary(&self) -> (Health, Option<LastError>) {
        let state = self.0.lock();
        match state.standing.values().max_by_key(|(when, _)| *when) {
            Some((_, error)) => (Health::Failing, Some(error.clone())),
            None if state.has_succeeded => (Health::Healthy, state.last_error.clone()),
            None => (Health::Unused, state.last_error.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failing_at(stage: Stage) -> RouteHealth {
        let health = RouteHealth::default();
        assert_eq!(health.summary().0, Health::Unused);
        health.failed(stage, &Problem::caused_by("it broke"));
        health
    }

    #[test]
    fn a_failure_stands_until_a_request_gets_as_far() {
        for (failed, passed, expected) in [
            (Stage::Reach, Stage::Reach, Health::Healthy),
            (Stage::Token, Stage::Reach, Health::Failing),
            (Stage::Token, Stage::Manifest, Health::Healthy),
            (Stage::Manifest, Stage::Token, Health::Failing),
            (Stage::Blob, Stage::Manifest, Health::Failing),
            (Stage::Blob, Stage::Blob, Health::Healthy),
        ] {
            let health = failing_at(failed);
            health.succeeded(passed, Instant::now());
            assert_eq!(health.summary().0, expected, "{failed:?} {passed:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn another_layer_of_the_same_pull_hides_no_failure() {
        let began = Instant::now();
        tokio::time::advance(Duration::from_secs(1)).await;
        let health = failing_at(Stage::Blob);
        health.succeeded(Stage::Blob, began);
        assert_eq!(health.summary().0, Health::Failing);
    }

    #[tokio::test(start_paused = true)]
    async fn an_old_failure_ends_with_any_success_but_not_by_itself() {
        let health = failing_at(Stage::Blob);
        tokio::time::advance(FAILURE_LIFETIME).await;
        assert_eq!(health.summary().0, Health::Failing);
        health.succeeded(Stage::Reach, Instant::now());
        assert_eq!(health.summary().0, Health::Healthy);
    }

    #[test]
    fn a_failing_route_shows_the_error_that_stands() {
        let health = failing_at(Stage::Blob);
        health.refused(&Problem::caused_by("pull-only"));
        assert_eq!(health.summary().1.unwrap().message, "it broke");
        health.succeeded(Stage::Blob, Instant::now());
        assert_eq!(health.summary().1.unwrap().message, "pull-only");
    }
}
