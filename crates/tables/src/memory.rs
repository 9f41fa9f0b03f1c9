//! The sizes that determine how much memory a conversion reserves.

/// The length of a block, and of the sample that is analyzed before the first block.
pub(crate) const BLOCK_LEN: usize = 1 << 20;
/// The blocks in flight per worker thread: enough to saturate the worker while the calling thread reads or writes.
pub(crate) const BLOCKS_PER_THREAD: usize = 3;

/// Memory that the consumer of a record splitter has not reserved yet, but would reserve under a larger budget.
///
/// The `--memory` hint for a long record includes this amount. Otherwise a run with the hinted budget would reserve the
/// added memory for worker threads or row groups, and fail on the same record.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PendingMemory {
    pub fixed_bytes: u64,
    /// The bytes needed per buffered byte, if the splitter's buffer contains all remaining input.
    pub bytes_per_buffered_byte: u64,
}

/// The sizes for parsing into Arrow arrays and for encoding Parquet.
#[cfg(feature = "tables")]
pub(crate) mod table {
    use super::{BLOCK_LEN, BLOCKS_PER_THREAD, PendingMemory};

    /// Small enough that a block's text, field offsets and arrays stay in one core's cache.
    pub const TABLE_BLOCK_LEN: usize = BLOCK_LEN / 2;
    /// The memory that parsing uses per input byte, if all fields are very short.
    pub const PARSE_FACTOR: usize = 12;
    pub const PARSER_THREAD_MEMORY: usize = (PARSE_FACTOR + BLOCKS_PER_THREAD) * TABLE_BLOCK_LEN;
    /// Every column uses memory in every row group, regardless of its value count.
    pub const MAX_COLUMN_COUNT: usize = 5000;

    /// An encoded row group stays in memory until it is complete. A row group contains one increment of input text, and
    /// up to `MAX_ROW_GROUP_INCREMENTS` if memory is available.
    pub const ROW_GROUP_INCREMENT: usize = 8 << 20;
    pub const MAX_ROW_GROUP_INCREMENTS: usize = 4;
    /// The hash tables and buffers of one column writer, with and without dictionary encoding.
    pub const DICTIONARY_COLUMN_MEMORY: usize = 128 << 10;
    pub const PLAIN_COLUMN_MEMORY: usize = 16 << 10;
    /// A table with more leaf columns is written without dictionary encoding.
    pub const MAX_DICTIONARY_COLUMN_COUNT: usize = 200;

    /// Returns an upper bound of the memory that parsing and encoding reserve, for use before the columns are known.
    pub fn estimate_max_table_memory(thread_count: usize) -> PendingMemory {
        let parser_bytes = PARSE_FACTOR * TABLE_BLOCK_LEN + thread_count * PARSER_THREAD_MEMORY;
        let row_group_bytes = MAX_ROW_GROUP_INCREMENTS * ROW_GROUP_INCREMENT;
        let column_bytes =
            (MAX_COLUMN_COUNT * PLAIN_COLUMN_MEMORY).max(MAX_DICTIONARY_COLUMN_COUNT * DICTIONARY_COLUMN_MEMORY);
        PendingMemory {
            fixed_bytes: (parser_bytes + row_group_bytes + column_bytes) as u64,
            // The `+ 1` accounts for the encoded row group.
            bytes_per_buffered_byte: PARSE_FACTOR as u64 + 1,
        }
    }
}
