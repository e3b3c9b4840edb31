//! Carries log lines to standard error on a thread of its own, so that a full pipe blocks no other.

use std::{
    io::{self, Write},
    sync::Once,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::problem::Problem;

/// Lines are dropped while this many bytes wait.
const CAPACITY: usize = 1 << 20;

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    waiting: Vec::new(),
    is_writing: false,
    dropped: 0,
});
static CHANGED: Condvar = Condvar::new();

struct Queue {
    waiting: Vec<u8>,
    is_writing: bool,
    /// Lines since the last write.
    dropped: u64,
}

/// Takes one whole line in each write, and never waits.
pub struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.waiting.len() < CAPACITY {
            queue.waiting.extend_from_slice(line);
            CHANGED.notify_all();
        } else {
            queue.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lines wait until this is called, so that the thread can start after capabilities are dropped.
pub fn start_writing() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // Without the thread the queue fills up, which `problem` reports.
        let _ = std::thread::Builder::new()
            .name("log".into())
            .spawn(write_without_end);
    });
}

fn write_without_end() {
    loop {
        let mut queue = QUEUE.lock();
        queue.is_writing = false;
        CHANGED.notify_all();
        CHANGED.wait_while(&mut queue, |queue| queue.waiting.is_empty());
        queue.is_writing = true;
        let (lines, dropped) = (
            std::mem::take(&mut queue.waiting),
            std::mem::take(&mut queue.dropped),
        );
        drop(queue);
        if dropped > 0 {
            tracing::warn!("dropped {dropped} log lines, because standard error was not read");
        }
        let _ = io::stderr().write_all(&lines);
    }
}

/// Gives the last lines a moment to get out, before the process ends.
pub fn finish() {
    start_writing();
    let deadline = Instant::now() + Duration::from_secs(1);
    let is_busy = |queue: &mut Queue| queue.is_writing || !queue.waiting.is_empty();
    CHANGED.wait_while_until(&mut QUEUE.lock(), is_busy, deadline);
}

/// Tells if lines are being dropped.
pub fn problem() -> Option<Problem> {
    let is_dropping = QUEUE.lock().dropped > 0;
    is_dropping.then(|| {
        Problem::new(
            "log lines are being dropped, because standard error is not read",
            "check what collects the log, such as the container runtime or journald, and its disk",
        )
    })
}
