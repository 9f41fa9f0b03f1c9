//! The format-independent description of a container and of its members.

use s3unpack_core::Error;

use crate::error::{ArchiveError, truncate_name};
use crate::format::{self, MemberKind};

/// An entry of an archive.
#[derive(Clone, Debug)]
pub struct Member {
    /// The cleaned path. It has a number (`a~2.csv`) if an earlier member of a zip or 7z has the same path.
    pub path: String,
    /// The type of the entry.
    pub kind: MemberKind,
    /// The size in bytes that the archive declares, or `None` for a compressed stream.
    pub size: Option<u64>,
    /// False if `size` may have wrapped at 4 GiB. If true, reading fails when the actual size differs from `size`.
    pub is_size_exact: bool,
    /// The CRC-32 that the archive declares.
    pub crc32: Option<u32>,
    /// The reason that the name is invalid. If set, `path` is the name as the archive stores it.
    pub name_error: Option<Error>,
    /// The index in the outermost archive. The members of an inner archive have the index of that archive.
    pub index: u64,
    /// For a member of an inner archive, its path at each nesting level, joined with NUL.
    /// Members of different inner archives can have the same `path`, but not the same lineage.
    pub lineage: Option<String>,
    /// Whether the data is a contiguous, uncompressed range of the source. [`Locate`](super::MemberAction::Locate)
    /// requires it.
    pub is_stored: bool,
    /// Whether the data is an unencrypted deflate stream with a CRC-32.
    /// [`RewrapAsGzip`](super::MemberAction::RewrapAsGzip) requires it.
    pub is_deflated: bool,
}

impl Member {
    /// Creates a top-level member. `name` is decoded but not yet cleaned.
    pub fn new(index: u64, name: &str, kind: MemberKind, size: Option<u64>, crc32: Option<u32>) -> Self {
        let (path, name_error) = match format::clean_path(name) {
            Ok(path) if path.is_empty() && kind == MemberKind::File => {
                (name.to_owned(), Some(ArchiveError::EmptyName { name: truncate_name(name).into_owned() }.into()))
            }
            Ok(path) => (path, None),
            Err(error) => (name.to_owned(), Some(error)),
        };
        Self {
            path,
            kind,
            size,
            is_size_exact: true,
            crc32,
            name_error,
            index,
            lineage: None,
            is_stored: false,
            is_deflated: false,
        }
    }

    /// Returns `lineage`, or `path` for a top-level member. If two members have the same identity, the later member
    /// replaces the earlier member.
    #[inline]
    pub fn identity(&self) -> &str {
        self.lineage.as_ref().unwrap_or(&self.path)
    }

    /// Returns the declared size, unless it may have wrapped.
    #[inline]
    pub fn exact_size(&self) -> Option<u64> {
        self.size.filter(|_| self.is_size_exact)
    }

    /// Returns whether the member is a regular file with a valid name.
    #[inline]
    pub fn is_readable(&self) -> bool {
        matches!(self.kind, MemberKind::File) && self.name_error.is_none()
    }
}

/// The properties of the container that is walked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerInfo {
    /// The format's name in reports and manifests: `zip`, `tar.gz`, `gz`, `plain` and so on.
    pub label: String,
    /// Whether the source is one unnamed file: a compressed stream with no tar, or an object that is not an archive.
    pub is_single_member: bool,
    /// Whether the only checksum follows the last member, as in a compressed tar.
    pub is_verified_at_end: bool,
    /// Whether a later member can replace an earlier member with the same path, as in a tar.
    pub allows_duplicate_names: bool,
    /// Whether a directory lists all members before the first is read, as in a zip or 7z.
    pub has_directory: bool,
}

impl ContainerInfo {
    pub(super) fn for_single_member(label: &str) -> Self {
        Self { is_single_member: true, ..Self::with_label(label.into()) }
    }

    pub(super) fn for_uncompressed_tar() -> Self {
        Self { allows_duplicate_names: true, ..Self::with_label("tar".into()) }
    }

    pub(super) fn for_compressed_tar(compression_suffix: &str) -> Self {
        Self { label: format!("tar.{compression_suffix}"), is_verified_at_end: true, ..Self::for_uncompressed_tar() }
    }

    pub(super) fn for_directory(label: &str) -> Self {
        Self { has_directory: true, ..Self::with_label(label.into()) }
    }

    fn with_label(label: String) -> Self {
        Self {
            label,
            is_single_member: false,
            is_verified_at_end: false,
            allows_duplicate_names: false,
            has_directory: false,
        }
    }
}
