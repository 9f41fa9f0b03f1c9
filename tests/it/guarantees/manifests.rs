//! Guarantee 4: a manifest exists only if every member of its source version was written.

use super::common::{MULTI_MEMBER_ARCHIVES, SMALL_MEMBER, assert_manifest_lists, generate_members, parse_manifest};
use crate::support::fixtures::{TarBuilder, build_zip, compress_gzip, generate_small_files};
use crate::support::{
    ErrorKind, ExpandFixture, Fault, Operation, assert_files_equal, build_file_map, exclude_files, match_request,
    read_directory,
};

#[test]
fn manifest_lists_source_and_every_member() {
    let archive = TarBuilder::default().add_file("x/a.csv", "12345").add_symlink("x/link", "a.csv").finish();
    for fixture in ExpandFixture::iter_dests("a.tar") {
        let output = fixture.upload_source(&archive).assert_expand_succeeds(&["--json"]);
        let manifest = parse_manifest(&fixture);
        assert_eq!(manifest[0]["source"], fixture.source_url());
        let find_row = |path| manifest.iter().find(|row| row["member"] == path).expect(path);
        let file_row = find_row("x/a.csv");
        assert_eq!(file_row["key"], "x/a.csv");
        assert_eq!(file_row["size"], 5);
        assert_eq!(file_row["outcome"], "created");
        assert_eq!(file_row["crc32"], format!("{:08x}", crc32fast::hash(b"12345")));
        assert_eq!(find_row("x/link")["outcome"], "skipped");

        let dest_url = fixture.dest_url();
        let manifest_url =
            format!("{}/_s3unpack/{}/in/a.tar.manifest.jsonl", dest_url.trim_end_matches('/'), fixture.bucket.name);
        assert_eq!(output.find_events("archive")[0]["manifest"], manifest_url);
    }
}

#[test]
fn manifest_is_written_once_after_last_member() {
    for archive_name in MULTI_MEMBER_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        fixture.upload_members(&generate_members(archive_name, 1)).assert_expand_succeeds(&[]);
        let writes = fixture.server().get_request_log().into_iter().filter(|request| request.operation.is_write());
        let written_keys = writes.map(|request| request.key).filter(|key| !key.ends_with(".checkpoint"));
        let final_keys: Vec<_> = written_keys.skip_while(|key| !key.ends_with(".manifest.jsonl")).collect();
        assert_eq!(final_keys.len(), 1, "{archive_name}: {final_keys:?}");
    }
}

#[test]
fn denied_member_write_prevents_manifest() {
    let members = generate_small_files(1, 12);
    for archive_name in MULTI_MEMBER_ARCHIVES {
        let fixture = ExpandFixture::with_s3_dest(archive_name);
        let denial =
            fixture.inject_persistent_fault(match_request(Operation::PutObject, SMALL_MEMBER), Fault::ACCESS_DENIED);
        fixture.upload_members(&members).assert_expand_fails(&[], ErrorKind::Denied).assert_member_failed(SMALL_MEMBER);
        fixture.assert_outputs(&exclude_files(&members, &[SMALL_MEMBER]));
        assert_eq!(fixture.read_manifest(), None);

        denial.release_requests();
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
        assert_manifest_lists(&fixture, &members);
    }
}

#[test]
fn denied_manifest_write_fails_run_and_keeps_source() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.inject_persistent_fault(match_request(Operation::PutObject, ".manifest"), Fault::ACCESS_DENIED);
    fixture.upload_source(build_zip([("a", "a")]));
    fixture.assert_expand_fails(&["--delete-source"], ErrorKind::Denied).assert_stderr_contains("manifest");
    assert!(fixture.has_source());
}

#[test]
fn single_stream_writes_no_state() {
    let fixture = ExpandFixture::with_s3_dest("a.csv.gz");
    fixture.upload_source(compress_gzip("a")).assert_expand_succeeds(&[]);
    assert_eq!(fixture.bucket.list_keys("out/"), ["out/a.csv"]);
}

#[test]
fn state_option_moves_all_state_out_of_dest() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let state_directory = tempfile::tempdir().unwrap();
    fixture.upload_source(build_zip([("a", "a")]));
    for state_location in [fixture.bucket.format_url("state"), state_directory.path().display().to_string()] {
        fixture.assert_expand_succeeds(&["--state", &state_location]);
        assert_eq!(fixture.bucket.list_keys("out/"), ["out/a"]);
    }
    for state in [fixture.bucket.read_outputs("state/"), read_directory(&state_directory)] {
        assert!(state.len() == 1 && state.keys().all(|key| key.ends_with(".manifest.jsonl")), "{:?}", state.keys());
    }
}

#[test]
fn two_dests_with_shared_state_prefix_both_receive_outputs() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let members = generate_small_files(1, 3);
    fixture.upload_members(&members);
    let state_url = fixture.bucket.format_url("state/");
    for dest_prefix in ["one/", "two/"] {
        fixture.bucket.build_expand_command("in/a.zip", dest_prefix).args(["--state", &state_url]).assert_success();
        assert_files_equal(&fixture.bucket.read_outputs(dest_prefix), &members);
    }
}

#[test]
fn state_prefix_under_source_prefix_is_not_read_as_input() {
    let fixture = ExpandFixture::with_s3_dest("");
    fixture.bucket.put_object("in/a.zip", build_zip([("x", "x")]));
    for _ in 0..2 {
        fixture.assert_expand_succeeds(&["--copy-plain", "--state", &fixture.bucket.format_url("in/state/")]);
        fixture.assert_complete(&build_file_map([("a/x", "x")]));
    }
}

#[test]
fn corrupt_state_does_not_cause_success_with_missing_output() {
    let members = generate_small_files(1, 6);
    for state_suffix in ["manifest.jsonl", "checkpoint"] {
        for use_manifest_header in [false, true] {
            let fixture = ExpandFixture::with_s3_dest("a.zip");
            fixture.upload_members(&members).assert_expand_succeeds(&[]);
            let manifest = fixture.read_manifest().unwrap();
            let header_line = manifest.split_inclusive('\n').next().unwrap();
            let corrupt_state = if use_manifest_header { header_line } else { "\0junk" };
            fixture.put_foreign_object(&format!("_s3unpack/bucket/in/a.zip.{state_suffix}"), corrupt_state);
            fixture.delete_output(SMALL_MEMBER);

            let output = fixture.build_expand_command().run();
            if output.exit_code == 0 {
                assert_files_equal(&fixture.read_outputs(), &members);
            } else {
                output.assert_stderr_contains(state_suffix);
            }
        }
    }
}
