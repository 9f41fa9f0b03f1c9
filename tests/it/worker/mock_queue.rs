//! An SQS endpoint that delivers each message once, and whose operations a test can make fail or stall.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{Fault, MockServer, RequestMatcher, Response, TestBucket, TestCommand};

/// The delay that simulates the wait time of a long poll.
const EMPTY_POLL_DELAY: Duration = Duration::from_millis(50);

pub struct MockQueue {
    server: MockServer,
    pub state: Arc<Mutex<QueueState>>,
}

#[derive(Default)]
pub struct QueueState {
    pub undelivered_bodies: VecDeque<String>,
    pub deleted_count: usize,
    /// The bodies of the accepted SendMessage requests.
    pub notifications: Vec<Value>,
    pub rejects_sends: bool,
    pub rejected_send_count: usize,
    /// Requests for this operation get no response.
    pub stalled_operation: Option<&'static str>,
    pub stalled_request_count: usize,
}

impl MockQueue {
    pub fn start() -> Self {
        let server = MockServer::start().unwrap();
        let state = Arc::new(Mutex::new(QueueState::default()));
        let server_state = Arc::clone(&state);
        let handler = Fault::from_handler(move |_, request| {
            let operation = request.get_header("x-amz-target").unwrap().trim_start_matches("AmazonSQS.");
            handle_request(&server_state, operation, &serde_json::from_str(&request.get_body_text()).unwrap())
        });
        server.inject_fault(RequestMatcher::match_any().without_match_limit(), handler);
        Self { server, state }
    }

    pub fn send_message(&self, body: &Value) {
        self.state.lock().undelivered_bodies.push_back(body.to_string());
    }

    /// Adds this endpoint to `command`, with `--notify`.
    pub fn add_notify_option(&self, command: TestCommand) -> TestCommand {
        let endpoint = self.server.endpoint();
        command.env("AWS_ENDPOINT_URL_SQS", &endpoint).arg(format!("--notify={endpoint}/1/notifications"))
    }

    /// Builds the command for a worker that reads this queue and expands `in/` into `out/`.
    pub fn build_worker_command(&self, bucket: &TestBucket) -> TestCommand {
        let endpoint = self.server.endpoint();
        let queue_option = format!("--queue={endpoint}/1/events");
        let arguments = ["worker", &queue_option, "--source-prefix=in", &bucket.format_url("out/")];
        bucket.build_command().env("AWS_ENDPOINT_URL_SQS", &endpoint).args(arguments)
    }
}

fn handle_request(shared_state: &Mutex<QueueState>, operation: &str, request: &Value) -> Response {
    let mut state = shared_state.lock();
    if state.stalled_operation == Some(operation) {
        state.stalled_request_count += 1;
        drop(state);
        loop {
            std::thread::park();
        }
    }
    let mut response = json!({});
    match operation {
        "ReceiveMessage" if state.undelivered_bodies.is_empty() => {
            drop(state);
            std::thread::sleep(EMPTY_POLL_DELAY);
        }
        "ReceiveMessage" => {
            let max_count = request["MaxNumberOfMessages"].as_u64().unwrap() as usize;
            let count = max_count.min(state.undelivered_bodies.len());
            let build_message = |body| json!({"MessageId": "id", "ReceiptHandle": "handle", "Body": body});
            response["Messages"] = state.undelivered_bodies.drain(..count).map(build_message).collect();
        }
        "DeleteMessage" => state.deleted_count += 1,
        "SendMessage" if state.rejects_sends => {
            state.rejected_send_count += 1;
            return Response::from_text(403, json!({"__type": "AccessDenied", "message": "denied"}).to_string());
        }
        "SendMessage" => {
            state.notifications.push(serde_json::from_str(request["MessageBody"].as_str().unwrap()).unwrap())
        }
        _ => {}
    }
    Response::from_text(200, response.to_string())
}
