//! Reads a zip through its central directory. Section numbers refer to PKWARE's APPNOTE 6.3.
//!
//! The central directory is authoritative for the archive's contents. A member's local header is read only together
//! with its data, and must match the directory.
//!
//! The `zip` crate parses the fixed-size records, decrypts ZipCrypto and decodes PPMd. The loop over the directory is
//! implemented here, because it must reserve memory as it reads, and must not trust an entry count that has wrapped.

mod aes;
mod central_header;
mod decoder;
mod directory;
mod entry;
mod index;
mod library;
mod local_header;
mod locate;
pub(super) mod spec;
mod wrapped;

pub use self::entry::ZipEntry;
pub use self::index::ZipIndex;
