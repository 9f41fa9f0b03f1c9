//! Reads Avro and Parquet files that are available only as streams, such as the members of an archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::compute::CastOptions;
use arrow::datatypes::Fields;
use arrow::error::ArrowError;
use datafusion::arrow_avro::reader::{Reader, ReaderBuilder};
use datafusion::common::nested_struct::cast_column;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use s3unpack_core::{Error, ErrorKind, Result};

use crate::dataset::parquet::get_effective_fields;
use crate::dataset::{DataFile, FileFormat};
use crate::error::QueryError;

const BATCH_ROW_COUNT: usize = 8192;
const AVRO_SYNC_MARKER_LEN: usize = 16;

/// Returns the columns of `file`.
pub(super) fn read_binary_fields(file: DataFile<'_>) -> Result<Fields> {
    match file.format {
        FileFormat::Avro => Ok(open_avro(file.input)?.schema().fields().clone()),
        _ => get_effective_fields(spool_parquet(file.input)?.metadata()),
    }
}

/// Passes each batch of `file` to `consume_arrays`, as one array per field of `fields` and the row count. Values are
/// cast to the types of `fields`, and a column that the file lacks is null.
pub(super) fn read_binary_rows(
    file: DataFile<'_>,
    fields: &Fields,
    consume_arrays: &mut dyn FnMut(Vec<ArrayRef>, usize) -> Result<()>,
) -> Result<()> {
    let consume_batch = |batch: Result<RecordBatch, ArrowError>| {
        let batch = batch.map_err(to_corrupt_error)?;
        // A value that cannot be cast must be an error rather than a null.
        let cast_options = CastOptions { safe: false, ..CastOptions::default() };
        let arrays = fields.iter().map(|field| match batch.column_by_name(field.name()) {
            Some(array) if array.data_type() == field.data_type() => Ok(Arc::clone(array)),
            Some(array) => cast_column(array, field.data_type(), &cast_options).map_err(to_corrupt_error),
            None => Ok(new_null_array(field.data_type(), batch.num_rows())),
        });
        consume_arrays(arrays.collect::<Result<_>>()?, batch.num_rows())
    };
    if file.format == FileFormat::Parquet {
        let builder = spool_parquet(file.input)?;
        let column_indexes = fields.iter().filter_map(|field| builder.schema().index_of(field.name()).ok());
        let projection = ProjectionMask::roots(builder.parquet_schema(), column_indexes);
        let reader = builder.with_projection(projection).with_batch_size(BATCH_ROW_COUNT).build();
        return reader.map_err(to_corrupt_error)?.try_for_each(consume_batch);
    }
    let mut input = SuffixTrackingReader { input: file.input, last_bytes: [0; AVRO_SYNC_MARKER_LEN] };
    let mut reader = open_avro(&mut input)?;
    let sync_marker = reader.avro_header().sync();
    reader.try_for_each(consume_batch)?;
    drop(reader);
    // The Avro reader accepts a file that is truncated inside a block. A complete block ends with the sync marker.
    if input.last_bytes == sync_marker { Ok(()) } else { Err(QueryError::TruncatedAvroBlock.into()) }
}

fn open_avro(input: &mut dyn Read) -> Result<Reader<BufReader<&mut dyn Read>>> {
    let input = BufReader::with_capacity(256 << 10, input);
    ReaderBuilder::new().with_batch_size(BATCH_ROW_COUNT).build(input).map_err(to_corrupt_error)
}

/// Copies `input` to a temporary file, because Parquet's metadata is at the end of the file.
fn spool_parquet(input: &mut dyn Read) -> Result<ParquetRecordBatchReaderBuilder<File>> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut BufReader::with_capacity(1 << 20, input), &mut file)?;
    let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
    ParquetRecordBatchReaderBuilder::try_new_with_options(file, options).map_err(to_corrupt_error)
}

fn to_corrupt_error(source: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::from_source(ErrorKind::Corrupt, source)
}

/// Keeps a copy of the last bytes that were read.
struct SuffixTrackingReader<'a> {
    input: &'a mut dyn Read,
    last_bytes: [u8; AVRO_SYNC_MARKER_LEN],
}

impl Read for SuffixTrackingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read_len = self.input.read(buffer)?;
        let copied_len = read_len.min(AVRO_SYNC_MARKER_LEN);
        self.last_bytes.rotate_left(copied_len);
        self.last_bytes[AVRO_SYNC_MARKER_LEN - copied_len..].copy_from_slice(&buffer[read_len - copied_len..read_len]);
        Ok(read_len)
    }
}
