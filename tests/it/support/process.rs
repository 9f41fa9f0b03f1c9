//! A handle to a child process, and assertions on its output after it has exited.
//!
//! Output goes to temporary files, so a child never blocks on a full pipe. Dropping the handle kills the child.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use s3sim::FaultHandle;
use s3unpack_core::ErrorKind;
use serde_json::Value;

/// The timeout of every wait. It is long enough that only a failing test reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A child process. Dropping the handle sends it SIGKILL.
pub struct RunningProcess {
    child: Child,
    formatted_args: String,
    stdout: File,
    stderr: File,
}

impl RunningProcess {
    pub(super) fn spawn(mut command: Command) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        let stderr = tempfile::tempfile().unwrap();
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let formatted_args = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { child: command.spawn().unwrap(), formatted_args, stdout, stderr }
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGTERM and waits for the process to exit.
    #[track_caller]
    pub fn terminate(self) -> ProcessOutput {
        self.send_signal(Signal::TERM);
        self.wait()
    }

    /// Sends SIGKILL and waits for the process to exit.
    pub fn kill(self) {
        drop(self);
    }

    /// Polls `condition` until it returns true. Panics if the process exits or the timeout expires first.
    #[track_caller]
    pub fn wait_until(&mut self, mut condition: impl FnMut() -> bool) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            // Sampled before `condition`, so that a process that satisfies the condition and then exits passes.
            let is_last_poll = self.has_exited() || Instant::now() > deadline;
            if condition() {
                return;
            }
            assert!(
                !is_last_poll,
                "the process exited or {WAIT_TIMEOUT:?} elapsed before the condition was true: {}",
                self.kill_and_collect_output().format_summary()
            );
            sleep(POLL_INTERVAL);
        }
    }

    /// Waits until a request triggers `fault`. Panics if the process exits first.
    #[track_caller]
    pub fn wait_for_fault(&mut self, fault: &FaultHandle) {
        self.wait_until(|| fault.hit_count() > 0);
    }

    /// Waits until a request triggers `fault` or the process exits.
    pub fn wait_for_fault_or_exit(&mut self, fault: &FaultHandle) {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !self.has_exited() && Instant::now() < deadline && !fault.wait_for_hits_with_timeout(1, POLL_INTERVAL) {}
    }

    /// Waits for the process to exit, and asserts that none of its threads panicked.
    #[track_caller]
    pub fn wait(mut self) -> ProcessOutput {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        while !self.has_exited() {
            assert!(
                Instant::now() < deadline,
                "the process did not exit within {WAIT_TIMEOUT:?}: {}",
                self.kill_and_collect_output().format_summary()
            );
            sleep(POLL_INTERVAL);
        }
        let output = self.kill_and_collect_output();
        assert!(!output.stderr.contains("panicked at"), "the process panicked: {}", output.format_summary());
        output
    }

    /// Returns whether the process has exited.
    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Kills the process if it is still running, and reads its exit status and output.
    fn kill_and_collect_output(&mut self) -> ProcessOutput {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        ProcessOutput {
            exit_code: status.code().or(status.signal().map(|signal| 128 + signal)).unwrap(),
            stdout: read_from_start(&mut self.stdout),
            stderr: String::from_utf8_lossy(&read_from_start(&mut self.stderr)).into_owned(),
            formatted_args: self.formatted_args.clone(),
        }
    }
}

impl Drop for RunningProcess {
    fn drop(&mut self) {
        self.kill_and_collect_output();
    }
}

fn read_from_start(file: &mut File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

/// The exit code and the output of a process that has exited.
pub struct ProcessOutput {
    /// The exit code, or 128 plus the number of the signal that terminated the process.
    pub exit_code: i32,
    /// The standard output.
    pub stdout: Vec<u8>,
    /// The standard error, with invalid UTF-8 replaced.
    pub stderr: String,
    formatted_args: String,
}

impl ProcessOutput {
    /// Asserts that the exit code is `expected_code`.
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert!(self.exit_code == expected_code, "expected exit code {expected_code}: {}", self.format_summary());
        self
    }

    /// Asserts that stderr contains `substring`.
    #[track_caller]
    pub fn assert_stderr_contains(self, substring: &str) -> Self {
        assert!(self.stderr.contains(substring), "expected {substring:?} on stderr: {}", self.format_summary());
        self
    }

    /// Asserts that both the `--json` output and stderr report a failure of the member whose path or key is `name`.
    #[track_caller]
    pub fn assert_member_failed(self, name: &str) -> Self {
        let is_match =
            |event: &Value| (event["member"] == name || event["key"] == name) && event["outcome"] == "failed";
        let has_match = self.find_events("member").iter().any(is_match);
        assert!(has_match, "expected member {name:?} to fail: {}", self.format_summary());
        self.assert_stderr_contains(name)
    }

    /// Asserts that the `--json` output reports at least one error, and that every error has `expected_kind`.
    #[track_caller]
    pub fn assert_error_kind(self, expected_kind: ErrorKind) -> Self {
        let actual_kinds = self.collect_error_kinds();
        let is_match = !actual_kinds.is_empty() && actual_kinds.iter().all(|kind| *kind == expected_kind);
        assert!(is_match, "expected only {expected_kind:?} errors, got {actual_kinds:?}: {}", self.format_summary());
        self
    }

    /// Asserts that the `--json` output reports an error of `expected_kind` for the member whose path or key is `name`.
    #[track_caller]
    pub fn assert_member_error(self, name: &str, expected_kind: ErrorKind) -> Self {
        let is_match = |event: &Value| {
            (event["member"] == name || event["key"] == name) && parse_error_kind(event) == Some(expected_kind)
        };
        let has_match = self.find_events("member").iter().any(is_match);
        assert!(has_match, "expected a {expected_kind:?} error for member {name:?}: {}", self.format_summary());
        self
    }

    /// Returns the kind of each error in the `--json` output, for members and archives, in output order.
    #[track_caller]
    pub fn collect_error_kinds(&self) -> Vec<ErrorKind> {
        self.parse_json_lines().iter().filter_map(parse_error_kind).collect()
    }

    /// Returns the `--json` events of `event_type`: `member`, `archive`, `warning` or `summary`.
    #[track_caller]
    pub fn find_events(&self, event_type: &str) -> Vec<Value> {
        self.parse_json_lines().into_iter().filter(|event| event["event"] == event_type).collect()
    }

    /// Returns stdout as text, with invalid UTF-8 replaced.
    pub fn get_stdout_text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Parses stdout as JSON Lines.
    #[track_caller]
    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.get_stdout_text().lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Formats the arguments, the exit code and the truncated output for an assertion message.
    pub fn format_summary(&self) -> String {
        let Self { formatted_args, exit_code, stderr, .. } = self;
        let stdout = self.get_stdout_text();
        format!("{formatted_args} exited with code {exit_code}\nstdout: {stdout:.2000}\nstderr: {stderr:.4000}")
    }
}

/// Returns `error.kind` of a `--json` event, or `None` if the event has no error.
fn parse_error_kind(event: &Value) -> Option<ErrorKind> {
    let kind = event.get("error")?.get("kind")?;
    Some(serde_json::from_value(kind.clone()).unwrap())
}
