//! Tests that a decoder reserves the memory that a stream's headers declare, before it allocates that memory.

use std::io::Write;

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use s3unpack_core::ErrorKind;

use super::encoders::*;
use super::support::*;
use crate::codec::{Codec, CompressionMethod};

const MIB: u64 = 1 << 20;

/// Asserts that decoding `file` reserves slightly more than `expected_mib` MiB once, and fails if that reservation is
/// rejected.
#[track_caller]
fn assert_reserves_mib(format: StreamFormat, file: &[u8], expected_mib: u64) {
    let sufficient_resources = RecordingResources::new(1, (expected_mib + 1) * MIB);
    assert_eq!(format.decode_bytes(file, &sufficient_resources).error, None);
    let reserved_mib: Vec<_> = sufficient_resources.required_sizes.lock().iter().map(|bytes| bytes / MIB).collect();
    assert_eq!(reserved_mib, [expected_mib]);
    let insufficient_resources = RecordingResources::new(1, expected_mib * MIB);
    assert_eq!(format.decode_bytes(file, &insufficient_resources).get_error_kind(), Some(ErrorKind::Limit));
}

#[test]
fn large_window_is_reserved_once_or_rejected() {
    assert_reserves_mib(StreamFormat::File(Codec::Xz), &encode_xz(b"data", 6 << 20).repeat(2), 6);

    let mut zstd_frame = encode_zstd(b"data", 10);
    // Sets the window descriptor to 2^28 bytes, which exceeds libzstd's default limit.
    zstd_frame[5] = 18 << 3;
    assert_reserves_mib(StreamFormat::File(Codec::Zstd), &zstd_frame.repeat(2), 256);

    let mut lz4_encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max4MB), Vec::new());
    lz4_encoder.write_all(b"data").unwrap();
    assert_reserves_mib(StreamFormat::File(Codec::Lz4), &lz4_encoder.finish().unwrap(), 8);
}

#[test]
fn zip_lzma_dictionary_is_limited_to_the_member_size() {
    let mut file = encode_zip_lzma(&vec![7; 2 << 20]);
    // Declares a 4 GiB dictionary.
    file[5..9].fill(0xff);
    assert_reserves_mib(
        StreamFormat::ZipMember(CompressionMethod::Lzma { ends_with_marker: true, size: 2 * MIB }),
        &file,
        2,
    );
}

#[test]
fn small_window_requires_no_reservation() {
    for (codec, file) in encode_member_per_codec(b"data") {
        StreamFormat::File(codec).decode_bytes(&file, &RecordingResources::new(1, 0)).assert_output(b"data", codec);
    }
}

#[test]
fn larger_dictionary_in_a_later_xz_block_is_reserved_or_rejected() {
    let data = generate_csv(1, 2000);
    let mut file = encode_xz_blocks(&data, 1000);
    let header_len = 4 * (usize::from(file[12]) + 1);
    let lzma2_filter_index = memchr::memmem::rfind(&file, b"\x21\x01\x0c").unwrap();
    // The filter follows the header's length byte, its flags, and two sizes of 2 bytes each.
    let header = &mut file[lzma2_filter_index - 6..][..header_len];
    // Declares an 8 MiB dictionary.
    header[8] = 22;
    let (fields, crc) = header.split_last_chunk_mut().unwrap();
    *crc = crc32fast::hash(fields).to_le_bytes();

    let format = StreamFormat::File(Codec::Xz);
    format.decode_bytes(&file, &RecordingResources::new(1, 16 * MIB)).assert_output(&data, format);
    let rejected = format.decode_bytes(&file, &RecordingResources::new(1, 8 * MIB));
    assert_eq!(rejected.get_error_kind(), Some(ErrorKind::Limit));
    assert_eq!(rejected.output, data[..1000]);
}
