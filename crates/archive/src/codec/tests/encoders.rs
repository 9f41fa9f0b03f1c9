//! Generates test data and compresses it in each format.

use std::io::Write;

use fastrand::Rng;
use liblzma::stream::{Check, Filters, LzmaOptions, MtStreamBuilder, Stream};
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use crate::codec::Codec;

/// Generates `len` bytes of CSV rows with no long repeats.
pub fn generate_csv(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let mut csv = Vec::new();
    while csv.len() < len {
        let city = ["Oslo", "Lima", "Accra", "Hanoi"][rng.usize(..4)];
        writeln!(csv, "{},{city},{}", rng.u32(..100_000), rng.u8(..)).unwrap();
    }
    csv.truncate(len);
    csv
}

pub fn generate_random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Generates segments of CSV, random bytes and runs of one byte, so that encoders use every block type.
pub fn generate_mixed_data(seed: u64, len: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let mut data = Vec::new();
    while data.len() < len {
        let segment_len = rng.usize(1..len / 4 + 2);
        data.extend(match rng.u8(..4) {
            0 => generate_random_bytes(rng.u64(..), segment_len),
            1 => vec![rng.u8(..); segment_len],
            _ => generate_csv(rng.u64(..), segment_len),
        });
    }
    data.truncate(len);
    data
}

/// Compresses with zlib-rs, which writes stored blocks at level 0 and a single fixed block at level 1.
pub fn encode_deflate(data: &[u8], level: u32) -> Vec<u8> {
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::new(level));
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Adds a gzip header and trailer to `deflate_stream`, which decodes to `data`.
pub fn wrap_in_gzip(deflate_stream: &[u8], data: &[u8]) -> Vec<u8> {
    let trailer = [crc32fast::hash(data), data.len() as u32].map(u32::to_le_bytes);
    [b"\x1f\x8b\x08\0\0\0\0\0\0\x03", deflate_stream, trailer.as_flattened()].concat()
}

pub fn encode_gzip(data: &[u8], level: u32) -> Vec<u8> {
    wrap_in_gzip(&encode_deflate(data, level), data)
}

pub fn encode_with_liblzma(stream: Stream, data: &[u8]) -> Vec<u8> {
    let mut encoder = liblzma::write::XzEncoder::new_stream(Vec::new(), stream);
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

pub fn create_lzma_options(dictionary_len: u32) -> LzmaOptions {
    let mut options = LzmaOptions::new_preset(0).unwrap();
    options.dict_size(dictionary_len);
    options
}

pub fn encode_xz(data: &[u8], dictionary_len: u32) -> Vec<u8> {
    let stream = Stream::new_stream_encoder(Filters::new().lzma2(&create_lzma_options(dictionary_len)), Check::Crc64);
    encode_with_liblzma(stream.unwrap(), data)
}

/// Writes blocks whose headers declare their sizes, as `xz -T` does.
pub fn encode_xz_blocks(data: &[u8], block_len: u64) -> Vec<u8> {
    let stream = MtStreamBuilder::new().threads(1).preset(0).block_size(block_len).check(Check::Crc32).encoder();
    encode_with_liblzma(stream.unwrap(), data)
}

/// Writes the LZMA data of a zip member, with an end-of-stream marker.
pub fn encode_zip_lzma(data: &[u8]) -> Vec<u8> {
    let lzma_file = encode_with_liblzma(Stream::new_lzma_encoder(&create_lzma_options(1 << 16)).unwrap(), data);
    [&[9, 20, 5, 0], &lzma_file[..5], &lzma_file[13..]].concat()
}

pub fn encode_zstd(data: &[u8], window_log: u32) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.window_log(window_log).unwrap();
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Writes a frame with a content checksum. A frame of linked blocks also has block checksums and a content size.
pub fn encode_lz4(data: &[u8], block_mode: BlockMode) -> Vec<u8> {
    let is_linked = block_mode == BlockMode::Linked;
    let frame_info = FrameInfo::new()
        .block_size(BlockSize::Max64KB)
        .block_mode(block_mode)
        .content_checksum(true)
        .block_checksums(is_linked)
        .content_size(is_linked.then_some(data.len() as u64));
    let mut encoder = FrameEncoder::with_frame_info(frame_info, Vec::new());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

pub fn encode_legacy_lz4(data: &[u8]) -> Vec<u8> {
    let block = lz4_flex::block::compress(data);
    [b"\x02\x21\x4c\x18", &(block.len() as u32).to_le_bytes()[..], &block].concat()
}

/// Builds the magic number and descriptor of an LZ4 frame. `fields` is the descriptor without its checksum.
pub fn build_lz4_header(fields: &[u8]) -> Vec<u8> {
    let checksum = (twox_hash::XxHash32::oneshot(0, fields) >> 8) as u8;
    [b"\x04\x22\x4d\x18", fields, &[checksum]].concat()
}

/// Encodes `data` as one member of each format that `MultiMemberDecoder` handles.
pub fn encode_member_per_codec(data: &[u8]) -> [(Codec, Vec<u8>); 4] {
    [
        (Codec::Gzip, encode_gzip(data, 2)),
        (Codec::Xz, encode_xz(data, 1 << 16)),
        (Codec::Zstd, encode_zstd(data, 17)),
        (Codec::Lz4, encode_lz4(data, BlockMode::Linked)),
    ]
}
