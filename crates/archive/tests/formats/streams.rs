//! Tests of compressed streams that contain a single file or a tar.

use std::io::Read;

use liblzma::read::XzEncoder;
use liblzma::stream::{LzmaOptions, Stream};
use s3unpack_archive::format::detect_format;
use s3unpack_core::ErrorKind;

use crate::support::assertions::{assert_files_equal, expand_archive};
use crate::support::data::{build_file_map, compress_with_every_codec, generate_csv, generate_two_files};
use crate::support::tar_builder::build_tar;

#[test]
fn concatenated_streams_are_read_and_only_padding_may_follow() {
    let content = generate_csv(1, 500);
    for (suffix, stream) in compress_with_every_codec(&content) {
        let file_name = format!("B.CSV.{}", suffix.to_uppercase());
        let padded_streams = [&stream[..], &stream, b"\0\0\0\0\r\n"].concat();
        assert_files_equal(
            expand_archive(&file_name, &padded_streams),
            &build_file_map([("B.CSV", content.repeat(2))]),
        );

        let error = expand_archive(&file_name, &[&stream[..], b"trailing data"].concat()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TrailingData);
        assert!(error.to_string().contains(&stream.len().to_string()), "{error}");
    }
}

#[test]
fn compressed_tar_is_detected_under_any_file_name() {
    let expected = generate_two_files();
    for (suffix, stream) in compress_with_every_codec(&build_tar(&expected)) {
        for file_name in [&format!("a.tar.{suffix}"), "export", "misnamed.zip"] {
            assert_files_equal(expand_archive(file_name, &stream), &expected);
        }
    }
}

fn compress_lzma(data: &[u8]) -> Vec<u8> {
    let stream = Stream::new_lzma_encoder(&LzmaOptions::new_preset(1).unwrap()).unwrap();
    let mut lzma_file = Vec::new();
    XzEncoder::new_stream(data, stream).read_to_end(&mut lzma_file).unwrap();
    lzma_file
}

#[test]
fn lzma_file_is_detected_by_its_suffix_and_must_be_complete() {
    let expected = generate_two_files();
    assert_files_equal(expand_archive("a.tar.LZMA", &compress_lzma(&build_tar(&expected))), &expected);

    let lzma_file = compress_lzma(&generate_csv(1, 500));
    assert_eq!(detect_format("a.bin", &lzma_file, true).unwrap(), None);
    let get_error_kind = |file: &[u8]| expand_archive("a.csv.lzma", file).unwrap_err().kind();
    assert_eq!(get_error_kind(&lzma_file[..lzma_file.len() - 1]), ErrorKind::Corrupt);
    assert_eq!(get_error_kind(&[&lzma_file[..], b"trailing data"].concat()), ErrorKind::TrailingData);
}
