//! Runs `s3unpack-lambda` against mocks of the Lambda Runtime API and of the Invoke API, which it calls to continue.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use s3sim::{Fault, MockServer, RequestMatcher, Response};
use serde_json::{Value, json};

use super::bucket::TestBucket;
use super::command::TestCommand;
use super::process::{ProcessOutput, RunningProcess};

const FUNCTION_ARN: &str = "arn:aws:lambda:us-east-1:123456789012:function:expander";
/// Lambda's maximum timeout.
const MAX_TIMEOUT_SECONDS: u64 = 900;

/// One process of the function, with its mock APIs.
pub struct LambdaHarness {
    process: RunningProcess,
    invocations: mpsc::Sender<PendingInvocation>,
    captured: Arc<Mutex<CapturedPayloads>>,
    /// The mock Invoke API. It is a separate server, so that a test can inject faults into Invoke only.
    pub invoke_api: MockServer,
    _runtime_api: MockServer,
}

/// An event that the function has not yet fetched from the Runtime API.
struct PendingInvocation {
    event: Value,
    timeout: Duration,
}

/// The payloads that the function has posted.
#[derive(Default)]
struct CapturedPayloads {
    /// The response or the error of each invocation.
    results: VecDeque<Result<Value, Value>>,
    /// The payload of each asynchronous Invoke request.
    continuations: Vec<Value>,
}

impl LambdaHarness {
    /// Builds the command for a 128 MB function that expands `in/` into `out/` in `bucket`.
    pub fn build_command(bucket: &TestBucket) -> TestCommand {
        Self::configure_command(TestCommand::new(Self::get_binary_path()), bucket)
    }

    /// Returns `S3UNPACK_TEST_LAMBDA_BIN` if it is set, and otherwise the binary that Cargo built.
    pub fn get_binary_path() -> OsString {
        std::env::var_os("S3UNPACK_TEST_LAMBDA_BIN").unwrap_or(env!("CARGO_BIN_EXE_s3unpack-lambda").into())
    }

    /// Sets the function's environment variables on `command`, which may be a wrapper such as a Lambda emulator.
    pub fn configure_command(command: TestCommand, bucket: &TestBucket) -> TestCommand {
        command
            .with_endpoint(&bucket.endpoint())
            .env("AWS_LAMBDA_FUNCTION_NAME", "expander")
            .env("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST")
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128")
            .env("S3UNPACK_DEST", bucket.format_url("out/"))
            .env("S3UNPACK_SOURCE_PREFIX", "in/")
    }

    /// Starts the mock APIs and spawns `command`, which comes from [`Self::build_command`].
    pub fn start(command: TestCommand) -> Self {
        let (invocations, invocation_receiver) = mpsc::channel();
        let captured = Arc::default();
        let runtime_api = start_runtime_api(invocation_receiver, Arc::clone(&captured));
        let invoke_api = start_invoke_api(Arc::clone(&captured));
        let process = command
            .env("AWS_LAMBDA_RUNTIME_API", runtime_api.endpoint().trim_start_matches("http://"))
            .env("AWS_ENDPOINT_URL_LAMBDA", invoke_api.endpoint())
            .spawn();
        Self { process, invocations, captured, invoke_api, _runtime_api: runtime_api }
    }

    /// Invokes the function with `event` and the maximum timeout. Returns its response or its error.
    #[track_caller]
    pub fn invoke(&mut self, event: Value) -> Result<Value, Value> {
        self.invoke_with_timeout(MAX_TIMEOUT_SECONDS, event)
    }

    /// Invokes the function with `event` and a deadline `timeout_seconds` away. Returns its response or its error.
    #[track_caller]
    pub fn invoke_with_timeout(&mut self, timeout_seconds: u64, event: Value) -> Result<Value, Value> {
        self.invocations.send(PendingInvocation { event, timeout: Duration::from_secs(timeout_seconds) }).unwrap();
        self.process.wait_until(|| !self.captured.lock().results.is_empty());
        self.captured.lock().results.pop_front().unwrap()
    }

    /// Removes and returns the continuation events that the function has sent to itself.
    pub fn take_continuations(&self) -> Vec<Value> {
        std::mem::take(&mut self.captured.lock().continuations)
    }

    /// Terminates the process and returns its output, which contains its log.
    pub fn stop(self) -> ProcessOutput {
        self.process.terminate()
    }
}

/// Starts a Runtime API that serves `invocations` to GET requests and records the results that are posted.
fn start_runtime_api(
    invocations: mpsc::Receiver<PendingInvocation>,
    captured: Arc<Mutex<CapturedPayloads>>,
) -> MockServer {
    let invocations = Mutex::new(invocations);
    let handler = Fault::from_handler(move |_, request| {
        if request.method == "POST" {
            let body = serde_json::from_str(&request.get_body_text()).unwrap();
            captured.lock().results.push_back(if request.key.ends_with("/error") { Err(body) } else { Ok(body) });
            return Response::from_text(202, "");
        }
        let Ok(invocation) = invocations.lock().recv() else { return Response::from_text(410, "") };
        let deadline = (SystemTime::now() + invocation.timeout).duration_since(UNIX_EPOCH).unwrap();
        Response::from_text(200, invocation.event.to_string())
            .with_header("lambda-runtime-aws-request-id", "request-1")
            .with_header("lambda-runtime-invoked-function-arn", FUNCTION_ARN)
            .with_header("lambda-runtime-deadline-ms", deadline.as_millis())
    });
    let server = MockServer::start().unwrap();
    server.inject_fault(RequestMatcher::match_any().without_match_limit(), handler);
    server
}

/// Starts an Invoke API that records the payloads of asynchronous invocations of the function.
fn start_invoke_api(captured: Arc<Mutex<CapturedPayloads>>) -> MockServer {
    let async_invocations = RequestMatcher::match_any()
        .with_key(":function:expander/invocations")
        .with_predicate(|_, request| request.get_header("x-amz-invocation-type") == Some("Event"))
        .without_match_limit();
    let handler = Fault::from_handler(move |_, request| {
        captured.lock().continuations.push(serde_json::from_str(&request.get_body_text()).unwrap());
        Response::from_text(202, "")
    });
    let server = MockServer::start().unwrap();
    server.inject_fault(async_invocations, handler);
    server
}

/// Builds an S3 event notification with one `ObjectCreated:Put` record for each of `keys`.
pub fn build_s3_notification(bucket: &TestBucket, keys: &[&str]) -> Value {
    let build_record = |key: &&str| {
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC).to_string().replace("%20", "+");
        json!({"eventName": "ObjectCreated:Put", "s3": {"bucket": {"name": bucket.name}, "object": {"key": key}}})
    };
    json!({"Records": keys.iter().map(build_record).collect::<Vec<_>>()})
}
