//! Tests each format with valid, arbitrarily sliced, truncated and corrupt streams.

use fastrand::Rng;
use liblzma::stream::{Check, Filters, Stream};
use lz4_flex::frame::BlockMode;
use s3unpack_core::{Error, ErrorKind};

use super::encoders::*;
use super::support::*;
use crate::codec::{Codec, CodecError, CompressionMethod, Corruption, UnlimitedResources};

const SKIPPABLE_FRAME: &[u8] = b"\x5a\x2a\x4d\x18\x03\0\0\0abc";

/// Encodes `data` in each format that has a checksum.
fn encode_with_checksums(data: &[u8]) -> Vec<(StreamFormat, Vec<u8>)> {
    let variants = [
        (Codec::Gzip, encode_gzip(data, 0)),
        (Codec::Gzip, encode_gzip(data, 1)),
        (Codec::Xz, encode_xz_blocks(data, 64 << 10)),
        (Codec::Lz4, encode_lz4(data, BlockMode::Independent)),
    ];
    let files = encode_member_per_codec(data).into_iter().chain(variants);
    files.map(|(codec, file)| (StreamFormat::File(codec), file)).collect()
}

/// Encodes `data` in each format that has an end marker but no checksum.
fn encode_without_checksums(data: &[u8]) -> Vec<(StreamFormat, Vec<u8>)> {
    let lzma = CompressionMethod::Lzma { ends_with_marker: true, size: data.len() as u64 };
    vec![
        (StreamFormat::ZipMember(CompressionMethod::Deflate), encode_deflate(data, 6)),
        (StreamFormat::ZipMember(lzma), encode_zip_lzma(data)),
    ]
}

/// Encodes `data` in each format that has an end marker.
fn encode_with_end_markers(data: &[u8]) -> Vec<(StreamFormat, Vec<u8>)> {
    [encode_with_checksums(data), encode_without_checksums(data)].concat()
}

#[test]
fn output_is_independent_of_input_slice_and_read_lengths() {
    for (data_len, max_slice_len, max_read_len) in
        [(0, 1, 1), (3000, 1, 1), (70_000, 3, 5000), (700_000, 1000, 1 << 20), (900_000, 200_000, 400_000)]
    {
        let seed = data_len as u64;
        let data = generate_mixed_data(seed, data_len);
        let mut files = encode_with_end_markers(&data);
        files.push((StreamFormat::ZipMember(CompressionMethod::Stored), data.clone()));
        files.push((StreamFormat::File(Codec::Lz4), encode_legacy_lz4(&data)));
        for (format, file) in files {
            let input = RandomSliceReader::new(&file, max_slice_len, seed);
            let decoder = format.create_decoder(input, None, &UnlimitedResources { thread_count: 3 });
            let result = read_output_with_points(decoder, generate_read_lens(seed, max_read_len));
            result.assert_output(&data, (format, data_len));
        }
    }
}

#[test]
fn truncation_at_any_offset_fails_after_a_prefix_of_the_output() {
    let data = generate_csv(1, 600);
    for (format, file) in encode_with_end_markers(&data) {
        for len in 0..file.len() {
            let result = format.decode_bytes(&file[..len], SINGLE_THREAD);
            assert!(data.starts_with(&result.output), "{format:?}, length {len}");
            assert_eq!(result.get_error_kind(), Some(ErrorKind::Corrupt), "{format:?}, length {len}");
            let source = result.find_error_source();
            assert!(matches!(source, Some(CodecError::Truncated { .. })), "{format:?}, length {len}: {source:?}");
        }
    }
    let legacy_frame = encode_legacy_lz4(&data);
    for len in 5..legacy_frame.len() {
        assert_eq!(decode_file(Codec::Lz4, &legacy_frame[..len]).get_error_kind(), Some(ErrorKind::Corrupt));
    }
}

#[test]
fn bit_flip_never_panics_or_passes_a_checksum_with_wrong_output() {
    let data = generate_mixed_data(2, 2000);
    let mut rng = Rng::with_seed(2);
    for (has_checksum, files) in [(true, encode_with_checksums(&data)), (false, encode_without_checksums(&data))] {
        for (format, file) in files {
            let random_bit_offsets: Vec<_> = (0..100).map(|_| rng.usize(..8 * file.len())).collect();
            for bit_offset in (0..8 * 32).chain(random_bit_offsets) {
                let mut corrupt_file = file.clone();
                corrupt_file[bit_offset / 8] ^= 1 << (bit_offset % 8);
                let result = format.decode_bytes(&corrupt_file, &RecordingResources::new(2, 64 << 20));
                if has_checksum && result.error.is_none() {
                    result.assert_output(&data, (format, bit_offset));
                }
            }
        }
    }
}

#[test]
fn corrupt_deflate_stream_has_the_same_result_as_in_zlib_rs() {
    let mut rng = Rng::with_seed(3);
    for seed in 0..60 {
        let data = generate_mixed_data(seed, if seed % 10 == 0 { 300_000 } else { 3000 });
        let valid_stream = encode_deflate(&data, rng.u32(..7));
        for _ in 0..20 {
            let mut stream = valid_stream.clone();
            stream[rng.usize(..valid_stream.len())] ^= 1 << rng.u8(..8);
            stream.truncate(rng.usize(..5 * valid_stream.len()));

            let mut expected = Vec::with_capacity(data.len() + (1 << 20));
            let expected_status =
                flate2::Decompress::new(false).decompress_vec(&stream, &mut expected, flate2::FlushDecompress::None);
            let result = StreamFormat::ZipMember(CompressionMethod::Deflate).decode_bytes(&stream, SINGLE_THREAD);
            assert_eq!(result.error.is_none(), matches!(expected_status, Ok(flate2::Status::StreamEnd)), "seed {seed}");
            // Only the symbols that end in the same byte as the invalid symbol may be missing: at most 4 matches.
            let max_missing_len = if expected_status.is_err() { 4 * 258 } else { 0 };
            assert!(expected.starts_with(&result.output), "seed {seed}");
            assert!(result.output.len() + max_missing_len >= expected.len(), "seed {seed}");
        }
    }
}

#[test]
fn all_output_is_returned_before_a_trailer_mismatch() {
    let data = generate_csv(4, 300_000);
    for (codec, mut file) in encode_member_per_codec(&data) {
        *file.last_mut().unwrap() ^= 1;
        let result = decode_file(codec, &file);
        assert_eq!(result.get_error_kind(), Some(ErrorKind::Corrupt), "{codec:?}");
        assert!(result.output == data, "{codec:?}");
    }
}

#[test]
fn corrupt_xz_stream_returns_no_unfiltered_bytes() {
    // x86 CALL instructions, whose addresses the BCJ filter rewrites.
    let data = b"\xe8\x01\0\0\0".repeat(200);
    let stream = Stream::new_stream_encoder(Filters::new().x86().lzma2(&create_lzma_options(4096)), Check::None);
    let mut file = encode_with_liblzma(stream.unwrap(), &data);
    // Replaces the end marker after the first LZMA2 chunk with an invalid control byte.
    let end_marker_index = 24 + 6 + usize::from(u16::from_be_bytes([file[27], file[28]])) + 1;
    assert_eq!(std::mem::replace(&mut file[end_marker_index], 3), 0);
    let result = decode_file(Codec::Xz, &file);
    assert_eq!(result.get_error_kind(), Some(ErrorKind::Corrupt));
    assert!(data.starts_with(&result.output));
}

#[test]
fn read_error_is_returned_unchanged() {
    let data = generate_csv(5, 5000);
    let read_error = Error::new(ErrorKind::SourceChanged, "simulated source replacement");
    for (format, file) in encode_with_end_markers(&data) {
        let input = create_failing_reader(&file[..file.len() / 2], read_error.clone());
        let result = read_output(format.create_decoder(input, None, SINGLE_THREAD), || 100);
        assert_eq!(result.error, Some(read_error.clone()), "{format:?}");
    }
}

#[test]
fn padding_after_a_member_is_skipped_and_other_bytes_are_rejected() {
    for ((codec, member), (_, empty_member)) in
        encode_member_per_codec(b"data").into_iter().zip(encode_member_per_codec(b""))
    {
        let decode_parts = |parts: &[&[u8]]| {
            let file = parts.concat();
            read_output(codec.create_decoder(RandomSliceReader::new(&file, 2, 0), None, SINGLE_THREAD).unwrap(), || 3)
        };
        let padded = decode_parts(&[&member, &empty_member, &member, &[0; 8], &member, b"\0\0 \r\n\t"]);
        padded.assert_output(b"datadatadata", codec);

        let trailing = decode_parts(&[&member, b"\0\n<html>"]);
        assert_eq!(trailing.get_error_kind(), Some(ErrorKind::TrailingData));
        assert_eq!(trailing.output, b"data");
        let expected_offset = member.len() as u64 + 2;
        let source = trailing.find_error_source();
        assert!(matches!(source, Some(CodecError::TrailingData { offset, .. }) if *offset == expected_offset));

        assert_eq!(decode_parts(&[&member, &member[..1]]).get_error_kind(), Some(ErrorKind::Corrupt));
        assert_eq!(decode_parts(&[b"\0", &member]).get_error_kind(), Some(ErrorKind::Corrupt));
    }
}

#[test]
fn skippable_legacy_and_standard_frames_can_be_concatenated() {
    let standard = encode_lz4(b"new", BlockMode::Linked);
    let legacy = encode_legacy_lz4(b"old");
    let lz4_file = [SKIPPABLE_FRAME, &legacy, &standard, SKIPPABLE_FRAME, &legacy, &legacy, b"\n"].concat();
    decode_file(Codec::Lz4, &lz4_file).assert_output(b"oldnewoldold", Codec::Lz4);
    let zstd_file = [SKIPPABLE_FRAME, &encode_zstd(b"data", 10), SKIPPABLE_FRAME].concat();
    decode_file(Codec::Zstd, &zstd_file).assert_output(b"data", Codec::Zstd);
    for codec in [Codec::Lz4, Codec::Zstd] {
        assert_eq!(decode_file(codec, &SKIPPABLE_FRAME[..10]).get_error_kind(), Some(ErrorKind::Corrupt));
    }
}

#[test]
fn empty_lz4_block_does_not_end_the_frame() {
    let empty_uncompressed_block = &b"\0\0\0\x80"[..];
    let empty_compressed_block = &b"\x01\0\0\0\0"[..];
    for empty_block in [empty_uncompressed_block, empty_compressed_block] {
        let truncated_frame = [&build_lz4_header(&[0x60, 0x40])[..], b"\x02\0\0\x80da", empty_block].concat();
        let complete_frame = [&truncated_frame[..], b"\x02\0\0\x80ta", b"\0\0\0\0"].concat();
        decode_file(Codec::Lz4, &complete_frame).assert_output(b"data", empty_block);
        let result = decode_file(Codec::Lz4, &truncated_frame);
        assert!(matches!(result.find_error_source(), Some(CodecError::Truncated { .. })), "{empty_block:?}");
    }
}

#[test]
fn optional_gzip_header_fields_are_skipped_and_covered_by_the_header_checksum() {
    let mut file = b"\x1f\x8b\x08\x1f\x01\x02\x03\x04\0\x03\x03\0x\0zname\0comment\0".to_vec();
    file.extend(&crc32fast::hash(&file).to_le_bytes()[..2]);
    file.extend(&encode_gzip(b"data", 6)[10..]);
    let decoder = Codec::Gzip.create_decoder(RandomSliceReader::new(&file, 1, 0), None, SINGLE_THREAD).unwrap();
    read_output(decoder, || 9).assert_output(b"data", Codec::Gzip);
    file[16] ^= 1;
    let result = decode_file(Codec::Gzip, &file);
    assert!(matches!(result.find_error_source(), Some(Corruption::ChecksumMismatch { scope: "header", .. })));
}

#[test]
fn deflate_consumes_no_input_after_the_end_of_the_stream() {
    let file = [&encode_deflate(&generate_csv(6, 100_000), 6)[..], b"next"].concat();
    for max_slice_len in [1, 7, 1 << 20] {
        let mut input = RandomSliceReader::new(&file, max_slice_len, 0);
        let result =
            read_output(CompressionMethod::Deflate.create_decoder(&mut input, None, SINGLE_THREAD).unwrap(), || 50_000);
        assert_eq!(result.error, None);
        assert_eq!(input.remaining, b"next");
    }
}

#[test]
fn lzma_without_an_end_marker_ends_at_the_declared_size() {
    let data = generate_csv(7, 5000);
    let format = StreamFormat::ZipMember(CompressionMethod::Lzma { ends_with_marker: false, size: 5000 });
    format.decode_bytes(&encode_zip_lzma(&data), SINGLE_THREAD).assert_output(&data, format);
}

#[test]
fn deflate64_decodes_extended_lengths_and_distances_and_detects_truncation() {
    // A stored block, then a fixed block with length symbol 285 (3 + 997) and distance symbol 31 (49,153 + 0).
    let data = generate_random_bytes(8, 49_153);
    let file = [b"\0\x01\xc0\xfe\x3f", &data[..], b"\x1b\x2d\x1f\xf8\0\0\0"].concat();
    let format = StreamFormat::ZipMember(CompressionMethod::Deflate64);
    let decoder = format.create_decoder(RandomSliceReader::new(&file, 3, 0), None, SINGLE_THREAD);
    read_output(decoder, generate_read_lens(8, 9000)).assert_output(&[&data[..], &data[..1000]].concat(), format);
    for len in [0, 100, file.len() - 1] {
        assert_eq!(format.decode_bytes(&file[..len], SINGLE_THREAD).get_error_kind(), Some(ErrorKind::Corrupt));
    }
}
