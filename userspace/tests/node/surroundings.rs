//! A failure around the daemon keeps the last good state, and is reported.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpStream,
};

use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::mkfifo,
};
use xtask::rig::Scratch;

use crate::support::*;

fn run_with_file(content: &str) -> Result<(Towline, std::path::PathBuf)> {
    let file = scratch::file("config.yaml", content)?;
    Ok((run(&format!("--config {}", file.display()))?, file))
}

#[test]
fn an_emptied_config_file_keeps_its_routes() -> Result<()> {
    let rig = Rig::new()?;
    let routes = routes_to(&says(&rig, "far")?.url(), &[31999]);
    let (towline, file) = run_with_file(&routes)?;
    for nothing in ["", "\n", "\u{feff} \r\n# routes: later\r\n", "---\n"] {
        fs::write(&file, nothing)?;
        await_warning(
            &towline,
            &["it is empty", "routes: []", "keeping the last good config"],
        )?;
        ask(ROUTED, "GET /v2/")?.expect(200)?;
        fs::write(&file, &routes)?;
        await_all_clear(&towline)?;
    }
    fs::remove_file(&file)?;
    await_warning(&towline, &["cannot read it"])?;
    ask(ROUTED, "GET /v2/")?.expect(200)?;

    fs::write(&file, "routes: []")?;
    await_all_clear(&towline)?;
    check!(TcpStream::connect(ROUTED).is_err())
}

#[test]
fn a_file_that_hangs_stops_neither_probes_nor_pulls() -> Result<()> {
    let rig = Rig::new()?;
    let routes = routes_to(&says(&rig, "far")?.url(), &[31999]);
    let (towline, file) = run_with_file(&routes)?;
    let (pipe, other_name) = (Scratch::get()?.path("pipe"), Scratch::get()?.path("pipe"));
    mkfifo(&pipe, Mode::S_IRWXU)?;
    fs::hard_link(&pipe, &other_name)?;
    fs::rename(other_name, &file)?;
    await_warning(&towline, &["reading the config file", "hangs"])?;
    ask(ROUTED, "GET /v2/")?.expect(200)?;

    fs::rename(scratch::file("next.yaml", &routes)?, &file)?;
    fs::write(pipe, routes)?;
    await_all_clear(&towline)
}

#[test]
fn sighup_reloads_and_spares_a_pull() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, _, conn| conn.reply("200 OK", vec![7; 32 * MIB]))?;
    let (towline, _) = run_with_file(&routes_to(&script.url(), &[31999]))?;
    let mut pull = Conn::open(ROUTED)?;
    pull.send(GET_BLOB)?;
    let mut answer = pull.head()?;
    towline.signal(Signal::SIGHUP)?;
    towline.await_log(&["SIGHUP", "reloaded the config file"])?;
    pull.body(&mut answer)?;
    assert_eq!(
        towline.metric(r#"reloads_total{kind="config",result="success"}"#)?,
        1
    );
    towline.stop()
}

#[test]
fn a_log_that_nobody_reads_stops_no_pull() -> Result<()> {
    let (rig, pipe) = (Rig::new()?, Scratch::get()?.path("pipe"));
    mkfifo(&pipe, Mode::S_IRWXU)?;
    let unread = fs::File::options().read(true).write(true).open(&pipe)?;
    let mut command = cmd!("sh", "-c", r#"exec "$@" 2>"$0""#, pipe, BINARY);
    command.words(&format!(
        "run --access-log --route 31999={}",
        says(&rig, "far")?.url()
    ));
    let towline = Towline::start(Towline::confine(&mut command)?)?;
    let flood = || {
        let (mut conn, request) = (Conn::open(ROUTED)?, format!("GET /{}", "x".repeat(200)));
        (0..6000).try_for_each(|_| conn.ask(&request)?.expect(200).map(drop))?;
        await_warning(&towline, &["log lines are being dropped"])
    };
    flood()?;

    let mut lines = BufReader::new(&unread).lines().take(20_000);
    ensure!(lines.any(|line| line.is_ok_and(|line| line.contains("log lines, because"))));
    await_all_clear(&towline)?;
    flood()?;
    towline.stop()
}

#[test]
fn routes_leave_descriptors_for_pulls() -> Result<()> {
    let rig = Rig::new()?;
    let ports: Vec<u16> = (31999..32099).collect();
    let file = scratch::file(
        "config.yaml",
        routes_to(&says(&rig, "far")?.url(), &ports[..1]),
    )?;
    let flags = format!("run --redirect ebpf --config {}", file.display());
    let towline = Towline::start(&mut wrapped("prlimit --nofile=200", &flags)?)?;
    fs::write(&file, routes_to(&says(&rig, "far")?.url(), &ports))?;
    await_unready(&towline, &["200 open files are kept for pulls"])?;
    eventually(10, "a pull", || {
        ask(ROUTED, "GET /v2/")?.expect(200).map(drop)
    })
}
