//! The types of archive entries. They are stored in checkpoints and manifests, so their serialized names are fixed.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::names::is_resource_fork;

/// The type of an archive entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemberKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// Another name for the data of an earlier entry.
    HardLink {
        /// The name of the linked entry, decoded but not cleaned.
        target: String,
    },
    /// An entry that produces no output object.
    #[serde(rename = "other")]
    Special {
        /// The type of the special entry.
        #[serde(rename = "what")]
        kind: SpecialFileKind,
    },
}

impl MemberKind {
    /// Returns [`SpecialFileKind::ResourceFork`] if `name` is a file that Finder added under `__MACOSX/`, and `self`
    /// otherwise.
    pub(super) fn classify_resource_fork(self, name: &str) -> Self {
        if self != Self::Directory && is_resource_fork(name) { SpecialFileKind::ResourceFork.into() } else { self }
    }
}

impl From<SpecialFileKind> for MemberKind {
    fn from(kind: SpecialFileKind) -> Self {
        Self::Special { kind }
    }
}

/// The type of an entry that produces no output object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpecialFileKind {
    /// A symbolic link.
    #[serde(rename = "symlink")]
    Symlink,
    /// A character or block device.
    #[serde(rename = "device")]
    Device,
    /// A FIFO.
    #[serde(rename = "named pipe")]
    NamedPipe,
    /// An AppleDouble file under `__MACOSX/`.
    #[serde(rename = "macOS resource fork")]
    ResourceFork,
    /// A tar entry of type `A`, `E` or `N`: Solaris ACLs and extended attributes, or old GNU long names. It has data.
    #[serde(rename = "extended metadata")]
    ExtendedMetadata,
    /// A 7z anti-item, which marks a file as deleted in an incremental archive.
    #[serde(rename = "deletion mark")]
    DeletionMark,
    /// A zip or 7z member with the same path and content as an earlier member.
    #[serde(rename = "duplicate")]
    Duplicate,
}

impl SpecialFileKind {
    /// Returns the name that reports and manifests use. It equals the serialized name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Symlink => "symlink",
            Self::Device => "device",
            Self::NamedPipe => "named pipe",
            Self::ResourceFork => "macOS resource fork",
            Self::ExtendedMetadata => "extended metadata",
            Self::DeletionMark => "deletion mark",
            Self::Duplicate => "duplicate",
        }
    }
}

impl fmt::Display for SpecialFileKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// Returns whether `name` is the name of a [`SpecialFileKind`] that can be skipped without losing any file's data.
pub fn is_metadata_only_kind(name: &str) -> bool {
    use SpecialFileKind::*;
    [Symlink, Device, NamedPipe, ResourceFork, DeletionMark, Duplicate].iter().any(|kind| kind.as_str() == name)
}
