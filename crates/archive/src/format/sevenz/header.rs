//! Reads the header of a 7z, and computes its required memory before `sevenz-rust2` parses it.
//!
//! `sevenz-rust2` allocates for any count that a header declares, and a few compressed bytes can declare millions of
//! files.

use std::io::Cursor;

use s3unpack_core::Result;
use sevenz_rust2::Password;

use super::errors::convert_library_error;
use super::scanner::{property_id, scan_header};
use crate::error::ArchiveError;
use crate::format::config::ReserveMemoryFn;
use crate::format::verify::verify_crc32;
use crate::io::{RandomAccess, read_le, read_range};

/// The length of the signature, the version, a CRC-32, and the offset, length and CRC-32 of the header.
pub(super) const START_HEADER_LEN: u64 = 32;
const SIGNATURE_AND_VERSION: &[u8] = b"7z\xbc\xaf\x27\x1c\0\x04";

/// The memory per header byte. The header is stored three times: as read, as the copy in `sevenz-rust2`, and as names
/// in UTF-8.
pub(super) const MEMORY_PER_HEADER_BYTE: u64 = 3;
/// The bytes of memory per file, for the records of both `sevenz-rust2` and this crate.
const MEMORY_PER_FILE: u64 = 224;
const MEMORY_PER_CODER: u64 = 400;
const MEMORY_PER_STREAM: u64 = 24;

/// Returns the header as it is stored, which may be compressed or encrypted.
pub(super) fn read_stored_header(
    source: &dyn RandomAccess,
    reserve_memory: &mut ReserveMemoryFn<'_>,
) -> Result<Vec<u8>> {
    check_source_size(source, START_HEADER_LEN)?;
    let start_header = read_range(source, 0..START_HEADER_LEN)?;
    // A 7z writer writes the start header's fields last, so an interrupted write causes a CRC-32 mismatch here.
    let expected = read_le::<4>(&start_header, 8) as u32;
    let actual = crc32fast::hash(&start_header[12..]);
    if actual != expected {
        return Err(ArchiveError::SevenZStartHeaderCorrupt { expected, actual }.into());
    }
    let header_offset = START_HEADER_LEN.saturating_add(read_le::<8>(&start_header, 12));
    let header_len = read_le::<8>(&start_header, 20);
    let header_end = header_offset.saturating_add(header_len);
    check_source_size(source, header_end)?;
    if header_end == START_HEADER_LEN {
        return Ok(vec![property_id::HEADER, property_id::END]);
    }
    reserve_memory(header_len.saturating_mul(MEMORY_PER_HEADER_BYTE))?;
    let header = read_range(source, header_offset..header_end)?;
    verify_crc32(read_le::<4>(&start_header, 28) as u32, crc32fast::hash(&header))
        .map_err(|error| error.with_context("the 7z header"))?;
    Ok(header)
}

fn check_source_size(source: &dyn RandomAccess, expected_size: u64) -> Result<()> {
    if source.size() < expected_size {
        return Err(ArchiveError::SevenZTruncated { expected_size, actual_size: source.size() }.into());
    }
    Ok(())
}

/// If `stored_header` is compressed or encrypted, returns the header of an archive whose only file is the decoded
/// header.
pub(super) fn wrap_encoded_header(stored_header: &[u8]) -> Option<Vec<u8>> {
    use property_id::{ENCODED_HEADER, END, FILES_INFO, HEADER, MAIN_STREAMS_INFO};
    let streams_info = stored_header.strip_prefix(&[ENCODED_HEADER])?;
    Some([&[HEADER, MAIN_STREAMS_INFO], streams_info, &[FILES_INFO, 1, END, END]].concat())
}

/// A decoded header whose counts are known.
pub(super) struct ScannedHeader {
    bytes: Vec<u8>,
    pub file_count: u64,
    /// The number of bytes that the parsed header will occupy.
    pub memory_size: u64,
}

impl ScannedHeader {
    pub fn new(mut bytes: Vec<u8>) -> Result<Self> {
        let summary = scan_header(&bytes)?;
        let memory_size = (bytes.len() as u64 * MEMORY_PER_HEADER_BYTE)
            .saturating_add(summary.file_count.saturating_mul(MEMORY_PER_FILE))
            .saturating_add(summary.coder_count.saturating_mul(MEMORY_PER_CODER))
            .saturating_add(summary.stream_count.saturating_mul(MEMORY_PER_STREAM));
        // The format allows a writer to omit the substreams section, but `sevenz-rust2` requires that section.
        if let Some(offset) = summary.omitted_substreams_offset {
            bytes.splice(offset..offset, [property_id::SUBSTREAMS_INFO, property_id::END]);
        }
        Ok(Self { bytes, file_count: summary.file_count, memory_size })
    }

    /// Parses the header with `sevenz-rust2`. That crate parses only complete archives, so a synthetic start header is
    /// prepended to `self.bytes`.
    pub fn parse(self) -> Result<sevenz_rust2::Archive> {
        let mut bytes = self.bytes;
        let header_offset = 0_u64.to_le_bytes();
        let header_len = (bytes.len() as u64).to_le_bytes();
        let header_fields = [&header_offset[..], &header_len, &crc32fast::hash(&bytes).to_le_bytes()].concat();
        let fields_crc32 = crc32fast::hash(&header_fields).to_le_bytes();
        bytes.splice(..0, [SIGNATURE_AND_VERSION, &fields_crc32, &header_fields].concat());
        sevenz_rust2::Archive::read(&mut Cursor::new(bytes), &Password::empty())
            .map_err(|error| convert_library_error(error).with_context("the 7z header"))
    }
}
