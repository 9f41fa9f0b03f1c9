//! Properties of every format: the chunk length has no effect, and truncation or a flipped bit never produces incorrect
//! data.

use zip::AesMode;

use crate::support::assertions::{expand_archive, expand_with_options};
use crate::support::data::{compress_with_every_codec, generate_two_files};
use crate::support::harness::WalkOptions;
use crate::support::sevenz_builder::{DELTA, LZMA2, build_7z};
use crate::support::tar_builder::{END_MARKER, build_sparse_fixture, build_tar};
use crate::support::zip_builder::*;

/// Returns the names and bytes of archives in which a checksum covers every byte of content.
fn build_samples() -> Vec<(String, Vec<u8>)> {
    let files = generate_two_files();
    let entries = to_deflated_entries(&files);
    let streamed_entries: Vec<_> = entries.iter().cloned().map(EntrySpec::with_data_descriptor).collect();
    let zip64_layout = ZipLayout { zip64_disk_count: Some(1), ..ZipLayout::default() };
    let archives = [
        ("deflate.zip", build_zip(&entries)),
        ("zip64.zip", build_zip_with_layout(&streamed_entries, &zip64_layout)),
        ("nested.zip", build_zip(&[EntrySpec::new_stored("inner.zip", &build_zip(&entries))])),
        ("zipcrypto.zip", build_zip_with_library(&files, create_zip_crypto_options())),
        ("aes.zip", build_zip_with_library(&files, create_aes_options(AesMode::Aes128))),
        ("lzma2.7z", build_7z(&files, LZMA2, 2)),
        ("delta.7z", build_7z(&files, DELTA, 1)),
    ];
    let tars = compress_with_every_codec(&build_tar(&files)).map(|(suffix, bytes)| (format!("a.tar.{suffix}"), bytes));
    archives.into_iter().map(|(file_name, bytes)| (file_name.into(), bytes)).chain(tars).collect()
}

/// Returns the distance between the tested offsets of `file_name`. AES key derivation and bzip2 initialization are slow
/// in a debug build, so those samples are tested at fewer offsets.
fn get_offset_step(file_name: &str) -> usize {
    if file_name == "aes.zip" || file_name.ends_with("bz2") { 41 } else { 1 }
}

#[test]
fn every_chunk_length_yields_the_same_members() {
    let mut rng = fastrand::Rng::with_seed(1);
    let sparse_encodings = build_sparse_fixture().encodings.into_iter();
    let sparse_tars = sparse_encodings.map(|(format, bytes)| (format.into(), [&bytes, END_MARKER].concat()));
    for (file_name, bytes) in build_samples().into_iter().chain(sparse_tars) {
        let expected = expand_archive(&file_name, &bytes).unwrap();
        for chunk_len in [1, 2, 511, 513, rng.usize(3..100), rng.usize(100..2000)] {
            let actual = expand_with_options(&file_name, &bytes, &WalkOptions { chunk_len, ..WalkOptions::default() });
            assert!(actual.as_ref() == Ok(&expected), "{file_name} in chunks of {chunk_len}: {:?}", actual.err());
        }
    }
}

#[test]
fn truncation_at_any_offset_is_an_error() {
    for (file_name, bytes) in build_samples() {
        for len in (0..bytes.len()).step_by(get_offset_step(&file_name)) {
            let result = expand_archive(&file_name, &bytes[..len]);
            assert!(result.is_err(), "{file_name} truncated to {len} of {} bytes", bytes.len());
        }
    }
}

#[test]
fn truncated_tar_is_accepted_only_between_members_and_with_the_option() {
    let (_, sparse_member) = build_sparse_fixture().encodings.pop().unwrap();
    let archive = [&sparse_member[..], &build_tar([("long/".repeat(30) + "a", "x")])].concat();
    let members_len = archive.len() - END_MARKER.len();
    let find_accepted_lens = |allow_missing_end_marker| -> Vec<usize> {
        let options = WalkOptions::with_config(|config| config.allow_missing_end_marker = allow_missing_end_marker);
        (1..members_len + 512).filter(|&len| expand_with_options("a.tar", &archive[..len], &options).is_ok()).collect()
    };
    assert_eq!(find_accepted_lens(false), [0_usize; 0]);
    let expected_lens: Vec<_> = [sparse_member.len()].into_iter().chain(members_len..members_len + 512).collect();
    assert_eq!(find_accepted_lens(true), expected_lens);
}

#[test]
fn flipped_bit_is_an_error_or_has_no_effect() {
    let mut rng = fastrand::Rng::with_seed(2);
    for (file_name, bytes) in build_samples() {
        let expected = expand_archive(&file_name, &bytes).unwrap();
        for offset in (0..bytes.len()).step_by(get_offset_step(&file_name)) {
            let mut corrupt_bytes = bytes.clone();
            corrupt_bytes[offset] ^= 1 << rng.u8(..8);
            if let Ok(actual) = expand_archive(&file_name, &corrupt_bytes) {
                let value = corrupt_bytes[offset];
                assert!(actual == expected, "{file_name} with {value:#x} at offset {offset}: {:?}", actual.keys());
            }
        }
    }
}

#[test]
fn flipped_bit_in_a_tar_header_is_an_error_or_has_no_effect() {
    let expected = generate_two_files();
    let archive = build_tar(&expected);
    for bit_index in (0..512 * 8).chain(1536 * 8..2048 * 8) {
        let mut corrupt_bytes = archive.clone();
        corrupt_bytes[bit_index / 8] ^= 1 << (bit_index % 8);
        assert!(
            expand_archive("a.tar", &corrupt_bytes).ok().is_none_or(|actual| actual == expected),
            "bit {bit_index}"
        );
    }
}
