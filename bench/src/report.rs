//! The results of a run, and the files that they are written to.

use std::{fs, path::Path};

use anyhow::Result;
use serde::Serialize;

use crate::{
    chart,
    table::{Table, Target},
};

/// The default of the network namespace that opens it.
pub const CONGESTION_CONTROL: &str = "/proc/sys/net/ipv4/tcp_congestion_control";

#[derive(Serialize)]
pub struct Report {
    machine: String,
    quick: bool,
    tables: Vec<Table>,
}

impl Report {
    pub fn new(quick: bool) -> Result<Self> {
        let cpus = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpus
            .lines()
            .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let (cores, kernel) = (
            std::thread::available_parallelism()?,
            fs::read_to_string("/proc/sys/kernel/osrelease")?,
        );
        let kernel = kernel.split('.').take(2).collect::<Vec<_>>().join(".");
        let machine = format!(
            "{cores} cores of {}, Linux {kernel} with {}",
            model.map_or(std::env::consts::ARCH, |(_, model)| model),
            fs::read_to_string(CONGESTION_CONTROL)?.trim()
        );
        Ok(Self {
            machine,
            quick,
            tables: Vec::new(),
        })
    }

    pub fn add(&mut self, mut table: Table, targets: &[Target]) {
        table.judge(targets);
        eprint!("{}", table.row());
        self.tables.push(table);
    }

    pub fn markdown(&self) -> String {
        let rows: String = self.tables.iter().map(Table::row).collect();
        format!(
            "On {}.\n\n| Measure | Medians | Median ratio (range), and target |\n|---|---|---|\n{rows}",
            self.machine
        )
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        fs::write(
            folder.join("results.json"),
            serde_json::to_string_pretty(self)?,
        )?;
        fs::write(folder.join("results.md"), self.markdown())?;
        for (file, titles) in chart::CHARTS {
            fs::write(folder.join(file), chart::draw(&self.tables, titles)?)?;
        }
        Ok(())
    }
}
