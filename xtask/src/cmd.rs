//! Running other programs.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

/// A [`Command`] from a program and its arguments, which may be of different types.
#[macro_export]
macro_rules! cmd {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = ::std::process::Command::new(&$program);
        $(command.arg(&$argument);)*
        command
    }};
}

/// A command from words that are separated by spaces.
pub fn words(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Cargo, in the checkout.
pub fn cargo(arguments: &str) -> Command {
    let mut command = words(&format!("cargo {arguments}"));
    command.current_dir(crate::root());
    // `cargo run` sets these for us, and build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            command.env_remove(name);
        }
    }
    command
}

/// How a program ended.
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

pub trait Run {
    /// Runs it with this input, whatever comes of it.
    fn outcome(&mut self, input: &[u8]) -> Result<Outcome>;
    /// Its output. If it fails, the error quotes what it said.
    fn feed(&mut self, input: &[u8]) -> Result<String>;
    fn run(&mut self) -> Result<String> {
        self.feed(&[])
    }
    /// What it said as it failed. It is an error if it succeeds.
    fn fails(&mut self) -> Result<String> {
        let outcome = self.outcome(&[])?;
        ensure!(
            outcome.code != Some(0),
            "expected a failure, but got: {}",
            outcome.text()
        );
        Ok(outcome.text())
    }
    /// Runs it on our terminal.
    fn show(&mut self) -> Result<()>;
    /// Appends arguments that are separated by spaces.
    fn words(&mut self, line: &str) -> &mut Self;
}

impl Run for Command {
    fn outcome(&mut self, input: &[u8]) -> Result<Outcome> {
        self.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = self.spawn().with_context(|| cannot_start(self))?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output()
        })?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ok(Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        })
    }

    fn feed(&mut self, input: &[u8]) -> Result<String> {
        let outcome = self.outcome(input)?;
        ensure!(
            outcome.code == Some(0),
            "`{}` failed: {}",
            line(self),
            tail(&outcome.text(), 30)
        );
        Ok(outcome.stdout)
    }

    fn show(&mut self) -> Result<()> {
        ensure!(
            self.status().with_context(|| cannot_start(self))?.success(),
            "`{}` failed",
            line(self)
        );
        Ok(())
    }

    fn words(&mut self, line: &str) -> &mut Self {
        self.args(line.split_whitespace())
    }
}

pub fn cannot_start(command: &Command) -> String {
    format!(
        "cannot start {}; `cargo xtask test` installs what tests need",
        command.get_program().display()
    )
}

fn line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}

pub fn tail(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
