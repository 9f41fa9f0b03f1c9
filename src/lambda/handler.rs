//! Detects the event source of an invocation from its payload, and builds the response in that source's format.
//!
//! The payload is freed before any job runs, because it can have 6 MB and is outside the engine's memory budget.

use futures_util::{StreamExt, stream};
use lambda_runtime::{Context, Diagnostic};
use s3unpack_core::{Error, Result};
use s3unpack_engine::{Job, SkipReason};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::continuation::parse_continuation;
use super::function::LambdaFunction;
use super::invocation::{BatchSubmission, Invocation, MAX_CONCURRENT_JOBS};
use super::work_item::WorkItem;
use crate::error::FrontendError;
use crate::events::{
    BatchTask, DirectRequest, ParsedEvent, Request, deserialize_event, parse_event, parse_message, visit_array,
};
use crate::failures::FailureList;

enum InvocationPayload {
    BatchOperations(BatchOperationsEvent),
    QueueMessages(Vec<QueueMessage>),
    Query(Box<RawValue>),
    Continuation {
        chain_index: u32,
        item: WorkItem,
    },
    Direct(DirectRequest),
    /// An S3 notification or an EventBridge event, directly or through SNS.
    Notification(ParsedEvent),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BatchOperationsEvent {
    invocation_schema_version: Option<String>,
    invocation_id: Option<String>,
    tasks: Vec<BatchTask>,
}

struct QueueMessage {
    message_id: String,
    event: ParsedEvent,
}

/// The top-level fields that identify the event source.
#[derive(Deserialize)]
struct PayloadFields<'a> {
    #[serde(borrow)]
    tasks: Option<&'a RawValue>,
    #[serde(borrow, rename = "Records")]
    records: Option<&'a RawValue>,
    #[serde(borrow)]
    query: Option<&'a RawValue>,
    #[serde(borrow, rename = "s3unpack_continuation_1")]
    continuation: Option<&'a RawValue>,
}

/// A record from SQS or SNS. The SNS types of aws_lambda_events require signatures and URLs that test events omit.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EnvelopeRecord {
    event_source: Option<String>,
    message_id: Option<String>,
    body: Option<String>,
    #[serde(rename = "Sns")]
    sns: Option<SnsMessage>,
}

#[derive(Deserialize)]
struct SnsMessage {
    #[serde(rename = "Message")]
    message: String,
}

pub(super) async fn handle_event(
    function: &LambdaFunction,
    json: Box<RawValue>,
    context: Context,
) -> Result<Value, Diagnostic> {
    let invocation = Invocation::new(function, &context);
    let payload = parse_payload(&json);
    drop(json);
    let report_error = |error: Error| {
        invocation.record_failure(&error);
        build_diagnostic(&error.into())
    };
    let response = match payload {
        Ok(InvocationPayload::BatchOperations(event)) => Ok(handle_batch_operations(&invocation, event).await),
        Ok(InvocationPayload::QueueMessages(messages)) => Ok(handle_queue_messages(&invocation, messages).await),
        Ok(InvocationPayload::Query(request)) => invocation.run_query(&request).await.map_err(report_error),
        Ok(InvocationPayload::Continuation { chain_index, item }) => {
            invocation.record_failures(&item.failures);
            handle_single_item(&invocation, chain_index, item).await
        }
        Ok(InvocationPayload::Direct(request)) => {
            let item = invocation.build_work_item(function.router.route_direct_request(&request).map(|job| vec![job]));
            handle_single_item(&invocation, 0, item).await
        }
        Ok(InvocationPayload::Notification(event)) => {
            let item = invocation.route_event(event, MAX_CONCURRENT_JOBS).await;
            handle_single_item(&invocation, 0, item).await
        }
        Err(error) => Err(report_error(error)),
    };
    invocation.publish_metrics();
    response
}

fn parse_payload(json: &RawValue) -> Result<InvocationPayload> {
    let fields: PayloadFields<'_> = deserialize_event(json, "event")?;
    if fields.tasks.is_some() {
        return deserialize_event(json, "Batch Operations event").map(InvocationPayload::BatchOperations);
    }
    if let Some(request) = fields.query {
        return Ok(InvocationPayload::Query(request.to_owned()));
    }
    if let Some(continuation) = fields.continuation {
        let (chain_index, item) = parse_continuation(continuation)?;
        return Ok(InvocationPayload::Continuation { chain_index, item });
    }
    if let Some(records) = fields.records {
        let mut first_record = None;
        visit_array(records, |record| first_record = first_record.or(Some(record)))?;
        match first_record.map(|record| deserialize_event::<EnvelopeRecord>(record, "record")) {
            Some(Ok(record)) if record.event_source.as_deref() == Some("aws:sqs") => return parse_sqs_records(records),
            Some(Ok(record)) if record.sns.is_some() => return parse_sns_records(records),
            _ => {}
        }
    }
    let mut event = parse_event(json.get());
    match event.requests.pop_if(|request| matches!(request, Request::Direct(_))) {
        Some(Request::Direct(request)) => Ok(InvocationPayload::Direct(request)),
        _ => Ok(InvocationPayload::Notification(event)),
    }
}

/// Parses SQS `records`. A record without `messageId` fails the invocation, because `batchItemFailures` cannot list it.
fn parse_sqs_records(records: &RawValue) -> Result<InvocationPayload> {
    let parse_record = |json| -> Result<QueueMessage> {
        let record: EnvelopeRecord = deserialize_event(json, "SQS record")?;
        let message_id = record.message_id.ok_or(FrontendError::MissingEventField("messageId"))?;
        let mut event = parse_message(&record.body.unwrap_or_default());
        event.failures.set_max_len(1);
        event.requests.shrink_to_fit();
        Ok(QueueMessage { message_id, event })
    };
    let mut messages = Vec::new();
    let mut first_error = None;
    visit_array(records, |json| match parse_record(json) {
        Ok(message) => messages.push(message),
        Err(error) => drop(first_error.get_or_insert(error)),
    })?;
    first_error.map_or(Ok(InvocationPayload::QueueMessages(messages)), Err)
}

fn parse_sns_records(records: &RawValue) -> Result<InvocationPayload> {
    let mut event = ParsedEvent::default();
    visit_array(records, |json| match deserialize_event(json, "SNS record") {
        Ok(EnvelopeRecord { sns: Some(sns), .. }) => event.add_message(&sns.message),
        Ok(_) => event.failures.push(FrontendError::MissingEventField("Sns").into()),
        Err(error) => event.failures.push(error),
    })?;
    Ok(InvocationPayload::Notification(event))
}

/// Handles an event whose invocation fails if any of its records fails.
async fn handle_single_item(
    invocation: &Invocation<'_>,
    chain_index: u32,
    mut item: WorkItem,
) -> Result<Value, Diagnostic> {
    invocation.run_jobs(std::slice::from_mut(&mut item), BatchSubmission::Allowed).await;
    if !item.unfinished_jobs.is_empty() {
        // After an error response, Lambda would retry the event concurrently with its continuation. The continuation
        // therefore includes the failures, and the last invocation of the chain reports them.
        let jobs: Vec<_> = item.unfinished_jobs.iter().chain(&item.retryable_jobs).collect();
        match invocation.invoke_continuation(chain_index.saturating_add(1), &jobs, &item.permanent_failures).await {
            Ok(()) => return Ok(invocation.build_response("continued")),
            Err(error) => item.failures.insert(usize::MAX, error),
        }
    }
    if !item.failures.is_empty() {
        return Err(build_diagnostic(&item.failures));
    }
    Ok(invocation.build_response(if item.is_submitted_to_batch { "handed_over" } else { "done" }))
}

/// Runs the jobs of `messages`. Each message succeeds or fails independently. The unfinished jobs of all messages share
/// one continuation.
async fn handle_queue_messages(invocation: &Invocation<'_>, messages: Vec<QueueMessage>) -> Value {
    let message_concurrency = messages.len().clamp(1, MAX_CONCURRENT_JOBS);
    let route_message = async |message: QueueMessage| {
        let item = invocation.route_event(message.event, MAX_CONCURRENT_JOBS / message_concurrency).await;
        (message.message_id, item.with_first_failure_only())
    };
    let (message_ids, mut items): (Vec<_>, Vec<_>) =
        stream::iter(messages).map(route_message).buffered(message_concurrency).unzip().await;
    invocation.run_jobs(&mut items, BatchSubmission::Allowed).await;

    let unfinished_jobs: Vec<_> = items.iter().flat_map(|item| &item.unfinished_jobs).collect();
    let has_continuation = !unfinished_jobs.is_empty()
        && invocation.invoke_continuation(1, &unfinished_jobs, &FailureList::default()).await.is_ok();
    let is_acknowledged =
        |item: &WorkItem| item.failures.is_empty() && (item.unfinished_jobs.is_empty() || has_continuation);
    let failed_messages = message_ids.iter().zip(&items).filter(|(_, item)| !is_acknowledged(item));
    let failures: Vec<_> = failed_messages.map(|(message_id, _)| json!({"itemIdentifier": message_id})).collect();
    json!({"batchItemFailures": failures})
}

/// Runs the tasks of `event`. An unfinished task is neither continued nor submitted to AWS Batch, so that the
/// completion report is accurate. It is a temporary failure, and its retry resumes from the checkpoint.
async fn handle_batch_operations(invocation: &Invocation<'_>, event: BatchOperationsEvent) -> Value {
    let route_task = async |task| invocation.route_task(task).await.with_first_failure_only();
    let mut items: Vec<_> = stream::iter(&event.tasks).map(route_task).buffered(MAX_CONCURRENT_JOBS).collect().await;
    let format_source = |job: &Job| job.source.to_string();
    let source_urls: Vec<_> = items.iter().map(|item| item.unfinished_jobs.first().map(format_source)).collect();
    invocation.run_jobs(&mut items, BatchSubmission::Forbidden).await;

    let mut results = Vec::with_capacity(items.len());
    for ((task, mut item), source_url) in event.tasks.iter().zip(items).zip(source_urls) {
        if let Some(error) = source_url.and_then(|url| detect_missing_source(task, &item, url)) {
            invocation.record_failure(&error);
            item.failures.push(error);
        }
        let (result_code, result_string) = match item.failures.iter().next() {
            Some(error) if error.kind().is_retryable() => ("TemporaryFailure", error.to_single_line()),
            Some(error) => ("PermanentFailure", error.to_single_line()),
            None if !item.unfinished_jobs.is_empty() => ("TemporaryFailure", "stopped at a checkpoint".into()),
            None if item.archive_count == 0 => ("Succeeded", "skipped".into()),
            None => ("Succeeded", "expanded".into()),
        };
        results.push(json!({"taskId": task.task_id, "resultCode": result_code, "resultString": result_string}));
    }
    json!({
        "invocationSchemaVersion": event.invocation_schema_version,
        "invocationId": event.invocation_id,
        "treatMissingKeysAs": "PermanentFailure",
        "results": results,
    })
}

/// Returns the error for a task whose jobs were all skipped because the object at `url` is deleted or replaced.
fn detect_missing_source(task: &BatchTask, item: &WorkItem, url: String) -> Option<Error> {
    let is_missing = |reason: &SkipReason| matches!(reason, SkipReason::Deleted | SkipReason::Replaced);
    let is_skipped = item.archive_count == 0 && item.unfinished_jobs.is_empty() && item.failures.is_empty();
    if !is_skipped || !item.skip_reasons.iter().all(is_missing) {
        return None;
    }
    Some(match item.skip_reasons.first()? {
        SkipReason::Replaced => {
            let version_id = task.to_object().ok().and_then(|object| object.version_id);
            FrontendError::SourceReplaced { url, version_id: version_id.unwrap_or_else(|| "null".into()) }.into()
        }
        _ => FrontendError::SourceNotFound(url).into(),
    })
}

/// Builds the error response for `failures`. Its `errorType` is the kind of the first error, such as `Corrupt`, so that
/// a state machine can match it.
pub(super) fn build_diagnostic(failures: &FailureList) -> Diagnostic {
    let mut lines: Vec<_> = failures.iter().map(Error::to_single_line).collect();
    if failures.omitted_count() > 0 {
        lines.push(format!("and {} more; see the function's log", failures.omitted_count()));
    }
    let error_type = failures.iter().next().map(|error| error.kind().to_error_type().to_owned()).unwrap_or_default();
    Diagnostic { error_type, error_message: lines.join("\n") }
}
