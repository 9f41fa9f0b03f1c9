//! Reads bits in bzip2's order: the most significant bit of each byte comes first.

/// A bit reader that returns zeros after the end of its data, so that inner loops need no bounds check. Callers check
/// [`is_past_end`](Self::is_past_end) periodically instead.
#[derive(Clone, Copy)]
pub struct BitReader<'a> {
    data: &'a [u8],
    /// The index of the first byte of `data` that `buffered_bit_count` does not include.
    next_byte_index: usize,
    /// The next bits, aligned to the most significant bit.
    buffer: u64,
    buffered_bit_count: u32,
}

impl<'a> BitReader<'a> {
    /// Creates a reader at the bit offset `start_bit`, 0 to 7, of `data`.
    pub fn new(data: &'a [u8], start_bit: u32) -> Self {
        let mut reader = Self { data, next_byte_index: 0, buffer: 0, buffered_bit_count: 0 };
        reader.refill_buffer();
        reader.consume_bits(start_bit);
        reader
    }

    /// Buffers at least 56 bits.
    #[inline(always)]
    pub fn refill_buffer(&mut self) {
        let word = match self.data.get(self.next_byte_index..).and_then(<[u8]>::first_chunk) {
            Some(bytes) => u64::from_be_bytes(*bytes),
            None => load_padded_word(self.data, self.next_byte_index),
        };
        self.buffer |= word >> self.buffered_bit_count;
        self.next_byte_index += (63 - self.buffered_bit_count as usize) / 8;
        self.buffered_bit_count |= 56;
    }

    /// Returns the next `bit_count` buffered bits without consuming them. `bit_count` must be at least 1.
    #[inline(always)]
    pub fn peek_bits(&self, bit_count: u32) -> u64 {
        self.buffer >> (64 - bit_count)
    }

    /// Consumes `bit_count` buffered bits.
    #[inline(always)]
    pub fn consume_bits(&mut self, bit_count: u32) {
        self.buffer <<= bit_count;
        self.buffered_bit_count -= bit_count;
    }

    /// Reads an integer of `bit_count` bits, 1 to 56.
    pub fn read_bits(&mut self, bit_count: u32) -> u64 {
        self.refill_buffer();
        let value = self.peek_bits(bit_count);
        self.consume_bits(bit_count);
        value
    }

    /// Returns the offset of the next bit from the start of the data.
    pub fn get_bit_offset(&self) -> u64 {
        self.next_byte_index as u64 * 8 - u64::from(self.buffered_bit_count)
    }

    /// Returns whether a bit after the end of the data has been consumed.
    pub fn is_past_end(&self) -> bool {
        self.get_bit_offset() > self.data.len() as u64 * 8
    }
}

/// Loads `data[start_index..]`, which has fewer than 8 bytes, as a big-endian word padded with zeros.
#[cold]
fn load_padded_word(data: &[u8], start_index: usize) -> u64 {
    let remaining = data.get(start_index..).unwrap_or_default();
    let mut bytes = [0; 8];
    bytes[..remaining.len()].copy_from_slice(remaining);
    u64::from_be_bytes(bytes)
}
