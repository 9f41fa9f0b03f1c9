//! The 48-bit markers that start a block and end a stream, and the search for block markers at any bit offset.

use super::bits::BitReader;

pub const BLOCK_MARKER: u64 = 0x3141_5926_5359;
pub const END_OF_STREAM_MARKER: u64 = 0x1772_4538_5090;
pub const MARKER_BITS: u32 = 48;

/// A bit set of the byte pairs, as little-endian integers, that can occur inside a block marker after its first bit.
static MARKER_BYTE_PAIRS: [u64; 1024] = {
    let mut bit_set = [0; 1024];
    let mut shift = 0;
    while shift < 32 {
        let pair = ((BLOCK_MARKER >> shift) as u16).swap_bytes();
        bit_set[pair as usize / 64] |= 1 << (pair % 64);
        shift += 1;
    }
    bit_set
};

/// Returns the bit offset of the first block marker that starts at or after `min_bit_offset` and ends within `data`.
///
/// A marker contains 5 complete bytes after its first bit, so testing one byte pair in every 4 bytes cannot miss it.
pub fn find_block_marker(data: &[u8], min_bit_offset: u64) -> Option<u64> {
    let pairs = data.as_chunks::<4>().0.iter().map(|word| usize::from(u16::from_le_bytes([word[2], word[3]])));
    let mut candidates = pairs.enumerate().filter(|(_, pair)| (MARKER_BYTE_PAIRS[pair / 64] >> (pair % 64)) & 1 == 1);
    candidates.find_map(|(word_index, _)| {
        let pair_bit_offset = word_index as u64 * 32 + 16;
        (pair_bit_offset.saturating_sub(32).max(min_bit_offset)..pair_bit_offset).find(|&bit_offset| {
            let mut reader = BitReader::new(&data[bit_offset as usize / 8..], bit_offset as u32 % 8);
            reader.read_bits(MARKER_BITS) == BLOCK_MARKER && !reader.is_past_end()
        })
    })
}
