//! Locates the central directory from the end of the file.
//!
//! The signature of an end record can also occur in a comment, in trailing data or in a stored member, so each
//! occurrence is only a candidate. In particular, the last complete end record of a truncated zip can belong to a zip
//! that is stored inside it, and must not be accepted.

use std::cmp::Reverse;
use std::io::{BufRead, Cursor, Read};
use std::ops::Range;

use memchr::memmem;
use s3unpack_core::Result;
use zip::unstable::format::blocks::{Zip32CentralDirectoryEnd, ZipLocalEntryBlock};
use zip::unstable::format::flags::ZipFlags;

use super::spec::{
    CENTRAL_HEADER_SIGNATURE, DATA_DESCRIPTOR_SIGNATURE, END_RECORD_SIGNATURE, LOCAL_HEADER_SIGNATURE, WRAP_MODULUS,
    ZIP64_END_RECORD_SIGNATURE, ZIP64_LOCATOR_SIGNATURE, has_flag, starts_with_local_header,
};
use crate::error::ArchiveError;
use crate::format::detect::{DETECTION_LEN, describe_content};
use crate::io::{RandomAccess, read_le, read_range};

const END_RECORD_LEN: usize = 22;
const ZIP64_LOCATOR_LEN: usize = 20;
const ZIP64_END_RECORD_LEN: usize = 56;
/// The maximum length of a Zip64 end record, including its extensible data, which very few writers use.
const MAX_ZIP64_END_RECORD_LEN: usize = 1024;
/// An upper bound on the combined length of a fixed-size Zip64 end record and its locator, which precede the end
/// record.
const ZIP64_MARGIN_LEN: u64 = 100;
/// The length of the header of a stored deflate block.
const STORED_BLOCK_HEADER_LEN: usize = 5;

/// The length of the end records with the longest comment.
const TAIL_LEN: u64 = (ZIP64_END_RECORD_LEN + ZIP64_LOCATOR_LEN + END_RECORD_LEN + 0xffff) as u64;
/// The length that is searched if trailing data or padding follows the archive.
const LONG_TAIL_LEN: u64 = 2 << 20;
/// The maximum number of candidate end records. Checking each candidate may require a few network round trips.
const MAX_CANDIDATE_COUNT: usize = 16;

/// The values of an end of central directory record, or of the Zip64 record that precedes it.
#[derive(Clone)]
pub(super) struct EndRecord {
    /// The offset of the Zip64 end record if present, and otherwise of the end record. The directory should end here.
    start: u64,
    /// The offset at which the comment ends. It exceeds the file's size if the comment is truncated.
    end: u64,
    directory_offset: u64,
    pub directory_len: u64,
    pub entry_count: u64,
    pub disk_number: u64,
    directory_disk_number: u64,
    pub is_zip64: bool,
}

/// The position of a central directory in the file.
pub(super) struct DirectoryLocation {
    pub range: Range<u64>,
    /// The value to add to a declared offset.
    pub offset_shift: i64,
    pub end_record: EndRecord,
    pub is_comment_truncated: bool,
}

/// The last bytes of a source, and the candidate end records in them, most likely first.
pub(super) struct ArchiveTail<'a> {
    source: &'a dyn RandomAccess,
    start: u64,
    bytes: Vec<u8>,
    candidates: Vec<EndRecord>,
}

impl<'a> ArchiveTail<'a> {
    pub fn read_from(source: &'a dyn RandomAccess) -> Result<Self> {
        let tail = Self::read_last_bytes(source, TAIL_LEN)?;
        // With trailing data, the tail may start in the middle of the Zip64 records.
        let is_complete =
            |record: &EndRecord| record.end == source.size() || record.start > tail.start + ZIP64_MARGIN_LEN;
        if tail.start == 0 || tail.candidates.first().is_some_and(is_complete) {
            return Ok(tail);
        }
        Self::read_last_bytes(source, LONG_TAIL_LEN)
    }

    fn read_last_bytes(source: &'a dyn RandomAccess, len: u64) -> Result<Self> {
        let source_size = source.size();
        let start = source_size.saturating_sub(len);
        let bytes = read_range(source, start..source_size)?;
        let mut candidates = Vec::new();
        for offset in memmem::find_iter(&bytes, END_RECORD_SIGNATURE) {
            let Some(record) = EndRecord::parse(&bytes, offset, start) else { continue };
            // Candidates are sorted by descending end offset, so a record precedes any other record inside its comment.
            let get_rank = |record: &EndRecord| (Reverse(record.end.min(source_size)), record.start);
            candidates.insert(candidates.partition_point(|other| get_rank(other) <= get_rank(&record)), record);
            candidates.truncate(MAX_CANDIDATE_COUNT);
        }
        Ok(Self { source, start, bytes, candidates })
    }

    /// Returns the location of the outermost archive's directory, and a reader at its start.
    pub fn open_directory(&self) -> Result<(DirectoryLocation, Box<dyn BufRead + '_>)> {
        for location in self.candidates.iter().flat_map(|record| record.list_directory_locations(self.size())) {
            if self.is_inside_another_zip(&location)? {
                continue;
            }
            let mut input = self.open(location.range.clone())?;
            let mut signature = Vec::new();
            input.by_ref().take(4).read_to_end(&mut signature)?;
            if location.range.is_empty() || signature == CENTRAL_HEADER_SIGNATURE {
                return Ok((location, Box::new(Cursor::new(signature).chain(input))));
            }
        }
        Err(self.diagnose_missing_directory()?.into())
    }

    /// Returns whether records of another zip follow or precede the zip whose directory is at `location`.
    fn is_inside_another_zip(&self, location: &DirectoryLocation) -> Result<bool> {
        let bytes_after = self.bytes.get((location.end_record.end - self.start) as usize..).unwrap_or_default();
        let signatures = [LOCAL_HEADER_SIGNATURE, CENTRAL_HEADER_SIGNATURE, DATA_DESCRIPTOR_SIGNATURE];
        if signatures.iter().any(|signature| bytes_after.starts_with(signature)) {
            return Ok(true);
        }
        let Ok(stub_len @ 1..) = u64::try_from(location.offset_shift) else { return Ok(false) };
        let stub_tail_start = stub_len.saturating_sub(TAIL_LEN);
        let stub_tail = read_range(self, stub_tail_start..stub_len)?;
        let stub_head = if stub_tail_start == 0 { &stub_tail } else { &read_range(self, 0..8)? };
        // A stub that consists only of a four-byte volume marker does not count as a local header.
        let mut header_offsets = memmem::find_iter(&stub_tail, LOCAL_HEADER_SIGNATURE);
        Ok(starts_with_local_header(stub_head)
            || header_offsets.any(|offset| ends_at_member_data(&stub_tail[offset..])))
    }

    fn diagnose_missing_directory(&self) -> Result<ArchiveError> {
        let head = read_range(self, 0..self.size().min(DETECTION_LEN as u64))?;
        Ok(match self.candidates.first().filter(|record| record.end == self.size()) {
            _ if head.starts_with(DATA_DESCRIPTOR_SIGNATURE) => {
                ArchiveError::SplitArchive { reason: "it starts with the spanning signature 0x08074b50".into() }
            }
            Some(record) if record.disk_number != 0 => ArchiveError::SplitArchive {
                reason: format!("its end record has disk number {}, expected 0", record.disk_number),
            },
            Some(record) => ArchiveError::ZipEndRecordInvalid { offset: record.start },
            None if memmem::find(&head, LOCAL_HEADER_SIGNATURE).is_some() => {
                ArchiveError::ZipTruncated { size: self.size() }
            }
            None => ArchiveError::NotAZip { actual: describe_content(&head) },
        })
    }
}

/// Reads the source, but makes no request for the bytes of the tail.
impl RandomAccess for ArchiveTail<'_> {
    fn size(&self) -> u64 {
        self.source.size()
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        let tail_reader =
            self.bytes.open(range.start.saturating_sub(self.start)..range.end.saturating_sub(self.start))?;
        if range.start >= self.start {
            return Ok(tail_reader);
        }
        Ok(Box::new(self.source.open(range.start..range.end.min(self.start))?.chain(tail_reader)))
    }
}

/// Returns whether `bytes` are exactly the local header of a nonempty member, optionally followed by the header of a
/// stored deflate block. The bytes that follow `bytes` are then that member's data.
fn ends_at_member_data(mut bytes: &[u8]) -> bool {
    let Ok(header) = ZipLocalEntryBlock::parse(&mut bytes) else { return false };
    let variable_len = usize::from(header.file_name_length) + usize::from(header.extra_field_length);
    let has_data = header.compressed_size != 0 || has_flag(header.flags, ZipFlags::UsingDataDescriptor);
    has_data && matches!(bytes.len().checked_sub(variable_len), Some(0 | STORED_BLOCK_HEADER_LEN))
}

impl EndRecord {
    /// Parses the record at `offset` in `tail`, which starts at `tail_start` in the file (4.3.16).
    fn parse(tail: &[u8], offset: usize, tail_start: u64) -> Option<Self> {
        let (fields, comment_len) = tail.get(offset..offset + END_RECORD_LEN)?.split_last_chunk()?;
        // The comment is unused and may be truncated, so a comment length of zero is passed to the parser.
        let parsed = Zip32CentralDirectoryEnd::parse(&mut fields.chain(&[0, 0][..])).ok()?;
        let start = tail_start + offset as u64;
        let end = start + END_RECORD_LEN as u64 + u64::from(u16::from_le_bytes(*comment_len));
        let record = Self::parse_zip64(&tail[..offset], tail_start, end).unwrap_or(Self {
            start,
            end,
            disk_number: parsed.disk_number.into(),
            directory_disk_number: parsed.disk_with_central_directory.into(),
            entry_count: parsed.number_of_files.into(),
            directory_len: parsed.central_directory_size.into(),
            directory_offset: parsed.central_directory_offset.into(),
            is_zip64: false,
        });
        // No signature can confirm an empty directory, so it is accepted only if its record starts the file.
        let is_empty = record.directory_len == 0 && record.entry_count == 0;
        (is_empty == (record.start == 0)).then_some(record)
    }

    /// Parses the Zip64 record and locator at the end of `bytes`, which start at `tail_start` in the file (4.3.14).
    ///
    /// The locator's fields are ignored: a stub invalidates its offset, and OneDrive writes 0 as its disk count. The
    /// `zip` crate has no public parser for the record.
    fn parse_zip64(bytes: &[u8], tail_start: u64, end: u64) -> Option<Self> {
        let (bytes, locator) = bytes.split_last_chunk::<ZIP64_LOCATOR_LEN>()?;
        locator.strip_prefix(ZIP64_LOCATOR_SIGNATURE)?;
        let search_window = &bytes[bytes.len().saturating_sub(MAX_ZIP64_END_RECORD_LEN)..];
        // The size field does not include the 12 bytes of the signature and of the field itself.
        let record =
            memmem::rfind_iter(search_window, ZIP64_END_RECORD_SIGNATURE).map(|offset| &search_window[offset..]).find(
                |record| record.len() >= ZIP64_END_RECORD_LEN && read_le::<8>(record, 4) == record.len() as u64 - 12,
            )?;
        Some(Self {
            start: tail_start + (bytes.len() - record.len()) as u64,
            end,
            disk_number: read_le::<4>(record, 16),
            directory_disk_number: read_le::<4>(record, 20),
            entry_count: read_le::<8>(record, 32),
            directory_len: read_le::<8>(record, 40),
            directory_offset: read_le::<8>(record, 48),
            is_zip64: true,
        })
    }

    /// Returns the candidate locations of the directory: first directly before this record, which is correct even with
    /// a stub or a wrapped offset, and then at the declared `directory_offset`.
    fn list_directory_locations(&self, source_size: u64) -> impl Iterator<Item = DirectoryLocation> {
        let adjacent_start = self.start.checked_sub(self.directory_len);
        let declared_start = Some(self.directory_offset).filter(|&offset| Some(offset) != adjacent_start);
        let is_possible_start =
            move |&start: &u64| self.disk_number == self.directory_disk_number && (start < self.start || start == 0);
        adjacent_start.into_iter().chain(declared_start).filter(is_possible_start).filter_map(move |start| {
            let shift = i64::try_from(start).ok()? - i64::try_from(self.directory_offset).ok()?;
            Some(DirectoryLocation {
                range: start..self.start,
                offset_shift: if self.is_zip64 { shift } else { shift % WRAP_MODULUS as i64 },
                end_record: self.clone(),
                is_comment_truncated: self.end > source_size,
            })
        })
    }
}
