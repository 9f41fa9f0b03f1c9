//! The 512-byte header block of every tar variant. `tar::Header` provides the fields.
//!
//! Numeric fields are parsed here, because `tar::Header` rejects a blank field and truncates a base-256 number to 64
//! bits.

use std::borrow::Cow;
use std::ops::Range;

use tar::EntryType;

use crate::error::truncate_name;

pub(super) const BLOCK_LEN: u64 = 512;

const MAGIC_RANGE: Range<usize> = 257..263;
const VERSION_RANGE: Range<usize> = 263..265;
/// star ends the header with this signature, and stores two timestamps from `STAR_PREFIX_END` to the end of the prefix.
const STAR_SIGNATURE: &[u8] = b"tar\0";
const STAR_PREFIX_END: usize = 476;

/// A 512-byte block that has not been validated as a header.
pub(super) struct HeaderBlock(pub [u8; BLOCK_LEN as usize]);

impl HeaderBlock {
    pub fn fields(&self) -> &tar::Header {
        tar::Header::from_byte_slice(&self.0)
    }

    pub fn is_zero(&self) -> bool {
        self.0 == [0; BLOCK_LEN as usize]
    }

    /// Returns whether the block has the ustar or GNU magic and version. A v7 header has neither.
    pub fn has_magic(&self) -> bool {
        self.fields().as_ustar().is_some() || self.fields().as_gnu().is_some()
    }

    /// Returns whether the block has the ustar magic, with any version.
    pub fn is_posix(&self) -> bool {
        &self.0[MAGIC_RANGE] == b"ustar\0"
    }

    /// Returns whether the checksum field equals the sum of unsigned bytes, or the sum of signed bytes that old Sun and
    /// HP writers stored.
    pub fn has_valid_checksum(&self) -> bool {
        let checksum_field = &self.fields().as_old().cksum;
        let compute_checksum = |byte_to_i32: fn(u8) -> i32| {
            let sum_bytes = |bytes: &[u8]| bytes.iter().map(|&byte| byte_to_i32(byte)).sum::<i32>();
            i64::from(sum_bytes(&self.0) - sum_bytes(checksum_field) + sum_bytes(&[b' '; 8]))
        };
        parse_number(checksum_field).map(|declared| declared as i64).is_some_and(|declared| {
            declared > 0
                && (declared == compute_checksum(i32::from) || declared == compute_checksum(|byte| (byte as i8).into()))
        })
    }

    /// Returns the sum of the block's unsigned bytes, with the checksum field counted as spaces.
    pub fn compute_unsigned_checksum(&self) -> u32 {
        let sum_bytes = |bytes: &[u8]| bytes.iter().copied().map(u32::from).sum::<u32>();
        sum_bytes(&self.0) - sum_bytes(&self.fields().as_old().cksum) + sum_bytes(&[b' '; 8])
    }

    pub fn entry_type(&self) -> EntryType {
        self.fields().entry_type()
    }

    /// Parses the size field. Returns `None` if the field is not a valid number.
    pub fn parse_size(&self) -> Option<u64> {
        parse_number(&self.fields().as_old().size)
    }

    /// Returns the name field, joined to the ustar prefix field if the header has a prefix.
    pub fn get_name(&self) -> Cow<'_, [u8]> {
        let is_star = self.0.ends_with(STAR_SIGNATURE);
        if !self.is_posix() || (self.fields().as_ustar().is_some() && !is_star) {
            return self.fields().path_bytes();
        }
        // `path_bytes` would ignore the prefix of a nonstandard version, and append star's timestamps to a full prefix.
        let mut normalized = Self(self.0);
        normalized.0[VERSION_RANGE].copy_from_slice(b"00");
        if is_star {
            normalized.0[STAR_PREFIX_END] = 0;
        }
        normalized.fields().path_bytes().into_owned().into()
    }

    pub fn get_link_name(&self) -> Cow<'_, [u8]> {
        self.fields().link_name_bytes().unwrap_or_default()
    }
}

pub(in crate::format) fn starts_with_tar_header(head: &[u8]) -> bool {
    head.first_chunk()
        .map(|bytes| HeaderBlock(*bytes))
        .is_some_and(|block| block.has_valid_checksum() || block.has_magic())
}

pub(in crate::format) fn starts_with_zero_block(head: &[u8]) -> bool {
    head.first_chunk().is_some_and(|bytes| HeaderBlock(*bytes).is_zero())
}

pub(super) fn truncate_at_nul(field: &[u8]) -> &[u8] {
    &field[..memchr::memchr(0, field).unwrap_or(field.len())]
}

/// Formats the numeric `field` for an error message, truncated and without its trailing NULs and spaces.
pub(super) fn format_field(field: &[u8]) -> String {
    truncate_name(String::from_utf8_lossy(field).trim_end_matches(['\0', ' '])).into_owned()
}

/// Parses octal digits padded with spaces and NULs, or GNU's base 256. Returns `None` if the value does not fit a
/// `u64`.
pub(super) fn parse_number(field: &[u8]) -> Option<u64> {
    if let [0x80, digits @ ..] = field {
        return digits.iter().try_fold(0_u64, |value, &digit| value.checked_mul(256)?.checked_add(digit.into()));
    }
    let start = field.iter().position(|byte| !b" \0".contains(byte)).unwrap_or(field.len());
    let digits = truncate_at_nul(&field[start..]).trim_ascii_end();
    digits
        .iter()
        .try_fold(0_u64, |value, &digit| value.checked_mul(8)?.checked_add(char::from(digit).to_digit(8)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_number_accepts_octal_and_base_256_and_rejects_overflow() {
        let cases: [(&[u8], Option<u64>); 8] = [
            (b"00000001750\0", Some(1000)),
            (b"      1750 \0", Some(1000)),
            (b"777777777777", Some((1 << 36) - 1)),
            (&[0; 12], Some(0)),
            (b"\x80\0\0\0\0\0\0\x02\x40\0\0\0", Some(9 << 30)),
            (b"\x80\0\0\x01\0\0\0\0\0\0\0\0", None),
            (&[0xff; 12], None),
            (b"00000001758\0", None),
        ];
        for (field, expected) in cases {
            assert_eq!(parse_number(field), expected, "{field:?}");
        }
    }

    /// If this test fails after an upgrade of the `tar` crate, `tar::Header::entry_size` may be able to replace
    /// `parse_size`.
    #[test]
    fn tar_crate_rejects_a_blank_size_and_truncates_an_overflowing_one() {
        let mut header = tar::Header::new_old();
        assert!(header.entry_size().is_err());
        header.as_old_mut().size = *b"\x80\0\0\x01\0\0\0\0\0\0\0\x04";
        assert_eq!(header.entry_size().unwrap(), 4);
    }
}
