//! Node trust as file work: publishes the certificate for the ports that the control loop names.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use rustls::ServerConfig;

use super::file_thread::FileWork;
use crate::{
    node_trust::{NodeTrust, Publication},
    problem::Problem,
};

pub struct Certificates {
    node_trust: NodeTrust,
    maintained_at: Instant,
}

pub enum Order {
    Publish(u16),
    Withdraw(u16),
}

pub struct Published {
    pub server: Arc<ServerConfig>,
    pub expiry: i64,
    /// The ports of which there is news.
    pub ports: Vec<(u16, Publication)>,
    pub is_beside_another_key: bool,
    pub warnings: Vec<Problem>,
}

impl Certificates {
    pub fn new(node_trust: NodeTrust) -> Self {
        Self {
            node_trust,
            maintained_at: Instant::now(),
        }
    }
}

impl FileWork for Certificates {
    type Order = Order;
    type Report = Published;

    const NAME: &str = "node-trust";
    const ACTIVITY: &str = "writing the node's key and certificates";
    const INTERVAL: Duration = Duration::from_secs(1);

    fn step(&mut self, orders: Vec<Order>) -> Published {
        let node_trust = &mut self.node_trust;
        let _locks = node_trust.lock();
        let mut ports = Vec::new();
        for order in orders {
            match order {
                Order::Publish(port) => ports.push((port, node_trust.add(port))),
                Order::Withdraw(port) => node_trust.remove(port),
            }
        }
        if self.maintained_at.elapsed() >= Self::INTERVAL {
            ports.extend(node_trust.maintain());
            self.maintained_at = Instant::now();
        }
        Published {
            server: node_trust.server(),
            expiry: node_trust.expiry(),
            ports,
            is_beside_another_key: node_trust.is_beside_another_key(),
            warnings: node_trust.warnings(),
        }
    }
}
