//! Decodes LZ4 frames: standard, legacy and skippable.
//!
//! `lz4_flex` decodes the blocks, and this module parses the frames. `lz4_flex::frame::FrameDecoder` (version 1.0) is
//! unsuitable for three reasons:
//! - It returns `Ok(0)` after an empty compressed block as well as at the end of a frame, so a frame that is truncated
//!   after such a block appears complete.
//! - It rejects valid input: an empty uncompressed block, and a legacy frame that is followed by another frame.
//! - It allocates its buffers without exposing the block size, so their memory cannot be reserved first.

use std::hash::Hasher;
use std::ops::Range;

use lz4_flex::block::{decompress_into, decompress_into_with_dict};
use s3unpack_core::Result;
use twox_hash::XxHash32;

use super::error::{CodecError, Corruption};
use super::framing::{is_skippable_frame, matches_magic};
use super::input::CompressedInput;
use super::member_decoder::MemberDecoder;
use super::memory::DecoderMemory;
use super::output::OutputBuffer;

const LEGACY_MAGIC: [u8; 4] = [0x02, 0x21, 0x4c, 0x18];
/// The uncompressed length of every block of a legacy frame except the last.
const LEGACY_BLOCK_LEN: usize = 8 << 20;
/// The maximum compressed length of a legacy block (`LZ4_COMPRESSBOUND`).
const MAX_LEGACY_COMPRESSED_LEN: usize = LEGACY_BLOCK_LEN + LEGACY_BLOCK_LEN / 255 + 16;
/// The maximum match distance.
const WINDOW_LEN: usize = 64 << 10;
/// The maximum number of output bytes per compressed byte.
const MAX_EXPANSION_RATIO: usize = 255;

// The bits of the frame descriptor's FLG byte.
const FLAG_INDEPENDENT_BLOCKS: u8 = 0x20;
const FLAG_BLOCK_CHECKSUMS: u8 = 0x10;
const FLAG_CONTENT_SIZE: u8 = 0x08;
const FLAG_CONTENT_CHECKSUM: u8 = 0x04;
const FLAG_DICTIONARY_ID: u8 = 0x01;
/// The bit of a block's size field that marks uncompressed data.
const UNCOMPRESSED_BLOCK_BIT: u32 = 1 << 31;

/// Decodes one frame at a time.
#[derive(Default)]
pub(super) struct Lz4Decoder {
    /// The state of the current frame, or `None` after a skippable frame.
    frame: Option<FrameState>,
    /// Receives a block that might not fit in the caller's buffer.
    block_buffer: Vec<u8>,
    /// The part of `block_buffer` that has not been copied to the caller.
    pending_range: Range<usize>,
}

#[derive(Clone, Copy)]
struct BlockHeader {
    /// The length of the block's data in the input, without its checksum.
    data_len: usize,
    is_compressed: bool,
}

/// The parameters of a frame, and the state that persists between its blocks.
#[derive(Default)]
struct FrameState {
    is_legacy: bool,
    flags: u8,
    max_block_len: usize,
    declared_output_len: Option<u64>,
    output_len: u64,
    content_hasher: XxHash32,
    /// The most recent output, if blocks are linked.
    window: Vec<u8>,
}

impl FrameState {
    fn new_legacy() -> Self {
        Self { is_legacy: true, flags: FLAG_INDEPENDENT_BLOCKS, max_block_len: LEGACY_BLOCK_LEN, ..Self::default() }
    }

    /// Reads and validates the frame descriptor, which follows the magic number.
    fn read_descriptor(input: &mut CompressedInput) -> Result<Self> {
        let flags = input.peek_exact(1)?[0];
        let content_size_len = if flags & FLAG_CONTENT_SIZE != 0 { 8 } else { 0 };
        let dictionary_id_len = if flags & FLAG_DICTIONARY_ID != 0 { 4 } else { 0 };
        let descriptor_len = 3 + content_size_len + dictionary_id_len;
        let (fields, checksum) = input.peek_exact(descriptor_len)?.split_at(descriptor_len - 1);
        let block_descriptor = fields[1];
        let (content_size, dictionary_id) = fields[2..].split_at(content_size_len);
        let declared_output_len = content_size.first_chunk().copied().map(u64::from_le_bytes);
        let dictionary_id = dictionary_id.first_chunk().copied().map(u32::from_le_bytes);

        let expected = u32::from(checksum[0]);
        let actual = (XxHash32::oneshot(0, fields) >> 8) & 0xff;
        if expected != actual {
            return Err(input.to_corrupt_error(Corruption::ChecksumMismatch { scope: "header", expected, actual }));
        }
        if flags & 0xc2 != 0x40 {
            let expected = "version 1 with the reserved bit clear";
            let cause = Corruption::InvalidField { field: "frame flags", expected, actual: flags.into() };
            return Err(input.to_corrupt_error(cause));
        }
        if block_descriptor & 0xcf != 0x40 {
            let expected = "0x40, 0x50, 0x60 or 0x70";
            let cause =
                Corruption::InvalidField { field: "block size code", expected, actual: block_descriptor.into() };
            return Err(input.to_corrupt_error(cause));
        }
        if let Some(dictionary_id) = dictionary_id {
            return Err(CodecError::DictionaryRequired { format: input.format(), dictionary_id }.into());
        }
        input.consume(descriptor_len);
        let max_block_len = 1 << (8 + 2 * (block_descriptor >> 4));
        Ok(Self { flags, max_block_len, declared_output_len, ..Self::default() })
    }

    /// Returns the header of the next block, or `None` once the end of the frame has been read and verified.
    fn read_block_header(&self, input: &mut CompressedInput) -> Result<Option<BlockHeader>> {
        if self.is_legacy {
            return self.read_legacy_block_header(input);
        }
        let size_field = input.read_u32_le()?;
        if size_field == 0 {
            self.verify_content(input)?;
            return Ok(None);
        }
        let data_len = (size_field & !UNCOMPRESSED_BLOCK_BIT) as usize;
        if data_len > self.max_block_len {
            let cause = Corruption::BlockTooLong { max_len: self.max_block_len, actual_len: data_len };
            return Err(input.to_corrupt_error(cause));
        }
        Ok(Some(BlockHeader { data_len, is_compressed: size_field & UNCOMPRESSED_BLOCK_BIT == 0 }))
    }

    /// Returns the header of the next legacy block, or `None` at the end of the frame. A legacy frame has no end mark:
    /// it ends at the first 4 bytes that are not a valid block length.
    fn read_legacy_block_header(&self, input: &mut CompressedInput) -> Result<Option<BlockHeader>> {
        // Only the last block can be short, so 1 to 3 bytes after a full block are a truncated length field.
        let size_field = match input.peek(4)?.len() {
            1.. if self.output_len.is_multiple_of(LEGACY_BLOCK_LEN as u64) => input.peek_exact(4)?,
            _ => input.peek(4)?,
        };
        let data_len = size_field.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes) as usize);
        if !(1..=MAX_LEGACY_COMPRESSED_LEN).contains(&data_len) {
            return Ok(None);
        }
        input.consume(4);
        Ok(Some(BlockHeader { data_len, is_compressed: true }))
    }

    /// Verifies the declared content size, and the content checksum that follows the end mark.
    fn verify_content(&self, input: &mut CompressedInput) -> Result<()> {
        if let Some(expected) = self.declared_output_len
            && expected != self.output_len
        {
            return Err(input.to_corrupt_error(Corruption::LengthMismatch { expected, actual: self.output_len }));
        }
        if self.flags & FLAG_CONTENT_CHECKSUM != 0 {
            let expected = input.read_u32_le()?;
            let actual = self.content_hasher.finish_32();
            if expected != actual {
                return Err(input.to_corrupt_error(Corruption::ChecksumMismatch {
                    scope: "content",
                    expected,
                    actual,
                }));
            }
        }
        Ok(())
    }

    /// Decodes the block that follows `header` into `output`, and returns its uncompressed length.
    fn decode_block(&mut self, input: &mut CompressedInput, header: BlockHeader, output: &mut [u8]) -> Result<usize> {
        let checksum_len = if self.flags & FLAG_BLOCK_CHECKSUMS != 0 { 4 } else { 0 };
        let (data, checksum) = input.peek_exact(header.data_len + checksum_len)?.split_at(header.data_len);
        if let Some(checksum) = checksum.first_chunk() {
            let expected = u32::from_le_bytes(*checksum);
            let actual = XxHash32::oneshot(0, data);
            if expected != actual {
                return Err(input.to_corrupt_error(Corruption::ChecksumMismatch { scope: "block", expected, actual }));
            }
        }
        let result = if !header.is_compressed {
            output[..data.len()].copy_from_slice(data);
            Ok(data.len())
        } else if self.window.is_empty() {
            decompress_into(data, output)
        } else {
            decompress_into_with_dict(data, output, &self.window)
        };
        let written_len = result.map_err(|error| input.to_corrupt_error(Corruption::from_decoder_error(error)))?;
        input.consume(header.data_len + checksum_len);
        self.record_output(&output[..written_len]);
        Ok(written_len)
    }

    fn record_output(&mut self, block: &[u8]) {
        self.output_len += block.len() as u64;
        if self.flags & FLAG_CONTENT_CHECKSUM != 0 {
            self.content_hasher.write(block);
        }
        if self.flags & FLAG_INDEPENDENT_BLOCKS == 0 {
            // `window` is trimmed only at twice `WINDOW_LEN`, so that each small block does not move the entire window.
            if self.window.len() + block.len() > 2 * WINDOW_LEN {
                self.window.drain(..self.window.len() - WINDOW_LEN.saturating_sub(block.len()));
            }
            self.window.extend_from_slice(&block[block.len().saturating_sub(WINDOW_LEN)..]);
        }
    }
}

impl MemberDecoder for Lz4Decoder {
    const FORMAT_NAME: &'static str = "LZ4";
    const MAGIC: &'static [u8] = &[0x04, 0x22, 0x4d, 0x18];

    fn is_member_prefix(prefix: &[u8]) -> bool {
        matches_magic(prefix, Self::MAGIC) || matches_magic(prefix, &LEGACY_MAGIC) || is_skippable_frame(prefix)
    }

    fn start_member(&mut self, input: &mut CompressedInput, memory: &mut DecoderMemory) -> Result<()> {
        self.frame = None;
        self.pending_range = 0..0;
        let frame = match input.read_array()? {
            magic if is_skippable_frame(&magic) => {
                let frame_len = input.read_u32_le()?;
                return input.skip_bytes(frame_len.into());
            }
            LEGACY_MAGIC => FrameState::new_legacy(),
            _ => FrameState::read_descriptor(input)?,
        };
        // The reservation covers one compressed block, one uncompressed block, and the window.
        memory.reserve_at_least((2 * frame.max_block_len + 3 * WINDOW_LEN) as u64, "LZ4 blocks")?;
        self.frame = Some(frame);
        Ok(())
    }

    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        _memory: &mut DecoderMemory,
    ) -> Result<bool> {
        if !self.pending_range.is_empty() {
            self.pending_range.start += output.write_bytes(&self.block_buffer[self.pending_range.clone()]);
            return Ok(false);
        }
        let Some(frame) = &mut self.frame else { return Ok(true) };
        let Some(header) = frame.read_block_header(input)? else { return Ok(true) };
        let expansion_ratio = if header.is_compressed { MAX_EXPANSION_RATIO } else { 1 };
        let max_output_len = frame.max_block_len.min(expansion_ratio * header.data_len);
        if let Some(destination) = output.unfilled_mut().get_mut(..max_output_len) {
            let written_len = frame.decode_block(input, header, destination)?;
            output.advance(written_len);
        } else {
            if self.block_buffer.len() < max_output_len {
                // The old `block_buffer` is freed first, because the reservation covers only one buffer.
                self.block_buffer = Vec::new();
                self.block_buffer = vec![0; max_output_len.next_power_of_two()];
            }
            self.pending_range = 0..frame.decode_block(input, header, &mut self.block_buffer[..max_output_len])?;
        }
        Ok(false)
    }
}
