//! The engine's HTTP client in the model test. It executes requests in this process and injects the run's fault.
//!
//! A kill is simulated by rejecting every later request of the run without executing it.

use std::fmt;
use std::io;
use std::sync::Arc;

use aws_sdk_s3::config::http::{HttpRequest, HttpResponse};
use aws_sdk_s3::primitives::{ByteStream, SdkBody};
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::result::ConnectorError;
use parking_lot::Mutex;
use s3sim::{Operation, Request, Response};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::archive::BUCKET;
use super::state::{Model, RunId, check_rule};
use super::step::{FaultKind, RunSpec};
use super::write_rules::execute_checked_request;

/// Other runs take at least this long on S3, and much less against the simulator. The engine measures the time of a
/// manifest's PUT, so a suspended run receives that response this much later.
const MIN_SUSPENSION: std::time::Duration = std::time::Duration::from_millis(250);

/// Nothing connects to this address, because [`InProcessConnector`] executes every request.
pub const ENDPOINT_URL: &str = "http://127.0.0.1:1";
/// A request yields to the runtime fewer than this many times before it is executed, which reorders requests.
const MAX_YIELD_COUNT: usize = 4;

/// Executes the requests of one run.
pub struct RunClient {
    pub model: Arc<Mutex<Model>>,
    pub run_id: RunId,
    pub spec: RunSpec,
    pub stop: CancellationToken,
    /// Cancelled when the run blocks at its `Pause` or `Delay` fault.
    pub blocked: CancellationToken,
    /// Cancelled to resume the blocked run, which is this run or an earlier run.
    pub resume: CancellationToken,
    pub progress: Mutex<RequestProgress>,
}

pub struct RequestProgress {
    pub rng: fastrand::Rng,
    /// The requests that count towards the fault's `request_index`.
    pub counted_requests: usize,
    pub total_requests: usize,
}

impl RunClient {
    async fn send_request(&self, request: Request) -> Result<Response, ConnectorError> {
        let yield_count = self.progress.lock().rng.usize(..MAX_YIELD_COUNT);
        for _ in 0..yield_count {
            tokio::task::yield_now().await;
        }
        let fault = self.select_fault(&request);
        let is_after_execution = self.spec.fault.is_some_and(|fault| fault.is_after_execution);
        match fault {
            Some(FaultKind::AccessDenied) => {
                self.inject_fault(FaultKind::AccessDenied, &request).await;
                return Ok(Response::from_error_code(403, "AccessDenied"));
            }
            Some(kind) if !is_after_execution && kind != FaultKind::LostResponse => {
                self.inject_fault(kind, &request).await
            }
            _ => {}
        }
        if self.model.lock().runs[self.run_id].injected_fault == Some(FaultKind::Pause) {
            self.resume.cancelled().await;
        }
        let response = self.execute_request(&request);
        let injected_fault = self.model.lock().runs[self.run_id].injected_fault;
        if matches!(injected_fault, Some(FaultKind::Pause | FaultKind::Delay))
            && request.key.ends_with(".manifest.jsonl")
            && Operation::from_request(&request).is_write()
        {
            tokio::time::sleep(MIN_SUSPENSION).await;
        }
        match fault {
            Some(FaultKind::LostResponse) => {
                self.inject_fault(FaultKind::LostResponse, &request).await;
                return Err(ConnectorError::io(io::Error::from(io::ErrorKind::ConnectionReset).into()));
            }
            Some(kind) if is_after_execution => self.inject_fault(kind, &request).await,
            _ => {}
        }
        Ok(response)
    }

    /// Counts `request`, and returns the run's fault if it applies to this request.
    fn select_fault(&self, request: &Request) -> Option<FaultKind> {
        let mut progress = self.progress.lock();
        progress.total_requests += 1;
        let is_write = Operation::from_request(request).is_write();
        let fault = self.spec.fault.filter(|fault| is_write || !fault.counts_only_writes)?;
        progress.counted_requests += 1;
        (progress.counted_requests == fault.request_index + 1).then_some(fault.kind)
    }

    async fn inject_fault(&self, kind: FaultKind, request: &Request) {
        self.record_fault(kind, request);
        match kind {
            FaultKind::Kill | FaultKind::Stop => self.stop.cancel(),
            FaultKind::Pause | FaultKind::Delay => {
                self.blocked.cancel();
                self.resume.cancelled().await;
            }
            FaultKind::LostResponse | FaultKind::AccessDenied => {}
        }
    }

    fn record_fault(&self, kind: FaultKind, request: &Request) {
        let mut model = self.model.lock();
        let operation = Operation::from_request(request);
        model.trace.push(format!("    [{}] FAULT {kind:?} at {operation:?} {}", self.run_id, request.key));
        model.runs[self.run_id].injected_fault = Some(kind);
        model.increment_counter(match kind {
            FaultKind::Kill => "fault: kill",
            FaultKind::Stop => "fault: stop",
            FaultKind::LostResponse => "fault: lost response",
            FaultKind::AccessDenied => "fault: access denied",
            FaultKind::Pause => "fault: pause",
            FaultKind::Delay => "fault: delay",
        });
        if kind == FaultKind::Kill {
            model.runs[self.run_id].is_active = false;
        }
    }

    fn execute_request(&self, request: &Request) -> Response {
        let mut model = self.model.lock();
        if !model.runs[self.run_id].is_active {
            return Response::from_error_code(403, "AccessDenied");
        }
        model.increment_counter("requests");
        if request.key.ends_with(".checkpoint") && !Operation::from_request(request).is_write() {
            self.resolve_lease(&mut model, &request.key);
        }
        execute_checked_request(&mut model, self.run_id, request)
    }

    /// Ensures that the run does not wait for the lease in `checkpoint_key` until it expires in real time.
    fn resolve_lease(&self, model: &mut Model, checkpoint_key: &str) {
        let Some(&writer_id) = model.state_writers.get(checkpoint_key).filter(|id| **id != self.run_id) else { return };
        let json = model.s3.get_object(BUCKET, checkpoint_key).unwrap().to_bytes();
        let has_lease = !serde_json::from_slice::<Value>(&json).unwrap()["lease"].is_null();
        let writer = &model.runs[writer_id];
        if !has_lease {
            if writer.injected_fault == Some(FaultKind::Stop) && writer.spec.options == self.spec.options {
                model.increment_counter("outcome: resumed from a checkpoint");
            }
        } else if !writer.is_active {
            model.expire_lease(checkpoint_key);
            let is_explained = writer.has_crashed() || !writer.is_isolated;
            let rule = "a run releases its lease";
            model.record_result(check_rule(is_explained, rule, || format!("run {writer_id}")));
        } else if self.spec.finds_lease_expired && !self.resume.is_cancelled() {
            model.trace.push(format!("    the lease of run {writer_id} expires"));
            model.expire_lease(checkpoint_key);
            model.runs[writer_id].has_lost_lease = true;
            model.increment_counter("outcome: lease of a paused run expired");
        } else {
            model.increment_counter("outcome: waited for a lease");
            self.resume.cancel();
        }
    }
}

/// Passes each request of one engine to the client of the engine's current run.
#[derive(Clone, Default)]
pub struct InProcessConnector(Arc<Mutex<Option<Arc<RunClient>>>>);

impl InProcessConnector {
    pub fn set_run_client(&self, client: Arc<RunClient>) {
        *self.0.lock() = Some(client);
    }
}

impl fmt::Debug for InProcessConnector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("InProcessConnector")
    }
}

impl HttpConnector for InProcessConnector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = self.0.lock().clone().expect("the engine sent a request before its first run");
        HttpConnectorFuture::new(async move {
            let request = convert_request(request).await;
            let is_head = request.method == "HEAD";
            Ok(convert_response(&client.send_request(request).await?, is_head))
        })
    }
}

async fn convert_request(mut request: HttpRequest) -> Request {
    let body = ByteStream::new(request.take_body()).collect().await.unwrap().into_bytes();
    let headers = request.headers().iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let target = request.uri().strip_prefix(ENDPOINT_URL).expect("the request is for another endpoint");
    Request::new(request.method(), target, headers).with_body(body)
}

fn convert_response(response: &Response, is_head: bool) -> HttpResponse {
    let body = if is_head { SdkBody::empty() } else { response.copy_body().into() };
    let mut converted = HttpResponse::new(response.status().try_into().unwrap(), body);
    converted.headers_mut().insert("content-length", response.content_length().to_string());
    for (name, value) in response.headers() {
        converted.headers_mut().insert(name.clone(), value.clone());
    }
    converted
}
