//! Recovers the offsets and sizes in a zip over 4 GiB whose writer (macOS, old Java) stored only their low 32 bits.
//!
//! These writers list entries in the order of their data, so an offset that decreases has wrapped. An entry with more
//! than 4 GiB of data causes wraps that cannot be inferred from the offsets. Those wraps are detected by probing for
//! the local headers of later entries.

use std::ops::{Range, RangeInclusive};

use s3unpack_core::{ErrorKind, Result};

use super::entry::{EntryRecord, ZipEntry};
use super::local_header::verify_local_header;
use super::locate::DirectoryLocation;
use super::spec::{LOCAL_HEADER_LEN, METHOD_STORED, WRAP_MODULUS};
use crate::error::{ArchiveError, truncate_name};
use crate::io::RandomAccess;
use crate::packed::PackedList;

/// An upper bound on the length of an encryption header and trailer.
const MAX_ENCRYPTION_OVERHEAD: u64 = 64;

/// Returns the actual offset of each of `records`, or `None` if their data cannot be in the directory's order.
pub(super) fn recover_offsets(
    records: &PackedList,
    location: &DirectoryLocation,
    source: &dyn RandomAccess,
) -> Result<Option<Vec<u64>>> {
    let directory_offset = location.range.start;
    let mut offsets = Vec::with_capacity(records.len());
    let mut previous_end = 0_u64;
    for record in records.iter::<EntryRecord>() {
        let wrapped_offset = record.declared_offset.wrapping_add_signed(location.offset_shift);
        let offset = previous_end + wrapped_offset.wrapping_sub(previous_end) % WRAP_MODULUS;
        previous_end = offset + LOCAL_HEADER_LEN as u64 + record.encoding.stored_len;
        if previous_end > directory_offset {
            return Ok(None);
        }
        offsets.push(offset);
    }
    let undetected_wrap_count = (directory_offset - previous_end) / WRAP_MODULUS;
    let mut search = WrapSearch { records, source, directory_offset, offsets };
    search.add_undetected_wraps(0..records.len(), 0..=undetected_wrap_count)?;
    Ok(Some(search.offsets))
}

struct WrapSearch<'a> {
    records: &'a PackedList,
    source: &'a dyn RandomAccess,
    directory_offset: u64,
    offsets: Vec<u64>,
}

impl WrapSearch<'_> {
    /// Adds the undetected wraps to the offsets at `indexes`. The wrap count of each offset is in `wrap_counts`, and
    /// never decreases from one entry to the next, so the search bisects `indexes`.
    fn add_undetected_wraps(&mut self, indexes: Range<usize>, wrap_counts: RangeInclusive<u64>) -> Result<()> {
        let (min_count, max_count) = wrap_counts.clone().into_inner();
        if min_count == max_count || indexes.is_empty() {
            for offset in &mut self.offsets[indexes] {
                *offset += min_count * WRAP_MODULUS;
            }
            return Ok(());
        }
        let middle_index = indexes.start.midpoint(indexes.end);
        let middle_count = self.find_wrap_count(middle_index, wrap_counts)?;
        self.offsets[middle_index] += middle_count * WRAP_MODULUS;
        self.add_undetected_wraps(indexes.start..middle_index, min_count..=middle_count)?;
        self.add_undetected_wraps(middle_index + 1..indexes.end, middle_count..=max_count)
    }

    /// Returns the first of `wrap_counts` at which the source has the local header of the entry at `index`.
    fn find_wrap_count(&self, index: usize, wrap_counts: RangeInclusive<u64>) -> Result<u64> {
        let mut entry = self.records.get::<EntryRecord>(index).into_entry(0, self.directory_offset);
        // A name in a legacy encoding is at most four times as long as in UTF-8.
        let max_header_len = (LOCAL_HEADER_LEN + 4 * entry.name.len()) as u64;
        for wrap_count in wrap_counts {
            entry.offset = self.offsets[index] + wrap_count * WRAP_MODULUS;
            let mut input = self.source.open(entry.offset..self.directory_offset.min(entry.offset + max_header_len))?;
            match verify_local_header(&entry, &mut input) {
                Ok(_) => return Ok(wrap_count),
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                Err(error) => return Err(error),
            }
        }
        let name = truncate_name(&entry.name).into();
        Err(ArchiveError::ZipWrappedOffsetNotFound { name, offset: self.offsets[index] }.into())
    }
}

/// Adds to the sizes of `entry` the multiples of 4 GiB that fit before the next entry.
pub(super) fn recover_sizes(entry: &mut ZipEntry) {
    let available_len = entry.end - entry.offset - LOCAL_HEADER_LEN as u64;
    let wrapped_len = (available_len - entry.encoding.stored_len) / WRAP_MODULUS * WRAP_MODULUS;
    if wrapped_len == 0 {
        return;
    }
    entry.encoding.stored_len += wrapped_len;
    entry.is_size_exact = entry.encoding.method == METHOD_STORED;
    // Deflate enlarges data by at most an eighth.
    let max_overhead = if entry.is_size_exact { MAX_ENCRYPTION_OVERHEAD } else { entry.encoding.stored_len / 8 };
    let min_size = entry.encoding.stored_len - max_overhead;
    entry.size += min_size.saturating_sub(entry.size).next_multiple_of(WRAP_MODULUS);
}
