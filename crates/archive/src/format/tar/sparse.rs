//! Parses the maps of sparse members.
//!
//! Old GNU tar and star store the map in the header and in extension blocks. The GNU PAX formats 0.0 and 0.1 store it
//! in PAX records, and 1.0 stores it as text before the data.

use s3unpack_core::{Error, Result};

use super::entry::DataRegion;
use super::extensions::parse_decimal;
use super::header::{HeaderBlock, format_field, parse_number};
use crate::error::ArchiveError::TarSparseMapMalformed;

const NUMBER_FIELD_LEN: usize = 12;
/// A descriptor is an offset field and a length field.
const DESCRIPTOR_LEN: usize = 2 * NUMBER_FIELD_LEN;
/// An extension block has 21 descriptors, then a flag that is set if another block follows.
const EXTENSION_FLAG_OFFSET: usize = 21 * DESCRIPTOR_LEN;

/// A sparse map that has not been validated.
pub(super) struct RawSparseMap {
    /// The size of the member including its holes.
    pub size: Option<u64>,
    /// Alternating offsets and lengths.
    pub values: Vec<u64>,
}

impl RawSparseMap {
    /// Returns the size and the regions, if they are ascending, end within the size and total `stored_len` bytes.
    pub fn validate(&self, stored_len: u64) -> Result<(u64, Vec<DataRegion>)> {
        let size = self.size.ok_or_else(|| create_map_error("the member's size is not declared as a number".into()))?;
        if size > i64::MAX as u64 {
            return Err(create_map_error(format!("the size of {size} bytes exceeds the maximum of 2^63 - 1")));
        }
        let (pairs, []) = self.values.as_chunks() else {
            return Err(create_map_error(format!(
                "expected offset and length pairs, got {} values",
                self.values.len()
            )));
        };
        let mut regions = Vec::new();
        let mut previous_end = 0;
        let mut stored_offset = 0;
        for &[start, len] in pairs.iter().filter(|[_, len]| *len > 0) {
            let Some(end) = start.checked_add(len).filter(|&end| start >= previous_end && end <= size) else {
                let reason = format!("the region of {len} bytes at offset {start} is outside {previous_end}..{size}");
                return Err(create_map_error(reason));
            };
            regions.push(DataRegion { start, end, stored_offset });
            previous_end = end;
            stored_offset += len;
        }
        if stored_offset != stored_len {
            let reason = format!("the regions total {stored_offset} bytes, but the tar stores {stored_len}");
            return Err(create_map_error(reason));
        }
        Ok((size, regions))
    }
}

fn create_map_error(reason: String) -> Error {
    TarSparseMapMalformed { reason }.into()
}

fn create_number_error(field: &[u8]) -> Error {
    create_map_error(format!("expected a number below 2^64, got {:?}", format_field(field)))
}

/// Reads an old GNU or star map: up to four descriptors in `header`, then the extension blocks from `read_block`.
pub(super) fn read_header_map(
    header: &HeaderBlock,
    mut read_block: impl FnMut() -> Result<Vec<u8>>,
) -> Result<RawSparseMap> {
    let bytes = &header.0;
    let (descriptors, mut has_extension_block, size_field) = match header.is_posix() {
        // Old GNU.
        false => (&bytes[386..482], bytes[482] != 0, &bytes[483..495]),
        // Old star, which stores descriptors in the unused prefix field.
        true if bytes[345] == 0 && bytes[366] != 0 => (&bytes[356..452], bytes[355] != 0, &bytes[452..464]),
        // star, which stores all descriptors in extension blocks.
        true => (&[][..], true, &bytes[452..464]),
    };
    let mut values = Vec::new();
    parse_descriptors(descriptors, &mut values)?;
    while has_extension_block {
        let block = read_block()?;
        parse_descriptors(&block[..EXTENSION_FLAG_OFFSET], &mut values)?;
        has_extension_block = block[EXTENSION_FLAG_OFFSET] != 0;
    }
    Ok(RawSparseMap { size: parse_number(size_field), values })
}

fn parse_descriptors(descriptors: &[u8], values: &mut Vec<u64>) -> Result<()> {
    for descriptor in descriptors.chunks_exact(DESCRIPTOR_LEN).take_while(|descriptor| descriptor[0] != 0) {
        for field in descriptor.chunks_exact(NUMBER_FIELD_LEN) {
            values.push(parse_number(field).ok_or_else(|| create_number_error(field))?);
        }
    }
    Ok(())
}

/// Reads the values of a format 1.0 map from at most `max_block_count` blocks.
///
/// The map has one decimal number per line: the number of regions, then the offset and length of each. It is padded to
/// a multiple of the block length.
pub(super) fn read_text_map(max_block_count: u64, mut read_block: impl FnMut() -> Result<Vec<u8>>) -> Result<Vec<u64>> {
    let mut region_count = None;
    let mut values = Vec::new();
    let mut line = Vec::new();
    for _ in 0..max_block_count {
        for byte in read_block()? {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            let value = parse_decimal(&line).ok_or_else(|| create_number_error(&line))?;
            line.clear();
            match region_count {
                None => region_count = Some(value),
                Some(_) => values.push(value),
            }
            if region_count == Some(values.len() as u64 / 2) {
                return Ok(values);
            }
        }
    }
    Err(create_map_error(format!("the map does not end within the member's {max_block_count} blocks")))
}
