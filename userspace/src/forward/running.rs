//! The attempts of one fetch that are under way. Dropping one cancels it.

use std::task::Poll;

use super::transport::{Attempt, Transport};
use crate::upstream::{Address, Error, Response};

pub enum Step<T: Transport> {
    Connect(Attempt<T::Connection>),
    Ask(Attempt<Response<T::Body>>),
}

pub enum Finished<T: Transport> {
    Connected(T::Connection),
    Answered(Response<T::Body>),
}

pub struct Running<T: Transport>(Vec<(Address, Step<T>)>);

impl<T: Transport> Running<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add(&mut self, address: Address, step: Step<T>) {
        self.0.push((address, step));
    }

    pub fn retain(&mut self, is_wanted: impl Fn(Address) -> bool) {
        self.0.retain(|(address, _)| is_wanted(*address));
    }

    /// Waits for the first to finish, which is for ever if there is none.
    pub async fn next(&mut self) -> (Address, Result<Finished<T>, Error>) {
        std::future::poll_fn(|cx| {
            for (index, (address, step)) in self.0.iter_mut().enumerate() {
                let polled = match step {
                    Step::Connect(attempt) => attempt.as_mut().poll(cx).map_ok(Finished::Connected),
                    Step::Ask(attempt) => attempt.as_mut().poll(cx).map_ok(Finished::Answered),
                };
                if let Poll::Ready(result) = polled {
                    let address = *address;
                    self.0.remove(index);
                    return Poll::Ready((address, result));
                }
            }
            Poll::Pending
        })
        .await
    }
}
