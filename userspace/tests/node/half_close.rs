//! A client that stops sending still gets its answer, and one that has gone cancels its request.

use std::{net::Shutdown, sync::mpsc, time::Duration};

use crate::support::*;

#[test]
fn a_client_that_half_closes_gets_a_late_answer_and_a_body_that_pauses() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, request, conn| {
        let mut request = request.clone();
        conn.body(&mut request)?;
        std::thread::sleep(Duration::from_millis(300));
        conn.begin("200 OK\ncontent-length: 4")?;
        conn.write("ab")?;
        std::thread::sleep(Duration::from_secs(request.target()[1..].parse()?));
        conn.write(if request.body.is_empty() {
            b"cd"
        } else {
            &request.body[..]
        })
    })?;
    let _towline = run_for(&script, "")?;
    for (request, body) in [("GET /3", ""), ("PUT /0\ncontent-length: 2", "cd")] {
        let mut conn = Conn::open(ROUTED)?;
        conn.send(request)?;
        conn.write(body)?;
        conn.tcp().shutdown(Shutdown::Write)?;
        let answer = conn.receive()?;
        assert_eq!(
            (answer.line.as_str(), answer.text().as_str()),
            ("HTTP/1.1 200 OK", "abcd")
        );
    }
    Ok(())
}

#[test]
fn a_client_that_has_gone_cancels_what_it_waited_for() -> Result<()> {
    let rig = Rig::new()?;
    let (cancelled, cancellations) = mpsc::channel();
    let script = rig.script(move |_, request, conn| {
        if request.target() == "/body" {
            conn.begin("200 OK\ncontent-length: 4")?;
        }
        let _ = stall(conn);
        Ok(cancelled.send(())?)
    })?;
    let towline = run_for(&script, "")?;
    for (number, path) in ["/head", "/body"].into_iter().enumerate() {
        let mut conn = Conn::open(ROUTED)?;
        conn.send(&format!("GET {path}"))?;
        eventually(5, "the request", || check!(script.seen().len() > number))?;
        if path == "/body" {
            conn.head()?;
        }
        drop(conn);
        cancellations
            .recv_timeout(Duration::from_secs(10))
            .context(path)?;
    }
    assert_eq!(towline.metric("failures_total")?, 0);
    Ok(())
}
