//! The `/_sim/NAME` endpoints, with which a benchmark in another process configures the network and reads results.

use serde_json::{Value, json};

use crate::message::{Request, Response};
use crate::network::NetworkConfig;
use crate::simulator::SimulatedS3;

pub fn handle_control_request(s3: &SimulatedS3, request: &Request) -> Response {
    let get_parameter = |name| request.get_query_parameter(name).unwrap_or_default();
    let parse_number = |name| get_parameter(name).parse().unwrap_or(0.0);
    let body = match request.key.as_str() {
        "link" => {
            s3.set_network_config(NetworkConfig {
                read_ms: parse_number("read_ms"),
                write_ms: parse_number("write_ms"),
                connection_mb_s: parse_number("connection_mb_s"),
                link_mb_s: parse_number("link_mb_s"),
                writes_per_s: parse_number("writes_per_s"),
            });
            Value::Null
        }
        "meters" => s3.network.get_counters(),
        "objects" => {
            let mut store = s3.store.lock();
            let objects = store.get_bucket(get_parameter("bucket")).iter();
            objects.map(|(key, object)| (key.clone(), json!([object.blob.len, object.blob.crc32]))).collect()
        }
        "clear" => {
            s3.store.lock().get_bucket(get_parameter("bucket")).clear();
            s3.abort_all_uploads();
            Value::Null
        }
        _ => return Response::from_error_code(404, "NoSuchControl"),
    };
    Response::from_text(200, body.to_string())
}
