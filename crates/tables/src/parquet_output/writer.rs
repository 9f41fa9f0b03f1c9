//! Makes one attempt to write a table as Parquet files.
//!
//! A file is finished only when its schema is known to be final: in the last block of the stream, or in an attempt that
//! starts with the schema of the entire stream. A member with several split files therefore always requires two
//! attempts.

use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::{Fields, Schema};
use parquet::arrow::arrow_writer::ArrowColumnChunk;
use s3unpack_archive::codec::Reservation;
use s3unpack_core::Result;
use s3unpack_engine::sink::MemberOutputs;

use crate::memory::table::{
    DICTIONARY_COLUMN_MEMORY, MAX_DICTIONARY_COLUMN_COUNT, MAX_ROW_GROUP_INCREMENTS, PLAIN_COLUMN_MEMORY,
    ROW_GROUP_INCREMENT,
};
use crate::parquet_output::file::ParquetFileWriter;
use crate::parquet_output::row_group::RowGroupEncoder;
use crate::reader::TableReader;
use crate::reader::parsed::{ColumnSelection, ParsedBlock};
use crate::reader::tracker::SchemaTracker;
use crate::record::block::Block;
use crate::record::splitter::RecordSplitter;
use crate::schema::InferredSchema;
use crate::schema::column::{TypeOrigin, build_arrow_schema, count_leaf_columns};
use crate::schema::planner::ColumnPlanner;

/// The catalog table that the files are added to. `outputs` supplies the cancellation and receives warnings.
pub(super) trait SchemaRegistry {
    /// Returns the table's columns, whose types the files must use. The result is empty if the table does not exist.
    fn get_fields(&self, outputs: &dyn MemberOutputs) -> Result<Fields>;

    /// Adds the columns of `schema` to the table, before any file is finished. Returns `false` if another writer has
    /// added a column with a conflicting type since [`Self::get_fields`].
    fn register_schema(&self, schema: &Schema, outputs: &dyn MemberOutputs) -> Result<bool>;
}

/// The result of one attempt.
pub(super) enum WriteOutcome {
    /// Every row is in a finished file.
    Complete,
    /// No file is needed: the stream has no columns, or has no rows to add to a catalog table.
    Empty,
    /// No file was finished. The stream must be read again with this schema.
    Deferred(InferredSchema),
}

struct EncodeJob {
    block_index: u64,
    ends_row_group: bool,
    block: Block,
}

struct EncodedBlock {
    parsed_block: ParsedBlock,
    /// The columns of the row group that this block ends, or empty if it does not end one.
    column_chunks: Vec<ArrowColumnChunk>,
    ends_file: bool,
    is_last: bool,
}

/// Writes the rows of `reader` to `outputs`. `known_schema` is the [`WriteOutcome::Deferred`] of an earlier attempt.
pub(super) fn write_parquet(
    mut reader: TableReader<'_>,
    known_schema: Option<&InferredSchema>,
    split_size: Option<u64>,
    registry: Option<&dyn SchemaRegistry>,
    outputs: &mut dyn MemberOutputs,
) -> Result<WriteOutcome> {
    let table_fields = registry.map(|registry| registry.get_fields(outputs)).transpose()?;
    let planner = ColumnPlanner::new(reader.parser.options, table_fields)?;
    let mut tracker = SchemaTracker::new(planner, known_schema.unwrap_or(reader.sample_schema()))?;
    let columns = tracker.columns.clone();
    if columns.is_empty() {
        let full_schema = reader.infer_schema()?;
        let has_columns = !tracker.planner.plan_columns(&full_schema)?.is_empty();
        return Ok(if has_columns { WriteOutcome::Deferred(full_schema) } else { WriteOutcome::Empty });
    }

    let leaf_count = count_leaf_columns(&columns);
    let uses_dictionaries = leaf_count <= MAX_DICTIONARY_COLUMN_COUNT;
    let column_memory = if uses_dictionaries { DICTIONARY_COLUMN_MEMORY } else { PLAIN_COLUMN_MEMORY };
    let remaining_len = reader.splitter.remaining_len();
    let row_group_memory = remaining_len.unwrap_or(ROW_GROUP_INCREMENT) + leaf_count * column_memory;
    let workers = reader.reserve_workers(&columns, row_group_memory)?;
    let TableReader { mut splitter, parser, .. } = reader;
    let added_increments = reserve_row_group_increments(&mut splitter);
    let max_row_group_len = ROW_GROUP_INCREMENT * (1 + added_increments.len());

    let all_columns = ColumnSelection::with_all_stats(&columns);
    let sample_arrays = if uses_dictionaries && remaining_len.is_none() {
        parser.parse_block(&mut splitter.copy_sample()?, all_columns)?.arrays.unwrap_or_default()
    } else {
        Vec::new()
    };
    let arrow_schema = build_arrow_schema(&columns);
    let mut file_writer = ParquetFileWriter::new(arrow_schema.clone(), uses_dictionaries, &sample_arrays);
    drop(sample_arrays);
    let encoder = RowGroupEncoder::new(&columns, file_writer.create_column_writer_factory()?);
    splitter.set_split_size(split_size);

    let mut block_count = 0;
    let mut row_group_len = 0;
    let next_job = || {
        let Some(block) = splitter.next_block()? else { return Ok(None) };
        row_group_len += block.bytes.len();
        let ends_row_group = block.ends_file || row_group_len >= max_row_group_len;
        if ends_row_group {
            row_group_len = 0;
        }
        block_count += 1;
        Ok(Some(EncodeJob { block_index: block_count - 1, ends_row_group, block }))
    };

    // After the attempt is abandoned, columns with fixed types are still converted. A mismatch then fails the member
    // now, instead of in the second attempt after its schema is registered.
    let fixed_columns: Vec<_> =
        columns.iter().filter(|column| column.origin != TypeOrigin::Inferred).cloned().collect();
    let is_abandoned = AtomicBool::new(false);
    let encode_block = |EncodeJob { block_index, ends_row_group, mut block }| {
        let mut cursor = encoder.start_block(block_index);
        let skips_encoding = is_abandoned.load(Ordering::Relaxed);
        let selection = if skips_encoding { ColumnSelection::with_all_stats(&fixed_columns) } else { all_columns };
        let mut parsed_block = parser.parse_block(&mut block, selection)?;
        let column_chunks = match parsed_block.arrays.as_mut().filter(|_| !skips_encoding) {
            Some(arrays) => cursor.encode_arrays(std::mem::take(arrays), ends_row_group)?,
            None => Vec::new(),
        };
        Ok(EncodedBlock { parsed_block, column_chunks, ends_file: block.ends_file, is_last: block.is_last })
    };

    let mut row_count = 0;
    let mut is_schema_accepted = false;
    let write_block = |EncodedBlock { parsed_block, column_chunks, ends_file, is_last }| {
        row_count += parsed_block.row_count;
        tracker.merge_block(&parsed_block)?;
        let mut can_continue = !tracker.is_widened && !is_abandoned.load(Ordering::Relaxed);
        if can_continue && ends_file && !is_schema_accepted {
            let is_schema_final = is_last || known_schema.is_some();
            is_schema_accepted = match registry {
                _ if !is_schema_final => false,
                Some(_) if is_last && row_count == 0 => false,
                Some(registry) => registry.register_schema(&arrow_schema, outputs)?,
                None => true,
            };
            can_continue = is_schema_accepted;
        }
        is_abandoned.store(!can_continue, Ordering::Relaxed);
        if can_continue { file_writer.write_row_group(column_chunks, ends_file, outputs) } else { Ok(()) }
    };

    workers.map_ordered(next_job, encode_block, write_block)?;
    Ok(if !is_abandoned.into_inner() {
        WriteOutcome::Complete
    } else if registry.is_some() && row_count == 0 {
        WriteOutcome::Empty
    } else {
        WriteOutcome::Deferred(tracker.schema)
    })
}

/// Reserves as many additional row group increments as are free, unless the entire input is already buffered.
fn reserve_row_group_increments(splitter: &mut RecordSplitter<'_>) -> Vec<Reservation> {
    let max_count = if splitter.remaining_len().is_some() { 0 } else { MAX_ROW_GROUP_INCREMENTS - 1 };
    let reservations: Vec<_> =
        (0..max_count).map_while(|_| splitter.resources.try_reserve(ROW_GROUP_INCREMENT as u64)).collect();
    splitter.pending_memory.fixed_bytes += ((max_count - reservations.len()) * ROW_GROUP_INCREMENT) as u64;
    reservations
}
