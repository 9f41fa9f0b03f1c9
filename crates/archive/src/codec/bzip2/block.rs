//! Decodes one block. Blocks are independent, so this module has no stream or thread state.
//!
//! The stages are Huffman decoding, move-to-front decoding, the inverse Burrows-Wheeler transform (BWT), and run-length
//! decoding. "RLE data" is the output of the inverse BWT, which is still run-length encoded.

use crc_fast::{CrcAlgorithm, Digest};

use super::bits::BitReader;
use super::buffer::{MAX_BUFFER_LEN, MAX_RLE_LEN, get_scratch_slice};
use super::column::BwtColumn;
use super::error::BlockError;
use super::huffman::HuffmanDecoder;
use super::inverse_bwt::InverseBwt;
use super::marker::MARKER_BITS;
use super::randomization::derandomize_block;
use super::rle::RleDecoder;

/// The maximum memory of a [`BlockDecoder`]: the BWT column, one buffer, and the tables.
pub const MAX_DECODER_BYTES: usize = 4 * MAX_RLE_LEN + MAX_BUFFER_LEN + (256 << 10);

/// A block whose checksum has been verified. Its data is in the buffer that was passed to
/// [`BlockDecoder::reconstruct_block`].
#[derive(Clone, Copy, Default)]
pub struct DecodedBlock {
    pub crc: u32,
    /// The bit offset of the end of the block, relative to the input of [`BlockDecoder::parse_block`].
    pub end_bit_offset: u64,
    /// The length of the RLE data, which the stream's level limits.
    pub rle_len: usize,
    /// The number of bytes of the buffer that contain data.
    buffered_len: usize,
    cursor: BlockCursor,
}

/// The form of a block's data in the buffer, and the read position in it.
#[derive(Clone, Copy)]
enum BlockCursor {
    /// The buffer contains the final output.
    Decoded { read_index: usize },
    /// The buffer contains RLE data, because the output did not fit.
    RunLengthEncoded(RleDecoder),
}

impl Default for BlockCursor {
    fn default() -> Self {
        Self::Decoded { read_index: 0 }
    }
}

impl DecodedBlock {
    /// Copies the block's next output bytes from `buffer` to `output`, and returns the number of bytes written.
    pub fn read_output(&mut self, buffer: &[u8], output: &mut [u8]) -> usize {
        match &mut self.cursor {
            BlockCursor::RunLengthEncoded(decoder) => decoder.decode_runs(&buffer[..self.buffered_len], output),
            BlockCursor::Decoded { read_index } => {
                let len = output.len().min(self.buffered_len - *read_index);
                output[..len].copy_from_slice(&buffer[*read_index..*read_index + len]);
                *read_index += len;
                len
            }
        }
    }

    /// Returns whether all output of the block in `buffer` has been read.
    pub fn is_exhausted(&self, buffer: &[u8]) -> bool {
        match self.cursor {
            BlockCursor::RunLengthEncoded(decoder) => decoder.is_finished(&buffer[..self.buffered_len]),
            BlockCursor::Decoded { read_index } => read_index == self.buffered_len,
        }
    }
}

/// The tables and buffers for decoding a block. They are reused for consecutive blocks, and grow on demand.
#[derive(Default)]
pub struct BlockDecoder {
    huffman_decoder: HuffmanDecoder,
    column: BwtColumn,
    inverse_bwt: InverseBwt,
    scratch_buffer: Vec<u8>,
}

/// The header fields of a parsed block, and the bit offset of its end.
pub struct BlockHeader {
    declared_crc: u32,
    is_randomized: bool,
    /// The index of the original data among the sorted rotations.
    origin: usize,
    end_bit_offset: u64,
}

impl BlockDecoder {
    /// Runs the stages that read `input`, and keeps the resulting BWT column. The block's marker is at the bit offset
    /// `start_bit`, 0 to 7.
    pub fn parse_block(&mut self, input: &[u8], start_bit: u32) -> Result<BlockHeader, BlockError> {
        let mut reader = BitReader::new(input, start_bit);
        let result = self.read_header_and_symbols(&mut reader);
        if reader.is_past_end() { Err(BlockError::Truncated) } else { result }
    }

    fn read_header_and_symbols(&mut self, reader: &mut BitReader) -> Result<BlockHeader, BlockError> {
        reader.read_bits(MARKER_BITS);
        let declared_crc = reader.read_bits(32) as u32;
        let is_randomized = reader.read_bits(1) == 1;
        let origin = reader.read_bits(24) as usize;

        // The symbol map lists the byte values that occur in the block, which form the initial move-to-front list.
        let mut mtf_list = [0; 256];
        let mut used_byte_count = 0;
        for high_nibble in iterate_set_bits(reader.read_bits(16)) {
            for low_nibble in iterate_set_bits(reader.read_bits(16)) {
                mtf_list[used_byte_count] = (high_nibble << 4) | low_nibble;
                used_byte_count += 1;
            }
        }
        if used_byte_count == 0 {
            return Err(BlockError::EmptySymbolMap);
        }
        self.huffman_decoder.read_tables(reader, used_byte_count)?;
        self.column.read_symbols(reader, &mut self.huffman_decoder, mtf_list)?;
        if origin >= self.column.len {
            return Err(BlockError::InvalidOrigin { origin: origin as u32, block_len: self.column.len as u32 });
        }
        Ok(BlockHeader { declared_crc, is_randomized, origin, end_bit_offset: reader.get_bit_offset() })
    }

    /// Runs the stages that follow [`parse_block`](Self::parse_block), verifies the checksum, and stores the block's
    /// data in `buffer`.
    pub fn reconstruct_block(&mut self, header: BlockHeader, buffer: &mut Vec<u8>) -> Result<DecodedBlock, BlockError> {
        let rle_len = self.column.len;
        let rle_data = get_scratch_slice(buffer, rle_len);
        self.inverse_bwt.invert_column(&mut self.column, header.origin, &mut self.scratch_buffer, rle_data);
        if header.is_randomized {
            derandomize_block(rle_data);
        }

        let output = get_scratch_slice(&mut self.scratch_buffer, (2 * rle_len + 1024).min(MAX_BUFFER_LEN));
        let mut rle_decoder = RleDecoder::default();
        let mut digest = Digest::new(CrcAlgorithm::Crc32Bzip2);
        let mut pass_count = 0;
        let mut output_len = 0;
        while !rle_decoder.is_finished(rle_data) {
            output_len = rle_decoder.decode_runs(rle_data, output);
            digest.update(&output[..output_len]);
            pass_count += 1;
        }
        let crc = digest.finalize() as u32;
        if crc != header.declared_crc {
            return Err(BlockError::ChecksumMismatch { expected: header.declared_crc, actual: crc });
        }
        // If one pass produced all output, `buffer` stores that output. Otherwise `buffer` retains the RLE data, which
        // `read_output` decodes again.
        let (buffered_len, cursor) = if pass_count == 1 {
            std::mem::swap(buffer, &mut self.scratch_buffer);
            (output_len, BlockCursor::default())
        } else {
            (rle_len, BlockCursor::RunLengthEncoded(RleDecoder::default()))
        };
        Ok(DecodedBlock { crc, end_bit_offset: header.end_bit_offset, rle_len, buffered_len, cursor })
    }
}

/// Returns the indexes of the set bits in a 16-bit `bitmap`. Index 0 is the most significant bit.
fn iterate_set_bits(bitmap: u64) -> impl Iterator<Item = u8> {
    (0..16).filter(move |index| (bitmap << index) & 0x8000 != 0)
}
