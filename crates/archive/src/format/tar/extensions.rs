//! GNU long names and PAX records, which override header fields of the member that follows them.

use s3unpack_core::Result;

use super::header::{BLOCK_LEN, HeaderBlock, truncate_at_nul};
use crate::error::ArchiveError;
use crate::format::config::ReserveMemoryFn;
use crate::format::names::{NameEncoding, decode_name};

/// An upper bound on the memory per byte of metadata. A name exists twice as raw bytes, and three times decoded (in
/// this entry, the previous entry and the walker's member). Percent-encoding can triple its length.
const MEMORY_PER_METADATA_BYTE: u64 = 12;

/// Limits the size of one member's metadata, and reserves memory for it before it is read.
pub(super) struct MetadataLimiter<'a, 'f> {
    max_len: u64,
    total_len: u64,
    reserve_memory: &'a mut ReserveMemoryFn<'f>,
}

impl<'a, 'f> MetadataLimiter<'a, 'f> {
    pub fn new(max_len: u64, reserve_memory: &'a mut ReserveMemoryFn<'f>) -> Self {
        Self { max_len, total_len: 0, reserve_memory }
    }

    /// Returns whether any metadata has been read, in which case a member must follow.
    pub fn has_metadata(&self) -> bool {
        self.total_len > 0
    }

    /// Adds `len` to `total_len`, and reserves memory. An empty extension counts as one block, so that a sequence of
    /// empty extensions is bounded too.
    pub fn add_bytes(&mut self, len: u64) -> Result<()> {
        self.total_len = self.total_len.saturating_add(len.max(BLOCK_LEN));
        if self.total_len > self.max_len {
            return Err(ArchiveError::TarMetadataTooLarge { limit: self.max_len, metadata_len: self.total_len }.into());
        }
        (self.reserve_memory)(self.total_len.saturating_mul(MEMORY_PER_METADATA_BYTE))
    }
}

/// The values from the extension headers before one member.
#[derive(Default)]
pub(super) struct HeaderExtensions {
    gnu_long_name: Option<Vec<u8>>,
    gnu_long_link_name: Option<Vec<u8>>,
    pax_path: Option<Vec<u8>>,
    pax_link_path: Option<Vec<u8>>,
    sparse_name: Option<Vec<u8>>,
    pub has_pax_header: bool,
    pub pax_size: Option<u64>,
    /// The size of a sparse member including its holes.
    pub sparse_size: Option<u64>,
    pub sparse_major_version: Option<u64>,
    /// Alternating offsets and lengths, from the GNU sparse formats 0.0 and 0.1.
    pub sparse_map_values: Vec<u64>,
}

impl HeaderExtensions {
    pub fn set_long_name(&mut self, body: &[u8]) {
        self.gnu_long_name = copy_nonempty_name(body);
    }

    pub fn set_long_link_name(&mut self, body: &[u8]) {
        self.gnu_long_link_name = copy_nonempty_name(body);
    }

    /// Applies the PAX records in `body`. Returns `None` if a record is malformed.
    ///
    /// A record is `length key=value\n`. Only `length` delimits the record, because `value` can contain any byte.
    pub fn parse_pax_records(&mut self, mut body: &[u8]) -> Option<()> {
        self.has_pax_header = true;
        while body.first().is_some_and(|&byte| byte != 0) {
            let space_index = memchr::memchr(b' ', body)?;
            let record_len = usize::try_from(parse_decimal(&body[..space_index])?).ok()?;
            let key_value = body.split_off(..record_len)?.get(space_index + 1..)?.strip_suffix(b"\n")?;
            let equals_index = memchr::memchr(b'=', key_value)?;
            self.apply_pax_record(&key_value[..equals_index], &key_value[equals_index + 1..])?;
        }
        body.iter().all(|&byte| byte == 0).then_some(())
    }

    fn apply_pax_record(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        match key {
            _ if value.is_empty() => {}
            b"path" => self.pax_path = copy_nonempty_name(value),
            b"linkpath" => self.pax_link_path = copy_nonempty_name(value),
            b"size" => self.pax_size = Some(parse_decimal(value)?),
            b"GNU.sparse.name" => self.sparse_name = copy_nonempty_name(value),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(parse_decimal(value)?),
            b"GNU.sparse.major" => self.sparse_major_version = Some(parse_decimal(value)?),
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                let is_expected_key = self.sparse_map_values.len().is_multiple_of(2) == key.ends_with(b"offset");
                self.sparse_map_values.push(parse_decimal(value).filter(|_| is_expected_key)?);
            }
            b"GNU.sparse.map" => {
                self.sparse_map_values = value.split(|&byte| byte == b',').map(parse_decimal).collect::<Option<_>>()?;
            }
            _ => {}
        }
        Some(())
    }

    pub fn resolve_name(&self, header: &HeaderBlock, encoding: Option<NameEncoding>) -> String {
        let pax_name = self.sparse_name.as_deref().or(self.pax_path.as_deref());
        select_and_decode_name(pax_name, self.gnu_long_name.as_deref().unwrap_or(&header.get_name()), encoding)
    }

    pub fn resolve_link_name(&self, header: &HeaderBlock, encoding: Option<NameEncoding>) -> String {
        let pax_name = self.pax_link_path.as_deref();
        select_and_decode_name(
            pax_name,
            self.gnu_long_link_name.as_deref().unwrap_or(&header.get_link_name()),
            encoding,
        )
    }
}

/// PAX values are UTF-8 by specification, so `encoding` applies to `pax_name` only if a writer stored other bytes.
fn select_and_decode_name(pax_name: Option<&[u8]>, header_name: &[u8], encoding: Option<NameEncoding>) -> String {
    let is_pax_utf8 = pax_name.is_some_and(|name| str::from_utf8(name).is_ok());
    decode_name(pax_name.unwrap_or(header_name), encoding.filter(|_| !is_pax_utf8)).into_owned()
}

fn copy_nonempty_name(value: &[u8]) -> Option<Vec<u8>> {
    Some(truncate_at_nul(value).to_vec()).filter(|name| !name.is_empty())
}

pub(super) fn parse_decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}
