//! Counts the files, coders and streams that a decoded 7z header declares, without allocating.
//!
//! The scanner reads the sections that precede the file count, as `7zFormat.txt` specifies them. Its methods return
//! `None` for malformed input.

use s3unpack_core::Result;

use self::property_id::*;
use crate::error::ArchiveError;

/// The IDs that start the sections of a header.
pub(super) mod property_id {
    pub const END: u8 = 0;
    pub const HEADER: u8 = 1;
    pub const ARCHIVE_PROPERTIES: u8 = 2;
    pub const MAIN_STREAMS_INFO: u8 = 4;
    pub const FILES_INFO: u8 = 5;
    pub const PACK_INFO: u8 = 6;
    pub const UNPACK_INFO: u8 = 7;
    pub const SUBSTREAMS_INFO: u8 = 8;
    pub const SIZES: u8 = 9;
    pub const CRCS: u8 = 10;
    pub const FOLDERS: u8 = 11;
    pub const UNPACK_SIZES: u8 = 12;
    pub const SUBSTREAM_COUNTS: u8 = 13;
    pub const ENCODED_HEADER: u8 = 0x17;
}

const CODER_ID_LEN_MASK: u8 = 0x0f;
const CODER_HAS_STREAM_COUNTS: u8 = 0x10;
const CODER_HAS_PROPERTIES: u8 = 0x20;

#[derive(Default)]
pub(super) struct HeaderSummary {
    pub file_count: u64,
    pub coder_count: u64,
    pub stream_count: u64,
    /// If the header omits the substreams section, the offset at which it belongs.
    pub omitted_substreams_offset: Option<usize>,
}

pub(super) fn scan_header(header: &[u8]) -> Result<HeaderSummary> {
    let mut scanner =
        HeaderScanner { header_len: header.len(), remaining_bytes: header, summary: HeaderSummary::default() };
    match scanner.scan_sections() {
        Some(()) => Ok(scanner.summary),
        None => Err(ArchiveError::SevenZHeaderMalformed { offset: scanner.offset(), header_len: header.len() }.into()),
    }
}

/// The items that have a CRC-32.
#[derive(Clone, Copy)]
enum CrcPresence<'a> {
    All,
    /// One bit per item, most significant first.
    Bitmap(&'a [u8]),
}

impl CrcPresence<'_> {
    fn has_crc(self, item_index: u64) -> bool {
        match self {
            Self::All => true,
            Self::Bitmap(bits) => {
                bits.get(item_index as usize / 8).is_some_and(|byte| byte << (item_index % 8) >= 0x80)
            }
        }
    }
}

struct HeaderScanner<'a> {
    header_len: usize,
    remaining_bytes: &'a [u8],
    summary: HeaderSummary,
}

impl<'a> HeaderScanner<'a> {
    fn offset(&self) -> usize {
        self.header_len - self.remaining_bytes.len()
    }

    fn scan_sections(&mut self) -> Option<()> {
        self.expect_byte(HEADER)?;
        if self.consume_byte_if(ARCHIVE_PROPERTIES) {
            while self.read_bytes(1)? != [END] {
                self.read_length_prefixed()?;
            }
        }
        if self.consume_byte_if(MAIN_STREAMS_INFO) {
            self.scan_streams_info()?;
        }
        if !self.consume_byte_if(FILES_INFO) {
            return self.expect_byte(END);
        }
        self.summary.file_count = self.read_number()?;
        Some(())
    }

    fn scan_streams_info(&mut self) -> Option<()> {
        if self.consume_byte_if(PACK_INFO) {
            self.scan_pack_info()?;
        }
        let (block_count, block_crcs) =
            if self.consume_byte_if(UNPACK_INFO) { self.scan_unpack_info()? } else { (0, CrcPresence::All) };
        if self.consume_byte_if(SUBSTREAMS_INFO) {
            self.scan_substreams_info(block_count, block_crcs)?;
        } else {
            self.summary.omitted_substreams_offset = Some(self.offset());
        }
        self.expect_byte(END)
    }

    fn scan_pack_info(&mut self) -> Option<()> {
        let _pack_offset = self.read_number()?;
        let stream_count = self.read_number()?;
        self.summary.stream_count = stream_count;
        self.expect_byte(SIZES)?;
        self.skip_numbers(stream_count)?;
        self.scan_crcs(stream_count)?;
        self.expect_byte(END)
    }

    /// Returns the number of blocks, and which of them have a CRC-32.
    fn scan_unpack_info(&mut self) -> Option<(u64, CrcPresence<'a>)> {
        self.expect_byte(FOLDERS)?;
        let block_count = self.read_number()?;
        // A nonzero `External` byte means that the blocks are described in an external stream.
        self.expect_byte(0)?;
        (0..block_count).try_for_each(|_| self.scan_block())?;
        self.expect_byte(UNPACK_SIZES)?;
        self.skip_numbers(self.summary.coder_count)?;
        let block_crcs = self.scan_crcs(block_count)?;
        self.expect_byte(END)?;
        Some((block_count, block_crcs))
    }

    /// Scans the coders and bind pairs of one block. Every coder has one output, and a bind pair connects each output
    /// except the block's final output to the input of another coder.
    fn scan_block(&mut self) -> Option<()> {
        let coder_count = self.read_number()?;
        let mut total_input_count = 0_u64;
        for _ in 0..coder_count {
            let flags = self.read_bytes(1)?[0];
            self.read_bytes((flags & CODER_ID_LEN_MASK).into())?;
            let mut input_count = 1;
            if flags & CODER_HAS_STREAM_COUNTS != 0 {
                input_count = self.read_number()?;
                self.expect_byte(1)?;
            }
            total_input_count = total_input_count.checked_add(input_count)?;
            if flags & CODER_HAS_PROPERTIES != 0 {
                self.read_length_prefixed()?;
            }
        }
        self.summary.coder_count += coder_count;
        let bind_pair_count = coder_count.checked_sub(1)?;
        self.skip_numbers(2 * bind_pair_count)?;
        match total_input_count.checked_sub(bind_pair_count)? {
            1 => Some(()),
            packed_stream_count => self.skip_numbers(packed_stream_count),
        }
    }

    fn scan_substreams_info(&mut self, block_count: u64, block_crcs: CrcPresence<'_>) -> Option<()> {
        let has_substream_counts = self.consume_byte_if(SUBSTREAM_COUNTS);
        let mut size_count = 0_u64;
        let mut crc_count = 0_u64;
        for block_index in 0..block_count {
            let substream_count = if has_substream_counts { self.read_number()? } else { 1 };
            self.summary.stream_count = self.summary.stream_count.checked_add(substream_count)?;
            size_count += substream_count.saturating_sub(1);
            crc_count += if substream_count == 1 && block_crcs.has_crc(block_index) { 0 } else { substream_count };
        }
        if self.consume_byte_if(SIZES) || size_count > 0 {
            self.skip_numbers(size_count)?;
        }
        self.scan_crcs(crc_count)?;
        self.expect_byte(END)
    }

    fn scan_crcs(&mut self, item_count: u64) -> Option<CrcPresence<'a>> {
        if !self.consume_byte_if(CRCS) {
            return Some(CrcPresence::Bitmap(&[]));
        }
        let has_bitmap = self.read_bytes(1)? == [0];
        let presence =
            if has_bitmap { CrcPresence::Bitmap(self.read_bytes(item_count.div_ceil(8))?) } else { CrcPresence::All };
        (0..item_count).filter(|&index| presence.has_crc(index)).try_for_each(|_| self.read_bytes(4).map(drop))?;
        Some(presence)
    }

    /// Reads a variable-length 7z number. The number of leading 1 bits in the first byte is the number of bytes that
    /// follow, and the first byte's other bits are the number's most significant bits.
    fn read_number(&mut self) -> Option<u64> {
        let first_byte = self.read_bytes(1)?[0];
        let extra_len = first_byte.leading_ones();
        let high_bits = u64::from(first_byte) & (0xff >> extra_len);
        Some(
            self.read_bytes(extra_len.into())?.iter().rfold(high_bits, |number, &byte| (number << 8) | u64::from(byte)),
        )
    }

    fn skip_numbers(&mut self, count: u64) -> Option<()> {
        (0..count).try_for_each(|_| self.read_number().map(drop))
    }

    fn read_length_prefixed(&mut self) -> Option<&'a [u8]> {
        let len = self.read_number()?;
        self.read_bytes(len)
    }

    fn read_bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.remaining_bytes.split_off(..usize::try_from(len).ok()?)
    }

    fn expect_byte(&mut self, expected: u8) -> Option<()> {
        self.remaining_bytes = self.remaining_bytes.strip_prefix(&[expected])?;
        Some(())
    }

    /// Consumes the next byte if it equals `expected`, and returns whether it did.
    fn consume_byte_if(&mut self, expected: u8) -> bool {
        self.expect_byte(expected).is_some()
    }
}
