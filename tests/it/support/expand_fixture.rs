//! One SOURCE and one DEST for `s3unpack expand`, so that a test is written once for S3 and local destinations.
//!
//! SOURCE is always under `in/` in the fixture's bucket. DEST is `out/` in the same bucket, or a local directory. Keys
//! that the methods accept or return are relative to DEST.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use s3sim::{Fault, FaultHandle, MockServer, Operation, RequestMatcher};
use s3unpack_core::ErrorKind;
use tempfile::TempDir;

use super::bucket::TestBucket;
use super::command::TestCommand;
use super::constants::STATE_PREFIX;
use super::files::{FileMap, assert_files_equal, build_file_map, read_directory, read_directory_filtered};
use super::fixtures::build_archive;
use super::process::ProcessOutput;

/// A bucket, a SOURCE in it, and a DEST.
pub struct ExpandFixture {
    /// The bucket that contains SOURCE, and DEST unless DEST is local.
    pub bucket: TestBucket,
    source_key: String,
    /// The parent of a local DEST.
    temporary_directory: Option<TempDir>,
}

impl ExpandFixture {
    /// Creates a fixture on a simulator, with SOURCE `in/{source_name}` and DEST `out/`.
    ///
    /// An empty `source_name` makes SOURCE the prefix `in/`.
    pub fn with_s3_dest(source_name: &str) -> Self {
        Self::with_bucket(TestBucket::create_simulated(), source_name)
    }

    /// Creates a fixture in `bucket`, with SOURCE `in/{source_name}` and DEST `out/`.
    pub fn with_bucket(bucket: TestBucket, source_name: &str) -> Self {
        Self { bucket, source_key: format!("in/{source_name}"), temporary_directory: None }
    }

    /// Creates a fixture with SOURCE `in/{source_name}` on a simulator, and a local DEST.
    pub fn with_local_dest(source_name: &str) -> Self {
        Self { temporary_directory: Some(TempDir::new().unwrap()), ..Self::with_s3_dest(source_name) }
    }

    /// Yields a fixture with an S3 DEST and one with a local DEST, both on simulators, for tests that inject faults or
    /// count requests.
    pub fn iter_simulated_dests(source_name: &str) -> impl Iterator<Item = Self> {
        [Self::with_s3_dest(source_name), Self::with_local_dest(source_name)].into_iter().inspect(Self::log_locations)
    }

    /// Yields a fixture with an S3 DEST and one with a local DEST. The first uses `S3UNPACK_TEST_ENDPOINT` if set.
    pub fn iter_dests(source_name: &str) -> impl Iterator<Item = Self> {
        let fixtures = [Self::with_bucket(TestBucket::create(), source_name), Self::with_local_dest(source_name)];
        fixtures.into_iter().inspect(Self::log_locations)
    }

    /// Prints SOURCE and DEST, so that the output of a failed test identifies the iteration.
    fn log_locations(&self) {
        eprintln!("expanding {} into {}", self.source_key, self.dest_url());
    }

    /// Returns the bucket's simulator.
    #[track_caller]
    pub fn server(&self) -> &MockServer {
        self.bucket.server()
    }

    /// Returns the SOURCE argument.
    pub fn source_url(&self) -> String {
        self.bucket.format_url(&self.source_key)
    }

    /// Returns the DEST argument.
    pub fn dest_url(&self) -> String {
        match self.output_directory() {
            Some(directory) => directory.display().to_string(),
            None => self.bucket.format_url("out/"),
        }
    }

    /// Returns the path of a local DEST. Initially the directory does not exist and its parent is empty.
    pub fn output_directory(&self) -> Option<PathBuf> {
        self.temporary_directory.as_ref().map(|parent| parent.path().join("out"))
    }

    /// Uploads `archive` as SOURCE, replacing any earlier version.
    pub fn upload_source(&self, archive: impl AsRef<[u8]>) -> &Self {
        self.bucket.put_object(&self.source_key, archive);
        self
    }

    /// Uploads an archive of `members` as SOURCE, in the format that [`build_archive`] selects for SOURCE's name.
    pub fn upload_members(&self, members: &FileMap) -> &Self {
        self.upload_source(build_archive(self.source_key.trim_start_matches("in/"), members))
    }

    /// Builds a fault that replaces SOURCE with `archive` before the matched request is served.
    pub fn build_reupload_fault(&self, archive: Vec<u8>) -> Fault {
        let bucket_name = self.bucket.name.clone();
        let source_key = self.source_key.clone();
        Fault::from_action(move |s3| s3.put_object(&bucket_name, &source_key, archive.clone()))
    }

    /// Returns whether SOURCE exists.
    pub fn has_source(&self) -> bool {
        self.bucket.list_keys(&self.source_key).contains(&self.source_key)
    }

    /// Builds the command `s3unpack expand SOURCE DEST`.
    pub fn build_expand_command(&self) -> TestCommand {
        self.bucket.build_command().args(["expand", &self.source_url(), &self.dest_url()])
    }

    /// Runs `expand` with `options` and asserts exit code 0.
    #[track_caller]
    pub fn assert_expand_succeeds(&self, options: &[&str]) -> ProcessOutput {
        self.build_expand_command().args(options).assert_success()
    }

    /// Runs `expand --json` with `options`, and asserts exit code 1 and that every error has `expected_kind`.
    #[track_caller]
    pub fn assert_expand_fails(&self, options: &[&str], expected_kind: ErrorKind) -> ProcessOutput {
        self.build_expand_command().args(options).assert_failure(expected_kind)
    }

    /// Writes `data` to `key` as another writer would, without s3unpack's metadata.
    pub fn put_foreign_object(&self, key: &str, data: impl AsRef<[u8]>) {
        let Some(directory) = self.output_directory() else {
            return self.bucket.put_object(&format!("out/{key}"), data);
        };
        let path = directory.join(key);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, data).unwrap();
    }

    /// Deletes `key` from DEST.
    pub fn delete_output(&self, key: &str) {
        match self.output_directory() {
            Some(directory) => fs::remove_file(directory.join(key)).unwrap(),
            None => self.bucket.delete_object(&format!("out/{key}")),
        }
    }

    /// Reads every object in DEST that is not under [`STATE_PREFIX`].
    pub fn read_outputs(&self) -> FileMap {
        self.output_directory().map_or_else(|| self.bucket.read_outputs("out/"), read_directory)
    }

    /// Reads every object under [`STATE_PREFIX`], with keys relative to that prefix.
    pub fn read_state(&self) -> FileMap {
        match self.output_directory() {
            Some(directory) => read_directory_filtered(&directory.join(STATE_PREFIX), |_| true),
            None => self.bucket.read_outputs(&format!("out/{STATE_PREFIX}")),
        }
    }

    /// Reads SOURCE's manifest from its documented key.
    pub fn read_manifest(&self) -> Option<String> {
        let key = format!("{}/{}.manifest.jsonl", self.bucket.name, self.source_key);
        self.read_state().remove(&key).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    /// Returns the total size of the GetObject responses for SOURCE in the simulator's request log.
    pub fn count_fetched_bytes(&self) -> usize {
        let mut requests = self.server().get_request_log();
        requests.retain(|request| request.operation == Operation::GetObject && request.key == self.source_key);
        requests.iter().map(|request| request.response_body_len as usize).sum()
    }

    /// Returns the number of `operation` requests in the simulator's request log.
    pub fn count_requests(&self, operation: Operation) -> usize {
        self.server().get_request_log().iter().filter(|request| request.operation == operation).count()
    }

    /// Clears the simulator's request log, so that later assertions cover only later requests.
    pub fn clear_request_log(&self) {
        self.server().take_request_log();
    }

    /// Returns a matcher for GetObject requests on SOURCE whose range starts in `start_offsets`.
    pub fn match_source_reads(&self, start_offsets: Range<usize>) -> RequestMatcher {
        RequestMatcher::from_operation(Operation::GetObject).with_key(&self.source_key).with_predicate(
            move |_, request| {
                request.parse_range_start().is_some_and(|start| start_offsets.contains(&(start as usize)))
            },
        )
    }

    /// Applies `fault` to the requests that `matcher` selects, up to its match limit.
    pub fn inject_fault(&self, matcher: RequestMatcher, fault: Fault) -> FaultHandle {
        self.server().inject_fault(matcher, fault)
    }

    /// Applies `fault` to every request that `matcher` selects.
    pub fn inject_persistent_fault(&self, matcher: RequestMatcher, fault: Fault) -> FaultHandle {
        self.inject_fault(matcher.without_match_limit(), fault)
    }

    /// Blocks every request that `matcher` selects, until the returned handle releases or discards them.
    pub fn block_requests(&self, matcher: RequestMatcher) -> FaultHandle {
        self.inject_persistent_fault(matcher, Fault::BlockRequest)
    }

    /// Asserts that the simulator's request log contains no write request.
    #[track_caller]
    pub fn assert_no_write_requests(&self) {
        let mut requests = self.server().get_request_log();
        requests.retain(|request| request.operation.is_write());
        assert!(requests.is_empty(), "expected no write requests, got {requests:?}");
    }

    /// Asserts that the outputs equal `expected` and that no multipart upload is open.
    #[track_caller]
    pub fn assert_outputs(&self, expected: &FileMap) {
        assert_files_equal(&self.read_outputs(), expected);
        assert_eq!(self.bucket.list_open_uploads(), [""; 0], "expected no open multipart uploads");
    }

    /// Asserts [`Self::assert_outputs`], and that the state prefix contains only manifests.
    #[track_caller]
    pub fn assert_complete(&self, expected: &FileMap) {
        self.assert_outputs(expected);
        let other_keys: Vec<_> =
            self.read_state().into_keys().filter(|key| !key.ends_with(".manifest.jsonl")).collect();
        assert_eq!(other_keys, [""; 0], "expected only manifests under {STATE_PREFIX}");
    }

    /// Asserts that the outputs are a subset of `expected` and that there is no manifest.
    #[track_caller]
    pub fn assert_incomplete(&self, expected: &FileMap) {
        let actual = self.read_outputs();
        let expected_subset = build_file_map(expected.iter().filter(|(key, _)| actual.contains_key(*key)));
        assert_files_equal(&actual, &expected_subset);
        assert_eq!(self.read_manifest(), None);
    }
}

/// Returns a matcher for the first `operation` request whose key contains `key_substring`.
pub fn match_request(operation: Operation, key_substring: &str) -> RequestMatcher {
    RequestMatcher::from_operation(operation).with_key(key_substring)
}
