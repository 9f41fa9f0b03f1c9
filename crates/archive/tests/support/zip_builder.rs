//! Builds zips with the defects of real writers. Runs of zeros occupy no memory, so an archive can exceed 4 GiB.

use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use s3unpack_archive::format::RandomAccess;
use s3unpack_core::Result;
use zip::unstable::write::FileOptionsExt;
use zip::write::SimpleFileOptions;
use zip::{AesMode, CompressionMethod};

use super::data::{FileMap, compress_deflate};
use super::harness::PASSWORD;

pub const FLAG_DATA_DESCRIPTOR: u16 = 1 << 3;
pub const FLAG_UTF8: u16 = 1 << 11;

/// The fields of one entry, which need not be consistent.
#[derive(Clone, Default)]
pub struct EntrySpec {
    pub name: Vec<u8>,
    pub flags: u16,
    pub method: u16,
    pub modified_time: u16,
    pub stored_data: Vec<u8>,
    /// The number of zero bytes that follow `stored_data` as part of the data.
    pub trailing_zero_count: u64,
    pub crc32: u32,
    pub size: u64,
    /// The extra fields, which are written only to the central directory.
    pub extra_fields: Vec<u8>,
    pub unix_mode: u32,
    /// If set, the entry has only a central header, which declares this offset.
    pub declared_offset: Option<u64>,
}

impl EntrySpec {
    pub fn with_method(name: impl AsRef<[u8]>, method: u16, stored_data: Vec<u8>, content: &[u8]) -> Self {
        let crc32 = crc32fast::hash(content);
        Self { name: name.as_ref().into(), method, stored_data, crc32, size: content.len() as u64, ..Self::default() }
    }

    pub fn new_stored(name: impl AsRef<[u8]>, content: &[u8]) -> Self {
        Self::with_method(name, 0, content.into(), content)
    }

    pub fn new_deflated(name: impl AsRef<[u8]>, content: &[u8]) -> Self {
        Self::with_method(name, 8, compress_deflate(content), content)
    }

    pub fn with_data_descriptor(self) -> Self {
        Self { flags: self.flags | FLAG_DATA_DESCRIPTOR, ..self }
    }

    /// Adds Info-ZIP's Unicode path field, with the checksum of `original_name`.
    pub fn with_unicode_path(self, original_name: &[u8], path: &str) -> Self {
        let field_header = encode_le::<2>(&[0x7075, 5 + path.len() as u64]);
        let name_crc32 = crc32fast::hash(original_name).to_le_bytes();
        Self { extra_fields: [&field_header[..], &[1], &name_crc32, path.as_bytes()].concat(), ..self }
    }
}

pub fn to_deflated_entries(files: &FileMap) -> Vec<EntrySpec> {
    files.iter().map(|(path, content)| EntrySpec::new_deflated(path, content)).collect()
}

/// The records around the entries. Without Zip64, every count, size and offset wraps.
#[derive(Clone, Default)]
pub struct ZipLayout {
    /// If set, the zip uses Zip64, and its locator has this disk count.
    pub zip64_disk_count: Option<u32>,
    pub has_64_bit_descriptors: bool,
    /// Bytes before the first entry, which the offsets include.
    pub stub: Vec<u8>,
    pub comment: Vec<u8>,
    pub disk_number: u16,
}

/// Segments of bytes at ascending offsets, with zeros between them.
#[derive(Default)]
pub struct SparseSource {
    segments: Vec<(u64, Vec<u8>)>,
    size: u64,
    pub open_count: AtomicUsize,
}

impl SparseSource {
    fn append_segment(&mut self, bytes: Vec<u8>) {
        let offset = self.size;
        self.size += bytes.len() as u64;
        self.segments.push((offset, bytes));
    }
}

impl RandomAccess for SparseSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn open(&self, range: Range<u64>) -> Result<Box<dyn BufRead + '_>> {
        self.open_count.fetch_add(1, Relaxed);
        Ok(Box::new(BufReader::new(SparseReader { segments: &self.segments, range })))
    }
}

struct SparseReader<'a> {
    segments: &'a [(u64, Vec<u8>)],
    range: Range<u64>,
}

impl Read for SparseReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { segments, range } = self;
        let next_index = segments.partition_point(|(offset, _)| *offset <= range.start);
        let (offset, bytes) = &segments[next_index - 1];
        let end = segments.get(next_index).map_or(range.end, |(next_offset, _)| range.end.min(*next_offset));
        let remaining_bytes = bytes.get((range.start - offset) as usize..).unwrap_or_default();
        let len = remaining_bytes.chain(io::repeat(0)).take(end - range.start).read(buffer)?;
        range.start += len as u64;
        Ok(len)
    }
}

/// Returns the low `N` bytes of each of `values`.
fn encode_le<const N: usize>(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(N)).collect()
}

pub fn build_zip(entries: &[EntrySpec]) -> Vec<u8> {
    build_zip_with_layout(entries, &ZipLayout::default())
}

pub fn build_zip_with_layout(entries: &[EntrySpec], layout: &ZipLayout) -> Vec<u8> {
    build_sparse_zip(entries, layout).segments.into_iter().map(|(_, bytes)| bytes).collect::<Vec<_>>().concat()
}

pub fn build_sparse_zip(entries: &[EntrySpec], layout: &ZipLayout) -> SparseSource {
    let mut output = SparseSource::default();
    output.append_segment(layout.stub.clone());
    let central_headers: Vec<_> = entries.iter().map(|entry| append_entry(&mut output, entry, layout)).collect();
    let directory = central_headers.concat();
    let mut count_len_offset = [entries.len() as u64, directory.len() as u64, output.size];
    output.append_segment(directory);
    if let Some(disk_count) = layout.zip64_disk_count {
        let locator = [&b"PK\x06\x07\0\0\0\0"[..], &output.size.to_le_bytes(), &disk_count.to_le_bytes()].concat();
        let record_start = [&b"PK\x06\x06"[..], &encode_le::<8>(&[44]), &encode_le::<2>(&[45, 45])].concat();
        let disk_fields = encode_le::<8>(&[0, count_len_offset[0]]);
        output.append_segment([record_start, disk_fields, encode_le::<8>(&count_len_offset), locator].concat());
        count_len_offset = [u64::MAX; 3];
    }
    let [entry_count, directory_len, directory_offset] = count_len_offset;
    let counts = encode_le::<2>(&[layout.disk_number.into(), layout.disk_number.into(), entry_count, entry_count]);
    let location = encode_le::<4>(&[directory_len, directory_offset]);
    let comment_len = encode_le::<2>(&[layout.comment.len() as u64]);
    output.append_segment([b"PK\x05\x06", &counts[..], &location, &comment_len, &layout.comment].concat());
    output
}

/// Appends the local header, the data and any descriptor of `entry` to `output`, and returns its central header.
fn append_entry(output: &mut SparseSource, entry: &EntrySpec, layout: &ZipLayout) -> Vec<u8> {
    let offset = entry.declared_offset.unwrap_or(output.size);
    let stored_len = entry.stored_data.len() as u64 + entry.trailing_zero_count;
    let name_len = entry.name.len() as u64;
    let common_fields =
        encode_le::<2>(&[20, entry.flags.into(), entry.method.into(), entry.modified_time.into(), 0x5c21]);
    let mut header_values = [stored_len, entry.size, offset];
    let mut extra_fields = entry.extra_fields.clone();
    if layout.zip64_disk_count.is_some() {
        extra_fields
            .splice(..0, [encode_le::<2>(&[1, 24]), encode_le::<8>(&[entry.size, stored_len, offset])].concat());
        header_values = [u64::MAX; 3];
    }
    let crc_and_sizes = encode_le::<4>(&[entry.crc32.into(), header_values[0], header_values[1]]);

    if entry.declared_offset.is_none() {
        let has_descriptor = entry.flags & FLAG_DATA_DESCRIPTOR != 0;
        let local_values = if has_descriptor { &[0; 12] } else { &crc_and_sizes[..] };
        let lengths = encode_le::<2>(&[name_len, 0]);
        let fixed_part = [b"PK\x03\x04", &common_fields[..], local_values, &lengths].concat();
        output.append_segment([&fixed_part[..], &entry.name, &entry.stored_data].concat());
        output.size += entry.trailing_zero_count;
        if has_descriptor {
            let encode_sizes = if layout.has_64_bit_descriptors { encode_le::<8> } else { encode_le::<4> };
            let sizes = encode_sizes(&[stored_len, entry.size]);
            output.append_segment([b"PK\x07\x08", &entry.crc32.to_le_bytes(), &sizes[..]].concat());
        }
    }
    let lengths = encode_le::<2>(&[name_len, extra_fields.len() as u64, 0, 0, 0]);
    let attributes_and_offset = encode_le::<4>(&[u64::from(entry.unix_mode) << 16, header_values[2]]);
    let fixed_part =
        [b"PK\x01\x02\x14\x03", &common_fields[..], &crc_and_sizes, &lengths, &attributes_and_offset].concat();
    [&fixed_part[..], &entry.name, &extra_fields].concat()
}

/// Builds a zip of `files` with the `zip` crate's writer.
pub fn build_zip_with_library(files: &FileMap, options: SimpleFileOptions) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (path, content) in files {
        writer.start_file(path, options).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

pub fn create_stored_options() -> SimpleFileOptions {
    SimpleFileOptions::default().compression_method(CompressionMethod::Stored)
}

pub fn create_ppmd_options() -> SimpleFileOptions {
    SimpleFileOptions::default().compression_method(CompressionMethod::Ppmd).compression_level(Some(1))
}

pub fn create_zip_crypto_options() -> SimpleFileOptions {
    create_stored_options().with_deprecated_encryption(PASSWORD.as_bytes()).unwrap()
}

pub fn create_aes_options(mode: AesMode) -> SimpleFileOptions {
    create_stored_options().with_aes_encryption(mode, PASSWORD)
}
