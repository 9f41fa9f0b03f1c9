//! Parses dates and timestamps in unambiguous formats, and in the formats given with `--date-format`.
//!
//! A value that a microsecond timestamp cannot represent exactly is not parsed, so its column stays text.

use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{Datelike, NaiveDate, Timelike};

use crate::error::TableError;

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_MINUTE: i64 = 60 * MICROS_PER_SECOND;
pub(crate) const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
const MONTH_NAME_FORMATS: [&str; 4] = ["%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"];

/// The components that a value specifies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DateTimeKind {
    Date,
    /// A date and time without a time zone.
    Local,
    /// A date and time with a UTC offset.
    Zoned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ParsedDateTime {
    /// Microseconds since 1970-01-01, in UTC if `kind` is `Zoned`.
    pub micros: i64,
    pub kind: DateTimeKind,
}

type CompiledFormat = Vec<Item<'static>>;

/// The accepted date and timestamp formats.
pub(crate) struct DateFormats {
    user_formats: Vec<CompiledFormat>,
    month_name_formats: Vec<CompiledFormat>,
    /// Accepts only ISO 8601, with `T` or a space before the time.
    pub is_iso_only: bool,
}

impl DateFormats {
    pub fn new(user_formats: &[String]) -> Result<Self, TableError> {
        if let Some(format) = user_formats.iter().find(|format| format.contains("%Z")) {
            return Err(TableError::ZoneNameInDateFormat { format: format.clone() });
        }
        Ok(Self {
            user_formats: user_formats.iter().map(|format| compile_format(format)).collect::<Result<_, _>>()?,
            month_name_formats: MONTH_NAME_FORMATS.into_iter().map(compile_format).collect::<Result<_, _>>()?,
            is_iso_only: false,
        })
    }

    #[inline]
    pub fn parse_datetime(&self, text: &str) -> Option<ParsedDateTime> {
        if self.is_iso_only {
            // `parse_iso_8601` also accepts slashes, `UTC`, and a space before the offset.
            let has_extensions = text.contains(['/', 'U']) || text.get(11..).is_some_and(|time| time.contains(' '));
            return parse_iso_8601(text.as_bytes()).filter(|_| !has_extensions);
        }
        let try_formats =
            |formats: &[CompiledFormat]| formats.iter().find_map(|format| parse_with_format(text, format));
        try_formats(&self.user_formats)
            .or_else(|| parse_iso_8601(text.as_bytes().trim_ascii()))
            .or_else(|| try_formats(&self.month_name_formats))
    }
}

fn compile_format(format: &str) -> Result<CompiledFormat, TableError> {
    StrftimeItems::new(format)
        .parse_to_owned()
        .map_err(|source| TableError::InvalidDateFormat { format: format.into(), source })
}

fn parse_with_format(text: &str, format: &[Item]) -> Option<ParsedDateTime> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text.trim(), format.iter()).ok()?;
    // A Unix timestamp (`%s`) is in UTC.
    let offset_seconds = parsed.offset().or(parsed.timestamp().map(|_| 0));
    let kind = if parsed.hour_mod_12().is_none() && parsed.timestamp().is_none() {
        DateTimeKind::Date
    } else if offset_seconds.is_some() {
        DateTimeKind::Zoned
    } else {
        DateTimeKind::Local
    };
    let offset_seconds = offset_seconds.filter(|_| kind == DateTimeKind::Zoned).unwrap_or(0);
    let datetime = match kind {
        DateTimeKind::Date => parsed.to_naive_date().ok()?.into(),
        _ => parsed.to_naive_datetime_with_offset(offset_seconds).ok()?,
    };
    // `%Y` parses "06" as the year 6. A microsecond timestamp cannot represent leap seconds or nanoseconds.
    let nanos = datetime.nanosecond();
    let is_exact = datetime.year() >= 1000 && nanos < 1_000_000_000 && nanos.is_multiple_of(1000);
    is_exact.then(|| {
        let micros = datetime.and_utc().timestamp_micros() - i64::from(offset_seconds) * MICROS_PER_SECOND;
        ParsedDateTime { micros, kind }
    })
}

/// Parses ISO 8601, also with slashes in the date or a space before the time.
#[inline]
fn parse_iso_8601(text: &[u8]) -> Option<ParsedDateTime> {
    let (date, remaining) = text.split_first_chunk::<10>()?;
    if date[4] != date[7] || !matches!(date[4], b'-' | b'/') {
        return None;
    }
    let year = parse_digits(&date[..4])? as i32;
    let date = NaiveDate::from_ymd_opt(year, parse_digits(&date[5..7])?, parse_digits(&date[8..])?)?;
    let midnight_micros = i64::from(date.to_epoch_days()) * MICROS_PER_DAY;
    let (minute_of_day, remaining) = match remaining {
        [] => return Some(ParsedDateTime { micros: midnight_micros, kind: DateTimeKind::Date }),
        [b'T' | b' ', h1, h2, b':', m1, m2, remaining @ ..] => (parse_minutes([*h1, *h2], [*m1, *m2])?, remaining),
        _ => return None,
    };
    let (second_micros, remaining) = parse_seconds(remaining)?;
    let local_micros = midnight_micros + minute_of_day * MICROS_PER_MINUTE + second_micros;
    let (sign, offset_minutes) = match *remaining.trim_ascii_start() {
        [] => return Some(ParsedDateTime { micros: local_micros, kind: DateTimeKind::Local }),
        [b'Z'] | [b'U', b'T', b'C'] => (b'+', 0),
        [sign @ (b'+' | b'-'), h1, h2] => (sign, parse_minutes([h1, h2], *b"00")?),
        [sign @ (b'+' | b'-'), h1, h2, b':', m1, m2] | [sign @ (b'+' | b'-'), h1, h2, m1, m2] => {
            (sign, parse_minutes([h1, h2], [m1, m2])?)
        }
        _ => return None,
    };
    let offset_minutes = if sign == b'+' { offset_minutes } else { -offset_minutes };
    Some(ParsedDateTime { micros: local_micros - offset_minutes * MICROS_PER_MINUTE, kind: DateTimeKind::Zoned })
}

/// Parses an optional `:SS` or `:SS.fraction` at the start of `text`. Returns microseconds and the remaining text.
#[inline]
fn parse_seconds(text: &[u8]) -> Option<(i64, &[u8])> {
    let [b':', s1, s2, remaining @ ..] = text else { return Some((0, text)) };
    let second_micros = parse_two_digits([*s1, *s2], 60)? * MICROS_PER_SECOND;
    let [b'.', remaining @ ..] = remaining else { return Some((second_micros, remaining)) };
    let (fraction, remaining) = remaining.split_at(remaining.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let (micro_digits, excess_digits) = fraction.split_at(fraction.len().min(6));
    if micro_digits.is_empty() || excess_digits.iter().any(|digit| *digit != b'0') {
        return None;
    }
    let fraction_micros = parse_digits(micro_digits)? * 10_u32.pow(6 - micro_digits.len() as u32);
    Some((second_micros + i64::from(fraction_micros), remaining))
}

/// Returns the total minutes of a time of day or a UTC offset.
#[inline]
fn parse_minutes(hour_digits: [u8; 2], minute_digits: [u8; 2]) -> Option<i64> {
    Some(parse_two_digits(hour_digits, 24)? * 60 + parse_two_digits(minute_digits, 60)?)
}

#[inline]
fn parse_two_digits(digits: [u8; 2], exclusive_max: u32) -> Option<i64> {
    parse_digits(&digits).filter(|value| *value < exclusive_max).map(i64::from)
}

#[inline]
fn parse_digits(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |value, byte| byte.is_ascii_digit().then(|| value * 10 + u32::from(byte - b'0')))
}

#[cfg(test)]
mod tests {
    use super::DateTimeKind::{Date, Local, Zoned};
    use super::*;

    #[test]
    fn timestamps_formatted_by_chrono_round_trip() {
        let formats = DateFormats::new(&[]).unwrap();
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let micros = rng.i64(-4_000_000_000 * MICROS_PER_SECOND..8_000_000_000 * MICROS_PER_SECOND);
            let datetime = chrono::DateTime::from_timestamp_micros(micros).unwrap();
            let zone = chrono::FixedOffset::east_opt(rng.i32(-48..48) * 900).unwrap();
            let zoned_text = datetime.with_timezone(&zone).to_rfc3339();
            assert_eq!(formats.parse_datetime(&zoned_text), Some(ParsedDateTime { micros, kind: Zoned }));
            let local_text = datetime.naive_utc().to_string();
            assert_eq!(formats.parse_datetime(&local_text), Some(ParsedDateTime { micros, kind: Local }));
        }
    }

    #[test]
    fn default_formats_reject_ambiguous_and_unrepresentable_values() {
        let formats = DateFormats::new(&[]).unwrap();
        for text in ["01/02/2024", "1/21/06 1:00", "2023-02-29", "2024-01-01T00:00:00.123456789", "3 Jan 06"] {
            assert_eq!(formats.parse_datetime(text), None, "{text}");
        }
        assert_eq!(formats.parse_datetime("2 Jan 1970"), Some(ParsedDateTime { micros: MICROS_PER_DAY, kind: Date }));
    }

    #[test]
    fn user_format_parses_an_ambiguous_value() {
        let formats = DateFormats::new(&["%m/%d/%y %H:%M".into()]).unwrap();
        let expected = ParsedDateTime { micros: 1_137_805_200 * MICROS_PER_SECOND, kind: Local };
        assert_eq!(formats.parse_datetime("1/21/06 1:00"), Some(expected));
    }
}
