//! Verifies a member's decoded bytes against the size and CRC-32 that its archive declares.

use s3unpack_core::Result;

use crate::error::ArchiveError;

/// The size and checksum that an archive declares for a member.
#[derive(Clone, Copy)]
pub(super) struct DeclaredContent {
    pub size: u64,
    /// If false, the actual size may exceed `size` by a multiple of 2^32.
    pub is_size_exact: bool,
    pub crc32: Option<u32>,
}

/// The running length and CRC-32 of a member.
pub(super) struct CrcVerifier {
    declared: DeclaredContent,
    byte_count: u64,
    hasher: crc32fast::Hasher,
}

impl CrcVerifier {
    pub fn new(declared: DeclaredContent) -> Self {
        Self::resume(declared, 0, 0)
    }

    /// Creates a verifier that continues after `byte_count` bytes whose checksum is `crc32`.
    pub fn resume(declared: DeclaredContent, byte_count: u64, crc32: u32) -> Self {
        Self { declared, byte_count, hasher: crc32fast::Hasher::new_with_initial(crc32) }
    }

    pub fn byte_count(&self) -> u64 {
        self.byte_count
    }

    pub fn crc32(&self) -> u32 {
        self.hasher.clone().finalize()
    }

    /// Adds `bytes`, and fails as soon as the member exceeds an exact declared size.
    pub fn update(&mut self, bytes: &[u8]) -> Result<()> {
        self.byte_count += bytes.len() as u64;
        if self.declared.is_size_exact && self.byte_count > self.declared.size {
            return Err(ArchiveError::MemberTooLong { declared_size: self.declared.size }.into());
        }
        self.hasher.update(bytes);
        Ok(())
    }

    /// Verifies the size and the checksum at the end of the member.
    pub fn finish(&self) -> Result<()> {
        let declared_size = self.declared.size;
        if self.byte_count < declared_size || self.byte_count as u32 != declared_size as u32 {
            return Err(ArchiveError::MemberSizeMismatch { declared_size, actual_size: self.byte_count }.into());
        }
        self.declared.crc32.map_or(Ok(()), |expected| verify_crc32(expected, self.crc32()))
    }
}

pub(super) fn verify_crc32(expected: u32, actual: u32) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(ArchiveError::ChecksumMismatch { expected, actual }.into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_inexact_size_may_be_exceeded_by_multiples_of_4_gib() {
        let cases = [
            (true, 5, true),
            (false, 5, true),
            (false, (2 << 32) + 5, true),
            (true, (1 << 32) + 5, false),
            (false, (1 << 32) + 4, false),
            (false, 4, false),
        ];
        for (is_size_exact, actual_size, is_valid) in cases {
            let declared = DeclaredContent { size: 5, is_size_exact, crc32: None };
            let mut verifier = CrcVerifier::resume(declared, actual_size - 1, 0);
            let result = verifier.update(b"x").and_then(|()| verifier.finish());
            assert_eq!(result.is_ok(), is_valid, "is_size_exact {is_size_exact}, actual_size {actual_size}");
        }
    }
}
