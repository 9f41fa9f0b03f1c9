//! Reads one CSV or JSON file completely, and records the properties that determine whether a warehouse can read it.

use std::io::{self, Read};
use std::ops::ControlFlow;

use s3unpack_core::Result;
use s3unpack_tables::InputFormat;
use s3unpack_tables::reader::CsvLayout;
use s3unpack_tables::schema::InferredSchema;
use serde::de::IgnoredAny;

use crate::dataset::{DataFile, Dataset, FileFormat};
use crate::error::QueryError;

/// The maximum number of bytes that are buffered to check the first line of a JSON file.
const PREFIX_LEN: u64 = 1 << 20;

pub(super) struct TextFileSummary {
    pub name: String,
    pub schema: InferredSchema,
    /// `None` for JSON.
    pub csv_layout: Option<CsvLayout>,
    pub is_json_array: bool,
    pub has_one_record_per_line: bool,
}

/// Appends the summary of `file` to `summaries`.
pub(super) fn summarize_text_file(
    summaries: &mut Vec<TextFileSummary>,
    dataset: &Dataset,
    file: DataFile<'_>,
) -> Result<ControlFlow<()>> {
    let FileFormat::Text(format) = file.format else { return Ok(ControlFlow::Continue(())) };
    let mut prefix = Vec::new();
    file.input.take(PREFIX_LEN).read_to_end(&mut prefix)?;
    if prefix.starts_with(b"\xff\xfe") || prefix.starts_with(b"\xfe\xff") {
        return Err(QueryError::Utf16NotSupported.into());
    }
    let mut input =
        QuoteTrackingReader { input: prefix.chain(file.input), is_in_quotes: false, has_quoted_line_break: false };
    let reader = dataset.open_text_file(DataFile { input: &mut input, ..file }, format)?;
    let csv_layout = reader.get_csv_layout();
    let schema = reader.infer_schema()?;
    let text = prefix.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&prefix).trim_ascii_start();
    let is_json_array = text.starts_with(b"[");
    let has_one_record_per_line = match format {
        InputFormat::Json => !is_json_array && is_first_line_one_value(text),
        _ => dataset.options.no_quotes || !input.has_quoted_line_break,
    };
    summaries.push(TextFileSummary {
        name: file.name.into(),
        schema,
        csv_layout,
        is_json_array,
        has_one_record_per_line,
    });
    Ok(ControlFlow::Continue(()))
}

/// Returns whether the first line of `prefix` is exactly one JSON value.
fn is_first_line_one_value(prefix: &[u8]) -> bool {
    match memchr::memchr(b'\n', prefix) {
        Some(line_len) => serde_json::from_slice::<IgnoredAny>(&prefix[..line_len]).is_ok(),
        // The line may continue after the prefix.
        None => serde_json::from_slice::<IgnoredAny>(prefix).map_or_else(|error| error.is_eof(), |_| true),
    }
}

/// Detects a line with an odd number of quotation marks.
struct QuoteTrackingReader<R> {
    input: R,
    is_in_quotes: bool,
    has_quoted_line_break: bool,
}

impl<R: Read> Read for QuoteTrackingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_len = self.input.read(buffer)?;
        for offset in memchr::memchr2_iter(b'"', b'\n', &buffer[..read_len]) {
            self.is_in_quotes ^= buffer[offset] == b'"';
            self.has_quoted_line_break |= self.is_in_quotes && buffer[offset] == b'\n';
        }
        Ok(read_len)
    }
}
