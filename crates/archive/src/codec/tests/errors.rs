//! Snapshot tests of the kinds, messages and hints of decoder errors.

use std::io::Read;

use lz4_flex::frame::BlockMode;
use s3unpack_core::Error;

use super::encoders::*;
use super::support::*;
use crate::codec::{Codec, CodecError, CompressionMethod, ResumePoint};

/// Returns a copy of `file` in which the byte at `index` is `value`.
fn replace_byte(file: &[u8], index: usize, value: u8) -> Vec<u8> {
    let mut modified_file = file.to_vec();
    modified_file[index] = value;
    modified_file
}

fn format_error(error: &Error) -> String {
    assert!(error.find_source::<CodecError>().is_some(), "{error}");
    format!("{:?}: {}\n", error.kind(), error.to_single_line())
}

/// Decodes each of `files`, all of which must fail, and returns one line per error.
fn format_decode_errors(format: StreamFormat, files: &[Vec<u8>]) -> String {
    files.iter().map(|file| format_error(&format.decode_bytes(file, SINGLE_THREAD).error.unwrap())).collect()
}

#[test]
fn gzip_errors_match_the_snapshot() {
    let file = encode_gzip(b"data", 0);
    let files = [
        b"id,name".to_vec(),
        file[..12].to_vec(),
        [&file[..], b"<html>"].concat(),
        replace_byte(&file, 2, 7),
        replace_byte(&file, 3, 0x80),
        replace_byte(&file, 10, 7),
        replace_byte(&file, file.len() - 8, 0),
        replace_byte(&file, file.len() - 4, 5),
    ];
    insta::assert_snapshot!(format_decode_errors(StreamFormat::File(Codec::Gzip), &files));
}

#[test]
fn bzip2_errors_match_the_snapshot() {
    let mut file = Vec::new();
    bzip2::read::BzEncoder::new(&b"hello"[..], bzip2::Compression::best()).read_to_end(&mut file).unwrap();
    let files = [
        b"id,name".to_vec(),
        replace_byte(&file, 3, b'0'),
        replace_byte(&file, 4, 0),
        replace_byte(&file, 10, 0),
        replace_byte(&file, 16, 0xff),
        replace_byte(&file, file.len() - 2, 0),
    ];
    insta::assert_snapshot!(format_decode_errors(StreamFormat::File(Codec::Bzip2), &files));
}

#[test]
fn lz4_errors_match_the_snapshot() {
    let file = encode_lz4(b"data", BlockMode::Independent);
    let files = [
        replace_byte(&build_lz4_header(&[0x60, 0x40]), 6, 0),
        build_lz4_header(&[0xa0, 0x40]),
        build_lz4_header(&[0x60, 0x30]),
        build_lz4_header(&[0x61, 0x40, 7, 0, 0, 0]),
        [&build_lz4_header(&[0x60, 0x40])[..], &70_000u32.to_le_bytes()].concat(),
        replace_byte(&file, file.len() - 1, 0),
    ];
    insta::assert_snapshot!(format_decode_errors(StreamFormat::File(Codec::Lz4), &files));
}

#[test]
fn zstd_errors_match_the_snapshot() {
    let file = encode_zstd(b"data", 10);
    let files = [b"\x28\xb5\x2f\xfd\x01\x00\x07".to_vec(), replace_byte(&file, file.len() - 1, 0)];
    insta::assert_snapshot!(format_decode_errors(StreamFormat::File(Codec::Zstd), &files));
}

#[test]
fn lzma_errors_match_the_snapshot() {
    let xz_file = encode_xz(b"data", 1 << 16);
    let xz_files = [replace_byte(&xz_file, 7, 2), replace_byte(&xz_file, 27, 0)];
    let zip_format = StreamFormat::ZipMember(CompressionMethod::Lzma { ends_with_marker: true, size: 4 });
    let zip_files = [replace_byte(&encode_zip_lzma(b"data"), 2, 4)];
    let xz_errors = format_decode_errors(StreamFormat::File(Codec::Xz), &xz_files);
    insta::assert_snapshot!(xz_errors + &format_decode_errors(zip_format, &zip_files));
}

#[test]
fn unsupported_resume_state_error_matches_the_snapshot() {
    let point = ResumePoint { input: 1, output: 1, state: vec![1] };
    let error = Codec::Zstd.create_decoder(&[][..], Some(&point), SINGLE_THREAD).err().unwrap();
    insta::assert_snapshot!(format_error(&error));
}
