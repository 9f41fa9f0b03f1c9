//! The two representations of a zip entry: the compact `EntryRecord` in the index, and the public [`ZipEntry`].

use serde::{Deserialize, Serialize};

use super::spec::{METHOD_DEFLATE, METHOD_STORED};
use crate::format::kind::{MemberKind, SpecialFileKind};

/// One entry of the central directory.
#[derive(Clone, Debug)]
pub struct ZipEntry {
    /// The offset of the local header in the source.
    pub offset: u64,
    /// The offset of the next entry or of the central directory. The entry's bytes end at or before it.
    pub end: u64,
    /// The position in the central directory, which defines the archive order.
    pub listing_position: u64,
    /// The name, decoded and with backslashes replaced by `/`, but not cleaned.
    pub name: String,
    /// The type of the entry.
    pub kind: MemberKind,
    /// The declared uncompressed size.
    pub size: u64,
    /// If false, a writer without Zip64 support may have dropped a multiple of 2^32 from `size`.
    pub is_size_exact: bool,
    /// The declared checksum. AE-2 encryption has an authentication code instead.
    pub crc32: Option<u32>,
    pub(super) encoding: DataEncoding,
}

impl ZipEntry {
    /// Returns whether the data is neither compressed nor encrypted.
    pub fn is_stored_unencrypted(&self) -> bool {
        let DataEncoding { encryption, method, stored_len, .. } = self.encoding;
        encryption == Encryption::None && method == METHOD_STORED && stored_len == self.size
    }

    /// Returns whether the data is an unencrypted deflate stream.
    pub fn is_deflated_unencrypted(&self) -> bool {
        let DataEncoding { encryption, method, stored_len, .. } = self.encoding;
        encryption == Encryption::None && method == METHOD_DEFLATE && stored_len > 0
    }
}

/// How an entry is stored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct DataEncoding {
    /// The length of the data in the archive, including any encryption header and trailer.
    pub stored_len: u64,
    pub method: u16,
    pub encryption: Encryption,
    pub has_lzma_end_marker: bool,
    pub local_name_check: LocalNameCheck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Encryption {
    None,
    ZipCrypto,
    Aes { key_len: u8 },
    Unsupported,
}

/// How the name in the local header is compared with the name in the central directory. Some writers use a different
/// code page for the local name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum LocalNameCheck {
    /// The directory's name is ASCII, so the local name must equal it.
    RequireEqual,
    /// The local name must contain a non-ASCII byte, or a `?` that replaces a non-ASCII character.
    RequireNonAscii,
    /// The name is from the Unicode path field, which has its own checksum.
    Skip,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum FileType {
    File,
    Directory,
    Symlink,
}

/// An entry as the central directory declares it. The index stores it serialized.
#[derive(Serialize, Deserialize)]
pub(super) struct EntryRecord<'a> {
    /// The offset of the local header. It must be the first field, because the index sorts by the first field.
    pub declared_offset: u64,
    pub encoding: DataEncoding,
    pub listing_position: u64,
    pub size: u64,
    pub is_size_exact: bool,
    /// The CRC-32 as little-endian bytes, because a checksum usually occupies five bytes as a varint.
    pub crc32: Option<[u8; 4]>,
    pub file_type: FileType,
    pub name: &'a str,
}

impl EntryRecord<'_> {
    pub fn into_entry(self, offset: u64, end: u64) -> ZipEntry {
        let kind = match self.file_type {
            FileType::File => MemberKind::File,
            FileType::Directory => MemberKind::Directory,
            FileType::Symlink => SpecialFileKind::Symlink.into(),
        };
        ZipEntry {
            offset,
            end,
            listing_position: self.listing_position,
            name: self.name.to_owned(),
            kind: kind.classify_resource_fork(self.name),
            size: self.size,
            is_size_exact: self.is_size_exact,
            crc32: self.crc32.map(u32::from_le_bytes),
            encoding: self.encoding,
        }
    }
}
