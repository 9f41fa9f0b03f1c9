//! Buffers the compressed input from the current block onwards, so that later blocks can be located and decoded early.
//!
//! Byte offsets and bit offsets count from the start of the file.

use super::marker::{MARKER_BITS, find_block_marker};
use crate::codec::input::CompressedInput;

/// The maximum number of bytes read from the input at once, which also bounds the bytes read beyond a request.
const READ_CHUNK_LEN: usize = 64 << 10;

/// A sliding window over the input. Its capacity is at most 1.5 times the longest range that was requested.
pub struct InputWindow {
    bytes: Vec<u8>,
    /// The offset of `bytes[0]`.
    start_offset: u64,
    /// The bytes before this offset can be discarded.
    released_offset: u64,
    /// Whether the input has ended or failed. The input repeats its error, so the error is reported only after the
    /// blocks that precede it have been returned.
    is_input_exhausted: bool,
}

impl InputWindow {
    pub fn new(start_offset: u64) -> Self {
        Self { bytes: Vec::new(), start_offset, released_offset: start_offset, is_input_exhausted: false }
    }

    /// Allows the bytes before `offset` to be discarded.
    pub fn release_before(&mut self, offset: u64) {
        self.released_offset = offset;
    }

    /// Returns the `len` bytes at `offset`, or fewer if the input is exhausted.
    pub fn read_up_to(&mut self, input: &mut CompressedInput, offset: u64, len: usize) -> &[u8] {
        let bytes = self.read_at_least(input, offset, len);
        &bytes[..len.min(bytes.len())]
    }

    /// Returns all buffered bytes from `offset` on: at least `min_len`, unless the input is exhausted.
    pub fn read_at_least(&mut self, input: &mut CompressedInput, offset: u64, min_len: usize) -> &[u8] {
        while self.get_end_offset() < offset + min_len as u64 && !self.is_input_exhausted {
            match input.fill_buf() {
                Ok([]) | Err(_) => self.is_input_exhausted = true,
                Ok(data) => {
                    let len = data.len().min(READ_CHUNK_LEN);
                    self.append_bytes(&data[..len]);
                    input.consume(len);
                }
            }
        }
        &self.bytes[(offset - self.start_offset) as usize..]
    }

    /// Returns the bit offset of the first block marker after `marker_bit_offset`, if that marker is within
    /// `max_search_len` bytes. The result can be a false positive inside a block's data.
    pub fn find_next_marker(
        &mut self,
        input: &mut CompressedInput,
        marker_bit_offset: u64,
        max_search_len: usize,
    ) -> Option<u64> {
        let search_end_offset = marker_bit_offset / 8 + max_search_len as u64;
        let mut search_bit_offset = marker_bit_offset + u64::from(MARKER_BITS);
        loop {
            let offset = search_bit_offset / 8;
            let max_len = search_end_offset.saturating_sub(offset).min(READ_CHUNK_LEN as u64) as usize;
            let data = self.read_at_least(input, offset, 8);
            let data = &data[..max_len.min(data.len())];
            if let Some(relative_bit_offset) = find_block_marker(data, search_bit_offset % 8) {
                return Some(offset * 8 + relative_bit_offset);
            }
            if data.len() < 8 {
                return None;
            }
            // Consecutive search ranges overlap by `MARKER_BITS - 1` bits, because a marker can span two ranges.
            search_bit_offset = (offset + data.len() as u64) * 8 - u64::from(MARKER_BITS - 1);
        }
    }

    /// Returns the offset of the first byte that has not been read from the input.
    fn get_end_offset(&self) -> u64 {
        self.start_offset + self.bytes.len() as u64
    }

    fn append_bytes(&mut self, data: &[u8]) {
        if self.bytes.len() + data.len() > self.bytes.capacity() {
            self.bytes.drain(..(self.released_offset - self.start_offset) as usize);
            self.start_offset = self.released_offset;
            // 50% spare capacity amortizes the cost of the next `drain`.
            self.bytes.reserve_exact(self.bytes.len() / 2 + data.len());
        }
        self.bytes.extend_from_slice(data);
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;
    use crate::codec::bzip2::marker::BLOCK_MARKER;

    #[test]
    fn marker_is_found_at_every_bit_offset_for_any_input_slice_length() {
        for bit_offset in 48..200 {
            let mut data = vec![0; bit_offset / 8];
            data.extend((BLOCK_MARKER << (16 - bit_offset % 8)).to_be_bytes());
            data.truncate((bit_offset + 48).div_ceil(8));
            for slice_len in [1, 7, 8, 9, 64] {
                let mut input = CompressedInput::new(BufReader::with_capacity(slice_len, &data[..]), 0, "bzip2");
                let actual = InputWindow::new(0).find_next_marker(&mut input, 0, 100);
                assert_eq!(actual, Some(bit_offset as u64), "slice length {slice_len}");
            }
        }
    }
}
