//! The control loop. It alone changes the routes, and it waits for no file.
//!
//! One rule holds for all that it hears of: a failure keeps the last good state, and is reported.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    signal::unix::Signal,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    board::StatusBoard,
    certificates::{Certificates, Order, Published},
    file_thread::FileThread,
    inputs::{ReloadNow, Reloaded, Reloader},
    signals::StopSignals,
    table::Table,
};
use crate::{discovery::Discovery, log_queue, serve::Workers};

/// A `connect` that the old program has just rewritten needs this long, at most, to arrive.
const DETACH_GRACE: Duration = Duration::from_millis(200);

const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Control {
    pub table: Table,
    pub discovery: Discovery,
    pub reloader: FileThread<Reloader>,
    pub certificates: Option<FileThread<Certificates>>,
    /// Whether another instance, with another key, serves our ports too.
    pub is_beside_another_key: bool,
    pub hangups: Signal,
    pub workers: Arc<Workers>,
    pub board: Arc<StatusBoard>,
}

impl Control {
    pub async fn run(mut self, mut signals: StopSignals, drain_timeout: Duration) {
        self.work_until(signals.any()).await;
        let has_drained = tokio::select! {
            () = self.drain(drain_timeout) => true,
            () = sleep(drain_timeout) => false,
            () = signals.interrupt() => false,
        };
        if !has_drained {
            tracing::warn!(
                connections = self.workers.connections(),
                "stopping before all pulls have finished"
            );
        }
        if let Some(certificates) = self.certificates {
            // This withdraws the node's certificate, unless a successor relies on it.
            certificates.finish().await;
        }
    }

    async fn drain(&mut self, limit: Duration) {
        let (board, workers) = (self.board.clone(), self.workers.clone());
        if self.is_beside_another_key {
            // A long pull may have read the trust folder before the other key was there.
            tracing::info!("the other instance has another key, so pulls in flight finish here");
            let _ = self
                .work_until(timeout(limit / 2, board.no_requests_in_flight()))
                .await;
        }
        let listeners = self.table.begin_drain();
        tracing::info!(connections = workers.connections(), "detached; draining");
        // Pulls in flight still want current endpoints and trust.
        self.work_until(async {
            sleep(DETACH_GRACE).await;
            for listener in listeners {
                listener.close().await;
            }
            workers.drained().await;
        })
        .await;
    }

    async fn work_until<T>(&mut self, end: impl Future<Output = T>) -> T {
        let mut end = pin!(end);
        let mut next_maintenance = Instant::now();
        loop {
            self.apply_changes();
            let published = async { self.certificates.as_mut()?.report().await };
            tokio::select! {
                output = &mut end => return output,
                () = self.discovery.learn() => {}
                () = self.table.check_routes() => {}
                Some(report) = self.reloader.report() => self.take_reloaded(report),
                Some(report) = published => self.take_published(report),
                _ = self.hangups.recv() => {
                    tracing::info!("reloading, on SIGHUP");
                    self.reloader.order(ReloadNow);
                }
                () = sleep_until(next_maintenance) => {
                    self.maintain();
                    next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
                }
            }
        }
    }

    /// Brings the table in line with the catalog.
    fn apply_changes(&mut self) {
        for (port, desired) in self.discovery.catalog.take_changes() {
            let order = match desired {
                Some(desired) => self.table.set(desired).then_some(Order::Publish(port)),
                None => self.table.remove(port).then_some(Order::Withdraw(port)),
            };
            if let Some((certificates, order)) = self.certificates.as_ref().zip(order) {
                certificates.order(order);
            }
        }
        if let Some(summary) = self.discovery.catalog.take_summary() {
            self.board.warn("discovery", summary.warnings);
            self.board.set_unlisted(summary.unlisted);
        }
        self.board.announce_when_ready();
    }

    fn take_reloaded(&mut self, Reloaded { checked, warnings }: Reloaded) {
        if let Some(checked) = checked {
            self.table.trust = checked.trust;
            self.discovery.configure(checked.config);
        }
        self.board.warn("files", warnings);
    }

    fn take_published(&mut self, report: Published) {
        self.table.set_tls(report.server);
        for (port, publication) in report.ports {
            self.table.set_publication(port, publication);
        }
        self.is_beside_another_key = report.is_beside_another_key;
        self.board.set_node_expiry(report.expiry);
        self.board.warn("node trust", report.warnings);
    }

    /// Looks at what changes without telling.
    fn maintain(&mut self) {
        self.table.follow_cgroups();
        self.board.set_shortage(self.workers.shortage());
        let publishing_hangs = self.certificates.as_ref().and_then(FileThread::hang);
        if publishing_hangs.is_some() {
            self.table.give_up_publications();
        }
        let problems = [self.reloader.hang(), publishing_hangs, log_queue::problem()];
        self.board.warn("process", problems.into_iter().flatten());
    }
}
