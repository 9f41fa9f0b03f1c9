//! Reverses bzip2's initial run-length encoding (RLE), in which 4 equal bytes are followed by a count of additional
//! copies.

/// The number of bytes that the fast path searches and copies at a time.
const CHUNK_LEN: usize = 32;

/// An incremental run-length decoder. Every call must pass the same `input`.
#[derive(Clone, Copy, Default)]
pub struct RleDecoder {
    read_index: usize,
    /// The number of copies of `pending_byte` to write before reading more input.
    pending_count: usize,
    pending_byte: u8,
}

impl RleDecoder {
    /// Returns whether all of `input` has been decoded.
    pub fn is_finished(&self, input: &[u8]) -> bool {
        self.read_index == input.len() && self.pending_count == 0
    }

    /// Decodes until `output` is full or `input` ends, and returns the number of bytes written.
    pub fn decode_runs(&mut self, input: &[u8], output: &mut [u8]) -> usize {
        let mut written_len = 0;
        loop {
            let copy_count = self.pending_count.min(output.len() - written_len);
            output[written_len..written_len + copy_count].fill(self.pending_byte);
            written_len += copy_count;
            self.pending_count -= copy_count;
            if self.pending_count == 0 {
                written_len += self.decode_chunks(input, &mut output[written_len..]);
            }
            if written_len == output.len() || self.is_finished(input) {
                return written_len;
            }
            self.pending_byte = input[self.read_index];
            match input[self.read_index..] {
                [first, second, third, fourth, extra_count, ..] if [first; 3] == [second, third, fourth] => {
                    self.pending_count = 4 + usize::from(extra_count);
                    self.read_index += 5;
                }
                _ => {
                    self.pending_count = 1;
                    self.read_index += 1;
                }
            }
        }
    }

    /// Decodes while `input` and `output` both have enough remaining bytes for a chunk, and returns the number of bytes
    /// written. This fast path may overwrite bytes of `output` after that length.
    fn decode_chunks(&mut self, input: &[u8], output: &mut [u8]) -> usize {
        let mut read_index = self.read_index;
        let mut written_len = 0;
        while let Some(source) = input[read_index..].first_chunk::<{ CHUNK_LEN + 4 }>()
            && let Some(destination) = output[written_len..].first_chunk_mut::<{ CHUNK_LEN + 4 + 256 }>()
        {
            destination[..CHUNK_LEN].copy_from_slice(&source[..CHUNK_LEN]);
            let Some(run_start) = find_first_run(source) else {
                read_index += CHUNK_LEN;
                written_len += CHUNK_LEN;
                continue;
            };
            let run_len = 4 + usize::from(source[run_start + 4]);
            destination[run_start..run_start + CHUNK_LEN].fill(source[run_start]);
            if run_len > CHUNK_LEN {
                destination[run_start + 4..run_start + 4 + 256].fill(source[run_start]);
            }
            read_index += run_start + 5;
            written_len += run_start + run_len;
        }
        self.read_index = read_index;
        written_len
    }
}

/// Returns the first index below [`CHUNK_LEN`] at which 4 equal bytes start. It tests 8 indexes at a time.
#[inline(always)]
fn find_first_run(bytes: &[u8; CHUNK_LEN + 4]) -> Option<usize> {
    const LOW_BITS: u64 = 0x0101_0101_0101_0101;
    const HIGH_BITS: u64 = LOW_BITS << 7;
    let load_word = |index: usize| u64::from_le_bytes(bytes[index..].as_chunks().0[0]);
    (0..CHUNK_LEN).step_by(8).find_map(|index| {
        let word = load_word(index);
        let differences = (word ^ load_word(index + 1)) | (word ^ load_word(index + 2)) | (word ^ load_word(index + 3));
        // A borrow can cause a false positive, but only above a zero byte, so the lowest set bit is correct.
        let zero_bytes = differences.wrapping_sub(LOW_BITS) & !differences & HIGH_BITS;
        (zero_bytes != 0).then(|| index + zero_bytes.trailing_zeros() as usize / 8)
    })
}
