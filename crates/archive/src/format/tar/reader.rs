//! Iterates over the entries of a tar, and reads their data.

use std::io::{self, Read};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use s3unpack_core::{Error, ErrorKind, Result};
use tar::EntryType;

use super::entry::TarEntry;
use super::extensions::{HeaderExtensions, MetadataLimiter};
use super::header::{BLOCK_LEN, HeaderBlock, format_field};
use super::sparse::{RawSparseMap, read_header_map, read_text_map};
use crate::error::{ArchiveError, TarLocation, truncate_name};
use crate::format::config::{ReadConfig, ReserveMemoryFn};
use crate::format::kind::{MemberKind, SpecialFileKind};
use crate::format::names::NameEncoding;
use crate::io::{SkipRead, clamp_len};

/// The default record length. Old writers pad their last record with uninitialized bytes, which can include headers.
const RECORD_LEN: u64 = 20 * BLOCK_LEN;
/// The record length of tape drives with a blocking factor of 126.
const TAPE_RECORD_LEN: u64 = 126 * BLOCK_LEN;
const END_MARKER_LEN: u64 = 2 * BLOCK_LEN;

// Type flags that `EntryType` has no variant for.
const SOLARIS_PAX_HEADER: u8 = b'X';
const SOLARIS_ACL: u8 = b'A';
const SOLARIS_EXTENDED_ATTRIBUTES: u8 = b'E';
const GNU_DUMP_DIRECTORY: u8 = b'D';
const GNU_MULTI_VOLUME: u8 = b'M';
const GNU_OLD_LONG_NAMES: u8 = b'N';
const GNU_VOLUME_LABEL: u8 = b'V';

/// Reads a tar. As a [`Read`], it returns the bytes of the current entry, with zeros for its holes.
pub struct TarReader<R> {
    input: R,
    /// The offset in the tar of the next byte of `input`.
    stream_offset: u64,
    current_entry: Option<Arc<TarEntry>>,
    /// The number of bytes of the current entry that have been returned.
    member_offset: u64,
    has_end_marker: bool,
    /// The offset from which the input has only zeros, once its end has been reached.
    trailing_zeros_offset: Option<u64>,
    /// Set at the end of the tar or by the first error, and then returned by every call.
    final_result: Option<Result<()>>,
    name_encoding: Option<NameEncoding>,
    max_metadata: u64,
}

impl<R: SkipRead> TarReader<R> {
    /// Creates a reader at the start of a tar.
    pub fn new(input: R, config: &ReadConfig) -> Self {
        Self {
            input,
            stream_offset: 0,
            current_entry: None,
            member_offset: 0,
            has_end_marker: false,
            trailing_zeros_offset: None,
            final_result: None,
            name_encoding: config.name_encoding,
            max_metadata: config.max_metadata,
        }
    }

    /// Creates a reader at `member_offset` in `entry`. `input` must be at `entry.get_stream_offset(member_offset)`.
    pub fn resume(input: R, entry: Arc<TarEntry>, member_offset: u64, config: &ReadConfig) -> Self {
        let stream_offset = entry.get_stream_offset(member_offset);
        Self { stream_offset, current_entry: Some(entry), member_offset, ..Self::new(input, config) }
    }

    /// Skips the remaining bytes of the current entry, and reads the next entry. Concatenated tars are read as one tar.
    ///
    /// `reserve_memory` is called before long names, PAX records or sparse maps are read.
    pub fn next_entry(&mut self, reserve_memory: &mut ReserveMemoryFn<'_>) -> Result<Option<Arc<TarEntry>>> {
        if self.final_result.is_none() {
            match self.read_next_entry(&mut MetadataLimiter::new(self.max_metadata, reserve_memory)) {
                Ok(Some(entry)) => {
                    self.current_entry = Some(Arc::new(entry));
                    self.member_offset = 0;
                    return Ok(self.current_entry.clone());
                }
                result => self.final_result = Some(result.map(drop)),
            }
        }
        self.final_result.clone().transpose().map(|_| None)
    }

    /// Returns whether a zero block followed the last entry. If not, the tar may be truncated between two members.
    pub fn has_end_marker(&self) -> bool {
        self.has_end_marker
    }

    /// Returns the range of the zeros that end the tar, if they are longer than an end marker and the padding of a
    /// record. An incomplete download into a preallocated file ends with such zeros.
    pub fn find_excess_zeros(&self) -> Option<Range<u64>> {
        let zeros = self.trailing_zeros_offset?..self.stream_offset;
        let padding_len = (zeros.end - zeros.start).saturating_sub(END_MARKER_LEN);
        let is_record_padding = |record_len: u64| padding_len < record_len && zeros.end.is_multiple_of(record_len);
        let is_explained = padding_len <= RECORD_LEN
            || is_record_padding(TAPE_RECORD_LEN)
            || is_record_padding((padding_len + 1).next_power_of_two());
        (!is_explained).then_some(zeros)
    }

    fn read_next_entry(&mut self, limiter: &mut MetadataLimiter<'_, '_>) -> Result<Option<TarEntry>> {
        if let Some(data_end) = self.current_entry.as_ref().map(|entry| entry.stored_range.end) {
            self.skip_to_offset(data_end.next_multiple_of(BLOCK_LEN))?;
        }
        let mut extensions = HeaderExtensions::default();
        while let Some(header) = self.read_header(limiter.has_metadata())? {
            let entry_type = header.entry_type();
            let mut read_body = || self.read_metadata(self.parse_size(&header)?, limiter);
            match (entry_type, entry_type.as_byte()) {
                (EntryType::GNULongName, _) => extensions.set_long_name(&read_body()?),
                (EntryType::GNULongLink, _) => extensions.set_long_link_name(&read_body()?),
                (EntryType::XHeader, _) | (_, SOLARIS_PAX_HEADER) => {
                    if extensions.parse_pax_records(&read_body()?).is_none() {
                        return Err(ArchiveError::TarPaxRecordMalformed { offset: self.stream_offset }.into());
                    }
                }
                // Global PAX records and volume labels contain nothing that is stored in an object.
                (EntryType::XGlobalHeader, _) | (_, GNU_VOLUME_LABEL) => {
                    let body_range = self.get_next_range(self.parse_size(&header)?)?;
                    self.skip_to_offset(body_range.end.next_multiple_of(BLOCK_LEN))?;
                }
                (_, GNU_MULTI_VOLUME) => {
                    let reason = format!("the tar header before offset {} has type M", self.stream_offset);
                    return Err(ArchiveError::SplitArchive { reason }.into());
                }
                _ => return self.build_entry(&header, extensions, limiter).map(Some),
            }
        }
        Ok(None)
    }

    fn build_entry(
        &mut self,
        header: &HeaderBlock,
        mut extensions: HeaderExtensions,
        limiter: &mut MetadataLimiter<'_, '_>,
    ) -> Result<TarEntry> {
        let name = extensions.resolve_name(header, self.name_encoding);
        let declared_len = match extensions.pax_size {
            Some(size) => size,
            None => self.parse_size(header).map_err(|error| add_member_context(error, &name))?,
        };
        // Some writers declare a size for links and directories, but only PAX allows a hard link to have data.
        let entry_type = header.entry_type();
        let (kind, stored_len) = match (entry_type, entry_type.as_byte()) {
            (EntryType::Link, _) if declared_len == 0 || !extensions.has_pax_header => {
                (MemberKind::HardLink { target: extensions.resolve_link_name(header, self.name_encoding) }, 0)
            }
            (EntryType::Symlink, _) => (SpecialFileKind::Symlink.into(), 0),
            (EntryType::Char | EntryType::Block, _) => (SpecialFileKind::Device.into(), 0),
            (EntryType::Fifo, _) => (SpecialFileKind::NamedPipe.into(), 0),
            (EntryType::Directory, _) => (MemberKind::Directory, 0),
            (_, GNU_DUMP_DIRECTORY) => (MemberKind::Directory, declared_len),
            (_, SOLARIS_ACL | SOLARIS_EXTENDED_ATTRIBUTES | GNU_OLD_LONG_NAMES) => {
                (SpecialFileKind::ExtendedMetadata.into(), declared_len)
            }
            _ if declared_len == 0 && name.ends_with('/') => (MemberKind::Directory, 0),
            _ => (MemberKind::File, declared_len),
        };
        let mut entry =
            TarEntry { name, kind, size: 0, stored_range: self.get_next_range(stored_len)?, sparse_map: None };
        if entry.kind == MemberKind::File {
            entry.size = stored_len;
            self.read_sparse_map(header, &mut extensions, limiter, &mut entry)
                .map_err(|error| add_member_context(error, &entry.name))?;
        }
        entry.kind = entry.kind.classify_resource_fork(&entry.name);
        Ok(entry)
    }

    /// If `entry` is sparse, reads its map, and updates its size and the range of its stored bytes.
    fn read_sparse_map(
        &mut self,
        header: &HeaderBlock,
        extensions: &mut HeaderExtensions,
        limiter: &mut MetadataLimiter<'_, '_>,
        entry: &mut TarEntry,
    ) -> Result<()> {
        let size = extensions.sparse_size;
        let raw_map = match extensions.sparse_major_version {
            _ if header.entry_type().is_gnu_sparse() => {
                let raw_map = read_header_map(header, || self.read_metadata(BLOCK_LEN, limiter))?;
                // The size field does not include the extension blocks.
                entry.stored_range = self.get_next_range(entry.size)?;
                raw_map
            }
            None | Some(0) if size.is_none() && extensions.sparse_map_values.is_empty() => return Ok(()),
            None | Some(0) => RawSparseMap { size, values: mem::take(&mut extensions.sparse_map_values) },
            Some(1) => {
                let values = read_text_map(entry.size / BLOCK_LEN, || self.read_metadata(BLOCK_LEN, limiter))?;
                entry.stored_range.start = self.stream_offset;
                RawSparseMap { size, values }
            }
            Some(major_version) => return Err(ArchiveError::TarSparseVersionUnsupported { major_version }.into()),
        };
        let stored_len = entry.stored_range.end - entry.stored_range.start;
        let (size, regions) = raw_map.validate(stored_len)?;
        entry.size = size;
        entry.sparse_map = Some(regions);
        Ok(())
    }

    fn parse_size(&self, header: &HeaderBlock) -> Result<u64> {
        header.parse_size().ok_or_else(|| {
            let field = format_field(&header.fields().as_old().size);
            ArchiveError::TarSizeInvalid { offset: self.stream_offset, field }.into()
        })
    }

    /// Returns the range of the next `len` bytes of the tar.
    fn get_next_range(&self, len: u64) -> Result<Range<u64>> {
        match self.stream_offset.checked_add(len) {
            Some(end) if end <= i64::MAX as u64 => Ok(self.stream_offset..end),
            _ => Err(ArchiveError::TarSizeTooLarge { offset: self.stream_offset, size: len }.into()),
        }
    }

    /// Returns the next header, or `None` at the end of the tar. If `is_required`, the end of the tar is an error.
    fn read_header(&mut self, is_required: bool) -> Result<Option<HeaderBlock>> {
        let offset = self.stream_offset;
        let (block, len) = self.read_block()?;
        match len {
            0 if !is_required && offset > 0 => Ok(None),
            _ if block.is_zero() && len > 0 && !is_required => {
                self.has_end_marker = len == BLOCK_LEN;
                self.find_header_after_zero_block(offset)
            }
            0..BLOCK_LEN => Err(self.create_truncation_error()),
            _ if block.has_valid_checksum() => Ok(Some(block)),
            _ => Err(ArchiveError::TarHeaderCorrupt {
                offset,
                expected: block.compute_unsigned_checksum(),
                actual: format_field(&block.fields().as_old().cksum),
                location: self.get_location(),
            }
            .into()),
        }
    }

    /// Reads from the zero block at `marker_offset` to the end of the input, or to the first header of a concatenated
    /// tar.
    fn find_header_after_zero_block(&mut self, marker_offset: u64) -> Result<Option<HeaderBlock>> {
        let mut has_trailing_data = false;
        loop {
            let offset = self.stream_offset;
            let (block, len) = match self.read_block() {
                Err(error) if error.kind() == ErrorKind::TrailingData && self.has_end_marker => return Ok(None),
                Ok((_, 0)) => {
                    self.trailing_zeros_offset = (!has_trailing_data).then_some(marker_offset);
                    return Ok(None);
                }
                result => result?,
            };
            if block.is_zero() {
                continue;
            }
            let is_corrupt_header = if has_trailing_data {
                false
            } else if len == BLOCK_LEN && block.has_valid_checksum() {
                self.has_end_marker = false;
                return Ok(Some(block));
            } else {
                // Data directly after a single zero block indicates a zeroed header, not an end marker.
                offset == marker_offset + BLOCK_LEN || block.has_magic() || self.current_entry.is_none()
            };
            has_trailing_data = true;
            let is_unreachable_member = offset >= marker_offset + RECORD_LEN && block.has_valid_checksum();
            if is_corrupt_header || is_unreachable_member {
                let location = self.get_location();
                let actual = if is_unreachable_member {
                    "a header that follows non-header data"
                } else if len < BLOCK_LEN {
                    "a truncated block"
                } else {
                    "a block with an invalid header checksum"
                };
                return Err(ArchiveError::TarCorruptAfterZeroBlock {
                    start: marker_offset,
                    end: offset,
                    actual,
                    location,
                }
                .into());
            }
        }
    }

    /// Returns the next block and the number of bytes read. At the end of the input, the block is padded with zeros.
    fn read_block(&mut self) -> Result<(HeaderBlock, u64)> {
        let mut block = [0; BLOCK_LEN as usize];
        let mut filled_len = 0;
        while filled_len < block.len() {
            match self.input.read(&mut block[filled_len..])? {
                0 => break,
                len => filled_len += len,
            }
        }
        self.stream_offset += filled_len as u64;
        Ok((HeaderBlock(block), filled_len as u64))
    }

    /// Reads `len` bytes of metadata, and skips their padding.
    fn read_metadata(&mut self, len: u64, limiter: &mut MetadataLimiter<'_, '_>) -> Result<Vec<u8>> {
        limiter.add_bytes(len)?;
        let padded_end = self.get_next_range(len)?.end.next_multiple_of(BLOCK_LEN);
        let mut body = Vec::with_capacity(clamp_len(64 << 10, len));
        self.stream_offset += self.input.by_ref().take(len).read_to_end(&mut body)? as u64;
        self.skip_to_offset(padded_end)?;
        Ok(body)
    }

    fn skip_to_offset(&mut self, offset: u64) -> Result<()> {
        if offset > self.stream_offset {
            self.stream_offset += self.input.skip(offset - self.stream_offset)?;
        }
        if self.stream_offset < offset { Err(self.create_truncation_error()) } else { Ok(()) }
    }

    fn create_truncation_error(&self) -> Error {
        ArchiveError::TarTruncated { offset: self.stream_offset, location: self.get_location() }.into()
    }

    fn get_location(&self) -> TarLocation {
        let Some(entry) = &self.current_entry else { return TarLocation::BeforeFirstMember };
        let name = truncate_name(&entry.name).into_owned();
        if self.stream_offset < entry.stored_range.end {
            TarLocation::InsideMember(name)
        } else {
            TarLocation::AfterMember(name)
        }
    }

    fn read_entry_data(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let Some(entry) = self.current_entry.as_ref().filter(|_| !buffer.is_empty()) else { return Ok(0) };
        let len = match entry.find_next_region(self.member_offset) {
            Some(region) if region.start <= self.member_offset => {
                let max_len = clamp_len(buffer.len(), region.end - self.member_offset);
                let len = self.input.read(&mut buffer[..max_len])?;
                if len == 0 {
                    return Err(self.create_truncation_error());
                }
                self.stream_offset += len as u64;
                len
            }
            next_region => {
                let hole_end = next_region.map_or(entry.size, |region| region.start);
                let len = clamp_len(buffer.len(), hole_end.saturating_sub(self.member_offset));
                buffer[..len].fill(0);
                len
            }
        };
        self.member_offset += len as u64;
        Ok(len)
    }
}

impl<R: SkipRead> Read for TarReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(result) = &self.final_result {
            return Ok(result.clone().map(|()| 0)?);
        }
        Ok(self.read_entry_data(buffer).inspect_err(|error| self.final_result = Some(Err(error.clone())))?)
    }
}

/// Adds the member's `name` to an error in its metadata. An error of the input is returned unchanged.
fn add_member_context(error: Error, name: &str) -> Error {
    match error.kind() {
        ErrorKind::Corrupt | ErrorKind::Limit => error.with_context(format!("{:?}", truncate_name(name))),
        _ => error,
    }
}
