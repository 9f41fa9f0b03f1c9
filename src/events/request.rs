//! The parsed form of an event's records. It stays in memory while the jobs are queued, so it has only the fields that
//! a job needs.

use percent_encoding::percent_decode_str;
use s3unpack_core::Result;
use s3unpack_engine::MAX_KEY_LEN;
use serde::Deserialize;

use crate::error::FrontendError;

/// One record of an event.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Created(EventObject),
    Removed(EventObject),
    Direct(DirectRequest),
}

/// The object that an event or a Batch Operations task refers to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct EventObject {
    pub bucket: String,
    /// One key, or two if the sender does not document its encoding and the decodings differ.
    pub candidate_keys: Vec<String>,
    /// The object's ETag, without quotes.
    pub etag: Option<String>,
    pub version_id: Option<String>,
}

/// `{"source": ..., "dest": ...}`. An unknown field is rejected, because it may be an option that the sender relies on.
#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DirectRequest {
    pub source: String,
    pub dest: Option<String>,
    /// The job's time, in RFC 3339 format. A schedule sets it, so that a retry writes the same keys as the first
    /// attempt.
    pub time: Option<String>,
}

/// A task of S3 Batch Operations.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BatchTask {
    pub task_id: String,
    /// Set in schema 1.0.
    s3_bucket_arn: Option<String>,
    /// Set in schema 2.0.
    s3_bucket: Option<String>,
    s3_key: Option<String>,
    s3_version_id: Option<String>,
}

impl BatchTask {
    pub(crate) fn to_object(&self) -> Result<EventObject> {
        let bucket = self.s3_bucket.as_ref().or(self.s3_bucket_arn.as_ref());
        let bucket = bucket.ok_or(FrontendError::MissingEventField("s3Bucket"))?;
        let key = self.s3_key.as_ref().ok_or(FrontendError::MissingEventField("s3Key"))?;
        Ok(EventObject {
            bucket: bucket.rsplit_once(":::").map_or(bucket.as_str(), |(_, name)| name).into(),
            candidate_keys: decode_key(key, &[KeyEncoding::Form, KeyEncoding::Percent])?,
            etag: None,
            version_id: self.s3_version_id.clone().filter(|version_id| !version_id.is_empty()),
        })
    }
}

/// How a sender may encode a key.
#[derive(Clone, Copy)]
pub(super) enum KeyEncoding {
    Raw,
    Percent,
    /// Percent-encoded, with `+` for a space.
    Form,
}

/// Returns the distinct valid keys that `encoded_key` decodes to in `encodings`. There is at least one.
pub(super) fn decode_key(encoded_key: &str, encodings: &[KeyEncoding]) -> Result<Vec<String>> {
    let decode_percent = |text: &str| percent_decode_str(text).decode_utf8().ok().map(String::from);
    let decode = |encoding: &KeyEncoding| match encoding {
        KeyEncoding::Raw => Some(encoded_key.to_owned()),
        KeyEncoding::Percent => decode_percent(encoded_key),
        KeyEncoding::Form => decode_percent(&encoded_key.replace('+', " ")),
    };
    let mut keys: Vec<_> = encodings.iter().filter_map(decode).filter(|key| key.len() <= MAX_KEY_LEN).collect();
    keys.dedup();
    keys.shrink_to_fit();
    if keys.is_empty() {
        return Err(FrontendError::InvalidKey { key: encoded_key.into(), max_len: MAX_KEY_LEN }.into());
    }
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn task_bucket_and_key_are_parsed_in_both_schemas() {
        let parse_task = |task| BatchTask::deserialize(task).unwrap().to_object().unwrap();
        let object = parse_task(json!({"taskId": "t", "s3BucketArn": "arn:aws-cn:s3:::b", "s3Key": "a%20b.zip"}));
        assert_eq!(object.bucket, "b");
        assert_eq!(object.candidate_keys, ["a b.zip"]);

        let object = parse_task(json!({"taskId": "t", "s3Bucket": "b", "s3Key": "a+b.zip"}));
        assert_eq!(object.bucket, "b");
        assert_eq!(object.candidate_keys, ["a b.zip", "a+b.zip"]);
    }

    #[test]
    fn decoding_that_exceeds_the_key_limit_is_not_a_candidate() {
        let encoded_key = "%20".repeat(400);
        assert_eq!(decode_key(&encoded_key, &[KeyEncoding::Raw, KeyEncoding::Form]).unwrap(), [" ".repeat(400)]);
        assert!(decode_key(&encoded_key, &[KeyEncoding::Raw]).is_err());
    }
}
