//! Decodes bzip2 files. This module parses stream headers and trailers; the blocks are decoded on multiple threads.
//!
//! No byte of a block is returned before the block's checksum has been verified.
//!
//! # Stored format
//! The end of every block is a resume point. Its state has 6 bytes:
//!
//! | Byte index | Content |
//! |---|---|
//! | 0 | the number of bits of the first input byte that are already consumed, 0 to 7 |
//! | 1 | the stream's level, 1 to 9 |
//! | 2-5 | the combined checksum of the stream's preceding blocks, big-endian |

mod bits;
pub(super) mod block;
mod buffer;
mod column;
mod error;
mod huffman;
mod inverse_bwt;
mod marker;
mod mtf;
mod randomization;
mod rle;
mod scheduler;
mod window;

use s3unpack_core::{Error, Result};

use self::bits::BitReader;
use self::block::DecodedBlock;
use self::error::BlockError;
use self::marker::{BLOCK_MARKER, END_OF_STREAM_MARKER, MARKER_BITS};
use self::scheduler::BlockScheduler;
use super::decoder::ResumePoint;
use super::driver::DecoderStateMachine;
use super::error::{CodecError, Corruption};
use super::framing::{count_padding_bytes, matches_magic};
use super::input::CompressedInput;
use super::output::OutputBuffer;
use super::resources::Resources;

const MAGIC: &[u8] = b"BZh";
/// The length of the magic number and the level digit.
const STREAM_HEADER_LEN: usize = 4;
const CRC_BITS: u32 = 32;

#[derive(Clone, Copy)]
struct StreamState {
    /// The maximum length of a block before run-length decoding, in units of 100,000 bytes.
    level: u8,
    /// The combined checksum of the stream's decoded blocks.
    crc: u32,
}

/// Decodes all streams of a file.
pub(super) struct Bzip2Decoder<'a> {
    /// The bit offset in the file of the next block, end-of-stream marker or stream header.
    bit_offset: u64,
    /// `None` between streams.
    stream: Option<StreamState>,
    /// The block whose output is being copied to the caller.
    current_block: DecodedBlock,
    scheduler: BlockScheduler<'a>,
}

impl<'a> Bzip2Decoder<'a> {
    pub const FORMAT_NAME: &'static str = "bzip2";

    /// Creates a decoder at `resume_point` or at the start of the file, and reserves the memory for one thread.
    pub fn new(resume_point: Option<&ResumePoint>, resources: &'a dyn Resources) -> Result<Self> {
        let input_offset = resume_point.map_or(0, |point| point.input);
        let (consumed_bits, stream) = match resume_point.map_or(&[][..], |point| &point.state) {
            [] => (0, None),
            &[consumed_bits @ 0..8, level @ 1..=9, crc_0, crc_1, crc_2, crc_3] => {
                (consumed_bits, Some(StreamState { level, crc: u32::from_be_bytes([crc_0, crc_1, crc_2, crc_3]) }))
            }
            _ => return Err(CodecError::UnsupportedResumeState { format: "bzip2" }.into()),
        };
        let bit_offset = input_offset.checked_mul(8).ok_or(CodecError::UnsupportedResumeState { format: "bzip2" })?;
        Ok(Self {
            bit_offset: bit_offset + u64::from(consumed_bits),
            stream,
            current_block: DecodedBlock::default(),
            scheduler: BlockScheduler::new(input_offset, resources)?,
        })
    }

    /// Consumes padding bytes or one stream header from `input`. Returns whether `input` has ended.
    fn read_stream_header(&mut self, input: &mut CompressedInput) -> Result<bool> {
        let format = Self::FORMAT_NAME;
        let offset = self.bit_offset / 8;
        let data = self.scheduler.window.read_at_least(input, offset, STREAM_HEADER_LEN);
        let consumed_len = match (count_padding_bytes(data), data) {
            (padding_len @ 1.., _) if offset > 0 => padding_len,
            (_, &[b'B', b'Z', b'h', level_digit @ b'1'..=b'9', ..]) => {
                self.stream = Some(StreamState { level: level_digit - b'0', crc: 0 });
                STREAM_HEADER_LEN
            }
            (_, []) if offset > 0 => return input.fill_buf().map(<[u8]>::is_empty),
            _ if data.len() < STREAM_HEADER_LEN && matches_magic(data, MAGIC) => {
                return Err(get_end_of_input_error(input));
            }
            _ if offset > 0 => return Err(CodecError::TrailingData { format, offset }.into()),
            (_, &[b'B', b'Z', b'h', level_digit, ..]) => {
                let expected = "a digit from 1 to 9";
                let cause = Corruption::InvalidField { field: "level", expected, actual: level_digit.into() };
                return Err(self.to_corrupt_error(cause));
            }
            _ => {
                let actual = data[..data.len().min(MAGIC.len())].to_vec();
                return Err(CodecError::InvalidMagic { format, expected: MAGIC, actual }.into());
            }
        };
        self.bit_offset += 8 * consumed_len as u64;
        Ok(false)
    }

    fn decode_next_block(&mut self, input: &mut CompressedInput, stream: StreamState) -> Result<()> {
        let block = match self.scheduler.decode_block(input, self.bit_offset, &self.current_block)? {
            Ok(block) => block,
            Err(BlockError::Truncated) => return Err(get_end_of_input_error(input)),
            Err(error) => return Err(self.to_corrupt_error(error.into())),
        };
        let max_len = usize::from(stream.level) * 100_000;
        if block.rle_len > max_len {
            return Err(self.to_corrupt_error(Corruption::BlockTooLong { max_len, actual_len: block.rle_len }));
        }
        self.current_block = block;
        self.bit_offset = self.bit_offset / 8 * 8 + block.end_bit_offset;
        self.stream = Some(StreamState { crc: stream.crc.rotate_left(1) ^ block.crc, ..stream });
        Ok(())
    }

    /// Verifies the checksum that follows the end-of-stream marker, and advances to the next byte boundary.
    fn finish_stream(&mut self, input: &mut CompressedInput, stream: StreamState) -> Result<()> {
        let crc_bit_offset = self.bit_offset + u64::from(MARKER_BITS);
        let expected = self.read_bits_at(input, crc_bit_offset, CRC_BITS)? as u32;
        if expected != stream.crc {
            let cause = Corruption::ChecksumMismatch { scope: "stream", expected, actual: stream.crc };
            return Err(self.to_corrupt_error(cause));
        }
        self.bit_offset = (crc_bit_offset + u64::from(CRC_BITS)).next_multiple_of(8);
        self.stream = None;
        Ok(())
    }

    /// Returns the `bit_count` bits, at most 48, that start at `bit_offset` in the file.
    fn read_bits_at(&mut self, input: &mut CompressedInput, bit_offset: u64, bit_count: u32) -> Result<u64> {
        let data = self.scheduler.window.read_up_to(input, bit_offset / 8, 7);
        let mut reader = BitReader::new(data, bit_offset as u32 % 8);
        let value = reader.read_bits(bit_count);
        if reader.is_past_end() { Err(get_end_of_input_error(input)) } else { Ok(value) }
    }

    /// Returns a [`CodecError::Corrupt`] at `self.bit_offset`. The input's offset is greater, because of read-ahead.
    fn to_corrupt_error(&self, source: Corruption) -> Error {
        CodecError::Corrupt { format: Self::FORMAT_NAME, offset: self.bit_offset / 8, source }.into()
    }
}

impl DecoderStateMachine for Bzip2Decoder<'_> {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        if !self.current_block.is_exhausted(&self.scheduler.block_buffer) {
            let written_len = self.current_block.read_output(&self.scheduler.block_buffer, output.unfilled_mut());
            output.advance(written_len);
            return Ok(false);
        }
        self.scheduler.window.release_before(self.bit_offset / 8);
        let Some(stream) = self.stream else { return self.read_stream_header(input) };
        if output.is_resume_point_requested() {
            let state = [&[self.bit_offset as u8 % 8, stream.level][..], &stream.crc.to_be_bytes()].concat();
            output.record_point(ResumePoint { input: self.bit_offset / 8, output: output.offset(), state });
        }
        match self.read_bits_at(input, self.bit_offset, MARKER_BITS)? {
            BLOCK_MARKER => self.decode_next_block(input, stream)?,
            END_OF_STREAM_MARKER => self.finish_stream(input, stream)?,
            actual => {
                let expected = "0x314159265359 or 0x177245385090";
                return Err(self.to_corrupt_error(Corruption::InvalidField {
                    field: "block marker",
                    expected,
                    actual,
                }));
            }
        }
        Ok(false)
    }
}

/// Returns the read error that ended `input`, or a truncation error if there was none.
fn get_end_of_input_error(input: &mut CompressedInput) -> Error {
    input.fill_buf().err().unwrap_or_else(|| input.to_truncated_error())
}
