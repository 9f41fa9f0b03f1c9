//! Finished outputs of an earlier release are recognized, and the current release writes every field that the earlier
//! release wrote.
//!
//! Consumers parse manifests and object metadata, so a release may add fields but may not remove or redefine one.

use s3sim::FieldMap;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::common::parse_manifest;
use super::recordings::restore_fixtures;
use crate::support::fixtures::{TarBuilder, build_tar, compress_gzip_at_level};
use crate::support::{ExpandFixture, ProcessOutput, STATE_PREFIX, TestBucket, build_file_map};

const STAMP_HEADER: &str = "x-amz-meta-s3unpack-stamp";
const SPLIT_OPTIONS: [&str; 2] = ["--split-size", "1KiB"];
const MIXED_ROWS_OPTIONS: [&str; 4] = ["--strip-components", "1", "--exclude", "*.tmp"];

/// Expands two versions of a tar, so that the manifest has options, a warning, and rows of most outcomes.
fn expand_mixed_rows(fixture: &ExpandFixture) {
    fixture.put_foreign_object("unchanged.csv", "same");
    fixture.upload_source(build_tar([("top/replaced.csv", "old"), ("top/stale.csv", "stale")]));
    fixture.assert_expand_succeeds(&MIXED_ROWS_OPTIONS);
    let archive = TarBuilder::default()
        .add_file("top/replaced.csv", "new")
        .add_file("top/unchanged.csv", "same")
        .add_file("top/caf\u{e9} 100%.json", "{}")
        .add_file("top/excluded.tmp", "excluded")
        .add_file("stripped-entirely", "causes a warning")
        .add_symlink("top/symlink", "replaced.csv")
        .finish();
    fixture.upload_source(archive).assert_expand_succeeds(&MIXED_ROWS_OPTIONS);
}

/// Generates `line_count` lines of 100 bytes. With [`SPLIT_OPTIONS`], each split file has ten of them.
fn generate_lines(line_count: usize) -> String {
    (0..line_count).map(|index| format!("{index:099}\n")).collect()
}

fn expand_split_files(fixture: &ExpandFixture) {
    fixture.upload_source(build_tar([("a.txt", generate_lines(45))])).assert_expand_succeeds(&SPLIT_OPTIONS);
}

fn expand_single_stream(fixture: &ExpandFixture) {
    fixture.upload_source(compress_gzip_at_level(0, "old")).assert_expand_succeeds(&[]);
}

#[test]
fn released_manifest_with_stale_rows_is_unchanged_until_prune() {
    for fixture in restore_fixtures("finished-with-mixed-rows", "a.tar", expand_mixed_rows) {
        assert!(parse_manifest(&fixture).iter().any(|row| row["key"] == "stale.csv" && row["outcome"] == "stale"));
        let mut expected = fixture.read_outputs();
        fixture.assert_expand_succeeds(&MIXED_ROWS_OPTIONS);
        fixture.assert_no_write_requests();

        fixture.build_expand_command().args(MIXED_ROWS_OPTIONS).arg("--prune").assert_success();
        expected.remove("stale.csv").unwrap();
        fixture.assert_complete(&expected);
    }
}

#[test]
fn surplus_released_split_files_are_deleted_after_smaller_reupload() {
    for fixture in restore_fixtures("finished-split-files", "a.tar", expand_split_files) {
        let released_keys: Vec<_> = fixture.read_outputs().into_keys().collect();
        assert_eq!(released_keys.len(), 5);
        fixture.assert_expand_succeeds(&SPLIT_OPTIONS);
        fixture.assert_no_write_requests();

        let new_text = generate_lines(15).replace('0', "-");
        fixture.upload_source(build_tar([("a.txt", &new_text)])).assert_expand_succeeds(&SPLIT_OPTIONS);
        let (first_part, second_part) = new_text.split_at(1000);
        fixture.assert_complete(&build_file_map([(&released_keys[0], first_part), (&released_keys[1], second_part)]));
    }
}

#[test]
fn released_stream_output_without_manifest_is_unchanged_until_new_version() {
    for fixture in restore_fixtures("finished-stream", "a.csv.gz", expand_single_stream) {
        assert_eq!(fixture.bucket.list_keys("out/"), ["out/a.csv"]);
        fixture.assert_expand_succeeds(&[]);
        fixture.assert_no_write_requests();

        let new_members = build_file_map([("a.csv", "new")]);
        fixture.upload_members(&new_members).assert_expand_succeeds(&[]);
        fixture.assert_complete(&new_members);
    }
}

/// A source that is served by a second simulator, and so is not on DEST's endpoint.
struct RemoteSource {
    bucket: TestBucket,
    key: &'static str,
}

impl RemoteSource {
    fn create(key: &'static str, archive: &[u8]) -> Self {
        let source = Self { bucket: TestBucket::create_simulated(), key };
        source.upload_archive(archive);
        source
    }

    fn upload_archive(&self, archive: &[u8]) {
        self.bucket.put_object(self.key, archive);
    }

    /// Returns the source's HTTP URL, without a query.
    fn format_http_url(&self) -> String {
        format!("{}/{}/{}", self.bucket.endpoint(), self.bucket.name, self.key)
    }

    #[track_caller]
    fn expand_from_s3_endpoint(&self, fixture: &ExpandFixture, options: &[&str]) -> ProcessOutput {
        let command = fixture.bucket.build_expand_command(self.key, "out/");
        command.args(["--source-endpoint-url", &self.bucket.endpoint()]).args(options).assert_success()
    }

    #[track_caller]
    fn expand_from_url_with_query(&self, fixture: &ExpandFixture, options: &[&str]) -> ProcessOutput {
        let url = format!("{}?report=daily", self.format_http_url());
        fixture.bucket.build_command().args(["expand", &url, &fixture.dest_url()]).args(options).assert_success()
    }
}

/// Returns the key, the first version and the second version of two sources: a tar, which has a manifest, and a single
/// stream, which has none.
///
/// The versions differ in length, because the simulator's ETag is a CRC-32, which is equal for all stored gzip streams
/// of one length.
fn build_remote_versions() -> [(&'static str, Vec<u8>, Vec<u8>); 2] {
    [
        ("a.tar", build_tar([("a.csv", "old"), ("removed.csv", "old")]), build_tar([("a.csv", "newer")])),
        ("a.csv.gz", compress_gzip_at_level(0, "old"), compress_gzip_at_level(0, "newer")),
    ]
}

#[test]
fn released_outputs_of_source_on_other_endpoint_are_unchanged_until_new_version() {
    for (key, old_archive, new_archive) in build_remote_versions() {
        let scenario = |fixture: &ExpandFixture| {
            RemoteSource::create(key, &old_archive).expand_from_s3_endpoint(fixture, &[]);
        };
        for fixture in restore_fixtures(&format!("other-endpoint-{key}"), key, scenario) {
            let source = RemoteSource::create(key, &old_archive);
            source.expand_from_s3_endpoint(&fixture, &[]);
            fixture.assert_no_write_requests();

            source.upload_archive(&new_archive);
            source.expand_from_s3_endpoint(&fixture, &["--prune"]);
            fixture.assert_complete(&build_file_map([("a.csv", "newer")]));
        }
    }
}

/// Returns the first 64 bits of the SHA-256 of `text`, which is how stamps and manifests identify a source.
fn compute_fingerprint(text: &str) -> u64 {
    u64::from_be_bytes(Sha256::digest(text)[..8].try_into().unwrap())
}

/// Rewrites the fixture's recorded objects as if their source had been `new_url`, which differs only in its port.
///
/// A simulator's port is chosen by the operating system, so the recorded URL cannot be served again.
fn replace_recorded_url(fixture: &ExpandFixture, new_url: &str) {
    let recorded_headers = fixture.bucket.get_headers("out/a.csv");
    let recorded_url = &recorded_headers["x-amz-meta-s3unpack-source"];
    let [old_fingerprint, new_fingerprint] = [recorded_url, new_url].map(compute_fingerprint);
    // Format 1 identifies a URL source by its URL without the query.
    assert!(
        !recorded_url.contains('?') && recorded_headers[STAMP_HEADER].starts_with(&format!("1.{old_fingerprint:x}."))
    );

    let [old_authority, new_authority] = [recorded_url, new_url].map(|url| url.split('/').nth(2).unwrap());
    let replace_source = |text: &str| {
        text.replace(old_authority, new_authority)
            .replace(&format!("\"{old_fingerprint:016x}\""), &format!("\"{new_fingerprint:016x}\""))
            .replace(&format!(".{old_fingerprint:x}."), &format!(".{new_fingerprint:x}."))
    };
    for key in fixture.bucket.list_keys("out/") {
        let body = replace_source(str::from_utf8(&fixture.bucket.get_object(&key).unwrap()).unwrap());
        let mut headers = fixture.bucket.get_headers(&key);
        headers.values_mut().for_each(|value| *value = replace_source(value));
        fixture.bucket.delete_object(&key);
        fixture.server().put_object_with_headers(&fixture.bucket.name, &replace_source(&key), body, headers);
    }
}

#[test]
fn released_outputs_of_url_with_query_are_unchanged_until_new_version() {
    for (key, old_archive, new_archive) in build_remote_versions() {
        let scenario = |fixture: &ExpandFixture| {
            RemoteSource::create(key, &old_archive).expand_from_url_with_query(fixture, &[]);
        };
        for fixture in restore_fixtures(&format!("url-with-query-{key}"), key, scenario) {
            let source = RemoteSource::create(key, &old_archive);
            replace_recorded_url(&fixture, &source.format_http_url());
            source.expand_from_url_with_query(&fixture, &[]);
            fixture.assert_no_write_requests();

            source.upload_archive(&new_archive);
            source.expand_from_url_with_query(&fixture, &[]);
            assert_eq!(fixture.read_outputs()["a.csv"], b"newer");
        }
    }
}

/// Asserts that `current` has every field of `released` with an equal value. `path` locates the value in messages.
#[track_caller]
fn assert_json_superset(current: &Value, released: &Value, path: &str) {
    let Some(released_fields) = released.as_object() else {
        return assert_eq!(current, released, "{path} differs from the released value");
    };
    assert!(current.is_object(), "{path} is {current}, expected an object");
    for (name, released_value) in released_fields {
        let current_value = current.get(name).unwrap_or_else(|| panic!("{path}.{name} is missing"));
        assert_json_superset(current_value, released_value, &format!("{path}.{name}"));
    }
}

/// Parses the manifest, and replaces the values that may differ between two runs with a description of their type.
fn parse_normalized_manifest(fixture: &ExpandFixture) -> Vec<Value> {
    let mut lines = parse_manifest(fixture);
    let header = &mut lines[0];
    humantime::parse_rfc3339(header["finished"].as_str().unwrap()).unwrap();
    header["finished"] = "an RFC 3339 timestamp".into();
    for warning in header["warnings"].as_array_mut().unwrap() {
        assert!(warning.is_string(), "expected a string, got {warning}");
        *warning = "a message".into();
    }
    lines
}

/// Returns the headers of the object at `key`, without the stamp's eighth field, which is a random job ID.
fn get_normalized_headers(fixture: &ExpandFixture, key: &str) -> FieldMap {
    let mut headers = fixture.bucket.get_headers(key);
    if let Some(stamp) = headers.get_mut(STAMP_HEADER) {
        let (deterministic_fields, job_id) = stamp.rsplit_once('.').unwrap();
        u64::from_str_radix(job_id, 16).unwrap();
        *stamp = deterministic_fields.into();
    }
    headers
}

/// Runs `scenario` with the current binary, and compares its manifest and metadata with those of `recording_name`.
fn assert_released_fields_are_written(recording_name: &str, source_name: &str, scenario: fn(&ExpandFixture)) {
    let current = ExpandFixture::with_s3_dest(source_name);
    scenario(&current);
    for released in restore_fixtures(recording_name, source_name, scenario) {
        let keys = released.bucket.list_keys("out/");
        assert_eq!(current.bucket.list_keys("out/"), keys);
        for key in &keys {
            let [current_headers, released_headers] = [&current, &released]
                .map(|fixture| serde_json::to_value(get_normalized_headers(fixture, key)).unwrap());
            assert_json_superset(&current_headers, &released_headers, key);
        }
        if keys.iter().any(|key| key.contains(STATE_PREFIX)) {
            let [current_lines, released_lines] = [&current, &released].map(parse_normalized_manifest);
            assert_eq!(current_lines.len(), released_lines.len());
            for (index, (current_line, released_line)) in current_lines.iter().zip(&released_lines).enumerate() {
                assert_json_superset(current_line, released_line, &format!("manifest[{index}]"));
            }
        }
    }
}

#[test]
fn manifest_and_metadata_of_archive_have_released_fields() {
    assert_released_fields_are_written("finished-with-mixed-rows", "a.tar", expand_mixed_rows);
}

#[test]
fn manifest_and_metadata_of_split_files_have_released_fields() {
    assert_released_fields_are_written("finished-split-files", "a.tar", expand_split_files);
}

#[test]
fn metadata_of_single_stream_has_released_fields() {
    assert_released_fields_are_written("finished-stream", "a.csv.gz", expand_single_stream);
}
