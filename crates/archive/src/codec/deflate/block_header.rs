//! Parses deflate block headers, and scans compressed data for bit offsets at which a header may start.
//!
//! A scan can return false positives, so [`probe`](super::probe) verifies every candidate before it is used.

use super::bits::{BitWriter, peek_bits};

/// The maximum number of bytes that a block header spans.
pub(super) const MAX_HEADER_LEN: usize = 288;
pub(super) const END_OF_BLOCK_SYMBOL: usize = 256;
/// The order in which a header lists the code lengths of the precode, the Huffman code that encodes the code lengths.
const PRECODE_ORDER: [usize; 19] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];
/// The Kraft sum of a complete Huffman code, in units of 2^-15.
const COMPLETE_KRAFT_SUM: u32 = 1 << 15;

/// A parsed block header, which is a candidate for the decoder's current block.
pub(super) struct BlockHeader {
    /// The encoded header, which advances a decoder from a block boundary to the block's body.
    pub bits: BitWriter,
    /// `None` for a stored block, whose LEN and NLEN fields follow `bits`.
    pub codes: Option<BlockCodes>,
}

/// The two Huffman codes of a compressed block.
pub(super) struct BlockCodes {
    /// The code for literals, the end-of-block symbol and match lengths.
    pub literal_length_code: HuffmanCode,
    pub distance_code: HuffmanCode,
}

/// The encoding of one symbol.
#[derive(Clone, Copy, Default)]
pub(super) struct Codeword {
    /// The bits in stream order.
    pub bits: u64,
    /// The length of `bits`, or 0 if the symbol is unused.
    pub bit_len: usize,
}

pub(super) struct HuffmanCode {
    /// The codeword of each symbol, indexed by symbol.
    pub codewords: Vec<Codeword>,
}

impl HuffmanCode {
    /// Builds the canonical code in which each symbol has the length in `code_lengths` (RFC 1951, section 3.2.2).
    fn from_lengths(code_lengths: &[u8]) -> Self {
        let mut codewords = vec![Codeword::default(); code_lengths.len()];
        let mut next_code = 0u32;
        for bit_len in 1..=15 {
            for (codeword, _) in codewords.iter_mut().zip(code_lengths).filter(|(_, length)| **length == bit_len) {
                let bits = next_code.reverse_bits() >> (32 - bit_len);
                *codeword = Codeword { bits: bits.into(), bit_len: bit_len.into() };
                next_code += 1;
            }
            next_code <<= 1;
        }
        Self { codewords }
    }

    /// Returns whether every bit sequence starts with a codeword.
    pub fn is_complete(&self) -> bool {
        let kraft_sum: u32 = self.codewords.iter().map(|codeword| compute_kraft_term(codeword.bit_len as u8)).sum();
        kraft_sum == COMPLETE_KRAFT_SUM
    }
}

/// Returns the part of [`COMPLETE_KRAFT_SUM`] that a codeword of `bit_len` bits contributes, or 0 if `bit_len` is 0.
const fn compute_kraft_term(bit_len: u8) -> u32 {
    (COMPLETE_KRAFT_SUM >> bit_len) & (COMPLETE_KRAFT_SUM - 1)
}

impl BlockHeader {
    /// Creates the header of a non-final stored block, padded to a byte boundary.
    pub fn new_stored() -> Self {
        Self { bits: BitWriter::from_bit_range(&[0], 0..8), codes: None }
    }

    /// Creates the header of a block that uses the fixed Huffman codes (RFC 1951, section 3.2.6).
    pub fn new_fixed(is_final: bool) -> Self {
        let literal_lengths = [[8; 144].as_slice(), &[9; 112], &[7; 24], &[8; 8]].concat();
        let codes = BlockCodes {
            literal_length_code: HuffmanCode::from_lengths(&literal_lengths),
            distance_code: HuffmanCode::from_lengths(&[5; 32]),
        };
        Self { bits: BitWriter::from_bit_range(&[0b010 | u8::from(is_final)], 0..3), codes: Some(codes) }
    }

    /// Parses the dynamic block header at the bit offset `start_bit` of `data` (RFC 1951, section 3.2.7). Returns
    /// `None` unless it is complete and valid.
    pub fn parse_dynamic(data: &[u8], start_bit: usize) -> Option<Self> {
        if peek_bits(data, start_bit) & 0b110 != 0b100 || !has_complete_precode(data, start_bit) {
            return None;
        }
        let mut bit_offset = start_bit + 3;
        let mut read_field = |bit_count: usize| {
            let value = peek_bits(data, bit_offset) & ((1 << bit_count) - 1);
            bit_offset += bit_count;
            value as usize
        };
        let literal_count = 257 + read_field(5);
        let distance_count = 1 + read_field(5);
        let precode_count = 4 + read_field(4);
        let mut precode_lengths = [0; 19];
        for symbol in &PRECODE_ORDER[..precode_count] {
            precode_lengths[*symbol] = read_field(3) as u8;
        }
        let precode_table = build_precode_table(&precode_lengths);

        let mut code_lengths = Vec::with_capacity(512);
        let mut kraft_sum = 0;
        while code_lengths.len() < literal_count + distance_count {
            let (symbol, bit_len) = precode_table[peek_bits(data, bit_offset) as usize & 127];
            let (code_length, min_repeat_count, extra_bit_count) = match symbol {
                16 => (*code_lengths.last()?, 3, 2),
                17 => (0, 3, 3),
                18 => (0, 11, 7),
                _ => (symbol, 1, 0),
            };
            let extra_bits = peek_bits(data, bit_offset + bit_len) as usize & ((1 << extra_bit_count) - 1);
            let repeat_count = min_repeat_count + extra_bits;
            bit_offset += bit_len + extra_bit_count;
            code_lengths.resize(code_lengths.len() + repeat_count, code_length);
            kraft_sum += compute_kraft_term(code_length) * repeat_count as u32;
            // Most false positives exceed the Kraft sum of two complete codes within a few symbols.
            if kraft_sum > 2 * COMPLETE_KRAFT_SUM {
                return None;
            }
        }
        let (literal_lengths, distance_lengths) = code_lengths.split_at(literal_count);
        let is_valid = distance_lengths.len() == distance_count
            && bit_offset <= 8 * data.len()
            && literal_lengths[END_OF_BLOCK_SYMBOL] > 0
            && literal_lengths.iter().copied().map(compute_kraft_term).sum::<u32>() == COMPLETE_KRAFT_SUM;
        is_valid.then(|| {
            let codes = BlockCodes {
                literal_length_code: HuffmanCode::from_lengths(literal_lengths),
                distance_code: HuffmanCode::from_lengths(distance_lengths),
            };
            Self { bits: BitWriter::from_bit_range(data, start_bit..bit_offset), codes: Some(codes) }
        })
    }

    /// Returns whether the BFINAL bit is set.
    pub fn is_final(&self) -> bool {
        self.bits.bytes()[0] & 1 == 1
    }
}

/// Builds a table that maps the next 7 bits of input to a precode symbol and the length of its codeword.
fn build_precode_table(precode_lengths: &[u8; 19]) -> [(u8, usize); 128] {
    let mut table = [(0, 0); 128];
    let codewords = HuffmanCode::from_lengths(precode_lengths).codewords;
    for (symbol, codeword) in codewords.into_iter().enumerate().filter(|(_, codeword)| codeword.bit_len > 0) {
        let entries = table.iter_mut().skip(codeword.bits as usize).step_by(1 << codeword.bit_len);
        entries.for_each(|entry| *entry = (symbol as u8, codeword.bit_len));
    }
    table
}

/// Maps four packed 3-bit precode lengths to their Kraft sum, in units of 2^-7.
static PRECODE_KRAFT_SUMS: [u16; 4096] = {
    let mut sums = [0; 4096];
    let mut packed_lengths = 1;
    while packed_lengths < sums.len() {
        sums[packed_lengths] = sums[packed_lengths >> 3] + (compute_kraft_term(packed_lengths as u8 & 7) >> 8) as u16;
        packed_lengths += 1;
    }
    sums
};

/// Returns whether the dynamic block header at the bit offset `start_bit` of `data` declares a complete precode.
fn has_complete_precode(data: &[u8], start_bit: usize) -> bool {
    let precode_count = 4 + (peek_bits(data, start_bit + 13) & 15);
    let packed_lengths = peek_bits(data, start_bit + 17) & ((1 << (3 * precode_count)) - 1);
    let kraft_sum: u16 = (0..5).map(|group| PRECODE_KRAFT_SUMS[(packed_lengths >> (12 * group)) as usize & 4095]).sum();
    kraft_sum == (COMPLETE_KRAFT_SUM >> 8) as u16
}

/// An unverified block header in the scanned data.
pub(super) struct HeaderCandidate {
    /// The index of the byte in which the header was detected.
    pub byte_index: usize,
    /// The bit offset at which the block's body starts.
    pub body_bit_offset: usize,
    pub header: BlockHeader,
}

/// Returns the first plausible header of a stored or dynamic block that starts in the first `scan_len` bytes of `data`.
pub(super) fn find_header_candidate(data: &[u8], scan_len: usize) -> Option<HeaderCandidate> {
    // With 5 bytes per iteration, one 64-bit word has enough bits to test all 40 bit offsets at once.
    for word_start in (0..scan_len).step_by(5) {
        let word = peek_bits(data, 8 * word_start);
        // A bit of `start_mask` is set where BTYPE is 2, and neither HLIT nor HDIST is 30 or 31.
        let four_ones = word & (word >> 1) & (word >> 2) & (word >> 3);
        let mut start_mask = !(word >> 1) & (word >> 2) & !(four_ones >> 4) & !(four_ones >> 9) & ((1 << 40) - 1);
        while start_mask != 0 {
            let start_bit = 8 * word_start + start_mask.trailing_zeros() as usize;
            start_mask &= start_mask - 1;
            if has_complete_precode(data, start_bit)
                && let Some(header) = BlockHeader::parse_dynamic(data, start_bit)
            {
                let body_bit_offset = start_bit + header.bits.bit_len();
                return Some(HeaderCandidate { byte_index: start_bit / 8, body_bit_offset, header });
            }
        }
        // A stored block's LEN field is followed by its complement, NLEN.
        if let Some(index) = (0..5).find(|index| ((word ^ (word >> 16)) >> (8 * index)) as u16 == u16::MAX) {
            let byte_index = word_start + index;
            let header = BlockHeader::new_stored();
            return Some(HeaderCandidate { byte_index, body_bit_offset: 8 * byte_index, header });
        }
    }
    None
}
