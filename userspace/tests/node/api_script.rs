//! A scripted API server, for faults that a real one does not produce on demand.
//!
//! Its namespace `ns` has the Service `registry`, with the NodePort 31999. The endpoint is
//! `10.99.0.2:5000`, and the ClusterIP `10.99.0.3:5000`.

use std::{process::Command, sync::Arc, thread::sleep, time::Duration};

use parking_lot::Mutex;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mood {
    Well,
    Forbids,
    ForbidsSlices,
    /// 429, as its rate limit sends it.
    AsksToWait {
        seconds: u32,
    },
    Unavailable,
    EndsWatchesAtOnce,
    /// Each watch ends with 410.
    Forgets,
    Silent,
}

pub struct ApiScript {
    script: Script,
    mood: Arc<Mutex<Mood>>,
}

impl ApiScript {
    pub fn start(rig: &Rig) -> Result<Self> {
        let mood = Arc::new(Mutex::new(Mood::Well));
        let shared = mood.clone();
        let script = rig.script_at("10.99.0.4:0", move |_, request, conn| {
            answer(request, conn, &shared)
        })?;
        Ok(Self { script, mood })
    }

    /// This also ends the open watches.
    pub fn set(&self, mood: Mood) {
        *self.mood.lock() = mood;
    }

    /// Makes a command use this server.
    pub fn serve<'a>(&self, command: &'a mut Command) -> Result<&'a mut Command> {
        let kubeconfig = json!({
            "current-context": "it",
            "contexts": [{ "name": "it", "context": { "cluster": "it" } }],
            "clusters": [{ "name": "it", "cluster": { "server": self.script.url() } }],
        });
        Ok(command.env(
            "KUBECONFIG",
            scratch::file("kubeconfig", kubeconfig.to_string())?,
        ))
    }

    pub fn lists(&self) -> usize {
        self.script.seen().len() - self.watches().len()
    }

    /// The path and query of each.
    pub fn watches(&self) -> Vec<String> {
        let targets = self
            .script
            .seen()
            .into_iter()
            .map(|seen| seen.target().to_owned());
        targets
            .filter(|target| target.contains("watch=true"))
            .collect()
    }
}

fn answer(request: &Message, conn: &mut Conn, current: &Mutex<Mood>) -> Result<()> {
    let mood = *current.lock();
    let is_slices = request.target().contains("endpointslices");
    let status = |code: u16| json!({ "kind": "Status", "status": "Failure", "code": code });
    let while_it_lasts = || {
        for _ in (0..3000).take_while(|_| *current.lock() == mood) {
            sleep(Duration::from_millis(20));
        }
    };
    match mood {
        Mood::Forbids => return conn.reply("403 Forbidden", status(403).to_string()),
        Mood::ForbidsSlices if is_slices => {
            return conn.reply("403 Forbidden", status(403).to_string());
        }
        Mood::AsksToWait { seconds } => {
            return conn.reply(
                &format!("429 Too Many Requests\nretry-after: {seconds}"),
                "Too many requests",
            );
        }
        Mood::Unavailable => return conn.reply("503 Service Unavailable", "no healthy upstream"),
        Mood::Silent => while_it_lasts(),
        _ => {}
    }
    if !request.target().contains("watch=true") {
        let list = json!({ "metadata": { "resourceVersion": "7" }, "items": [object(is_slices)] });
        return conn.reply("200 OK", list.to_string());
    }
    let event = if mood == Mood::Forgets {
        json!({ "type": "ERROR", "object": status(410) })
    } else {
        let bookmark =
            json!({ "kind": "Any", "apiVersion": "v1", "metadata": { "resourceVersion": "8" } });
        json!({ "type": "BOOKMARK", "object": bookmark })
    };
    let line = format!("{event}\n");
    conn.begin("200 OK\ntransfer-encoding: chunked")?;
    conn.write(format!("{:x}\r\n{line}\r\n", line.len()))?;
    if !matches!(mood, Mood::EndsWatchesAtOnce | Mood::Forgets) {
        while_it_lasts();
    }
    conn.write("0\r\n\r\n")
}

fn object(is_slice: bool) -> Value {
    if is_slice {
        json!({
            "metadata": { "name": "registry-1", "labels": { "kubernetes.io/service-name": "registry" } },
            "addressType": "IPv4", "ports": [{ "port": 5000 }], "endpoints": [{ "addresses": ["10.99.0.2"] }],
        })
    } else {
        json!({
            "metadata": { "name": "registry" },
            "spec": { "clusterIPs": ["10.99.0.3"], "ports": [{ "port": 5000, "nodePort": 31999 }] },
        })
    }
}
