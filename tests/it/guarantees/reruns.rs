//! Guarantee 5: reruns are idempotent, and repeat no work that is already complete.

use super::common::{
    LARGE_MEMBER, MULTI_MEMBER_ARCHIVES, READ_PATH_ARCHIVES, SMALL_MEMBER, generate_members, list_written_keys,
    match_part_request,
};
use crate::support::fixtures::{build_zip, compress_gzip, generate_small_files};
use crate::support::{ExpandFixture, Fault, MIB, Operation, build_file_map, match_request};

#[test]
fn rerun_reads_under_2_mib_and_writes_nothing() {
    for archive_name in READ_PATH_ARCHIVES {
        let members = generate_members(archive_name, 1);
        for fixture in ExpandFixture::iter_simulated_dests(archive_name) {
            fixture.upload_members(&members).assert_expand_succeeds(&[]);
            let first_manifest = fixture.read_manifest();
            fixture.clear_request_log();
            fixture.assert_expand_succeeds(&[]);
            fixture.assert_complete(&members);
            assert!(fixture.count_fetched_bytes() < 2 * MIB, "fetched {} bytes", fixture.count_fetched_bytes());
            assert_eq!(list_written_keys(&fixture), [""; 0]);
            assert_eq!(fixture.read_manifest(), first_manifest);
        }
    }
}

#[test]
fn rerun_request_count_is_independent_of_foreign_objects_in_dest() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_zip((0..5).map(|index| (format!("t{index}.csv"), "x")))).assert_expand_succeeds(&[]);
    // These keys sort between the outputs, so a listing of the outputs' key range would return most of them.
    (0..20_000).for_each(|index| fixture.put_foreign_object(&format!("t{}-{index}.log", index % 5), ""));
    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    let requests = fixture.server().get_request_log();
    let response_bytes: u64 = requests.iter().map(|request| request.response_body_len).sum();
    assert!(requests.len() <= 15, "sent {} requests", requests.len());
    assert!(response_bytes < MIB as u64, "received {response_bytes} bytes");
}

#[test]
fn rerun_writes_only_missing_outputs() {
    for archive_name in MULTI_MEMBER_ARCHIVES {
        let members = generate_members(archive_name, 1);
        for fixture in ExpandFixture::iter_simulated_dests(archive_name) {
            fixture.upload_members(&members).assert_expand_succeeds(&[]);
            for key in [SMALL_MEMBER, LARGE_MEMBER] {
                fixture.delete_output(key);
                fixture.clear_request_log();
                fixture.assert_expand_succeeds(&[]);
                fixture.assert_complete(&members);
                if fixture.output_directory().is_none() {
                    assert_eq!(list_written_keys(&fixture), [key]);
                }
            }
        }
    }
}

#[test]
fn rerun_without_manifest_recognizes_outputs_by_metadata() {
    let new_members = generate_small_files(2, 6);
    for archive_name in MULTI_MEMBER_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let manifest_key = format!("_s3unpack/bucket/in/{archive_name}.manifest.jsonl");
        fixture.upload_members(&generate_small_files(1, 6)).assert_expand_succeeds(&[]);
        fixture.delete_output(&manifest_key);
        fixture.clear_request_log();
        fixture.assert_expand_succeeds(&[]);
        assert_eq!(list_written_keys(&fixture), [""; 0]);

        fixture.delete_output(&manifest_key);
        fixture.upload_members(&new_members).assert_expand_succeeds(&[]);
        fixture.assert_complete(&new_members);
    }
}

#[test]
fn rerun_without_filter_writes_only_previously_excluded_members() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = build_file_map([("a.csv", "a"), ("b.txt", "b")]);
    fixture.upload_members(&members).assert_expand_succeeds(&["--include", "*.csv"]);
    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
    assert_eq!(list_written_keys(&fixture), ["b.txt"]);
}

#[test]
fn rerun_of_prefix_expands_only_new_and_changed_objects() {
    let fixture = ExpandFixture::with_s3_dest("");
    for key in ["in/a.gz", "in/b.gz"] {
        fixture.bucket.put_object(key, compress_gzip("old"));
    }
    fixture.assert_expand_succeeds(&[]);
    for key in ["in/b.gz", "in/c.gz"] {
        fixture.bucket.put_object(key, compress_gzip("new"));
    }
    fixture.clear_request_log();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&build_file_map([("a", "old"), ("b", "new"), ("c", "new")]));
    assert_eq!(list_written_keys(&fixture), ["b", "c"]);
}

#[test]
fn two_concurrent_runs_both_succeed() {
    for archive_name in READ_PATH_ARCHIVES {
        let members = generate_members(archive_name, 1);
        for fixture in ExpandFixture::iter_dests(archive_name) {
            fixture.upload_members(&members);
            for process in [fixture.build_expand_command().spawn(), fixture.build_expand_command().spawn()] {
                process.wait().assert_exit_code(0);
            }
            fixture.assert_complete(&members);
        }
    }
}

#[test]
fn second_run_during_multipart_upload_of_first_lets_both_succeed() {
    for archive_name in READ_PATH_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let members = generate_members(archive_name, 1);
        let blocked_part = fixture.inject_fault(match_part_request().with_first_match(2), Fault::BlockRequest);
        let mut first_process = fixture.upload_members(&members).build_expand_command().spawn();
        first_process.wait_for_fault(&blocked_part);

        // The second run either writes the large member, or polls the checkpoint while the first run has the lease.
        let checkpoint_reads = match_request(Operation::GetObject, ".checkpoint");
        let checkpoint_reads = fixture.inject_persistent_fault(checkpoint_reads, Fault::from_action(|_| ()));
        let second_process = fixture.build_expand_command().spawn();
        let large_key = format!("out/{LARGE_MEMBER}");
        first_process
            .wait_until(|| checkpoint_reads.hit_count() > 2 || fixture.bucket.list_keys("out/").contains(&large_key));

        blocked_part.release_requests();
        first_process.wait().assert_exit_code(0);
        second_process.wait().assert_exit_code(0);
        fixture.assert_complete(&members);
    }
}
