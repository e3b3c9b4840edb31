//! Text as people save it, and text from outside made safe to show.

use std::{
    borrow::Cow,
    error::Error,
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Reads a whole file, unless it is larger than `limit` bytes.
pub fn read_limited(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB",
            limit >> 20
        )));
    }
    Ok(bytes)
}

/// The remedy for a file that [`decode`] leaves full of NULs.
pub const SAVE_AGAIN: &str = "save it again as UTF-8, in an editor or with iconv";

/// Decodes UTF-8, or UTF-16 after a byte order mark, as PowerShell and Notepad write it. Anything
/// else becomes U+FFFD, which is harmless in a comment.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// Escapes control characters, so that text from outside stays on its line and off the terminal's
/// controls.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// An error and its causes on one line, leaving out those that it already quotes.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    one_line(&text)
}

/// Formats seconds since the Unix epoch as RFC 3339.
pub fn timestamp(seconds: i64) -> String {
    const LAST_SECOND_OF_9999: i64 = 253_402_300_799;
    let since =
        std::time::Duration::from_secs(seconds.clamp(0, LAST_SECOND_OF_9999).unsigned_abs());
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + since).to_string()
}

/// Seconds since the Unix epoch.
pub fn now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}

/// Lower-case hexadecimal SHA-256.
pub fn sha256(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_gives_the_same_text() {
        let units = || "\u{feff}port: é".encode_utf16();
        let little: Vec<u8> = units().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = units().flat_map(u16::to_be_bytes).collect();
        for bytes in [&little, &big, "\u{feff}port: é".as_bytes()] {
            assert_eq!(decode(bytes), "port: é");
        }
    }

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(one_line("a\nb\x1b[31m"), "a\\nb\\u{1b}[31m");
    }

    #[test]
    fn timestamps_out_of_range_are_clamped() {
        assert_eq!(timestamp(-1), "1970-01-01T00:00:00Z");
        assert_eq!(timestamp(i64::MAX), "9999-12-31T23:59:59Z");
    }
}
