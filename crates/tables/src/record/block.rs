//! The unit of work of a conversion, and the line numbers for its errors.

use memchr::memchr_iter;
use s3unpack_core::Result;

use crate::error::TableError;

/// A sequence of complete records. A block is empty only if it ends an output file.
pub(crate) struct Block {
    pub bytes: Vec<u8>,
    /// The line number of the first byte, from 1.
    pub first_line: u64,
    /// The byte that terminates lines.
    pub newline: u8,
    /// Whether this is the first block of an output file.
    pub starts_file: bool,
    /// Whether this is the last block of an output file.
    pub ends_file: bool,
    /// Whether the input has returned end of file, which means that its checksum is verified.
    pub is_last: bool,
}

impl Block {
    /// Returns the number of the line that contains the byte at `offset`.
    pub fn get_line_at(&self, offset: usize) -> u64 {
        self.first_line + memchr_iter(self.newline, &self.bytes[..offset.min(self.bytes.len())]).count() as u64
    }

    /// Returns the number of the line on which `slice` starts. `slice` must borrow from `self.bytes`.
    pub fn get_line_of(&self, slice: &str) -> u64 {
        self.get_line_at(slice.as_ptr().addr().saturating_sub(self.bytes.as_ptr().addr()))
    }

    /// Validates the bytes as UTF-8.
    pub fn to_str(&self) -> Result<&str> {
        str::from_utf8(&self.bytes)
            .map_err(|source| TableError::InvalidUtf8 { line: self.get_line_at(source.valid_up_to()), source }.into())
    }
}
