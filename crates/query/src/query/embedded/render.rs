//! Encodes record batches as CSV. Timestamps are ISO 8601, and structs, lists and maps are JSON.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use arrow::datatypes::{FieldRef, Schema};
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use bytes::Bytes;

use crate::query::csv::CsvEncoder;

/// Timestamps have a space instead of `T`, because both spreadsheets and databases parse that form.
const FORMAT_OPTIONS: FormatOptions<'static> = FormatOptions::new()
    .with_display_error(false)
    .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
    .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%:z"));

pub(super) fn encode_header(schema: &Schema) -> Bytes {
    let mut encoder = CsvEncoder::default();
    if !schema.fields().is_empty() {
        encoder.write_row(schema.fields().iter().map(|field| Some(field.name().as_str())));
    }
    encoder.into_bytes()
}

pub(super) fn encode_batch(batch: &RecordBatch) -> Result<Bytes, ArrowError> {
    let arrays = (batch.schema_ref().fields().iter().zip(batch.columns()))
        .map(|(field, array)| convert_nested_to_json(field, array))
        .collect::<Result<Vec<_>, _>>()?;
    let formatters = (arrays.iter())
        .map(|array| Ok((ArrayFormatter::try_new(array, &FORMAT_OPTIONS)?, array.logical_nulls())))
        .collect::<Result<Vec<_>, ArrowError>>()?;
    let mut encoder = CsvEncoder::default();
    let mut text = String::new();
    for row_index in 0..batch.num_rows() {
        for (formatter, nulls) in &formatters {
            text.clear();
            formatter.value(row_index).write(&mut text)?;
            encoder.write_field(nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row_index)).then_some(&text));
        }
        encoder.end_row();
    }
    Ok(encoder.into_bytes())
}

/// Returns a nested `array` as JSON strings, and any other array unchanged.
fn convert_nested_to_json(field: &FieldRef, array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    if !field.data_type().is_nested() {
        return Ok(Arc::clone(array));
    }
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut json_encoder = make_encoder(field, array, &options)?;
    let mut builder = StringBuilder::new();
    let mut json = Vec::new();
    for row_index in 0..array.len() {
        if json_encoder.is_null(row_index) {
            builder.append_null();
        } else {
            json.clear();
            json_encoder.encode(row_index, &mut json);
            builder.append_value(String::from_utf8_lossy(&json));
        }
    }
    Ok(Arc::new(builder.finish()))
}
