//! Tests of `--shard`: all shards together produce the same outputs and manifest as an unsharded run.

use crate::support::fixtures::{
    build_stored_zip, build_tar, build_zip, generate_csv, generate_small_files, random_bytes,
};
use crate::support::{ExpandFixture, Operation, TestCommand, build_file_map};

const SHARD_COUNT: usize = 4;

fn build_shard_command(fixture: &ExpandFixture, shard_index: usize) -> TestCommand {
    fixture.build_expand_command().args(["--shard", &format!("{shard_index}/{SHARD_COUNT}")])
}

/// Runs every shard in sequence with `options`, and asserts that each succeeds.
#[track_caller]
fn run_all_shards(fixture: &ExpandFixture, options: &[&str]) {
    for shard_index in 0..SHARD_COUNT {
        build_shard_command(fixture, shard_index).args(options).assert_success();
    }
}

#[test]
fn zip_shards_read_disjoint_ranges_and_last_shard_writes_manifest() {
    let members =
        build_file_map((0..200).map(|index| (format!("d{}/{index}.bin", index % 7), random_bytes(index, 150_000))));
    let archive = build_stored_zip(&members);
    for fixture in ExpandFixture::iter_simulated_dests("a.zip") {
        fixture.upload_source(&archive);
        for shard_index in [2, 0, 3, 1] {
            fixture.assert_incomplete(&members);
            build_shard_command(&fixture, shard_index).assert_success();
        }
        fixture.assert_complete(&members);
        assert!(fixture.read_manifest().is_some_and(|manifest| members.keys().all(|key| manifest.contains(key))));
        let fetched_bytes = fixture.count_fetched_bytes();
        assert!(fetched_bytes <= archive.len() * 12 / 10, "fetched {fetched_bytes} of {} bytes", archive.len());
    }
}

#[test]
fn concurrent_shards_number_duplicates_like_unsharded_run() {
    let archive = build_zip((0..40).map(|index| (format!("{}.csv", index % 15), generate_csv(index % 30, 2000))));
    let unsharded_fixture = ExpandFixture::with_s3_dest("a.zip");
    unsharded_fixture.upload_source(&archive).assert_expand_succeeds(&[]);
    for fixture in ExpandFixture::iter_dests("a.zip") {
        fixture.upload_source(&archive);
        for process in [0, 1, 2, 3].map(|shard_index| build_shard_command(&fixture, shard_index).spawn()) {
            process.wait().assert_exit_code(0);
        }
        fixture.assert_outputs(&unsharded_fixture.read_outputs());
        assert!(fixture.read_manifest().is_some());
    }
}

#[test]
fn shards_of_different_source_versions_write_no_manifest() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_members(&generate_small_files(1, 20));
    build_shard_command(&fixture, 0).assert_success();
    let new_members = generate_small_files(2, 20);
    fixture.upload_members(&new_members);
    for shard_index in 1..SHARD_COUNT {
        build_shard_command(&fixture, shard_index).assert_success();
    }
    assert_eq!(fixture.read_manifest(), None);

    build_shard_command(&fixture, 0).assert_success();
    fixture.assert_complete(&new_members);
    assert!(fixture.read_manifest().is_some());
}

#[test]
fn prefix_shards_read_each_object_once() {
    let fixture = ExpandFixture::with_s3_dest("");
    for index in 0..12 {
        fixture.bucket.put_object(&format!("in/{index}.tar"), build_tar([("x", index.to_string())]));
    }
    run_all_shards(&fixture, &[]);
    fixture.assert_complete(&build_file_map((0..12).map(|index| (format!("{index}/x"), index.to_string()))));
    let mut source_reads = fixture.server().get_request_log();
    source_reads.retain(|request| request.operation == Operation::GetObject && request.key.starts_with("in/"));
    assert_eq!(source_reads.len(), 12);
}

#[test]
fn tar_shards_together_write_every_member() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let members = generate_small_files(1, 9);
    run_all_shards(fixture.upload_members(&members), &[]);
    fixture.assert_complete(&members);
}

#[test]
fn shards_prune_stale_outputs_and_restore_missing_outputs() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    run_all_shards(fixture.upload_members(&generate_small_files(1, 20)), &["--prune"]);
    let new_members = generate_small_files(2, 9);
    run_all_shards(fixture.upload_members(&new_members), &["--prune"]);
    fixture.assert_complete(&new_members);

    new_members.keys().step_by(2).for_each(|key| fixture.delete_output(key));
    run_all_shards(&fixture, &["--prune"]);
    fixture.assert_complete(&new_members);
}

#[test]
fn key_collision_between_shards_fails_and_prevents_manifest() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    // Without their first segment, the first member, `0/0`, and the last, `7/0`, have the same key.
    let members = (0..8).map(|index| (format!("{index}/{}", index % 7), random_bytes(index, 100_000)));
    fixture.upload_source(build_stored_zip(members));
    let run_shard = |shard_index| build_shard_command(&fixture, shard_index).args(["--strip-components", "1"]).run();
    let exit_codes = [0, 1, 2, 3].map(|shard_index| run_shard(shard_index).exit_code);
    assert!(exit_codes.contains(&1), "{exit_codes:?}");
    assert_eq!(fixture.read_manifest(), None);
}
