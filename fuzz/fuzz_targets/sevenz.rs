//! Walks arbitrary bytes as a 7z, with valid checksums in its start header.
#![no_main]

use s3unpack_archive::format::Format;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| s3unpack_fuzz::check_archive(Format::SevenZ, &repair_checksums(bytes)));

fn repair_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let Some((start_header, body)) = bytes.split_first_chunk_mut::<32>() {
        let read_field =
            |offset: usize| u64::from_le_bytes(start_header[offset..offset + 8].try_into().unwrap()) as usize;
        let header_offset = read_field(12);
        let header_len = read_field(20);
        let header = body.get(header_offset..).and_then(|tail| tail.get(..header_len)).unwrap_or_default();
        start_header[28..].copy_from_slice(&crc32fast::hash(header).to_le_bytes());
        let start_header_crc32 = crc32fast::hash(&start_header[12..]);
        start_header[8..12].copy_from_slice(&start_header_crc32.to_le_bytes());
    }
    bytes
}
