//! Converts the cells of one scalar column to an Arrow array, and collects their statistics in the same pass.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, BooleanArray, NullBufferBuilder, PrimitiveArray, StringBuilder, new_null_array,
};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type,
    TimestampMicrosecondType,
};
use s3unpack_core::Result;

use crate::error::TableError;
use crate::record::block::Block;
use crate::schema::column::{PlannedColumn, TypeOrigin};
use crate::schema::datetime::{DateFormats, DateTimeKind, MICROS_PER_DAY};
use crate::schema::hive;
use crate::schema::number::{NumberFormat, ParsedNumber};
use crate::schema::stats::{BOOLEAN, ColumnStats, TEXT};

/// An error message includes at most this many bytes of a value.
const MAX_REPORTED_VALUE_LEN: usize = 80;

/// The syntax of a cell, which restricts the types that can be inferred for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CellSyntax {
    /// A CSV field, which can have any type.
    CsvField,
    /// A JSON value other than a string.
    JsonLiteral,
    /// A JSON string, which can be a date but not a number or a boolean.
    JsonString,
}

/// The text and syntax of a non-null value.
pub(super) type Cell<'a> = (&'a str, CellSyntax);

/// The number and date formats of one file.
pub(super) struct ValueFormat {
    pub number_format: NumberFormat,
    pub date_formats: DateFormats,
}

impl ValueFormat {
    /// Adds `cells` to `stats`. Stops early once the column is known to be text.
    pub fn observe_cells<'a>(&self, cells: impl Iterator<Item = Option<Cell<'a>>>, stats: &mut ColumnStats) {
        for (text, syntax) in cells.flatten() {
            if stats.is_text() {
                break;
            }
            let is_json_string = syntax == CellSyntax::JsonString;
            if let Some(number) = ParsedNumber::parse(text.as_bytes(), self.number_format).filter(|_| !is_json_string) {
                stats.record_number(number, number.is_exact_as_double(), syntax == CellSyntax::JsonLiteral);
            } else if !is_json_string && parse_boolean(text).is_some() {
                stats.kind_flags |= BOOLEAN;
            } else if let Some(datetime) = self.date_formats.parse_datetime(text) {
                stats.record_datetime(datetime.kind);
            } else {
                stats.kind_flags |= TEXT;
            }
        }
    }

    /// Adds `cells` to `stats` and returns them as the array of `column`. The error is the index of the first cell that
    /// does not match the column's type.
    pub fn convert_cells<'a>(
        &self,
        cells: impl ExactSizeIterator<Item = Option<Cell<'a>>> + Clone,
        column: &PlannedColumn,
        stats: &mut ColumnStats,
    ) -> Result<ArrayRef, usize> {
        let mut updated_stats = *stats;
        let result = self.build_array(cells.clone(), column, &mut updated_stats);
        match result {
            Ok(_) => *stats = updated_stats,
            Err(_) => self.observe_cells(cells, stats),
        }
        result
    }

    fn build_array<'a>(
        &self,
        cells: impl ExactSizeIterator<Item = Option<Cell<'a>>> + Clone,
        column: &PlannedColumn,
        stats: &mut ColumnStats,
    ) -> Result<ArrayRef, usize> {
        let data_type = column.field.data_type();
        let is_declared = column.origin == TypeOrigin::Declared;
        let parse_number = |(text, syntax): Cell| {
            let number = ParsedNumber::parse(text.as_bytes(), self.number_format)?;
            (is_declared || (syntax != CellSyntax::JsonString && !number.is_code)).then_some(number)
        };
        let mut read_number = |cell: Cell| {
            let number = parse_number(cell)?;
            stats.record_number(number, number.is_exact_as_double(), cell.1 == CellSyntax::JsonLiteral);
            Some(number)
        };
        let read_datetime = |(text, _): Cell, stats: &mut ColumnStats| {
            self.date_formats.parse_datetime(text).inspect(|datetime| stats.record_datetime(datetime.kind))
        };
        match data_type {
            DataType::Int64 => build_primitives::<Int64Type>(cells, data_type, |cell| read_number(cell)?.to_integer()),
            DataType::Int32 => {
                build_primitives::<Int32Type>(cells, data_type, |cell| read_number(cell)?.to_integer()?.try_into().ok())
            }
            DataType::Int16 => {
                build_primitives::<Int16Type>(cells, data_type, |cell| read_number(cell)?.to_integer()?.try_into().ok())
            }
            DataType::Int8 => {
                build_primitives::<Int8Type>(cells, data_type, |cell| read_number(cell)?.to_integer()?.try_into().ok())
            }
            DataType::Decimal128(precision, scale) => build_primitives::<Decimal128Type>(cells, data_type, |cell| {
                read_number(cell)?.to_decimal(*precision, *scale)
            }),
            DataType::Float64 => build_primitives::<Float64Type>(cells, data_type, |cell @ (text, syntax)| {
                // NaN and infinity are accepted only in a column that `--schema` declares as double.
                let Some(number) = parse_number(cell) else { return text.trim().parse().ok().filter(|_| is_declared) };
                let (value, is_exact) = number.to_double();
                stats.record_number(number, is_exact, syntax == CellSyntax::JsonLiteral);
                (is_exact || (is_declared && value.is_finite())).then_some(value)
            }),
            DataType::Date32 => build_primitives::<Date32Type>(cells, data_type, |cell| {
                let datetime = read_datetime(cell, stats)?;
                let is_date = datetime.kind != DateTimeKind::Zoned && datetime.micros % MICROS_PER_DAY == 0;
                is_date.then_some((datetime.micros / MICROS_PER_DAY) as i32)
            }),
            DataType::Timestamp(..) => build_primitives::<TimestampMicrosecondType>(cells, data_type, |cell| {
                Some(read_datetime(cell, stats)?.micros)
            }),
            DataType::Boolean => {
                let mut read_boolean = |(text, syntax): Cell| match text.trim() {
                    digit @ ("1" | "0") if is_declared => Some(digit == "1"),
                    _ => parse_boolean(text)
                        .filter(|_| is_declared || syntax != CellSyntax::JsonString)
                        .inspect(|_| stats.kind_flags |= BOOLEAN),
                };
                let values =
                    cells.enumerate().map(|(index, cell)| cell.map(|cell| read_boolean(cell).ok_or(index)).transpose());
                Ok(Arc::new(values.collect::<Result<BooleanArray, _>>()?))
            }
            DataType::Utf8 => {
                self.observe_cells(cells.clone(), stats);
                let total_len = cells.clone().flatten().map(|(text, _)| text.len()).sum();
                let mut builder = StringBuilder::with_capacity(cells.len(), total_len);
                cells.for_each(|cell| builder.append_option(cell.map(|(text, _)| text)));
                Ok(Arc::new(builder.finish()))
            }
            // No text can be converted to any other type, so every cell must be null.
            _ => match cells.clone().position(|cell| cell.is_some()) {
                Some(index) => Err(index),
                None => Ok(new_null_array(data_type, cells.len())),
            },
        }
    }
}

/// Returns the array of `cells`, or the index of the first cell for which `parse_cell` returns `None`.
#[inline]
fn build_primitives<'a, T: ArrowPrimitiveType>(
    cells: impl ExactSizeIterator<Item = Option<Cell<'a>>>,
    data_type: &DataType,
    mut parse_cell: impl FnMut(Cell<'a>) -> Option<T::Native>,
) -> Result<ArrayRef, usize> {
    let mut values = Vec::with_capacity(cells.len());
    let mut nulls = NullBufferBuilder::new(cells.len());
    for cell in cells {
        nulls.append(cell.is_some());
        values.push(match cell {
            Some(cell) => parse_cell(cell).ok_or(values.len())?,
            None => T::Native::default(),
        });
    }
    Ok(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(data_type.clone())))
}

#[inline]
fn parse_boolean(text: &str) -> Option<bool> {
    let word = text.as_bytes().trim_ascii();
    if word.eq_ignore_ascii_case(b"true") { Some(true) } else { word.eq_ignore_ascii_case(b"false").then_some(false) }
}

/// Handles a `value`, borrowed from `block`, that does not match the type of `column`. Returns `Ok(None)` if the
/// column's type can be widened, and an error if it is fixed.
pub(super) fn handle_type_mismatch(block: &Block, value: &str, column: &PlannedColumn) -> Result<Option<ArrayRef>> {
    if column.origin == TypeOrigin::Inferred {
        return Ok(None);
    }
    let is_declared = column.origin == TypeOrigin::Declared;
    let line = block.get_line_of(value);
    let value = value[..value.floor_char_boundary(MAX_REPORTED_VALUE_LEN)].to_owned();
    let expected_type = hive::format_unquoted_type(column.field.data_type());
    let column = column.key.replace(char::is_control, "_");
    if is_declared {
        Err(TableError::DeclaredTypeMismatch { line, column, value, expected_type }.into())
    } else {
        Err(TableError::TableTypeMismatch { line, column, value, expected_type }.into())
    }
}
