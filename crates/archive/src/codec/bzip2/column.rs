//! Applies move-to-front (MTF) decoding to a block's symbols. The result is the last column of the matrix of sorted
//! rotations, which is the input of the inverse Burrows-Wheeler transform.

use std::hint::{cold_path, select_unpredictable};

use super::bits::BitReader;
use super::buffer::MAX_RLE_LEN;
use super::error::SymbolError;
use super::huffman::{HuffmanDecoder, MtfSymbol};
use super::mtf;

/// The number of rows written per symbol regardless of its run length, so that short runs require no branch.
const ROWS_PER_WRITE: usize = 8;
/// The number of symbols that are Huffman decoded before MTF decoding. Two small loops measured faster than one loop.
const SYMBOL_BATCH_LEN: usize = 1024;

/// The last column of the sorted rotations.
pub struct BwtColumn {
    /// The low 8 bits of a row are its byte. The upper bits are its rank: the number of earlier rows with that byte.
    /// `rows` is always longer than `len`, and the additional rows have unspecified values.
    pub rows: Vec<u32>,
    pub len: usize,
    /// For each byte value, the row value of its next occurrence. The rank is therefore the byte's occurrence count.
    pub next_row_values: [u32; 256],
}

impl Default for BwtColumn {
    fn default() -> Self {
        Self { rows: Vec::new(), len: 0, next_row_values: [0; _] }
    }
}

impl BwtColumn {
    /// Replaces the column by decoding symbols up to the end of the block. `mtf_list` is the initial MTF list.
    pub fn read_symbols(
        &mut self,
        reader: &mut BitReader,
        huffman_decoder: &mut HuffmanDecoder,
        mtf_list: [u8; 256],
    ) -> Result<(), SymbolError> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
            // SAFETY: the function's only requirement is AVX2 and BMI2 support, which was detected above.
            return unsafe { self.read_symbols_avx2(reader, huffman_decoder, mtf_list) };
        }
        self.read_symbols_with(reader, huffman_decoder, mtf::create_portable_decoder(mtf_list))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,bmi2")]
    fn read_symbols_avx2(
        &mut self,
        reader: &mut BitReader,
        huffman_decoder: &mut HuffmanDecoder,
        mut mtf_list: [u8; 256],
    ) -> Result<(), SymbolError> {
        self.read_symbols_with(reader, huffman_decoder, mtf::create_avx2_decoder(&mut mtf_list))
    }

    #[inline(always)]
    fn read_symbols_with(
        &mut self,
        reader: &mut BitReader,
        huffman_decoder: &mut HuffmanDecoder,
        move_to_front: impl FnMut(u8) -> u8,
    ) -> Result<(), SymbolError> {
        // A local copy has no aliases, so the compiler keeps it in registers.
        let mut local_reader = *reader;
        let result = self.fill_rows(&mut local_reader, huffman_decoder, move_to_front);
        *reader = local_reader;
        result
    }

    /// Decodes the block's symbols into `self.rows`. A run-length digit is processed as MTF index 0, which does not
    /// change the list, so all symbols share one code path.
    #[inline(always)]
    fn fill_rows(
        &mut self,
        reader: &mut BitReader,
        huffman_decoder: &mut HuffmanDecoder,
        mut move_to_front: impl FnMut(u8) -> u8,
    ) -> Result<(), SymbolError> {
        let mut next_row_values = std::array::from_fn(|byte| byte as u32);
        let mut symbols = [MtfSymbol::default(); SYMBOL_BATCH_LEN];
        let mut unused_rows = &mut self.rows[..];
        let mut digit_weight = 1;
        loop {
            let (symbol_count, has_block_ended) = huffman_decoder.read_symbols(reader, &mut symbols)?;
            for symbol in &symbols[..symbol_count] {
                let is_run_digit = symbol.mtf_index() == 0;
                let row_count = select_unpredictable(is_run_digit, digit_weight * symbol.run_digit(), 1);
                digit_weight = select_unpredictable(is_run_digit, digit_weight * 2, 1);
                let next_value: &mut u32 = &mut next_row_values[usize::from(move_to_front(symbol.mtf_index()))];
                let first_value = *next_value;
                *next_value = first_value + ((row_count as u32) << 8);
                if row_count < ROWS_PER_WRITE && unused_rows.len() >= ROWS_PER_WRITE {
                    write_ranked_rows(&mut unused_rows[..ROWS_PER_WRITE], first_value);
                } else {
                    cold_path();
                    if unused_rows.len() < row_count + ROWS_PER_WRITE {
                        let unused_count = unused_rows.len();
                        unused_rows = grow_rows(&mut self.rows, unused_count, row_count + ROWS_PER_WRITE)?;
                    }
                    write_ranked_rows(&mut unused_rows[..row_count], first_value);
                }
                unused_rows = &mut unused_rows[row_count..];
            }
            if has_block_ended {
                let unused_count = unused_rows.len();
                self.len = self.rows.len() - unused_count;
                self.next_row_values = next_row_values;
                return Ok(());
            }
        }
    }
}

/// Fills `rows` with the byte of `first_value`, and with consecutive ranks that start at the rank of `first_value`.
#[inline(always)]
fn write_ranked_rows(rows: &mut [u32], first_value: u32) {
    for (index, row) in rows.iter_mut().enumerate() {
        *row = first_value + ((index as u32) << 8);
    }
}

/// Grows `rows`, whose last `unused_count` rows are unused, until at least `required_count` are unused, and returns the
/// unused rows. Growing on demand avoids a large allocation for a small block.
#[cold]
fn grow_rows(rows: &mut Vec<u32>, unused_count: usize, required_count: usize) -> Result<&mut [u32], SymbolError> {
    const MAX_ROW_COUNT: usize = MAX_RLE_LEN + ROWS_PER_WRITE;
    let used_count = rows.len() - unused_count;
    if used_count + required_count > MAX_ROW_COUNT {
        return Err(SymbolError::BlockTooLong);
    }
    let new_len = (used_count + required_count).next_power_of_two().max(1024);
    let new_len = if new_len > 1 << 16 { MAX_ROW_COUNT } else { new_len };
    rows.reserve_exact(new_len - rows.len());
    rows.resize(new_len, 0);
    Ok(&mut rows[used_count..])
}
