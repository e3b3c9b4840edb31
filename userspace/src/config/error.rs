//! A mistake in the configuration, and where it was made.

use std::fmt;

use crate::text;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

impl ConfigError {
    pub fn new(place: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self {
            place: text::one_line(&place.to_string()),
            problem: text::one_line(&problem.to_string()),
        }
    }

    #[must_use]
    pub fn noting(self, remark: impl fmt::Display) -> Self {
        Self::new(self.place, format_args!("{} ({remark})", self.problem))
    }
}
