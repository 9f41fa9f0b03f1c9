//! The errors of the CLI, the worker and the Lambda, with their kinds and hints.

use std::time::Duration;

use s3unpack_core::{Error, ErrorKind};

const EVENT_FORMAT_HINT: &str = r#"send S3 notifications, EventBridge's S3 events, or {"source": "s3://..."}"#;

#[derive(Debug, thiserror::Error)]
pub(crate) enum FrontendError {
    #[error("the message is not JSON: {0}")]
    InvalidJson(#[source] serde_json::Error),
    #[error("invalid {subject}: {source}")]
    InvalidEvent { subject: &'static str, source: serde_json::Error },
    #[error("invalid request: {0}")]
    InvalidRequest(#[source] serde_json::Error),
    #[error(
        "the event has an unknown format: expected a JSON object with Records, detail-type or source, got the \
         fields {fields:?}"
    )]
    UnknownEventFormat { fields: Vec<String> },
    #[error("the {subject} has an unknown format: expected a JSON object, got {actual_type}")]
    NotJsonObject { subject: &'static str, actual_type: &'static str },
    #[error("unknown event source {actual:?}: expected {expected:?}")]
    UnknownEventSource { actual: String, expected: &'static str },
    #[error("unknown S3 event type {actual:?}: expected {expected}")]
    UnknownEventType { actual: String, expected: &'static str },
    #[error("the event has no field {0}")]
    MissingEventField(&'static str),
    #[error("invalid key {key:?} in the event: expected at most {max_len} bytes of UTF-8 after URL decoding")]
    InvalidKey { key: String, max_len: usize },
    #[error("invalid time {text:?}: expected RFC 3339, such as 2026-01-31T08:00:00Z")]
    InvalidTime { text: String, source: chrono::ParseError },
    #[error("{url} is not an S3 location under the source prefix {source_prefix:?}")]
    OutsideSourcePrefix { url: String, source_prefix: String },
    #[error("dest {actual} in the message is not under the configured DEST {expected}")]
    OutsideDest { actual: String, expected: String },
    #[error("dest {0} in the message has a `.`, `..` or `_s3unpack` segment")]
    ReservedDestSegment(String),
    #[error("source {url} in the message overlaps DEST {dest}, so outputs could be read as sources")]
    SourceOverlapsDest { url: String, dest: String },
    #[error("no DEST is configured: S3UNPACK_DEST is not set")]
    MissingDest,
    #[error("{0} is not in S3: expected an s3:// location")]
    NotInS3(String),
    #[error("{0} does not exist")]
    SourceNotFound(String),
    #[error("{url}: the s3VersionId {actual:?} of the Batch Operations task is not the current version {expected:?}")]
    NoncurrentVersion { url: String, actual: String, expected: String },
    #[error("{url} was replaced during the Batch Operations task, whose s3VersionId is {version_id}")]
    SourceReplaced { url: String, version_id: String },
    #[error("no query is configured: {subject} requires S3UNPACK_SQL, which is not set")]
    MissingQuery { subject: &'static str },
    #[error("{subject} requires the cargo feature `{feature}`, which this binary was built without")]
    #[cfg_attr(feature = "query", expect(dead_code))]
    MissingFeature { subject: &'static str, feature: &'static str },
    #[error("{url} is unfinished after {invocation_count} invocations: the continuation limit is {max_continuations}")]
    ContinuationLimit { url: String, invocation_count: u32, max_continuations: u32 },
    #[error(
        "could not {action}: no response before the invocation's deadline (timeout {:.1} s)",
        .timeout.as_secs_f64()
    )]
    RequestTimeout { action: String, timeout: Duration },
    #[error("could not {action}: the request was cancelled before the service responded")]
    RequestCancelled { action: String },
}

impl From<FrontendError> for Error {
    fn from(error: FrontendError) -> Self {
        use FrontendError::*;
        let kind = match error {
            SourceNotFound(_) => ErrorKind::NotFound,
            NoncurrentVersion { .. } | SourceReplaced { .. } => ErrorKind::SourceChanged,
            ContinuationLimit { .. } => ErrorKind::Limit,
            RequestTimeout { .. } => ErrorKind::Transient,
            RequestCancelled { .. } => ErrorKind::Stopped,
            _ => ErrorKind::Usage,
        };
        let hint = match &error {
            InvalidJson(_)
            | UnknownEventFormat { .. }
            | NotJsonObject { .. }
            | UnknownEventSource { .. }
            | UnknownEventType { .. }
            | MissingEventField(_) => Some(EVENT_FORMAT_HINT.to_owned()),
            InvalidRequest(_) => Some("set options with S3UNPACK_ environment variables".to_owned()),
            MissingDest => Some("set S3UNPACK_DEST".to_owned()),
            NotInS3(_) => Some("use the form s3://bucket/key".to_owned()),
            MissingQuery { .. } => Some("set S3UNPACK_SQL".to_owned()),
            MissingFeature { feature, .. } => Some(format!("rebuild with --features {feature}")),
            ContinuationLimit { .. } => Some(
                "send the event again to continue, raise S3UNPACK_MAX_HOPS, or set S3UNPACK_BATCH_JOB_QUEUE".to_owned(),
            ),
            _ => None,
        };
        let converted = Error::from_source(kind, error);
        match hint {
            Some(hint) => converted.with_hint(hint),
            None => converted,
        }
    }
}
