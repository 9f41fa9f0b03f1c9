//! Deterministic file contents, and compressors for them.

use std::collections::BTreeMap;
use std::io::{Read, Write};

/// File contents by path.
pub type FileMap = BTreeMap<String, Vec<u8>>;

pub fn build_file_map(files: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[u8]>)>) -> FileMap {
    files.into_iter().map(|(path, data)| (path.into(), data.as_ref().to_vec())).collect()
}

/// Returns two small CSV files, one of which is in a directory.
pub fn generate_two_files() -> FileMap {
    build_file_map([("a.csv", generate_csv(1, 700)), ("d/b.csv", generate_csv(2, 90))])
}

pub fn generate_random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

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

pub fn read_all_bytes(mut reader: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes
}

pub fn compress_gzip(data: &[u8]) -> Vec<u8> {
    read_all_bytes(flate2::read::GzEncoder::new(data, flate2::Compression::fast()))
}

pub fn compress_deflate(data: &[u8]) -> Vec<u8> {
    compress_deflate_at_level(6, data)
}

/// Compresses `data` to raw deflate at `level`. Level 0 produces only stored blocks.
pub fn compress_deflate_at_level(level: u32, data: &[u8]) -> Vec<u8> {
    read_all_bytes(flate2::read::DeflateEncoder::new(data, flate2::Compression::new(level)))
}

pub fn compress_bzip2(data: &[u8]) -> Vec<u8> {
    read_all_bytes(bzip2::read::BzEncoder::new(data, bzip2::Compression::fast()))
}

pub fn compress_zstd(data: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

pub fn compress_xz(data: &[u8]) -> Vec<u8> {
    liblzma::encode_all(data, 0).unwrap()
}

fn compress_lz4(data: &[u8]) -> Vec<u8> {
    let frame_info = lz4_flex::frame::FrameInfo::new().content_checksum(true);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame_info, Vec::new());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Returns the suffix and the compressed `data` for each stream format. Every stream has a checksum of its content.
pub fn compress_with_every_codec(data: &[u8]) -> [(&'static str, Vec<u8>); 5] {
    [
        ("gz", compress_gzip(data)),
        ("bz2", compress_bzip2(data)),
        ("xz", compress_xz(data)),
        ("zst", compress_zstd(data)),
        ("lz4", compress_lz4(data)),
    ]
}
