//! Guarantee 2: a foreign object, which is one that another writer or another source wrote, is not overwritten.

use std::fs;
use std::os::unix::fs::symlink;

use super::common::{
    LARGE_MEMBER, MULTI_MEMBER_ARCHIVES, READ_PATH_ARCHIVES, SMALL_MEMBER, generate_members, has_if_match,
};
use crate::support::fixtures::{
    TarBuilder, build_tar, build_zip, compress_bzip2, compress_gzip, compress_gzip_at_level, generate_small_files,
    random_bytes,
};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, FileMap, MIB, Operation, assert_files_equal, build_file_map, match_request,
    merge_files, read_directory,
};

/// The request that makes each of the two sample members visible.
const PUBLISH_REQUESTS: [(Operation, &str); 2] =
    [(Operation::PutObject, SMALL_MEMBER), (Operation::CompleteMultipartUpload, LARGE_MEMBER)];

/// Writes `members` to the fixture's DEST by expanding another source, so that they have a stored CRC-32.
fn expand_other_source(fixture: &ExpandFixture, members: &FileMap) {
    fixture.bucket.put_object("other.tar", build_tar(members));
    let source_url = fixture.bucket.format_url("other.tar");
    fixture.bucket.build_command().args(["expand", &source_url, &fixture.dest_url()]).assert_success();
}

/// Generates `len` random bytes followed by their CRC-32. The CRC-32 of the result is the same for every `seed`.
fn generate_crc_collision(seed: u64, len: usize) -> Vec<u8> {
    let data = random_bytes(seed, len);
    [&data[..], &crc32fast::hash(&data).to_le_bytes()].concat()
}

#[test]
fn foreign_object_is_conflict_unless_overwrite_is_set() {
    for archive_name in READ_PATH_ARCHIVES {
        let members = generate_members(archive_name, 1);
        // The foreign objects have the members' sizes, so a comparison of sizes cannot detect them.
        let foreign_objects = build_file_map(
            [SMALL_MEMBER, LARGE_MEMBER].into_iter().filter_map(|key| Some((key, vec![0; members.get(key)?.len()]))),
        );
        for fixture in ExpandFixture::iter_dests(archive_name) {
            foreign_objects.iter().for_each(|(key, data)| fixture.put_foreign_object(key, data));
            fixture.upload_members(&members);
            let mut output =
                fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_stderr_contains("--overwrite");
            for key in foreign_objects.keys() {
                output = output.assert_member_failed(key);
            }
            fixture.assert_outputs(&merge_files(&members, &foreign_objects));
            assert_eq!(fixture.read_manifest(), None);
            fixture.assert_expand_succeeds(&["--overwrite"]);
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn foreign_object_with_identical_content_is_unchanged() {
    for archive_name in READ_PATH_ARCHIVES {
        let members = generate_members(archive_name, 1);
        for fixture in ExpandFixture::iter_dests(archive_name) {
            members.iter().for_each(|(key, data)| fixture.put_foreign_object(key, data));
            let events = fixture.upload_members(&members).assert_expand_succeeds(&["--json"]).find_events("member");
            assert_eq!(events.iter().filter(|event| event["outcome"] == "unchanged").count(), members.len());
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn foreign_object_with_equal_crc_and_different_content_is_conflict() {
    let [foreign_objects, members] = [1, 2].map(|seed| {
        let sizes = [(SMALL_MEMBER, 100), (LARGE_MEMBER, 9 * MIB)];
        build_file_map(sizes.map(|(key, len)| (key, generate_crc_collision(seed, len))))
    });
    assert_eq!(crc32fast::hash(&foreign_objects[LARGE_MEMBER]), crc32fast::hash(&members[LARGE_MEMBER]));
    for fixture in ExpandFixture::iter_dests("a.tar") {
        expand_other_source(&fixture, &foreign_objects);
        let output = fixture.upload_members(&members).assert_expand_fails(&[], ErrorKind::Conflict);
        output.assert_member_failed(SMALL_MEMBER).assert_member_failed(LARGE_MEMBER);
        fixture.assert_outputs(&foreign_objects);
        fixture.assert_expand_succeeds(&["--overwrite"]);
        fixture.assert_complete(&members);
    }
}

#[test]
fn foreign_object_that_is_prefix_or_extension_of_stream_is_conflict() {
    let data = random_bytes(1, 17 * MIB);
    for (foreign_data, stream_data) in [(&data[..8 * MIB], &data[..]), (&data, &data[..16 * MIB])] {
        let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
        fixture.put_foreign_object(LARGE_MEMBER, foreign_data);
        fixture.upload_source(compress_gzip_at_level(0, stream_data));
        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_stderr_contains("--overwrite");
    }
}

#[test]
fn concurrent_write_of_identical_content_is_not_conflict() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = generate_members("a.zip", 1);
    for (operation, key) in PUBLISH_REQUESTS {
        let data = members[key].clone();
        let write = Fault::from_action(move |s3| s3.put_object("bucket", &format!("out/{key}"), data.clone()));
        fixture.inject_fault(match_request(operation, key), write);
    }
    fixture.upload_members(&members).assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn foreign_object_with_identical_content_is_not_replaced_or_pruned_later() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.put_foreign_object("a", "same");
        fixture.put_foreign_object("b", "same");
        fixture.upload_source(build_zip([("a", "same"), ("b", "same")])).assert_expand_succeeds(&[]);
        fixture.upload_source(build_zip([("a", "other")])).assert_expand_fails(&["--prune"], ErrorKind::Conflict);
        fixture.upload_source(build_zip([("c", "c")])).assert_expand_succeeds(&["--prune"]);
        fixture.assert_outputs(&build_file_map([("a", "same"), ("b", "same"), ("c", "c")]));
    }
}

#[test]
fn concurrent_write_of_different_content_is_conflict() {
    for (operation, key) in PUBLISH_REQUESTS {
        let fixture = ExpandFixture::with_s3_dest("a.zip");
        let members = generate_members("a.zip", 1);
        let write = Fault::from_action(move |s3| s3.put_object("bucket", &format!("out/{key}"), "foreign"));
        fixture.inject_fault(match_request(operation, key), write);
        fixture.upload_members(&members).assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed(key);
        fixture.assert_outputs(&merge_files(&members, &build_file_map([(key, "foreign")])));
    }
}

#[test]
fn concurrent_write_during_replacement_is_conflict() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip([("a.csv", "1")])).assert_expand_succeeds(&[]);
    let replacement = match_request(Operation::PutObject, "a.csv").with_predicate(|_, request| has_if_match(request));
    fixture.inject_fault(replacement, Fault::from_action(|s3| s3.put_object("bucket", "out/a.csv", "foreign")));
    fixture.upload_source(build_zip([("a.csv", "2")]));
    fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed("a.csv");
    fixture.assert_outputs(&build_file_map([("a.csv", "foreign")]));
}

#[test]
fn every_request_that_creates_an_object_is_conditional() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    for version in 1..=2 {
        fixture.upload_members(&generate_members("a.zip", version)).assert_expand_succeeds(&[]);
    }
    for request in fixture.server().get_request_log() {
        if [Operation::PutObject, Operation::CopyObject, Operation::CompleteMultipartUpload]
            .contains(&request.operation)
        {
            let is_conditional = ["if-match", "if-none-match"].iter().any(|name| request.headers.contains_key(*name));
            assert!(is_conditional, "{request:?}");
        }
    }
}

#[test]
fn modified_member_output_is_conflict_for_same_and_new_version() {
    let old_members = generate_small_files(1, 6);
    let new_members = generate_small_files(2, 6);
    let modified_output = build_file_map([(SMALL_MEMBER, vec![b'e'; old_members[SMALL_MEMBER].len()])]);
    for archive_name in MULTI_MEMBER_ARCHIVES {
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&old_members).assert_expand_succeeds(&[]);
            fixture.put_foreign_object(SMALL_MEMBER, &modified_output[SMALL_MEMBER]);
            fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed(SMALL_MEMBER);
            fixture.assert_outputs(&merge_files(&old_members, &modified_output));

            fixture.upload_members(&new_members);
            fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed(SMALL_MEMBER);
            fixture.assert_outputs(&merge_files(&new_members, &modified_output));
        }
    }
}

#[test]
fn modified_stream_output_is_conflict_for_same_and_new_version() {
    for fixture in ExpandFixture::iter_dests("a.csv.gz") {
        fixture.upload_source(compress_gzip("first")).assert_expand_succeeds(&[]);
        fixture.put_foreign_object("a.csv", "edits");
        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed("a.csv");
        fixture.upload_source(compress_gzip("second"));
        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_member_failed("a.csv");
        fixture.assert_outputs(&build_file_map([("a.csv", "edits")]));
    }
}

#[test]
fn output_of_same_source_with_different_options_is_replaced() {
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(build_zip([("x/a", "inner"), ("x/x/a", "deeper")])).assert_expand_succeeds(&[]);
        fixture.assert_expand_succeeds(&["--strip-components", "1"]);
        fixture.assert_complete(&build_file_map([("a", "inner"), ("x/a", "deeper"), ("x/x/a", "deeper")]));
    }
}

#[test]
fn multipart_conflict_is_detected_before_upload_is_completed() {
    let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
    fixture.put_foreign_object(LARGE_MEMBER, "foreign");
    fixture.upload_members(&generate_members("large.bin.gz", 1)).assert_expand_fails(&[], ErrorKind::Conflict);
    assert_eq!(fixture.count_requests(Operation::CompleteMultipartUpload), 0);
    fixture.assert_outputs(&build_file_map([(LARGE_MEMBER, "foreign")]));
}

#[test]
fn symlinks_in_local_dest_are_not_followed() {
    let outside_directory = tempfile::tempdir().unwrap();
    fs::write(outside_directory.path().join("target"), "outside").unwrap();
    for options in [&[][..], &["--overwrite"]] {
        let fixture = ExpandFixture::with_local_dest("a.zip");
        let output_directory = fixture.output_directory().unwrap();
        fs::create_dir(&output_directory).unwrap();
        symlink(outside_directory.path(), output_directory.join("directory")).unwrap();
        symlink(outside_directory.path().join("target"), output_directory.join("file")).unwrap();
        symlink(outside_directory.path().join("absent"), output_directory.join("dangling")).unwrap();
        fixture.upload_source(build_zip([("directory/a", "a"), ("file", "b"), ("dangling", "c"), ("valid", "d")]));
        let output = fixture.build_expand_command().args(options).arg("--json").assert_exit_code(1);
        output.assert_member_failed("directory/a");
        assert_files_equal(&read_directory(&outside_directory), &build_file_map([("target", "outside")]));
        assert_eq!(fixture.read_outputs()["valid"], b"d");
    }
}

#[test]
fn symlinked_state_directory_is_not_followed() {
    let outside_directory = tempfile::tempdir().unwrap();
    let fixture = ExpandFixture::with_local_dest("a.zip");
    let output_directory = fixture.output_directory().unwrap();
    fs::create_dir(&output_directory).unwrap();
    symlink(outside_directory.path(), output_directory.join("_s3unpack")).unwrap();
    fixture.upload_source(build_zip([("a", "a")])).build_expand_command().assert_exit_code(1);
    assert_files_equal(&read_directory(&outside_directory), &FileMap::new());
}

#[test]
fn symlink_member_does_not_redirect_later_members() {
    let outside_directory = tempfile::tempdir().unwrap();
    let fixture = ExpandFixture::with_local_dest("a.tar");
    let link_target = outside_directory.path().to_str().unwrap();
    let archive = TarBuilder::default().add_symlink("link", link_target).add_file("link/a", "a").finish();
    fixture.upload_source(archive).assert_expand_succeeds(&[]);
    fixture.assert_complete(&build_file_map([("link/a", "a")]));
    assert_files_equal(&read_directory(&outside_directory), &FileMap::new());
}

#[test]
fn path_that_is_both_file_and_directory_fails_one_member_in_local_dest() {
    let fixture = ExpandFixture::with_local_dest("a.zip");
    fixture.upload_source(build_zip([("a", "file"), ("a/b", "child"), ("c", "c")]));
    fixture.build_expand_command().assert_exit_code(1);
    let outputs = fixture.read_outputs();
    assert!(outputs.len() == 2 && outputs["c"] == b"c", "{outputs:?}");
}

#[test]
fn archives_under_one_prefix_do_not_overwrite_each_other_with_overwrite() {
    let fixture = ExpandFixture::with_s3_dest("");
    fixture.bucket.put_object("in/a.csv.gz", compress_gzip("from gzip"));
    fixture.bucket.put_object("in/a.csv.bz2", compress_bzip2("from bzip2"));
    fixture.assert_expand_fails(&["--overwrite"], ErrorKind::Conflict).assert_member_failed("a.csv");
    let first_outputs = fixture.read_outputs();
    fixture.assert_expand_fails(&["--overwrite"], ErrorKind::Conflict).assert_member_failed("a.csv");
    assert_files_equal(&fixture.read_outputs(), &first_outputs);
}

#[test]
fn unreadable_foreign_object_is_compared_by_stored_crc() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let members = generate_members("a.tar", 1);
    expand_other_source(&fixture, &members);
    for key in [SMALL_MEMBER, LARGE_MEMBER] {
        let reads = match_request(Operation::GetObject, key);
        fixture.inject_persistent_fault(reads, Fault::Reject(403, "InvalidObjectState"));
    }
    let output = fixture.upload_members(&members).assert_expand_succeeds(&["--json"]);
    assert_eq!(output.find_events("summary")[0]["unchanged"], members.len());
}
