//! The state of one simulated S3, and the path of a request through the network, the faults, the store and the log.

use std::time::SystemTime;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::api::execute_operation;
use crate::faults::{self, FaultHandle, FaultInjector, RequestAction};
use crate::matcher::RequestMatcher;
use crate::message::{FieldMap, Request, Response};
use crate::network::{Network, NetworkConfig};
use crate::operation::Operation;
use crate::store::{MultipartUpload, ObjectStore, OpenUpload, StoredObject};

/// The effect of an injected fault on a selected request.
pub type Fault = faults::Fault<SimulatedS3>;

/// The simulator's state. Its public methods bypass the network model, the faults and the request log.
#[derive(Default)]
pub struct SimulatedS3 {
    pub(crate) store: Mutex<ObjectStore>,
    pub(crate) network: Network,
    pub(crate) is_benchmark: bool,
    faults: FaultInjector<Self>,
    request_log: Mutex<Vec<LoggedRequest>>,
}

/// A request for which the simulator produced a response, even if a fault then dropped that response.
#[derive(Clone, Debug)]
pub struct LoggedRequest {
    /// The S3 operation.
    pub operation: Operation,
    /// The bucket name.
    pub bucket: String,
    /// The key, percent-decoded.
    pub key: String,
    /// The query parameters.
    pub query: FieldMap,
    /// The headers and trailers, with lower-case names.
    pub headers: FieldMap,
    /// The length of the request body.
    pub request_body_len: u64,
    /// The status code of the response.
    pub status: u16,
    /// The length of the response body, even if the client read only some of it.
    pub response_body_len: u64,
}

/// A response that is ready to send.
pub struct OutgoingResponse {
    pub response: Response,
    /// If set, the connection is closed after this many bytes of the body.
    pub max_body_len: Option<u64>,
}

impl SimulatedS3 {
    pub(crate) fn new_for_benchmarks() -> Self {
        Self { is_benchmark: true, ..Self::default() }
    }

    /// Stores an object with no metadata and no CRC-32.
    pub fn put_object(&self, bucket: &str, key: &str, data: impl Into<Bytes>) {
        self.put_object_with_headers(bucket, key, data, FieldMap::new());
    }

    /// Stores an object with `headers`, such as `content-encoding` or `x-amz-meta-*`.
    pub fn put_object_with_headers(&self, bucket: &str, key: &str, data: impl Into<Bytes>, headers: FieldMap) {
        let object = StoredObject::new(data.into().into(), headers, false);
        self.store.lock().get_bucket(bucket).insert(key.into(), object);
    }

    /// Returns the object at `key`.
    pub fn get_object(&self, bucket: &str, key: &str) -> Option<StoredObject> {
        self.store.lock().get_bucket(bucket).get(key).cloned()
    }

    /// Deletes the object at `key`, if there is one.
    pub fn delete_object(&self, bucket: &str, key: &str) {
        self.store.lock().get_bucket(bucket).remove(key);
    }

    /// Sets the `Last-Modified` time of the object at `key`, if there is one.
    pub fn set_last_modified(&self, bucket: &str, key: &str, time: SystemTime) {
        if let Some(object) = self.store.lock().get_bucket(bucket).get_mut(key) {
            object.last_modified = time.into();
        }
    }

    /// Returns the complete keys that start with `prefix`, in sorted order.
    pub fn list_keys(&self, bucket: &str, prefix: &str) -> Vec<String> {
        self.store.lock().get_bucket(bucket).keys().filter(|key| key.starts_with(prefix)).cloned().collect()
    }

    /// Returns the key of each open multipart upload.
    pub fn list_open_uploads(&self) -> Vec<String> {
        self.store.lock().uploads.values().map(|upload| upload.key.clone()).collect()
    }

    /// Returns every open multipart upload with its parts.
    pub fn export_uploads(&self) -> Vec<OpenUpload> {
        self.store.lock().uploads.iter().map(|(id, upload)| upload.to_open_upload(id)).collect()
    }

    /// Opens an upload that was exported from another simulator, with the same upload ID.
    pub fn import_upload(&self, bucket: &str, upload: OpenUpload) {
        self.store.lock().uploads.insert(upload.id.clone(), MultipartUpload::from_open_upload(bucket, upload));
    }

    /// Aborts every open multipart upload, as a lifecycle rule does.
    pub fn abort_all_uploads(&self) {
        self.store.lock().uploads.clear();
    }

    /// Sets the latency, the bandwidth and the write rate, and resets the traffic counters.
    pub fn set_network_config(&self, config: NetworkConfig) {
        self.network.reset(config);
    }

    /// Applies `fault` to the requests that `matcher` selects.
    pub fn inject_fault(&self, matcher: RequestMatcher, fault: Fault) -> FaultHandle {
        self.faults.add_fault(matcher, fault)
    }

    /// Removes every fault, and discards the blocked requests.
    pub fn clear_faults(&self) {
        self.faults.clear();
    }

    /// Returns the logged requests in the order of their execution.
    pub fn get_request_log(&self) -> Vec<LoggedRequest> {
        self.request_log.lock().clone()
    }

    /// Returns the logged requests and clears the log.
    pub fn take_request_log(&self) -> Vec<LoggedRequest> {
        std::mem::take(&mut self.request_log.lock())
    }

    /// Executes `request` without blocking, for a client in the same process that injects its own faults.
    pub fn execute_request(&self, request: &Request) -> Response {
        execute_operation(Operation::from_request(request), request, &self.store)
    }

    /// Processes a request from a connection. Returns `None` if the connection must be closed without a response.
    pub(crate) fn process_request(&self, request: &Request) -> Option<OutgoingResponse> {
        let operation = Operation::from_request(request);
        let is_admitted = self.network.admit_request(operation);
        let action = self.faults.apply_faults(self, operation, request);
        let response = match &action {
            RequestAction::Discard => return None,
            RequestAction::SendResponse(response) => response.clone(),
            _ if !is_admitted => Response::from_error_code(503, "SlowDown"),
            _ => execute_operation(operation, request, &self.store),
        };
        if !self.is_benchmark {
            self.log_request(operation, request, &response);
        }
        self.network.wait_for_copy(response.copied_len);
        let max_body_len = match action {
            RequestAction::DropResponse => return None,
            RequestAction::BlockResponse(handle) if !handle.wait_for_release() => return None,
            RequestAction::TruncateBody(len) => Some(len),
            _ => None,
        };
        Some(OutgoingResponse { response, max_body_len })
    }

    fn log_request(&self, operation: Operation, request: &Request, response: &Response) {
        self.request_log.lock().push(LoggedRequest {
            operation,
            bucket: request.bucket.clone(),
            key: request.key.clone(),
            query: request.query.clone(),
            headers: request.headers.clone(),
            request_body_len: request.body.len,
            status: response.status,
            response_body_len: if operation == Operation::HeadObject { 0 } else { response.body.len },
        });
    }
}
