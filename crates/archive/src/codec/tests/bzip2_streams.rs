//! Tests the bzip2 decoder on complete files. The `bzip2` crate is the encoder and the reference decoder.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use s3unpack_core::{Error, ErrorKind, Result};

use super::encoders::generate_random_bytes;
use super::support::*;
use crate::codec::bzip2::block::MAX_DECODER_BYTES;
use crate::codec::{Codec, CodecError, Corruption, Reservation, Resources, ResumePoint, UnlimitedResources};

const BLOCK_MARKER: u64 = 0x3141_5926_5359;
const END_OF_STREAM_MARKER: u64 = 0x1772_4538_5090;

fn encode_bzip2(data: &[u8], level: u32) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::new(level));
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn decode_bzip2(input: impl BufRead, thread_count: usize) -> DecodeResult {
    let resources = UnlimitedResources { thread_count };
    read_output(Codec::Bzip2.create_decoder(input, None, &resources).unwrap(), || 64 << 10)
}

#[track_caller]
fn assert_decodes_to(file: &[u8], expected: &[u8]) {
    for thread_count in [1, 4] {
        decode_bzip2(file, thread_count).assert_output(expected, format_args!("{thread_count} threads"));
    }
}

/// Generates random bytes from alphabets of several sizes, repeated substrings, and runs whose lengths are at the
/// boundaries of the run-length decoder.
fn generate_sample_data(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut data = vec![0];
    let max_byte = rng.choice([1, 15, 40, 255]).unwrap();
    while data.len() < len {
        match rng.u8(..4) {
            0 => data.extend(vec![rng.u8(..=max_byte); rng.choice([3, 4, 5, 32, 33, 255, 256, 259, 600]).unwrap()]),
            1 => data.extend_from_within(data.len() - rng.usize(..data.len().min(900))..),
            _ => data.extend((0..rng.usize(..600)).map(|_| rng.u8(..=max_byte).min(rng.u8(..=max_byte)))),
        }
    }
    data.truncate(len);
    data
}

#[test]
fn random_streams_round_trip_with_any_slice_and_read_lengths() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut file = Vec::new();
        let mut expected = Vec::new();
        for _ in 0..rng.usize(1..4) {
            let max_len = rng.choice([0, 8, 300, 300, 20_000, 20_000, 250_000]).unwrap();
            let len = rng.usize(..=max_len);
            let data = generate_sample_data(&mut rng, len);
            file.extend(encode_bzip2(&data, rng.u32(1..3)));
            expected.extend(data);
        }
        let resources = UnlimitedResources { thread_count: rng.choice([1, 2, 64]).unwrap() };
        let input = BufReader::with_capacity(rng.choice([1, 13, 1 << 20]).unwrap(), &file[..]);
        let read_len = rng.choice([3, 1000, 1 << 20]).unwrap();
        read_output(Codec::Bzip2.create_decoder(input, None, &resources).unwrap(), || read_len)
            .assert_output(&expected, seed);
    }
}

#[test]
fn full_periodic_and_highly_compressed_blocks_round_trip() {
    let full_block = generate_random_bytes(1, 900_000);
    let short_period = b"ab".repeat(9000);
    let long_period = generate_random_bytes(1, 9000).repeat(3);
    // All segments of the inverse BWT start in the same repetition, so one segment contains most of the data.
    let nearly_periodic = [generate_random_bytes(1, 40).repeat(512), vec![1]].concat();
    let long_runs = [vec![0; 3_000_000], generate_random_bytes(1, 1000), vec![7; 1_000_000]].concat();
    for data in [full_block, short_period, long_period, nearly_periodic, long_runs] {
        assert_decodes_to(&encode_bzip2(&data, 9), &data);
    }
}

/// Generates data whose symbol map contains `marker`: the three 16-bit map rows of the bytes 0 to 47 equal its 48 bits.
fn generate_data_with_false_marker(marker: u64, len: usize) -> Vec<u8> {
    let alphabet: Vec<u8> = (0..48).filter(|index| (marker >> (47 - index)) & 1 == 1).collect();
    let mut rng = Rng::with_seed(2);
    let mut data = Vec::new();
    while data.len() < len {
        // Runs are excluded, because a run's count byte would be added to the symbol map.
        data.extend(rng.choice(&alphabet).filter(|&byte| data.last() != Some(byte)));
    }
    data
}

/// Counts the occurrences of the 48-bit `marker` at any bit offset of `file`.
fn count_markers(file: &[u8], marker: u64) -> usize {
    let bits = file.iter().flat_map(|byte| (0..8).rev().map(move |index| u64::from((byte >> index) & 1)));
    let windows = bits.scan(0, |window, bit| {
        *window = ((*window << 1) | bit) & ((1 << 48) - 1);
        Some(*window)
    });
    windows.filter(|window| *window == marker).count()
}

#[test]
fn false_markers_inside_blocks_do_not_affect_the_output() {
    let random_data = generate_random_bytes(1, 20_000);
    for marker in [BLOCK_MARKER, END_OF_STREAM_MARKER] {
        let marker_data = generate_data_with_false_marker(marker, 5000);
        let marker_stream = encode_bzip2(&marker_data, 1);
        assert_eq!(count_markers(&marker_stream, marker), 2);
        // 12 false markers exceed `MAX_MISPREDICTION_COUNT`, so the decoder also switches to one thread.
        let file = [encode_bzip2(&random_data, 1), marker_stream].concat().repeat(12);
        assert_decodes_to(&file, &[&random_data[..], &marker_data].concat().repeat(12));
    }
}

#[test]
fn randomized_block_has_the_same_output_as_in_the_reference_decoder() {
    // 300,000 bytes use all 512 randomization intervals and wrap around.
    let data = generate_random_bytes(1, 300_000);
    let mut file = encode_bzip2(&data, 9);
    // Sets the block's "randomized" bit.
    file[14] |= 0x80;
    let mut expected = Vec::with_capacity(400_000);
    assert!(bzip2::Decompress::new(false).decompress_vec(&file, &mut expected).is_err());
    assert!(expected.len() >= 300_000 && expected != data);
    // Only the block checksum is corrected, so decoding fails at the stream checksum.
    let block_crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Bzip2, &expected) as u32;
    file[10..14].copy_from_slice(&block_crc.to_be_bytes());
    let result = decode_bzip2(&file[..], 1);
    assert!(result.output == expected);
    assert!(matches!(result.find_error_source(), Some(Corruption::ChecksumMismatch { scope: "stream", .. })));
}

#[test]
fn padding_is_skipped_and_other_bytes_are_trailing_data() {
    let stream = encode_bzip2(b"data", 9);
    assert_decodes_to(&[&stream[..], &encode_bzip2(b"", 9), &[0; 70_000], &stream, b"\r\n"].concat(), b"datadata");
    for trailing_bytes in [&b"junk"[..], b"BZh0", b"x"] {
        let result = decode_bzip2(&[&stream[..], b"\0", trailing_bytes].concat()[..], 1);
        assert_eq!(result.output, b"data");
        let expected_error = CodecError::TrailingData { format: "bzip2", offset: stream.len() as u64 + 1 };
        assert_eq!(result.error, Some(expected_error.into()));
    }
    let result = decode_bzip2(&b"\0BZh9"[..], 1);
    assert_eq!(result.get_error_kind(), Some(ErrorKind::Corrupt));
    assert!(matches!(result.find_error_source(), Some(CodecError::InvalidMagic { .. })));
}

#[test]
fn truncation_at_any_offset_is_reported_with_that_offset() {
    let stream = encode_bzip2(b"some words, some more words", 9);
    let file = stream.repeat(2);
    for len in (0..file.len()).filter(|&len| len != stream.len()) {
        let expected_error = CodecError::Truncated { format: "bzip2", offset: len as u64 };
        assert_eq!(decode_bzip2(&file[..len], 1).error, Some(expected_error.into()));
    }
}

#[test]
fn valid_blocks_are_returned_before_an_error() {
    let data = generate_random_bytes(1, 350_000);
    let file = encode_bzip2(&data, 1);
    let mut corrupt_file = file.clone();
    corrupt_file[250_000] ^= 1;
    let read_error = Error::new(ErrorKind::Transient, "connection reset");
    let cases: [(Box<dyn Read>, _, _); 4] = [
        (Box::new(&file[..250_000]), 199_000..200_000, ErrorKind::Corrupt),
        (Box::new(&corrupt_file[..]), 199_000..200_000, ErrorKind::Corrupt),
        (Box::new(create_failing_reader(&file[..250_000], read_error.clone())), 199_000..200_000, ErrorKind::Transient),
        (Box::new(create_failing_reader(&file, read_error)), 350_000..350_001, ErrorKind::Transient),
    ];
    for (input, expected_len_range, expected_kind) in cases {
        let result = decode_bzip2(BufReader::new(input), 4);
        assert!(expected_len_range.contains(&result.output.len()));
        assert!(data.starts_with(&result.output));
        assert_eq!(result.get_error_kind(), Some(expected_kind));
    }
}

#[test]
fn every_bit_flip_has_the_same_result_as_in_the_reference_decoder() {
    let file = encode_bzip2(&generate_sample_data(&mut Rng::with_seed(3), 150), 1);
    for bit_offset in 0..file.len() * 8 {
        let mut corrupt_file = file.clone();
        corrupt_file[bit_offset / 8] ^= 1 << (bit_offset % 8);
        let mut reference_output = Vec::new();
        let reference_result = bzip2::read::BzDecoder::new(&corrupt_file[..]).read_to_end(&mut reference_output);
        let expected = reference_result.is_ok().then_some(reference_output);
        let result = decode_bzip2(&corrupt_file[..], 1);
        assert_eq!(result.error.is_none().then_some(result.output), expected, "bit offset {bit_offset}");
    }
}

#[test]
fn block_longer_than_the_stream_level_allows_is_rejected() {
    let mut file = encode_bzip2(&generate_random_bytes(1, 100_100), 2);
    file[3] = b'1';
    let result = decode_bzip2(&file[..], 1);
    assert!(matches!(result.find_error_source(), Some(Corruption::BlockTooLong { max_len: 100_000, .. })));
}

#[test]
fn unterminated_block_is_rejected_after_a_bounded_read() {
    let marker = &BLOCK_MARKER.to_be_bytes()[2..];
    let file = encode_bzip2(&generate_random_bytes(1, 20_000), 9);
    // The header declares two tables, one selector, and an initial code length of 5. The filler bytes then increment
    // and decrement that length indefinitely.
    let unterminated_header = [b"BZh9", marker, &[0; 7], &[0x40, 0, 0x40, 0, 0x20, 0, 0x22, 0xdd]].concat();
    let cases = [(&file[..10_000], &[0xa5][..]), (&file[..10_000], marker), (&unterminated_header[..], &[0xdd])];
    for (prefix, filler_pattern) in cases {
        let filler = filler_pattern.repeat(8_000_000 / filler_pattern.len());
        let mut input = prefix.chain(&filler[..]);
        assert_eq!(decode_bzip2(&mut input, 4).get_error_kind(), Some(ErrorKind::Corrupt));
        let (_, unread_filler) = input.into_inner();
        assert!(unread_filler.len() > 4_000_000);
    }
}

#[test]
fn resuming_from_any_point_returns_the_remaining_output() {
    let data = generate_sample_data(&mut Rng::with_seed(4), 700_000);
    let file = [encode_bzip2(&data[..450_000], 1), encode_bzip2(&data[450_000..], 1)].concat();
    let resources = UnlimitedResources { thread_count: 3 };
    let points =
        read_output_with_points(Codec::Bzip2.create_decoder(&file[..], None, &resources).unwrap(), || 10_000).points;
    assert!(points.len() >= 5);
    assert!(points.iter().any(|point| point.state[0] != 0), "every point is byte-aligned");
    for point in points {
        let resumed_decoder =
            Codec::Bzip2.create_decoder(&file[point.input as usize..], Some(&point), &resources).unwrap();
        read_output(resumed_decoder, || 64 << 10).assert_output(&data[point.output as usize..], point.input);
    }
}

#[test]
fn resume_state_has_the_stored_layout_and_invalid_states_are_rejected() {
    let file = b"BZh91AY&SY\x19\x31\x65\x3d\x00\x00\x00\x81\x00\x02\x44\xa0\x00\x21\
                 \x9a\x68\x33\x4d\x07\x33\x8b\xb9\x22\x9c\x28\x48\x0c\x98\xb2\x9e\x80";
    let point = ResumePoint { input: 30, output: 5, state: vec![1, 9, 0x19, 0x31, 0x65, 0x3d] };
    let mut decoder = Codec::Bzip2.create_decoder(&file[..], None, SINGLE_THREAD).unwrap();
    decoder.read_exact(&mut [0]).unwrap();
    decoder.request_resume_point();
    let result = read_output(decoder, || 100);
    result.assert_output(b"ello", Codec::Bzip2);
    assert_eq!(result.points, std::slice::from_ref(&point));

    let resume_decoder = |point: &ResumePoint| Codec::Bzip2.create_decoder(&file[30..], Some(point), SINGLE_THREAD);
    read_output(resume_decoder(&point).unwrap(), || 100).assert_output(b"", Codec::Bzip2);
    for invalid_state in [&[8, 9, 0, 0, 0, 0][..], &[0, 0, 0, 0, 0, 0], &[0, 9]] {
        let error = resume_decoder(&ResumePoint { state: invalid_state.to_vec(), ..point }).err();
        assert_eq!(error, Some(CodecError::UnsupportedResumeState { format: "bzip2" }.into()));
    }
}

/// Grants reservations up to a total of `limit_bytes`. Dropping a reservation does not release its memory.
struct CumulativeBudget {
    limit_bytes: u64,
    reserved_bytes: AtomicU64,
}

impl CumulativeBudget {
    fn new(limit_bytes: u64) -> Self {
        Self { limit_bytes, reserved_bytes: AtomicU64::new(0) }
    }
}

impl Resources for CumulativeBudget {
    fn thread_count(&self) -> usize {
        16
    }

    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
        self.try_reserve(bytes).ok_or_else(|| Error::new(ErrorKind::Limit, purpose))
    }

    fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        let add_bytes = |reserved_bytes| Some(reserved_bytes + bytes).filter(|&total| total <= self.limit_bytes);
        self.reserved_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add_bytes).ok()?;
        Some(Box::new(()))
    }
}

/// Asserts that `file` decodes to `expected` within `limit_mib` MiB, and returns the total reserved MiB.
fn measure_reserved_mib(file: &[u8], expected: &[u8], limit_mib: u64) -> Result<u64> {
    let budget = CumulativeBudget::new(limit_mib << 20);
    read_output(Codec::Bzip2.create_decoder(file, None, &budget)?, || 64 << 10).assert_output(expected, limit_mib);
    Ok(budget.reserved_bytes.into_inner() >> 20)
}

#[test]
fn small_budget_limits_the_thread_count() {
    let data = generate_random_bytes(1, 450_000);
    let file = encode_bzip2(&data, 1);
    assert_eq!(measure_reserved_mib(&file, &data, 9), Err(Error::new(ErrorKind::Limit, "a bzip2 block")));
    assert_eq!(measure_reserved_mib(&file, &data, 11), Ok(10));
    assert_eq!(measure_reserved_mib(&file, &data, 20), Ok(19));
}

#[test]
fn small_blocks_reserve_no_memory_for_threads() {
    let file = encode_bzip2(b"tiny", 9).repeat(500);
    assert_eq!(measure_reserved_mib(&file, &b"tiny".repeat(500), 1000), Ok(10));
}

#[test]
fn incompressible_blocks_are_decoded_on_many_threads() {
    let file = encode_bzip2(&generate_random_bytes(1, 899_000), 9).repeat(8);
    let budget = CumulativeBudget::new(u64::MAX);
    Codec::Bzip2.create_decoder(&file[..], None, &budget).unwrap().read_exact(&mut [0]).unwrap();
    assert!(budget.reserved_bytes.into_inner() > 8 * MAX_DECODER_BYTES as u64);
}
