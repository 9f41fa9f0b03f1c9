//! Parses decimal numbers without rounding. A conversion that would change the value returns `None`.

use std::io::Write;

const POWERS_OF_TEN: [u128; 39] = {
    let mut powers = [1; 39];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// The powers of ten that `f64` represents exactly.
const EXACT_DOUBLE_POWERS: [f64; 23] = {
    let mut powers = [1.0; 23];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = POWERS_OF_TEN[exponent] as f64;
        exponent += 1;
    }
    powers
};

/// The separators that the numbers of a file use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NumberFormat {
    pub decimal_mark: u8,
    /// The maximum number of thousands separators in a number without a fraction. If 0, no number may have any.
    pub max_separator_count: usize,
}

impl NumberFormat {
    /// A decimal point and no thousands separators.
    pub const STANDARD: Self = Self { decimal_mark: b'.', max_separator_count: 0 };
}

/// The value `mantissa * 10^exponent`, and the properties of its text that affect type inference.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParsedNumber {
    is_negative: bool,
    mantissa: u128,
    exponent: i32,
    /// The number of digits before the decimal mark.
    pub integer_digits: u32,
    /// Whether the text has neither a fraction nor an exponent.
    pub is_integer: bool,
    pub is_scientific: bool,
    /// Whether the text is probably a code or a phone number that a numeric type would alter: `007`, `+49` or `12E3`.
    pub is_code: bool,
}

impl ParsedNumber {
    #[inline(always)]
    pub fn parse(text: &[u8], format: NumberFormat) -> Option<Self> {
        let is_negative = text.first() == Some(&b'-');
        let unsigned = &text[usize::from(is_negative)..];
        // The fast path: up to 19 bytes, which are digits and at most one decimal mark.
        let mut mantissa = 0_u64;
        let mut mark_index = unsigned.len();
        for (index, &byte) in unsigned.iter().enumerate() {
            let digit = byte.wrapping_sub(b'0');
            if digit < 10 {
                mantissa = mantissa.wrapping_mul(10).wrapping_add(digit.into());
            } else if byte == format.decimal_mark && mark_index == unsigned.len() {
                mark_index = index;
            } else {
                return Self::parse_general_form(text, format);
            }
        }
        if unsigned.len() > 19 || mark_index == 0 || mark_index + 1 == unsigned.len() {
            return Self::parse_general_form(text, format);
        }
        Some(Self {
            is_negative,
            mantissa: mantissa.into(),
            exponent: -(unsigned.len().saturating_sub(mark_index + 1) as i32),
            integer_digits: mark_index as u32,
            is_integer: mark_index == unsigned.len(),
            is_scientific: false,
            is_code: mark_index > 1 && unsigned[0] == b'0',
        })
    }

    /// The slow path, which also handles padding, a plus sign, exponents, thousands separators and up to 38 digits.
    #[inline(never)]
    fn parse_general_form(text: &[u8], format: NumberFormat) -> Option<Self> {
        let text = str::from_utf8(text).ok()?.trim_matches(' ');
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (significand, explicit_exponent) = match unsigned.split_once(['e', 'E']) {
            Some((significand, exponent)) => (significand, Some(exponent.parse::<i16>().ok()?)),
            None => (unsigned, None),
        };
        let (integer_part, fraction) = match significand.split_once(char::from(format.decimal_mark)) {
            Some((integer_part, fraction)) => (integer_part, Some(fraction)),
            None => (significand, None),
        };
        if fraction.unwrap_or(integer_part).is_empty() {
            return None;
        }
        let is_separator = |character| match character {
            '.' | ',' | '\u{a0}' | '\u{202f}' => format.max_separator_count > 0,
            // Digits with ASCII spaces and no fraction are more likely a phone number.
            ' ' => format.max_separator_count > 0 && fraction.is_some(),
            _ => false,
        };
        let digit_groups = integer_part.split(is_separator);
        let separator_count = digit_groups.clone().count() - 1;
        let is_valid_group = |(index, group): (usize, &str)| match index {
            0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
            _ => group.len() == 3,
        };
        let has_too_many_separators = fraction.is_none() && separator_count > format.max_separator_count;
        if separator_count > 0 && (has_too_many_separators || !digit_groups.clone().enumerate().all(is_valid_group)) {
            return None;
        }
        let mantissa = digit_groups.chain(fraction).flat_map(str::bytes).try_fold(0_u128, |value, byte| {
            (byte.is_ascii_digit() && value < POWERS_OF_TEN[37]).then(|| value * 10 + u128::from(byte - b'0'))
        })?;
        let fraction_len = i16::try_from(fraction.map_or(0, str::len)).ok()?;
        let exponent = i32::from(explicit_exponent.unwrap_or(0)) - i32::from(fraction_len);
        // `12E3` is more likely a product code than twelve thousand.
        let has_unsigned_exponent = text.split_once('E').is_some_and(|(_, exponent)| !exponent.starts_with(['+', '-']));
        let has_leading_zero = integer_part.len() > 1 && integer_part.starts_with('0');
        Some(Self {
            is_negative: text.starts_with('-'),
            mantissa,
            exponent,
            integer_digits: mantissa.checked_ilog10().map_or(1, |log| (log + 1).saturating_add_signed(exponent)),
            is_integer: fraction.is_none() && explicit_exponent.is_none(),
            is_scientific: explicit_exponent.is_some(),
            is_code: text.starts_with('+') || has_leading_zero || (fraction.is_none() && has_unsigned_exponent),
        })
    }

    /// Returns the number of digits after the decimal mark.
    #[inline]
    pub fn scale(self) -> u32 {
        (-self.exponent).max(0) as u32
    }

    #[inline]
    pub fn to_integer(self) -> Option<i64> {
        self.to_decimal(38, 0)?.try_into().ok()
    }

    /// Returns the value in units of `10^-scale`, if that is an integer of at most `precision` digits.
    #[inline]
    pub fn to_decimal(self, precision: u8, scale: i8) -> Option<i128> {
        let shift = self.exponent + i32::from(scale);
        let power = *POWERS_OF_TEN.get(shift.unsigned_abs() as usize)?;
        let magnitude = match shift {
            0 => self.mantissa,
            1.. => self.mantissa.checked_mul(power)?,
            _ => self.mantissa.is_multiple_of(power).then(|| self.mantissa / power)?,
        };
        let fits_precision = magnitude < POWERS_OF_TEN[usize::from(precision)];
        fits_precision.then(|| if self.is_negative { -(magnitude as i128) } else { magnitude as i128 })
    }

    /// Returns whether a round trip through `f64` preserves the digits.
    #[inline]
    pub fn is_exact_as_double(self) -> bool {
        self.is_within_double_precision() || self.is_printed_form_of(self.to_double_magnitude())
    }

    /// Returns the nearest `f64`, and [`Self::is_exact_as_double`].
    #[inline]
    pub fn to_double(self) -> (f64, bool) {
        let magnitude = self.to_double_magnitude();
        let value = if self.is_negative { -magnitude } else { magnitude };
        (value, self.is_within_double_precision() || self.is_printed_form_of(magnitude))
    }

    /// Every number with at most 15 digits, in the normal range of `f64`, round-trips exactly.
    #[inline]
    fn is_within_double_precision(self) -> bool {
        self.mantissa < POWERS_OF_TEN[15] && self.exponent.abs() < 290
    }

    /// Returns the `f64` nearest to the absolute value.
    #[inline]
    fn to_double_magnitude(self) -> f64 {
        match EXACT_DOUBLE_POWERS.get(self.exponent.unsigned_abs() as usize).filter(|_| self.mantissa < 1 << 53) {
            // Both operands are exact, so the single operation is correctly rounded.
            Some(power) if self.exponent < 0 => self.mantissa as u64 as f64 / power,
            Some(power) => self.mantissa as u64 as f64 * power,
            None => self.to_double_magnitude_via_text(),
        }
    }

    fn to_double_magnitude_via_text(self) -> f64 {
        // 64 bytes suffice for any `u128`, the `e` and any `i32`.
        const BUFFER_LEN: usize = 64;
        let mut buffer = [0; BUFFER_LEN];
        let mut unwritten = &mut buffer[..];
        let _ = write!(unwritten, "{}e{}", self.mantissa, self.exponent);
        let text_len = BUFFER_LEN - unwritten.len();
        str::from_utf8(&buffer[..text_len]).ok().and_then(|text| text.parse().ok()).unwrap_or(f64::INFINITY)
    }

    /// Returns whether printing `magnitude`, with as many digits as `self` or in its shortest form, produces the
    /// absolute value of `self`.
    fn is_printed_form_of(self, magnitude: f64) -> bool {
        // A normal `f64` equals `significand / 2^shift`. Where that fits in `u128`, round it without formatting.
        let bits = magnitude.to_bits();
        let shift = 1075 - (bits >> 52) as i32;
        if (-22..=0).contains(&self.exponent) && (1..127).contains(&shift) {
            let significand = (bits & ((1 << 52) - 1)) | (1 << 52);
            let scaled = u128::from(significand) * POWERS_OF_TEN[self.scale() as usize];
            if (scaled + (1 << (shift - 1))) >> shift == self.mantissa {
                return true;
            }
        }
        let precision = self.mantissa.checked_ilog10().unwrap_or(0) as usize;
        let has_same_value = |text: String| {
            let printed = Self::parse(text.as_bytes(), NumberFormat::STANDARD);
            printed.is_some_and(|printed| printed.to_normalized_parts() == self.to_normalized_parts())
        };
        has_same_value(format!("{magnitude:e}")) || has_same_value(format!("{magnitude:.precision$e}"))
    }

    /// Returns the mantissa without trailing zeros, and the corresponding exponent.
    fn to_normalized_parts(self) -> (u128, i32) {
        let zero_count = POWERS_OF_TEN.iter().rposition(|power| self.mantissa.is_multiple_of(*power)).unwrap_or(0);
        let exponent = if self.mantissa == 0 { 0 } else { self.exponent + zero_count as i32 };
        (self.mantissa / POWERS_OF_TEN[zero_count], exponent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_number(text: &str) -> Option<ParsedNumber> {
        ParsedNumber::parse(text.as_bytes(), NumberFormat::STANDARD)
    }

    #[test]
    fn formatted_doubles_round_trip_exactly() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let value = (rng.f64() - 0.5) * 10_f64.powi(rng.i32(-12..20));
            for text in [format!("{value}"), format!("{value:e}"), format!("{value:.16e}"), format!("{value:.18e}")] {
                assert_eq!(parse_number(&text).unwrap().to_double(), (value, true), "{text}");
            }
            let text = format!("{:.5}", value % 1e9);
            assert_eq!(parse_number(&text).unwrap().to_double(), (text.parse().unwrap(), true), "{text}");
        }
    }

    #[test]
    fn numbers_beyond_double_precision_or_range_are_inexact() {
        for text in ["9007199254740993", "0.12345678901234567", "1234567890123456.78", "1e400", "1e-400"] {
            assert!(!parse_number(text).unwrap().is_exact_as_double(), "{text}");
        }
    }

    #[test]
    fn decimal_conversion_is_exact_or_returns_none() {
        assert_eq!(parse_number("-19.9").unwrap().to_decimal(18, 2), Some(-1990));
        assert_eq!(parse_number("1.500").unwrap().to_decimal(18, 2), Some(150));
        assert_eq!(parse_number("1.505").unwrap().to_decimal(18, 2), None);
        assert_eq!(parse_number("100").unwrap().to_decimal(4, 2), None);
        assert_eq!(parse_number("-9223372036854775808").unwrap().to_integer(), Some(i64::MIN));
        assert_eq!(parse_number("9223372036854775808").unwrap().to_integer(), None);
    }

    #[test]
    fn malformed_numbers_are_rejected() {
        for text in ["", "-", ".", "5.", "1.2.3", "1,234", "e5", "1e", "--1", "0x10", "1 000", "١"] {
            assert!(parse_number(text).is_none(), "{text}");
        }
    }

    #[test]
    fn decimal_comma_format_accepts_only_regular_digit_groups() {
        let format = NumberFormat { decimal_mark: b',', max_separator_count: 2 };
        let parse_with_comma = |text: &str| ParsedNumber::parse(text.as_bytes(), format);
        assert_eq!(parse_with_comma("1.234,5").unwrap().to_decimal(18, 1), Some(12345));
        assert_eq!(parse_with_comma("1 234,5").unwrap().to_decimal(18, 1), Some(12345));
        for text in ["1.5", "0.123", "192.168.100.200", "555 123", "1,2,3"] {
            assert!(parse_with_comma(text).is_none(), "{text}");
        }
    }
}
