//! The arithmetic of resuming: which bytes are still owed, and whether a response continues them.

use http::{HeaderMap, StatusCode, header};

use crate::upstream::http1::parse_number;

/// Bytes `next..end` of an object of `total` bytes. The server may have left either bound unsaid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub next: u64,
    pub end: Option<u64>,
    pub total: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("the registry answered {0}")]
    Status(StatusCode),
    #[error("the registry sent another range than was asked for")]
    Range,
    #[error("the size changed from {0} to {1} bytes")]
    Size(u64, u64),
}

impl Span {
    /// What a response with a body of `length` carries, if that is one stretch of an object.
    pub fn of(
        status: StatusCode,
        headers: &HeaderMap,
        length: Option<u64>,
    ) -> Result<Self, Mismatch> {
        match status {
            StatusCode::OK => Ok(Self {
                next: 0,
                end: length,
                total: length,
            }),
            StatusCode::PARTIAL_CONTENT => headers
                .get(header::CONTENT_RANGE)
                .and_then(|value| Self::parse(value.to_str().ok()?))
                .filter(|span| length.is_none() || length == span.remaining())
                .ok_or(Mismatch::Range),
            other => Err(Mismatch::Status(other)),
        }
    }

    /// Reads a `Content-Range`.
    pub fn parse(text: &str) -> Option<Self> {
        let (unit, rest) = text.trim().split_once([' ', '='])?;
        let (range, total) = rest.trim_start().split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let (next, end) = (parse_number(first)?, parse_number(last)? + 1);
        let total = if total == "*" {
            None
        } else {
            Some(parse_number(total)?)
        };
        let sound =
            unit.eq_ignore_ascii_case("bytes") && next < end && total.is_none_or(|t| end <= t);
        sound.then_some(Self {
            next,
            end: Some(end),
            total,
        })
    }

    pub fn remaining(&self) -> Option<u64> {
        self.end.map(|end| end - self.next)
    }

    /// The `Range` that asks for the rest. It is closed if possible, since some registries refuse
    /// an open one.
    pub fn to_range(self) -> String {
        match self.end {
            Some(end) => format!("bytes={}-{}", self.next, end.saturating_sub(1)),
            None => format!("bytes={}-", self.next),
        }
    }

    /// Checks that `offered` continues this span, and learns the size from it if that was unknown.
    /// Returns how many of its bytes were sent before.
    pub fn continue_with(&mut self, offered: Self) -> Result<u64, Mismatch> {
        if let (Some(known), Some(new)) = (self.total, offered.total)
            && known != new
        {
            return Err(Mismatch::Size(known, new));
        }
        // With an unknown size, the break may have come after the last byte.
        let complete = self.end.is_none() && offered.total == Some(self.next);
        if offered.next > self.next || offered.end.is_some_and(|end| end <= self.next) && !complete
        {
            return Err(Mismatch::Range);
        }
        self.total = self.total.or(offered.total);
        self.end = self.end.or(self.total);
        Ok(self.next - offered.next)
    }

    /// Whether a 416 with these headers says that an object of unknown size ends just here.
    pub fn is_ended_by(&self, headers: &HeaderMap) -> bool {
        let whole = format!("bytes */{}", self.next);
        self.end.is_none()
            && headers
                .get(header::CONTENT_RANGE)
                .is_some_and(|range| *range == whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sound_content_range_is_read() {
        assert_eq!(
            Span::parse("bytes 5-9/20"),
            Some(Span {
                next: 5,
                end: Some(10),
                total: Some(20)
            })
        );
        assert_eq!(
            Span::parse("bytes 0-0/*"),
            Some(Span {
                next: 0,
                end: Some(1),
                total: None
            })
        );
        let huge = "bytes 0-18446744073709551615/*";
        for bad in [
            "bytes 9-5/20",
            "bytes 0-20/20",
            "bytes */20",
            "items 0-1/2",
            "bytes -1-2/3",
            huge,
        ] {
            assert_eq!(Span::parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_continuation_must_cover_the_next_byte_of_the_same_object() {
        for (offered, expected) in [
            ("bytes 40-99/100", Ok(0)),
            ("bytes 0-99/100", Ok(40)),
            ("bytes 32-47/*", Ok(8)),
            ("bytes 41-99/100", Err(Mismatch::Range)),
            ("bytes 0-39/100", Err(Mismatch::Range)),
            ("bytes 40-99/101", Err(Mismatch::Size(100, 101))),
        ] {
            let mut owed = Span {
                next: 40,
                end: Some(100),
                total: Some(100),
            };
            assert_eq!(
                owed.continue_with(Span::parse(offered).unwrap()),
                expected,
                "{offered}"
            );
        }
    }
}
