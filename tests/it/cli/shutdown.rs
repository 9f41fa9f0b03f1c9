//! SIGTERM and `--time-limit` while an output stream is blocked or a service does not respond.

use std::io::Read;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::fixtures::{build_stored_zip, build_zip};
use crate::support::*;

/// The timeout of every wait. Only a failing test reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);
/// The output for this many members far exceeds the capacity of a pipe and of the process's output queue.
const MEMBER_COUNT: usize = 3000;

/// Uploads a zip whose members have names of 200 bytes that start with `name_prefix`.
fn upload_large_listing(name_prefix: &str) -> ExpandFixture {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    fixture.upload_source(build_stored_zip((0..MEMBER_COUNT).map(|index| (format!("{name_prefix}{index:0200}"), ""))));
    fixture
}

/// Starts `command` with stdout and stderr connected to pipes that are never read.
fn spawn_with_pipes(command: TestCommand) -> Child {
    command.into_command().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Waits until the number of unread bytes in `pipe` is nonzero and constant.
fn wait_until_full(pipe: impl std::os::fd::AsFd) {
    let deadline = Instant::now() + TIMEOUT;
    let mut previous_len = 0;
    loop {
        std::thread::sleep(Duration::from_millis(500));
        let len = rustix::io::ioctl_fionread(&pipe).unwrap();
        if len > 0 && len == previous_len {
            return;
        }
        assert!(Instant::now() < deadline, "the pipe did not fill within {TIMEOUT:?}");
        previous_len = len;
    }
}

fn wait_for_exit_code(mut child: Child) -> Option<i32> {
    let deadline = Instant::now() + TIMEOUT;
    while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().unwrap();
    child.wait().unwrap().code()
}

#[test]
fn sigterm_stops_a_job_whose_stdout_is_blocked() {
    let fixture = upload_large_listing("");
    let child = spawn_with_pipes(fixture.build_expand_command().arg("--json"));
    wait_until_full(child.stdout.as_ref().unwrap());
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(wait_for_exit_code(child), Some(75));
    assert!(!fixture.read_state().is_empty(), "no checkpoint was saved");
}

#[test]
fn sigterm_stops_a_job_whose_stderr_is_blocked() {
    let fixture = upload_large_listing("../");
    let child = spawn_with_pipes(fixture.build_expand_command());
    wait_until_full(child.stderr.as_ref().unwrap());
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert!(matches!(wait_for_exit_code(child), Some(1 | 75)));
}

#[test]
fn time_limit_stops_a_dry_run_whose_stdout_is_blocked() {
    let fixture = upload_large_listing("");
    let child = spawn_with_pipes(fixture.build_expand_command().args(["--dry-run", "--time-limit=2s"]));
    assert!(matches!(wait_for_exit_code(child), Some(1 | 75)));
}

#[test]
fn reader_that_pauses_receives_every_line() {
    let fixture = upload_large_listing("");
    let mut child = spawn_with_pipes(fixture.build_expand_command().args(["--dry-run", "--json"]));
    let mut stdout = child.stdout.take().unwrap();
    wait_until_full(&stdout);
    let mut text = String::new();
    stdout.read_to_string(&mut text).unwrap();
    assert_eq!(text.matches(r#"{"event":"member""#).count(), MEMBER_COUNT);
    assert_eq!(wait_for_exit_code(child), Some(0));
}

/// Starts `command` with a server for `endpoint_variable` that never responds, and sends SIGTERM during the request.
fn terminate_during_stalled_request(command: TestCommand, endpoint_variable: &str) -> ProcessOutput {
    let service = MockServer::start().unwrap();
    let fault = service.inject_fault(RequestMatcher::match_any().without_match_limit(), Fault::BlockRequest);
    let mut process = command.env(endpoint_variable, service.endpoint()).spawn();
    process.wait_for_fault(&fault);
    process.terminate()
}

#[test]
fn sigterm_during_a_stalled_notification_keeps_the_source() {
    for (target, endpoint_variable) in [
        ("arn:aws:sns:us-east-1:1:topic", "AWS_ENDPOINT_URL_SNS"),
        ("http://127.0.0.1/1/queue", "AWS_ENDPOINT_URL_SQS"),
    ] {
        let fixture = ExpandFixture::with_s3_dest("a.zip");
        fixture.upload_source(build_zip([("a", "1")]));
        let command = fixture.build_expand_command().args(["--delete-source", "--notify", target]);
        terminate_during_stalled_request(command, endpoint_variable).assert_exit_code(75);
        assert!(fixture.has_source());
    }
}

#[test]
fn sigterm_stops_a_job_that_waits_for_its_secret() {
    let fixture = ExpandFixture::with_s3_dest("a.zip");
    let command = fixture.upload_source(build_zip([("a", "1")])).build_expand_command().arg("--password-secret=name");
    terminate_during_stalled_request(command, "AWS_ENDPOINT_URL_SECRETS_MANAGER").assert_exit_code(75);
}
