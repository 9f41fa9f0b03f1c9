//! Tests that every type of deflate stream produces resume points, and that resuming from any point is correct.

use std::collections::BTreeSet;

use fastrand::Rng;
use s3unpack_core::ErrorKind;

use super::encoders::*;
use super::support::*;
use crate::codec::{Codec, CompressionMethod, ResumePoint};

const WINDOW_LEN: usize = 32 << 10;

/// Asserts that resuming from each point of `file` produces the remainder of `data`. Returns the points.
#[track_caller]
fn verify_resume_points(format: StreamFormat, file: &[u8], data: &[u8], read_len: usize) -> Vec<ResumePoint> {
    let decoder = format.create_decoder(RandomSliceReader::new(file, 100_000, 0), None, SINGLE_THREAD);
    let result = read_output_with_points(decoder, || read_len);
    result.assert_output(data, format);
    for point in &result.points {
        let resumed_decoder = format.create_decoder(&file[point.input as usize..], Some(point), SINGLE_THREAD);
        read_output(resumed_decoder, || 200_000).assert_output(&data[point.output as usize..], (format, point.input));
    }
    result.points
}

/// Verifies the points of `deflate_stream` as gzip and as raw deflate. Returns the points of raw deflate.
#[track_caller]
fn verify_deflate_points(deflate_stream: &[u8], data: &[u8], read_len: usize) -> Vec<ResumePoint> {
    verify_resume_points(StreamFormat::File(Codec::Gzip), &wrap_in_gzip(deflate_stream, data), data, read_len);
    verify_resume_points(StreamFormat::ZipMember(CompressionMethod::Deflate), deflate_stream, data, read_len)
}

/// Encodes `data` as small dynamic blocks that end at arbitrary bit offsets.
fn encode_small_dynamic_blocks(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::Compress::new(flate2::Compression::new(3), false);
    let mut stream = Vec::with_capacity(data.len() + 1000);
    for chunk in data.chunks(3000) {
        encoder.compress_vec(chunk, &mut stream, flate2::FlushCompress::Partial).unwrap();
    }
    encoder.compress_vec(&[], &mut stream, flate2::FlushCompress::Finish).unwrap();
    stream
}

/// Encodes `data` as one final dynamic block, as igzip does at level 0. `data` must consist of `a` (codeword 0) and `b`
/// (codeword 10).
fn encode_single_dynamic_block(data: &[u8]) -> Vec<u8> {
    // (value, bit count) pairs. In the precode, symbol 18 has 1 bit, and symbols 1 and 2 have 2 bits.
    let header = [(0b101, 3), (0, 5), (1, 5), (14, 4), ((1 << 6) | (2 << 45) | (2 << 51), 54)];
    let code_lengths = [(86 << 1, 8), (1, 2), (3, 2), (127 << 1, 8), (8 << 1, 8), (3, 2), (1, 2), (1, 2)];
    let literals = data.iter().map(|byte| if *byte == b'a' { (0, 1) } else { (1, 2) });
    let end_of_block = (3u64, 2);
    let fields = header.into_iter().chain(code_lengths).chain(literals).chain([end_of_block]);
    let bits: Vec<_> =
        fields.flat_map(|(value, bit_count)| (0..bit_count).map(move |index| ((value >> index) & 1) as u8)).collect();
    bits.chunks(8).map(|byte_bits| byte_bits.iter().rev().fold(0, |byte, bit| (byte << 1) | bit)).collect()
}

#[test]
fn dynamic_blocks_resume_at_every_bit_alignment() {
    let points = (0..32).flat_map(|seed| {
        let data = generate_csv(seed, 130_000);
        verify_deflate_points(&encode_small_dynamic_blocks(&data), &data, 4000)
    });
    // `state[1]` is the bit offset of the block header in the preamble, which determines the alignment.
    let header_alignments: BTreeSet<_> = points.map(|point| point.state[1] % 8).collect();
    assert_eq!(header_alignments.len(), 8);
}

#[test]
fn every_block_type_produces_resume_points() {
    let csv = generate_csv(2, 900_000);
    let zeros = vec![0; 900_000];
    let mut rng = Rng::with_seed(2);
    let letters: Vec<_> = (0..900_000).map(|_| rng.u8(b'a'..=b'b')).collect();
    for (case, stream, data) in [
        ("stored", encode_deflate(&csv, 0), &csv),
        ("one fixed block", encode_deflate(&csv, 1), &csv),
        ("dynamic", encode_deflate(&csv, 3), &csv),
        ("one dynamic block", encode_single_dynamic_block(&letters), &letters),
        ("long matches", encode_deflate(&zeros, 1), &zeros),
    ] {
        let point_count = verify_deflate_points(&stream, data, 100_000).len();
        assert!(point_count >= 3, "{case}: {point_count} points");
    }
}

#[test]
fn deflate_data_inside_stored_blocks_produces_no_false_points() {
    let dynamic_blocks = encode_small_dynamic_blocks(&generate_csv(3, 200_000));
    let stored_blocks = encode_deflate(&generate_csv(3, 100_000), 0);
    let data = [dynamic_blocks, stored_blocks, b"\0\0\xff\xff".repeat(100)].concat().repeat(3);
    assert!(verify_deflate_points(&encode_deflate(&data, 0), &data, 30_000).len() >= 3);
}

#[test]
fn streams_with_mixed_block_types_resume_correctly() {
    let point_counts = (0..7).map(|level| {
        let data = generate_mixed_data(level.into(), 500_000);
        verify_deflate_points(&encode_deflate(&data, level), &data, 20_000 << (level % 5)).len()
    });
    assert!(point_counts.sum::<usize>() >= 10);
}

#[test]
fn resumed_decoder_produces_further_resume_points() {
    let data = b"abbab".repeat(200_000);
    let file = wrap_in_gzip(&encode_single_dynamic_block(&data), &data);
    let mut resume_point = None::<ResumePoint>;
    let mut resume_count = 0;
    loop {
        let input_offset = resume_point.as_ref().map_or(0, |point| point.input as usize);
        let output_offset = resume_point.as_ref().map_or(0, |point| point.output as usize);
        let decoder = Codec::Gzip.create_decoder(&file[input_offset..], resume_point.as_ref(), SINGLE_THREAD).unwrap();
        let result = read_output_with_points(decoder, || 100_000);
        result.assert_output(&data[output_offset..], resume_count);
        resume_point = result.points.into_iter().find(|point| point.output as usize > output_offset + 100_000);
        if resume_point.is_none() {
            break;
        }
        resume_count += 1;
    }
    assert!(resume_count >= 3);
}

#[test]
fn member_boundaries_and_stored_data_are_stateless_resume_points() {
    let members = encode_member_per_codec(b"data").map(|(codec, member)| (StreamFormat::File(codec), member));
    for (format, member) in
        members.into_iter().chain([(StreamFormat::ZipMember(CompressionMethod::Stored), b"data".to_vec())])
    {
        let file = member.repeat(3);
        let points = read_output_with_points(format.create_decoder(&file[..], None, SINGLE_THREAD), || 4).points;
        let expected_point = ResumePoint { input: 2 * member.len() as u64, output: 8, state: Vec::new() };
        assert_eq!(points.last(), Some(&expected_point), "{format:?}");
        let resumed_decoder = format.create_decoder(&member[..], Some(&expected_point), SINGLE_THREAD);
        read_output(resumed_decoder, || 9).assert_output(b"data", format);
    }
}

#[test]
fn no_resume_point_is_produced_without_a_request() {
    let file = encode_gzip(&generate_csv(4, 100_000), 1).repeat(2);
    assert_eq!(decode_file(Codec::Gzip, &file).points, []);
}

/// Checkpoints written by earlier releases contain this layout, so it must remain readable.
#[test]
fn version_1_state_resumes_and_unknown_states_are_rejected() {
    let window = b"0123456789abcdef".repeat(WINDOW_LEN / 16);
    let state = [&b"\x3c\xe2\xb8\x9c\x00\x00\x01\x00\x01\x0a"[..], &window, b"\x02\x0c"].concat();
    let point = ResumePoint { input: 1000, output: 65_536, state };
    let mut remaining_input = *b"\xc1\x57\x04\x00\x3d\xdb\x3e\x76\x0b\x00\x01\x00";
    let resume_decoding = |input: &[u8], point: &ResumePoint| {
        Codec::Gzip.create_decoder(input, Some(point), SINGLE_THREAD).map(|decoder| read_output(decoder, || 100))
    };
    resume_decoding(&remaining_input, &point).unwrap().assert_output(b"0123456789!", Codec::Gzip);

    // The trailer's CRC-32 also covers the output before the point.
    remaining_input[remaining_input.len() - 8] ^= 1;
    assert_eq!(resume_decoding(&remaining_input, &point).unwrap().get_error_kind(), Some(ErrorKind::Corrupt));

    let mut version_2_point = point.clone();
    version_2_point.state[8] = 2;
    let truncated_point = ResumePoint { state: point.state[..100].to_vec(), ..point };
    for point in [version_2_point, truncated_point] {
        assert_eq!(resume_decoding(&remaining_input, &point).err().unwrap().kind(), ErrorKind::Unsupported);
    }
}
