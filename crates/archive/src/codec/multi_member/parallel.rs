//! Decodes chunks of consecutive members on worker threads.
//!
//! The input is split into chunks at occurrences of the magic number. A split is speculative, but if a chunk starts at
//! a member boundary and decodes up to its last byte, the next chunk also starts at a member boundary. Input that a
//! worker cannot decode (after a false magic number, a full output buffer or corrupt data) is pushed back and decoded
//! on the calling thread. Only that thread reports errors in the data.

use memchr::memmem;
use s3unpack_core::Result;

use crate::codec::input::CompressedInput;
use crate::codec::member_decoder::{MemberDecoder, seek_next_member};
use crate::codec::memory::DecoderMemory;
use crate::codec::output::{OutputBuffer, ResumePointRequest};
use crate::codec::resources::Reservation;
use crate::pool::OrderedWorkerPool;

/// The target output length of a chunk of small members. Parallel decoding starts only after this much output.
const TARGET_CHUNK_OUTPUT_LEN: u64 = 1 << 20;
/// The maximum member length for parallel decoding. A worker cannot be interrupted, so a larger member would delay
/// cancellation by seconds.
const MAX_PARALLEL_MEMBER_LEN: u64 = 128 << 20;

/// The total and maximum sizes of the members that were decoded sequentially.
#[derive(Default)]
pub(super) struct MemberSizeStats {
    total_input_len: u64,
    total_output_len: u64,
    max_input_len: u64,
    max_output_len: u64,
}

impl MemberSizeStats {
    pub fn record_member(&mut self, input_len: u64, output_len: u64) {
        self.total_input_len += input_len;
        self.total_output_len += output_len;
        self.max_input_len = self.max_input_len.max(input_len);
        self.max_output_len = self.max_output_len.max(output_len);
    }

    /// Returns the input length that is expected to produce [`TARGET_CHUNK_OUTPUT_LEN`] bytes.
    pub fn estimate_chunk_input_len(&self) -> u64 {
        let output_len = self.total_output_len.max(self.total_input_len).max(1);
        (TARGET_CHUNK_OUTPUT_LEN as f64 * self.total_input_len as f64 / output_len as f64).ceil() as u64
    }
}

/// One job of a worker: the compressed bytes of consecutive members, and the buffer for their output.
struct MemberChunk {
    input_offset: u64,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The memory that the worker's decoder may use.
    memory_limit_bytes: u64,
    /// The lengths of the prefixes of `input` and `output` that belong to members whose checksums were verified.
    verified_input_len: usize,
    verified_output_len: usize,
}

/// Decodes members on worker threads, from the current input offset until a worker fails or the input ends.
pub(super) struct ParallelDecoder<M> {
    pool: OrderedWorkerPool<MemberChunk, MemberChunk, M>,
    max_pending_chunk_count: usize,
    min_chunk_input_len: usize,
    max_chunk_input_len: usize,
    max_chunk_output_len: usize,
    worker_memory_bytes: u64,
    /// The chunk whose output is being copied to the caller, and the number of bytes copied so far.
    current_chunk: Option<(MemberChunk, usize)>,
    /// Input that was read but does not end at a member boundary. Once it is set, no more chunks are submitted.
    unsubmitted_input: Option<Vec<u8>>,
    /// Index 0 covers the input buffers, and index 1 the output buffers and the workers' decoders. This field is
    /// declared after `pool`, so it is dropped after the workers have exited.
    reservations: Vec<Reservation>,
}

impl<M: MemberDecoder> ParallelDecoder<M> {
    /// Returns `None` if the members in `size_stats` are too few or too large, or if threads or memory are unavailable.
    pub fn try_new(size_stats: &MemberSizeStats, memory: &DecoderMemory) -> Option<Self> {
        let max_member_len = size_stats.max_output_len.max(size_stats.max_input_len);
        if size_stats.total_output_len < TARGET_CHUNK_OUTPUT_LEN || max_member_len > MAX_PARALLEL_MEMBER_LEN {
            return None;
        }
        let min_chunk_input_len = size_stats.estimate_chunk_input_len();
        let max_chunk_input_len = min_chunk_input_len + 2 * size_stats.max_input_len + (64 << 10);
        let max_chunk_output_len = 3 * TARGET_CHUNK_OUTPUT_LEN + 3 * size_stats.max_output_len / 2;
        // In addition to one chunk per thread, one chunk is being copied to the caller, and one chunk is queued so that
        // no worker is idle.
        let compute_chunk_count = |thread_count| thread_count + 2;
        let (thread_count, reservations) = memory.try_reserve_for_threads(|thread_count| {
            let chunk_count = compute_chunk_count(thread_count);
            let decoder_bytes = thread_count * memory.limit_bytes();
            [chunk_count * max_chunk_input_len, chunk_count * max_chunk_output_len + decoder_bytes]
        })?;
        Some(Self {
            pool: OrderedWorkerPool::new("decode", thread_count, decode_chunk::<M>),
            max_pending_chunk_count: compute_chunk_count(thread_count as u64) as usize,
            min_chunk_input_len: min_chunk_input_len as usize,
            max_chunk_input_len: max_chunk_input_len as usize,
            max_chunk_output_len: max_chunk_output_len as usize,
            worker_memory_bytes: memory.limit_bytes(),
            current_chunk: None,
            unsubmitted_input: None,
            reservations,
        })
    }

    /// Copies verified output to `output`, or waits for the next chunk. Returns `true` when parallel decoding cannot
    /// continue; the caller must then call [`unread_remaining_input`](Self::unread_remaining_input).
    pub fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        match &mut self.current_chunk {
            Some((chunk, copied_len)) if *copied_len < chunk.verified_output_len => {
                *copied_len += output.write_bytes(&chunk.output[*copied_len..chunk.verified_output_len]);
                return Ok(false);
            }
            Some((chunk, _)) if chunk.verified_input_len < chunk.input.len() => return Ok(true),
            _ => {}
        }
        let mut reusable_chunk = self.current_chunk.take().map(|(chunk, _)| chunk);
        while self.unsubmitted_input.is_none() && self.pool.pending_count() < self.max_pending_chunk_count {
            self.submit_chunk(input, reusable_chunk.take())?;
        }
        let Some(chunk) = self.pool.next_result()? else { return Ok(true) };
        output.record_stateless_point(chunk.input_offset);
        self.current_chunk = Some((chunk, 0));
        Ok(false)
    }

    /// Pushes back to `input` all bytes whose output was not returned. The returned reservation covers those bytes.
    pub fn unread_remaining_input(mut self, input: &mut CompressedInput) -> Result<Reservation> {
        let mut remaining_input = match self.current_chunk.take() {
            Some((mut chunk, _)) => chunk.input.split_off(chunk.verified_input_len),
            None => Vec::new(),
        };
        while let Some(chunk) = self.pool.next_result()? {
            // `chunk.output` is freed before `remaining_input` grows, to limit peak memory.
            drop(chunk.output);
            remaining_input.extend_from_slice(&chunk.input);
        }
        remaining_input.extend(self.unsubmitted_input.take().unwrap_or_default());
        input.unread_bytes(remaining_input);
        Ok(self.reservations.swap_remove(0))
    }

    /// Reads the next chunk into the buffers of `reusable_chunk`, or into new buffers, and submits the chunk to `pool`.
    fn submit_chunk(&mut self, input: &mut CompressedInput, reusable_chunk: Option<MemberChunk>) -> Result<()> {
        let (mut chunk_input, reusable_output) = match reusable_chunk {
            Some(chunk) => (chunk.input, Some(chunk.output)),
            None => (Vec::with_capacity(self.max_chunk_input_len), None),
        };
        chunk_input.clear();
        let input_offset = input.offset();
        if !self.read_chunk_input(input, &mut chunk_input) {
            self.unsubmitted_input = Some(chunk_input);
            return Ok(());
        }
        self.pool.submit(MemberChunk {
            input_offset,
            input: chunk_input,
            output: reusable_output.unwrap_or_else(|| vec![0; self.max_chunk_output_len]),
            memory_limit_bytes: self.worker_memory_bytes,
            verified_input_len: 0,
            verified_output_len: 0,
        })
    }

    /// Moves bytes from `input` to `chunk_input`. Returns whether they end at a probable member boundary.
    fn read_chunk_input(&self, input: &mut CompressedInput, chunk_input: &mut Vec<u8>) -> bool {
        // A read error is ignored here: `input` returns it again after the preceding output has been returned.
        while chunk_input.len() < self.max_chunk_input_len
            && let Ok(data) = input.fill_buf()
        {
            if data.is_empty() {
                return !chunk_input.is_empty();
            }
            let data = &data[..data.len().min(self.max_chunk_input_len - chunk_input.len())];
            let search_start = self.min_chunk_input_len.saturating_sub(chunk_input.len()).min(data.len());
            let boundary = memmem::find_iter(&data[search_start..], M::MAGIC)
                .map(|index| search_start + index)
                .find(|index| M::is_plausible_header(&data[*index..]));
            let copied_len = boundary.unwrap_or(data.len());
            chunk_input.extend_from_slice(&data[..copied_len]);
            input.consume(copied_len);
            if boundary.is_some() {
                return true;
            }
        }
        false
    }
}

/// Decodes the members of `chunk` until a member fails or exceeds `chunk.output`, and sets the chunk's verified
/// lengths.
fn decode_chunk<M: MemberDecoder>(decoder: &mut M, mut chunk: MemberChunk) -> MemberChunk {
    let mut input = CompressedInput::new(&chunk.input[..], chunk.input_offset, M::FORMAT_NAME);
    let mut output = OutputBuffer::new(&mut chunk.output, 0, ResumePointRequest::Inactive);
    let mut memory = DecoderMemory::with_fixed_limit(chunk.memory_limit_bytes);
    while let Ok(has_member) = seek_next_member::<M>(&mut input) {
        chunk.verified_input_len = (input.offset() - chunk.input_offset) as usize;
        chunk.verified_output_len = output.filled().len();
        if !has_member || !decode_member(decoder, &mut input, &mut output, &mut memory).unwrap_or(false) {
            break;
        }
    }
    drop(input);
    chunk
}

/// Decodes one member. Returns `false` if `output` becomes full before the member ends.
fn decode_member(
    decoder: &mut impl MemberDecoder,
    input: &mut CompressedInput,
    output: &mut OutputBuffer,
    memory: &mut DecoderMemory,
) -> Result<bool> {
    decoder.start_member(input, memory)?;
    while !output.is_full() {
        if decoder.decode_step(input, output, memory)? {
            return Ok(true);
        }
    }
    Ok(false)
}
