//! The options and limits for reading archives.

use s3unpack_core::{Result, Secret};

use super::names::NameEncoding;
use crate::error::ArchiveError;

/// A callback that receives the total number of bytes that a parser requires, and fails if the memory budget cannot
/// provide them.
pub type ReserveMemoryFn<'a> = dyn FnMut(u64) -> Result<()> + 'a;

/// The user's options for reading archives.
#[derive(Clone, Debug)]
pub struct ReadConfig {
    /// The encoding of names that are not UTF-8.
    pub name_encoding: Option<NameEncoding>,
    /// The password of encrypted members.
    pub password: Option<Secret>,
    /// The maximum number of entries in one source, including those of inner archives.
    pub max_members: u64,
    /// The maximum size in bytes of the long names, PAX records and sparse map of one tar member.
    pub max_metadata: u64,
    /// The maximum output size in bytes of one source. The default is 16 GiB plus 1100 times the size of the source.
    pub max_output: Option<u64>,
    /// Whether an uncompressed tar with no end marker causes a warning instead of an error.
    pub allow_missing_end_marker: bool,
}

impl Default for ReadConfig {
    fn default() -> Self {
        Self {
            name_encoding: None,
            password: None,
            max_members: 10_000_000,
            max_metadata: 1 << 20,
            max_output: None,
            allow_missing_end_marker: false,
        }
    }
}

impl ReadConfig {
    pub(super) fn check_member_count(&self, member_count: u64) -> Result<()> {
        if member_count > self.max_members {
            return Err(ArchiveError::TooManyMembers { limit: self.max_members, member_count }.into());
        }
        Ok(())
    }
}
