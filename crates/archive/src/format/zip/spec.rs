//! Constants of the zip format, and the checks on a file's first bytes that format detection needs.

use zip::unstable::format::blocks::ZipLocalEntryBlock;
use zip::unstable::format::flags::ZipFlags;
use zip::unstable::format::magic::Magic;

pub(super) const LOCAL_HEADER_SIGNATURE: &[u8] = &Magic::LOCAL_FILE_HEADER_SIGNATURE.to_le_bytes();
pub(super) const CENTRAL_HEADER_SIGNATURE: &[u8] = &Magic::CENTRAL_DIRECTORY_HEADER_SIGNATURE.to_le_bytes();
pub(super) const DIGITAL_SIGNATURE: &[u8] = &Magic::CENTRAL_DIRECTORY_DIGITAL_SIGNATURE.to_le_bytes();
/// The signature of a data descriptor, and also the marker that starts the first volume of a split archive (8.5.3).
pub(super) const DATA_DESCRIPTOR_SIGNATURE: &[u8] = &Magic::DATA_DESCRIPTOR_SIGNATURE.to_le_bytes();
pub(in crate::format) const END_RECORD_SIGNATURE: &[u8] = &Magic::CENTRAL_DIRECTORY_END_SIGNATURE.to_le_bytes();
pub(super) const ZIP64_END_RECORD_SIGNATURE: &[u8] = &Magic::ZIP64_CENTRAL_DIRECTORY_END_SIGNATURE.to_le_bytes();
pub(super) const ZIP64_LOCATOR_SIGNATURE: &[u8] = &Magic::ZIP64_CENTRAL_DIRECTORY_END_LOCATOR_SIGNATURE.to_le_bytes();
/// The marker that starts an archive that was written in split mode but has only one volume (8.5.4).
const SINGLE_VOLUME_MARKER: &[u8] = b"PK00";

/// The length of a local header without its name and extra fields (4.3.7).
pub(super) const LOCAL_HEADER_LEN: usize = 30;
/// The length of a central header without its name, extra fields and comment (4.3.12).
pub(super) const CENTRAL_HEADER_LEN: usize = 46;

/// The modulus at which a 32-bit size or offset wraps.
pub(super) const WRAP_MODULUS: u64 = 1 << 32;

// Compression methods (4.4.5).
pub(super) const METHOD_STORED: u16 = 0;
pub(super) const METHOD_DEFLATE: u16 = 8;
pub(super) const METHOD_DEFLATE64: u16 = 9;
pub(super) const METHOD_BZIP2: u16 = 12;
pub(super) const METHOD_LZMA: u16 = 14;
pub(super) const METHOD_ZSTD_DEPRECATED: u16 = 20;
pub(super) const METHOD_ZSTD: u16 = 93;
pub(super) const METHOD_XZ: u16 = 95;
pub(super) const METHOD_PPMD: u16 = 98;
/// The method ID of WinZip AES encryption. The actual compression method is in the AES extra field.
pub(super) const METHOD_AES: u16 = 99;

/// Returns whether `flag` is set in the general purpose `flags` of a header (4.4.4).
pub(super) fn has_flag(flags: u16, flag: ZipFlags) -> bool {
    flags & flag as u16 != 0
}

/// Returns whether `head` starts with the signature of a local header, possibly after a volume marker.
pub(in crate::format) fn starts_with_local_header(head: &[u8]) -> bool {
    let after_marker = head.strip_prefix(DATA_DESCRIPTOR_SIGNATURE).or(head.strip_prefix(SINGLE_VOLUME_MARKER));
    after_marker.unwrap_or(head).starts_with(LOCAL_HEADER_SIGNATURE)
}

/// The variable-length fields of a local header.
pub(in crate::format) struct LocalHeaderFields<'a> {
    pub name: &'a [u8],
    pub extra_fields: &'a [u8],
}

/// Parses the local header at the start of `head`. Returns `None` if the header is missing or incomplete.
pub(in crate::format) fn parse_first_local_header(mut head: &[u8]) -> Option<LocalHeaderFields<'_>> {
    let block = ZipLocalEntryBlock::parse(&mut head).ok()?;
    let name = head.split_off(..usize::from(block.file_name_length))?;
    let extra_fields = head.get(..usize::from(block.extra_field_length))?;
    Some(LocalHeaderFields { name, extra_fields })
}
