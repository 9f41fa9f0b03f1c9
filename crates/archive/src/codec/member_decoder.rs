//! The interface of formats whose files are a sequence of independent members: gzip members, xz streams, and zstd and
//! LZ4 frames.

use s3unpack_core::Result;

use super::error::CodecError;
use super::framing::{count_padding_bytes, matches_magic};
use super::input::CompressedInput;
use super::memory::DecoderMemory;
use super::output::OutputBuffer;

/// The number of bytes that distinguish a member from trailing data.
const PREFIX_LEN: usize = 4;

/// Decodes one member at a time. An instance is reused for consecutive members.
pub(super) trait MemberDecoder: Default + 'static {
    /// The name of the format in error messages.
    const FORMAT_NAME: &'static str;
    /// The magic number of a standard member, as opposed to a legacy or skippable frame.
    const MAGIC: &'static [u8];

    /// Restores a decoder inside a member from the non-empty `state` of a resume point.
    fn from_state(_state: &[u8]) -> Result<Self> {
        Err(CodecError::UnsupportedResumeState { format: Self::FORMAT_NAME }.into())
    }

    /// Returns whether a member can start with `prefix`, which has [`PREFIX_LEN`] bytes except at the end of the input.
    fn is_member_prefix(prefix: &[u8]) -> bool {
        matches_magic(prefix, Self::MAGIC)
    }

    /// Returns whether `data`, which starts with [`MAGIC`](Self::MAGIC), is probably a header and not a false positive.
    fn is_plausible_header(_data: &[u8]) -> bool {
        true
    }

    /// Resets the decoder, reads a member's header and reserves the memory that the member requires.
    fn start_member(&mut self, input: &mut CompressedInput, memory: &mut DecoderMemory) -> Result<()>;

    /// Consumes some input or produces some output. Returns `true` once the member has ended and its checksums have
    /// been verified. `output` is not full.
    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        memory: &mut DecoderMemory,
    ) -> Result<bool>;
}

/// Skips the padding before the next member. Returns `false` at the end of the input. The first member must start at
/// offset 0.
pub(super) fn seek_next_member<M: MemberDecoder>(input: &mut CompressedInput) -> Result<bool> {
    let format = M::FORMAT_NAME;
    if input.offset() == 0 {
        let prefix = input.peek(PREFIX_LEN)?;
        if !M::is_member_prefix(prefix) {
            let actual = prefix[..prefix.len().min(M::MAGIC.len())].to_vec();
            return Err(CodecError::InvalidMagic { format, expected: M::MAGIC, actual }.into());
        }
        return Ok(true);
    }
    while let padding_len @ 1.. = count_padding_bytes(input.fill_buf()?) {
        input.consume(padding_len);
    }
    match input.peek(PREFIX_LEN)? {
        [] => Ok(false),
        prefix if M::is_member_prefix(prefix) => Ok(true),
        _ => Err(CodecError::TrailingData { format, offset: input.offset() }.into()),
    }
}
