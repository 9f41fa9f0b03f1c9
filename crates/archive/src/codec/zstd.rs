//! Decodes Zstandard frames (RFC 8878) with libzstd. The window is reserved before libzstd allocates it.

use s3unpack_core::{Error, Result};
use zstd::zstd_safe::{self, DCtx, DParameter, FrameHeaderStatus, InBuffer, OutBuffer, ResetDirective};

use super::error::{CodecError, Corruption};
use super::framing::{is_skippable_frame, matches_magic};
use super::input::CompressedInput;
use super::member_decoder::MemberDecoder;
use super::memory::DecoderMemory;
use super::output::OutputBuffer;

/// The memory that libzstd uses in addition to the window: its tables and three block buffers.
const CONTEXT_OVERHEAD_BYTES: u64 = 640 << 10;
/// The base-2 logarithm of the largest window that libzstd supports. The memory budget sets the effective limit.
const MAX_WINDOW_LOG: u32 = if cfg!(target_pointer_width = "64") { 31 } else { 30 };

/// Decodes one frame at a time.
#[derive(Default)]
pub(super) struct ZstdDecoder {
    context: Option<DCtx<'static>>,
    /// The maximum input length of the next `decompress_stream` call. A failed call does not report its output, so each
    /// call receives at most one block, and no input while libzstd still buffers output of the previous block.
    next_input_len: usize,
}

impl MemberDecoder for ZstdDecoder {
    const FORMAT_NAME: &'static str = "zstd";
    const MAGIC: &'static [u8] = &[0x28, 0xb5, 0x2f, 0xfd];

    fn is_member_prefix(prefix: &[u8]) -> bool {
        matches_magic(prefix, Self::MAGIC) || is_skippable_frame(prefix)
    }

    fn start_member(&mut self, input: &mut CompressedInput, memory: &mut DecoderMemory) -> Result<()> {
        self.next_input_len = Self::MAGIC.len();
        let header = loop {
            let status = zstd_safe::get_frame_header(input.peek_exact(self.next_input_len)?);
            match status.map_err(|code| convert_zstd_error(input, code))? {
                FrameHeaderStatus::Complete(header) => break header,
                FrameHeaderStatus::Incomplete { src_size } => self.next_input_len = src_size,
            }
        };
        if header.dictID != 0 && !is_skippable_frame(input.peek(1)?) {
            let error = CodecError::DictionaryRequired { format: Self::FORMAT_NAME, dictionary_id: header.dictID };
            return Err(error.into());
        }
        // `frameContentSize` is `u64::MAX` if the frame does not declare it.
        let required_bytes = header.windowSize.min(header.frameContentSize).saturating_add(CONTEXT_OVERHEAD_BYTES);
        if required_bytes > memory.limit_bytes() {
            self.context = None;
            memory.reserve_at_least(required_bytes, "the zstd window")?;
        }
        let context = self.context.get_or_insert_with(DCtx::create);
        context
            .reset(ResetDirective::SessionOnly)
            .and_then(|_| context.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG)))
            .map_err(|code| convert_zstd_error(input, code))?;
        Ok(())
    }

    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        _memory: &mut DecoderMemory,
    ) -> Result<bool> {
        let data = if self.next_input_len == 0 { &[] } else { input.fill_buf()? };
        if data.is_empty() && self.next_input_len > 0 {
            return Err(input.to_truncated_error());
        }
        let mut source = InBuffer::around(&data[..data.len().min(self.next_input_len)]);
        let mut destination = OutBuffer::around(output.unfilled_mut());
        let result = self.context.get_or_insert_with(DCtx::create).decompress_stream(&mut destination, &mut source);
        let consumed_len = source.pos();
        let written_len = destination.pos();
        let suggested_input_len = result.map_err(|code| convert_zstd_error(input, code))?;
        input.consume(consumed_len);
        output.advance(written_len);
        self.next_input_len = if output.is_full() { 0 } else { suggested_input_len };
        Ok(suggested_input_len == 0)
    }
}

fn convert_zstd_error(input: &CompressedInput, error_code: usize) -> Error {
    input.to_corrupt_error(Corruption::from_decoder_error(zstd_safe::get_error_name(error_code).to_lowercase()))
}
