//! A run continues from each kind of checkpoint that an earlier release can write.
//!
//! Each test first asserts that its recording has the checkpoint field under test.

use serde_json::{Value, json};

use super::common::{
    LARGE_MEMBER, generate_compressible_member, generate_numbered_members, list_part_numbers, list_written_keys,
    parse_manifest, spawn_blocked_after_three_parts,
};
use super::recordings::restore_fixtures;
use crate::support::fixtures::{TarBuilder, build_tar, build_zip, compress_gzip_at_level};
use crate::support::{ErrorKind, ExpandFixture, build_file_map, exclude_files, merge_files};

/// Parses the fixture's checkpoint, or returns `Value::Null` if it has none.
fn parse_checkpoint(fixture: &ExpandFixture) -> Value {
    let checkpoint = fixture.read_state().into_iter().find(|(key, _)| key.ends_with(".checkpoint"));
    checkpoint.map_or(Value::Null, |(_, bytes)| serde_json::from_slice(&bytes).unwrap())
}

/// Asserts that the checkpoint has a row for `member` whose `detail` is the variant `detail_name`.
#[track_caller]
fn assert_row_detail(checkpoint: &Value, member: &str, detail_name: &str) {
    let rows = checkpoint["rows"].as_array().unwrap();
    let has_row = rows.iter().any(|row| row["member"] == member && row["detail"].get(detail_name).is_some());
    assert!(has_row, "expected a row for {member} with detail.{detail_name}, got {rows:?}");
}

/// Runs `expand`, and sends it SIGTERM after three parts of the large member.
fn terminate_after_three_parts(fixture: &ExpandFixture) {
    let (process, blocked_parts) = spawn_blocked_after_three_parts(fixture);
    process.terminate();
    blocked_parts.discard_requests();
}

#[test]
fn checkpoint_with_lease_of_killed_run_is_taken_over_and_resumed() {
    let members = merge_files(&generate_numbered_members(2), &generate_compressible_member());
    let scenario = |fixture: &ExpandFixture| {
        let (mut process, blocked_parts) = spawn_blocked_after_three_parts(fixture.upload_source(build_zip(&members)));
        process.wait_until(|| parse_checkpoint(fixture)["position"]["partials"][0].is_object());
        process.kill();
        blocked_parts.discard_requests();
    };
    for fixture in restore_fixtures("killed-zip", "a.zip", scenario) {
        assert!(parse_checkpoint(&fixture)["lease"]["holder"].is_string());
        // Except on the machine that made the recording, this run first waits for the lease to expire.
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
        assert_eq!(list_written_keys(&fixture), [LARGE_MEMBER]);
        assert!(!list_part_numbers(&fixture).contains(&1), "the rerun uploaded part 1 again");
    }
}

#[test]
fn checkpoint_with_skipped_deferred_and_hard_link_rows_is_completed() {
    let large_member = generate_compressible_member();
    let scenario = |fixture: &ExpandFixture| {
        fixture.upload_source(compress_gzip_at_level(6, build_tar([("replaced", "old")]))).assert_expand_succeeds(&[]);
        // Without a manifest, the run discovers the old output only when it writes `replaced`. It then defers that
        // member, because an output is not overwritten before the gzip trailer is verified.
        fixture.delete_output("_s3unpack/bucket/in/a.tar.gz.manifest.jsonl");
        let tar = TarBuilder::default()
            .add_symlink("symlink", "target")
            .add_file("replaced", "new")
            .add_file("target", "linked")
            .add_hard_link("hard-link", "target")
            .add_file(LARGE_MEMBER, &large_member[LARGE_MEMBER])
            .finish();
        terminate_after_three_parts(fixture.upload_source(compress_gzip_at_level(6, tar)));
    };
    let small_members = build_file_map([("replaced", "new"), ("target", "linked"), ("hard-link", "linked")]);
    for fixture in restore_fixtures("stopped-with-pending-rows", "a.tar.gz", scenario) {
        let checkpoint = parse_checkpoint(&fixture);
        assert_row_detail(&checkpoint, "symlink", "kind");
        assert_row_detail(&checkpoint, "replaced", "again");
        assert_row_detail(&checkpoint, "hard-link", "link_to");

        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&merge_files(&small_members, &large_member));
        assert_eq!(list_written_keys(&fixture), ["hard-link", LARGE_MEMBER, "replaced"]);
        assert!(!list_part_numbers(&fixture).contains(&1), "the rerun uploaded part 1 again");
        let rows = parse_manifest(&fixture);
        let symlink_row = rows.iter().find(|row| row["member"] == "symlink").unwrap();
        assert_eq!(symlink_row["outcome"], "skipped");
        assert_eq!(symlink_row["detail"], json!({"kind": "symlink"}));
    }
}

#[test]
fn checkpoint_with_error_row_fails_resumed_run_until_conflict_is_removed() {
    let members = merge_files(&build_file_map([("conflict", "member")]), &generate_compressible_member());
    let scenario = |fixture: &ExpandFixture| {
        fixture.put_foreign_object("conflict", "foreign");
        terminate_after_three_parts(fixture.upload_source(compress_gzip_at_level(6, build_tar(&members))));
    };
    for fixture in restore_fixtures("stopped-with-error-row", "a.tar.gz", scenario) {
        assert_row_detail(&parse_checkpoint(&fixture), "conflict", "error");

        fixture.assert_expand_fails(&[], ErrorKind::Conflict).assert_stderr_contains("conflict");
        assert!(!list_part_numbers(&fixture).contains(&1), "the rerun uploaded part 1 again");
        assert_eq!(fixture.read_manifest(), None);
        let foreign_object = build_file_map([("conflict", "foreign")]);
        fixture.assert_outputs(&merge_files(&exclude_files(&members, &["conflict"]), &foreign_object));

        fixture.delete_output("conflict");
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_complete(&members);
    }
}

#[test]
fn checkpoint_of_failed_run_lists_outputs_for_prune() {
    let scenario = |fixture: &ExpandFixture| {
        fixture.upload_source(build_zip([("first", "1")])).assert_expand_succeeds(&[]);
        fixture.upload_source(build_zip([("second", "2"), ("../invalid", "x")]));
        fixture.assert_expand_fails(&[], ErrorKind::BadName);
    };
    for fixture in restore_fixtures("failed", "a.zip", scenario) {
        // The failed run deleted the manifest, so the checkpoint is the only list of `first` and `second`.
        assert_eq!(parse_checkpoint(&fixture).get("position"), Some(&Value::Null));
        assert_eq!(fixture.read_manifest(), None);

        let new_members = build_file_map([("third", "3")]);
        fixture.upload_members(&new_members).assert_expand_succeeds(&["--prune"]);
        fixture.assert_complete(&new_members);
    }
}
