//! Parses blocks of CSV into columns. Every row that is not blank must have as many fields as the first row.

use std::collections::HashMap;

use arrow::array::new_null_array;
use s3unpack_core::Result;

use crate::error::TableError;
use crate::options::TableOptions;
use crate::reader::parsed::{ColumnSelection, ParsedBlock};
use crate::reader::scalar::{Cell, CellSyntax, ValueFormat, handle_type_mismatch};
use crate::record::block::Block;
use crate::record::csv::{CsvDialect, FieldSpan, QuoteError, is_blank_record};
use crate::schema::column::{PlannedColumn, check_column_count};
use crate::schema::inferred::InferredSchema;
use crate::schema::names::{PATH_SEPARATOR, UniqueNames, split_key_path};
use crate::schema::stats::ColumnStats;

/// Used to estimate the number of fields in a block.
const TYPICAL_FIELD_LEN: usize = 6;

/// The parameters that an external reader, such as a SQL engine, needs to parse a CSV file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CsvLayout {
    /// The delimiter, line terminator and quoting.
    pub dialect: CsvDialect,
    /// The number of lines before the first record, including the header.
    pub header_line_count: u64,
    /// For each field of a row, its column's value in [`InferredSchema::to_key_paths`].
    pub key_paths: Vec<Vec<String>>,
}

/// The parser for one CSV file.
pub(super) struct CsvParser {
    pub dialect: CsvDialect,
    /// The column keys, which are unique case-insensitively.
    pub keys: Vec<String>,
    index_by_lowercase_key: HashMap<String, usize>,
    null_values: Vec<String>,
}

/// A block that has been split into fields.
pub(super) struct TokenizedBlock<'a> {
    pub block: &'a Block,
    parser: &'a CsvParser,
    text: &'a str,
    /// The fields of all rows, in row-major order.
    fields: Vec<FieldSpan>,
}

impl<'a> TokenizedBlock<'a> {
    fn iter_cells(&self, column_index: usize) -> impl ExactSizeIterator<Item = Option<Cell<'a>>> + Clone {
        let text = self.text;
        let null_values = &self.parser.null_values;
        self.fields.chunks_exact(self.parser.keys.len()).map(move |row| {
            let value = &text[row[column_index].to_range()];
            let is_null = value.is_empty() || null_values.iter().any(|null_value| null_value == value);
            (!is_null).then_some((value, CellSyntax::CsvField))
        })
    }

    /// Iterates over the non-null values of a column.
    pub fn iter_values(&self, column_index: usize) -> impl Iterator<Item = &'a str> + Clone {
        self.iter_cells(column_index).flatten().map(|(text, _)| text)
    }
}

impl CsvParser {
    /// Parses the column keys from `header`. If `header` is empty, numbers the fields of the first row of `sample`.
    pub fn new(dialect: CsvDialect, header: &[u8], sample: &Block, options: &TableOptions) -> Result<Self> {
        let mut bytes = if header.is_empty() { sample.bytes.clone() } else { header.to_vec() };
        let mut fields = Vec::new();
        let mut offset = 0;
        while offset < bytes.len() && fields.is_empty() {
            offset =
                dialect.parse_record(&mut bytes, offset, &mut fields).map_err(|error| locate_error(sample, error))?;
            if is_blank_record(&bytes, &fields) {
                fields.clear();
            }
        }
        check_column_count(fields.len())?;
        let mut keys = Vec::with_capacity(fields.len());
        for (field, number) in fields.iter().zip(1_usize..) {
            if header.is_empty() {
                keys.push(format!("column_{number}"));
                continue;
            }
            let name = str::from_utf8(&bytes[field.to_range()])
                .map_err(|source| TableError::InvalidUtf8Header { field_number: number, source })?;
            keys.push(match name.trim() {
                // The leading separator makes the planner drop the column if it has no values.
                "" => format!("{PATH_SEPARATOR}column_{number}"),
                name => name.to_owned(),
            });
        }
        // Duplicates are numbered in sort order rather than by position, so that `id` and `ID` get the same suffixes in
        // a file that lists them in the other order.
        let mut sorted_keys: Vec<_> = keys.iter_mut().collect();
        sorted_keys.sort_by(|left, right| right.cmp(left));
        let mut unique_names = UniqueNames::default();
        for key in sorted_keys {
            *key = unique_names.allocate_name(key);
        }
        let index_by_lowercase_key = keys.iter().map(|key| key.to_lowercase()).zip(0..).collect();
        Ok(Self { dialect, keys, index_by_lowercase_key, null_values: options.null_value.clone() })
    }

    pub fn to_layout(&self, header_line_count: u64) -> CsvLayout {
        let key_paths = self.keys.iter().map(|key| split_key_path(key)).collect();
        CsvLayout { dialect: self.dialect, header_line_count, key_paths }
    }

    /// Splits `block` into fields, and drops its blank rows.
    pub fn tokenize_block<'a>(&'a self, block: &'a mut Block) -> Result<TokenizedBlock<'a>> {
        let expected = self.keys.len();
        let mut fields = Vec::with_capacity(block.bytes.len() / TYPICAL_FIELD_LEN);
        let mut offset = 0;
        while offset < block.bytes.len() {
            let row_offset = offset;
            let first_field_index = fields.len();
            offset = (self.dialect.parse_record(&mut block.bytes, offset, &mut fields))
                .map_err(|error| locate_error(block, error))?;
            let actual = fields.len() - first_field_index;
            // In a file with one column, `""` distinguishes a row with a null value from a blank line.
            let is_quoted_single_field = expected == 1 && actual == 1 && block.bytes[row_offset] == b'"';
            if is_blank_record(&block.bytes, &fields[first_field_index..]) && !is_quoted_single_field {
                fields.truncate(first_field_index);
            } else if actual != expected {
                return Err(
                    TableError::FieldCountMismatch { line: block.get_line_at(row_offset), expected, actual }.into()
                );
            }
        }
        Ok(TokenizedBlock { block, parser: self, text: block.to_str()?, fields })
    }

    pub fn parse_block(
        &self,
        block: &mut Block,
        value_format: &ValueFormat,
        selection: ColumnSelection,
    ) -> Result<ParsedBlock> {
        let tokenized = self.tokenize_block(block)?;
        let row_count = tokenized.fields.len() / self.keys.len().max(1);
        let mut converted_stats: Vec<Option<ColumnStats>> = vec![None; self.keys.len()];
        let convert_column = |column: &PlannedColumn| {
            let Some(&column_index) = self.index_by_lowercase_key.get(&column.key.to_lowercase()) else {
                return Ok(Some(new_null_array(column.field.data_type(), row_count)));
            };
            let stats = converted_stats[column_index].insert(ColumnStats::default());
            value_format.convert_cells(tokenized.iter_cells(column_index), column, stats).map(Some).or_else(
                |row_index| {
                    let value =
                        tokenized.iter_cells(column_index).nth(row_index).flatten().map_or("", |(text, _)| text);
                    handle_type_mismatch(tokenized.block, value, column)
                },
            )
        };
        let arrays: Vec<_> = selection.columns.iter().map(convert_column).collect::<Result<_>>()?;
        let mut schema = InferredSchema { ignores_case: true, ..InferredSchema::default() };
        for (column_index, (key, converted_stats)) in self.keys.iter().zip(converted_stats).enumerate() {
            let mut stats = converted_stats.unwrap_or_default();
            if converted_stats.is_none() && selection.observes_all_columns {
                value_format.observe_cells(tokenized.iter_cells(column_index), &mut stats);
            }
            schema.fields.push((key.clone(), InferredSchema::from_stats(stats)));
        }
        Ok(ParsedBlock { row_count, schema, arrays: arrays.into_iter().collect() })
    }
}

/// Converts the byte offset of `error` to a line number.
fn locate_error(block: &Block, error: QuoteError) -> TableError {
    match error {
        QuoteError::Unclosed { offset } => TableError::UnclosedQuote { line: block.get_line_at(offset) },
        QuoteError::TrailingText { offset } => TableError::TextAfterQuote { line: block.get_line_at(offset) },
    }
}
