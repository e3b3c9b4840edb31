//! nginx, as object storage, as a fast origin and as a peer.

use anyhow::Result;

use super::{Process, scratch};
use crate::cmd;

/// Starts it with this content of its `http` block, and waits for `address`.
pub fn nginx(http: &str, workers: usize, address: &str) -> Result<Process> {
    let home = scratch::folder("nginx")?;
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; user root; pid pid; error_log stderr; worker_processes {workers};
         events {{ worker_connections 16000; }}
         http {{ access_log off; {} {http} }}",
        temporary.concat()
    );
    let file = scratch::file("nginx.conf", config)?;
    Process::serve(
        &mut cmd!("nginx", "-e", "stderr", "-p", home, "-c", file),
        address,
    )
}
