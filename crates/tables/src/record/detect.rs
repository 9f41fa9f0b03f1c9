//! Detects the line terminator, dialect and header of a text file from its first block.
//!
//! If the sample is ambiguous, the result is an error whose hint names the option that resolves it.

use std::ops::Range;

use memchr::{memchr, memchr_iter};

use crate::error::TableError;
use crate::options::{FirstRow, InputFormat, TableOptions};
use crate::record::block::Block;
use crate::record::csv::{CsvDialect, QuoteError, is_blank_record};

const MAX_SAMPLE_ROW_COUNT: usize = 100;
const MAX_SAMPLE_CELL_COUNT: usize = 100_000;
/// The number of rows that are searched for the header below a title.
const MAX_HEADER_SEARCH_ROW_COUNT: usize = 30;
/// The score of a delimiter that splits every row into the same number of fields.
const MAX_DELIMITER_SCORE: usize = 1000;

struct SampleRow {
    cells: Vec<String>,
    byte_range: Range<usize>,
}

impl SampleRow {
    fn count_filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    fn is_plausible_header(&self) -> bool {
        self.cells.iter().all(|cell| !is_number_or_datetime(cell) || is_year(cell))
    }
}

/// A candidate dialect, and the sample rows parsed with it.
struct DialectCandidate {
    dialect: CsvDialect,
    rows: Vec<SampleRow>,
}

/// Rejects a file that has a CSV or JSON suffix but starts with binary data, HTML or XML.
pub(super) fn reject_binary_and_markup(bytes: &[u8]) -> Result<(), TableError> {
    let prefix = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    if memchr_iter(0, &prefix).count() > 1 {
        return Err(TableError::BinaryContent);
    }
    if let Some(tag) = ["<!doctype", "<html", "<?xml"].into_iter().find(|tag| prefix.starts_with(tag.as_bytes())) {
        return Err(TableError::MarkupContent { tag });
    }
    Ok(())
}

/// Returns the line terminator. Quoted text is ignored, because a file with CR line endings can have LFs in values.
pub(super) fn detect_newline(bytes: &[u8]) -> u8 {
    if !has_unquoted_byte(bytes, b'\n') && has_unquoted_byte(bytes, b'\r') { b'\r' } else { b'\n' }
}

fn has_unquoted_byte(bytes: &[u8], needle: u8) -> bool {
    bytes.split(|byte| *byte == b'"').step_by(2).any(|unquoted| memchr(needle, unquoted).is_some())
}

/// Returns the dialect of a CSV file and the byte range of its header in `sample`. The range is empty if there is no
/// header.
pub(super) fn detect_csv_dialect(
    sample: &Block,
    format: InputFormat,
    options: &TableOptions,
) -> Result<(CsvDialect, Range<usize>), TableError> {
    let first_line = sample.bytes.split_inclusive(|byte| *byte == sample.newline).next().unwrap_or_default();
    // Excel declares the delimiter in a first line such as `sep=;`. Trimming removes a declared tab.
    let declared_delimiter = match first_line.trim_ascii_end() {
        [b's', b'e', b'p', b'=', delimiter] => Some(*delimiter),
        b"sep=" => Some(b'\t'),
        _ => None,
    };
    let start = if declared_delimiter.is_some() { first_line.len() } else { 0 };
    let parse_with = |delimiter| DialectCandidate::new(sample, start, delimiter, options);
    let DialectCandidate { dialect, rows } = match options.delimiter.or(declared_delimiter) {
        Some(delimiter) => parse_with(delimiter),
        None if format == InputFormat::Tsv => select_candidate(b"\t,;|".map(parse_with))?,
        None => select_candidate(b",;\t|".map(parse_with))?,
    };
    if options.first_row == Some(FirstRow::Data) {
        return Ok((dialect, start..start));
    }
    let Some(header) = rows.first() else {
        if sample.bytes[start..].iter().all(|byte| byte.is_ascii_whitespace() || *byte == dialect.delimiter) {
            return Ok((dialect, start..start));
        }
        let reason = describe_invalid_header(sample, start, dialect);
        return Err(TableError::InvalidHeader { line: sample.get_line_at(start), reason });
    };
    // If a file with CR line endings contains one LF, everything before that LF would become the header.
    if sample.newline == b'\n' && has_unquoted_byte(sample.bytes[header.byte_range.clone()].trim_ascii(), b'\r') {
        return Err(TableError::MixedLineEndings { line: sample.get_line_at(header.byte_range.start) });
    }
    if options.first_row.is_none() {
        reject_title_row(sample, &rows)?;
        reject_data_as_header(sample, &rows)?;
    }
    Ok((dialect, header.byte_range.clone()))
}

/// Returns the reason that `sample` has no complete, non-blank row from `offset`.
fn describe_invalid_header(sample: &Block, mut offset: usize, dialect: CsvDialect) -> String {
    let mut bytes = sample.bytes.clone();
    let sample_len = bytes.len();
    while offset < sample_len {
        match dialect.parse_record(&mut bytes, offset, &mut Vec::new()) {
            Ok(next_offset) => offset = next_offset,
            Err(QuoteError::TrailingText { .. }) => return "has text after the closing quote of a field".into(),
            Err(QuoteError::Unclosed { .. }) => {
                return format!("has a quoted field that is not closed within the sample of {sample_len} bytes");
            }
        }
    }
    format!("is incomplete or blank in the sample of {sample_len} bytes")
}

impl DialectCandidate {
    fn new(sample: &Block, start: usize, delimiter: u8, options: &TableOptions) -> Self {
        let newline = sample.newline;
        let text = sample.bytes[start..].trim_ascii_start();
        let first_line = text.split(|byte| *byte == newline).next().unwrap_or_default();
        let mut later_cells = first_line.split(|byte| *byte == delimiter).skip(1).peekable();
        let skips_initial_space = later_cells.peek().is_some() && later_cells.all(|cell| cell.starts_with(b" "));
        let dialect = CsvDialect { delimiter, newline, has_quoting: !options.no_quotes, skips_initial_space };
        Self { dialect, rows: parse_sample_rows(sample, start, dialect) }
    }

    /// Returns the fraction of rows that have the most common field count, scaled to `MAX_DELIMITER_SCORE`. The score
    /// is 0 if that fraction is below 0.5 and the first row does not contain the delimiter.
    fn compute_score(&self) -> usize {
        let (_, matching_row_count) = find_common_field_count(&self.rows);
        let score = matching_row_count * MAX_DELIMITER_SCORE / self.rows.len().max(1);
        let splits_first_row = self.rows.first().is_some_and(|row| row.cells.len() > 1);
        if score >= MAX_DELIMITER_SCORE / 2 || splits_first_row { score } else { 0 }
    }
}

/// Returns the non-blank rows from `offset`, up to the first one that is invalid or truncated by the end of `sample`.
fn parse_sample_rows(sample: &Block, mut offset: usize, dialect: CsvDialect) -> Vec<SampleRow> {
    let mut bytes = sample.bytes.clone();
    let mut rows = Vec::new();
    let mut fields = Vec::new();
    let mut remaining_cell_count = MAX_SAMPLE_CELL_COUNT;
    while offset < bytes.len() && rows.len() < MAX_SAMPLE_ROW_COUNT && remaining_cell_count > 0 {
        fields.clear();
        let Ok(next_offset) = dialect.parse_record(&mut bytes, offset, &mut fields) else { break };
        let is_complete = sample.is_last || next_offset < bytes.len();
        if is_complete && !is_blank_record(&bytes, &fields) {
            let cells = fields
                .iter()
                .take(remaining_cell_count)
                .map(|field| String::from_utf8_lossy(&bytes[field.to_range()]).trim().to_owned())
                .collect();
            rows.push(SampleRow { cells, byte_range: offset..next_offset });
            remaining_cell_count = remaining_cell_count.saturating_sub(fields.len());
        }
        offset = next_offset;
    }
    rows
}

/// Returns the most common field count greater than 1, and the number of rows that have it.
fn find_common_field_count(rows: &[SampleRow]) -> (usize, usize) {
    let field_counts = rows.iter().map(|row| row.cells.len()).filter(|field_count| *field_count > 1);
    let count_rows_with = |field_count| field_counts.clone().filter(|other| *other == field_count).count();
    let most_common = field_counts.clone().max_by_key(|field_count| (count_rows_with(*field_count), *field_count));
    most_common.map_or((1, 0), |field_count| (field_count, count_rows_with(field_count)))
}

/// Returns the first candidate with the highest score. The caller lists the delimiter that the suffix implies first.
fn select_candidate(candidates: [DialectCandidate; 4]) -> Result<DialectCandidate, TableError> {
    let scores = candidates.each_ref().map(DialectCandidate::compute_score);
    let max_score = scores.into_iter().max().unwrap_or(0);
    let mut best_candidates =
        candidates.into_iter().zip(scores).filter_map(|(candidate, score)| (score == max_score).then_some(candidate));
    let first = best_candidates.next().expect("one candidate has the maximum score");
    match best_candidates.next() {
        Some(second) if max_score == MAX_DELIMITER_SCORE && first.dialect.delimiter != b'\t' => {
            Err(TableError::AmbiguousDelimiter {
                first: first.dialect.delimiter.into(),
                second: second.dialect.delimiter.into(),
            })
        }
        _ => Ok(first),
    }
}

/// Rejects a first row that is probably a title above the header: it has fewer fields than the table, or a spreadsheet
/// has padded it with empty fields.
fn reject_title_row(sample: &Block, rows: &[SampleRow]) -> Result<(), TableError> {
    let first_row = &rows[0];
    let filled_count = first_row.count_filled_cells();
    let (field_count, matching_row_count) = find_common_field_count(rows);
    let mut later_rows =
        rows.iter().take(MAX_HEADER_SEARCH_ROW_COUNT).skip(1).filter(|row| row.cells.len() == field_count);
    let max_filled_count = later_rows.clone().map(SampleRow::count_filled_cells).max().unwrap_or(0);
    // pandas and R write an index column with an empty name.
    let has_unnamed_index = first_row.cells[0].is_empty() && filled_count > 1;
    let may_be_title = if first_row.cells.len() == field_count {
        filled_count + usize::from(has_unnamed_index) < max_filled_count
    } else {
        matching_row_count * 2 >= rows.len()
    };
    match later_rows.find(|row| row.count_filled_cells() == max_filled_count) {
        Some(header) if may_be_title && header.is_plausible_header() => Err(TableError::TitleAboveHeader {
            line: sample.get_line_at(first_row.byte_range.start),
            filled_count,
            field_count,
            header_line: sample.get_line_at(header.byte_range.start),
        }),
        _ => Ok(()),
    }
}

/// Rejects a first row that has a number or a date in every column where the later rows do. Using that row as the
/// header would drop a row of data.
fn reject_data_as_header(sample: &Block, rows: &[SampleRow]) -> Result<(), TableError> {
    let is_numeric_column = |column_index: usize| {
        let cells = rows[1..].iter().filter_map(|row| row.cells.get(column_index));
        let mut filled_cells = cells.filter(|cell| !cell.is_empty()).peekable();
        filled_cells.peek().is_some() && filled_cells.all(|cell| is_number_or_datetime(cell))
    };
    let numeric_column_names: Vec<_> = (rows[0].cells.iter().enumerate())
        .filter(|(column_index, name)| !name.is_empty() && is_numeric_column(*column_index))
        .map(|(_, name)| name)
        .collect();
    let Some(&first_name) = numeric_column_names.first() else { return Ok(()) };
    // A pivot table can have years as its column names.
    let are_years = numeric_column_names.len() > 1 && numeric_column_names.iter().all(|name| is_year(name));
    if are_years || !numeric_column_names.iter().all(|name| is_number_or_datetime(name)) {
        return Ok(());
    }
    let line = sample.get_line_at(rows[0].byte_range.start);
    Err(TableError::HeaderLooksLikeData { line, value: first_name.clone() })
}

/// A heuristic that checks only the characters of `cell`.
fn is_number_or_datetime(cell: &str) -> bool {
    cell.trim_start_matches(['-', '+', '.']).starts_with(|character: char| character.is_ascii_digit())
        && cell.bytes().all(|byte| byte.is_ascii_digit() || b"+-.,/: TZeE".contains(&byte))
}

fn is_year(cell: &str) -> bool {
    matches!(cell.parse(), Ok(1800..2200_u16))
}
