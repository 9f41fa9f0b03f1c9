//! A streaming reader for the v7, ustar, GNU, PAX and star variants of tar. It can resume inside any member.
//!
//! Only the headers have a checksum, so the reader validates the structure strictly. Truncation anywhere except between
//! two members is an error, and so is a member that follows bytes that are neither padding nor a member.

mod entry;
mod extensions;
pub(super) mod header;
mod reader;
mod sparse;

pub use self::entry::TarEntry;
pub use self::reader::TarReader;
