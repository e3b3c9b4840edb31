//! Output for people: colour on a terminal only, and tables.

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};

use crate::text;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Colour {
    Plain,
    Green,
    Yellow,
    Red,
}

pub fn wanted(is_terminal: bool) -> bool {
    is_terminal && !anstyle_query::no_color()
}

impl Colour {
    pub fn paint(self, text: &str) -> String {
        let style = match self {
            _ if !wanted(io::stdout().is_terminal()) => Style::new(),
            Self::Plain => Style::new(),
            Self::Green => AnsiColor::Green.on_default(),
            Self::Yellow => AnsiColor::Yellow.on_default(),
            Self::Red => AnsiColor::Red.on_default(),
        };
        format!("{style}{text}{style:#}")
    }
}

/// Lays rows out in columns, under a heading.
pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [(Colour, String); N]>,
) -> String {
    let heading = heading.map(|title| (Colour::Plain, title.to_owned()));
    let rows = rows.map(|row| row.map(|(colour, cell)| (colour, text::one_line(&cell))));
    let rows: Vec<_> = std::iter::once(heading).chain(rows).collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].1.chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[(Colour, String); N]| {
        let cells = row.iter().zip(widths).map(|((colour, cell), width)| {
            colour.paint(cell) + &" ".repeat(width + 2 - cell.chars().count())
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Prints a line. A reader that has gone away, like `head`, is no error.
pub fn print(text: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{text}");
}

pub fn print_json(value: &impl serde::Serialize) {
    print(serde_json::to_string_pretty(value).unwrap_or_default());
}

#[expect(clippy::cast_precision_loss, reason = "one decimal is shown")]
pub fn bytes(count: u64) -> String {
    match count.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{count} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize - 1];
            format!(
                "{:.1} {unit}",
                count as f64 / (1_u64 << (10 * power)) as f64
            )
        }
    }
}
