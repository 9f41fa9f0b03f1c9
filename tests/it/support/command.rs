//! Builds commands that run a real binary in a clean environment.
//!
//! Every command has dummy credentials, a loopback AWS endpoint and the instance metadata service disabled, so a test
//! cannot reach AWS.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use s3sim::MockServer;
use s3unpack_core::ErrorKind;

use super::environment::get_credentials;
use super::process::{ProcessOutput, RunningProcess};

/// The empty simulator that receives the requests of commands that set no endpoint.
static DEFAULT_SERVER: LazyLock<MockServer> = LazyLock::new(|| MockServer::start().unwrap());

/// A by-value builder around [`Command`], with assertions on the exit code.
#[must_use]
pub struct TestCommand(Command);

impl TestCommand {
    /// Creates a command for the `s3unpack` binary that Cargo built, or for `S3UNPACK_TEST_BIN` if it is set.
    pub fn from_s3unpack_binary() -> Self {
        let cargo_binary = option_env!("CARGO_BIN_EXE_s3unpack").unwrap_or("s3unpack");
        Self::new(env::var_os("S3UNPACK_TEST_BIN").unwrap_or(cargo_binary.into()))
    }

    /// Creates a command for `program`. It inherits only `PATH` from this process's environment.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let (access_key, secret_key) = get_credentials();
        let mut command = Command::new(program);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap_or_default()).stdin(Stdio::null());
        command.envs([
            ("AWS_ACCESS_KEY_ID", access_key.as_str()),
            ("AWS_SECRET_ACCESS_KEY", &secret_key),
            ("AWS_REGION", "us-east-1"),
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_CONFIG_FILE", "/dev/null"),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ]);
        Self(command).with_endpoint(&DEFAULT_SERVER.endpoint())
    }

    /// Sets the endpoint of every AWS service to `url`.
    pub fn with_endpoint(self, url: &str) -> Self {
        self.env("AWS_ENDPOINT_URL", url)
    }

    /// Adds an argument, as [`Command::arg`] does.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments, as [`Command::args`] does.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    /// Sets an environment variable, as [`Command::env`] does.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Sets the working directory, as [`Command::current_dir`] does.
    pub fn current_dir(mut self, directory: impl AsRef<Path>) -> Self {
        self.0.current_dir(directory);
        self
    }

    /// Returns the underlying [`Command`], for tests that need pipes.
    pub fn into_command(self) -> Command {
        self.0
    }

    /// Starts the process without waiting for it.
    pub fn spawn(self) -> RunningProcess {
        RunningProcess::spawn(self.0)
    }

    /// Runs the process to completion, and accepts any exit code.
    #[track_caller]
    pub fn run(self) -> ProcessOutput {
        self.spawn().wait()
    }

    /// Runs the process to completion and asserts that it exits with `expected_code`.
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> ProcessOutput {
        self.run().assert_exit_code(expected_code)
    }

    /// Runs the process to completion and asserts that it exits with code 0.
    #[track_caller]
    pub fn assert_success(self) -> ProcessOutput {
        self.assert_exit_code(0)
    }

    /// Runs the process with `--json`, and asserts exit code 1 and that every reported error has `expected_kind`.
    #[track_caller]
    pub fn assert_failure(self, expected_kind: ErrorKind) -> ProcessOutput {
        self.arg("--json").assert_exit_code(1).assert_error_kind(expected_kind)
    }
}
