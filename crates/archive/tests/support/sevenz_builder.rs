//! Builds 7z archives byte by byte, following `7zFormat.txt`.

use liblzma::stream::{Filters, LzmaOptions, Stream};

use super::data::read_all_bytes;

/// A coder's bytes in the header, and the function that encodes data for it.
#[derive(Clone, Copy)]
pub struct CoderSpec {
    pub header_bytes: &'static [u8],
    pub encode: fn(&[u8]) -> Vec<u8>,
}

pub const COPY: CoderSpec = CoderSpec { header_bytes: b"\x01\x00", encode: <[u8]>::to_vec };
pub const LZMA2: CoderSpec = CoderSpec { header_bytes: b"\x21\x21\x01\x0c", encode: encode_lzma2 };
/// The delta filter with no compression, which the library decodes.
pub const DELTA: CoderSpec = CoderSpec { header_bytes: b"\x21\x03\x01\x00", encode: encode_delta };

fn encode_lzma2(data: &[u8]) -> Vec<u8> {
    let stream = Stream::new_raw_encoder(Filters::new().lzma2(&LzmaOptions::new_preset(0).unwrap())).unwrap();
    read_all_bytes(liblzma::read::XzEncoder::new_stream(data, stream))
}

fn encode_delta(data: &[u8]) -> Vec<u8> {
    data.iter().scan(0, |previous, &byte| Some(byte.wrapping_sub(std::mem::replace(previous, byte)))).collect()
}

/// Encodes each of `values` in the nine-byte form of a 7z number.
pub fn encode_numbers(values: impl IntoIterator<Item = usize>) -> Vec<u8> {
    values.into_iter().flat_map(|value| [&[0xff], &(value as u64).to_le_bytes()[..]].concat()).collect()
}

/// Builds a 7z with an uncompressed header. No file may be empty.
pub fn build_7z(
    files: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    coder: CoderSpec,
    files_per_block: usize,
) -> Vec<u8> {
    let mut names = Vec::new();
    let mut contents = Vec::new();
    for (name, content) in files {
        names.extend(name.as_ref().encode_utf16().chain([0]).flat_map(u16::to_le_bytes));
        contents.push(content.as_ref().to_vec());
    }
    let blocks: Vec<_> = contents.chunks(files_per_block).collect();
    let packed_blocks: Vec<_> = blocks.iter().map(|block| (coder.encode)(&block.concat())).collect();
    let block_count = encode_numbers([blocks.len()]);

    let packed_sizes = encode_numbers(packed_blocks.iter().map(Vec::len));
    let pack_info = [b"\x06\0", &block_count[..], b"\x09", &packed_sizes, b"\0"].concat();

    let coders = [b"\x01", coder.header_bytes].concat().repeat(blocks.len());
    let block_sizes = encode_numbers(blocks.iter().map(|block| block.concat().len()));
    let unpack_info = [b"\x07\x0b", &block_count[..], b"\0", &coders, b"\x0c", &block_sizes, b"\0"].concat();

    let file_counts = encode_numbers(blocks.iter().map(|block| block.len()));
    let file_sizes = encode_numbers(blocks.iter().flat_map(|block| &block[..block.len() - 1]).map(Vec::len));
    let checksums: Vec<_> = contents.iter().flat_map(|content| crc32fast::hash(content).to_le_bytes()).collect();
    let substreams_info =
        [b"\x08\x0d", &file_counts[..], b"\x09", &file_sizes, b"\x0a\x01", &checksums, b"\0"].concat();

    let names_property = [b"\x11", &encode_numbers([names.len() + 1])[..], b"\0", &names].concat();
    let files_info = [b"\x05", &encode_numbers([contents.len()])[..], &names_property, b"\0"].concat();

    let header = [b"\x01\x04", &pack_info[..], &unpack_info, &substreams_info, b"\0", &files_info, b"\0"].concat();
    assemble_7z(&packed_blocks.concat(), &header)
}

/// Builds the streams section for one block at `offset`, with a block checksum and no substreams section.
pub fn build_single_block_streams(offset: usize, coder: CoderSpec, data: &[u8]) -> Vec<u8> {
    let packed_size = encode_numbers([(coder.encode)(data).len()]);
    let pack_info = [b"\x06", &encode_numbers([offset, 1])[..], b"\x09", &packed_size, b"\0"].concat();
    let size_and_crc = [&encode_numbers([data.len()])[..], b"\x0a\x01", &crc32fast::hash(data).to_le_bytes()].concat();
    [&pack_info[..], b"\x07\x0b\x01\0\x01", coder.header_bytes, b"\x0c", &size_and_crc, b"\0\0"].concat()
}

pub fn assemble_7z_with_compressed_header(packed_data: &[u8], header: &[u8]) -> Vec<u8> {
    let encoded_header = [b"\x17", &build_single_block_streams(packed_data.len(), LZMA2, header)[..]].concat();
    assemble_7z(&[packed_data, &encode_lzma2(header)].concat(), &encoded_header)
}

fn assemble_7z(packed_data: &[u8], header: &[u8]) -> Vec<u8> {
    let offset_and_len = [packed_data.len() as u64, header.len() as u64].map(u64::to_le_bytes).concat();
    let header_fields = [&offset_and_len[..], &crc32fast::hash(header).to_le_bytes()].concat();
    let fields_crc32 = crc32fast::hash(&header_fields).to_le_bytes();
    [b"7z\xbc\xaf\x27\x1c\0\x04", &fields_crc32[..], &header_fields, packed_data, header].concat()
}
