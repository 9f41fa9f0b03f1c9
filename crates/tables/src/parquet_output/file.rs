//! Assembles encoded row groups into Parquet files, and streams their bytes to the member's outputs.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions};
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;
use s3unpack_core::Result;
use s3unpack_engine::sink::MemberOutputs;

use crate::error::TableError;

const WRITE_BATCH_SIZE: usize = 8192;
/// The minimum and maximum number of values from which a column's cardinality is estimated.
const MIN_CARDINALITY_SAMPLE_LEN: usize = 1000;
const MAX_CARDINALITY_SAMPLE_LEN: usize = 8192;

/// Writes the Parquet files of one member, one at a time.
pub(super) struct ParquetFileWriter {
    schema: SchemaRef,
    properties: WriterProperties,
    open_file: Option<SerializedFileWriter<SharedBuffer>>,
    buffer: SharedBuffer,
}

impl ParquetFileWriter {
    /// `sample_arrays` is empty or has one array per column. Columns with mostly distinct values get no dictionary.
    pub fn new(schema: SchemaRef, uses_dictionaries: bool, sample_arrays: &[ArrayRef]) -> Self {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(uses_dictionaries)
            // Page indexes would stay in memory until the file ends, and grow with its size.
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_write_batch_size(WRITE_BATCH_SIZE);
        for (field, _) in schema.fields().iter().zip(sample_arrays).filter(|(_, array)| has_high_cardinality(array)) {
            properties = properties.set_column_dictionary_enabled(ColumnPath::new(vec![field.name().clone()]), false);
        }
        Self { schema, properties: properties.build(), open_file: None, buffer: SharedBuffer::default() }
    }

    pub fn create_column_writer_factory(&self) -> Result<ArrowRowGroupWriterFactory> {
        Ok(self.start_file(SharedBuffer::default())?.1)
    }

    /// Appends a row group, unless `column_chunks` is empty. If `ends_file`, also finishes the current output.
    pub fn write_row_group(
        &mut self,
        column_chunks: Vec<ArrowColumnChunk>,
        ends_file: bool,
        outputs: &mut dyn MemberOutputs,
    ) -> Result<()> {
        let mut file = match self.open_file.take() {
            Some(file) => file,
            None => self.start_file(self.buffer.clone())?.0,
        };
        if !column_chunks.is_empty() {
            let mut row_group = file.next_row_group().map_err(TableError::from_encoder_error)?;
            for chunk in column_chunks {
                chunk.append_to_row_group(&mut row_group).map_err(TableError::from_encoder_error)?;
                self.buffer.drain_into(outputs)?;
            }
            row_group.close().map_err(TableError::from_encoder_error)?;
        }
        if !ends_file {
            self.open_file = Some(file);
            return Ok(());
        }
        file.close().map_err(TableError::from_encoder_error)?;
        self.buffer.drain_into(outputs)?;
        outputs.finish_output()
    }

    fn start_file(
        &self,
        buffer: SharedBuffer,
    ) -> Result<(SerializedFileWriter<SharedBuffer>, ArrowRowGroupWriterFactory), TableError> {
        let options = ArrowWriterOptions::new().with_properties(self.properties.clone()).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(buffer, self.schema.clone(), options)
            .and_then(ArrowWriter::into_serialized_writer)
            .map_err(TableError::from_encoder_error)
    }
}

/// Returns whether over 90% of the values are distinct. A dictionary would then reach its size limit, and the writer
/// would fall back to plain encoding.
fn has_high_cardinality(array: &ArrayRef) -> bool {
    let data = array.to_data();
    let row_indexes = (0..array.len()).filter(|index| array.is_valid(*index)).take(MAX_CARDINALITY_SAMPLE_LEN);
    let values: Vec<&[u8]> = match (array.as_string_opt::<i32>(), array.data_type().primitive_width()) {
        (Some(strings), _) => row_indexes.map(|index| strings.value(index).as_bytes()).collect(),
        (_, Some(width)) => row_indexes.map(|index| &data.buffers()[0][index * width..][..width]).collect(),
        _ => return false,
    };
    values.len() >= MIN_CARDINALITY_SAMPLE_LEN && values.iter().collect::<HashSet<_>>().len() * 100 > values.len() * 90
}

/// Collects the bytes from `SerializedFileWriter`, which must own a `Send` writer and so cannot borrow the outputs.
#[derive(Clone, Default)]
struct SharedBuffer {
    chunks: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl SharedBuffer {
    fn drain_into(&self, outputs: &mut dyn MemberOutputs) -> Result<()> {
        self.chunks.lock().drain(..).try_for_each(|chunk| outputs.write(&chunk))
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.chunks.lock().push(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
