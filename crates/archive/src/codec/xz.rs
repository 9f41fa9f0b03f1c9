//! Decodes xz streams, `.lzma` files and the LZMA data of zip members with liblzma. The dictionary is reserved before
//! liblzma allocates it.

use liblzma::stream::{self, Action, MtStreamBuilder, Status, Stream};
use s3unpack_core::{Error, Result};

use super::driver::DecoderStateMachine;
use super::error::{CodecError, Corruption};
use super::input::CompressedInput;
use super::member_decoder::MemberDecoder;
use super::memory::DecoderMemory;
use super::output::OutputBuffer;
use super::resources::Reservation;
use crate::io::read_le;

/// The start of an `.lzma` file with the default properties and a dictionary whose size is a multiple of 64 KiB.
pub(crate) const LZMA_FILE_PREFIX: &[u8] = b"\x5d\0\0";
/// The memory that liblzma uses in addition to the dictionary.
const DECODER_OVERHEAD_BYTES: u64 = 256 << 10;
const STREAM_HEADER_LEN: usize = 12;
/// The check IDs of none, CRC-32, CRC-64 and SHA-256. liblzma silently skips the verification of any other check.
const SUPPORTED_CHECK_IDS: [u8; 4] = [0, 1, 4, 10];
const RESERVATION_PURPOSE: &str = "the LZMA dictionary";
/// The maximum declared block size for parallel decoding. The limit prevents an overflow in the memory calculation.
const MAX_PARALLEL_BLOCK_LEN: u64 = (1 << 40) - 1;

/// Decodes one xz stream at a time. If block headers declare their sizes, liblzma decodes blocks on its own threads.
#[derive(Default)]
pub(super) struct XzDecoder {
    stream: Option<Stream>,
    thread_reservations: Vec<Reservation>,
    has_extra_filters: bool,
}

#[derive(Clone, Copy)]
struct BlockSizes {
    compressed_len: u64,
    uncompressed_len: u64,
}

impl BlockSizes {
    /// Returns whether a stream whose first block has these sizes should be decoded in parallel.
    ///
    /// Encoders split their input at a round size, so a first block of any other size is the only block. A worker
    /// thread would decode it through an extra buffer, which costs 25% more CPU time.
    fn is_parallelizable(&self) -> bool {
        let len = self.uncompressed_len;
        let is_round_size = len > 0 && (len.is_multiple_of(64 << 10) || len.is_multiple_of(100_000));
        is_round_size && len.max(self.compressed_len) <= MAX_PARALLEL_BLOCK_LEN
    }
}

/// The fields of a stream's first block header that determine the decoder's memory and thread count.
#[derive(Default)]
struct BlockHeader {
    dictionary_len: u64,
    sizes: Option<BlockSizes>,
    /// Whether the filter chain has a BCJ or delta filter, which the decoder applies after LZMA2.
    has_extra_filters: bool,
}

impl BlockHeader {
    /// Parses a block header (xz file format, section 3.1). Returns `None` if it is corrupt, which liblzma reports.
    fn parse(header: &[u8]) -> Option<Self> {
        let (fields, crc) = header.split_last_chunk()?;
        let [_, flags, remaining @ ..] = fields else { return None };
        if crc32fast::hash(fields) != u32::from_le_bytes(*crc) {
            return None;
        }
        let mut remaining = remaining;
        let compressed_len = if flags & 0x40 != 0 { read_varint(&mut remaining) } else { None };
        let uncompressed_len = if flags & 0x80 != 0 { read_varint(&mut remaining) } else { None };
        let filter_count = (flags & 3) + 1;
        let mut properties: &[u8] = &[];
        for _ in 0..filter_count {
            let _filter_id = read_varint(&mut remaining)?;
            let properties_len = usize::try_from(read_varint(&mut remaining)?).ok()?;
            properties = remaining.split_off(..properties_len)?;
        }
        // The last filter is LZMA2, whose only property encodes the dictionary size.
        let &[size_code @ ..=40] = properties else { return None };
        Some(Self {
            dictionary_len: u64::from(2 | (size_code & 1)) << (size_code / 2 + 11),
            sizes: compressed_len
                .zip(uncompressed_len)
                .map(|(compressed_len, uncompressed_len)| BlockSizes { compressed_len, uncompressed_len }),
            has_extra_filters: filter_count > 1,
        })
    }
}

/// Removes a variable-length integer from the start of `data`.
fn read_varint(data: &mut &[u8]) -> Option<u64> {
    let len = data.iter().take(9).position(|byte| byte & 0x80 == 0)? + 1;
    Some(data.split_off(..len)?.iter().rev().fold(0, |value, byte| (value << 7) | u64::from(byte & 0x7f)))
}

impl XzDecoder {
    /// Creates a multithreaded stream if the memory for at least two threads is available.
    fn try_create_parallel_stream(
        &mut self,
        sizes: BlockSizes,
        memory: &DecoderMemory,
    ) -> Option<Result<Stream, stream::Error>> {
        let decoder_bytes = memory.limit_bytes();
        // The factor of 2 allows for later blocks that compress less well than the first.
        let buffer_bytes = sizes.uncompressed_len + (2 * sizes.compressed_len).min(sizes.uncompressed_len);
        // One additional block is copied to the caller while the threads decode. The memory of one decoder is already
        // reserved.
        let compute_extra_bytes =
            |thread_count| thread_count * (decoder_bytes + buffer_bytes) + sizes.uncompressed_len - decoder_bytes;
        let (thread_count, reservations) =
            memory.try_reserve_for_threads(|thread_count| [compute_extra_bytes(thread_count)])?;
        self.thread_reservations = reservations;
        let limit_bytes = decoder_bytes + compute_extra_bytes(thread_count as u64);
        let mut builder = MtStreamBuilder::new();
        builder.threads(thread_count as u32).memlimit_threading(limit_bytes).memlimit_stop(limit_bytes);
        Some(builder.decoder())
    }
}

impl MemberDecoder for XzDecoder {
    const FORMAT_NAME: &'static str = "xz";
    const MAGIC: &'static [u8] = b"\xfd7zXZ\0";

    fn start_member(&mut self, input: &mut CompressedInput, memory: &mut DecoderMemory) -> Result<()> {
        *self = Self::default();
        let prefix = input.peek_exact(STREAM_HEADER_LEN + 1)?;
        let check_id = prefix[7];
        let block_header_len = 4 * (usize::from(prefix[STREAM_HEADER_LEN]) + 1);
        if !SUPPORTED_CHECK_IDS.contains(&check_id) {
            let expected = "0x0, 0x1, 0x4 or 0xa";
            let cause = Corruption::InvalidField { field: "checksum type", expected, actual: check_id.into() };
            return Err(input.to_corrupt_error(cause));
        }
        let headers = input.peek(STREAM_HEADER_LEN + block_header_len)?;
        let block_header = BlockHeader::parse(&headers[STREAM_HEADER_LEN..]).unwrap_or_default();
        self.has_extra_filters = block_header.has_extra_filters;
        memory.reserve_at_least(block_header.dictionary_len + DECODER_OVERHEAD_BYTES, RESERVATION_PURPOSE)?;

        let stream = block_header
            .sizes
            .filter(BlockSizes::is_parallelizable)
            .and_then(|sizes| self.try_create_parallel_stream(sizes, memory))
            .unwrap_or_else(|| Stream::new_stream_decoder(memory.limit_bytes(), 0));
        self.stream = Some(stream.map_err(|error| convert_lzma_error(input, error))?);
        Ok(())
    }

    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        memory: &mut DecoderMemory,
    ) -> Result<bool> {
        let Some(stream) = &mut self.stream else { return Ok(true) };
        match process_stream(stream, self.has_extra_filters, input, output)? {
            Ok(false) => return Ok(false),
            Ok(true) => *self = Self::default(),
            // A later block has a larger dictionary than the first. liblzma reports only whether a limit is too low, so
            // the limit is raised in steps of 12.5% until it is accepted.
            Err(stream::Error::MemLimit) => {
                let mut limit_bytes = stream.memlimit() + stream.memlimit() / 8;
                while stream.set_memlimit(limit_bytes) == Err(stream::Error::MemLimit) {
                    limit_bytes += limit_bytes / 8;
                }
                self.thread_reservations.clear();
                memory.reserve_at_least(limit_bytes, RESERVATION_PURPOSE)?;
            }
            Err(error) => return Err(convert_lzma_error(input, error)),
        }
        Ok(self.stream.is_none())
    }
}

/// Decodes the legacy `.lzma` format, which has a header of properties, dictionary size and length, and no checksum.
#[derive(Default)]
pub(super) struct LzmaFileDecoder {
    stream: Option<Stream>,
}

impl MemberDecoder for LzmaFileDecoder {
    const FORMAT_NAME: &'static str = "LZMA";
    const MAGIC: &'static [u8] = LZMA_FILE_PREFIX;

    /// The prefix is common in other data, so it is not evidence of a member at which parallel decoding could start.
    fn is_plausible_header(_data: &[u8]) -> bool {
        false
    }

    fn start_member(&mut self, input: &mut CompressedInput, memory: &mut DecoderMemory) -> Result<()> {
        let dictionary_len = read_le::<4>(input.peek_exact(5)?, 1);
        memory.reserve_at_least(dictionary_len + DECODER_OVERHEAD_BYTES, RESERVATION_PURPOSE)?;
        let stream = Stream::new_lzma_decoder(memory.limit_bytes());
        self.stream = Some(stream.map_err(|error| convert_lzma_error(input, error))?);
        Ok(())
    }

    fn decode_step(
        &mut self,
        input: &mut CompressedInput,
        output: &mut OutputBuffer,
        _: &mut DecoderMemory,
    ) -> Result<bool> {
        let Some(stream) = &mut self.stream else { return Ok(true) };
        if process_stream(stream, false, input, output)?.map_err(|error| convert_lzma_error(input, error))? {
            self.stream = None;
        }
        Ok(self.stream.is_none())
    }
}

/// Decodes the LZMA data of a zip member (APPNOTE 5.8).
pub(super) struct ZipLzmaDecoder<'a> {
    /// The liblzma decoder, or `None` until the header has been read.
    stream: Option<Stream>,
    ends_with_marker: bool,
    declared_len: u64,
    memory: DecoderMemory<'a>,
}

impl<'a> ZipLzmaDecoder<'a> {
    pub fn new(ends_with_marker: bool, declared_len: u64, memory: DecoderMemory<'a>) -> Self {
        Self { stream: None, ends_with_marker, declared_len, memory }
    }

    /// Reads zip's LZMA header and passes it to liblzma as the header of an `.lzma` file, which is the only way to
    /// specify the uncompressed size.
    fn create_stream(&mut self, input: &mut CompressedInput) -> Result<Stream> {
        let [_, _, properties_len @ .., properties] = input.read_array::<5>()?;
        let properties_len = u16::from_le_bytes(properties_len).into();
        if properties_len != 5 {
            let cause =
                Corruption::InvalidField { field: "properties length", expected: "0x5", actual: properties_len };
            return Err(input.to_corrupt_error(cause));
        }
        // A match distance cannot exceed the output length, regardless of the encoder's dictionary size.
        let dictionary_len = u64::from(input.read_u32_le()?).min(self.declared_len);
        self.memory.reserve_at_least(dictionary_len + DECODER_OVERHEAD_BYTES, RESERVATION_PURPOSE)?;
        let size_field = if self.ends_with_marker { u64::MAX } else { self.declared_len };
        let header = [&[properties][..], &dictionary_len.to_le_bytes()[..4], &size_field.to_le_bytes()].concat();
        Stream::new_lzma_decoder(self.memory.limit_bytes())
            .and_then(|mut stream| stream.process(&header, &mut [0], Action::Run).map(|_| stream))
            .map_err(|error| convert_lzma_error(input, error))
    }
}

impl DecoderStateMachine for ZipLzmaDecoder<'_> {
    fn decode_step(&mut self, input: &mut CompressedInput, output: &mut OutputBuffer) -> Result<bool> {
        let Some(stream) = &mut self.stream else {
            self.stream = Some(self.create_stream(input)?);
            return Ok(false);
        };
        process_stream(stream, false, input, output)?.map_err(|error| convert_lzma_error(input, error))
    }
}

/// Calls liblzma once. The outer error is a read error or truncation. The inner result is liblzma's, and is `true` if
/// the stream has ended.
fn process_stream(
    stream: &mut Stream,
    has_extra_filters: bool,
    input: &mut CompressedInput,
    output: &mut OutputBuffer,
) -> Result<Result<bool, stream::Error>> {
    let previous_total_in = stream.total_in();
    let previous_total_out = stream.total_out();
    let status = stream.process(input.fill_buf()?, output.unfilled_mut(), Action::Run);
    input.consume((stream.total_in() - previous_total_in) as usize);
    // On corrupt data, liblzma returns before it applies the BCJ filter, so the output of this call is discarded.
    if !(has_extra_filters && status == Err(stream::Error::Data)) {
        output.advance((stream.total_out() - previous_total_out) as usize);
    }
    match status {
        // `MemNeeded` is `LZMA_BUF_ERROR`: two consecutive calls made no progress.
        Ok(Status::MemNeeded) => Err(input.to_truncated_error()),
        status => Ok(status.map(|status| status == Status::StreamEnd)),
    }
}

fn convert_lzma_error(input: &CompressedInput, error: stream::Error) -> Error {
    let format = input.format();
    match error {
        stream::Error::Options => CodecError::UnsupportedLzmaOptions { format, source: error.into() }.into(),
        stream::Error::Mem => CodecError::LzmaAllocationFailed { format, source: error.into() }.into(),
        stream::Error::Data => input.to_corrupt_error(Corruption::InvalidLzmaData(error.into())),
        _ => input.to_corrupt_error(Corruption::from_decoder_error(error)),
    }
}
