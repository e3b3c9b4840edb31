//! The headline tables as bars, in SVG.

use std::fmt::{Result, Write};

use crate::report::{Table, figure};

const SHOWN: [&str; 4] = [
    "CPU, 1 stream, sat",
    "CPU, 8 streams, at",
    "Throughput",
    "Memory (PSS), 1,000",
];
const PANEL: (usize, usize) = (400, 180);

pub fn draw(tables: &[Table]) -> std::result::Result<String, std::fmt::Error> {
    let shown: Vec<_> = tables
        .iter()
        .filter(|table| SHOWN.iter().any(|start| table.title.starts_with(start)))
        .collect();
    let shown = if shown.is_empty() {
        tables.iter().collect()
    } else {
        shown
    };
    let (width, height) = (2 * PANEL.0, shown.len().div_ceil(2) * PANEL.1);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    for (index, table) in shown.iter().enumerate() {
        writeln!(
            svg,
            "<g transform='translate({} {})'>",
            index % 2 * PANEL.0,
            index / 2 * PANEL.1
        )?;
        panel(&mut svg, table)?;
        svg += "</g>\n";
    }
    Ok(svg + "</svg>\n")
}

fn panel(svg: &mut String, table: &Table) -> Result {
    let title = table.title.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(
        svg,
        "<text x='12' y='24' font-weight='bold'>{title} ({})</text>",
        table.unit
    )?;
    let longest = table
        .samples
        .iter()
        .map(|(name, _)| table.median(name))
        .fold(0.0, f64::max);
    for (row, (name, _)) in table.samples.iter().enumerate() {
        let (value, y) = (table.median(name), 36 + row * 22);
        let (length, fill) = (
            value / longest * 250.0,
            if *name == "towline" {
                "#0b6fb8"
            } else {
                "#a9b2ba"
            },
        );
        writeln!(
            svg,
            "<text x='76' y='{}' text-anchor='end'>{name}</text>",
            y + 13
        )?;
        writeln!(
            svg,
            "<rect x='84' y='{y}' width='{length:.0}' height='17' fill='{fill}'/>"
        )?;
        writeln!(
            svg,
            "<text x='{:.0}' y='{}'>{}</text>",
            length + 90.0,
            y + 13,
            figure(value)
        )?;
    }
    Ok(())
}
