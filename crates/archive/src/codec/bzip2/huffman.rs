//! Decodes a block's Huffman symbols. A block has 2 to 6 tables, and one selector per group of 50 symbols that
//! specifies the group's table.

use super::bits::BitReader;
use super::error::{BlockError, SymbolError};

/// The number of consecutive symbols that use the same table.
const GROUP_LEN: usize = 50;
/// The maximum number of symbols that one table lookup decodes.
const MAX_SYMBOLS_PER_LOOKUP: usize = 4;
/// The number of input bits that index the lookup table.
const LOOKUP_BITS: u32 = 11;
/// The number of lookups that the 56 bits of one refill are sufficient for.
const LOOKUPS_PER_REFILL: usize = 5;
/// The minimum group count for tables of [`LOOKUP_BITS`] bits. For a block with fewer groups, building those tables
/// takes more time than it saves, so the block uses [`SMALL_LOOKUP_BITS`] and decodes one symbol per lookup.
const MIN_LARGE_BLOCK_GROUP_COUNT: usize = 400;
const SMALL_LOOKUP_BITS: u32 = 8;
const MAX_CODE_LEN: usize = 20;
/// Two run-length digits, 255 move-to-front indexes and the end-of-block symbol.
const MAX_ALPHABET_SIZE: usize = 258;

/// The symbols of one group, plus capacity for the symbols that the last lookup writes past [`GROUP_LEN`].
type GroupBuffer = [MtfSymbol; GROUP_LEN + MAX_SYMBOLS_PER_LOOKUP];

/// A decoded symbol: a move-to-front index or a run-length digit.
///
/// Bits 0-7 are the index, and bit 8 distinguishes the digits RUNA and RUNB. Bits 12-15 are the number of input bits
/// from the start of the lookup to the end of this symbol.
#[derive(Clone, Copy, Default)]
pub struct MtfSymbol(u16);

impl MtfSymbol {
    fn from_alphabet_index(alphabet_index: u16) -> Self {
        Self(if alphabet_index == 1 { 256 } else { alphabet_index.saturating_sub(1) })
    }

    /// Returns the index in the move-to-front list, or 0 for a run-length digit.
    #[inline(always)]
    pub fn mtf_index(self) -> u8 {
        self.0 as u8
    }

    /// Returns the value of a run-length digit, 1 or 2. Returns 1 for other symbols.
    #[inline(always)]
    pub fn run_digit(self) -> usize {
        1 + usize::from((self.0 >> 8) & 1)
    }

    /// Adds `bit_count` to [`end_bit_offset`](Self::end_bit_offset).
    fn with_added_bits(self, bit_count: u32) -> Self {
        Self(self.0.wrapping_add((bit_count as u16) << 12))
    }

    #[inline(always)]
    fn end_bit_offset(self) -> u32 {
        u32::from(self.0 >> 12)
    }
}

/// One canonical Huffman code. As in the reference implementation, the code may be incomplete, and a codeword that
/// overflows its length never matches.
#[derive(Default)]
struct HuffmanTable {
    lookup_bits: u32,
    /// For each lookup index, the number of bits consumed (bits 0-5) and the symbol count minus 1 (bits 6-7). The next
    /// lookup depends on this value, so it has its own compact array. 0 means a long codeword, an invalid codeword or
    /// the end of the block.
    lookup_steps: Vec<u8>,
    lookup_symbols: Vec<[MtfSymbol; MAX_SYMBOLS_PER_LOOKUP]>,
    /// For each code length, the last codeword of that length plus 1.
    code_limits: [u32; MAX_CODE_LEN + 1],
    /// For each code length, the index in `sorted_alphabet` after the last symbol of that length.
    end_indexes: [u32; MAX_CODE_LEN + 1],
    /// The alphabet indexes, sorted by codeword.
    sorted_alphabet: Vec<u16>,
}

impl HuffmanTable {
    /// Rebuilds the table from the `code_lengths` of the alphabet, with one symbol per lookup.
    fn build_from_lengths(&mut self, code_lengths: &[u8], lookup_bits: u32) {
        self.lookup_bits = lookup_bits;
        self.lookup_steps.clear();
        self.lookup_steps.resize(1 << lookup_bits, 0);
        self.lookup_symbols.resize(1 << lookup_bits, Default::default());
        self.sorted_alphabet.resize(code_lengths.len(), 0);
        let mut length_counts = [0; MAX_CODE_LEN + 1];
        for &code_len in code_lengths {
            length_counts[usize::from(code_len)] += 1;
        }
        // `code_limits` and `end_indexes` start at each length's first value, and the next loop advances them.
        let mut first_code = 0;
        let mut first_index = 0;
        for (code_len, count) in length_counts.into_iter().enumerate() {
            self.code_limits[code_len] = first_code;
            self.end_indexes[code_len] = first_index;
            first_code = (first_code + count) * 2;
            first_index += count;
        }
        for (alphabet_index, &code_len) in code_lengths.iter().enumerate() {
            let length_index = usize::from(code_len);
            let codeword = self.code_limits[length_index] as usize;
            let is_end_of_block = alphabet_index + 1 == code_lengths.len();
            self.sorted_alphabet[self.end_indexes[length_index] as usize] = alphabet_index as u16;
            if let Some(unused_bits) = lookup_bits.checked_sub(code_len.into())
                && !is_end_of_block
                && codeword >> code_len == 0
            {
                let lookup_range = (codeword << unused_bits)..((codeword + 1) << unused_bits);
                let symbol = MtfSymbol::from_alphabet_index(alphabet_index as u16).with_added_bits(code_len.into());
                self.lookup_steps[lookup_range.clone()].fill(code_len);
                self.lookup_symbols[lookup_range].fill([symbol; _]);
            }
            self.end_indexes[length_index] += 1;
            self.code_limits[length_index] += 1;
        }
    }

    /// Extends each lookup entry with the following symbols whose codewords fit in its [`LOOKUP_BITS`] bits.
    fn build_multi_symbol_entries(&mut self) {
        let code_lengths: [u8; 1 << LOOKUP_BITS] = std::array::from_fn(|index| self.lookup_steps[index]);
        for index in 0..code_lengths.len() {
            let mut used_bits = u32::from(code_lengths[index]);
            for slot in 1..MAX_SYMBOLS_PER_LOOKUP {
                let next_index = (index << used_bits) % code_lengths.len();
                let total_bits = used_bits + u32::from(code_lengths[next_index]);
                if total_bits == used_bits || total_bits > LOOKUP_BITS {
                    break;
                }
                self.lookup_symbols[index][slot] = self.lookup_symbols[next_index][0].with_added_bits(used_bits);
                self.lookup_steps[index] = ((slot as u8) << 6) | total_bits as u8;
                used_bits = total_bits;
            }
        }
    }

    /// Decodes one group and returns its symbol count, which is less than [`GROUP_LEN`] only at the end of the block.
    #[inline(always)]
    fn read_group(&self, reader: &mut BitReader, group: &mut GroupBuffer) -> Result<usize, SymbolError> {
        let mut symbol_count = 0;
        while symbol_count < GROUP_LEN {
            reader.refill_buffer();
            for _ in 0..LOOKUPS_PER_REFILL {
                let index = reader.peek_bits(self.lookup_bits) as usize;
                let step = self.lookup_steps[index];
                if step == 0 {
                    std::hint::cold_path();
                    reader.refill_buffer();
                    let (alphabet_index, code_len) = self.find_codeword(reader.peek_bits(MAX_CODE_LEN as u32) as u32)?;
                    reader.consume_bits(code_len);
                    if usize::from(alphabet_index) + 1 == self.sorted_alphabet.len() {
                        return Ok(symbol_count);
                    }
                    group[symbol_count] = MtfSymbol::from_alphabet_index(alphabet_index);
                    symbol_count += 1;
                    break;
                }
                group[symbol_count..symbol_count + MAX_SYMBOLS_PER_LOOKUP].copy_from_slice(&self.lookup_symbols[index]);
                symbol_count += 1 + usize::from(step >> 6);
                if symbol_count >= GROUP_LEN {
                    // The symbols after the end of the group use another table, so their bits are not consumed.
                    reader.consume_bits(group[GROUP_LEN - 1].end_bit_offset());
                    break;
                }
                reader.consume_bits(u32::from(step & 63));
            }
        }
        Ok(GROUP_LEN)
    }

    /// Returns the alphabet index and the length of the codeword at the start of `next_bits`, the next 20 input bits.
    #[inline(always)]
    fn find_codeword(&self, next_bits: u32) -> Result<(u16, u32), SymbolError> {
        let code_len = (1..=MAX_CODE_LEN)
            .find(|&code_len| next_bits >> (MAX_CODE_LEN - code_len) < self.code_limits[code_len])
            .ok_or(SymbolError::InvalidHuffmanCode)?;
        let distance_from_end = self.code_limits[code_len] - (next_bits >> (MAX_CODE_LEN - code_len));
        Ok((self.sorted_alphabet[(self.end_indexes[code_len] - distance_from_end) as usize], code_len as u32))
    }
}

/// The Huffman tables and selectors of one block.
#[derive(Default)]
pub struct HuffmanDecoder {
    tables: [HuffmanTable; 6],
    selectors: Vec<u8>,
    next_group_index: usize,
}

impl HuffmanDecoder {
    /// Reads the selectors and tables of a block that contains `used_byte_count` distinct byte values.
    pub fn read_tables(&mut self, reader: &mut BitReader, used_byte_count: usize) -> Result<(), BlockError> {
        let table_count = reader.read_bits(3) as u32;
        if !(2..=6).contains(&table_count) {
            return Err(BlockError::InvalidTableCount { actual: table_count });
        }
        self.read_selectors(reader, table_count)?;
        self.next_group_index = 0;
        let code_lengths = &mut [0; MAX_ALPHABET_SIZE][..used_byte_count + 2];
        for table in &mut self.tables[..table_count as usize] {
            read_code_lengths(reader, code_lengths)?;
            if self.selectors.len() < MIN_LARGE_BLOCK_GROUP_COUNT {
                table.build_from_lengths(code_lengths, SMALL_LOOKUP_BITS);
            } else {
                table.build_from_lengths(code_lengths, LOOKUP_BITS);
                table.build_multi_symbol_entries();
            }
        }
        Ok(())
    }

    /// Reads the selectors, each of which is a unary-coded index into a move-to-front list of table numbers.
    fn read_selectors(&mut self, reader: &mut BitReader, table_count: u32) -> Result<(), BlockError> {
        // `mtf_list` stores one table number per nibble, with the front of the list in the lowest nibble.
        let mut mtf_list = 0x54_3210_u32;
        self.selectors.clear();
        for _ in 0..reader.read_bits(15) {
            reader.refill_buffer();
            let mtf_index = (reader.peek_bits(8) as u8).leading_ones();
            if mtf_index >= table_count || reader.is_past_end() {
                return Err(BlockError::InvalidSelector { selector: mtf_index, table_count });
            }
            reader.consume_bits(mtf_index + 1);
            let selector = (mtf_list >> (4 * mtf_index)) & 15;
            let shifted_mask = (16 << (4 * mtf_index)) - 1;
            mtf_list = (mtf_list & !shifted_mask) | ((mtf_list << 4) & shifted_mask) | selector;
            self.selectors.push(selector as u8);
        }
        Ok(())
    }

    /// Decodes as many complete groups as fit in `symbols`. Returns the symbol count, and whether the block has ended.
    #[inline(always)]
    pub fn read_symbols(
        &mut self,
        reader: &mut BitReader,
        symbols: &mut [MtfSymbol],
    ) -> Result<(usize, bool), SymbolError> {
        let mut symbol_count = 0;
        while let Some(group) = symbols[symbol_count..].first_chunk_mut() {
            let selector = self.selectors.get(self.next_group_index).filter(|_| !reader.is_past_end());
            let selector = selector.ok_or(SymbolError::MissingEndOfBlock)?;
            self.next_group_index += 1;
            let group_len = self.tables[usize::from(*selector)].read_group(reader, group)?;
            symbol_count += group_len;
            if group_len < GROUP_LEN {
                return Ok((symbol_count, true));
            }
        }
        Ok((symbol_count, false))
    }
}

/// Fills `code_lengths`. Each length is encoded as increments and decrements of the previous length.
fn read_code_lengths(reader: &mut BitReader, code_lengths: &mut [u8]) -> Result<(), BlockError> {
    let mut current_len = reader.read_bits(5) as u8;
    for code_len in code_lengths {
        loop {
            if !(1..=MAX_CODE_LEN as u8).contains(&current_len) {
                return Err(BlockError::InvalidCodeLength { actual: current_len.into() });
            }
            if reader.read_bits(1) == 0 {
                break;
            }
            current_len = if reader.read_bits(1) == 0 { current_len + 1 } else { current_len - 1 };
        }
        *code_len = current_len;
    }
    Ok(())
}
