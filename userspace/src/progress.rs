//! What the commands tell the administrator as they go.

use std::io::Write;

use crate::text;

/// Progress goes to standard error, which leaves standard output to the YAML.
pub fn progress(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "{}", text::one_line(&line.to_string()));
}
