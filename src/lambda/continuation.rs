//! The event with which the function passes unfinished jobs to a new invocation. Their checkpoints are in S3.
//!
//! An event can be in Lambda's queue during an upgrade, so the format changes only by adding optional fields.

use std::time::SystemTime;

use aws_sdk_lambda::types::InvocationType;
use s3unpack_core::{Error, Result};
use s3unpack_engine::{Job, Trigger};
use s3unpack_store::Location;
use s3unpack_store::aws::classify_sdk_error;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::OnceCell;

use super::work_item::WorkItem;
use crate::engine::Engine;
use crate::error::FrontendError;
use crate::events::deserialize_event;
use crate::failures::FailureList;

/// Lambda accepts an asynchronous payload of 1 MB. A longer list of jobs is split across several events.
const MAX_PAYLOAD_LEN: usize = 1_000_000;

/// The payload of a continuation. The suffix of `s3unpack_continuation_1` is the format version.
#[derive(Serialize)]
struct ContinuationEvent<'a> {
    s3unpack_continuation_1: &'a Continuation<Box<RawValue>>,
}

/// `J` is a [`SavedJob`], or its JSON.
#[derive(Serialize, Deserialize)]
struct Continuation<J> {
    /// The index of this invocation in its chain. The original event has the index 0.
    #[serde(rename = "hop")]
    chain_index: u32,
    jobs: Vec<J>,
    /// The failures of earlier invocations in the chain. The last invocation fails with them.
    failures: Vec<Error>,
    #[serde(default, skip_serializing_if = "is_zero")]
    omitted_failure_count: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

#[derive(Serialize, Deserialize)]
struct SavedJob {
    source: String,
    dest: String,
    source_prefix: Option<String>,
    etag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version_id: Option<String>,
    /// `None` means `Trigger::Event` if `source_prefix` is set, and `Trigger::Continuation` otherwise.
    #[serde(skip_serializing_if = "Option::is_none")]
    trigger: Option<SavedTrigger>,
    time: SystemTime,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedTrigger {
    /// A request that has not started.
    Request,
    Continuation,
}

impl From<&Job> for SavedJob {
    fn from(job: &Job) -> Self {
        let source = match &job.source {
            // `Display` omits the credentials and the query, which the next invocation needs.
            Location::Http(url) => url.to_string(),
            source => source.to_string(),
        };
        let mut saved = Self {
            source,
            dest: job.dest.to_string(),
            source_prefix: job.source_prefix.as_ref().map(|prefix| prefix.as_str().to_owned()),
            etag: None,
            version_id: None,
            trigger: None,
            time: job.time,
        };
        match &job.trigger {
            Trigger::Request => saved.trigger = Some(SavedTrigger::Request),
            Trigger::Continuation => saved.trigger = Some(SavedTrigger::Continuation),
            Trigger::Event { etag, version_id } => {
                saved.etag = etag.clone();
                saved.version_id = version_id.clone();
            }
        }
        saved
    }
}

impl TryFrom<SavedJob> for Job {
    type Error = Error;

    fn try_from(saved: SavedJob) -> Result<Self> {
        let source_prefix = saved.source_prefix.as_deref().map(str::parse).transpose()?;
        let trigger = match saved.trigger {
            Some(SavedTrigger::Request) => Trigger::Request,
            None if source_prefix.is_some() => Trigger::Event { etag: saved.etag, version_id: saved.version_id },
            Some(SavedTrigger::Continuation) | None => Trigger::Continuation,
        };
        Ok(Self { source_prefix, trigger, time: saved.time, ..Self::new(saved.source.parse()?, saved.dest.parse()?) })
    }
}

/// Parses the value of an event's `s3unpack_continuation_1` field. Returns its index in the chain, and its jobs.
pub(super) fn parse_continuation(json: &RawValue) -> Result<(u32, WorkItem)> {
    let continuation: Continuation<SavedJob> = deserialize_event(json, "continuation")?;
    let jobs = continuation.jobs.into_iter().map(Job::try_from).collect::<Result<_>>()?;
    let mut failures = FailureList::default();
    failures.extend(continuation.failures);
    failures.add_omitted_count(continuation.omitted_failure_count);
    Ok((continuation.chain_index, WorkItem::new(jobs, failures)))
}

/// Builds the payloads for `jobs`, one at a time. The first includes `failures`.
fn build_payloads(chain_index: u32, jobs: &[&Job], failures: &FailureList) -> impl Iterator<Item = String> {
    let serialize_job =
        |job: &&Job| to_raw_value(&SavedJob::from(*job)).expect("the router rejects a time before 1970");
    let serialize_event = |continuation: &Continuation<Box<RawValue>>| {
        let event = ContinuationEvent { s3unpack_continuation_1: continuation };
        serde_json::to_string(&event).expect("the event has only string keys")
    };
    let mut saved_jobs = jobs.iter().map(serialize_job).peekable();
    let mut unsent_failures = failures.clone();
    std::iter::from_fn(move || {
        let first_job = saved_jobs.next()?;
        let failures = std::mem::take(&mut unsent_failures);
        let mut continuation = Continuation {
            chain_index,
            jobs: vec![first_job],
            failures: failures.iter().cloned().collect(),
            omitted_failure_count: failures.omitted_count(),
        };
        let mut payload_len = serialize_event(&continuation).len();
        while let Some(job) = saved_jobs.next_if(|job| payload_len + job.get().len() < MAX_PAYLOAD_LEN) {
            payload_len += job.get().len() + ",".len();
            continuation.jobs.push(job);
        }
        Some(serialize_event(&continuation))
    })
}

/// Invokes the function asynchronously.
pub(super) struct ContinuationInvoker {
    engine: Engine,
    max_continuations: u32,
    client: OnceCell<aws_sdk_lambda::Client>,
}

impl ContinuationInvoker {
    pub fn new(engine: Engine, max_continuations: u32) -> Self {
        Self { engine, max_continuations, client: OnceCell::new() }
    }

    /// Sends `jobs` and `failures` to the invocation with the index `chain_index`. `action` describes the request in an
    /// error.
    pub async fn send_continuation(
        &self,
        function_arn: &str,
        chain_index: u32,
        jobs: &[&Job],
        failures: &FailureList,
        action: &str,
    ) -> Result<()> {
        let max_continuations = self.max_continuations;
        if chain_index > max_continuations {
            let url = jobs.first().map(|job| job.source.to_string()).unwrap_or_default();
            return Err(
                FrontendError::ContinuationLimit { url, invocation_count: chain_index, max_continuations }.into()
            );
        }
        for payload in build_payloads(chain_index, jobs, failures) {
            self.invoke_function(function_arn, payload, action).await?;
        }
        tracing::info!(hop = chain_index, jobs = jobs.len(), "continuing in a new invocation");
        Ok(())
    }

    /// Returns when Lambda has queued `payload`. `action` describes the request in an error.
    pub async fn invoke_function(&self, function_arn: &str, payload: String, action: &str) -> Result<()> {
        let create_client = || async { aws_sdk_lambda::Client::new(&self.engine.build_service_config(None).await) };
        let request = (self.client.get_or_init(create_client).await.invoke())
            .function_name(function_arn)
            .invocation_type(InvocationType::Event)
            .payload(payload.into_bytes().into());
        Box::pin(request.send()).await.map_err(|error| {
            classify_sdk_error(action, error).with_hint("the function requires lambda:InvokeFunction on itself")
        })?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    /// An event as version 0.1.0 writes it.
    const RELEASED_EVENT: &str = r#"{"s3unpack_continuation_1": {
        "failures": [{"hint": "upload it again", "kind": "crowded", "message": "cause"}],
        "hop": 3,
        "jobs": [
            {"dest": "s3://b/out/", "etag": "e", "source": "s3://b/in/a.zip", "source_prefix": "in/",
             "time": {"nanos_since_epoch": 123, "secs_since_epoch": 1700000000}},
            {"dest": "s3://b/out/", "etag": null, "source": "s3://b/in/", "source_prefix": null,
             "time": {"nanos_since_epoch": 123, "secs_since_epoch": 1700000000}}
        ]
    }}"#;

    fn build_job(source: &str, source_prefix: Option<&str>, trigger: Trigger) -> Job {
        Job {
            source_prefix: source_prefix.map(|prefix| prefix.parse().unwrap()),
            trigger,
            time: UNIX_EPOCH + Duration::new(1_700_000_000, 123),
            ..Job::new(source.parse().unwrap(), "s3://b/out/".parse().unwrap())
        }
    }

    fn parse_payload(payload: &str) -> (u32, WorkItem) {
        let fields: HashMap<&str, &RawValue> = serde_json::from_str(payload).unwrap();
        parse_continuation(fields["s3unpack_continuation_1"]).unwrap()
    }

    #[test]
    fn released_event_is_parsed() {
        let (chain_index, item) = parse_payload(RELEASED_EVENT);
        let expected_jobs = [
            build_job("s3://b/in/a.zip", Some("in/"), Trigger::Event { etag: Some("e".into()), version_id: None }),
            build_job("s3://b/in/", None, Trigger::Continuation),
        ];
        let expected_error =
            Error::new(s3unpack_core::ErrorKind::MemoryContention, "cause").with_hint("upload it again");
        assert_eq!(chain_index, 3);
        assert_eq!(format!("{:?}", item.unfinished_jobs), format!("{expected_jobs:?}"));
        assert!(item.failures.iter().eq([&expected_error]));
    }

    #[test]
    fn jobs_and_failures_are_preserved_by_a_round_trip() {
        let event_trigger = Trigger::Event { etag: Some("e".into()), version_id: Some("v".into()) };
        let jobs = [
            build_job("https://me:pw@example.com/a.zip?day=1", None, Trigger::Continuation),
            build_job("s3://b/a b+c%3A.zip", Some(""), event_trigger),
            build_job("s3://b/in/started/", Some("in/"), Trigger::Continuation),
            build_job("s3://b/in/unstarted/", Some("in/"), Trigger::Request),
        ];
        let mut failures = FailureList::from(Error::corrupt("truncated").with_hint("upload it again"));
        failures.add_omitted_count(5);
        let payloads: Vec<_> = build_payloads(7, &jobs.each_ref(), &failures).collect();
        assert_eq!(payloads.len(), 1);
        let (chain_index, item) = parse_payload(&payloads[0]);
        assert_eq!(chain_index, 7);
        assert!(item.failures.iter().eq(failures.iter()));
        assert_eq!(item.failures.omitted_count(), 5);
        assert_eq!(format!("{:?}", item.unfinished_jobs), format!("{jobs:?}"));
        assert_eq!(item.unfinished_jobs[0].source, jobs[0].source);
    }

    #[test]
    fn jobs_that_exceed_the_payload_limit_are_divided_among_events() {
        let job = build_job(&format!("s3://b/{}", "k".repeat(1000)), Some(""), Trigger::Continuation);
        let long_name = "x".repeat(1 << 20);
        let failures = FailureList::from(Error::corrupt(&long_name).with_hint(&long_name));
        let payloads: Vec<_> = build_payloads(1, &[&job; 2000], &failures).collect();
        assert!(payloads.iter().all(|payload| payload.len() <= MAX_PAYLOAD_LEN));
        let items: Vec<_> = payloads.iter().map(|payload| parse_payload(payload).1).collect();
        assert_eq!(items.iter().map(|item| item.unfinished_jobs.len()).sum::<usize>(), 2000);
        assert_eq!(items.iter().map(|item| item.failures.iter().count()).collect::<Vec<_>>(), [1, 0, 0]);
    }
}
