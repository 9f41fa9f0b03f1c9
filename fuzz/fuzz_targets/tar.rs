//! Walks arbitrary bytes as a tar, unchanged and with valid header checksums.
//!
//! A tar has no checksum of its data, so this target also mutates inner archives of every format.
#![no_main]

use s3unpack_archive::format::{self, Format};
use s3unpack_fuzz::check_archive;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = format::detect_format("input.tar", bytes, true);
    check_archive(Format::Tar, bytes);
    let repaired_bytes = repair_header_checksums(bytes);
    if repaired_bytes != bytes {
        check_archive(Format::Tar, &repaired_bytes);
    }
});

fn repair_header_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for header in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let checksum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        header[148..155].copy_from_slice(format!("{checksum:06o}\0").as_bytes());
    }
    bytes
}
