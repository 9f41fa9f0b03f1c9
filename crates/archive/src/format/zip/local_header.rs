//! Reads a member's local header (4.3.7), and verifies that it matches the central directory.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use s3unpack_core::{Error, Result};
use zip::unstable::format::blocks::ZipLocalEntryBlock;
use zip::unstable::format::flags::ZipFlags;

use super::entry::{LocalNameCheck, ZipEntry};
use super::spec::{LOCAL_HEADER_LEN, METHOD_AES, has_flag};
use crate::error::{ArchiveError, truncate_name};

/// A verified local header.
pub(super) struct LocalHeader {
    pub block: ZipLocalEntryBlock,
    /// The range of the member's stored data in the source.
    pub data_range: Range<u64>,
}

impl ZipEntry {
    /// Returns the range of the stored data in the source. `input` starts at [`offset`](Self::offset).
    pub fn locate_data(&self, input: &mut dyn BufRead) -> Result<Range<u64>> {
        Ok(read_local_header(self, input)?.data_range)
    }
}

/// Reads and verifies the local header of `entry`, and advances `input` to the start of the data.
pub(super) fn read_local_header(entry: &ZipEntry, input: &mut dyn BufRead) -> Result<LocalHeader> {
    let block = verify_local_header(entry, input)?;
    let variable_len = u64::from(block.file_name_length) + u64::from(block.extra_field_length);
    let data_start = entry.offset + LOCAL_HEADER_LEN as u64 + variable_len;
    let data_end = data_start + entry.encoding.stored_len;
    if data_end > entry.end {
        return Err(ArchiveError::ZipDataOverlapsNextEntry { data_end, next_offset: entry.end }.into());
    }
    read_header_bytes(entry, input, &mut vec![0; block.extra_field_length.into()])?;
    Ok(LocalHeader { block, data_range: data_start..data_end })
}

/// Reads the local header of `entry` up to the end of its name, and compares it with the directory's values.
pub(super) fn verify_local_header(entry: &ZipEntry, input: &mut dyn BufRead) -> Result<ZipLocalEntryBlock> {
    let mut fixed_bytes = [0; LOCAL_HEADER_LEN];
    read_header_bytes(entry, input, &mut fixed_bytes)?;
    let Ok(block) = ZipLocalEntryBlock::parse(&mut fixed_bytes.as_slice()) else {
        let actual = u32::from_le_bytes(std::array::from_fn(|index| fixed_bytes[index]));
        return Err(ArchiveError::ZipLocalHeaderMissing { offset: entry.offset, actual }.into());
    };
    let mut local_name = vec![0; block.file_name_length.into()];
    read_header_bytes(entry, input, &mut local_name)?;
    let create_mismatch_error =
        |field, expected, actual| Error::from(ArchiveError::ZipLocalHeaderMismatch { field, expected, actual });

    if !is_matching_name(entry, &local_name) {
        let format_name = |name: &str| format!("{:?}", truncate_name(name));
        let actual = format_name(&String::from_utf8_lossy(&local_name));
        return Err(create_mismatch_error("name", format_name(&entry.name), actual));
    }

    let ZipLocalEntryBlock { compression_method, crc32, uncompressed_size, flags, .. } = block;
    let expected_method = entry.encoding.method;
    if ![expected_method, METHOD_AES].contains(&compression_method) && entry.encoding.stored_len > 0 {
        let actual = compression_method.to_string();
        return Err(create_mismatch_error("compression method", expected_method.to_string(), actual));
    }

    // 4.4.4, bit 3: if a data descriptor follows the data, the local sizes and CRC-32 are not set.
    let has_local_values = !has_flag(flags, ZipFlags::UsingDataDescriptor) && crc32 != 0;
    if let Some(expected_crc32) = entry.crc32
        && has_local_values
        && crc32 != expected_crc32
        && uncompressed_size != entry.size as u32
    {
        let expected = format!("{} bytes with CRC-32 {expected_crc32:08x}", entry.size);
        let actual = format!("{uncompressed_size} bytes with CRC-32 {crc32:08x}");
        return Err(create_mismatch_error("content", expected, actual));
    }
    Ok(block)
}

fn is_matching_name(entry: &ZipEntry, local_name: &[u8]) -> bool {
    match entry.encoding.local_name_check {
        LocalNameCheck::RequireEqual => {
            local_name.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).eq(entry.name.bytes())
        }
        LocalNameCheck::RequireNonAscii => !local_name.is_ascii() || local_name.contains(&b'?'),
        LocalNameCheck::Skip => true,
    }
}

fn read_header_bytes(entry: &ZipEntry, input: &mut dyn Read, buffer: &mut [u8]) -> Result<()> {
    input.read_exact(buffer).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => ArchiveError::ZipLocalHeaderTruncated { offset: entry.offset }.into(),
        _ => error.into(),
    })
}
