//! A far registry, where the size of the receive window sets the pace.

use std::time::Duration;

use anyhow::Result;
use xtask::rig::Delayed;

use crate::{
    contender::{Contender, interleave},
    context::Bench,
    report::Report,
    setup::{Setup, Sides, Tuning},
    streams::transfer,
    table::{Table, Target},
    units::GIB,
};

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let _link = Delayed::new(&bench.rig, Duration::from_millis(40))?;
    let setup = Setup::new(Sides::TLS_REGISTRY, Tuning::Cpu);
    let contenders =
        Contender::start_pinned(bench, &["direct", "nginx", "HAProxy", "towline"], setup)?;
    let mut speed = Table::start("Throughput, TLS to plain, 40 ms round trip".into(), "MiB/s");
    interleave(bench.pick(1, 3), &contenders, |contender| {
        speed.add(contender.name, 128.0 / transfer(contender, 1, GIB / 8)?);
        Ok(())
    })?;
    report.add(speed, &[Target::at_least("towline", 0.9, "direct")]);
    Ok(())
}
