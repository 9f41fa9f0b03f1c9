//! Parses one file header of the central directory (4.3.12), and interprets its flags and extra fields.

use std::borrow::Cow;
use std::io::{BufRead, Read};

use s3unpack_core::Result;
use zip::System;
use zip::unstable::format::blocks::ZipCentralEntryBlock;
use zip::unstable::format::extra_fields::ExtraFieldId;
use zip::unstable::format::ffi::{S_IFDIR, S_IFLNK};
use zip::unstable::format::flags::ZipFlags;

use super::entry::{DataEncoding, Encryption, EntryRecord, FileType, LocalNameCheck};
use super::spec::{CENTRAL_HEADER_LEN, METHOD_AES, METHOD_DEFLATE, WRAP_MODULUS, has_flag};
use crate::error::{ArchiveError, truncate_name};
use crate::format::names::{NameEncoding, decode_name};
use crate::io::read_le;

/// Deflate's maximum compression ratio: 258 bytes from two bits.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// The mask of the file type in a Unix mode.
const S_IFMT: u32 = 0o170_000;
const DOS_DIRECTORY_ATTRIBUTE: u32 = 0x10;

pub(super) struct CentralHeader<'a> {
    block: ZipCentralEntryBlock,
    raw_name: &'a [u8],
    extra_fields: &'a [u8],
    /// The length including the name, the extra fields and the comment.
    pub total_len: u64,
}

/// A decoded entry name.
pub(super) struct DecodedName<'a> {
    pub text: Cow<'a, str>,
    /// Whether CP437 was assumed because neither the archive nor the user specified an encoding.
    pub is_encoding_assumed: bool,
}

impl<'a> CentralHeader<'a> {
    /// Reads the next header from `input` into `buffer`. Returns `None` if there is no complete header; `buffer` then
    /// contains the bytes that were read.
    pub fn read_from(input: &mut impl BufRead, buffer: &'a mut Vec<u8>) -> Result<Option<Self>> {
        buffer.clear();
        input.take(CENTRAL_HEADER_LEN as u64).read_to_end(buffer)?;
        let Ok(block) = ZipCentralEntryBlock::parse(&mut buffer.as_slice()) else { return Ok(None) };
        let name_len = usize::from(block.file_name_length);
        let extra_len = usize::from(block.extra_field_length);
        let variable_len = name_len + extra_len + usize::from(block.file_comment_length);
        if input.take(variable_len as u64).read_to_end(buffer)? < variable_len {
            return Ok(None);
        }
        let (raw_name, after_name) = buffer[CENTRAL_HEADER_LEN..].split_at(name_len);
        Ok(Some(Self { block, raw_name, extra_fields: &after_name[..extra_len], total_len: buffer.len() as u64 }))
    }

    /// Returns the number of the volume on which the entry starts, or `None` if it is in the Zip64 field.
    pub fn disk_number(&self) -> Option<u64> {
        Some(self.block.disk_number).filter(|&number| number != u16::MAX).map(u64::from)
    }

    pub fn has_zip64_field(&self) -> bool {
        self.find_extra_field(ExtraFieldId::Zip64ExtendedInfo).is_some()
    }

    pub fn decode_name(&self, encoding: Option<NameEncoding>) -> DecodedName<'a> {
        let utf8_name = str::from_utf8(self.raw_name).ok();
        let declared_utf8_name =
            utf8_name.filter(|_| self.has_flag(ZipFlags::LanguageEncoding)).or_else(|| self.find_unicode_path());
        let mut name = match declared_utf8_name.or(utf8_name.filter(|_| encoding.is_none())) {
            Some(text) => DecodedName { text: text.into(), is_encoding_assumed: false },
            None => DecodedName {
                text: decode_name(self.raw_name, encoding.or(Some(NameEncoding::CP437))),
                is_encoding_assumed: encoding.is_none(),
            },
        };
        // Backslashes are replaced after decoding, because the second byte of a Shift JIS or GBK character can be 0x5c.
        if name.text.contains('\\') {
            name.text = name.text.replace('\\', "/").into();
        }
        name
    }

    pub fn to_record<'n>(&self, name: &'n str, listing_position: u64) -> Result<EntryRecord<'n>> {
        // 4.5.3: the Zip64 field contains only the values that are 0xffffffff in the header, in this order.
        let zip64_field = self.find_extra_field(ExtraFieldId::Zip64ExtendedInfo);
        let mut zip64_values = zip64_field.unwrap_or_default().as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let mut resolve_value = |value: u32| match value {
            u32::MAX => zip64_values.next().unwrap_or(value.into()),
            _ => value.into(),
        };
        let size = resolve_value(self.block.uncompressed_size);
        let stored_len = resolve_value(self.block.compressed_size);
        let declared_offset = resolve_value(self.block.offset);
        if size > i64::MAX as u64 {
            return Err(ArchiveError::ZipSizeInvalid { name: truncate_name(name).into(), size }.into());
        }

        let (encoding, has_crc32) = self.parse_encoding(stored_len);
        let may_size_have_wrapped = zip64_field.is_none()
            && encoding.method == METHOD_DEFLATE
            && stored_len.saturating_mul(MAX_DEFLATE_RATIO) >= size + WRAP_MODULUS;
        Ok(EntryRecord {
            declared_offset,
            encoding,
            listing_position,
            size,
            is_size_exact: !may_size_have_wrapped,
            crc32: has_crc32.then_some(self.block.crc32.to_le_bytes()),
            file_type: self.classify_file_type(name, size > 0 && stored_len > 0),
            name,
        })
    }

    fn has_flag(&self, flag: ZipFlags) -> bool {
        has_flag(self.block.flags, flag)
    }

    /// Returns the data of the extra field `id`. Some writers pad the fields with arbitrary bytes, so a malformed field
    /// ends the search without an error.
    fn find_extra_field(&self, id: ExtraFieldId) -> Option<&'a [u8]> {
        let mut remaining_fields = self.extra_fields;
        loop {
            let field_header = remaining_fields.split_off(..4)?;
            let data = remaining_fields.split_off(..read_le::<2>(field_header, 2) as usize)?;
            if read_le::<2>(field_header, 0) == u64::from(id.as_u16()) {
                return Some(data);
            }
        }
    }

    /// Returns Info-ZIP's Unicode path, unless its checksum shows that another tool has renamed the entry (4.6.9).
    fn find_unicode_path(&self) -> Option<&'a str> {
        let field = self.find_extra_field(ExtraFieldId::UnicodePath)?;
        let (name_crc32, path) = field.strip_prefix(&[1])?.split_first_chunk()?;
        let is_current = u32::from_le_bytes(*name_crc32) == crc32fast::hash(self.raw_name);
        str::from_utf8(path).ok().filter(|path| is_current && !path.is_empty())
    }

    /// Returns the encoding, and whether the CRC-32 field is used: AE-2 encryption sets it to zero.
    fn parse_encoding(&self, stored_len: u64) -> (DataEncoding, bool) {
        let mut encoding = DataEncoding {
            stored_len,
            method: self.block.compression_method,
            encryption: Encryption::None,
            has_lzma_end_marker: self.has_flag(ZipFlags::CompressionSetting),
            local_name_check: match self.find_unicode_path() {
                Some(_) => LocalNameCheck::Skip,
                None if self.raw_name.is_ascii() => LocalNameCheck::RequireEqual,
                None => LocalNameCheck::RequireNonAscii,
            },
        };
        let mut has_crc32 = true;
        if self.has_flag(ZipFlags::Encrypted) {
            encoding.encryption = match (encoding.method, self.find_extra_field(ExtraFieldId::AeXEncryption)) {
                (METHOD_AES, Some(field @ &[version, 0, b'A', b'E', strength @ 1..=3, _, _, ..])) => {
                    encoding.method = read_le::<2>(field, 5) as u16;
                    has_crc32 = version == 1;
                    Encryption::Aes { key_len: 8 + 8 * strength }
                }
                (METHOD_AES, _) => Encryption::Unsupported,
                _ if self.has_flag(ZipFlags::StrongEncryption) => Encryption::Unsupported,
                _ => Encryption::ZipCrypto,
            };
        }
        (encoding, has_crc32)
    }

    /// Returns the type of the entry. An entry that `has_data` is never a directory. No entry is a device or a FIFO,
    /// because `zip -` records the mode of the pipe that it read the data from.
    fn classify_file_type(&self, name: &str, has_data: bool) -> FileType {
        let attributes = self.block.external_file_attributes;
        let unix_type = match System::from_version_made_by(self.block.version_made_by) {
            System::Unix | System::OsDarwin => (attributes >> 16) & S_IFMT,
            _ => 0,
        };
        let has_directory_attribute =
            unix_type == S_IFDIR || (unix_type == 0 && attributes & DOS_DIRECTORY_ATTRIBUTE != 0);
        match unix_type {
            S_IFLNK => FileType::Symlink,
            _ if !has_data && (name.ends_with('/') || has_directory_attribute) => FileType::Directory,
            _ => FileType::File,
        }
    }
}
