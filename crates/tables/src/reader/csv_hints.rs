//! Detects the decimal mark of a CSV file from its sample, and warns about text columns that an option would parse as
//! numbers or dates.

use s3unpack_core::Result;

use crate::error::TableError;
use crate::options::{DecimalMark, TableOptions};
use crate::reader::csv::{CsvParser, TokenizedBlock};
use crate::reader::scalar::{CellSyntax, ValueFormat};
use crate::record::block::Block;
use crate::schema::number::{NumberFormat, ParsedNumber};
use crate::schema::planner::ColumnPlanner;
use crate::schema::stats::ColumnStats;

const DECIMAL_POINT: NumberFormat = NumberFormat { decimal_mark: b'.', max_separator_count: usize::MAX };
const DECLARED_DECIMAL_COMMA: NumberFormat = NumberFormat { decimal_mark: b',', max_separator_count: usize::MAX };
/// `max_separator_count` prevents an IPv4 address from being parsed as a number.
const DETECTED_DECIMAL_COMMA: NumberFormat = NumberFormat { decimal_mark: b',', max_separator_count: 2 };
const INTEGERS_ONLY: NumberFormat = NumberFormat { decimal_mark: 0, max_separator_count: 0 };

/// A column of numbers in which at least one value contains a point or a comma.
struct SeparatorColumnStats<'a> {
    index: usize,
    first_value_with_separator: &'a str,
    parses_with_point: bool,
    parses_with_comma: bool,
}

/// Sets the number format of `value_format` from `sample`, and returns the warnings about its columns.
pub(super) fn analyze_number_formats(
    parser: &CsvParser,
    sample: &mut Block,
    value_format: &mut ValueFormat,
    options: &TableOptions,
) -> Result<Vec<String>> {
    let sample = parser.tokenize_block(sample)?;
    if options.standard_formats_only && options.decimal_mark.is_none() {
        return Ok(Vec::new());
    }
    let planner = ColumnPlanner::new(options, None)?;
    let column_indexes = (0..parser.keys.len()).filter(|index| !planner.is_declared_as_text(&parser.keys[*index]));
    let separator_columns: Vec<_> =
        column_indexes.clone().filter_map(|index| SeparatorColumnStats::from_sample(&sample, index)).collect();
    value_format.number_format = match options.decimal_mark {
        Some(DecimalMark::Point) => DECIMAL_POINT,
        Some(DecimalMark::Comma) => DECLARED_DECIMAL_COMMA,
        // Spreadsheets use semicolons as delimiters in locales where the decimal mark is a comma.
        None if parser.dialect.delimiter == b';' => detect_number_format(&separator_columns, sample.block)?,
        None => NumberFormat::STANDARD,
    };

    let mut warnings = Vec::new();
    for column in separator_columns {
        if !is_numeric_column(&sample, column.index, value_format.number_format) {
            let value_with_comma = sample.iter_values(column.index).find(|text| text.contains(','));
            warnings.push(format!(
                "column {:?} has type string: to parse values like {:?} as numbers, pass --decimal-mark point or comma",
                parser.keys[column.index],
                value_with_comma.unwrap_or(column.first_value_with_separator)
            ));
        }
    }
    for index in column_indexes {
        let key = &parser.keys[index];
        if let Some(value) = find_unparsed_date(sample.iter_values(index), value_format) {
            warnings.push(format!("column {key:?} has type string: to parse {value:?} as a date, pass --date-format"));
        }
        if let Some(value) = find_null_marker(sample.iter_values(index), value_format) {
            warnings.push(format!("column {key:?} has type string: if {value:?} means null, pass --null-value"));
        }
    }
    Ok(warnings)
}

impl<'a> SeparatorColumnStats<'a> {
    fn from_sample(sample: &TokenizedBlock<'a>, index: usize) -> Option<Self> {
        let parses_with_point = is_numeric_column(sample, index, DECIMAL_POINT);
        let parses_with_comma = is_numeric_column(sample, index, DETECTED_DECIMAL_COMMA);
        if !parses_with_point && !parses_with_comma {
            return None;
        }
        let first_value_with_separator = sample.iter_values(index).find(|text| text.contains(['.', ',']))?;
        Some(Self { index, first_value_with_separator, parses_with_point, parses_with_comma })
    }
}

/// Returns whether the column has at least one value, and all of its values are numbers in `format`.
fn is_numeric_column(sample: &TokenizedBlock, column_index: usize, format: NumberFormat) -> bool {
    let is_number = |text: &str| ParsedNumber::parse(text.as_bytes(), format).is_some_and(|number| !number.is_code);
    let mut values = sample.iter_values(column_index).peekable();
    values.peek().is_some() && values.all(is_number)
}

fn detect_number_format(columns: &[SeparatorColumnStats], sample: &Block) -> Result<NumberFormat, TableError> {
    if columns.is_empty() {
        // The sample contains no number with a point or a comma, so a later `1.234` makes its column text.
        return Ok(INTEGERS_ONLY);
    }
    let requires_point = columns.iter().any(|column| !column.parses_with_comma);
    let requires_comma = columns.iter().any(|column| !column.parses_with_point);
    if requires_point != requires_comma {
        return Ok(if requires_comma { DETECTED_DECIMAL_COMMA } else { NumberFormat::STANDARD });
    }
    match columns.iter().find(|column| column.parses_with_point && column.parses_with_comma) {
        Some(&SeparatorColumnStats { first_value_with_separator: value, .. }) => {
            Err(TableError::AmbiguousDecimalMark { line: sample.get_line_of(value), value: value.into() })
        }
        None => Ok(NumberFormat::STANDARD),
    }
}

/// Returns the first of `values` if no known format parses it and `is_date_like` accepts all `values`.
fn find_unparsed_date<'a>(
    mut values: impl Iterator<Item = &'a str> + Clone,
    value_format: &ValueFormat,
) -> Option<&'a str> {
    let first_value = values.clone().next()?;
    (value_format.date_formats.parse_datetime(first_value).is_none() && values.all(is_date_like)).then_some(first_value)
}

/// Returns the first of `values` that is a common null marker, if all the others are numbers.
fn find_null_marker<'a>(
    mut values: impl Iterator<Item = &'a str> + Clone,
    value_format: &ValueFormat,
) -> Option<&'a str> {
    let mut stats = ColumnStats::default();
    let other_values = values.clone().filter(|text| !is_null_marker(text));
    value_format.observe_cells(other_values.map(|text| Some((text, CellSyntax::CsvField))), &mut stats);
    if stats.is_numeric() { values.find(|text| is_null_marker(text)) } else { None }
}

fn is_null_marker(text: &str) -> bool {
    ["na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"].iter().any(|marker| text.eq_ignore_ascii_case(marker))
}

/// Returns whether `text` is three short numbers with the same separator, optionally followed by a time.
fn is_date_like(text: &str) -> bool {
    let date = text.split([' ', 'T']).next().unwrap_or_default();
    let is_component = |part: &str| matches!(part.len(), 1 | 2 | 4) && part.bytes().all(|byte| byte.is_ascii_digit());
    let has_separator = |separator| date.split(separator).count() == 3 && date.split(separator).all(is_component);
    // With dots, only a four-digit year at the end distinguishes a date from a version number.
    let ends_with_year = date.len() >= 8 && date.rfind('.') == Some(date.len() - 5);
    has_separator('/') || has_separator('-') || (has_separator('.') && ends_with_year)
}
