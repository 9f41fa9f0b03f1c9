//! The description of one tar member. It is stored in checkpoints, so its serialized layout is fixed.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::format::kind::MemberKind;

/// A tar member, with the metadata that is required to resume reading inside its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TarEntry {
    /// The name, decoded but not cleaned.
    pub name: String,
    /// The type of the entry.
    pub kind: MemberKind,
    /// The size in bytes including holes, or 0 if `kind` is not a file.
    pub size: u64,
    /// The range of the stored bytes in the tar.
    #[serde(rename = "data")]
    pub(super) stored_range: Range<u64>,
    #[serde(rename = "sparse")]
    pub(super) sparse_map: Option<Vec<DataRegion>>,
}

/// A range of a member whose bytes are stored. The bytes outside all regions are zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct DataRegion {
    pub start: u64,
    pub end: u64,
    /// The offset of the region's bytes from the start of the member's stored bytes.
    #[serde(rename = "stored_at")]
    pub stored_offset: u64,
}

impl TarEntry {
    /// Returns the offset in the tar of the first stored byte at or after `member_offset`, or the end of the stored
    /// bytes.
    pub fn get_stream_offset(&self, member_offset: u64) -> u64 {
        match self.find_next_region(member_offset) {
            Some(region) => self.stored_range.start + region.stored_offset + member_offset.saturating_sub(region.start),
            None => self.stored_range.end,
        }
    }

    /// Returns the range of the member's bytes in the tar, unless the member is sparse.
    pub fn data_range(&self) -> Option<Range<u64>> {
        self.sparse_map.is_none().then(|| self.stored_range.clone())
    }

    /// Returns the number of bytes that the entry occupies, including its name, link target and sparse map.
    pub fn memory_size(&self) -> u64 {
        let target_len = if let MemberKind::HardLink { target } = &self.kind { target.capacity() } else { 0 };
        let map_len = self.sparse_map.as_ref().map_or(0, |regions| regions.capacity() * size_of::<DataRegion>());
        (size_of::<Self>() + self.name.capacity() + target_len + map_len) as u64
    }

    /// Returns the first region that ends after `member_offset`.
    pub(super) fn find_next_region(&self, member_offset: u64) -> Option<DataRegion> {
        match &self.sparse_map {
            Some(regions) => regions.get(regions.partition_point(|region| region.end <= member_offset)).copied(),
            None => (member_offset < self.size).then_some(DataRegion { start: 0, end: self.size, stored_offset: 0 }),
        }
    }
}
