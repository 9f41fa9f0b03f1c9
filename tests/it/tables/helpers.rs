//! Test data, and a text form of Arrow and Parquet tables for assertions.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use s3unpack_tables::schema::hive;

use crate::support::TestBucket;

/// Returns a line of `name:type` pairs, and then one line per row. `|` separates the cells and `-` is null.
pub fn format_table(schema: &Schema, batches: &[RecordBatch]) -> Vec<String> {
    let header: Vec<_> = (schema.fields().iter())
        .map(|field| format!("{}:{}", field.name(), hive::format_type(field.data_type(), &str::to_owned).unwrap()))
        .collect();
    let mut lines = vec![header.join("|")];
    let options = FormatOptions::new().with_null("-");
    for batch in batches {
        let formatters: Vec<_> =
            batch.columns().iter().map(|array| ArrayFormatter::try_new(array, &options).unwrap()).collect();
        for row_index in 0..batch.num_rows() {
            let cells: Vec<_> = formatters.iter().map(|formatter| formatter.value(row_index).to_string()).collect();
            lines.push(cells.join("|"));
        }
    }
    lines
}

/// Returns the Parquet object at `key` in the form of [`format_table`].
#[track_caller]
pub fn read_parquet_lines(bucket: &TestBucket, key: &str) -> Vec<String> {
    let bytes = bucket.get_object(key).unwrap_or_else(|| panic!("{key} is not in {:?}", bucket.list_keys("")));
    let builder = ParquetRecordBatchReaderBuilder::try_new(bytes::Bytes::from(bytes)).unwrap();
    let schema = builder.schema().clone();
    format_table(&schema, &builder.build().unwrap().map(Result::unwrap).collect::<Vec<_>>())
}

/// Returns the keys of the outputs under `prefix`, relative to it.
pub fn list_output_keys(bucket: &TestBucket, prefix: &str) -> Vec<String> {
    bucket.read_outputs(prefix).into_keys().collect()
}

/// Returns about 2.5 MB of CSV. Its last row, at line 12002, widens the types of both numeric columns.
pub fn generate_widening_csv() -> String {
    let rows: String = (0..12_000).map(|id| format!("{id},1,{}\n", "x".repeat(200))).collect();
    format!("id,price,note\n{rows}A7,0.25,last\n")
}
