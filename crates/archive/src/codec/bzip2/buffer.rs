//! The size limits and the allocation policy of the buffers that blocks are decoded in.

/// The maximum length of a block before run-length decoding.
pub const MAX_RLE_LEN: usize = 900_000;
/// The maximum length of a block buffer. A block with more output (up to 46 MB) is run-length decoded as it is read.
pub const MAX_BUFFER_LEN: usize = 1536 << 10;

/// Returns the first `len` bytes of `buffer`. If `buffer` is shorter, it is reallocated and its contents are lost.
pub fn get_scratch_slice(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        // The old allocation is freed first, because the memory reservation covers only one allocation.
        *buffer = Vec::new();
        *buffer = vec![0; if len > MAX_BUFFER_LEN / 8 { len.max(MAX_BUFFER_LEN) } else { len.next_power_of_two() }];
    }
    &mut buffer[..len]
}
