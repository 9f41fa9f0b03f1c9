//! Encodes the blocks of one row group in parallel.
//!
//! Each column has one writer, which must receive the blocks in order. A worker thread encodes its block column by
//! column, and waits at each column until the previous block has been processed for that column. Threads therefore
//! encode different columns concurrently, and row groups can be large while blocks stay small. This cannot deadlock,
//! because blocks start in order and every started block advances the `next_block_index` of every column, even if the
//! block fails.

use arrow::array::ArrayRef;
use parking_lot::{Condvar, Mutex};
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::errors::ParquetError;

use crate::error::TableError;
use crate::schema::column::PlannedColumn;

/// The column writers of the open row group.
pub(super) struct RowGroupEncoder<'a> {
    columns: &'a [PlannedColumn],
    writer_factory: ArrowRowGroupWriterFactory,
    slots: Vec<ColumnSlot>,
}

#[derive(Default)]
struct ColumnSlot {
    state: Mutex<ColumnState>,
    block_processed: Condvar,
}

#[derive(Default)]
struct ColumnState {
    next_block_index: u64,
    /// One writer per leaf column. Empty between row groups.
    writers: Vec<ArrowColumnWriter>,
}

impl<'a> RowGroupEncoder<'a> {
    pub fn new(columns: &'a [PlannedColumn], writer_factory: ArrowRowGroupWriterFactory) -> Self {
        Self { columns, writer_factory, slots: columns.iter().map(|_| ColumnSlot::default()).collect() }
    }

    /// Returns the cursor for block `block_index`. Call this for every block, before any step that can fail.
    pub fn start_block(&self, block_index: u64) -> BlockCursor<'_> {
        BlockCursor { encoder: self, block_index, column_index: 0 }
    }
}

/// The position of one block in the sequence of columns. Dropping it skips the remaining columns, so that later blocks
/// never wait for a block that failed.
pub(super) struct BlockCursor<'a> {
    encoder: &'a RowGroupEncoder<'a>,
    block_index: u64,
    column_index: usize,
}

impl BlockCursor<'_> {
    /// Appends one array to each column. If `ends_row_group`, also closes the columns and returns their chunks.
    pub fn encode_arrays(
        &mut self,
        arrays: Vec<ArrayRef>,
        ends_row_group: bool,
    ) -> Result<Vec<ArrowColumnChunk>, TableError> {
        self.write_columns(arrays, ends_row_group).map_err(TableError::from_encoder_error)
    }

    fn write_columns(
        &mut self,
        arrays: Vec<ArrayRef>,
        ends_row_group: bool,
    ) -> Result<Vec<ArrowColumnChunk>, ParquetError> {
        let RowGroupEncoder { columns, writer_factory, .. } = self.encoder;
        let mut column_chunks = Vec::new();
        // The first non-empty block of a row group creates the writers of all columns, and stores each column's writers
        // when it reaches that column.
        let mut new_writers = None;
        for (column, array) in columns.iter().zip(arrays) {
            let leaves = compute_leaves(&column.field, &array)?;
            let finished_writers = self.with_next_column(|writers| {
                if writers.is_empty() && !array.is_empty() {
                    let new_writers = match &mut new_writers {
                        Some(new_writers) => new_writers,
                        None => new_writers.insert(writer_factory.create_column_writers(0)?.into_iter()),
                    };
                    writers.extend(new_writers.take(leaves.len()));
                }
                writers.iter_mut().zip(&leaves).try_for_each(|(writer, leaf)| writer.write(leaf))?;
                Ok::<_, ParquetError>(if ends_row_group { std::mem::take(writers) } else { Vec::new() })
            })?;
            for writer in finished_writers {
                column_chunks.push(writer.close()?);
            }
        }
        Ok(column_chunks)
    }

    /// Waits until the column at `column_index` has processed the previous block, then calls `operation` with that
    /// column's writers.
    fn with_next_column<T>(&mut self, operation: impl FnOnce(&mut Vec<ArrowColumnWriter>) -> T) -> T {
        let slot = &self.encoder.slots[self.column_index];
        let mut state = slot.state.lock();
        slot.block_processed.wait_while(&mut state, |state| state.next_block_index != self.block_index);
        // Incrementing `next_block_index` first prevents a deadlock of later blocks if `operation` panics.
        state.next_block_index += 1;
        self.column_index += 1;
        slot.block_processed.notify_all();
        operation(&mut state.writers)
    }
}

impl Drop for BlockCursor<'_> {
    fn drop(&mut self) {
        while self.column_index < self.encoder.slots.len() {
            self.with_next_column(|_| ());
        }
    }
}
