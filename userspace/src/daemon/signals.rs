//! The signals that ask the daemon to stop.

use std::{fs::File, io};

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The handlers of all signals that make the control loop drain and exit.
///
/// A runtime stops a container with its image's `STOPSIGNAL`. An air-gapped install runs towline in
/// another program's image, whose signal may be anything: nginx has QUIT, HAProxy USR1, Apache
/// WINCH, and images with systemd a real-time signal.
pub struct StopSignals {
    interrupt: Signal,
    others: Vec<Signal>,
}

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        let mut numbers = vec![
            libc::SIGTERM,
            libc::SIGQUIT,
            libc::SIGUSR1,
            libc::SIGUSR2,
            libc::SIGPWR,
        ];
        numbers.extend(libc::SIGRTMIN()..=libc::SIGRTMIN() + 15);
        // On a terminal, SIGWINCH only means that the window was resized.
        if File::open("/dev/tty").is_err() {
            numbers.push(libc::SIGWINCH);
        }
        let listen = |number| signal(SignalKind::from_raw(number));
        Ok(Self {
            interrupt: listen(libc::SIGINT)?,
            others: numbers.into_iter().map(listen).collect::<io::Result<_>>()?,
        })
    }

    /// Waits for any stop signal, SIGINT included.
    pub async fn any(&mut self) {
        let all = self.others.iter_mut().chain([&mut self.interrupt]);
        select_all(all.map(|signal| Box::pin(signal.recv()))).await;
    }

    /// Waits for SIGINT (Ctrl-C), which ends a drain at once.
    pub async fn interrupt(&mut self) {
        self.interrupt.recv().await;
    }
}
