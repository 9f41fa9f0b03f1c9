//! The parsed header of a 7z: its entries, and their mapping to blocks and to ranges of the file.
//!
//! In a [`Catalog`], every block lies within the file, and every entry with data belongs to exactly one block.

use std::mem;
use std::ops::Range;

use s3unpack_core::Result;
use sevenz_rust2::{ArchiveEntry, Password};

use super::header::{START_HEADER_LEN, ScannedHeader};
use crate::error::ArchiveError;
use crate::format::config::{ReadConfig, ReserveMemoryFn};
use crate::format::kind::{MemberKind, SpecialFileKind};

/// If this attribute is set, the high 16 bits of the attributes are a Unix mode.
const UNIX_EXTENSION_ATTRIBUTE: u32 = 0x8000;
const UNIX_SYMLINK_TYPE: u32 = 0o12;

/// One entry of a 7z.
#[derive(Clone, Debug)]
pub struct SevenZEntry {
    /// The name, not cleaned. It is empty if the data was compressed from a pipe.
    pub name: String,
    /// The type of the entry.
    pub kind: MemberKind,
    /// The declared size.
    pub size: u64,
    /// The declared checksum.
    pub crc32: Option<u32>,
}

pub(super) struct Catalog {
    /// The header that `sevenz-rust2` parsed, with the names moved to `entries`.
    pub header: sevenz_rust2::Archive,
    pub password: Password,
    pub entries: Vec<SevenZEntry>,
    /// Whether each block contains an entry. Without this table, `iter_block_entries` would scan `entries` for every
    /// empty block.
    block_has_entries: Vec<bool>,
}

impl Catalog {
    pub fn parse(
        decoded_header: Vec<u8>,
        source_size: u64,
        config: &ReadConfig,
        reserve_memory: &mut ReserveMemoryFn<'_>,
    ) -> Result<Self> {
        let scanned_header = ScannedHeader::new(decoded_header)?;
        config.check_member_count(scanned_header.file_count)?;
        reserve_memory(scanned_header.memory_size)?;
        let mut header = scanned_header.parse()?;
        let entries = header.files.iter_mut().map(take_entry).collect();
        let mut block_has_entries = vec![false; header.blocks.len()];
        for &block_index in header.stream_map.file_block_index.iter().flatten() {
            if let Some(has_entries) = block_has_entries.get_mut(block_index) {
                *has_entries = true;
            }
        }
        let password = config.password.as_ref().map_or_else(Password::empty, |secret| Password::new(secret.expose()));
        let mut catalog = Self { header, password, entries, block_has_entries };
        catalog.check_consistency(source_size)?;
        catalog.copy_block_checksums();
        Ok(catalog)
    }

    pub fn has_data(&self, entry_index: usize) -> bool {
        self.header.files[entry_index].has_stream
    }

    /// Returns the indexes of the entries whose data is in the block at `block_index`, in order.
    pub fn iter_block_entries(&self, block_index: usize) -> impl Iterator<Item = usize> {
        let stream_map = &self.header.stream_map;
        let search_end = if self.block_has_entries[block_index] { self.entries.len() } else { 0 };
        (stream_map.block_first_file_index[block_index]..search_end)
            .filter(|&index| self.has_data(index))
            .take_while(move |&index| stream_map.file_block_index[index] == Some(block_index))
    }

    /// Returns the indexes of the packed streams of the block at `block_index`. Only a BCJ2 block has multiple streams.
    pub fn get_packed_streams(&self, block_index: usize) -> Range<usize> {
        let first_streams = self.header.stream_map.block_first_pack_stream_index();
        first_streams[block_index]
            ..first_streams.get(block_index + 1).copied().unwrap_or(self.header.pack_sizes().len())
    }

    /// Returns the byte range in the file of the packed streams of the block at `block_index`.
    pub fn get_packed_range(&self, block_index: usize) -> Range<u64> {
        let streams = self.get_packed_streams(block_index);
        let offset = self.header.stream_map.pack_stream_offsets().get(streams.start).copied().unwrap_or(u64::MAX);
        let start = START_HEADER_LEN.saturating_add(self.header.pack_pos()).saturating_add(offset);
        let stream_sizes = self.header.pack_sizes().get(streams).unwrap_or_default();
        start..stream_sizes.iter().fold(start, |end, &size| end.saturating_add(size))
    }

    fn check_consistency(&self, source_size: u64) -> Result<()> {
        let block_indexes = 0..self.header.blocks.len();
        let entries_with_data = (0..self.entries.len()).filter(|&index| self.has_data(index));
        let out_of_bounds_block = block_indexes.clone().find(|&index| self.get_packed_range(index).end > source_size);
        let reason = if let Some(block_index) = out_of_bounds_block {
            format!("block {block_index} extends past the file size of {source_size} bytes")
        } else if !block_indexes.flat_map(|index| self.iter_block_entries(index)).eq(entries_with_data) {
            "an entry with data is not in exactly one block".to_owned()
        } else if let Some(entry) = self.entries.iter().find(|entry| entry.size > i64::MAX as u64) {
            format!("an entry declares {} bytes, which exceeds the maximum of 2^63 - 1", entry.size)
        } else {
            return Ok(());
        };
        Err(ArchiveError::SevenZHeaderInconsistent { reason }.into())
    }

    /// Copies the CRC-32 of each block that has a single entry to that entry's `crc32`.
    fn copy_block_checksums(&mut self) {
        for (block_index, block) in self.header.blocks.iter().enumerate().filter(|(_, block)| block.has_crc) {
            if let [entry_index] = self.iter_block_entries(block_index).take(2).collect::<Vec<_>>()[..] {
                self.entries[entry_index].crc32 = Some(block.crc as u32);
            }
        }
    }
}

/// Converts `file` to a [`SevenZEntry`], and moves `file.name` so that the name is stored only once.
fn take_entry(file: &mut ArchiveEntry) -> SevenZEntry {
    let attributes = file.windows_attributes;
    let unix_mode = (attributes & UNIX_EXTENSION_ATTRIBUTE != 0).then_some(attributes >> 16);
    let mut name = mem::take(&mut file.name);
    if unix_mode.is_none() && name.contains('\\') {
        name = name.replace('\\', "/");
    }
    let kind = match unix_mode.map(|mode| mode >> 12) {
        _ if file.is_anti_item => SpecialFileKind::DeletionMark.into(),
        _ if file.is_directory && !file.has_stream => MemberKind::Directory,
        Some(UNIX_SYMLINK_TYPE) => SpecialFileKind::Symlink.into(),
        _ => MemberKind::File,
    };
    let crc32 = if file.has_stream { file.has_crc.then_some(file.crc as u32) } else { Some(0) };
    SevenZEntry { kind: kind.classify_resource_fork(&name), name, size: file.size, crc32 }
}
