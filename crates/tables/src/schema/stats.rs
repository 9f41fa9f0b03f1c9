//! Statistics of one column's values, and the scalar type that they imply.
//!
//! Checkpoints store [`ColumnStats`], so its field names and the values of the flags must not change.

use arrow::datatypes::{DataType, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::schema::datetime::DateTimeKind;
use crate::schema::number::ParsedNumber;

pub(crate) const TEXT: u16 = 1;
pub(crate) const BOOLEAN: u16 = 1 << 1;
pub(crate) const OBJECT: u16 = 1 << 2;
pub(crate) const LIST: u16 = 1 << 3;
const DATE: u16 = 1 << 4;
const LOCAL_TIMESTAMP: u16 = 1 << 5;
const ZONED_TIMESTAMP: u16 = 1 << 6;
const INTEGER: u16 = 1 << 7;
const FRACTION: u16 = 1 << 8;
const SCIENTIFIC: u16 = 1 << 9;
/// An integer with so many digits that it is an identifier rather than a quantity.
const LONG_ID: u16 = 1 << 10;
/// A number whose digits change in a round trip through `f64`.
const INEXACT_AS_DOUBLE: u16 = 1 << 11;
const NUMERIC: u16 = INTEGER | FRACTION | SCIENTIFIC | LONG_ID | INEXACT_AS_DOUBLE;

/// A summary of the non-null values of one column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ColumnStats {
    /// The flags of every kind of value that has occurred.
    #[serde(rename = "kinds")]
    pub kind_flags: u16,
    /// The maximum number of digits before the decimal mark.
    #[serde(rename = "digits")]
    max_integer_digits: u32,
    /// The maximum number of digits after the decimal mark.
    #[serde(rename = "scale")]
    max_scale: u32,
}

impl ColumnStats {
    pub const TEXT_ONLY: Self = Self { kind_flags: TEXT, max_integer_digits: 0, max_scale: 0 };

    /// Records `number`. In CSV, an integer with 16 or more digits is treated as an identifier, such as a card number.
    /// JSON syntax marks numbers explicitly, so with `is_json` only an integer outside the range of `i64` is an
    /// identifier.
    #[inline]
    pub fn record_number(&mut self, number: ParsedNumber, is_exact_as_double: bool, is_json: bool) {
        self.kind_flags |= match number {
            ParsedNumber { is_code: true, .. } => TEXT,
            ParsedNumber { is_scientific: true, .. } => SCIENTIFIC,
            ParsedNumber { is_integer: false, .. } => FRACTION,
            ParsedNumber { integer_digits: 16.., .. } if !is_json || number.to_integer().is_none() => LONG_ID,
            _ => INTEGER,
        };
        self.kind_flags |= if is_exact_as_double { 0 } else { INEXACT_AS_DOUBLE };
        self.max_integer_digits = self.max_integer_digits.max(number.integer_digits);
        self.max_scale = self.max_scale.max(number.scale());
    }

    #[inline]
    pub fn record_datetime(&mut self, kind: DateTimeKind) {
        self.kind_flags |= match kind {
            DateTimeKind::Date => DATE,
            DateTimeKind::Local => LOCAL_TIMESTAMP,
            DateTimeKind::Zoned => ZONED_TIMESTAMP,
        };
    }

    pub fn merge(&mut self, other: Self) {
        self.kind_flags |= other.kind_flags;
        self.max_integer_digits = self.max_integer_digits.max(other.max_integer_digits);
        self.max_scale = self.max_scale.max(other.max_scale);
    }

    pub fn is_numeric(self) -> bool {
        self.kind_flags != 0 && self.kind_flags & !NUMERIC == 0
    }

    /// Returns whether the column's type is text, regardless of any further values.
    #[inline]
    pub fn is_text(self) -> bool {
        self.kind_flags & TEXT != 0
    }

    /// Returns whether the column has objects or lists, and also values of another kind.
    pub fn has_mixed_nesting(self) -> bool {
        self.kind_flags & (OBJECT | LIST) != 0 && !self.kind_flags.is_power_of_two()
    }

    /// Returns the type of a column that is neither a struct nor a list.
    pub fn infer_scalar_type(self) -> DataType {
        match self.kind_flags {
            BOOLEAN => DataType::Boolean,
            DATE => DataType::Date32,
            ZONED_TIMESTAMP => DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            flags if flags & !DATE == LOCAL_TIMESTAMP => DataType::Timestamp(TimeUnit::Microsecond, None),
            _ if self.is_numeric() => self.infer_numeric_type(),
            _ => DataType::Utf8,
        }
    }

    fn infer_numeric_type(self) -> DataType {
        let has_any = |flags| self.kind_flags & flags != 0;
        if !has_any(FRACTION | SCIENTIFIC) {
            return if has_any(LONG_ID) { DataType::Utf8 } else { DataType::Int64 };
        }
        // Monetary amounts have two to four decimal places, and their sums must be exact.
        let is_monetary = (2..=4).contains(&self.max_scale) && !has_any(SCIENTIFIC);
        if !is_monetary && !has_any(INEXACT_AS_DOUBLE) {
            return DataType::Float64;
        }
        match self.max_integer_digits + self.max_scale {
            0..=18 => DataType::Decimal128(18, self.max_scale as i8),
            19..=38 => DataType::Decimal128(38, self.max_scale as i8),
            _ => DataType::Utf8,
        }
    }
}
