//! The checks that the container fuzz targets share. They run the real walker, with inner archives and output limits.

#[path = "../../crates/archive/tests/support/harness.rs"]
pub mod harness;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use s3unpack_archive::format::{Format, MemberKind};
use s3unpack_core::{ErrorKind, Result};

use crate::harness::{CollectedMember, WalkOptions, WalkOutput, walk_as_format};

const MAX_OUTPUT: u64 = 256 << 10;
const MAX_MEMBERS: u64 = 2000;
/// Skipped bytes do not count as output, so an inner stream can decode to gigabytes. The timeout cancels such a walk.
const WALK_TIMEOUT: Duration = Duration::from_secs(2);

/// Walks `bytes` in large and in small chunks. Panics if an invariant is violated, or if the two walks differ.
pub fn check_archive(format: Format, bytes: &[u8]) {
    let large_chunk_result = walk_and_check(format, bytes, 4096, 0);
    // Spawning threads is slow, so only inputs whose length is a multiple of 8 use workers.
    let worker_count = if bytes.len().is_multiple_of(8) { 2 } else { 0 };
    let small_chunk_result = walk_and_check(format, bytes, 1 + bytes.len() % 97, worker_count);
    // The point at which a walk reaches a limit depends on its chunk length.
    if has_reached_limit(&large_chunk_result) || has_reached_limit(&small_chunk_result) {
        return;
    }
    match (large_chunk_result, small_chunk_result) {
        (Ok(expected), Ok(actual)) => assert_same_members(format, &expected.members, &actual.members),
        (expected, actual) => assert_eq!(expected.is_ok(), actual.is_ok(), "{:?}, {:?}", expected.err(), actual.err()),
    }
}

fn walk_and_check(format: Format, bytes: &[u8], chunk_len: usize, worker_count: usize) -> Result<WalkOutput> {
    let mut options = WalkOptions { chunk_len, worker_count, max_depth: 2, ..WalkOptions::default() };
    options.config.password = Some("password".to_owned().into());
    options.config.max_metadata = 64 << 10;
    options.config.max_output = Some(MAX_OUTPUT);
    options.config.max_members = MAX_MEMBERS;
    options.config.allow_missing_end_marker = true;
    options.resources.deadline = Some(Instant::now() + WALK_TIMEOUT);
    let result = walk_as_format(format, "input", bytes, &options);
    assert!(!list_error_kinds(&result).contains(&ErrorKind::Internal));
    if let Ok(output) = &result {
        check_members(output);
    }
    result
}

/// Checks the output limit, that every path is relative, and that a zip or 7z yields no path twice.
fn check_members(output: &WalkOutput) {
    let has_directory = output.container.as_ref().is_some_and(|info| info.has_directory);
    let mut output_len = 0;
    let mut top_level_paths = HashSet::new();
    for member in output.members.iter().filter(|member| member.kind == MemberKind::File) {
        let Ok(data) = &member.data else { continue };
        output_len += data.len() as u64;
        assert!(member.path.split('/').all(|segment| !matches!(segment, "" | "." | "..")), "{:?}", member.path);
        if has_directory && member.lineage.is_none() {
            assert!(top_level_paths.insert(&member.path), "{:?} occurs twice", member.path);
        }
    }
    assert!(output_len <= MAX_OUTPUT);
}

fn list_error_kinds(result: &Result<WalkOutput>) -> Vec<ErrorKind> {
    match result {
        Ok(output) => output.members.iter().filter_map(|member| Some(member.data.as_ref().err()?.kind())).collect(),
        Err(error) => vec![error.kind()],
    }
}

fn has_reached_limit(result: &Result<WalkOutput>) -> bool {
    list_error_kinds(result).iter().any(|kind| matches!(kind, ErrorKind::Limit | ErrorKind::Stopped))
}

/// Compares the two walks one top-level member at a time.
fn assert_same_members(format: Format, expected: &[CollectedMember], actual: &[CollectedMember]) {
    let has_same_index = |left: &CollectedMember, right: &CollectedMember| left.index == right.index;
    let has_error = |members: &[CollectedMember]| members.iter().any(|member| member.data.is_err());
    // A decoder reads ahead in a solid block, so it may or may not detect corruption that follows a member. That also
    // affects which members with duplicate names are found to be equal.
    let may_differ = format == Format::SevenZ && (has_error(expected) || has_error(actual));
    let mut actual_groups = actual.chunk_by(has_same_index);
    for expected_group in expected.chunk_by(has_same_index) {
        let Some(actual_group) = actual_groups.next() else { panic!("member {} is missing", expected_group[0].index) };
        if has_error(expected_group) || has_error(actual_group) {
            // The number of inner members that precede an error depends on the chunk length.
            assert!(may_differ || (has_error(expected_group) && has_error(actual_group)));
        } else if !may_differ || expected_group[0].path == actual_group[0].path {
            assert_eq!(expected_group, actual_group);
        }
    }
    assert!(actual_groups.next().is_none());
}
