//! Reads and writes bits in deflate's order: the least significant bit of each byte comes first.

use std::ops::Range;

/// Returns at least 57 bits of `data`, starting at `bit_offset`. Bits after the end of `data` are zero.
pub(super) fn peek_bits(data: &[u8], bit_offset: usize) -> u64 {
    let remaining = data.get(bit_offset / 8..).unwrap_or_default();
    let word = match remaining.first_chunk() {
        Some(word) => *word,
        None => std::array::from_fn(|index| remaining.get(index).copied().unwrap_or(0)),
    };
    u64::from_le_bytes(word) >> (bit_offset % 8)
}

/// A growable sequence of bits, for writing deflate data.
#[derive(Clone, Default)]
pub(super) struct BitWriter {
    bytes: Vec<u8>,
    bit_len: usize,
}

impl BitWriter {
    /// Copies the bits of `data` whose offsets are in `bit_range`.
    pub fn from_bit_range(data: &[u8], bit_range: Range<usize>) -> Self {
        let mut writer = Self::default();
        writer.push_bit_range(data, bit_range);
        writer
    }

    /// Creates empty blocks whose length, added to `following_bit_count`, is a multiple of 8.
    pub fn with_alignment_blocks(following_bit_count: usize) -> Self {
        let mut writer = Self::default();
        if following_bit_count % 2 == 1 {
            // An empty dynamic block of 91 bits, as (value, bit count) pairs. Its precode has the symbols 18 and 1.
            // Literal 0, the end-of-block symbol and one distance have 1-bit codes.
            let header = [(0b100, 3), (0, 10), (14, 4), ((1 << 6) | (1 << 51), 54)];
            let code_lengths = [(0, 1), (1, 1), (127, 7), (1, 1), (106, 7), (0, 2)];
            let end_of_block = (1, 1);
            for (value, bit_count) in header.into_iter().chain(code_lengths).chain([end_of_block]) {
                writer.push_bits(value, bit_count);
            }
        }
        while !(writer.bit_len + following_bit_count).is_multiple_of(8) {
            // An empty fixed block: 3 header bits and the 7-bit end-of-block symbol.
            writer.push_bits(0b010, 10);
        }
        writer
    }

    pub fn bit_len(&self) -> usize {
        self.bit_len
    }

    /// Returns the bits, padded with zeros to a byte boundary.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Appends the low `bit_count` bits of `value`. `bit_count` must be at most 56.
    pub fn push_bits(&mut self, value: u64, bit_count: usize) {
        let first_byte_index = self.bit_len / 8;
        let shifted_value = (value & ((1 << bit_count) - 1)) << (self.bit_len % 8);
        self.bit_len += bit_count;
        self.bytes.resize(self.bit_len.div_ceil(8), 0);
        for (byte, new_bits) in self.bytes[first_byte_index..].iter_mut().zip(shifted_value.to_le_bytes()) {
            *byte |= new_bits;
        }
    }

    pub fn append(&mut self, other: &Self) {
        self.push_bit_range(&other.bytes, 0..other.bit_len);
    }

    /// Appends a stored block that contains `data`. `is_final` sets the BFINAL bit.
    pub fn push_stored_block(&mut self, is_final: bool, data: &[u8]) {
        self.push_bits(is_final.into(), 3);
        self.push_stored_body(data);
    }

    /// Appends the part of a stored block that follows its 3 header bits: padding, LEN, NLEN and `data`.
    pub fn push_stored_body(&mut self, data: &[u8]) {
        let len = data.len() as u16;
        self.bytes.extend([len.to_le_bytes(), (!len).to_le_bytes()].as_flattened());
        self.bytes.extend_from_slice(data);
        self.bit_len = 8 * self.bytes.len();
    }

    fn push_bit_range(&mut self, data: &[u8], bit_range: Range<usize>) {
        for bit_offset in bit_range.clone().step_by(32) {
            self.push_bits(peek_bits(data, bit_offset), (bit_range.end - bit_offset).min(32));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn alignment_blocks_are_valid_and_empty_for_every_bit_count() {
        for following_bit_count in 0..8 {
            let mut writer = BitWriter::with_alignment_blocks(following_bit_count);
            assert_eq!((writer.bit_len() + following_bit_count) % 8, 0);
            writer.push_stored_block(true, b"data");
            let mut output = Vec::new();
            flate2::read::DeflateDecoder::new(writer.bytes()).read_to_end(&mut output).unwrap();
            assert_eq!(output, b"data");
        }
    }
}
