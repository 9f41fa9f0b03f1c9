//! Sample archives, request matchers and interrupted runs that the guarantee tests share.

use s3sim::Request;
use serde_json::Value;

use crate::support::fixtures::{generate_small_files, random_bytes};
use crate::support::{
    ExpandFixture, FaultHandle, FileMap, LoggedRequest, MIB, Operation, RequestMatcher, RunningProcess, STATE_PREFIX,
    build_file_map,
};

/// The member that requires a multipart upload. It sorts last, so it is the content of a single-stream archive.
pub const LARGE_MEMBER: &str = "large.bin";
/// One of the members that fit in a single PutObject.
pub const SMALL_MEMBER: &str = "d1/f004.csv";
/// One archive name for each read path: deflated zip, stored zip, compressed tar and single stream.
pub const READ_PATH_ARCHIVES: [&str; 4] = ["a.zip", "stored.zip", "a.tar.gz", "large.bin.gz"];
/// Archive names whose formats have several members, and therefore a manifest.
pub const MULTI_MEMBER_ARCHIVES: [&str; 3] = ["a.zip", "a.tar", "a.tar.gz"];

/// Generates the members of `version` of the archive `archive_name`. All versions have the same names and sizes.
pub fn generate_members(archive_name: &str, version: u64) -> FileMap {
    let is_single_stream = archive_name.starts_with(LARGE_MEMBER);
    let mut members = if is_single_stream { FileMap::new() } else { generate_small_files(version, 12) };
    members.insert(LARGE_MEMBER.into(), random_bytes(version, 17 * MIB));
    members
}

/// Returns a matcher for the first UploadPart or UploadPartCopy request.
pub fn match_part_request() -> RequestMatcher {
    RequestMatcher::match_any()
        .with_predicate(|operation, _| matches!(operation, Operation::UploadPart | Operation::UploadPartCopy))
}

/// Returns whether `request` has an `If-Match` header, which a write has when it replaces an object.
pub fn has_if_match(request: &Request) -> bool {
    request.get_header("if-match").is_some()
}

/// Returns the sorted output keys that have a successful write request, including a part upload, in the request log.
pub fn list_written_keys(fixture: &ExpandFixture) -> Vec<String> {
    let mut requests = fixture.server().get_request_log();
    requests.retain(|request| request.operation.is_write() && request.status < 300);
    let mut keys: Vec<_> =
        requests.iter().filter_map(|request| Some(request.key.strip_prefix("out/")?.to_owned())).collect();
    keys.retain(|key| !key.starts_with(STATE_PREFIX));
    keys.sort();
    keys.dedup();
    keys
}

/// Returns the part number of each part request in the request log.
pub fn list_part_numbers(fixture: &ExpandFixture) -> Vec<u32> {
    let parse_part_number = |request: &LoggedRequest| Some(request.query.get("partNumber")?.parse().unwrap());
    fixture.server().get_request_log().iter().filter_map(parse_part_number).collect()
}

/// Parses the fixture's manifest. The first element is the header, and the others are the rows.
#[track_caller]
pub fn parse_manifest(fixture: &ExpandFixture) -> Vec<Value> {
    let manifest = fixture.read_manifest().expect("the manifest does not exist");
    manifest.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that the manifest has a row for every key of `members`.
#[track_caller]
pub fn assert_manifest_lists(fixture: &ExpandFixture, members: &FileMap) {
    let rows = parse_manifest(fixture);
    for key in members.keys() {
        assert!(rows.iter().any(|row| row["key"] == *key), "the manifest has no row for {key}");
    }
}

/// Spawns `expand`, and returns when it has uploaded three parts and the returned fault blocks every later part.
pub fn spawn_blocked_after_three_parts(fixture: &ExpandFixture) -> (RunningProcess, FaultHandle) {
    let blocked_parts = fixture.block_requests(match_part_request().with_predicate(|_, request| {
        request.get_query_parameter("partNumber").is_some_and(|number| number.parse::<u32>().unwrap() > 3)
    }));
    let mut process = fixture.build_expand_command().spawn();
    process.wait_until(|| blocked_parts.hit_count() > 0 && list_part_numbers(fixture).len() >= 3);
    (process, blocked_parts)
}

/// Runs `expand` and stops it with SIGTERM after three parts, so that it saves a checkpoint. Clears the request log.
pub fn stop_after_three_parts(fixture: &ExpandFixture, members: &FileMap) {
    let (process, blocked_parts) = spawn_blocked_after_three_parts(fixture);
    process.terminate().assert_exit_code(75);
    blocked_parts.discard_requests();
    fixture.assert_incomplete(members);
    fixture.clear_request_log();
}

/// Generates `count` members named `d/0000.csv`, `d/0001.csv` and so on, each of which contains its index.
pub fn generate_numbered_members(count: usize) -> FileMap {
    build_file_map((0..count).map(|index| (format!("d/{index:04}.csv"), format!("{index}\n"))))
}

/// Generates a 40 MiB member of ASCII runs, which keeps recordings small and compresses quickly in a debug build.
pub fn generate_compressible_member() -> FileMap {
    let runs: Vec<_> = (0..40 * MIB / 250).map(|index| [b'a' + (index % 23) as u8; 250]).collect();
    build_file_map([(LARGE_MEMBER, runs.concat())])
}
