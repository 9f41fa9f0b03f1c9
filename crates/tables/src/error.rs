//! The failures of conversions, with their kinds and hints.

use s3unpack_core::{Error, ErrorKind, TemplateError};

/// A failure to read or convert a member. Line numbers start at 1. The engine adds the member's path to the message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum TableError {
    #[error("{options} can be used only with {required_options}")]
    MissingRequiredOption { options: String, required_options: &'static str },
    #[error("Parquet output requires the cargo feature `tables`, which this binary was built without")]
    ParquetFeatureDisabled,
    #[error("--table requires a DEST in S3, got {dest}")]
    TableRequiresS3 { dest: String },
    #[error("invalid --table {template:?}: expected DATABASE.TABLE")]
    InvalidTableTemplate { template: String, source: Option<TemplateError> },
    #[error("invalid --schema entry {entry:?}: expected NAME:TYPE")]
    InvalidSchemaEntry { entry: String },
    #[error("invalid --date-format {format:?}: expected a strftime format")]
    InvalidDateFormat { format: String, source: chrono::ParseError },
    #[error("invalid --date-format {format:?}: time zone names (%Z) cannot be parsed")]
    ZoneNameInDateFormat { format: String },
    #[error("the input format `lines` has no columns")]
    FormatHasNoColumns,
    #[error(
        "{path} does not have a CSV or JSON suffix: expected .csv, .psv, .tsv, .tab, .json, .jsonl, .ndjson or \
         .geojson"
    )]
    UnknownInputFormat { path: String },

    #[error("the file starts with NUL bytes, so it is binary or UTF-16 without a byte-order mark")]
    BinaryContent,
    #[error("the file contains HTML or XML, expected CSV or JSON: the first tag is {tag}")]
    MarkupContent { tag: &'static str },
    #[error("the text near byte {offset} is not valid {encoding}")]
    InvalidEncodedText { offset: usize, encoding: &'static str },
    #[error("line {line} is not valid UTF-8")]
    InvalidUtf8 { line: u64, source: std::str::Utf8Error },
    #[error("the header is not valid UTF-8 at byte {} of field {field_number}", source.valid_up_to())]
    InvalidUtf8Header { field_number: usize, source: std::str::Utf8Error },
    #[error("the record at line {line} exceeds the limit of {} MiB", max_len >> 20)]
    RecordTooLong { line: u64, max_len: usize },
    #[error("the file has more than {max_count} columns: found at least {column_count}")]
    TooManyColumns { column_count: usize, max_count: usize },

    #[error("the delimiter is ambiguous: both {first:?} and {second:?} produce a constant field count")]
    AmbiguousDelimiter { first: char, second: char },
    #[error("the header at line {line} {reason}")]
    InvalidHeader { line: u64, reason: String },
    #[error("line {line} mixes CR and LF line endings")]
    MixedLineEndings { line: u64 },
    #[error(
        "line {line} is probably a title: \
         it has values in {filled_count} of the {field_count} fields of line {header_line}"
    )]
    TitleAboveHeader { line: u64, filled_count: usize, field_count: usize, header_line: u64 },
    #[error("line {line} is probably data, not a header: it contains {value:?}")]
    HeaderLooksLikeData { line: u64, value: String },
    #[error("line {line} has a quoted field that is never closed")]
    UnclosedQuote { line: u64 },
    #[error("line {line} has text after the closing quote of a field")]
    TextAfterQuote { line: u64 },
    #[error("line {line} has {actual} fields, expected {expected} as in the first row")]
    FieldCountMismatch { line: u64, expected: usize, actual: usize },
    #[error("line {line} has {value:?}, whose separator could be a decimal mark or a thousands separator")]
    AmbiguousDecimalMark { line: u64, value: String },

    #[error("line {line} is not valid JSON: {}", strip_json_position(source))]
    InvalidJson { line: u64, source: serde_json::Error },
    #[error("the JSON ends inside the array or value at line {line}, so it may be truncated")]
    UnclosedJsonValue { line: u64 },
    #[error("the JSON value at line {line} has no array at {path:?}")]
    RecordsPathNotFound { line: u64, path: String },
    #[error("line {line} has two values for the key {key:?} in one object")]
    DuplicateJsonKey { line: u64, key: String },

    #[error("line {line} has {value:?} in column {column:?}, which --schema declares as {expected_type}")]
    DeclaredTypeMismatch { line: u64, column: String, value: String, expected_type: String },
    #[error("line {line} has {value:?} in column {column:?}, which is {expected_type} in the table and its files")]
    TableTypeMismatch { line: u64, column: String, value: String, expected_type: String },
    #[error(
        "--schema declares column {column:?} as {declared_type}, but it is {table_type} in the table and its files"
    )]
    SchemaConflict { column: String, declared_type: String, table_type: String },
    #[error(
        "column {column:?} is ambiguous: it is assigned the new name {hashed_name:?}, but the table already has a \
         column with its normalized name {table_column:?}"
    )]
    AmbiguousColumnName { column: String, hashed_name: String, table_column: String },
    #[error("column {column:?} has a different letter case in an earlier file: {existing_column:?}")]
    ColumnCaseMismatch { column: String, existing_column: String },
    #[error("type {actual_type} is incompatible with type {expected_type} in an earlier file")]
    IncompatibleTypes { expected_type: String, actual_type: String },

    #[error(
        "the path {path:?} assigns the partition key {key:?} two different values: {first_value:?} and \
         {second_value:?}"
    )]
    ConflictingPartitionValues { path: String, key: String, first_value: String, second_value: String },
    #[error("--table field {{{field}}} has no letter or digit for source {source_key:?} and member {member_path:?}")]
    EmptyTableField { field: String, source_key: String, member_path: String },
    #[error("Glue table {table} is not a Hive-style Parquet table: its {property} is {value:?}")]
    NotParquetTable { table: String, property: &'static str, value: String },
    #[error("Glue table {table} has location {actual}, expected {expected}")]
    TableLocationMismatch { table: String, expected: String, actual: String },
    #[error("a partition of Glue table {table} has location {actual}, expected {expected}")]
    PartitionLocationMismatch { table: String, expected: String, actual: String },
    #[error("Glue table {table} is partitioned by {table_keys:?}, but the file's path has the keys {file_keys:?}")]
    PartitionKeyMismatch { table: String, table_keys: Vec<String>, file_keys: Vec<String> },
    #[error("other writers modified Glue table {table} or its partition during each of {attempt_count} attempts")]
    ConcurrentModification { table: String, attempt_count: u32 },

    #[error("cannot encode the rows as Arrow or Parquet: {source}")]
    Encode { source: Box<dyn std::error::Error + Send + Sync> },
    #[error("internal error: {invariant}")]
    BrokenInvariant { invariant: &'static str },
}

impl TableError {
    /// Wraps an error of the `arrow` or `parquet` crate.
    pub fn from_encoder_error(source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Encode { source: Box::new(source) }
    }

    /// Returns the category of the failure.
    pub fn kind(&self) -> ErrorKind {
        use TableError::*;
        match self {
            MissingRequiredOption { .. }
            | ParquetFeatureDisabled
            | TableRequiresS3 { .. }
            | InvalidTableTemplate { .. }
            | InvalidSchemaEntry { .. }
            | InvalidDateFormat { .. }
            | ZoneNameInDateFormat { .. }
            | FormatHasNoColumns => ErrorKind::Usage,
            UnknownInputFormat { .. } | Encode { .. } => ErrorKind::Unsupported,
            RecordTooLong { .. } | TooManyColumns { .. } => ErrorKind::Limit,
            BinaryContent
            | MarkupContent { .. }
            | InvalidEncodedText { .. }
            | InvalidUtf8 { .. }
            | InvalidUtf8Header { .. }
            | AmbiguousDelimiter { .. }
            | InvalidHeader { .. }
            | MixedLineEndings { .. }
            | TitleAboveHeader { .. }
            | HeaderLooksLikeData { .. }
            | UnclosedQuote { .. }
            | TextAfterQuote { .. }
            | FieldCountMismatch { .. }
            | AmbiguousDecimalMark { .. }
            | InvalidJson { .. }
            | UnclosedJsonValue { .. }
            | RecordsPathNotFound { .. }
            | DuplicateJsonKey { .. }
            | DeclaredTypeMismatch { .. }
            | ColumnCaseMismatch { .. }
            | IncompatibleTypes { .. } => ErrorKind::Corrupt,
            TableTypeMismatch { .. }
            | SchemaConflict { .. }
            | AmbiguousColumnName { .. }
            | NotParquetTable { .. }
            | TableLocationMismatch { .. }
            | PartitionLocationMismatch { .. }
            | PartitionKeyMismatch { .. } => ErrorKind::Conflict,
            ConflictingPartitionValues { .. } | EmptyTableField { .. } => ErrorKind::BadName,
            ConcurrentModification { .. } => ErrorKind::Transient,
            BrokenInvariant { .. } => ErrorKind::Internal,
        }
    }

    fn format_hint(&self) -> Option<String> {
        use TableError::*;
        let hint = match self {
            ParquetFeatureDisabled => "use a release binary, or build with --features tables",
            InvalidTableTemplate { .. } => {
                "use letters, digits and _, with {1} or {-2} for a segment of the source key, \
                 and {stem} or {dir} for the member's name or directory"
            }
            InvalidSchemaEntry { .. } => {
                "the types are string, boolean, int, bigint, double, decimal(P,S), date and timestamp"
            }
            InvalidDateFormat { .. } => "examples are '%d/%m/%Y' and '%m/%d/%y %H:%M'",
            ZoneNameInDateFormat { .. } => "use %z, or write the zone name as literal text",
            FormatHasNoColumns | UnknownInputFormat { .. } => "pass --input-format csv or json",
            BinaryContent => "if the file is text, specify its encoding, such as --encoding utf-16le",
            MarkupContent { .. } => "the file may be an error page: download it again",
            InvalidEncodedText { .. } => "specify the file's encoding with --encoding",
            InvalidUtf8 { .. } | InvalidUtf8Header { .. } => {
                "specify the file's encoding, such as --encoding windows-1252"
            }
            RecordTooLong { .. } => "check for a quotation mark or a bracket that is never closed",
            TooManyColumns { .. } => {
                "check --delimiter; for JSON, specify the array of records with --records, or omit --flatten"
            }
            AmbiguousDelimiter { .. } => "specify the delimiter with --delimiter",
            InvalidHeader { .. } => "check --delimiter, or pass --no-quotes if quotation marks are literal text",
            MixedLineEndings { .. } => "save the file with one type of line ending",
            TitleAboveHeader { header_line, .. } => {
                return Some(format!(
                    "if line {header_line} is the header, pass --skip-rows {}; \
                     otherwise check --delimiter or pass --first-row names",
                    header_line - 1
                ));
            }
            HeaderLooksLikeData { .. } => {
                "pass --first-row data if the file has no header, and --first-row names otherwise"
            }
            UnclosedQuote { .. } | TextAfterQuote { .. } => {
                "a quote inside a quoted field must be doubled; if quotation marks are literal text, pass --no-quotes"
            }
            FieldCountMismatch { .. } => {
                "correct the row; or, if the first row is not the header, check --skip-rows and --delimiter"
            }
            AmbiguousDecimalMark { .. } => "pass --decimal-mark point or comma",
            RecordsPathNotFound { .. } => "check --records",
            DeclaredTypeMismatch { .. } => {
                "change --schema, or specify the value's format with --date-format, --decimal-mark or --null-value"
            }
            TableTypeMismatch { .. } => {
                "specify the value's format with --date-format, --decimal-mark or --null-value, \
                 or load a new table with a wider type in --schema"
            }
            SchemaConflict { .. } => "to change a type, load a new table",
            AmbiguousColumnName { .. } => "rename one of the columns, or load a new table",
            ColumnCaseMismatch { .. } => "convert with --table, which writes column names in lowercase",
            IncompatibleTypes { .. } => "define a separate table for each schema",
            NotParquetTable { .. } => "specify another table",
            TableLocationMismatch { .. } | PartitionLocationMismatch { .. } => "change DEST, or specify another table",
            PartitionKeyMismatch { .. } => "use the same key=value partition directories for every file of a table",
            ConcurrentModification { .. } => "run the same command again",
            MissingRequiredOption { .. }
            | TableRequiresS3 { .. }
            | InvalidJson { .. }
            | UnclosedJsonValue { .. }
            | DuplicateJsonKey { .. }
            | ConflictingPartitionValues { .. }
            | EmptyTableField { .. }
            | Encode { .. }
            | BrokenInvariant { .. } => return None,
        };
        Some(hint.into())
    }
}

impl From<TableError> for Error {
    fn from(table_error: TableError) -> Self {
        let hint = table_error.format_hint();
        let error = Self::from_source(table_error.kind(), table_error);
        match hint {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }
}

/// Returns the message of `error` without its position, which is relative to a block rather than to the file.
fn strip_json_position(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::TableError::*;
    use super::*;

    #[test]
    fn kinds_messages_and_hints_match_the_snapshot() {
        let utf8_error = String::from_utf8(vec![0xff]).unwrap_err().utf8_error();
        let format_error = chrono::format::StrftimeItems::new("%Q").parse().unwrap_err();
        let json_error = serde_json::from_str::<serde_json::Value>("[1,").unwrap_err();
        let table = || "shop.orders".to_owned();
        let errors = [
            MissingRequiredOption {
                options: "--records \"data\"".into(),
                required_options: "--to jsonl or --to parquet",
            },
            ParquetFeatureDisabled,
            TableRequiresS3 { dest: "out".into() },
            InvalidTableTemplate { template: "orders".into(), source: None },
            InvalidSchemaEntry { entry: "id:money".into() },
            InvalidDateFormat { format: "%Q".into(), source: format_error },
            ZoneNameInDateFormat { format: "%H %Z".into() },
            FormatHasNoColumns,
            UnknownInputFormat { path: "a.pdf".into() },
            BinaryContent,
            MarkupContent { tag: "<html" },
            InvalidEncodedText { offset: 12, encoding: "Shift_JIS" },
            InvalidUtf8 { line: 3, source: utf8_error },
            InvalidUtf8Header { field_number: 2, source: utf8_error },
            RecordTooLong { line: 3, max_len: 64 << 20 },
            TooManyColumns { column_count: 5001, max_count: 5000 },
            AmbiguousDelimiter { first: ',', second: ';' },
            InvalidHeader { line: 1, reason: "has text after the closing quote of a field".into() },
            MixedLineEndings { line: 1 },
            TitleAboveHeader { line: 1, filled_count: 1, field_count: 4, header_line: 3 },
            HeaderLooksLikeData { line: 1, value: "17".into() },
            UnclosedQuote { line: 3 },
            TextAfterQuote { line: 3 },
            FieldCountMismatch { line: 3, expected: 4, actual: 5 },
            AmbiguousDecimalMark { line: 3, value: "1.234".into() },
            InvalidJson { line: 3, source: json_error },
            RecordsPathNotFound { line: 1, path: "data.items".into() },
            DuplicateJsonKey { line: 3, key: "id".into() },
            DeclaredTypeMismatch { line: 3, column: "id".into(), value: "x".into(), expected_type: "int".into() },
            TableTypeMismatch { line: 3, column: "id".into(), value: "007".into(), expected_type: "bigint".into() },
            SchemaConflict { column: "id".into(), declared_type: "string".into(), table_type: "bigint".into() },
            AmbiguousColumnName { column: "a-b".into(), hashed_name: "a_b_1f2e".into(), table_column: "a_b".into() },
            ColumnCaseMismatch { column: "Amount".into(), existing_column: "amount".into() },
            IncompatibleTypes { expected_type: "Int64".into(), actual_type: "List(Int64)".into() },
            ConflictingPartitionValues {
                path: "day=1/day=2/a.csv".into(),
                key: "day".into(),
                first_value: "1".into(),
                second_value: "2".into(),
            },
            EmptyTableField { field: "3".into(), source_key: "in/a.zip".into(), member_path: "a.csv".into() },
            NotParquetTable { table: table(), property: "table_type", value: "ICEBERG".into() },
            TableLocationMismatch { table: table(), expected: "s3://a/t/".into(), actual: "s3://b/t/".into() },
            PartitionLocationMismatch { table: table(), expected: "s3://a/t/d=1/".into(), actual: "s3://b/".into() },
            PartitionKeyMismatch { table: table(), table_keys: vec!["day".into()], file_keys: Vec::new() },
            ConcurrentModification { table: table(), attempt_count: 12 },
            TableError::from_encoder_error(std::io::Error::other("offset overflow")),
            BrokenInvariant { invariant: "deflate output exceeds compress_bound" },
        ];
        let lines = errors.map(Error::from).map(|error| format!("{:?}: {}", error.kind(), error.to_single_line()));
        insta::assert_snapshot!(lines.join("\n"));
    }

    #[test]
    fn converted_error_keeps_the_variant_and_its_values() {
        let error = Error::from(FieldCountMismatch { line: 3, expected: 4, actual: 5 }).with_context("a.csv");
        assert!(matches!(error.find_source(), Some(FieldCountMismatch { line: 3, expected: 4, actual: 5 })));
    }
}
