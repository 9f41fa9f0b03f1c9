//! The behaviour that the walker adds to every format: duplicate names, inner archives, limits and stored types.

use s3unpack_archive::ArchiveError::*;
use s3unpack_archive::format::{MemberKind, SpecialFileKind, is_metadata_only_kind};
use s3unpack_archive::walker::{Cursor, is_member_scoped};
use s3unpack_core::{Error, ErrorKind};

use crate::support::assertions::{assert_archive_error, assert_files_equal, expand_archive, expand_with_options};
use crate::support::data::{build_file_map, compress_gzip, generate_csv, generate_two_files};
use crate::support::harness::{BoundedResources, WalkOptions, walk_archive};
use crate::support::sevenz_builder::{COPY, build_7z};
use crate::support::tar_builder::{END_MARKER, build_file_entry, build_long_name_entry, build_tar};
use crate::support::zip_builder::{EntrySpec, build_zip};

fn build_stored_zip(files: impl IntoIterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>) -> Vec<u8> {
    build_zip(
        &files.into_iter().map(|(name, content)| EntrySpec::new_stored(name, content.as_ref())).collect::<Vec<_>>(),
    )
}

fn create_nested_options(max_depth: u8) -> WalkOptions {
    WalkOptions { max_depth, ..WalkOptions::default() }
}

#[test]
fn container_info_describes_each_format() {
    let files = generate_two_files();
    let cases = [
        (build_stored_zip(&files), "zip", [false, false, false, true]),
        (build_7z(&files, COPY, 2), "7z", [false, false, false, true]),
        (build_tar(&files), "tar", [false, false, true, false]),
        (compress_gzip(&build_tar(&files)), "tar.gz", [false, true, true, false]),
        (compress_gzip(b"text"), "gz", [true, false, false, false]),
    ];
    for (archive, expected_label, expected_flags) in cases {
        let info = walk_archive("export", &archive, &WalkOptions::default()).unwrap().container.unwrap();
        assert_eq!(info.label, expected_label);
        let flags = [info.is_single_member, info.is_verified_at_end, info.allows_duplicate_names, info.has_directory];
        assert_eq!(flags, expected_flags, "{expected_label}");
    }
}

#[test]
fn duplicate_name_is_omitted_if_equal_and_gets_an_unused_number_if_not() {
    let files = [("a.csv", "1"), ("./a.csv", "1"), ("a.csv", "2"), ("a~2.csv", "3"), ("a.csv", "2"), ("a.csv", "44")];
    let expected = build_file_map([("a.csv", "1"), ("a~3.csv", "2"), ("a~2.csv", "3"), ("a~4.csv", "44")]);
    for archive in [build_stored_zip(files), build_7z(files, COPY, 2)] {
        for worker_count in [0, 2] {
            let options = WalkOptions { worker_count, ..WalkOptions::default() };
            assert_files_equal(expand_with_options("export", &archive, &options), &expected);
            let members = walk_archive("export", &archive, &options).unwrap().members;
            let duplicates = members.iter().filter(|member| member.kind == SpecialFileKind::Duplicate.into());
            assert_eq!(duplicates.map(|member| member.index).collect::<Vec<_>>(), [1, 4]);
        }
    }
}

#[test]
fn inner_archives_are_opened_up_to_the_maximum_depth() {
    let gzip = compress_gzip(b"gzip content");
    let inner_zip = build_stored_zip([("b.csv.gz", &gzip[..]), ("c.csv", b"zip content")]);
    let inner_7z = build_7z([("e.csv", "7z content")], COPY, 1);
    let archive = build_tar([("d/a.zip", &inner_zip), ("f.7z", &inner_7z), ("book.xlsx", &inner_zip)]);
    let mut expected = build_file_map([
        ("d/a/b.csv.gz", &gzip[..]),
        ("d/a/c.csv", b"zip content"),
        ("f/e.csv", b"7z content"),
        ("book.xlsx", &inner_zip),
    ]);
    assert_files_equal(expand_with_options("a.tar", &archive, &create_nested_options(1)), &expected);

    expected.remove("d/a/b.csv.gz");
    expected.insert("d/a/b.csv".into(), b"gzip content".into());
    assert_files_equal(expand_with_options("a.tar", &archive, &create_nested_options(2)), &expected);
    let members = walk_archive("a.tar", &archive, &create_nested_options(2)).unwrap().members;
    assert_eq!(members[0].lineage.as_deref(), Some("d/a.zip\0b.csv.gz\0b.csv"));
}

#[test]
fn corrupt_inner_archive_fails_only_its_member() {
    let inner_zip = build_stored_zip(generate_two_files());
    let archive = build_tar([("a.zip", &inner_zip[..100]), ("b.csv", b"1")]);
    let members = walk_archive("a.tar", &archive, &create_nested_options(1)).unwrap().members;
    assert_archive_error!(members[0].data.clone(), ZipTruncated { size: 100 });
    assert_eq!(members[1].data, Ok(b"1".to_vec()));
}

#[test]
fn zip_without_random_access_is_buffered_within_the_memory_budget() {
    let files = build_file_map([("a.csv", vec![b'1'; 5 << 20])]);
    let archive = build_stored_zip(&files);
    let mut options = WalkOptions { has_random_access: false, ..WalkOptions::default() };
    assert_files_equal(expand_with_options("a.zip", &archive, &options), &files);
    options.resources = BoundedResources::new(5 << 20);
    assert_eq!(expand_with_options("a.zip", &archive, &options).map(drop).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn output_and_member_limits_include_inner_archives() {
    let inner_archive = compress_gzip(&build_tar([("a", [0; 20_000]), ("b", [0; 20_000])]));
    let archive = build_stored_zip([("inner.tgz", inner_archive)]);
    let mut options = WalkOptions::with_config(|config| config.max_output = Some(30_000));
    assert!(expand_with_options("a.zip", &archive, &options).is_ok());
    options.max_depth = 1;
    assert_archive_error!(expand_with_options("a.zip", &archive, &options), OutputTooLarge { limit: 30_000, .. });

    let mut options = create_nested_options(1);
    options.config.max_members = 2;
    assert_archive_error!(walk_archive("a.zip", &archive, &options), TooManyMembers { limit: 2, .. });
}

#[test]
fn parallel_walk_yields_the_same_members() {
    let files = build_file_map((0..2000).map(|index| (format!("{index}.csv"), generate_csv(index, 300))));
    let options = WalkOptions { worker_count: 3, ..WalkOptions::default() };
    assert_files_equal(expand_with_options("a.zip", &build_stored_zip(&files), &options), &files);
    assert_files_equal(expand_with_options("a.7z", &build_7z(&files, COPY, 1), &options), &files);
}

#[test]
fn long_names_are_truncated_in_warnings_and_errors() {
    let inner_zip = build_stored_zip([(vec![0x81; 60_000], "")]);
    let long_name = build_long_name_entry(b'L', "x".repeat(100_000).as_bytes());
    let archive = [&long_name, &build_file_entry("x", &inner_zip), END_MARKER].concat();
    let warnings = walk_archive("a.tar", &archive, &create_nested_options(1)).unwrap().warnings;
    assert!(matches!(&warnings[..], [warning] if warning.len() < 1000 && warning.contains("--name-encoding")));

    let error = assert_archive_error!(expand_archive("a.tar", &archive[..archive.len() - 5000]), TarTruncated { .. });
    assert!(error.to_string().len() < 1000);
}

#[test]
fn internal_and_retryable_errors_are_not_member_scoped() {
    let is_scoped = |kind| is_member_scoped(&Error::new(kind, "message"));
    assert!([ErrorKind::Corrupt, ErrorKind::Password, ErrorKind::InvalidRequest].into_iter().all(is_scoped));
    assert!(![ErrorKind::Internal, ErrorKind::Transient, ErrorKind::Stopped].into_iter().any(is_scoped));
}

#[test]
fn special_kinds_keep_their_stored_names() {
    let cases = [
        (SpecialFileKind::Symlink, "symlink", true),
        (SpecialFileKind::Device, "device", true),
        (SpecialFileKind::NamedPipe, "named pipe", true),
        (SpecialFileKind::ResourceFork, "macOS resource fork", true),
        (SpecialFileKind::ExtendedMetadata, "extended metadata", false),
        (SpecialFileKind::DeletionMark, "deletion mark", true),
        (SpecialFileKind::Duplicate, "duplicate", true),
    ];
    for (kind, name, is_metadata_only) in cases {
        assert_eq!(kind.as_str(), name);
        assert_eq!(serde_json::to_value(MemberKind::from(kind)).unwrap(), serde_json::json!({"other": {"what": name}}));
        assert_eq!(is_metadata_only_kind(name), is_metadata_only, "{name}");
    }
    assert!(!is_metadata_only_kind("not a table"));
}

#[test]
fn cursor_keeps_its_stored_layout() {
    let stored_cursor = serde_json::json!({
        "index": 3,
        "entry": {
            "name": "a",
            "kind": {"hard_link": {"target": "b"}},
            "size": 7000,
            "data": {"start": 512, "end": 1024},
            "sparse": [{"start": 0, "end": 512, "stored_at": 0}],
        },
        "offset": 100,
        "point": {"input": 10, "output": 20, "state": "AQI="},
    });
    let cursor: Cursor = serde_json::from_value(stored_cursor.clone()).unwrap();
    assert_eq!(serde_json::to_value(&cursor).unwrap(), stored_cursor);
    assert_eq!(cursor.point.unwrap().to_resume_point().unwrap().state, [1, 2]);
}
