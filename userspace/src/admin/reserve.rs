//! Descriptors that are set aside, so that probes are answered when the process has no others.

use std::{io, os::fd::OwnedFd, task::Poll};

use parking_lot::Mutex;

use crate::sys;

const SIZE: usize = 4;

#[derive(Default)]
pub struct Reserve(Mutex<Vec<OwnedFd>>);

impl Reserve {
    /// Takes back what it has given up, as far as it can.
    pub fn refill(&self) {
        let mut spares = self.0.lock();
        while spares.len() < SIZE
            && let Ok(spare) = sys::spare_descriptor()
        {
            spares.push(spare);
        }
    }

    /// Polls `accept`, and gives up a descriptor for it if it lacks one.
    pub fn lend_to<T>(
        &self,
        mut accept: impl FnMut() -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut accepted = accept();
        if matches!(&accepted, Poll::Ready(Err(error)) if sys::is_shortage(error)) {
            drop(self.0.lock().pop());
            accepted = accept();
        }
        self.refill();
        accepted
    }
}
