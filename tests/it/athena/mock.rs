//! A mock Athena API with scripted responses, on the same port as a simulated bucket.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::*;

/// The key of Athena's result file for the first query, whose ID is `q1`. Later queries are `q2` and so on.
pub const RESULT_KEY: &str = "athena/q1.csv";
pub const RESULT_CSV: &str = "\"n\",\"note\"\n\"1\",\"two\nlines\"\n\"2\",\n";
const TARGET_PREFIX: &str = "AmazonAthena.";

/// Creates a bucket that contains the result files of the first query, and a mock Athena on its server.
pub fn create_bucket_with_athena() -> (TestBucket, MockAthena) {
    let bucket = TestBucket::create_simulated();
    bucket.put_object(RESULT_KEY, RESULT_CSV);
    bucket.put_object(&format!("{RESULT_KEY}.metadata"), "binary");
    let athena = MockAthena::install(&bucket);
    (bucket, athena)
}

pub struct MockAthena {
    state: Arc<Mutex<MockState>>,
}

#[derive(Default)]
struct MockState {
    /// Scripted responses, each of which replaces the default response to one request.
    queued_responses: Vec<QueuedResponse>,
    /// Field overrides, each for one GetQueryExecution response. By default the query has succeeded.
    queued_executions: VecDeque<Value>,
    /// The action and body of every request.
    requests: Vec<(String, Value)>,
    /// The distinct request tokens, one per query.
    request_tokens: Vec<Value>,
}

struct QueuedResponse {
    action: &'static str,
    status: u16,
    body: Value,
}

impl MockAthena {
    fn install(bucket: &TestBucket) -> Self {
        let athena = Self { state: Arc::default() };
        let state = Arc::clone(&athena.state);
        let matcher = RequestMatcher::match_any().with_predicate(|_, request| {
            request.get_header("x-amz-target").is_some_and(|target| target.starts_with(TARGET_PREFIX))
        });
        let handler = Fault::from_handler(move |_, request| {
            let action = request.get_header("x-amz-target").unwrap().trim_start_matches(TARGET_PREFIX);
            state.lock().handle_request(action, serde_json::from_str(&request.get_body_text()).unwrap())
        });
        bucket.server().inject_fault(matcher.without_match_limit(), handler);
        athena
    }

    pub fn queue_response(&self, action: &'static str, status: u16, body: Value) {
        self.state.lock().queued_responses.push(QueuedResponse { action, status, body });
    }

    /// Queues a GetQueryExecution response in which `fields` replace those of a successful execution.
    pub fn queue_execution(&self, fields: Value) {
        self.state.lock().queued_executions.push_back(fields);
    }

    pub fn queue_states<'a>(&self, states: impl IntoIterator<Item = &'a str>) {
        for state in states {
            self.queue_execution(json!({"Status": {"State": state}}));
        }
    }

    pub fn queue_failure(&self, reason: &str, is_retryable: bool) {
        let status =
            json!({"State": "FAILED", "StateChangeReason": reason, "AthenaError": {"Retryable": is_retryable}});
        self.queue_execution(json!({"Status": status}));
    }

    pub fn clear_queued_executions(&self) {
        self.state.lock().queued_executions.clear();
    }

    /// Returns the bodies of the requests for `action`.
    pub fn get_requests(&self, action: &str) -> Vec<Value> {
        let state = self.state.lock();
        state
            .requests
            .iter()
            .filter(|(request_action, _)| request_action == action)
            .map(|(_, body)| body.clone())
            .collect()
    }

    /// Returns the number of queries. Requests with the same token count as one.
    pub fn count_queries(&self) -> usize {
        self.state.lock().request_tokens.len()
    }
}

impl MockState {
    fn handle_request(&mut self, action: &str, request: Value) -> Response {
        self.requests.push((action.into(), request.clone()));
        if let Some(index) = self.queued_responses.iter().position(|response| response.action == action) {
            let response = self.queued_responses.remove(index);
            return Response::from_text(response.status, response.body.to_string());
        }
        let body = match action {
            "StartQueryExecution" => self.start_query(&request["ClientRequestToken"]),
            "GetQueryExecution" => self.describe_query(request["QueryExecutionId"].as_str().unwrap()),
            _ => json!({}),
        };
        Response::from_text(200, body.to_string())
    }

    fn start_query(&mut self, token: &Value) -> Value {
        if !self.request_tokens.contains(token) {
            self.request_tokens.push(token.clone());
        }
        let query_index = self.request_tokens.iter().position(|existing_token| existing_token == token).unwrap();
        json!({"QueryExecutionId": format!("q{}", query_index + 1)})
    }

    fn describe_query(&mut self, query_id: &str) -> Value {
        let mut execution = json!({
            "QueryExecutionId": query_id,
            "Status": {"State": "SUCCEEDED"},
            "Statistics": {"DataScannedInBytes": 2048},
            "ResultConfiguration": {"OutputLocation": format!("s3://bucket/athena/{query_id}.csv")},
        });
        if let Some(Value::Object(fields)) = self.queued_executions.pop_front() {
            execution.as_object_mut().unwrap().extend(fields);
        }
        json!({"QueryExecution": execution})
    }
}
