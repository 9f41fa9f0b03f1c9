//! The HTTP `Range` and `Content-Range` headers.

use std::ops::Range;

use crate::error::StoreError;

/// Formats the `Range` header for a non-empty range. Servers parse offsets as `i64`, so a larger end is omitted.
pub(crate) fn format_range_header(range: &Range<u64>) -> String {
    if range.end > i64::MAX as u64 {
        format!("bytes={}-", range.start)
    } else {
        format!("bytes={}-{}", range.start, range.end.saturating_sub(1))
    }
}

/// A `Content-Range` header that starts at the requested offset and lies within the requested range.
pub(crate) struct ContentRange {
    /// The exclusive end offset of the body.
    pub end: u64,
    /// The size of the entire object, if the server reports it.
    pub object_size: Option<u64>,
}

impl ContentRange {
    pub fn parse(header: &str, requested_range: &Range<u64>) -> Result<Self, StoreError> {
        let parse_and_validate = || {
            let (span, size) = header.strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
            let (first_offset, last_offset) = span.split_once('-')?;
            let start: u64 = first_offset.parse().ok()?;
            let end = last_offset.parse::<u64>().ok()?.checked_add(1)?;
            let object_size = if size == "*" { None } else { Some(size.parse().ok()?) };
            let max_end = requested_range.end.min(object_size.unwrap_or(u64::MAX));
            (start == requested_range.start && start < end && end <= max_end).then_some(Self { end, object_size })
        };
        parse_and_validate().ok_or_else(|| StoreError::RangeMismatch {
            expected: format_range_header(requested_range),
            actual: header.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_range_outside_the_requested_range_is_rejected() {
        assert_eq!(ContentRange::parse("bytes 10-14/15", &(10..20)).unwrap().object_size, Some(15));
        assert_eq!(ContentRange::parse("bytes 10-19/*", &(10..20)).unwrap().object_size, None);
        for header in ["bytes 0-9/50", "bytes 10-29/50", "bytes 10-19/12", "bytes 10-9/50", "items 10-19/50", ""] {
            assert!(ContentRange::parse(header, &(10..20)).is_err(), "{header}");
        }
    }
}
