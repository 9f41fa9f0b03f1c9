//! Interrupts a run at one of its requests, checks the guarantees, and checks that a rerun reaches the correct state.
//!
//! By default each interruption is applied at a seeded sample of the requests. Set `S3UNPACK_TEST_EVERY_REQUEST` to
//! apply it at every request.

use rustix::process::Signal;

use super::common::LARGE_MEMBER;
use crate::support::fixtures::{
    build_stored_zip, build_tar, build_zip, compress_gzip, corrupt_gzip_crc, generate_small_files,
};
use crate::support::{
    ExpandFixture, Fault, FileMap, MIB, Operation, ProcessOutput, RequestMatcher, build_file_map, match_request,
    merge_files,
};

const SAMPLED_REQUEST_COUNT: usize = 2;

/// The fault that is injected at the selected request.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Interruption {
    /// SIGKILL before the request takes effect.
    KillBeforeRequest,
    /// SIGKILL after the request takes effect and before its response.
    KillAfterRequest,
    /// SIGTERM while the request is in flight.
    Terminate,
    /// The request takes effect and its connection closes without a response.
    DropResponse,
    /// The request fails with AccessDenied.
    DenyRequest,
    /// A second run starts while the request is blocked.
    StartConcurrentRun,
}

/// One version of the source.
struct ArchiveVersion {
    bytes: Vec<u8>,
    members: FileMap,
}

impl ArchiveVersion {
    /// Generates version `version`. All versions have two member names in common, and each has one unique name.
    fn generate(archive_name: &str, version: u8, build_archive: impl Fn(&FileMap) -> Vec<u8>) -> Self {
        let mut members = build_file_map([(LARGE_MEMBER, vec![version; 9 * MIB])]);
        if !archive_name.starts_with(LARGE_MEMBER) {
            members = merge_files(&members, &generate_small_files(version.into(), 1));
            members.insert(format!("day{version}"), b"rows".to_vec());
        }
        Self { bytes: build_archive(&members), members }
    }
}

/// The version that the interrupted run expands, and the version that was expanded before it, if any.
struct UploadScenario {
    archive_name: &'static str,
    previous: Option<ArchiveVersion>,
    current: ArchiveVersion,
    is_valid: bool,
}

impl UploadScenario {
    fn with_first_upload(archive_name: &'static str, build_archive: impl Fn(&FileMap) -> Vec<u8>) -> Self {
        let current = ArchiveVersion::generate(archive_name, 2, build_archive);
        Self { archive_name, previous: None, current, is_valid: true }
    }

    fn with_reupload(archive_name: &'static str, build_archive: impl Fn(&FileMap) -> Vec<u8>) -> Self {
        let previous = Some(ArchiveVersion::generate(archive_name, 1, &build_archive));
        Self { previous, ..Self::with_first_upload(archive_name, build_archive) }
    }

    fn with_corrupt_crc(mut self) -> Self {
        self.current.bytes = corrupt_gzip_crc(self.current.bytes);
        self.is_valid = false;
        self
    }

    fn get_expected_exit_code(&self) -> i32 {
        i32::from(!self.is_valid)
    }

    fn get_previous_outputs(&self) -> FileMap {
        self.previous.as_ref().map(|version| version.members.clone()).unwrap_or_default()
    }

    /// Creates a fixture in which the previous version is expanded and the current version is uploaded.
    fn create_fixture(&self) -> ExpandFixture {
        let fixture = ExpandFixture::with_s3_dest(self.archive_name);
        if let Some(previous) = &self.previous {
            fixture.upload_source(&previous.bytes).assert_expand_succeeds(&[]);
        }
        fixture.upload_source(&self.current.bytes).clear_request_log();
        fixture
    }

    /// Runs `expand` without faults, and asserts the final state of DEST.
    fn run_to_completion(&self, fixture: &ExpandFixture) {
        fixture.build_expand_command().arg("--prune").assert_exit_code(self.get_expected_exit_code());
        let expected = if self.is_valid { self.current.members.clone() } else { self.get_previous_outputs() };
        fixture.assert_complete(&expected);
    }

    /// Runs `expand` with `interruption` at the 1-based `request_number`. Returns `None` if the process was killed.
    fn run_interrupted(
        &self,
        fixture: &ExpandFixture,
        request_number: usize,
        interruption: Interruption,
    ) -> Option<ProcessOutput> {
        use Interruption::*;
        let fault = match interruption {
            KillBeforeRequest | Terminate | StartConcurrentRun => Fault::BlockRequest,
            KillAfterRequest => Fault::BlockResponse,
            DropResponse => Fault::DropResponse,
            DenyRequest => Fault::ACCESS_DENIED,
        };
        let fault = fixture.inject_fault(RequestMatcher::match_any().with_first_match(request_number), fault);
        let mut process = fixture.build_expand_command().arg("--prune").spawn();
        process.wait_for_fault_or_exit(&fault);
        match interruption {
            _ if process.has_exited() => {}
            KillBeforeRequest | KillAfterRequest => {
                process.kill();
                fault.discard_requests();
                fixture.server().wait_for_disconnects();
                return None;
            }
            Terminate => process.send_signal(Signal::TERM),
            StartConcurrentRun => {
                // The second run either finishes, or polls the checkpoint while the first run has the lease.
                let fourth_poll = match_request(Operation::GetObject, ".checkpoint").with_first_match(4);
                let fourth_poll = fixture.inject_fault(fourth_poll, Fault::from_action(|_| ()));
                let mut second_process = fixture.build_expand_command().arg("--prune").spawn();
                second_process.wait_for_fault_or_exit(&fourth_poll);
                fault.release_requests();
                second_process.wait().assert_exit_code(self.get_expected_exit_code());
            }
            DropResponse | DenyRequest => {}
        }
        fault.release_requests();
        Some(process.wait())
    }

    fn check_interruption(&self, request_number: usize, interruption: Interruption) {
        eprintln!("{interruption:?} at request {request_number}");
        let fixture = self.create_fixture();
        let previous_outputs = self.get_previous_outputs();
        let previous_manifest = fixture.read_manifest();
        let process_output = self.run_interrupted(&fixture, request_number, interruption);

        let outputs = fixture.read_outputs();
        for (key, data) in &outputs {
            let versions = [&previous_outputs, &self.current.members];
            assert!(versions.iter().any(|members| members.get(key) == Some(data)), "{key} matches neither version");
        }
        let contains_all = |members: &FileMap| members.iter().all(|(key, data)| outputs.get(key) == Some(data));
        let has_current_outputs = self.is_valid && contains_all(&self.current.members);
        let has_previous_outputs = contains_all(&previous_outputs);
        assert!(self.is_valid || has_previous_outputs, "a corrupt upload replaced or deleted a previous output");

        let manifest = fixture.read_manifest();
        if manifest.is_some() {
            let is_accurate = if manifest == previous_manifest { has_previous_outputs } else { has_current_outputs };
            assert!(is_accurate, "the manifest lists outputs that are missing or have other content");
        }
        if let Some(output) = process_output {
            let is_recoverable = matches!(interruption, Interruption::DropResponse | Interruption::StartConcurrentRun);
            let is_exit_code_correct = match output.exit_code {
                0 => has_current_outputs,
                1 | 75 => !(self.is_valid && is_recoverable),
                _ => false,
            };
            assert!(is_exit_code_correct, "{}", output.format_summary());
        }
        self.run_to_completion(&fixture);
    }

    fn check_all_interruptions(&self) {
        use Interruption::*;
        let fixture = self.create_fixture();
        self.run_to_completion(&fixture);
        let request_count = fixture.server().get_request_log().len();
        let is_exhaustive = std::env::var_os("S3UNPACK_TEST_EVERY_REQUEST").is_some();
        let sample_size = if is_exhaustive { request_count } else { SAMPLED_REQUEST_COUNT };
        let mut rng = fastrand::Rng::with_seed(self.current.bytes.len() as u64);
        let interruptions =
            [KillBeforeRequest, KillAfterRequest, Terminate, DropResponse, DenyRequest, StartConcurrentRun];
        for interruption in interruptions {
            for request_number in rng.choose_multiple(1..=request_count, sample_size) {
                self.check_interruption(request_number, interruption);
            }
        }
    }
}

fn build_tar_gz(members: &FileMap) -> Vec<u8> {
    compress_gzip(build_tar(members))
}

#[test]
fn interrupted_first_zip_upload_completes_on_rerun() {
    UploadScenario::with_first_upload("a.zip", |members| build_stored_zip(members)).check_all_interruptions();
}

#[test]
fn interrupted_zip_reupload_completes_on_rerun() {
    UploadScenario::with_reupload("a.zip", |members| build_zip(members)).check_all_interruptions();
}

#[test]
fn interrupted_stream_reupload_completes_on_rerun() {
    let build_stream = |members: &FileMap| compress_gzip(&members[LARGE_MEMBER]);
    UploadScenario::with_reupload("large.bin.gz", build_stream).check_all_interruptions();
}

#[test]
fn interrupted_compressed_tar_reupload_completes_on_rerun() {
    UploadScenario::with_reupload("a.tar.gz", build_tar_gz).check_all_interruptions();
}

#[test]
fn interrupted_corrupt_first_upload_is_rolled_back_on_rerun() {
    UploadScenario::with_first_upload("a.tar.gz", build_tar_gz).with_corrupt_crc().check_all_interruptions();
}

#[test]
fn interrupted_corrupt_reupload_keeps_previous_outputs() {
    UploadScenario::with_reupload("a.tar.gz", build_tar_gz).with_corrupt_crc().check_all_interruptions();
}
