//! Splits a stream into blocks of complete records.
//!
//! Block boundaries depend only on the bytes and the options, never on read sizes or the thread count, so every run
//! produces the same split files. Memory for a long record is reserved before the record is buffered.

use std::io::Read;

use memchr::memchr_iter;
use s3unpack_archive::codec::{Reservation, Resources};
use s3unpack_core::{Error, ErrorKind, Result};

use crate::error::TableError;
use crate::memory::{BLOCK_LEN, PendingMemory};
use crate::options::{InputFormat, TableOptions};
use crate::record::block::Block;
use crate::record::framing::Framing;
use crate::record::scanner::RecordScanner;
use crate::record::{detect, encoding};

/// Without a limit, one unmatched quotation mark would make all remaining input one record.
const MAX_RECORD_LEN: usize = 64 << 20;
/// The record length that the base reservation of a conversion covers.
const INITIAL_RECORD_CAPACITY: usize = 2 * BLOCK_LEN;
/// The number of copies of a long record that exist while it is parsed and encoded.
const LONG_RECORD_COPY_COUNT: usize = 4;
const INITIAL_READ_LEN: usize = 16 << 10;

/// Fails if `block`, which is the last of its input, ends inside a quoted field or a JSON value.
pub(crate) fn validate_last_record(block: &Block, framing: Framing) -> Result<()> {
    let record_offset = framing.find_record_boundary(&block.bytes, block.bytes.len()).unwrap_or(0);
    let mut scanner = RecordScanner::new(framing);
    scanner.scan_chunk(&block.bytes[record_offset..]);
    let line = block.get_line_at(record_offset);
    match framing {
        _ if !scanner.is_inside_value() => Ok(()),
        Framing::Csv(_) => Err(TableError::UnclosedQuote { line }.into()),
        _ => Err(TableError::UnclosedJsonValue { line }.into()),
    }
}

/// Reads a stream as a sequence of [`Block`]s.
pub(crate) struct RecordSplitter<'a> {
    pub framing: Framing,
    /// The unmodified bytes of the CSV header.
    pub header: Vec<u8>,
    /// The maximum length of a block that has more than one record.
    pub block_len: usize,
    pub resources: &'a dyn Resources,
    /// The memory that the consumer has not reserved yet. The consumer updates this field.
    pub pending_memory: PendingMemory,
    input: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    read_len: usize,
    is_input_at_eof: bool,
    is_finished: bool,
    /// The line number of the first byte of `buffer`.
    line: u64,
    newline: u8,
    /// The maximum length of the records in one output file.
    max_file_len: u64,
    /// The length of the records in the current output file.
    file_len: u64,
    /// The maximum record length that the current reservations cover.
    record_capacity: usize,
    record_reservations: Vec<Reservation>,
}

impl<'a> RecordSplitter<'a> {
    /// Creates a splitter that treats `input` as opaque bytes, and reads the first block.
    pub fn from_bytes(input: Box<dyn Read + 'a>, resources: &'a dyn Resources) -> Result<Self> {
        let mut splitter = Self {
            framing: Framing::Bytes,
            header: Vec::new(),
            block_len: BLOCK_LEN,
            resources,
            pending_memory: PendingMemory::default(),
            input,
            buffer: Vec::new(),
            read_len: INITIAL_READ_LEN,
            is_input_at_eof: false,
            is_finished: false,
            line: 1,
            newline: b'\n',
            max_file_len: u64::MAX,
            file_len: 0,
            record_capacity: INITIAL_RECORD_CAPACITY,
            record_reservations: Vec::new(),
        };
        splitter.fill_buffer(BLOCK_LEN)?;
        Ok(splitter)
    }

    /// Creates a splitter that decodes `input` to UTF-8 and detects its dialect. Blocks start after the CSV header.
    pub fn from_records(
        input: &'a mut dyn Read,
        format: InputFormat,
        options: &TableOptions,
        resources: &'a dyn Resources,
    ) -> Result<Self> {
        let mut splitter = Self::from_bytes(encoding::decode_to_utf8(input, options.encoding)?, resources)?;
        if format.has_columns() {
            detect::reject_binary_and_markup(&splitter.buffer)?;
        }
        splitter.newline = detect::detect_newline(&splitter.buffer);
        splitter.framing = match format {
            InputFormat::Lines => Framing::Lines { newline: splitter.newline },
            InputFormat::Json if splitter.buffer.trim_ascii_start().starts_with(b"[") => Framing::JsonArray,
            InputFormat::Json => Framing::JsonValues,
            InputFormat::Csv | InputFormat::Tsv => {
                splitter.skip_lines(options.skip_rows)?;
                let sample = splitter.create_block(splitter.buffer.clone(), splitter.is_input_at_eof);
                let (dialect, header_range) = detect::detect_csv_dialect(&sample, format, options)?;
                splitter.header = splitter.take_bytes(header_range.end).split_off(header_range.start);
                splitter.fill_buffer(BLOCK_LEN)?;
                Framing::Csv(dialect)
            }
        };
        Ok(splitter)
    }

    /// Limits each output file to `split_size` bytes, including its header or closing bracket. A longer record is
    /// written as a separate file.
    pub fn set_split_size(&mut self, split_size: Option<u64>) {
        let overhead_len = self.header.len() + usize::from(self.framing == Framing::JsonArray);
        self.max_file_len = split_size.map_or(u64::MAX, |size| size.saturating_sub(overhead_len as u64).max(1));
    }

    /// Returns the length of the remaining input if all of it is buffered.
    pub fn remaining_len(&self) -> Option<usize> {
        self.is_input_at_eof.then_some(self.buffer.len())
    }

    /// Returns a copy of about `BLOCK_LEN` bytes of records, without consuming them.
    #[cfg(feature = "tables")]
    pub fn copy_sample(&mut self) -> Result<Block> {
        let sample_len = self.find_block_len(BLOCK_LEN)?;
        let is_last = self.remaining_len() == Some(sample_len);
        Ok(self.create_block(self.buffer[..sample_len].to_vec(), is_last))
    }

    /// Reserves `bytes` for the consumer. If that fails because of a long record that is already buffered, the error's
    /// `--memory` hint also covers `pending_memory`.
    #[cfg(feature = "tables")]
    pub fn reserve_memory(&self, bytes: u64) -> Result<Reservation> {
        self.resources.reserve(bytes, "the conversion").map_err(|error| {
            if error.kind() != ErrorKind::Limit || self.record_reservations.is_empty() {
                return error;
            }
            self.request_total_memory(0, self.remaining_len()).unwrap_or(error)
        })
    }

    /// Returns the next block, or `None` after the last. Empty input yields one empty block.
    pub fn next_block(&mut self) -> Result<Option<Block>> {
        if self.is_finished {
            return Ok(None);
        }
        let remaining_file_len = self.max_file_len - self.file_len;
        let mut block_len = self.find_block_len(remaining_file_len.min(self.block_len as u64) as usize)?;
        // If the next record does not fit in the current file, an empty block ends that file.
        let overflows_file = block_len as u64 > remaining_file_len && self.file_len > 0;
        if overflows_file {
            block_len = 0;
        }
        self.is_finished = self.remaining_len() == Some(block_len);
        let mut block = self.create_block(Vec::new(), self.is_finished);
        block.bytes = self.take_bytes(block_len);
        block.ends_file |= overflows_file || block_len as u64 >= remaining_file_len;
        self.file_len = if block.ends_file { 0 } else { self.file_len + block_len as u64 };
        Ok(Some(block))
    }

    fn create_block(&self, bytes: Vec<u8>, is_last: bool) -> Block {
        let starts_file = self.file_len == 0;
        Block { bytes, first_line: self.line, newline: self.newline, starts_file, ends_file: is_last, is_last }
    }

    /// Returns the length of the records that fit in `limit` bytes, or of the first record if it is longer.
    fn find_block_len(&mut self, limit: usize) -> Result<usize> {
        self.fill_buffer(limit)?;
        if self.buffer.len() <= limit {
            return Ok(self.buffer.len());
        }
        loop {
            match self.framing.find_record_boundary(&self.buffer, limit) {
                Some(block_len) => {
                    // Reading past the boundary determines whether this block is the last.
                    self.fill_buffer(block_len)?;
                    return Ok(block_len);
                }
                None if self.is_input_at_eof => return Ok(self.buffer.len()),
                None => self.grow_buffer()?,
            }
        }
    }

    /// Reads up to 50% more input, because the buffer contains only part of one record.
    fn grow_buffer(&mut self) -> Result<()> {
        let buffered_len = self.buffer.len();
        if buffered_len > MAX_RECORD_LEN {
            return Err(TableError::RecordTooLong { line: self.line, max_len: MAX_RECORD_LEN }.into());
        }
        let capacity = round_up_record_capacity(buffered_len);
        if capacity > self.record_capacity {
            match self.resources.reserve(self.get_added_record_memory(capacity), &self.describe_record()) {
                Ok(reservation) => self.record_reservations.push(reservation),
                Err(error) if error.kind() == ErrorKind::Limit => {
                    return Err(self.create_record_memory_error()?.unwrap_or(error));
                }
                Err(error) => return Err(error),
            }
            self.record_capacity = capacity;
        }
        self.fill_buffer((buffered_len + buffered_len / 2).min(capacity))
    }

    /// Measures the record that exceeds the memory budget, and returns an error whose `--memory` hint covers the entire
    /// record. This discards input, so the splitter is unusable afterwards.
    fn create_record_memory_error(&mut self) -> Result<Option<Error>> {
        let mut scanner = RecordScanner::new(self.framing);
        let mut total_len = 0;
        // A run with enough memory may buffer up to the record's capacity, so check whether the input ends before that.
        loop {
            scanner.scan_chunk(&self.buffer);
            total_len += self.buffer.len();
            self.buffer = Vec::new();
            if scanner.record_len() > MAX_RECORD_LEN {
                return Err(TableError::RecordTooLong { line: self.line, max_len: MAX_RECORD_LEN }.into());
            }
            let capacity = round_up_record_capacity(scanner.record_len());
            if self.is_input_at_eof || (scanner.is_complete() && total_len > capacity + 1) {
                let remaining_len = self.is_input_at_eof.then_some(total_len);
                return Ok(self.request_total_memory(self.get_added_record_memory(capacity), remaining_len));
            }
            self.fill_buffer(BLOCK_LEN)?;
        }
    }

    /// Requests `record_bytes` and `pending_memory` in one reservation, and returns the error of that request.
    fn request_total_memory(&self, record_bytes: u64, remaining_len: Option<usize>) -> Option<Error> {
        let PendingMemory { fixed_bytes, bytes_per_buffered_byte } = self.pending_memory;
        let total_bytes = record_bytes + fixed_bytes + bytes_per_buffered_byte * remaining_len.unwrap_or(0) as u64;
        self.resources.reserve(total_bytes, &self.describe_record()).err()
    }

    /// Returns the memory that raising `record_capacity` to `capacity` requires.
    fn get_added_record_memory(&self, capacity: usize) -> u64 {
        (capacity.saturating_sub(self.record_capacity) * LONG_RECORD_COPY_COUNT) as u64
    }

    fn describe_record(&self) -> String {
        format!("the record at line {}", self.line)
    }

    /// Reads until the buffer is longer than `len` or the input ends.
    fn fill_buffer(&mut self, len: usize) -> Result<()> {
        while !self.is_input_at_eof && self.buffer.len() <= len {
            // Decoders are fastest with long reads, but zeroing a long buffer is wasted on the many short members.
            // `read_len` therefore grows only after a read has filled it.
            let start = self.buffer.len();
            let missing_len = len + 1 - start;
            self.buffer.reserve_exact(missing_len);
            self.buffer.resize(start + self.read_len.min(missing_len), 0);
            let read_len = self.input.read(&mut self.buffer[start..])?;
            self.buffer.truncate(start + read_len);
            self.is_input_at_eof = read_len == 0;
            if read_len == self.read_len {
                self.read_len = (4 * read_len).min(BLOCK_LEN);
            }
        }
        Ok(())
    }

    /// Removes and returns the first `len` bytes of the buffer.
    fn take_bytes(&mut self, len: usize) -> Vec<u8> {
        let remaining_bytes = self.buffer.split_off(len);
        self.line += memchr_iter(self.newline, &self.buffer).count() as u64;
        std::mem::replace(&mut self.buffer, remaining_bytes)
    }

    fn skip_lines(&mut self, line_count: u64) -> Result<()> {
        while self.line <= line_count && !self.buffer.is_empty() {
            let last_newline = memchr_iter(self.newline, &self.buffer).nth((line_count - self.line) as usize);
            self.take_bytes(last_newline.map_or(self.buffer.len(), |offset| offset + 1));
            self.fill_buffer(BLOCK_LEN)?;
        }
        Ok(())
    }
}

/// Returns the smallest capacity of at least `record_len`, from a fixed sequence that grows by 50% per step. Because
/// the sequence is fixed, the memory for a record can be computed from its length alone.
fn round_up_record_capacity(record_len: usize) -> usize {
    let mut capacity = INITIAL_RECORD_CAPACITY;
    while capacity < record_len {
        capacity += capacity / 2;
    }
    capacity.min(MAX_RECORD_LEN)
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    /// A budget that never releases reservations. `required_bytes` is the total that the last rejected request needed.
    #[derive(Default)]
    struct FixedBudget {
        limit: u64,
        reserved_bytes: AtomicU64,
        required_bytes: AtomicU64,
    }

    impl Resources for FixedBudget {
        fn thread_count(&self) -> usize {
            1
        }

        fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
            let total_bytes = self.reserved_bytes.load(Ordering::Relaxed) + bytes;
            if total_bytes > self.limit {
                self.required_bytes.store(total_bytes, Ordering::Relaxed);
                return Err(Error::new(ErrorKind::Limit, purpose));
            }
            self.reserved_bytes.store(total_bytes, Ordering::Relaxed);
            Ok(Box::new(()))
        }

        fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
            self.reserve(bytes, "test").ok()
        }
    }

    /// Splits a short line, a line of `line_len` bytes and another short line.
    fn split_long_line(line_len: usize, budget: &FixedBudget) -> Result<()> {
        let mut input = b"a\n".chain(io::repeat(b'x').take(line_len as u64 - 1)).chain(&b"\nb\n"[..]);
        let options = TableOptions::default();
        let mut splitter = RecordSplitter::from_records(&mut input, InputFormat::Lines, &options, budget)?;
        while splitter.next_block()?.is_some() {}
        Ok(())
    }

    #[test]
    fn rejected_request_covers_the_entire_record() {
        for line_len in [3 * BLOCK_LEN, 3 * BLOCK_LEN + 2, 7 * BLOCK_LEN] {
            let small_budget = FixedBudget::default();
            assert_eq!(split_long_line(line_len, &small_budget).unwrap_err().kind(), ErrorKind::Limit);
            let limit = small_budget.required_bytes.into_inner();
            let hinted_budget = FixedBudget { limit, ..FixedBudget::default() };
            assert_eq!(split_long_line(line_len, &hinted_budget), Ok(()), "{line_len} bytes");
            assert_eq!(hinted_budget.reserved_bytes.into_inner(), limit, "{line_len} bytes");
        }
    }

    #[test]
    fn record_over_the_maximum_length_is_reported_instead_of_the_memory_budget() {
        let error = split_long_line(MAX_RECORD_LEN + BLOCK_LEN, &FixedBudget::default()).unwrap_err();
        assert!(matches!(error.find_source(), Some(TableError::RecordTooLong { line: 2, .. })), "{error}");
    }
}
