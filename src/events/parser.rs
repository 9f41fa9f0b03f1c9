//! Parses S3 notifications, EventBridge events and direct requests, with or without an SNS envelope.
//!
//! Only the fields that a job needs are required, because S3-compatible stores omit others. An unknown event is an
//! error, so that the messages of a misconfigured trigger reach a dead-letter queue instead of failing silently.
//! Records are parsed one at a time, and no JSON tree is built.

use std::collections::BTreeMap;
use std::fmt;

use s3unpack_core::{Result, truncate_text};
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::request::{EventObject, KeyEncoding, Request, decode_key};
use crate::error::FrontendError;
use crate::failures::FailureList;

/// The categories of `eventName` that create no job. The last five are MinIO's.
const IGNORED_NOTIFICATION_CATEGORIES: [&str; 13] = [
    "IntelligentTiering",
    "LifecycleTransition",
    "ObjectAcl",
    "ObjectAnnotation",
    "ObjectRestore",
    "ObjectTagging",
    "ReducedRedundancyLostObject",
    "Replication",
    "BucketCreated",
    "BucketRemoved",
    "ObjectAccessed",
    "ObjectTransition",
    "Scanner",
];

/// The values of EventBridge's `detail-type` that create no job.
const IGNORED_DETAIL_TYPES: [&str; 8] = [
    "Object ACL Updated",
    "Object Access Tier Changed",
    "Object Restore Completed",
    "Object Restore Expired",
    "Object Restore Initiated",
    "Object Storage Class Changed",
    "Object Tags Added",
    "Object Tags Deleted",
];

/// The requests from an event's valid records, and the errors from its invalid records.
#[derive(Debug, Default)]
pub(crate) struct ParsedEvent {
    pub requests: Vec<Request>,
    pub failures: FailureList,
}

impl ParsedEvent {
    /// Adds the records of a queue or topic message, which may have an SNS envelope.
    pub fn add_message(&mut self, body: &str) {
        let result = parse_fields(body).and_then(|fields| match (fields.sns_type.as_deref(), &fields.sns_message) {
            (Some("Notification"), Some(message)) => self.add_event(message, parse_fields(message)?),
            _ => self.add_event(body, fields),
        });
        self.failures.extend(result.err());
    }

    /// `fields` is the parsed top level of `json`.
    fn add_event(&mut self, json: &str, fields: EventFields<'_>) -> Result<()> {
        if let Some(records) = fields.records {
            visit_array(records, |record| match parse_notification_record(record) {
                Ok(request) => self.requests.extend(request),
                Err(error) => self.failures.push(error),
            })?;
        } else if let Some(detail_type) = fields.detail_type {
            self.requests.extend(parse_eventbridge_event(fields.source, detail_type, fields.detail)?);
        } else if fields.source.is_some() {
            self.requests.push(Request::Direct(serde_json::from_str(json).map_err(FrontendError::InvalidRequest)?));
        } else if fields.event_name.as_deref() != Some("s3:TestEvent") {
            return Err(FrontendError::UnknownEventFormat { fields: list_field_names(json) }.into());
        }
        Ok(())
    }
}

/// Parses the body of a queue or topic message.
pub(crate) fn parse_message(body: &str) -> ParsedEvent {
    let mut event = ParsedEvent::default();
    event.add_message(body);
    event
}

/// Parses an event that has no SQS or SNS envelope.
pub(crate) fn parse_event(json: &str) -> ParsedEvent {
    let mut event = ParsedEvent::default();
    let result = parse_fields(json).and_then(|fields| event.add_event(json, fields));
    event.failures.extend(result.err());
    event
}

/// The top-level fields that identify the format of an event.
#[derive(Deserialize)]
struct EventFields<'a> {
    #[serde(rename = "Type")]
    sns_type: Option<String>,
    #[serde(rename = "Message")]
    sns_message: Option<String>,
    #[serde(rename = "Records", borrow)]
    records: Option<&'a RawValue>,
    #[serde(rename = "Event")]
    event_name: Option<String>,
    #[serde(rename = "detail-type")]
    detail_type: Option<String>,
    #[serde(borrow)]
    detail: Option<&'a RawValue>,
    source: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NotificationRecord {
    event_source: Option<String>,
    event_name: Option<String>,
    s3: Option<S3Entity>,
}

/// The `s3` field of a notification record, or the `detail` of an EventBridge event.
#[derive(Deserialize)]
struct S3Entity {
    bucket: Option<BucketEntity>,
    object: Option<ObjectEntity>,
}

#[derive(Deserialize)]
struct BucketEntity {
    name: Option<String>,
}

/// The aliases are EventBridge's names.
#[derive(Deserialize)]
struct ObjectEntity {
    key: Option<String>,
    #[serde(rename = "eTag", alias = "etag")]
    etag: Option<String>,
    #[serde(rename = "versionId", alias = "version-id")]
    version_id: Option<String>,
}

impl S3Entity {
    fn into_object(self, key_encodings: &[KeyEncoding]) -> Result<EventObject> {
        let bucket = self.bucket.and_then(|bucket| bucket.name);
        let object = self.object.ok_or(FrontendError::MissingEventField("object"))?;
        let key = object.key.ok_or(FrontendError::MissingEventField("object.key"))?;
        Ok(EventObject {
            bucket: bucket.ok_or(FrontendError::MissingEventField("bucket.name"))?,
            candidate_keys: decode_key(&key, key_encodings)?,
            etag: object.etag.map(|etag| etag.trim_matches('"').to_owned()).filter(|etag| !etag.is_empty()),
            version_id: object.version_id.filter(|version_id| !version_id.is_empty()),
        })
    }
}

fn parse_fields(json: &str) -> Result<EventFields<'_>> {
    deserialize_event(serde_json::from_str(json).map_err(FrontendError::InvalidJson)?, "event")
}

/// Returns the first top-level field names of `json` in sorted order, truncated for an error message.
fn list_field_names(json: &str) -> Vec<String> {
    const MAX_NAME_COUNT: usize = 8;
    const MAX_NAME_LEN: usize = 40;
    let fields: BTreeMap<String, IgnoredAny> = serde_json::from_str(json).unwrap_or_default();
    fields.keys().take(MAX_NAME_COUNT).map(|name| truncate_text(name, MAX_NAME_LEN).into_owned()).collect()
}

fn parse_notification_record(json: &RawValue) -> Result<Option<Request>> {
    let record: NotificationRecord = deserialize_event(json, "record")?;
    // S3-compatible stores use vendor-specific values of `eventSource`, such as `minio:s3`, so only other AWS services
    // are rejected.
    if let Some(actual) = record.event_source.filter(|source| source.starts_with("aws:") && source != "aws:s3") {
        return Err(FrontendError::UnknownEventSource { actual, expected: "aws:s3" }.into());
    }
    let event_name = record.event_name.ok_or(FrontendError::MissingEventField("eventName"))?;
    // MinIO adds a prefix, as in `s3:ObjectCreated:Put`.
    let category = event_name.trim_start_matches("s3:").split(':').next().unwrap_or_default();
    let build_request = match category {
        "ObjectCreated" => Request::Created,
        "ObjectRemoved" | "LifecycleExpiration" => Request::Removed,
        _ if IGNORED_NOTIFICATION_CATEGORIES.contains(&category) => return Ok(None),
        _ => {
            let expected = "ObjectCreated:*, ObjectRemoved:* or LifecycleExpiration:*";
            return Err(FrontendError::UnknownEventType { actual: event_name, expected }.into());
        }
    };
    let entity = record.s3.ok_or(FrontendError::MissingEventField("s3"))?;
    Ok(Some(build_request(entity.into_object(&[KeyEncoding::Form])?)))
}

fn parse_eventbridge_event(
    source: Option<String>,
    detail_type: String,
    detail: Option<&RawValue>,
) -> Result<Option<Request>> {
    if source.as_deref() != Some("aws.s3") {
        return Err(FrontendError::UnknownEventSource { actual: source.unwrap_or_default(), expected: "aws.s3" }.into());
    }
    let build_request = match detail_type.as_str() {
        "Object Created" => Request::Created,
        "Object Deleted" => Request::Removed,
        name if IGNORED_DETAIL_TYPES.contains(&name) => return Ok(None),
        _ => {
            let expected = r#""Object Created" or "Object Deleted""#;
            return Err(FrontendError::UnknownEventType { actual: detail_type, expected }.into());
        }
    };
    let entity: S3Entity = deserialize_event(detail.ok_or(FrontendError::MissingEventField("detail"))?, "detail")?;
    // EventBridge does not document whether it encodes the key.
    Ok(Some(build_request(entity.into_object(&[KeyEncoding::Raw, KeyEncoding::Form])?)))
}

/// Deserializes the JSON object `json`. `subject` names it in an error.
pub(crate) fn deserialize_event<'a, T: Deserialize<'a>>(json: &'a RawValue, subject: &'static str) -> Result<T> {
    // serde would accept an array as a struct, and would quote a string, which may be a URL with a secret.
    if !json.get().starts_with('{') {
        let actual_type = match json.get().chars().next() {
            Some('[') => "an array",
            Some('"') => "a string",
            Some('t' | 'f') => "a boolean",
            Some('n') => "null",
            _ => "a number",
        };
        return Err(FrontendError::NotJsonObject { subject, actual_type }.into());
    }
    serde_json::from_str(json.get()).map_err(|source| FrontendError::InvalidEvent { subject, source }.into())
}

/// Calls `visit_element` on each element of the JSON array `records`, without collecting the elements.
pub(crate) fn visit_array<'a>(records: &'a RawValue, visit_element: impl FnMut(&'a RawValue)) -> Result<()> {
    struct ElementVisitor<F>(F);

    impl<'a, F: FnMut(&'a RawValue)> Visitor<'a> for ElementVisitor<F> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'a>>(mut self, mut elements: A) -> Result<(), A::Error> {
            while let Some(element) = elements.next_element()? {
                (self.0)(element);
            }
            Ok(())
        }
    }

    let result = records.deserialize_seq(ElementVisitor(visit_element));
    result.map_err(|source| FrontendError::InvalidEvent { subject: "Records", source }.into())
}

#[cfg(test)]
mod tests {
    use s3unpack_core::ErrorKind;
    use serde_json::{Value, json};

    use super::*;

    fn build_record(event_name: &str, key: &str) -> Value {
        let object = json!({"key": key, "eTag": "\"e\"", "versionId": "v"});
        json!({"eventName": event_name, "s3": {"bucket": {"name": "b"}, "object": object}})
    }

    fn build_notification(event_name: &str) -> Value {
        json!({"Records": [build_record(event_name, "a.zip")]})
    }

    fn build_eventbridge_event(detail_type: &str, key: &str) -> Value {
        let detail = json!({"bucket": {"name": "b"}, "object": {"key": key, "etag": "e", "version-id": "v"}});
        json!({"source": "aws.s3", "detail-type": detail_type, "detail": detail})
    }

    fn build_object(keys: &[&str]) -> EventObject {
        let candidate_keys = keys.iter().map(|key| key.to_string()).collect();
        EventObject { bucket: "b".into(), candidate_keys, etag: Some("e".into()), version_id: Some("v".into()) }
    }

    #[track_caller]
    fn parse_valid_message(body: &Value) -> Vec<Request> {
        let event = parse_message(&body.to_string());
        assert!(event.failures.is_empty(), "{:?}", event.failures);
        event.requests
    }

    #[test]
    fn notification_key_is_decoded_once_with_or_without_an_envelope() {
        let event = json!({"Records": [build_record("ObjectCreated:Put", "d%3D1/a+b%2Bc%253A%C3%A9.zip")]});
        let envelope = json!({"Type": "Notification", "Message": event.to_string()});
        for body in [event, envelope] {
            assert_eq!(parse_valid_message(&body), [Request::Created(build_object(&["d=1/a b+c%3Aé.zip"]))]);
        }
    }

    #[test]
    fn invalid_record_does_not_affect_valid_records() {
        let records =
            [build_record("ObjectCreated:Copy", "%FF"), json!(7), build_record("s3:ObjectCreated:Put", "a.zip")];
        let event = parse_event(&json!({"Records": records}).to_string());
        assert_eq!(event.failures.iter().count(), 2);
        assert_eq!(event.requests, [Request::Created(build_object(&["a.zip"]))]);
    }

    #[test]
    fn errors_of_many_invalid_records_are_counted_but_not_kept() {
        let event = parse_event(&json!({"Records": vec![0; 1000]}).to_string());
        assert_eq!(event.failures.iter().count(), 10);
        assert_eq!(event.failures.omitted_count(), 990);
    }

    #[test]
    fn eventbridge_key_has_two_candidates_only_if_its_decodings_differ() {
        let cases: [(&str, &[&str]); 3] =
            [("a b.zip", &["a b.zip"]), ("a+b%2B.zip", &["a+b%2B.zip", "a b+.zip"]), ("100%FF.zip", &["100%FF.zip"])];
        for (key, expected_keys) in cases {
            let requests = parse_valid_message(&build_eventbridge_event("Object Created", key));
            assert_eq!(requests, [Request::Created(build_object(expected_keys))]);
        }
    }

    #[test]
    fn deletions_and_expirations_are_removal_requests() {
        for event in [
            build_notification("ObjectRemoved:Delete"),
            build_notification("s3:ObjectRemoved:DeleteMarkerCreated"),
            build_notification("LifecycleExpiration:Delete"),
            build_eventbridge_event("Object Deleted", "a.zip"),
        ] {
            assert_eq!(parse_valid_message(&event), [Request::Removed(build_object(&["a.zip"]))]);
        }
    }

    #[test]
    fn known_events_that_create_no_job_are_ignored() {
        for event in [
            json!({"Event": "s3:TestEvent"}),
            build_notification("ObjectTagging:Put"),
            build_notification("LifecycleTransition"),
            build_eventbridge_event("Object Tags Added", "a.zip"),
        ] {
            assert_eq!(parse_valid_message(&event), []);
        }
    }

    #[test]
    fn unknown_event_is_a_usage_error() {
        let mut dynamodb_record = build_record("ObjectCreated:Put", "a.zip");
        dynamodb_record["eventSource"] = json!("aws:dynamodb");
        let events = [
            json!(null),
            json!([]),
            json!({}),
            json!({"Records": {}}),
            json!({"Records": [{"kinesis": {}}]}),
            json!({"Records": [{"eventSource": "aws:kinesis", "eventName": "aws:kinesis:record"}]}),
            json!({"Records": [dynamodb_record]}),
            build_notification("REMOVE"),
            build_eventbridge_event("AWS API Call via CloudTrail", "a.zip"),
            build_eventbridge_event("Object Renamed", "a.zip"),
            json!({"source": "s3://b/a.zip", "include": "*.csv"}),
        ];
        for body in events.iter().map(Value::to_string).chain(["".into(), "hello".into()]) {
            let event = parse_message(&body);
            assert_eq!(event.requests, [], "{body}");
            assert_eq!(
                event.failures.iter().map(|error| error.kind()).collect::<Vec<_>>(),
                [ErrorKind::Usage],
                "{body}"
            );
        }
    }
}
