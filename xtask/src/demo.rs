//! `cargo xtask demo`: a pull that hangs, and the same pull with towline.

use std::{
    io::{BufRead, BufReader, IsTerminal, stderr},
    path::PathBuf,
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use xtask::{
    cmd::Run,
    oci::Image,
    rig::{
        Containerd, FAR_NAMES, Pair, Process, REGISTRY, ROUTED, Registry, Rig, Towline, scratch,
    },
    tools,
};

use crate::test;

pub fn run() -> Result<()> {
    tools::require_root("demo")?;
    tools::debian(tools::RIG)?;
    let binary = build()?;

    println!(
        "1. A node with containerd, and a TLS registry at {REGISTRY}, in throwaway namespaces"
    );
    let rig = Rig::new()?;
    let ca = Pair::authority("Demo CA")?;
    let registry = Registry::new()?.tls(&ca.issue(FAR_NAMES)?);
    registry.store(&[(
        "demo:1",
        &Image::random(&scratch::folder("image")?, 1, &[16 << 20; 4])?,
    )])?;
    let _registry = registry.start(&rig.far, REGISTRY)?;
    let containerd = Containerd::start()?;

    println!("2. As on OpenShift, port 31999 is DNATed for every local address, and held open");
    let _held = rig.imitate_ovn()?;

    let image = format!("{ROUTED}/demo:1");
    println!("3. ctr images pull {image}");
    ensure!(
        Process::start(&mut containerd.pull(&image))?
            .wait(5)
            .is_err(),
        "the pull should hang"
    );
    println!("   FAILED: no answer in 5 s");

    println!("4. towline run --route 31999=https://{REGISTRY} --ca-file ca.crt");
    let route = format!("--redirect ebpf --route 31999=https://{REGISTRY} --ca-file");
    let towline = Towline::start(
        Towline::command(&binary, "run")?
            .words(&route)
            .arg(&ca.cert),
    )?;

    println!("5. ctr images pull {image}");
    let start = Instant::now();
    containerd.pull(&image).run()?;
    println!(
        "   PULLED: {} bytes in {:.2} s, over {} connections that eBPF redirected",
        towline.metric("response_bytes_total")?,
        start.elapsed().as_secs_f64(),
        towline.metric("kernel_redirects_total")?,
    );
    towline.stop()
}

/// Builds towline as the tests do, so that neither builds it again. Shows one line of progress.
fn build() -> Result<PathBuf> {
    const TITLE: &str = "building towline, which takes a few minutes the first time";
    eprint!("{TITLE}");
    // Any integration test makes Cargo build the program, and this one is the smallest.
    let mut cargo = test::command()
        .words("--quiet --no-run --test layering --message-format json-render-diagnostics")
        .stdout(Stdio::piped())
        .spawn()?;
    let messages = BufReader::new(cargo.stdout.take().context("no output")?).lines();
    let is_crate = |message: &String| message.contains(r#""reason":"compiler-artifact""#);
    for (done, _) in (1..).zip(messages.map_while(Result::ok).filter(is_crate)) {
        if stderr().is_terminal() {
            eprint!("\r{TITLE}: {done} crates");
        }
    }
    eprintln!();
    ensure!(cargo.wait()?.success(), "the build failed");
    Ok(xtask::target_dir().join("debug/towline"))
}
