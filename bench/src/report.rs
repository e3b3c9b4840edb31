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
        let field = |name: &str| {
            let mut fields = cpus.lines().filter_map(|line| line.split_once(": "));
            fields.find_map(|(key, value)| (key.trim() == name).then_some(value))
        };
        // A virtual machine's model name may leave out the generation, which decides the cipher's speed.
        let processor = match ["model name", "cpu family", "model"].map(field) {
            [Some(name), Some(family), Some(model)] => {
                format!("{name} (family {family}, model {model})")
            }
            _ => std::env::consts::ARCH.into(),
        };
        let (cores, kernel) = (
            std::thread::available_parallelism()?,
            fs::read_to_string("/proc/sys/kernel/osrelease")?,
        );
        let kernel = kernel.split('.').take(2).collect::<Vec<_>>().join(".");
        let machine = format!(
            "{cores} cores of {processor}, Linux {kernel} with {}",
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
