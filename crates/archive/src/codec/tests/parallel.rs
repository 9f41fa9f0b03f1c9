//! Tests that parallel decoding returns the same output and errors as sequential decoding.

use fastrand::Rng;
use s3unpack_core::{Error, ErrorKind};

use super::encoders::*;
use super::support::*;
use crate::codec::{Codec, UnlimitedResources};

/// Decodes `file` on 5 threads. Asserts that memory was reserved for the threads, and that single-threaded decoding has
/// the same result.
#[track_caller]
fn decode_in_parallel_and_compare(codec: Codec, file: &[u8]) -> DecodeResult {
    let resources = RecordingResources::new(5, u64::MAX);
    let decoder = codec.create_decoder(RandomSliceReader::new(file, 100_000, 0), None, &resources).unwrap();
    let parallel = read_output_with_points(decoder, generate_read_lens(0, 1 << 20));
    assert!(!resources.optional_sizes.lock().is_empty(), "{codec:?}");
    let sequential = decode_file(codec, file);
    assert_eq!(parallel.get_error_kind(), sequential.get_error_kind(), "{codec:?}: {:?}", parallel.error);
    assert!(parallel.output == sequential.output, "{codec:?}: outputs differ");
    parallel
}

#[test]
fn many_members_are_returned_in_order_with_resume_points() {
    let contents: Vec<_> = (0..4).map(|seed| generate_csv(seed, 20_000 << seed).repeat(2)).collect();
    let members: Vec<_> = contents.iter().map(|content| encode_member_per_codec(content)).collect();
    let mut rng = Rng::with_seed(1);
    let content_indexes: Vec<_> = (0..40).map(|_| rng.usize(..contents.len())).collect();
    let data = content_indexes.iter().map(|index| &contents[*index][..]).collect::<Vec<_>>().concat();
    for (codec_index, (codec, _)) in members[0].iter().enumerate() {
        let file = content_indexes.iter().map(|index| &members[*index][codec_index].1[..]).collect::<Vec<_>>().concat();
        let result = decode_in_parallel_and_compare(*codec, &[&file[..], b"\n"].concat());
        result.assert_output(&data, codec);

        let point = result.points.last().unwrap();
        assert!(point.output > 4 << 20, "{codec:?}");
        let resumed_decoder = codec.create_decoder(&file[point.input as usize..], Some(point), SINGLE_THREAD).unwrap();
        read_output(resumed_decoder, || 1 << 20).assert_output(&data[point.output as usize..], codec);
    }
}

#[test]
fn error_is_returned_after_all_preceding_output() {
    let data = generate_csv(2, 1000).repeat(100);
    for (codec, member) in encode_member_per_codec(&data) {
        let file = member.repeat(40);
        let mut corrupt_file = file.clone();
        corrupt_file[30 * member.len() - 1] ^= 1;
        for (input, expected_kind, expected_member_count) in [
            (&corrupt_file[..], ErrorKind::Corrupt, 30),
            (&file[..file.len() - 1], ErrorKind::Corrupt, 40),
            (&[&file[..], b"junk"].concat(), ErrorKind::TrailingData, 40),
        ] {
            let result = decode_in_parallel_and_compare(codec, input);
            assert_eq!(result.get_error_kind(), Some(expected_kind), "{codec:?}");
            assert_eq!(result.output.len(), expected_member_count * data.len(), "{codec:?}");
        }
        let input = create_failing_reader(&file, Error::new(ErrorKind::Transient, "connection reset"));
        let result =
            read_output(codec.create_decoder(input, None, &UnlimitedResources { thread_count: 3 }).unwrap(), || {
                1 << 20
            });
        assert_eq!(result.get_error_kind(), Some(ErrorKind::Transient));
        assert_eq!(result.output.len(), 40 * data.len());
    }
}

#[test]
fn gzip_members_inside_stored_blocks_are_returned_as_data() {
    let inner_file = encode_gzip(&generate_random_bytes(3, 1000), 0).repeat(70);
    let file = encode_gzip(&inner_file, 0).repeat(120);
    decode_in_parallel_and_compare(Codec::Gzip, &file).assert_output(&inner_file.repeat(120), Codec::Gzip);
}

#[test]
fn highly_compressed_member_among_small_members_requires_no_more_memory() {
    let small_content = generate_random_bytes(4, 100_000);
    let large_content = vec![0; 40 << 20];
    let small_members = encode_zstd(&small_content, 17).repeat(20);
    let file = [&small_members[..], &encode_zstd(&large_content, 17), &small_members].concat();
    let resources = RecordingResources::new(4, 24 << 20);
    let result = StreamFormat::File(Codec::Zstd).decode_bytes(&file, &resources);
    result.assert_output(&[small_content.repeat(20), large_content, small_content.repeat(20)].concat(), Codec::Zstd);
    assert!(resources.required_sizes.lock().is_empty());
    assert!(!resources.optional_sizes.lock().is_empty());
}

#[test]
fn single_member_or_no_spare_memory_is_decoded_sequentially() {
    let data = generate_csv(5, 1001).repeat(1500);
    let single_xz_block = (Codec::Xz, encode_xz_blocks(&data, 2 << 20));
    for (codec, member) in encode_member_per_codec(&data).into_iter().chain([single_xz_block]) {
        let format = StreamFormat::File(codec);
        let resources = RecordingResources::new(8, u64::MAX);
        format.decode_bytes(&member, &resources).assert_output(&data, codec);
        assert!(resources.optional_sizes.lock().is_empty(), "{codec:?}");
        format.decode_bytes(&member.repeat(2), &RecordingResources::new(8, 0)).assert_output(&data.repeat(2), codec);
    }
}

#[test]
fn xz_blocks_with_declared_sizes_are_decoded_in_parallel() {
    let data = generate_csv(6, 600_000);
    let file = encode_xz_blocks(&data, 100_000);
    decode_in_parallel_and_compare(Codec::Xz, &file).assert_output(&data, Codec::Xz);
    let truncated = decode_in_parallel_and_compare(Codec::Xz, &file[..file.len() * 3 / 4]);
    assert_eq!(truncated.get_error_kind(), Some(ErrorKind::Corrupt));
    assert!(truncated.output.len() >= 400_000);
}
