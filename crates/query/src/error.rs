//! The failures of `ddl` and `query`, with their kinds and hints.

use s3unpack_core::{Error, ErrorKind};

/// A failure to read a dataset, to generate DDL or to run a query.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message describes its variant and fields")]
pub enum QueryError {
    #[error("{option} {glob:?} does not apply to tables")]
    FilterOptionsNotSupported { option: &'static str, glob: String },
    #[error("no object exists at {location}")]
    LocationNotFound { location: String, has_file_pattern: bool },
    #[error("{selection} contains no CSV, JSON, Parquet or Avro file")]
    NoDataFiles { selection: String },
    #[error("one table cannot contain both {expected_format} ({first_file}) and {actual_format} ({file})")]
    MixedFormats { first_file: String, expected_format: &'static str, file: String, actual_format: &'static str },
    #[error("{file} is a nested archive")]
    NestedArchive { file: String },
    #[error("{file} occurs twice in its archive")]
    DuplicateMember { file: String },
    #[error("reading {location} did not complete: the read was stopped")]
    IncompleteRead { location: String },
    #[error("reading {location} did not complete: the skipped object count is {skipped_count}, expected 0")]
    SkippedObjects { location: String, skipped_count: u64 },
    #[error("the file is truncated or is not Parquet: its {file_size} bytes do not end with a footer length and PAR1")]
    MissingParquetFooter { file_size: u64 },
    #[error("the Parquet footer length of {footer_len} bytes exceeds the file size of {file_size} bytes")]
    ParquetFooterTooLong { footer_len: usize, file_size: u64 },
    #[error("the Avro file is truncated: its last data block has no sync marker")]
    TruncatedAvroBlock,
    #[error("the key {key:?} has a different letter case in other records: {other_key:?}")]
    KeyCaseMismatch { key: String, other_key: String },

    #[error("{location} is not an S3 location, expected s3://bucket/prefix/")]
    TableNotInS3 { location: String },
    #[error("invalid table name {name:?}: a part is empty")]
    EmptyTableNamePart { name: String },
    #[error("invalid table name {name:?}: the control character {character:?} is not allowed")]
    InvalidTableName { name: String, character: char },
    #[error("{location} is a single file, expected a prefix or directory")]
    ExpectedPrefix { location: String },
    #[error("DDL cannot express the conversion specified by {options}")]
    ConversionOptionsNotSupported { options: String },
    #[error("{file} is Avro, but ddl supports only CSV, JSON and Parquet")]
    AvroNotSupported { file: String },
    #[error(
        "{file} uses a compression format that Athena and Snowflake do not both support: .{suffix}, expected {expected}"
    )]
    CompressionNotSupported { file: String, suffix: String, expected: &'static str },
    #[error("the file is UTF-16, expected UTF-8")]
    Utf16NotSupported,
    #[error("{file} has CR line endings, expected LF or CRLF")]
    CrLineEndings { file: String },
    #[error("the files in {selection} have no columns")]
    NoColumns { selection: String },
    #[error("the nested keys {first_key:?} and {second_key:?} differ only in letter case")]
    NestedKeyCollision { first_key: String, second_key: String },
    #[error("{file} has {difference} than {first_file}: {actual}, expected {expected}")]
    CsvLayoutMismatch { file: String, first_file: String, difference: &'static str, expected: String, actual: String },
    #[error("column {column:?} is {actual_type} in {file}, but the other files require {expected_type}")]
    ParquetTypeMismatch { file: String, column: String, expected_type: String, actual_type: String },
    #[error("{file} does not have one JSON record per line, which Athena requires")]
    NotJsonLines { file: String },
    #[error("Athena cannot read records from a nested array, as --records {path:?} specifies")]
    RecordsPathNotSupported { path: String },
    #[error("{file} has a line break inside a quoted field, which Athena reads incorrectly")]
    QuotedLineBreak { file: String },
    #[error("column {column:?} has type {data_type}, which Athena does not support")]
    AthenaTypeNotSupported { column: String, data_type: String },
    #[error("Athena does not allow the column or field name {name:?}, which {reason}")]
    InvalidAthenaName { name: String, reason: String },
    #[error("{reader} would read {path} as part of the table")]
    UnrelatedFile { reader: &'static str, path: String },
    #[error("Athena would skip {path} because a path segment starts with _")]
    HiddenFile { path: String },
    #[error("{path} has no alphanumeric suffix, which the Snowflake pipe needs to select its files")]
    MissingSuffix { path: String },

    #[error("the SQL contains no statement: expected at least 1")]
    EmptyScript,
    #[error("the {construct} in line {line} of the SQL is never closed")]
    UnclosedSqlConstruct { construct: &'static str, line: usize },
    #[error("the SQL has {placeholder_count} placeholders for {parameter_count} parameters")]
    ParameterCountMismatch { placeholder_count: usize, parameter_count: usize },
    #[error("invalid output {output}: expected a file path or an S3 object key without a trailing /")]
    InvalidOutput { output: String },
    #[error("no statement returns rows to write to {output}")]
    NoResultForOutput { output: String },
    #[error("the query was cancelled before its result was complete")]
    Interrupted,

    #[error("--result-location must be an S3 prefix, got {location}")]
    ResultLocationNotInS3 { location: String },
    #[error("--output {output} is directly under the prefix for Athena's .csv and .metadata files, {prefix}")]
    OutputInResultLocation { output: String, prefix: String },
    #[error("--result-kms-key is required with --result-encryption {encryption}")]
    MissingResultKmsKey { encryption: &'static str },
    #[error("--result-kms-key {kms_key} conflicts with --result-encryption sse-s3: expected sse-kms or cse-kms")]
    UnexpectedResultKmsKey { kms_key: String },
    #[error("the StartQueryExecution response has no query ID")]
    MissingQueryId,
    #[error("query {query_id} {outcome}: {reason}")]
    AthenaQueryFailed { query_id: String, outcome: &'static str, reason: String, is_retryable: bool },
    #[error("the Athena result file {url} does not exist")]
    ResultFileNotFound { url: String },

    #[error("invalid table {argument:?}: expected NAME=LOCATION")]
    InvalidTableArgument { argument: String },
    #[error("--from defines more than one table named {name}")]
    DuplicateTableName { name: String },
    #[error("--file-column {name:?} is already a column of the data")]
    FileColumnConflict { name: String },
    #[error("{statement} is not supported")]
    FileStatementNotSupported { statement: &'static str },
    #[error("the query exceeds the memory budget of {} MiB", budget_bytes >> 20)]
    MemoryExhausted { budget_bytes: u64 },
    #[error("the column types of table {table} changed during the scan: {change}")]
    SchemaWidened { table: String, change: String },
}

impl QueryError {
    /// Returns the category of the failure.
    pub fn kind(&self) -> ErrorKind {
        use QueryError::*;
        match self {
            FilterOptionsNotSupported { .. }
            | MixedFormats { .. }
            | TableNotInS3 { .. }
            | EmptyTableNamePart { .. }
            | InvalidTableName { .. }
            | ExpectedPrefix { .. }
            | EmptyScript
            | UnclosedSqlConstruct { .. }
            | ParameterCountMismatch { .. }
            | InvalidOutput { .. }
            | NoResultForOutput { .. }
            | ResultLocationNotInS3 { .. }
            | OutputInResultLocation { .. }
            | MissingResultKmsKey { .. }
            | UnexpectedResultKmsKey { .. }
            | InvalidTableArgument { .. }
            | DuplicateTableName { .. }
            | FileColumnConflict { .. }
            | FileStatementNotSupported { .. } => ErrorKind::Usage,
            NestedArchive { .. }
            | DuplicateMember { .. }
            | ConversionOptionsNotSupported { .. }
            | AvroNotSupported { .. }
            | CompressionNotSupported { .. }
            | Utf16NotSupported
            | CrLineEndings { .. }
            | NestedKeyCollision { .. }
            | CsvLayoutMismatch { .. }
            | ParquetTypeMismatch { .. }
            | NotJsonLines { .. }
            | RecordsPathNotSupported { .. }
            | QuotedLineBreak { .. }
            | AthenaTypeNotSupported { .. }
            | InvalidAthenaName { .. }
            | UnrelatedFile { .. }
            | HiddenFile { .. }
            | MissingSuffix { .. } => ErrorKind::Unsupported,
            LocationNotFound { .. } | NoDataFiles { .. } | ResultFileNotFound { .. } => ErrorKind::NotFound,
            MissingParquetFooter { .. }
            | ParquetFooterTooLong { .. }
            | TruncatedAvroBlock
            | KeyCaseMismatch { .. }
            | NoColumns { .. } => ErrorKind::Corrupt,
            IncompleteRead { .. } | SkippedObjects { .. } | Interrupted => ErrorKind::Stopped,
            MissingQueryId => ErrorKind::Store,
            AthenaQueryFailed { is_retryable: true, .. } => ErrorKind::Transient,
            AthenaQueryFailed { .. } | SchemaWidened { .. } => ErrorKind::Query,
            MemoryExhausted { .. } => ErrorKind::Limit,
        }
    }

    fn get_hint(&self) -> Option<&'static str> {
        use QueryError::*;
        Some(match self {
            FilterOptionsNotSupported { .. } => "specify the glob in the location, such as 'in/*.zip!*.csv'",
            LocationNotFound { has_file_pattern: true, .. } => "escape a literal ! in the location as !!",
            NoDataFiles { .. } => "check the location; for text with another suffix, pass --input-format csv or json",
            MixedFormats { .. } => "select one format with a pattern, such as 'LOCATION!*.csv'",
            NestedArchive { .. } => "pass --nested 1",
            DuplicateMember { .. } => "expand the archive first",
            KeyCaseMismatch { .. } => "use one letter case for the key, or query these files as separate tables",
            TableNotInS3 { .. } => "specify the S3 prefix of the files with --url",
            EmptyTableNamePart { .. } | InvalidTableName { .. } => "specify the name with --name",
            ExpectedPrefix { .. } => "specify the prefix that the file was expanded to",
            ConversionOptionsNotSupported { .. }
            | Utf16NotSupported
            | CrLineEndings { .. }
            | RecordsPathNotSupported { .. }
            | QuotedLineBreak { .. } => "expand with --to parquet, and run ddl on the output",
            CompressionNotSupported { .. } => "expand the file, with --to gzip if it is text",
            NestedKeyCollision { .. } => "expand with --to parquet, which renames one of the keys",
            CsvLayoutMismatch { .. } => "use a separate prefix for each table; --to parquet allows columns to differ",
            ParquetTypeMismatch { .. } => "convert the files again, with the required type in --schema",
            NotJsonLines { .. } => "expand with --to jsonl or --to parquet",
            InvalidAthenaName { .. } => "expand with --to parquet --table DB.NAME, which renames the column",
            UnrelatedFile { .. } => "use a separate prefix for the table, for example with expand --include",
            HiddenFile { .. } | MissingSuffix { .. } => "rename the file, for example with expand --key-template",
            ParameterCountMismatch { .. } => "pass one --param for each ?, in order",
            InvalidOutput { .. } => "include a file name, such as results.csv",
            OutputInResultLocation { .. } => "use a separate prefix for --result-location",
            FileColumnConflict { .. } => "choose another name for --file-column",
            FileStatementNotSupported { .. } => "read files with --from, and write the result with --output",
            MemoryExhausted { .. } => "raise --memory; in a join, list the smaller table first",
            _ => return None,
        })
    }
}

impl From<QueryError> for Error {
    fn from(query_error: QueryError) -> Self {
        let hint = query_error.get_hint();
        let error = Self::from_source(query_error.kind(), query_error);
        match hint {
            Some(hint) => error.with_hint(hint),
            None => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::QueryError::*;
    use super::*;

    #[test]
    fn kinds_messages_and_hints_match_the_snapshot() {
        let file = || "s3://lake/t/a.csv".to_owned();
        let prefix = || "s3://lake/t/".to_owned();
        let errors = [
            FilterOptionsNotSupported { option: "--include", glob: "*.csv".into() },
            LocationNotFound { location: prefix(), has_file_pattern: false },
            LocationNotFound { location: prefix(), has_file_pattern: true },
            NoDataFiles { selection: prefix() },
            MixedFormats { first_file: "a.json".into(), expected_format: "JSON", file: file(), actual_format: "CSV" },
            NestedArchive { file: "a.zip!b.csv.gz".into() },
            DuplicateMember { file: "a.tar!b.csv".into() },
            IncompleteRead { location: file() },
            SkippedObjects { location: file(), skipped_count: 1 },
            MissingParquetFooter { file_size: 100 },
            ParquetFooterTooLong { footer_len: 200, file_size: 100 },
            TruncatedAvroBlock,
            KeyCaseMismatch { key: "Amount".into(), other_key: "amount".into() },
            TableNotInS3 { location: "data".into() },
            EmptyTableNamePart { name: "shop.".into() },
            InvalidTableName { name: "a\tb".into(), character: '\t' },
            ExpectedPrefix { location: file() },
            ConversionOptionsNotSupported { options: "--decimal-mark comma".into() },
            AvroNotSupported { file: "a.avro".into() },
            CompressionNotSupported { file: "a.csv.xz".into(), suffix: "xz".into(), expected: ".gz, .bz2 or .zst" },
            Utf16NotSupported,
            CrLineEndings { file: file() },
            NoColumns { selection: prefix() },
            NestedKeyCollision { first_key: "a".into(), second_key: "A".into() },
            CsvLayoutMismatch {
                file: "b.csv".into(),
                first_file: "a.csv".into(),
                difference: "a different CSV delimiter",
                expected: "','".into(),
                actual: "';'".into(),
            },
            ParquetTypeMismatch {
                file: "a.parquet".into(),
                column: "id".into(),
                expected_type: "Utf8".into(),
                actual_type: "Int64".into(),
            },
            NotJsonLines { file: "a.json".into() },
            RecordsPathNotSupported { path: "data".into() },
            QuotedLineBreak { file: file() },
            AthenaTypeNotSupported { column: "id".into(), data_type: "UInt64".into() },
            InvalidAthenaName { name: "a:b".into(), reason: "contains ':'".into() },
            UnrelatedFile { reader: "Athena", path: "README.md".into() },
            HiddenFile { path: "_b.csv".into() },
            MissingSuffix { path: "part-1".into() },
            EmptyScript,
            UnclosedSqlConstruct { construct: "quote", line: 2 },
            ParameterCountMismatch { placeholder_count: 2, parameter_count: 3 },
            InvalidOutput { output: prefix() },
            NoResultForOutput { output: file() },
            Interrupted,
            ResultLocationNotInS3 { location: "results".into() },
            OutputInResultLocation { output: file(), prefix: prefix() },
            MissingResultKmsKey { encryption: "sse-kms" },
            UnexpectedResultKmsKey { kms_key: "alias/results".into() },
            MissingQueryId,
            AthenaQueryFailed {
                query_id: "q1".into(),
                outcome: "failed",
                reason: "TIMEOUT".into(),
                is_retryable: true,
            },
            AthenaQueryFailed {
                query_id: "q1".into(),
                outcome: "failed",
                reason: "SYNTAX".into(),
                is_retryable: false,
            },
            ResultFileNotFound { url: file() },
            InvalidTableArgument { argument: "a.csv".into() },
            DuplicateTableName { name: "t".into() },
            FileColumnConflict { name: "id".into() },
            FileStatementNotSupported { statement: "COPY" },
            MemoryExhausted { budget_bytes: 384 << 20 },
            SchemaWidened { table: "t".into(), change: "column \"id\" is Utf8, expected Int64".into() },
        ];
        let lines = errors.map(Error::from).map(|error| format!("{:?}: {}", error.kind(), error.to_single_line()));
        insta::assert_snapshot!(lines.join("\n"));
    }
}
