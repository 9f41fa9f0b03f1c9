//! Decodes raw deflate (RFC 1951) with the `sirocco` crate. For large reads, it decodes directly into the caller's
//! buffer.
//!
//! `sirocco` requires the last 32 KiB of output (the window) to precede its write position in the same buffer. For a
//! large read, the first 32 KiB are therefore decoded in an internal buffer and copied, and the remaining bytes are
//! decoded directly after them in the caller's buffer.
//!
//! # Stored format
//! The state of a resume point is:
//!
//! | Bytes | Content |
//! |---|---|
//! | 1 | the version: 1 |
//! | 1 | the bit offset in the preamble at which the current block's header starts |
//! | 32,768 | the window: the output that immediately precedes the point |
//! | remaining | the preamble |
//!
//! The preamble is deflate data that advances any decoder from a block boundary to the point. It consists of empty
//! blocks that set the bit alignment, the current block's header, and the unread bits of the byte before the point's
//! input offset.

mod bits;
mod block_header;
mod inflater;
mod point;
mod probe;
mod search;

use s3unpack_core::Result;

use self::bits::BitWriter;
use self::inflater::Inflater;
use self::point::{DeflateResumePoint, StoredState, WINDOW_LEN};
use self::search::ResumePointSearch;
use super::driver::DecoderStateMachine;
use super::error::CodecError;
use super::input::CompressedInput;
use super::output::OutputBuffer;

/// The maximum number of bytes decoded into the internal buffer at once, for small reads.
const MAX_BUFFERED_LEN: usize = 128 << 10;
/// The minimum free space for decoding directly into the caller's buffer. Switching to that buffer and back copies the
/// window four times.
const MIN_DIRECT_LEN: usize = 128 << 10;

/// Decodes one deflate stream at a time. It consumes no input after the end of the stream.
#[derive(Default)]
pub(super) struct DeflateDecoder {
    inflater: Inflater,
    /// Between steps, `buffer[..inflater.write_index]` is the most recent output. The buffer grows with the stream, so
    /// small streams allocate little.
    buffer: Vec<u8>,
    /// The index in `buffer` of the first byte that has not been copied to the caller.
    read_index: usize,
    point_search: ResumePointSearch,
}

impl DeflateDecoder {
    /// Restores a decoder from the `state` of a resume point.
    pub fn from_state(state: &[u8]) -> Result<Self> {
        let state = StoredState::parse(state).ok_or(CodecError::UnsupportedResumeState { format: "deflate" })?;
        // Decoding `state.window` as a stored block loads the window into the decoder's history.
        let mut window_block = BitWriter::default();
        window_block.push_stored_block(false, state.window);
        let priming_input = [window_block.bytes(), state.preamble].concat();

        let mut decoder = Self { buffer: vec![0; 2 * WINDOW_LEN], read_index: WINDOW_LEN, ..Self::default() };
        let inflater = &mut decoder.inflater;
        let progress = inflater
            .decoder
            .decompress(&priming_input, &mut decoder.buffer, false)
            .ok()
            .filter(|progress| progress.consumed >= priming_input.len())
            .ok_or(CodecError::UnsupportedResumeState { format: "deflate" })?;
        inflater.has_started = true;
        inflater.has_ended = progress.done;
        inflater.write_index = progress.output.len();
        inflater.stream_prefix = state.preamble.to_vec();
        inflater.first_header_bit_offset = state.header_bit_offset.into();
        Ok(decoder)
    }

    /// Prepares the decoder for a new stream, and keeps its buffers.
    pub fn reset(&mut self) {
        self.inflater.reset();
        self.read_index = 0;
        self.point_search = ResumePointSearch::default();
    }

    /// Searches for a resume point if `output` has a pending request. Call it before each
    /// [`inflate_input`](Self::inflate_input).
    pub fn find_resume_point(
        &mut self,
        input: &mut CompressedInput,
        output: &OutputBuffer,
    ) -> Result<Option<DeflateResumePoint>> {
        let has_full_window = self.inflater.write_index >= WINDOW_LEN;
        let has_buffered_output = self.read_index < self.inflater.write_index;
        if !output.is_resume_point_requested() || self.inflater.has_ended || !has_full_window || has_buffered_output {
            return Ok(None);
        }
        self.compact_buffer();
        let input_offset = input.offset();
        Ok(self.point_search.search_input(&self.inflater, &self.buffer[..WINDOW_LEN], input.fill_buf()?, input_offset))
    }

    /// Decodes the next bytes of `input` into `output`, and returns whether the stream has ended.
    pub fn inflate_input(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        if self.read_index == self.inflater.write_index && !self.inflater.has_ended {
            let stop_offset = self.point_search.get_stop_offset(input.offset());
            let history_len = self.inflater.write_index.min(WINDOW_LEN);
            let unfilled_len = output.unfilled_mut().len();
            if history_len == 0 || (history_len <= output.filled().len() && unfilled_len >= MIN_DIRECT_LEN) {
                return self.inflate_directly(input, stop_offset, output);
            }
            let target_len = if unfilled_len >= WINDOW_LEN + MIN_DIRECT_LEN { WINDOW_LEN } else { MAX_BUFFERED_LEN };
            self.compact_buffer();
            let end_index = self.inflater.write_index + target_len.min(4 * history_len.max(1024));
            self.grow_buffer(end_index);
            self.inflater.inflate_slice(input, stop_offset, &mut self.buffer[..end_index])?;
        }
        self.read_index += output.write_bytes(&self.buffer[self.read_index..self.inflater.write_index]);
        Ok(self.inflater.has_ended && self.read_index == self.inflater.write_index)
    }

    /// Decodes into `output`, whose filled part must end with the window, then copies the new window to `self.buffer`.
    fn inflate_directly(
        &mut self,
        input: &mut CompressedInput,
        stop_offset: u64,
        output: &mut OutputBuffer,
    ) -> Result<bool> {
        self.compact_buffer();
        let history_len = self.inflater.write_index;
        let destination = output.get_unfilled_with_history(history_len);
        let mut result = Ok(());
        while result.is_ok()
            && !self.inflater.has_ended
            && self.inflater.write_index < destination.len()
            && input.offset() < stop_offset
        {
            result = self.inflater.inflate_slice(input, stop_offset, destination);
        }
        let written_len = self.inflater.write_index - history_len;
        if result.is_ok() && !self.inflater.has_ended {
            let window_len = self.inflater.write_index.min(WINDOW_LEN);
            self.grow_buffer(window_len);
            self.buffer[history_len..window_len].copy_from_slice(&destination[history_len..window_len]);
            if self.inflater.write_index > WINDOW_LEN {
                // Compacting is the only way to move `sirocco`'s write position, and it overwrites the first
                // `WINDOW_LEN` bytes of `destination`. The swap restores them from the copy made above.
                self.inflater.compact_buffer(destination);
                self.buffer[..WINDOW_LEN].swap_with_slice(&mut destination[..WINDOW_LEN]);
            }
        }
        self.read_index = self.inflater.write_index;
        output.advance(written_len);
        result.map(|()| self.inflater.has_ended)
    }

    /// Moves the window to the start of `self.buffer`. All buffered output must have been copied to the caller.
    fn compact_buffer(&mut self) {
        self.inflater.compact_buffer(&mut self.buffer);
        self.read_index = self.inflater.write_index;
    }

    fn grow_buffer(&mut self, min_len: usize) {
        self.buffer.resize(min_len.max(self.buffer.len()), 0);
    }
}

impl DecoderStateMachine for DeflateDecoder {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        if let Some(point) = self.find_resume_point(input, output)? {
            output.record_point(point.to_resume_point(output.offset(), &[]));
        }
        self.inflate_input(input, output)
    }
}
