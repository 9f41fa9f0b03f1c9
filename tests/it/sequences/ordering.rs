//! Writes to one key whose order matters. Equal bytes have equal ETags, so `If-Match` alone cannot order them.

use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use super::harness::{build_event_command, build_numbered_csv, match_puts, observe_requests};
use crate::support::fixtures::{
    TarBuilder, build_tar, build_zip, compress_gzip, compress_gzip_at_level, corrupt_gzip_crc,
};
use crate::support::{ErrorKind, ExpandFixture, Fault, FaultHandle, MIB, Operation, RequestMatcher, build_file_map};

fn match_put_with_body(body: &'static str) -> RequestMatcher {
    match_puts("out/").with_predicate(move |_, request| request.get_body_text() == body)
}

/// Counts the repeated reads of the checkpoint, by which a run waits for another run's lease.
fn observe_lease_polls(fixture: &ExpandFixture) -> FaultHandle {
    let checkpoint_reads = RequestMatcher::from_operation(Operation::GetObject).with_key(".checkpoint");
    observe_requests(fixture.server(), checkpoint_reads.with_first_match(2))
}

#[test]
fn last_member_of_a_repeated_name_is_kept_if_it_equals_the_previous_version() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    fixture.upload_source(build_tar([("x.txt", "last")])).build_expand_command().assert_success();
    fixture.upload_source(build_tar([("x.txt", "first"), ("x.txt", "last"), ("y.txt", "new")]));
    // Allows the two writes to be reordered. If the engine serializes them, the second is sent only after the timeout.
    let second_write = observe_requests(fixture.server(), match_put_with_body("last"));
    let delay_first_write = Fault::from_action(move |_| {
        second_write.wait_for_hits_with_timeout(1, Duration::from_millis(500));
        std::thread::sleep(Duration::from_millis(20));
    });
    fixture.server().inject_fault(match_put_with_body("first"), delay_first_write);
    fixture.build_expand_command().assert_success();
    fixture.assert_complete(&build_file_map([("x.txt", "last"), ("y.txt", "new")]));
}

#[test]
fn delayed_write_does_not_undo_a_concurrent_run_after_a_revert() {
    let fixture = ExpandFixture::with_s3_dest("x.txt.gz");
    fixture.upload_source(compress_gzip("good")).build_expand_command().assert_success();
    let delayed_write = fixture.block_requests(match_put_with_body("mistake"));
    let mut slow_process = fixture.upload_source(compress_gzip("mistake")).build_expand_command().spawn();
    slow_process.wait_for_fault(&delayed_write);

    // The third version has other bytes than the first, but the same output.
    fixture.upload_source(compress_gzip_at_level(0, "good"));
    let lease_polls = observe_lease_polls(&fixture);
    let mut process = fixture.build_expand_command().spawn();
    process.wait_for_fault_or_exit(&lease_polls);
    delayed_write.release_requests();
    process.wait().assert_exit_code(0);
    slow_process.wait();
    fixture.assert_complete(&build_file_map([("x.txt", "good")]));
}

#[test]
fn run_whose_source_is_replaced_during_an_overwrite_repairs_dest_and_fails() {
    let fixture = ExpandFixture::with_s3_dest("x.txt.gz");
    fixture.upload_source(compress_gzip("first")).build_expand_command().assert_success();
    fixture.upload_source(compress_gzip("second"));
    fixture.server().inject_fault(match_put_with_body("second"), fixture.build_reupload_fault(compress_gzip("third")));
    fixture.build_expand_command().assert_failure(ErrorKind::SourceChanged);
    fixture.assert_complete(&build_file_map([("x.txt", "third")]));
}

#[test]
fn request_count_is_linear_in_the_repetitions_of_a_name() {
    const MEMBER_COUNT: usize = 100;
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    fixture.upload_source(build_tar((1..=MEMBER_COUNT).map(|number| ("x.txt", number.to_string()))));
    fixture.build_expand_command().assert_success();
    fixture.assert_complete(&build_file_map([("x.txt", MEMBER_COUNT.to_string())]));
    let request_count = fixture.server().get_request_log().len();
    assert!(request_count <= 3 * MEMBER_COUNT + 20, "{request_count} requests for {MEMBER_COUNT} members");
}

#[test]
fn chain_of_hard_links_is_resolved_in_one_more_pass() {
    const LINK_COUNT: usize = 8;
    // The padding precedes the target and does not fit in the first read, so every pass fetches it.
    let builder = TarBuilder::default().add_file("padding", vec![0; 9 * MIB]).add_file("link0", "content");
    let add_link =
        |builder: TarBuilder, index| builder.add_hard_link(&format!("link{}", index + 1), &format!("link{index}"));
    let archive = compress_gzip_at_level(0, (0..LINK_COUNT).fold(builder, add_link).finish());
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture
        .upload_source(&archive)
        .build_expand_command()
        .args(["--exclude", "padding", "--memory", "64MiB"])
        .assert_success();
    fixture.assert_complete(&build_file_map((0..=LINK_COUNT).map(|index| (format!("link{index}"), "content"))));
    let fetched_len = fixture.count_fetched_bytes();
    assert!(fetched_len <= 2 * archive.len(), "fetched {fetched_len} bytes of an archive of {}", archive.len());
}

#[test]
fn split_files_of_a_hard_link_replace_those_of_the_previous_version() {
    let fixture = ExpandFixture::with_s3_dest("a.tar");
    let build_command = || fixture.build_expand_command().args(["--split-size", "30"]);
    fixture.upload_source(build_tar([("link.csv", build_numbered_csv('a', 2))]));
    build_command().assert_success();
    let csv = build_numbered_csv('b', 2);
    fixture.upload_source(TarBuilder::default().add_file("x.csv", &csv).add_hard_link("link.csv", "x.csv").finish());
    build_command().assert_success();
    fixture.assert_complete(&build_file_map([("link-00001.csv", &csv), ("x-00001.csv", &csv)]));
}

#[test]
fn delayed_manifest_does_not_list_replaced_outputs() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let original_archive = build_zip([("x.txt", "original")]);
    let delayed_manifest = fixture.block_requests(match_puts(".manifest.jsonl"));
    let mut slow_process = build_event_command(fixture.upload_source(&original_archive)).spawn();
    slow_process.wait_for_fault(&delayed_manifest);

    // The run for this version replaces `x.txt`, and then fails on `y.txt`.
    fixture.upload_source(build_zip([("x.txt", "mistake"), ("y.txt", "y")]));
    fixture.put_foreign_object("a/y.txt", "foreign");
    let lease_polls = observe_lease_polls(&fixture);
    let mut process = build_event_command(&fixture).spawn();
    process.wait_for_fault_or_exit(&lease_polls);
    delayed_manifest.release_requests();
    slow_process.wait();
    process.wait().assert_exit_code(1);

    build_event_command(fixture.upload_source(&original_archive)).assert_success();
    fixture.assert_complete(&build_file_map([("a/x.txt", "original"), ("a/y.txt", "foreign")]));
}

#[test]
fn run_that_lost_its_lease_writes_no_manifest_for_outputs_that_were_rolled_back() {
    assert_no_manifest_lists_deleted_outputs("y.txt");
}

#[test]
fn run_that_lost_its_lease_during_the_manifest_put_deletes_that_manifest() {
    assert_no_manifest_lists_deleted_outputs(".manifest.jsonl");
}

/// Suspends a run during its PUT of `delayed_key`, until another run has rolled its outputs back.
fn assert_no_manifest_lists_deleted_outputs(delayed_key: &str) {
    let fixture = ExpandFixture::with_s3_dest("a.tar.gz");
    fixture.upload_source(compress_gzip(build_tar([("x.txt", "x"), ("y.txt", "y")])));
    let delayed_write = fixture.block_requests(match_puts(delayed_key));
    let mut slow_process = build_event_command(&fixture).arg("--prune").spawn();
    slow_process.wait_until(|| delayed_write.hit_count() > 0 && fixture.read_outputs().contains_key("a/x.txt"));

    slow_process.send_signal(Signal::STOP);
    fixture.bucket.delete_object("in/a.tar.gz");
    let expired_time = SystemTime::now() - Duration::from_secs(3600);
    fixture.server().set_last_modified("bucket", "out/_s3unpack/bucket/in/a.tar.gz.checkpoint", expired_time);
    build_event_command(&fixture).assert_success();
    assert!(fixture.read_outputs().is_empty());
    delayed_write.release_requests();
    slow_process.send_signal(Signal::CONT);
    slow_process.wait();
    assert!(fixture.read_manifest().is_none());
}

#[test]
fn adopted_object_is_written_again_if_a_concurrent_rollback_deletes_it() {
    let fixture = ExpandFixture::with_s3_dest("corrupt.tar.gz");
    fixture.upload_source(corrupt_gzip_crc(compress_gzip(build_tar([("shared.txt", "text")]))));
    fixture.bucket.put_object("in/valid.zip", build_zip([("shared.txt", "text")]));
    let deletion_matcher = RequestMatcher::from_operation(Operation::DeleteObject).with_key("shared.txt");
    let delayed_deletion = fixture.block_requests(deletion_matcher);
    let mut corrupt_process = fixture.build_expand_command().spawn();
    corrupt_process.wait_for_fault(&delayed_deletion);

    let checkpoint_matcher = RequestMatcher::match_any().with_key("corrupt.tar.gz.checkpoint");
    let checkpoint_reads = observe_requests(fixture.server(), checkpoint_matcher);
    let mut valid_process = fixture.bucket.build_expand_command("in/valid.zip", "out/").spawn();
    valid_process.wait_for_fault_or_exit(&checkpoint_reads);
    delayed_deletion.release_requests();
    corrupt_process.wait().assert_exit_code(1);
    valid_process.wait().assert_exit_code(0);
    fixture.assert_outputs(&build_file_map([("shared.txt", "text")]));
}
