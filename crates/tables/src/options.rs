//! The conversion options.
//!
//! They are defined in every build, so that a build without the `tables` feature can name the missing feature. Their
//! serialized values are hashed into the provenance of outputs and must not change.

use encoding_rs::Encoding;
use s3unpack_core::{Result, split_extension};

use crate::error::TableError;

/// The options that select the output format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "Conversion"))]
pub struct ConvertOptions {
    /// Convert members to this format
    #[cfg_attr(feature = "clap", arg(long = "to", value_name = "FORMAT", ignore_case = true))]
    pub to: Option<OutputFormat>,
    /// Split text members at record boundaries into files with at most this much text each
    #[cfg_attr(feature = "clap", arg(long = "split-size", value_name = "SIZE", value_parser = parse_split_size))]
    pub split_size: Option<u64>,
    /// Add the Parquet files to this Glue table. {1} and {-2} are source key segments; {stem} is the member's name
    #[cfg_attr(feature = "clap", arg(long = "table", value_name = "DB.NAME"))]
    pub table: Option<String>,
    /// The options for parsing CSV and JSON.
    #[cfg_attr(feature = "clap", command(flatten))]
    pub input: TableOptions,
}

/// The options for parsing CSV and JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[cfg_attr(feature = "clap", command(next_help_heading = "CSV and JSON input"))]
pub struct TableOptions {
    /// Parse every member as this format, regardless of its suffix
    #[cfg_attr(feature = "clap", arg(long = "input-format", value_name = "FORMAT", ignore_case = true))]
    pub input_format: Option<InputFormat>,
    /// The CSV field delimiter: one character, or `tab` [default: detected among , ; | and tab]
    #[cfg_attr(feature = "clap", arg(long = "delimiter", value_name = "CHAR", value_parser = parse_delimiter))]
    pub delimiter: Option<u8>,
    /// The encoding of text without a byte-order mark, such as windows-1252 or shift_jis [default: utf-8]
    #[cfg_attr(feature = "clap", arg(long = "encoding", value_name = "ENCODING", value_parser = parse_encoding))]
    pub encoding: Option<&'static Encoding>,
    /// Skip this many lines before the CSV header
    #[cfg_attr(feature = "clap", arg(long = "skip-rows", value_name = "LINES", default_value_t = 0))]
    pub skip_rows: u64,
    /// The content of the first CSV row [default: names; an error if the row looks like data or a title]
    #[cfg_attr(feature = "clap", arg(long = "first-row", value_name = "KIND", ignore_case = true))]
    pub first_row: Option<FirstRow>,
    /// Treat quotation marks in CSV as literal text
    #[cfg_attr(feature = "clap", arg(long = "no-quotes"))]
    pub no_quotes: bool,
    /// Read JSON records from the array at this path, such as `data` or `result.items`
    #[cfg_attr(feature = "clap", arg(long = "records", value_name = "PATH"))]
    pub records: Option<String>,
    /// Flatten nested JSON objects into columns such as location_lat
    #[cfg_attr(feature = "clap", arg(long = "flatten"))]
    pub flatten: bool,
    /// Declare the types of some columns, such as 'zip:string,price:decimal(12,2),sold:date'
    #[cfg_attr(feature = "clap", arg(long = "schema", value_name = "NAME:TYPE,..."))]
    pub schema: Option<String>,
    /// Also parse dates and timestamps in this strftime format, such as '%m/%d/%y %H:%M' (repeatable)
    #[cfg_attr(feature = "clap", arg(long = "date-format", value_name = "FORMAT"))]
    pub date_format: Vec<String>,
    /// The decimal mark in CSV numbers. The other character is then accepted as a thousands separator
    #[cfg_attr(feature = "clap", arg(long = "decimal-mark", value_name = "MARK", ignore_case = true))]
    pub decimal_mark: Option<DecimalMark>,
    /// Parse this CSV value as null, like an empty field (repeatable)
    #[cfg_attr(feature = "clap", arg(long = "null-value", value_name = "TEXT"))]
    pub null_value: Vec<String>,
    /// Restricts inference to formats that data warehouses also parse: decimal points and ISO 8601 timestamps.
    #[cfg_attr(feature = "clap", arg(skip))]
    pub standard_formats_only: bool,
}

/// The value of `--to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum OutputFormat {
    /// Compress every member as one gzip member
    #[cfg_attr(feature = "clap", value(alias = "gz"))]
    Gzip,
    /// Compress every member as one Zstandard frame
    #[cfg_attr(feature = "clap", value(alias = "zst"))]
    Zstd,
    /// Rewrite JSON members with one record per line
    #[cfg_attr(feature = "clap", value(alias = "ndjson"))]
    Jsonl,
    /// Convert CSV, TSV and JSON members, and skip the others
    Parquet,
}

/// A text format that consists of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum InputFormat {
    /// Delimited text
    Csv,
    /// Delimited text, with tab as the preferred delimiter
    Tsv,
    /// One JSON array, or JSON Lines
    #[cfg_attr(feature = "clap", value(alias = "jsonl", alias = "ndjson"))]
    Json,
    /// Lines without columns, such as a log file
    Lines,
}

/// The content of the first row of a CSV file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum FirstRow {
    /// The column names
    Names,
    /// Values. The columns are named column_1, column_2 and so on
    Data,
}

/// The character between the integer part and the fraction of a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum DecimalMark {
    /// 1,234.5
    #[cfg_attr(feature = "clap", value(alias = "."))]
    Point,
    /// 1.234,5
    #[cfg_attr(feature = "clap", value(alias = ","))]
    Comma,
}

impl ConvertOptions {
    /// Returns whether any member may be written as something other than its original bytes.
    pub fn converts_members(&self) -> bool {
        self.to.is_some() || self.split_size.is_some() || self.table.is_some()
    }

    /// Returns whether the output format is Parquet.
    pub fn is_parquet(&self) -> bool {
        self.to == Some(OutputFormat::Parquet)
    }

    /// Returns whether the output format requires parsing the fields of records.
    pub(crate) fn parses_records(&self) -> bool {
        self.to.is_some_and(OutputFormat::parses_records)
    }

    /// Makes `--table` imply `--to parquet`, and rejects options that would have no effect.
    pub(crate) fn normalize_and_validate(&mut self) -> Result<(), TableError> {
        if self.table.is_some() {
            self.to.get_or_insert(OutputFormat::Parquet);
        }
        let input = &self.input;
        let reject =
            |options: String, required_options| Err(TableError::MissingRequiredOption { options, required_options });
        let parquet_options = ["--flatten", "--schema", "--date-format", "--decimal-mark", "--null-value"];
        if !self.is_parquet()
            && let Some(table) = &self.table
        {
            reject(format!("--table {table:?}"), "--to parquet")
        } else if !self.is_parquet()
            && let Some(options) = input.format_options(|name| parquet_options.contains(&name))
        {
            reject(options, "--to parquet")
        } else if !self.parses_records()
            && let Some(path) = &input.records
        {
            reject(format!("--records {path:?}"), "--to jsonl or --to parquet")
        } else if !self.parses_records() && self.split_size.is_none() && *input != TableOptions::default() {
            let options = input.format_options(|_| true).unwrap_or_else(|| "standard_formats_only".into());
            reject(options, "--to parquet, --to jsonl or --split-size")
        } else if self.is_parquet() && !cfg!(feature = "tables") {
            Err(TableError::ParquetFeatureDisabled)
        } else {
            Ok(())
        }
    }
}

impl TableOptions {
    /// Formats the options that are set and whose name satisfies `is_selected`, with their values, for an error
    /// message. Returns `None` if there are none.
    pub fn format_options(&self, is_selected: impl Fn(&str) -> bool) -> Option<String> {
        let format_list = |values: &[String]| (!values.is_empty()).then(|| format!(" {values:?}"));
        let values = [
            ("--input-format", self.input_format.map(|format| format!(" {format:?}").to_lowercase())),
            ("--delimiter", self.delimiter.map(|delimiter| format!(" {:?}", char::from(delimiter)))),
            ("--encoding", self.encoding.map(|encoding| format!(" {}", encoding.name()))),
            ("--skip-rows", (self.skip_rows > 0).then(|| format!(" {}", self.skip_rows))),
            ("--first-row", self.first_row.map(|first_row| format!(" {first_row:?}").to_lowercase())),
            ("--no-quotes", self.no_quotes.then(String::new)),
            ("--records", self.records.as_ref().map(|path| format!(" {path:?}"))),
            ("--flatten", self.flatten.then(String::new)),
            ("--schema", self.schema.as_ref().map(|schema| format!(" {schema:?}"))),
            ("--date-format", format_list(&self.date_format)),
            ("--decimal-mark", self.decimal_mark.map(|mark| format!(" {mark:?}").to_lowercase())),
            ("--null-value", format_list(&self.null_value)),
        ];
        let options: Vec<_> = (values.into_iter())
            .filter_map(|(name, value)| value.filter(|_| is_selected(name)).map(|value| format!("{name}{value}")))
            .collect();
        (!options.is_empty()).then(|| options.join(", "))
    }
}

impl OutputFormat {
    pub(crate) fn parses_records(self) -> bool {
        matches!(self, Self::Jsonl | Self::Parquet)
    }
}

impl InputFormat {
    /// Returns the format of the file at `path`: `--input-format` if it is set, and otherwise that of the suffix.
    pub fn from_path(path: &str, options: &TableOptions) -> Option<Self> {
        // macOS stores the attributes of `a.csv` in an AppleDouble file named `._a.csv`.
        if path.rsplit('/').next().is_some_and(|name| name.starts_with("._")) {
            return None;
        }
        let suffix = split_extension(path).1.to_ascii_lowercase();
        let is_delimited = options.delimiter.is_some() && matches!(suffix.as_str(), ".txt" | ".dat");
        options.input_format.or(is_delimited.then_some(Self::Csv)).or_else(|| Self::from_suffix(&suffix))
    }

    pub(crate) fn from_suffix(suffix: &str) -> Option<Self> {
        match suffix.to_ascii_lowercase().as_str() {
            ".csv" | ".psv" => Some(Self::Csv),
            ".tsv" | ".tab" => Some(Self::Tsv),
            ".json" | ".jsonl" | ".ndjson" | ".geojson" => Some(Self::Json),
            ".txt" | ".log" => Some(Self::Lines),
            _ => None,
        }
    }

    /// Returns whether records in this format have columns.
    pub fn has_columns(self) -> bool {
        self != Self::Lines
    }
}

#[cfg(feature = "clap")]
fn parse_split_size(text: &str) -> Result<u64, String> {
    match s3unpack_core::parse_size(text)? {
        0 => Err("expected a size greater than 0".into()),
        size => Ok(size),
    }
}

#[cfg(feature = "clap")]
fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("expected one ASCII character or `tab`"),
    }
}

#[cfg(feature = "clap")]
fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected an encoding label such as utf-8, utf-16le, windows-1252, shift_jis or gbk")
}
