//! Runs jobs through the library, for triggers and sinks that the command line lacks, and interrupts runs.

use std::sync::Arc;
use std::thread::JoinHandle;

use aws_config::{Region, SdkConfig};
use aws_sdk_s3::config::{Credentials, SharedCredentialsProvider};
use s3unpack::{Control, Job, Options, Report, Trigger};
use s3unpack_engine::sink::Sink;
use s3unpack_engine::{Engine, JobConfig};
use s3unpack_store::Connector;
use s3unpack_tables::ConversionSink;

use crate::support::fixtures::{build_tar, compress_gzip_at_level, corrupt_gzip_crc};
use crate::support::{
    ExpandFixture, Fault, FaultHandle, MIB, MockServer, Operation, RequestMatcher, RunningProcess, TestBucket,
    TestCommand, get_credentials,
};

/// The first member of [`build_corrupt_tar_gz`].
pub const FIRST_MEMBER: (&str, &str) = ("first.csv", "id,name\n1,a\n");

/// A job that runs in this process, from `in/SOURCE` to `out/` in one bucket.
pub struct LibraryJob {
    pub job: Job,
    pub options: Options,
    pub control: Control,
    /// Replaces the sink that `options` specify.
    pub sink: Option<Arc<dyn Sink>>,
}

impl LibraryJob {
    pub fn new(bucket: &TestBucket, source: &str, trigger: Trigger) -> Self {
        let parse_location = |key: &str| bucket.format_url(key).parse().unwrap();
        let mut job = Job::new(parse_location(&format!("in/{source}")), parse_location("out/"));
        if trigger.is_event() {
            job.source_prefix = Some("in/".parse().unwrap());
        }
        job.trigger = trigger;
        let mut options = Options::default();
        options.store.endpoint_url = Some(bucket.endpoint());
        Self { job, options, control: Control::default(), sink: None }
    }

    pub fn spawn(self) -> JoinHandle<Report> {
        std::thread::spawn(move || self.run())
    }

    pub fn run(self) -> Report {
        let (access_key, secret_key) = get_credentials();
        let credentials = Credentials::new(access_key, secret_key, None, None, "test");
        let sdk_config = SdkConfig::builder()
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .region(Region::from_static("us-east-1"))
            .build();
        let engine = Engine::new(Connector::with_sdk_config(self.options.store, sdk_config).unwrap(), None).unwrap();
        let sink = self.sink.unwrap_or_else(|| Arc::new(ConversionSink::new(self.options.convert).unwrap()));
        let config = JobConfig::new(self.options.read, self.options.write, sink).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(engine.expand(&self.job, &config, &self.control)).unwrap()
    }

    #[track_caller]
    pub fn assert_success(self) -> Report {
        let report = self.run();
        assert!(report.is_success(), "{report:?}");
        report
    }
}

/// Returns the command that runs the job of a bucket event for the fixture's source.
pub fn build_event_command(fixture: &ExpandFixture) -> TestCommand {
    fixture.build_expand_command().args(["--source-prefix", "in/"])
}

/// Returns a CSV whose header and rows have 10 bytes each.
pub fn build_numbered_csv(marker: char, row_count: usize) -> String {
    (0..row_count).fold("number,id\n".to_owned(), |csv, index| csv + &format!("{index:07},{marker}\n"))
}

pub fn match_puts(key_substring: &str) -> RequestMatcher {
    RequestMatcher::from_operation(Operation::PutObject).with_key(key_substring)
}

/// Returns a handle that counts the selected requests, which are executed as usual.
pub fn observe_requests(server: &MockServer, matcher: RequestMatcher) -> FaultHandle {
    server.inject_fault(matcher.without_match_limit(), Fault::from_action(|_| {}))
}

/// Kills `process`, and waits until none of its requests can have an effect.
pub fn kill_process(server: &MockServer, process: RunningProcess) {
    drop(process);
    server.clear_faults();
    server.wait_for_disconnects();
}

/// Returns a tar.gz of [`FIRST_MEMBER`] and a member of 16 MiB, with an incorrect CRC-32.
pub fn build_corrupt_tar_gz() -> Vec<u8> {
    let (first_path, first_content) = FIRST_MEMBER;
    let tar = build_tar([(first_path, first_content.as_bytes()), ("large.bin", &vec![7; 16 * MIB])]);
    corrupt_gzip_crc(compress_gzip_at_level(0, tar))
}

/// Starts `command` on [`build_corrupt_tar_gz`]. Returns when the run has written its first member and one part, and
/// is blocked before the CRC-32.
pub fn start_blocked_before_checksum(fixture: &ExpandFixture, command: TestCommand) -> (RunningProcess, FaultHandle) {
    fixture.upload_source(build_corrupt_tar_gz());
    let blocked_reads = fixture.block_requests(fixture.match_source_reads(8 * MIB..usize::MAX));
    let mut process = command.args(["--memory", "64MiB"]).spawn();
    process.wait_until(|| {
        let log = fixture.server().get_request_log();
        log.iter().any(|request| request.operation == Operation::UploadPart)
            && log
                .iter()
                .any(|request| request.operation == Operation::PutObject && request.key.ends_with(FIRST_MEMBER.0))
    });
    (process, blocked_reads)
}
