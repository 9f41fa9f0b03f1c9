//! The entries of a zip in offset order, with stubs and wrapped offsets corrected.
//!
//! Every entry of a [`ZipIndex`] lies before the central directory, and no two entries overlap.

use s3unpack_core::Result;

use super::directory::read_directory;
use super::entry::{EntryRecord, ZipEntry};
use super::locate::ArchiveTail;
use super::spec::{LOCAL_HEADER_LEN, WRAP_MODULUS};
use super::wrapped::{recover_offsets, recover_sizes};
use crate::error::{ArchiveError, truncate_name};
use crate::format::config::{ReadConfig, ReserveMemoryFn};
use crate::io::RandomAccess;
use crate::packed::PackedList;

/// The entries of a zip, in ascending order of their offsets.
pub struct ZipIndex {
    records: PackedList,
    /// The value to add to a declared offset: the length of a stub that the offsets do not include.
    offset_shift: i64,
    /// The actual offsets, if the declared offsets have wrapped at 4 GiB.
    recovered_offsets: Option<Vec<u64>>,
    directory_offset: u64,
    warnings: Vec<String>,
}

impl ZipIndex {
    /// Locates and reads the central directory of `source`. `reserve_memory` is called as the index grows.
    pub fn read_from(
        source: &dyn RandomAccess,
        config: &ReadConfig,
        reserve_memory: &mut ReserveMemoryFn<'_>,
    ) -> Result<Self> {
        let tail = ArchiveTail::read_from(source)?;
        let (location, input) = tail.open_directory()?;
        let directory = read_directory(input, &location, config, reserve_memory)?;
        let mut records = directory.records;
        let offset_shift = location.offset_shift;
        let directory_offset = location.range.start;

        let mut recovered_offsets = None;
        if !directory.has_zip64_field && directory_offset.saturating_add_signed(-offset_shift) >= WRAP_MODULUS {
            reserve_memory(records.memory_size() + (records.len() * size_of::<u64>()) as u64)?;
            recovered_offsets = recover_offsets(&records, &location, source)?;
        }
        if recovered_offsets.is_none() && !directory.is_sorted_by_offset {
            records.sort_by_first_field::<u64>();
        }
        let index = Self { records, offset_shift, recovered_offsets, directory_offset, warnings: directory.warnings };
        index.check_entry_ranges()?;
        Ok(index)
    }

    /// Returns the number of entries of all kinds.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Returns whether the archive has no entries.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Returns the entry at `index`. Panics unless `index` is less than [`len`](Self::len).
    pub fn get(&self, index: usize) -> ZipEntry {
        let record = self.records.get::<EntryRecord>(index);
        let mut entry = record.into_entry(self.get_offset(index), self.get_offset(index + 1));
        if self.recovered_offsets.is_some() {
            recover_sizes(&mut entry);
        }
        entry
    }

    /// Returns the warnings about how the directory was interpreted.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns the offset of the entry at `index`, or of the central directory if `index` equals `len`.
    fn get_offset(&self, index: usize) -> u64 {
        match &self.recovered_offsets {
            _ if index == self.len() => self.directory_offset,
            Some(offsets) => offsets[index],
            // `check_entry_ranges` rejects `u64::MAX`.
            None => self.records.get::<u64>(index).checked_add_signed(self.offset_shift).unwrap_or(u64::MAX),
        }
    }

    /// Rejects overlapping entries, with which a small zip can expand to any size.
    fn check_entry_ranges(&self) -> Result<()> {
        let get_name = |index| truncate_name(self.records.get::<EntryRecord>(index).name).into_owned();
        let directory_offset = self.directory_offset;
        for (index, record) in self.records.iter::<EntryRecord>().enumerate() {
            let min_len = record.encoding.stored_len.saturating_add(LOCAL_HEADER_LEN as u64);
            let min_end = self.get_offset(index).saturating_add(min_len);
            if min_end > directory_offset {
                return Err(
                    ArchiveError::ZipEntryOutOfBounds { name: get_name(index), min_end, directory_offset }.into()
                );
            }
            let next_offset = self.get_offset(index + 1);
            if min_end > next_offset {
                let next_name = get_name(index + 1);
                return Err(
                    ArchiveError::ZipEntriesOverlap { name: get_name(index), next_name, min_end, next_offset }.into()
                );
            }
        }
        Ok(())
    }
}
