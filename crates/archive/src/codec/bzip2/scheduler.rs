//! Decodes the block at a given bit offset, and speculatively decodes the following blocks on worker threads.
//!
//! The format does not store a block's compressed length, so the input is split at every occurrence of the block
//! marker. A worker's result is used only if the preceding block ended exactly at that marker. After a misprediction,
//! the block is decoded on the calling thread.

use std::collections::VecDeque;

use s3unpack_core::Result;

use super::block::{BlockDecoder, DecodedBlock, MAX_DECODER_BYTES};
use super::buffer::{MAX_BUFFER_LEN, get_scratch_slice};
use super::error::{BlockError, SymbolError};
use super::window::InputWindow;
use crate::codec::input::CompressedInput;
use crate::codec::resources::{Reservation, Resources};
use crate::pool::OrderedWorkerPool;

/// The maximum number of bytes searched for the next marker. Even a block of random bytes compresses to fewer bytes.
const MAX_MARKER_SEARCH_LEN: usize = 1 << 20;
/// The maximum compressed length of a valid block: 20 bits per symbol, plus the tables.
const MAX_COMPRESSED_BLOCK_LEN: usize = 2_300_000;
/// The additional read-ahead that each job slot permits.
const READ_AHEAD_PER_SLOT: usize = 384 << 10;
/// Worker threads start at a block with this compressed length, or after a block with this `rle_len`. For smaller
/// blocks, the overhead of threads exceeds the speedup.
const MIN_PARALLEL_BLOCK_LEN: usize = 16 << 10;
/// Random data contains one false marker per 35 TB. After this many mispredictions, the remaining blocks are decoded on
/// the calling thread, so that no more work is discarded.
const MAX_MISPREDICTION_COUNT: usize = 8;

/// The memory required to decode on one thread.
const BASE_MEMORY_BYTES: usize = MAX_DECODER_BYTES + MAX_BUFFER_LEN + MAX_COMPRESSED_BLOCK_LEN * 3 / 2 + (128 << 10);
/// The memory of one job slot. The read-ahead counts twice, because the window is copied when it grows.
const SLOT_MEMORY_BYTES: usize = MAX_BUFFER_LEN + READ_AHEAD_PER_SLOT * 2;

struct BlockJob {
    /// Contains the compressed block in its first `input_len` bytes, and receives the decoded block.
    buffer: Vec<u8>,
    input_len: usize,
    /// The bit offset of the block marker in `buffer[0]`.
    start_bit: u32,
}

struct BlockJobResult {
    block: Result<DecodedBlock, BlockError>,
    buffer: Vec<u8>,
}

fn run_block_job(decoder: &mut BlockDecoder, job: BlockJob) -> BlockJobResult {
    let BlockJob { mut buffer, input_len, start_bit } = job;
    let header = decoder.parse_block(&buffer[..input_len], start_bit);
    let block = header.and_then(|header| decoder.reconstruct_block(header, &mut buffer));
    BlockJobResult { block, buffer }
}

/// Assigns blocks to the calling thread or to worker threads, within the memory that it can reserve.
pub struct BlockScheduler<'a> {
    pub window: InputWindow,
    /// The data of the block that [`decode_block`](Self::decode_block) returned last.
    pub block_buffer: Vec<u8>,
    /// The calling thread's decoder. It is empty while `pool` exists, because the pool's first thread uses this
    /// decoder's memory reservation.
    local_decoder: BlockDecoder,
    pool: Option<OrderedWorkerPool<BlockJob, BlockJobResult, BlockDecoder>>,
    /// The marker bit offset of each pending job, in submission order.
    pending_bit_offsets: VecDeque<u64>,
    /// The marker bit offset of the next job to submit, if a marker was found.
    next_job_bit_offset: Option<u64>,
    misprediction_count: usize,
    spare_buffers: Vec<Vec<u8>>,
    resources: &'a dyn Resources,
    /// One reservation per job that may be pending. The reservations are declared last, so that they are dropped after
    /// the memory that they cover.
    slot_reservations: Vec<Reservation>,
    _base_reservation: Reservation,
}

impl<'a> BlockScheduler<'a> {
    /// Creates a scheduler for an input that is at `input_offset`.
    pub fn new(input_offset: u64, resources: &'a dyn Resources) -> Result<Self> {
        Ok(Self {
            window: InputWindow::new(input_offset),
            block_buffer: Vec::new(),
            local_decoder: BlockDecoder::default(),
            pool: None,
            pending_bit_offsets: VecDeque::new(),
            next_job_bit_offset: None,
            misprediction_count: 0,
            spare_buffers: Vec::new(),
            resources,
            slot_reservations: Vec::new(),
            _base_reservation: resources.reserve(BASE_MEMORY_BYTES as u64, "a bzip2 block")?,
        })
    }

    /// Decodes the block whose marker is at `bit_offset` and which follows `previous_block`.
    ///
    /// The outer error is a failure of the worker pool, and the inner error is a defect in the block.
    pub fn decode_block(
        &mut self,
        input: &mut CompressedInput,
        bit_offset: u64,
        previous_block: &DecodedBlock,
    ) -> Result<Result<DecodedBlock, BlockError>> {
        if self.pending_bit_offsets.is_empty() {
            let is_parallel = self.should_start_workers(input, bit_offset, previous_block) || self.pool.is_some();
            self.next_job_bit_offset = is_parallel.then_some(bit_offset);
        }
        self.submit_jobs(input, bit_offset)?;
        if let Some(pool) = &mut self.pool {
            if self.pending_bit_offsets.pop_front() == Some(bit_offset)
                && let Some(BlockJobResult { block: Ok(block), buffer }) = pool.next_result()?
            {
                self.spare_buffers.push(std::mem::replace(&mut self.block_buffer, buffer));
                return Ok(Ok(block));
            }
            self.pool = None;
            self.pending_bit_offsets.clear();
            self.misprediction_count += 1;
        }
        Ok(self.decode_on_calling_thread(input, bit_offset))
    }

    fn should_start_workers(
        &mut self,
        input: &mut CompressedInput,
        bit_offset: u64,
        previous_block: &DecodedBlock,
    ) -> bool {
        if self.resources.thread_count() <= 1 || self.misprediction_count >= MAX_MISPREDICTION_COUNT {
            return false;
        }
        let next_marker = self.window.find_next_marker(input, bit_offset, MAX_MARKER_SEARCH_LEN);
        let block_len = estimate_compressed_len(bit_offset, next_marker).max(previous_block.rle_len);
        next_marker.is_some() && block_len >= MIN_PARALLEL_BLOCK_LEN
    }

    /// Submits a job for each following marker while slots are available. `current_bit_offset` is the marker of the
    /// block that the caller is waiting for.
    fn submit_jobs(&mut self, input: &mut CompressedInput, current_bit_offset: u64) -> Result<()> {
        while let Some(job_bit_offset) = self.next_job_bit_offset
            && let Some(read_ahead_bits) = job_bit_offset.checked_sub(current_bit_offset)
            && self.try_reserve_slots(read_ahead_bits as usize / 8)
        {
            self.next_job_bit_offset = self.window.find_next_marker(input, job_bit_offset, MAX_MARKER_SEARCH_LEN);
            let estimated_len = estimate_compressed_len(job_bit_offset, self.next_job_bit_offset);
            let data = self.window.read_up_to(input, job_bit_offset / 8, estimated_len);
            let mut buffer = self.spare_buffers.pop().unwrap_or_default();
            get_scratch_slice(&mut buffer, data.len()).copy_from_slice(data);
            let pool = self.pool.get_or_insert_with(|| {
                self.local_decoder = BlockDecoder::default();
                OrderedWorkerPool::new("decode", self.resources.thread_count(), run_block_job)
            });
            pool.submit(BlockJob { buffer, input_len: data.len(), start_bit: job_bit_offset as u32 % 8 })?;
            self.pending_bit_offsets.push_back(job_bit_offset);
        }
        Ok(())
    }

    /// Reserves slots until they cover one more job, whose input starts `read_ahead_len` bytes after the current block.
    /// Returns whether that succeeded.
    fn try_reserve_slots(&mut self, read_ahead_len: usize) -> bool {
        let extra_window_len = (read_ahead_len + MAX_MARKER_SEARCH_LEN).saturating_sub(MAX_COMPRESSED_BLOCK_LEN);
        let required_count = extra_window_len.div_ceil(READ_AHEAD_PER_SLOT).max(self.pending_bit_offsets.len() + 1);
        while self.slot_reservations.len() < required_count {
            let Some(reservation) = self.try_reserve_slot() else { return false };
            self.slot_reservations.push(reservation);
        }
        true
    }

    /// Reserves the memory of one more slot. The pool spawns one thread per pending job, so each slot after the first
    /// also covers a thread's decoder, up to the thread limit.
    ///
    /// Having 1.5 times as many slots as threads avoids idle workers while the caller is not reading, and when block
    /// sizes vary.
    fn try_reserve_slot(&self) -> Option<Reservation> {
        let slot_count = self.slot_reservations.len();
        let thread_count = self.resources.thread_count();
        if slot_count > thread_count + thread_count / 2 {
            return None;
        }
        let decoder_bytes = if (1..thread_count).contains(&slot_count) { MAX_DECODER_BYTES } else { 0 };
        self.resources.try_reserve((SLOT_MEMORY_BYTES + decoder_bytes) as u64)
    }

    /// Decodes the block at `bit_offset`. `requested_len` doubles after each attempt that fails with
    /// [`BlockError::Truncated`].
    fn decode_on_calling_thread(
        &mut self,
        input: &mut CompressedInput,
        bit_offset: u64,
    ) -> Result<DecodedBlock, BlockError> {
        let next_marker = self.window.find_next_marker(input, bit_offset, MAX_MARKER_SEARCH_LEN);
        let mut requested_len = estimate_compressed_len(bit_offset, next_marker);
        loop {
            let data = self.window.read_at_least(input, bit_offset / 8, requested_len);
            let data = &data[..data.len().min(MAX_COMPRESSED_BLOCK_LEN)];
            match self.local_decoder.parse_block(data, bit_offset as u32 % 8) {
                Err(BlockError::Truncated) if data.len() == MAX_COMPRESSED_BLOCK_LEN => {
                    return Err(SymbolError::MissingEndOfBlock.into());
                }
                Err(BlockError::Truncated) if data.len() >= requested_len => {
                    requested_len = (data.len() * 2).min(MAX_COMPRESSED_BLOCK_LEN);
                }
                header => return self.local_decoder.reconstruct_block(header?, &mut self.block_buffer),
            }
        }
    }
}

/// Returns the number of bytes that the block at `bit_offset` spans if it ends at `next_marker_bit_offset`.
fn estimate_compressed_len(bit_offset: u64, next_marker_bit_offset: Option<u64>) -> usize {
    next_marker_bit_offset.map_or(MAX_MARKER_SEARCH_LEN, |end| (end.div_ceil(8) - bit_offset / 8) as usize)
}
