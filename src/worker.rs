//! Expands the objects in an SQS queue's messages, until it is stopped.
//!
//! A message is deleted only after all of its records have succeeded. A failed message is delivered again when its
//! visibility timeout expires, until the queue's redrive policy moves it to the dead-letter queue.
//!
//! Memory outside the engine's budget is bounded: all messages share one limit on running jobs, and polling pauses
//! while the messages in progress exceed [`MAX_IN_PROGRESS_BYTES`].

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use aws_sdk_sqs::types::Message;
use clap::Args;
use futures_util::{StreamExt, stream};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Control, Event, Report, SourcePrefix};
use s3unpack_store::Location;
use s3unpack_store::aws::{build_timeout_config, classify_sdk_error};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::engine::Engine;
use crate::error::FrontendError;
use crate::events::{EventRouter, ParsedEvent, Request, parse_message};
use crate::notification::{NotificationOptions, NotificationTarget, NotifyingEngine};
use crate::queue::QueueUrl;
use crate::stop::wait_after_stop;

/// The largest `WaitTimeSeconds` that SQS accepts.
const POLL_WAIT_TIME: Duration = Duration::from_secs(20);
/// The largest `MaxNumberOfMessages` that SQS accepts.
const MAX_MESSAGES_PER_POLL: usize = 10;
const POLL_RETRY_DELAY: Duration = Duration::from_secs(2);
/// Polling pauses while the total `body_len` of the messages in progress exceeds this value.
const MAX_IN_PROGRESS_BYTES: usize = 4 << 20;
/// A running job uses some memory outside the budget, so the job limit is the budget divided by this value, clamped
/// between [`MIN_JOB_LIMIT`] and [`MAX_JOB_LIMIT`].
const BUDGET_BYTES_PER_JOB: u64 = 4 << 20;
const MIN_JOB_LIMIT: u64 = 16;
const MAX_JOB_LIMIT: u64 = 256;
/// After a stop, the timeout for deleting or releasing a message.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(2);

/// The worker's options, in addition to those of the engine.
#[derive(Args, Clone, Debug)]
pub(crate) struct WorkerOptions {
    /// The S3 prefix or local directory to write to
    dest: Location,
    /// The SQS queue that receives the bucket's events
    #[arg(long = "queue", value_name = "URL")]
    queue_url: QueueUrl,
    /// Expand only objects under this prefix, and name outputs by their path below it
    #[arg(long, value_name = "PREFIX", default_value = "", hide_default_value = true)]
    source_prefix: SourcePrefix,
    /// Process up to this many messages concurrently, within one memory budget
    #[arg(long = "messages", value_name = "COUNT", default_value_t = 10)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    max_messages: u16,
    /// The visibility timeout, which is renewed while a message is processed
    #[arg(long = "visibility", value_name = "DURATION", default_value = "60s", value_parser = parse_visibility_timeout)]
    visibility_timeout: Duration,
    #[command(flatten)]
    notification: NotificationOptions,
}

fn parse_visibility_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = humantime::parse_duration(text).ok().filter(|timeout| (3..=3600).contains(&timeout.as_secs()));
    timeout.ok_or("expected a duration from 3s to 1h")
}

/// Processes messages until `control.stop` is cancelled, then saves checkpoints and releases the unfinished messages.
/// Returns whether there was an unfinished message.
///
/// Failures of members, archives and messages are reported to `control.observer`. An error means that the queue cannot
/// be read.
pub(crate) async fn run_worker(engine: Engine, options: WorkerOptions, control: &Control) -> Result<bool> {
    if options.notification.target == Some(NotificationTarget::Queue(options.queue_url.clone())) {
        return Err(Error::usage(format!("--notify must differ from --queue {}", options.queue_url.as_str()))
            .with_hint("pass a separate queue to --notify"));
    }
    if engine.options().write.dry_run {
        return Err(Error::usage(
            "--dry-run is not supported by worker: messages would be deleted without writing outputs",
        ));
    }
    let router = EventRouter::new(engine.clone(), Some(options.dest.clone()), options.source_prefix.clone())?;
    let Some(client) = control.stop.run_until_cancelled(options.queue_url.create_client(&engine)).await else {
        return Ok(false);
    };
    let job_limit =
        (engine.inner().memory_budget() / BUDGET_BYTES_PER_JOB).clamp(MIN_JOB_LIMIT, MAX_JOB_LIMIT) as usize;
    let worker = Arc::new(Worker {
        router,
        engine: NotifyingEngine::new(engine, &options.notification),
        client,
        options,
        control: Control { stop: control.stop.child_token(), ..control.clone() },
        job_limit,
        job_permits: Semaphore::new(job_limit),
        in_progress_bytes: AtomicUsize::new(0),
    });
    let mut message_tasks = JoinSet::new();
    let poll_error = worker.control.stop.run_until_cancelled(worker.poll_queue(&mut message_tasks)).await;
    worker.control.stop.cancel();
    let has_unfinished_message = message_tasks.join_all().await.contains(&MessageOutcome::Stopped);
    poll_error.map_or(Ok(has_unfinished_message), Err)
}

/// The outcome of a message is the maximum of the outcomes of its records.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum MessageOutcome {
    Succeeded,
    Stopped,
    Failed,
}

/// A received message, without its body.
struct ReceivedMessage {
    /// Identifies the message in warnings.
    label: String,
    receipt_handle: String,
    body_len: usize,
    event: ParsedEvent,
}

impl From<Message> for ReceivedMessage {
    fn from(message: Message) -> Self {
        let body = message.body.unwrap_or_default();
        Self {
            label: format!("message {}", message.message_id.unwrap_or_default()),
            receipt_handle: message.receipt_handle.unwrap_or_default(),
            body_len: body.len(),
            event: parse_message(&body),
        }
    }
}

struct Worker {
    router: EventRouter,
    engine: NotifyingEngine,
    client: aws_sdk_sqs::Client,
    options: WorkerOptions,
    control: Control,
    job_limit: usize,
    job_permits: Semaphore,
    /// The total `body_len` of the messages in progress.
    in_progress_bytes: AtomicUsize,
}

impl Worker {
    /// Receives messages whenever there is capacity for them. Returns only if the queue cannot be read.
    async fn poll_queue(self: &Arc<Self>, message_tasks: &mut JoinSet<MessageOutcome>) -> Error {
        let max_messages = usize::from(self.options.max_messages);
        let mut has_polled = false;
        loop {
            while message_tasks.try_join_next().is_some() {}
            let is_full =
                message_tasks.len() == max_messages || self.in_progress_bytes.load(Relaxed) > MAX_IN_PROGRESS_BYTES;
            if is_full && message_tasks.join_next().await.is_some() {
                continue;
            }
            match self.receive_messages(max_messages - message_tasks.len()).await {
                Ok(messages) => {
                    has_polled = true;
                    for message in messages.into_iter().map(ReceivedMessage::from) {
                        self.in_progress_bytes.fetch_add(message.body_len, Relaxed);
                        message_tasks.spawn(Arc::clone(self).process_message(message));
                    }
                }
                // If the first poll fails, the cause is probably a configuration error, which a retry does not fix.
                Err(error) if has_polled && matches!(error.kind(), ErrorKind::Transient | ErrorKind::Throttled) => {
                    self.emit_warning(self.options.queue_url.as_str(), &error);
                    tokio::time::sleep(POLL_RETRY_DELAY).await;
                }
                Err(error) => return error,
            }
        }
    }

    async fn receive_messages(&self, max_count: usize) -> Result<Vec<Message>> {
        let url = self.options.queue_url.as_str();
        let config_override = aws_sdk_sqs::Config::builder().timeout_config(build_timeout_config(POLL_WAIT_TIME));
        let request = (self.client.receive_message().queue_url(url))
            .max_number_of_messages(max_count.min(MAX_MESSAGES_PER_POLL) as i32)
            .visibility_timeout(self.options.visibility_timeout.as_secs() as i32)
            .wait_time_seconds(POLL_WAIT_TIME.as_secs() as i32);
        let result = request.customize().config_override(config_override).send().await;
        let response = result.map_err(|error| classify_sdk_error(format!("receive messages from {url}"), error))?;
        Ok(response.messages.unwrap_or_default())
    }

    async fn process_message(self: Arc<Self>, message: ReceivedMessage) -> MessageOutcome {
        let ReceivedMessage { label, receipt_handle, body_len, event } = message;
        let outcome = tokio::select! {
            outcome = self.process_event(event, &label) => outcome,
            never = self.renew_visibility(&receipt_handle, &label) => never,
        };
        self.in_progress_bytes.fetch_sub(body_len, Relaxed);
        let result = tokio::select! {
            result = Box::pin(self.complete_message(&receipt_handle, outcome)) => result,
            () = wait_after_stop(&self.control, STOP_GRACE_PERIOD) => {
                Err(FrontendError::RequestCancelled { action: "delete or release the message".into() }.into())
            }
        };
        if let Err(error) = result {
            self.emit_warning(&label, &error);
        }
        outcome
    }

    async fn process_event(&self, event: ParsedEvent, label: &str) -> MessageOutcome {
        let ParsedEvent { requests, failures } = event;
        failures.iter().for_each(|error| self.report_failure(label, error.clone()));
        if failures.omitted_count() > 0 {
            let (reported_count, omitted_count) = (failures.iter().count(), failures.omitted_count());
            let message = format!("{omitted_count} more records are invalid after the first {reported_count}");
            self.report_failure(label, Error::usage(message));
        }
        let initial_outcome = if failures.is_empty() { MessageOutcome::Succeeded } else { MessageOutcome::Failed };
        let process_request = |request| async move {
            match self.control.stop.run_until_cancelled(self.job_permits.acquire()).await {
                // Boxed, so that a request that waits for a permit does not allocate the future of `run_request`.
                Some(_permit) => Box::pin(self.run_request(request, label)).await,
                None => MessageOutcome::Stopped,
            }
        };
        let outcomes = stream::iter(requests).map(process_request).buffer_unordered(self.job_limit);
        outcomes.fold(initial_outcome, async |combined, outcome| combined.max(outcome)).await
    }

    async fn run_request(&self, request: Request, label: &str) -> MessageOutcome {
        let jobs = match self.control.stop.run_until_cancelled(self.router.route_request(&request, &self.control)).await
        {
            Some(Ok(jobs)) => jobs,
            Some(Err(error)) => return self.classify_result(Err(error), label),
            None => return MessageOutcome::Stopped,
        };
        let mut outcome = MessageOutcome::Succeeded;
        for job in jobs {
            outcome = outcome.max(self.classify_result(self.engine.expand(&job, &self.control).await, label));
        }
        outcome
    }

    /// Converts `result` to an outcome. An `Err` other than a stop is also reported, because the observer has not
    /// received it.
    fn classify_result(&self, result: Result<Report>, label: &str) -> MessageOutcome {
        match result {
            Ok(report) if report.is_success() => MessageOutcome::Succeeded,
            Ok(report) if report.stopped => MessageOutcome::Stopped,
            Ok(_) => MessageOutcome::Failed,
            Err(error) if error.kind() == ErrorKind::Stopped => MessageOutcome::Stopped,
            Err(error) => {
                self.report_failure(label, error);
                MessageOutcome::Failed
            }
        }
    }

    /// Renews the message's visibility timeout periodically, and never returns. If a renewal fails, a second worker may
    /// receive the message too, and the result is still correct.
    async fn renew_visibility(&self, receipt_handle: &str, label: &str) -> MessageOutcome {
        let timeout = self.options.visibility_timeout;
        loop {
            tokio::time::sleep(timeout / 3).await;
            if let Err(error) = Box::pin(self.set_visibility_timeout(receipt_handle, timeout)).await {
                self.emit_warning(label, &error);
            }
        }
    }

    /// Deletes a successful message, and makes a stopped message visible to other workers immediately.
    async fn complete_message(&self, receipt_handle: &str, outcome: MessageOutcome) -> Result<()> {
        match outcome {
            MessageOutcome::Succeeded => self.delete_message(receipt_handle).await,
            MessageOutcome::Stopped => self.set_visibility_timeout(receipt_handle, Duration::ZERO).await,
            MessageOutcome::Failed => Ok(()),
        }
    }

    async fn set_visibility_timeout(&self, receipt_handle: &str, timeout: Duration) -> Result<()> {
        let request = (self.client.change_message_visibility().queue_url(self.options.queue_url.as_str()))
            .receipt_handle(receipt_handle)
            .visibility_timeout(timeout.as_secs() as i32);
        let action = format!("change the message's visibility timeout to {} s", timeout.as_secs());
        request.send().await.map_err(|error| classify_sdk_error(action, error))?;
        Ok(())
    }

    async fn delete_message(&self, receipt_handle: &str) -> Result<()> {
        let request = self.client.delete_message().queue_url(self.options.queue_url.as_str());
        let result = request.receipt_handle(receipt_handle).send().await;
        let url = self.options.queue_url.as_str();
        result.map_err(|error| classify_sdk_error(format!("delete the message from {url}"), error))?;
        Ok(())
    }

    fn report_failure(&self, label: &str, error: Error) {
        self.emit_warning(label, &error.with_context("not deleted from the queue"));
    }

    fn emit_warning(&self, source: &str, error: &Error) {
        self.control.emit(Event::Warning { source, message: &error.to_single_line() });
    }
}
