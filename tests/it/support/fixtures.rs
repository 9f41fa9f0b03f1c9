//! Deterministic test data, and archive builders that share no code with the product's decoders.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder};
use tar::{EntryType, Header};

use super::constants::MIB;
use super::files::FileMap;

const ZIP_METHOD_STORED: u16 = 0;
const ZIP_METHOD_DEFLATE: u16 = 8;
const TAR_BLOCK_LEN: usize = 512;
/// The size of the name field in a tar header.
const TAR_NAME_LEN: usize = 100;

/// Returns `len` incompressible bytes that depend only on `seed`.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

/// Generates CSV rows from `seed`, truncated to `len` bytes.
pub fn generate_csv(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut data = Vec::new();
    while data.len() < len {
        let status = rng.choice(["shipped", "pending", "returned"]).unwrap();
        writeln!(data, "{},C{},{status},{}", data.len(), rng.u16(..), rng.u16(..500)).unwrap();
    }
    data.truncate(len);
    data
}

/// Generates `count` small CSV files in three directories. Their paths and sizes do not depend on `seed`.
pub fn generate_small_files(seed: u64, count: usize) -> FileMap {
    let generate_file = |index: usize| {
        let path = format!("d{}/f{index:03}.csv", index % 3);
        (path, generate_csv((seed << 32) | index as u64, 100 + 37 * index))
    };
    (0..count).map(generate_file).collect()
}

/// Compresses `data` into one gzip member at level 1.
pub fn compress_gzip(data: impl AsRef<[u8]>) -> Vec<u8> {
    compress_gzip_at_level(1, data)
}

/// Compresses `data` into one gzip member. A `level` of 0 writes only stored blocks, which is fast in a debug build.
pub fn compress_gzip_at_level(level: u32, data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(data.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Compresses `data` into a raw deflate stream.
pub fn compress_deflate_at_level(level: u32, data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(data.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Compresses `data` into a bzip2 stream with 100 kB blocks.
pub fn compress_bzip2(data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    encoder.write_all(data.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Builds a zip of deflated `members`, which is a [`FileMap`] or an array such as `[("a.csv", "1,2\n")]`.
pub fn build_zip(members: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>) -> Vec<u8> {
    members.into_iter().fold(ZipBuilder::default(), |zip, (name, data)| zip.add_deflated(name.as_ref(), data)).finish()
}

/// Builds a zip of uncompressed `members`.
pub fn build_stored_zip(members: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>) -> Vec<u8> {
    members.into_iter().fold(ZipBuilder::default(), |zip, (name, data)| zip.add_stored(name.as_ref(), data)).finish()
}

/// Builds a tar in which each of `members` is a regular file.
pub fn build_tar(members: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>) -> Vec<u8> {
    members.into_iter().fold(TarBuilder::default(), |tar, (name, data)| tar.add_file(name.as_ref(), data)).finish()
}

/// Builds an archive of `members` in the format that the suffix of `archive_name` indicates.
///
/// The name `stored.zip` selects an uncompressed zip. A `.gz` or `.bz2` without `.tar` has only the last member.
pub fn build_archive(archive_name: &str, members: &FileMap) -> Vec<u8> {
    // Compressing several megabytes takes seconds in a debug build, so large inputs use stored blocks.
    let select_level = |data: &[u8]| u32::from(data.len() < MIB);
    let add_member = |zip: ZipBuilder, (name, data): (&String, &Vec<u8>)| {
        let deflated_data = compress_deflate_at_level(select_level(data), data);
        zip.add_raw(name, ZIP_METHOD_DEFLATE, &deflated_data, crc32fast::hash(data), data.len())
    };
    match archive_name.rsplit_once('.').unwrap() {
        ("stored", "zip") => build_stored_zip(members),
        (_, "zip") => members.iter().fold(ZipBuilder::default(), add_member).finish(),
        (_, "tar") => build_tar(members),
        (stem, suffix) => {
            let is_tar = stem.ends_with(".tar");
            let data = if is_tar { build_tar(members) } else { members.values().next_back().unwrap().clone() };
            if suffix == "gz" { compress_gzip_at_level(select_level(&data), data) } else { compress_bzip2(data) }
        }
    }
}

/// Flips one bit of the CRC-32 in the trailer of `gzip_member`.
pub fn corrupt_gzip_crc(mut gzip_member: Vec<u8>) -> Vec<u8> {
    let crc_offset = gzip_member.len() - 8;
    gzip_member[crc_offset] ^= 1;
    gzip_member
}

/// A zip writer without validation: it accepts invalid and duplicate names, and incorrect sizes and checksums.
#[derive(Default)]
pub struct ZipBuilder {
    local_records: Vec<u8>,
    central_directory: Vec<u8>,
    entry_count: u16,
}

impl ZipBuilder {
    /// Adds an uncompressed member.
    pub fn add_stored(self, name: &str, data: impl AsRef<[u8]>) -> Self {
        let data = data.as_ref();
        self.add_raw(name, ZIP_METHOD_STORED, data, crc32fast::hash(data), data.len())
    }

    /// Adds a deflated member.
    pub fn add_deflated(self, name: &str, data: impl AsRef<[u8]>) -> Self {
        let data = data.as_ref();
        self.add_raw(name, ZIP_METHOD_DEFLATE, &compress_deflate_at_level(1, data), crc32fast::hash(data), data.len())
    }

    /// Adds `encoded_data` unchanged, with headers that declare `method`, `crc32` and the uncompressed `declared_size`.
    pub fn add_raw(mut self, name: &str, method: u16, encoded_data: &[u8], crc32: u32, declared_size: usize) -> Self {
        const VERSION_NEEDED: u16 = 20;
        const UTF8_NAME_FLAG: u16 = 1 << 11;
        const DOS_DATE_2026_01_01: u16 = (46 << 9) | (1 << 5) | 1;
        // These fields are the same in the local header and the central directory header (APPNOTE 4.3.7 and 4.3.12).
        let common_fields = [
            [VERSION_NEEDED, UTF8_NAME_FLAG, method, 0, DOS_DATE_2026_01_01].map(u16::to_le_bytes).concat(),
            [crc32, encoded_data.len() as u32, declared_size as u32].map(u32::to_le_bytes).concat(),
            [name.len() as u16, 0].map(u16::to_le_bytes).concat(),
        ]
        .concat();
        let header_offset = (self.local_records.len() as u32).to_le_bytes();
        let name = name.as_bytes();
        self.central_directory
            .extend([b"PK\x01\x02\x14\0", &common_fields[..], &[0; 10], &header_offset, name].concat());
        self.local_records.extend([b"PK\x03\x04", &common_fields[..], name, encoded_data].concat());
        self.entry_count += 1;
        self
    }

    /// Appends the central directory and its end record, and returns the archive.
    pub fn finish(self) -> Vec<u8> {
        let Self { local_records, central_directory, entry_count } = self;
        let count_fields = [0, 0, entry_count, entry_count].map(u16::to_le_bytes).concat();
        let size_and_offset =
            [central_directory.len() as u32, local_records.len() as u32].map(u32::to_le_bytes).concat();
        [&local_records[..], &central_directory, b"PK\x05\x06", &count_fields, &size_and_offset, &[0; 2]].concat()
    }
}

/// A GNU tar writer that accepts any name, including those with `..` segments, which `tar::Builder` rejects.
#[derive(Default)]
pub struct TarBuilder(Vec<u8>);

impl TarBuilder {
    /// Adds a regular file.
    pub fn add_file(self, name: &str, data: impl AsRef<[u8]>) -> Self {
        self.add_entry(EntryType::Regular, name, "", data.as_ref())
    }

    /// Adds a hard link to `target`.
    pub fn add_hard_link(self, name: &str, target: &str) -> Self {
        self.add_entry(EntryType::Link, name, target, &[])
    }

    /// Adds a symbolic link to `target`.
    pub fn add_symlink(self, name: &str, target: &str) -> Self {
        self.add_entry(EntryType::Symlink, name, target, &[])
    }

    /// Adds an entry of `entry_type`, preceded by a GNU long name entry if `name` does not fit in the header.
    pub fn add_entry(mut self, entry_type: EntryType, name: &str, link_target: &str, data: &[u8]) -> Self {
        if name.len() > TAR_NAME_LEN {
            self = self.add_entry(EntryType::GNULongName, "././@LongLink", "", format!("{name}\0").as_bytes());
        }
        let truncated_name = &name.as_bytes()[..name.len().min(TAR_NAME_LEN)];
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..truncated_name.len()].copy_from_slice(truncated_name);
        header.set_link_name_literal(link_target).unwrap();
        header.set_entry_type(entry_type);
        header.set_mode(0o644);
        header.set_mtime(1_767_225_600); // 2026-01-01T00:00:00Z
        header.set_size(data.len() as u64);
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(data);
        self.0.resize(self.0.len().next_multiple_of(TAR_BLOCK_LEN), 0);
        self
    }

    /// Appends the end-of-archive marker and returns the archive.
    pub fn finish(mut self) -> Vec<u8> {
        self.0.extend([0; 2 * TAR_BLOCK_LEN]);
        self.0
    }
}
