//! Decodes gzip members (RFC 1952): a header, a deflate stream, and a trailer with the CRC-32 and length of the output.
//!
//! # Stored format
//! A resume point between members has an empty state. Inside a member the state is:
//!
//! | Bytes | Content |
//! |---|---|
//! | 4 | the CRC-32 of the member's output before the point, little-endian |
//! | 4 | the length of that output modulo 2^32, little-endian |
//! | remaining | the state of [`deflate`](super::deflate) |

use crc32fast::Hasher;
use s3unpack_core::Result;

use super::deflate::DeflateDecoder;
use super::error::{CodecError, Corruption};
use super::framing::matches_magic;
use super::input::CompressedInput;
use super::member_decoder::MemberDecoder;
use super::memory::DecoderMemory;
use super::output::OutputBuffer;

// The bits of the header's FLG byte (RFC 1952, section 2.3.1).
const FHCRC: u8 = 2;
const FEXTRA: u8 = 4;
const FNAME: u8 = 8;
const FCOMMENT: u8 = 16;
const RESERVED_FLAGS: u8 = 0xe0;

const COMPRESSION_METHOD_DEFLATE: u8 = 8;

/// Decodes one gzip member at a time.
#[derive(Default)]
pub(super) struct GzipDecoder {
    deflate_decoder: DeflateDecoder,
    digest: OutputDigest,
}

/// The CRC-32 and the length modulo 2^32 of the member's output so far.
#[derive(Clone, Default)]
struct OutputDigest {
    hasher: Hasher,
    len: u32,
}

impl OutputDigest {
    fn update(&mut self, data: &[u8]) {
        self.hasher.update(data);
        self.len = self.len.wrapping_add(data.len() as u32);
    }

    fn compute_crc(&self) -> u32 {
        self.hasher.clone().finalize()
    }
}

impl GzipDecoder {
    fn verify_trailer(&self, input: &mut CompressedInput) -> Result<()> {
        let expected = input.read_u32_le()?;
        let actual = self.digest.compute_crc();
        if expected != actual {
            return Err(input.to_corrupt_error(Corruption::ChecksumMismatch { scope: "CRC-32", expected, actual }));
        }
        let expected = u64::from(input.read_u32_le()?);
        let actual = u64::from(self.digest.len);
        if expected != actual {
            return Err(input.to_corrupt_error(Corruption::LengthMismatch { expected, actual }));
        }
        Ok(())
    }
}

impl MemberDecoder for GzipDecoder {
    const FORMAT_NAME: &'static str = "gzip";
    const MAGIC: &'static [u8] = &[0x1f, 0x8b, COMPRESSION_METHOD_DEFLATE];

    fn from_state(state: &[u8]) -> Result<Self> {
        let (crc, state) =
            state.split_first_chunk().ok_or(CodecError::UnsupportedResumeState { format: Self::FORMAT_NAME })?;
        let (len, deflate_state) =
            state.split_first_chunk().ok_or(CodecError::UnsupportedResumeState { format: Self::FORMAT_NAME })?;
        let hasher = Hasher::new_with_initial(u32::from_le_bytes(*crc));
        let digest = OutputDigest { hasher, len: u32::from_le_bytes(*len) };
        Ok(Self { deflate_decoder: DeflateDecoder::from_state(deflate_state)?, digest })
    }

    fn is_member_prefix(prefix: &[u8]) -> bool {
        matches_magic(prefix, &Self::MAGIC[..2])
    }

    /// Checks that FLG, XFL and OS have common values, because the 3-byte magic number alone occurs once per 16 MB of
    /// random data.
    fn is_plausible_header(data: &[u8]) -> bool {
        matches!(data, [_, _, _, ..0x20, _, _, _, _, 0 | 2 | 4, ..0x20 | 255, ..])
    }

    fn start_member(&mut self, input: &mut CompressedInput, _memory: &mut DecoderMemory) -> Result<()> {
        self.deflate_decoder.reset();
        self.digest.hasher.reset();
        self.digest.len = 0;
        read_header(input)
    }

    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        _memory: &mut DecoderMemory,
    ) -> Result<bool> {
        if let Some(point) = self.deflate_decoder.find_resume_point(input, output)? {
            let mut digest = self.digest.clone();
            digest.update(point.get_pending_output());
            let gzip_state = [digest.compute_crc(), digest.len].map(u32::to_le_bytes);
            output.record_point(point.to_resume_point(output.offset(), gzip_state.as_flattened()));
        }
        let previous_len = output.filled().len();
        let has_ended = self.deflate_decoder.inflate_input(input, output)?;
        self.digest.update(&output.filled()[previous_len..]);
        if has_ended {
            self.verify_trailer(input)?;
        }
        Ok(has_ended)
    }
}

/// Validates and consumes a gzip header. Its file name and modification time are ignored, because the output name is
/// derived from the source's key.
fn read_header(input: &mut CompressedInput) -> Result<()> {
    let fixed_fields: [u8; 10] = input.read_array()?;
    let [_, _, method, flags, ..] = fixed_fields;
    if method != COMPRESSION_METHOD_DEFLATE {
        let cause = Corruption::InvalidField { field: "compression method", expected: "0x8", actual: method.into() };
        return Err(input.to_corrupt_error(cause));
    }
    if flags & RESERVED_FLAGS != 0 {
        let cause = Corruption::InvalidField { field: "header flags", expected: "at most 0x1f", actual: flags.into() };
        return Err(input.to_corrupt_error(cause));
    }
    let mut header_hasher = (flags & FHCRC != 0).then(Hasher::new);
    let mut hash_bytes = |data: &[u8]| {
        if let Some(hasher) = &mut header_hasher {
            hasher.update(data);
        }
    };
    hash_bytes(&fixed_fields);
    if flags & FEXTRA != 0 {
        let len_field = input.read_array()?;
        hash_bytes(&len_field);
        let extra_len = u16::from_le_bytes(len_field).into();
        hash_bytes(input.peek_exact(extra_len)?);
        input.consume(extra_len);
    }
    for string_flag in [FNAME, FCOMMENT] {
        if flags & string_flag != 0 {
            skip_zero_terminated_string(input, &mut hash_bytes)?;
        }
    }
    if let Some(hasher) = header_hasher {
        let expected = u32::from(u16::from_le_bytes(input.read_array()?));
        let actual = hasher.finalize() & 0xffff;
        if expected != actual {
            return Err(input.to_corrupt_error(Corruption::ChecksumMismatch { scope: "header", expected, actual }));
        }
    }
    Ok(())
}

/// Consumes a string of any length and its terminator without buffering them, and passes them to `hash_bytes`.
fn skip_zero_terminated_string(input: &mut CompressedInput, mut hash_bytes: impl FnMut(&[u8])) -> Result<()> {
    loop {
        input.peek_exact(1)?;
        let data = input.fill_buf()?;
        let terminator_index = memchr::memchr(0, data);
        let len = terminator_index.map_or(data.len(), |index| index + 1);
        hash_bytes(&data[..len]);
        input.consume(len);
        if terminator_index.is_some() {
            return Ok(());
        }
    }
}
