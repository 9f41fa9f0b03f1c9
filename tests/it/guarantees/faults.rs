//! Recovery from S3's failure modes. A transient fault must not change the result, and a permanent one is reported.

use super::common::{SMALL_MEMBER, generate_members, has_if_match, match_part_request};
use crate::support::fixtures::{compress_gzip, generate_small_files};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, MIB, Operation, RequestMatcher, Response, build_file_map, match_request,
};

/// Archives whose large member is decoded and sent with UploadPart.
const DECODED_ARCHIVES: [&str; 3] = ["a.zip", "a.tar.gz", "large.bin.gz"];
/// Archives whose large member is copied with UploadPartCopy.
const COPIED_ARCHIVES: [&str; 2] = ["stored.zip", "a.tar"];

/// Asserts that each of `archive_names` triggers the fault, and expands with the same result as without it.
#[track_caller]
fn assert_recovers(
    archive_names: &[&str],
    build_matcher: impl Fn() -> RequestMatcher,
    build_fault: impl Fn() -> Fault,
) {
    for archive_name in archive_names {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let members = generate_members(archive_name, 1);
        let fault = fixture.inject_fault(build_matcher(), build_fault());
        let output = fixture.upload_members(&members).assert_expand_succeeds(&["--json"]);
        assert!(fault.hit_count() > 0, "no request for {archive_name} triggered the fault");
        fixture.assert_complete(&members);
        assert_eq!(output.find_events("member").len(), members.len(), "{archive_name}");
        assert_eq!(fixture.read_manifest().is_some(), members.len() > 1, "{archive_name}");
    }
}

#[test]
fn truncated_response_body_is_resumed() {
    let build_matcher = || match_request(Operation::GetObject, "in/").with_match_limit(5);
    assert_recovers(&DECODED_ARCHIVES, build_matcher, || Fault::TruncateBody(1000));
}

#[test]
fn truncated_bodies_are_resumed_without_limit_while_reads_make_progress() {
    let build_matcher = || match_request(Operation::GetObject, "in/").without_match_limit();
    assert_recovers(&["large.bin.gz"], build_matcher, || Fault::TruncateBody(MIB as u64 / 4));
}

#[test]
fn server_error_or_dropped_response_is_retried_for_each_operation() {
    use Operation::*;
    for build_fault in [|| Fault::INTERNAL_ERROR, || Fault::DropResponse] {
        for operation in [GetObject, HeadObject, CreateMultipartUpload, UploadPart, CompleteMultipartUpload] {
            assert_recovers(&["a.tar.gz"], || RequestMatcher::from_operation(operation), build_fault);
        }
        assert_recovers(&["stored.zip"], || RequestMatcher::from_operation(UploadPartCopy), build_fault);
    }
}

#[test]
fn dropped_response_to_member_or_manifest_write_is_retried() {
    for key in [SMALL_MEMBER, ".manifest"] {
        assert_recovers(&["a.zip", "a.tar.gz"], || match_request(Operation::PutObject, key), || Fault::DropResponse);
    }
}

#[test]
fn dropped_response_to_checkpoint_write_or_delete_is_retried() {
    for operation in [Operation::PutObject, Operation::DeleteObject] {
        assert_recovers(&DECODED_ARCHIVES, || match_request(operation, ".checkpoint"), || Fault::DropResponse);
    }
}

#[test]
fn dropped_responses_during_replace_prune_and_delete_source_are_retried() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_members(&generate_small_files(1, 9)).assert_expand_succeeds(&[]);
    let replacement =
        match_request(Operation::PutObject, SMALL_MEMBER).with_predicate(|_, request| has_if_match(request));
    fixture.inject_fault(replacement, Fault::DropResponse);
    for key_suffix in [".manifest.jsonl", "f008.csv", "in/a.zip"] {
        let deletion = RequestMatcher::from_operation(Operation::DeleteObject)
            .with_predicate(move |_, request| request.key.ends_with(key_suffix));
        fixture.inject_fault(deletion, Fault::DropResponse);
    }
    let new_members = generate_small_files(2, 6);
    fixture.upload_members(&new_members).assert_expand_succeeds(&["--prune", "--delete-source"]);
    fixture.assert_complete(&new_members);
    assert!(!fixture.has_source());
}

#[test]
fn status_409_on_put_object_is_retried() {
    let build_matcher = || RequestMatcher::from_operation(Operation::PutObject).with_match_limit(20);
    assert_recovers(&["a.zip"], build_matcher, || Fault::CONFLICT);
}

#[test]
fn status_409_on_complete_multipart_upload_restarts_upload() {
    // S3 discards the upload when it returns this error.
    let build_fault = || {
        Fault::from_handler(|s3, _| {
            s3.abort_all_uploads();
            Response::from_error_code(409, "ConditionalRequestConflict")
        })
    };
    let build_matcher = || RequestMatcher::from_operation(Operation::CompleteMultipartUpload);
    assert_recovers(&[&DECODED_ARCHIVES[..], &COPIED_ARCHIVES].concat(), build_matcher, build_fault);
}

#[test]
fn error_document_with_status_200_is_retried() {
    let match_twice = |operation| RequestMatcher::from_operation(operation).with_match_limit(2);
    assert_recovers(&["large.bin.gz"], || match_twice(Operation::CompleteMultipartUpload), || Fault::ERROR_IN_200);
    assert_recovers(&COPIED_ARCHIVES, || match_twice(Operation::UploadPartCopy), || Fault::ERROR_IN_200);
}

#[test]
fn upload_aborted_by_lifecycle_rule_during_run_is_restarted() {
    let build_fault = || Fault::from_action(|s3| s3.abort_all_uploads());
    assert_recovers(&[&DECODED_ARCHIVES[..], &COPIED_ARCHIVES].concat(), match_part_request, build_fault);
}

#[test]
fn denied_upload_part_copy_falls_back_to_upload_part() {
    let build_matcher = || RequestMatcher::from_operation(Operation::UploadPartCopy).without_match_limit();
    assert_recovers(&COPIED_ARCHIVES, build_matcher, || Fault::ACCESS_DENIED);
}

#[test]
fn expired_static_credentials_fail_run_and_rerun_completes() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = generate_members("a.zip", 1);
    let expire_credentials = Fault::from_action(|s3| {
        s3.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::Reject(400, "ExpiredToken"));
    });
    fixture.inject_fault(RequestMatcher::from_operation(Operation::CreateMultipartUpload), expire_credentials);
    let output = fixture.upload_members(&members).assert_expand_fails(&[], ErrorKind::Denied);
    let hint = &output.find_events("archive")[0]["error"]["hint"];
    assert!(hint.is_string(), "expected a hint to renew the credentials: {}", output.format_summary());
    output.assert_stderr_contains("ExpiredToken");

    fixture.server().clear_faults();
    fixture.assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn throttling_beyond_sdk_retry_quota_is_retried() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = build_file_map((0..300).map(|index| (index.to_string(), "x")));
    fixture.inject_fault(RequestMatcher::from_operation(Operation::PutObject).with_match_limit(300), Fault::SLOW_DOWN);
    fixture.upload_members(&members).assert_expand_succeeds(&[]);
    fixture.assert_complete(&members);
}

#[test]
fn stalled_read_and_write_time_out_and_are_retried() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = generate_members("a.zip", 1);
    let matchers = [match_request(Operation::PutObject, SMALL_MEMBER), fixture.match_source_reads(6 * MIB..16 * MIB)];
    let stalls = matchers.map(|matcher| fixture.inject_fault(matcher, Fault::BlockRequest));
    fixture.upload_members(&members).assert_expand_succeeds(&[]);
    assert!(stalls.iter().all(|stall| stall.hit_count() == 1));
    fixture.assert_complete(&members);
}

#[test]
fn denied_second_listing_page_fails_run() {
    let fixture = ExpandFixture::with_s3_dest("");
    (0..1001).for_each(|index| fixture.bucket.put_object(&format!("in/{index:04}.txt"), ""));
    let later_pages = RequestMatcher::from_operation(Operation::ListObjects).with_first_match(2);
    fixture.inject_persistent_fault(later_pages, Fault::ACCESS_DENIED);
    let output = fixture.build_expand_command().args(["--source-glob", "*.gz"]).assert_exit_code(1);
    output.assert_stderr_contains("s3:ListBucket");
}

#[test]
fn glacier_object_fails_without_retry_and_other_objects_expand() {
    let fixture = ExpandFixture::with_s3_dest("");
    for name in ["glacier", "standard"] {
        fixture.bucket.put_object(&format!("in/{name}.gz"), compress_gzip(name));
    }
    let glacier_reads = match_request(Operation::GetObject, "in/glacier");
    let rejection = fixture.inject_persistent_fault(glacier_reads, Fault::Reject(403, "InvalidObjectState"));
    fixture.assert_expand_fails(&[], ErrorKind::Archived).assert_stderr_contains("glacier.gz");
    fixture.assert_outputs(&build_file_map([("standard", "standard")]));
    assert_eq!(rejection.hit_count(), 1);
}

#[test]
fn failed_abort_does_not_replace_original_error() {
    let fixture = ExpandFixture::with_s3_dest("large.bin.gz");
    let part_uploads = RequestMatcher::from_operation(Operation::UploadPart);
    fixture.inject_persistent_fault(part_uploads, Fault::Reject(400, "KMS.DisabledException"));
    let aborts = RequestMatcher::from_operation(Operation::AbortMultipartUpload);
    fixture.inject_persistent_fault(aborts, Fault::ACCESS_DENIED);
    fixture.upload_members(&generate_members("large.bin.gz", 1));
    fixture.build_expand_command().assert_exit_code(1).assert_stderr_contains("KMS.DisabledException");
}
