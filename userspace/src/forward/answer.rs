//! A response, and where it came from.

use std::sync::Arc;

use super::target::Target;
use crate::upstream::{Address, EndpointHealth, Response};

pub struct Answer<B> {
    pub response: Response<B>,
    /// Where it came from, after any redirects.
    pub target: Target,
    pub sender: Sender,
}

/// The address that an answer came from, for reporting on its body.
pub struct Sender {
    health: Arc<EndpointHealth>,
    address: Address,
}

impl Sender {
    pub fn new(health: Arc<EndpointHealth>, address: Address) -> Self {
        Self { health, address }
    }

    pub fn report_failure(&self) {
        self.health.failed(self.address);
    }
}
