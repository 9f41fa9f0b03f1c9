//! Manifests, checkpoints and metadata that an earlier release wrote are still recognized.
//!
//! The `recordings` module describes how the inputs of these tests are stored.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{XattrFlags, fsetxattr, getxattr};

use super::common::{
    LARGE_MEMBER, generate_compressible_member, generate_numbered_members, list_part_numbers, list_written_keys,
    stop_after_three_parts,
};
use super::recordings::{load_recordings, restore_fixtures};
use crate::support::fixtures::{build_tar, build_zip, compress_bzip2, compress_gzip_at_level};
use crate::support::{ExpandFixture, FileMap, build_file_map, merge_files};

const XATTR_NAME: &str = "user.s3unpack";

#[test]
fn released_manifest_and_metadata_allow_rerun_replace_and_prune() {
    let scenario = |fixture: &ExpandFixture| {
        fixture.upload_source(build_zip(generate_numbered_members(3))).assert_expand_succeeds(&[]);
    };
    for fixture in restore_fixtures("finished", "a.zip", scenario) {
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_no_write_requests();

        // Replacing `d/0000.csv` depends on its metadata, and pruning the other outputs depends on the manifest.
        let new_members = build_file_map([("d/0000.csv", "newer")]);
        fixture.upload_members(&new_members).assert_expand_succeeds(&["--prune"]);
        fixture.assert_complete(&new_members);
    }
}

#[test]
fn released_shard_report_is_merged_into_manifest() {
    let members = generate_numbered_members(8);
    let scenario = |fixture: &ExpandFixture| {
        fixture.upload_source(build_zip(&members)).assert_expand_succeeds(&["--shard", "0/2"]);
    };
    for fixture in restore_fixtures("one-shard-of-two", "a.zip", scenario) {
        fixture.assert_expand_succeeds(&["--shard", "1/2"]);
        fixture.assert_complete(&members);
        assert_eq!(fixture.read_manifest().unwrap().lines().count(), 1 + members.len());
    }
}

/// Asserts that a run that was recorded after three parts of the large member resumes within that member.
#[track_caller]
fn assert_recording_resumes(
    recording_name: &str,
    source_name: &str,
    members: &FileMap,
    build_archive: impl FnOnce() -> Vec<u8>,
) {
    let scenario = |fixture: &ExpandFixture| stop_after_three_parts(fixture.upload_source(build_archive()), members);
    for fixture in restore_fixtures(recording_name, source_name, scenario) {
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(members);
        assert_eq!(list_written_keys(&fixture), [LARGE_MEMBER]);
        assert!(!list_part_numbers(&fixture).contains(&1), "the rerun uploaded part 1 again");
    }
}

#[test]
fn released_checkpoint_with_journal_resumes_within_compressed_tar() {
    let members = merge_files(&generate_numbered_members(1600), &generate_compressible_member());
    assert_recording_resumes("stopped-tar-gz", "a.tar.gz", &members, || compress_gzip_at_level(6, build_tar(&members)));
}

#[test]
fn released_checkpoint_resumes_within_zip_member() {
    let members = merge_files(&generate_numbered_members(2), &generate_compressible_member());
    assert_recording_resumes("stopped-zip", "a.zip", &members, || build_zip(&members));
}

#[test]
fn released_checkpoint_resumes_within_bzip2_stream() {
    let members = generate_compressible_member();
    assert_recording_resumes("stopped-bz2", "large.bin.bz2", &members, || compress_bzip2(&members[LARGE_MEMBER]));
}

#[test]
fn released_xattr_allows_replacing_local_file() {
    let record = || {
        let fixture = ExpandFixture::with_local_dest("a.zip");
        fixture.upload_source(build_zip([("a", "old")])).assert_expand_succeeds(&[]);
        let path = fixture.output_directory().unwrap().join("a");
        let mut xattr_buffer = [0; 4096];
        let xattr_len = getxattr(&path, XATTR_NAME, &mut xattr_buffer).unwrap();
        let mtime = path.metadata().unwrap().modified().unwrap().duration_since(UNIX_EPOCH).unwrap();
        serde_json::to_vec(&(mtime, str::from_utf8(&xattr_buffer[..xattr_len]).unwrap())).unwrap()
    };
    for recording in load_recordings("attribute.json", record) {
        let (mtime, xattr_value): (Duration, String) = serde_json::from_slice(&recording).unwrap();
        let fixture = ExpandFixture::with_local_dest("a.zip");
        fixture.put_foreign_object("a", "old");
        let file = File::options().write(true).open(fixture.output_directory().unwrap().join("a")).unwrap();
        file.set_modified(UNIX_EPOCH + mtime).unwrap();
        fsetxattr(&file, XATTR_NAME, xattr_value.as_bytes(), XattrFlags::empty()).unwrap();

        fixture.upload_source(build_zip([("a", "newer")])).assert_expand_succeeds(&[]);
        fixture.assert_complete(&build_file_map([("a", "newer")]));
    }
}
