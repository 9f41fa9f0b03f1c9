//! Reads all headers of the central directory into compact records.
//!
//! The directory's byte range determines how many headers are read. The declared entry count is used only to validate
//! the result, because without Zip64 support it wraps at 65,536.

use std::io::BufRead;

use s3unpack_core::Result;

use super::central_header::CentralHeader;
use super::locate::{DirectoryLocation, EndRecord};
use super::spec::{CENTRAL_HEADER_LEN, DIGITAL_SIGNATURE};
use crate::error::{ArchiveError, truncate_name};
use crate::format::config::{ReadConfig, ReserveMemoryFn};
use crate::packed::PackedList;

/// The number of bytes by which the records may grow between two memory reservations.
const RESERVATION_STEP: u64 = 256 << 10;

/// The contents of a central directory.
pub(super) struct CentralDirectory {
    /// One [`EntryRecord`](super::entry::EntryRecord) per header, in the directory's order.
    pub records: PackedList,
    pub warnings: Vec<String>,
    pub is_sorted_by_offset: bool,
    /// Whether any entry has a Zip64 field, which indicates that the archive's sizes and offsets have not wrapped.
    pub has_zip64_field: bool,
}

/// Reads the directory at `location` from `input`, which starts at its first header.
pub(super) fn read_directory(
    mut input: impl BufRead,
    location: &DirectoryLocation,
    config: &ReadConfig,
    reserve_memory: &mut ReserveMemoryFn<'_>,
) -> Result<CentralDirectory> {
    let end_record = &location.end_record;
    let directory_len = location.range.end - location.range.start;
    config.check_member_count(end_record.entry_count.min(directory_len / CENTRAL_HEADER_LEN as u64))?;
    let mut directory = CentralDirectory {
        records: PackedList::default(),
        warnings: Vec::new(),
        is_sorted_by_offset: true,
        has_zip64_field: false,
    };
    let mut parsed_len = 0;
    let mut reserved_bytes = 0;
    let mut previous_offset = 0;
    let mut encoding_warning = None;
    let mut header_buffer = Vec::new();
    while parsed_len < directory_len {
        let Some(header) = CentralHeader::read_from(&mut input, &mut header_buffer)? else {
            // Padding or a digital signature may follow the last header, but not the records of another zip.
            let is_padding = parsed_len == end_record.directory_len && !header_buffer.starts_with(b"PK");
            if is_padding || header_buffer.starts_with(DIGITAL_SIGNATURE) {
                break;
            }
            let actual = header_buffer.iter().take(4).copied().collect();
            return Err(ArchiveError::ZipDirectoryCorrupt { offset: location.range.start + parsed_len, actual }.into());
        };
        parsed_len += header.total_len;
        if end_record.disk_number != 0
            && let Some(number) = header.disk_number().filter(|&number| number != end_record.disk_number)
        {
            let reason = format!("an entry has disk number {number}, expected {}", end_record.disk_number);
            return Err(ArchiveError::SplitArchive { reason }.into());
        }

        let name = header.decode_name(config.name_encoding);
        let record = header.to_record(&name.text, directory.records.len() as u64)?;
        config.check_member_count(record.listing_position + 1)?;
        directory.is_sorted_by_offset &= record.declared_offset >= previous_offset;
        previous_offset = record.declared_offset;
        directory.has_zip64_field |= header.has_zip64_field();
        directory.records.push(&record);
        if name.is_encoding_assumed {
            encoding_warning.get_or_insert_with(|| format_encoding_warning(&name.text));
        }
        if directory.records.memory_size() >= reserved_bytes + RESERVATION_STEP {
            reserved_bytes = directory.records.memory_size();
            reserve_memory(reserved_bytes)?;
        }
    }
    reserve_memory(directory.records.memory_size())?;
    check_entry_count(end_record, directory.records.len() as u64)?;

    directory.warnings.extend(encoding_warning);
    if location.is_comment_truncated {
        directory.warnings.push("the file ends inside the zip's comment; no member is affected".into());
    }
    Ok(directory)
}

/// Fails unless `actual` matches `end_record.entry_count`. Without Zip64, a count above 65,535 is declared either
/// modulo 65,536 or as 65,535.
fn check_entry_count(end_record: &EndRecord, actual: u64) -> Result<()> {
    let declared = end_record.entry_count;
    let has_overflowed = !end_record.is_zip64 && actual > 0xffff && [actual & 0xffff, 0xffff].contains(&declared);
    if actual != declared && !has_overflowed {
        return Err(ArchiveError::ZipEntryCountMismatch { declared, actual }.into());
    }
    Ok(())
}

fn format_encoding_warning(name: &str) -> String {
    let name = truncate_name(name);
    format!(
        "names such as {name:?} are not UTF-8 and were decoded as CP437; if they are incorrect, pass --name-encoding"
    )
}
