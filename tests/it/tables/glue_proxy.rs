//! A Glue endpoint that forwards requests to moto. It enforces table versions, which moto ignores, and runs test hooks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::get_service_variable;

/// Runs once, before the next request for `action`. If it returns an error code, the request fails with that code.
struct RequestHook {
    action: &'static str,
    callback: Box<dyn FnOnce() -> Option<&'static str> + Send>,
}

pub struct GlueProxy {
    pub endpoint: String,
    hooks: Arc<Mutex<Vec<RequestHook>>>,
}

impl GlueProxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), hooks: Arc::default() };
        let hooks = Arc::clone(&proxy.hooks);
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let hooks = Arc::clone(&hooks);
                std::thread::spawn(move || forward_request(&socket, &hooks));
            }
        });
        proxy
    }

    /// Adds a [`RequestHook`].
    pub fn add_hook(&self, action: &'static str, callback: impl FnOnce() -> Option<&'static str> + Send + 'static) {
        self.hooks.lock().push(RequestHook { action, callback: Box::new(callback) });
    }
}

/// Sends a Glue request directly to moto, and returns the status and body of the response.
pub fn call_moto(action: &str, request: &Value) -> (u16, Value) {
    let address = get_service_variable("S3UNPACK_TEST_MOTO").replace("http://", "");
    let body = request.to_string();
    let head = format!(
        "POST / HTTP/1.0\r\nHost: {address}\r\nX-Amz-Target: AWSGlue.{action}\r\nContent-Length: {}\r\n\
         Content-Type: application/x-amz-json-1.1\r\n\
         Authorization: AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/glue/aws4_request",
        body.len()
    );
    let mut socket = TcpStream::connect(&address).unwrap();
    socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let (response_head, response_body) = response.split_once("\r\n\r\n").unwrap();
    let status = response_head.split(' ').nth(1).unwrap().parse().unwrap();
    (status, serde_json::from_str(response_body).unwrap_or(json!({})))
}

fn forward_request(mut socket: &TcpStream, hooks: &Mutex<Vec<RequestHook>>) {
    let mut reader = BufReader::new(socket);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let get_header = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
    let Some(action) = get_header("x-amz-target: AWSGlue.") else { return };
    let body_len = get_header("content-length: ").unwrap().parse().unwrap();
    let request: Value = serde_json::from_reader(reader.take(body_len)).unwrap();
    let hook = hooks.lock().extract_if(.., |hook| hook.action == action).next();
    let injected_error_code = hook.and_then(|hook| (hook.callback)());

    // The lock makes the version check and the update atomic.
    let _request_guard = hooks.lock();
    let is_stale_update = action == "UpdateTable" && has_stale_version(&request);
    let (status, response) = match injected_error_code.or(is_stale_update.then_some("ConcurrentModificationException"))
    {
        Some(code) => (400, json!({"__type": code, "Message": "rejected by the test proxy"})),
        None => call_moto(action, &request),
    };
    let body = response.to_string();
    let _ = write!(socket, "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
}

fn has_stale_version(update_request: &Value) -> bool {
    let get_request =
        json!({"DatabaseName": update_request["DatabaseName"], "Name": update_request["TableInput"]["Name"]});
    let (_, response) = call_moto("GetTable", &get_request);
    update_request.get("VersionId").is_some_and(|version| *version != response["Table"]["VersionId"])
}
