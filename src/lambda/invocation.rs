//! Runs the jobs of one invocation concurrently, and stops them early enough to send a continuation or submit a Batch
//! job before the deadline.
//!
//! Every request to a service has a timeout within the deadline, so that a stalled service causes an error response
//! instead of a timeout of the function.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, stream};
use lambda_runtime::Context;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Control, Job, SkipReason, Trigger};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::{sleep_until, timeout_at};

use super::batch::wait_for_predicted_timeout;
use super::function::LambdaFunction;
use super::telemetry::{JobLogger, Metrics, log_failure};
use super::work_item::WorkItem;
use crate::error::FrontendError;
use crate::events::{BatchTask, ParsedEvent};
use crate::failures::FailureList;

/// The maximum number of running jobs, across all records and messages of an invocation.
pub(super) const MAX_CONCURRENT_JOBS: usize = 16;
/// The time reserved before the deadline: 5 s for the engine to stop, and 0.5 s for the Invoke or SubmitJob request.
const STOP_MARGIN: Duration = Duration::from_millis(5500);
/// The time reserved before the deadline for sending the invocation's response.
const RESPONSE_MARGIN: Duration = Duration::from_millis(200);

/// Whether an invocation may submit its unfinished jobs to AWS Batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BatchSubmission {
    Allowed,
    Forbidden,
}

enum JobOutcome {
    Finished { archive_count: u64, skip_reason: Option<SkipReason> },
    NotStarted,
    Stopped,
    SubmittedToBatch,
}

pub(super) struct Invocation<'a> {
    function: &'a LambdaFunction,
    context: &'a Context,
    start_time: Instant,
    /// When jobs are stopped.
    stop_time: Instant,
    /// When the response must be sent.
    response_deadline: Instant,
    metrics: Mutex<Metrics>,
}

impl<'a> Invocation<'a> {
    pub fn new(function: &'a LambdaFunction, context: &'a Context) -> Self {
        let start_time = Instant::now();
        let timeout = context.deadline().duration_since(SystemTime::now()).unwrap_or_default();
        Self {
            function,
            context,
            start_time,
            stop_time: start_time + compute_job_duration(timeout),
            response_deadline: start_time + timeout.saturating_sub(RESPONSE_MARGIN),
            metrics: Mutex::default(),
        }
    }

    /// Converts the records of a notification or a message into jobs. Up to `concurrency` records are routed at once.
    pub async fn route_event(&self, event: ParsedEvent, concurrency: usize) -> WorkItem {
        let ParsedEvent { requests, mut failures } = event;
        self.record_failures(&failures);
        let logger = JobLogger::new();
        let control = &logger.create_control();
        let route_request = |request| async move {
            self.route_before_stop(self.function.router.route_request(&request, control)).await
        };
        let mut jobs = Vec::with_capacity(requests.len());
        let mut results = stream::iter(requests).map(route_request).buffered(concurrency);
        while let Some(result) = results.next().await {
            match result {
                Ok(request_jobs) => jobs.extend(request_jobs),
                Err(error) => {
                    self.record_failure(&error);
                    failures.push(error);
                }
            }
        }
        self.metrics.lock().merge(logger.take_summary().metrics);
        WorkItem::new(jobs, failures)
    }

    pub async fn route_task(&self, task: &BatchTask) -> WorkItem {
        let logger = JobLogger::new();
        let jobs = self.route_before_stop(self.function.router.route_task(task, &logger.create_control())).await;
        self.metrics.lock().merge(logger.take_summary().metrics);
        self.build_work_item(jobs)
    }

    /// Creates the item for `jobs`, or records their error and creates a failed item.
    pub fn build_work_item(&self, jobs: Result<Vec<Job>>) -> WorkItem {
        match jobs {
            Ok(jobs) => WorkItem::new(jobs, FailureList::default()),
            Err(error) => {
                self.record_failure(&error);
                WorkItem::new(Vec::new(), error.into())
            }
        }
    }

    /// Only routing that sends a HEAD request can time out, because `timeout_at` polls `routing` first.
    async fn route_before_stop(&self, routing: impl Future<Output = Result<Vec<Job>>>) -> Result<Vec<Job>> {
        run_request_until(self.stop_time, "read the metadata of the event's object", routing).await
    }

    /// Runs the `unfinished_jobs` of all `items`, and records each job's outcome in its item.
    pub async fn run_jobs(&self, items: &mut [WorkItem], batch_submission: BatchSubmission) {
        let is_only_job = items.iter().map(|item| item.unfinished_jobs.len()).sum::<usize>() == 1;
        let job_lists: Vec<_> = items.iter_mut().map(|item| std::mem::take(&mut item.unfinished_jobs)).collect();
        let jobs = job_lists.into_iter().enumerate().flat_map(|(item_index, jobs)| {
            // Sort key 0 is reserved for parsing and routing errors.
            jobs.into_iter().zip(1..).map(move |(job, sort_key)| (item_index, sort_key, job))
        });
        let run_job = |(item_index, sort_key, job)| async move {
            let result = self.run_job(&job, is_only_job, batch_submission).await;
            (item_index, sort_key, job, result)
        };
        let mut results = stream::iter(jobs).map(run_job).buffer_unordered(MAX_CONCURRENT_JOBS);
        while let Some((item_index, sort_key, mut job, result)) = results.next().await {
            let item: &mut WorkItem = &mut items[item_index];
            // A loader may consume the outputs of a request that has started, so its continuation must not restore
            // them.
            if job.trigger == Trigger::Request && !matches!(result, Ok(JobOutcome::NotStarted)) {
                job.trigger = Trigger::Continuation;
            }
            match result {
                Ok(JobOutcome::Finished { archive_count, skip_reason }) => {
                    item.archive_count += archive_count;
                    item.skip_reasons.extend(skip_reason);
                }
                Ok(JobOutcome::NotStarted | JobOutcome::Stopped) => item.unfinished_jobs.push(job),
                Ok(JobOutcome::SubmittedToBatch) => item.is_submitted_to_batch = true,
                Err(error) => {
                    self.record_failure(&error);
                    item.add_job_failure(job, sort_key, error);
                }
            }
        }
    }

    async fn run_job(&self, job: &Job, is_only_job: bool, batch_submission: BatchSubmission) -> Result<JobOutcome> {
        self.function.location_policy.validate_job(job)?;
        if !is_only_job && Instant::now() >= self.stop_time {
            return Ok(JobOutcome::NotStarted);
        }
        let batch_submitter = (self.function.batch_submitter.as_ref())
            .filter(|submitter| batch_submission == BatchSubmission::Allowed && submitter.accepts_job(job));
        let logger = JobLogger::new();
        let control = Control {
            // A job with a `deadline` fails if it makes no progress. Concurrent jobs get no `deadline`, because a job
            // may have been blocked on the others.
            deadline: (is_only_job && batch_submitter.is_none()).then_some(self.stop_time),
            ..logger.create_control()
        };
        let mut remaining_invocation_count = None;
        let stop_job = async {
            if batch_submitter.is_some() {
                remaining_invocation_count =
                    wait_for_predicted_timeout(&control.progress, self.start_time, self.stop_time).await;
                control.stop.cancel();
            } else if control.deadline.is_none() {
                sleep_until(self.stop_time.into()).await;
                control.stop.cancel();
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            result = self.function.engine.expand(job, &control) => result,
            never = stop_job => never,
        };

        let mut summary = logger.take_summary();
        summary.metrics.member_count = control.progress.members.load(Relaxed);
        summary.metrics.written_bytes = control.progress.bytes_written.load(Relaxed);
        self.metrics.lock().merge(summary.metrics);

        match (result, batch_submitter) {
            (Ok(report), _) if !report.stopped => {
                let archive_count = report.into_result()?.archives;
                if archive_count > 0 && self.function.should_query_after_archive {
                    self.start_query().await?;
                }
                Ok(JobOutcome::Finished { archive_count, skip_reason: summary.skip_reason })
            }
            (Err(error), _) if error.kind() != ErrorKind::Stopped => Err(error),
            (_, None) => Ok(JobOutcome::Stopped),
            (_, Some(submitter)) => {
                let is_single_zip = summary.stopped_zip_url == Some(job.source.to_string());
                let shard_count = remaining_invocation_count.filter(|_| is_single_zip).unwrap_or(1);
                let action = format!("submit {} to Batch", job.source);
                run_request_until(
                    self.get_request_deadline(),
                    &action,
                    submitter.submit_job(job, shard_count, &action),
                )
                .await?;
                Ok(JobOutcome::SubmittedToBatch)
            }
        }
    }

    /// Starts the query in a new invocation, where it has its own timeout and retries and does not need the source.
    async fn start_query(&self) -> Result<()> {
        let payload = json!({"query": {"time": chrono::Utc::now().to_rfc3339()}}).to_string();
        let action = "start the query in a new invocation";
        let request = self.function.invoker.invoke_function(&self.context.invoked_function_arn, payload, action);
        run_request_until(self.get_request_deadline(), action, request).await
    }

    /// Runs the configured query. `request` is the value of the event's `query` field.
    #[cfg_attr(not(feature = "athena"), expect(unused_variables))]
    pub async fn run_query(&self, request: &RawValue) -> Result<Value> {
        #[cfg(feature = "athena")]
        if let Some(query) = &self.function.query {
            return Box::pin(query.run(request, &self.context.request_id, self.stop_time)).await;
        }
        Err(FrontendError::MissingQuery { subject: "an event with the field `query`" }.into())
    }

    /// Passes `jobs`, which must not be empty, and `failures` to the invocation with the index `chain_index`.
    pub async fn invoke_continuation(&self, chain_index: u32, jobs: &[&Job], failures: &FailureList) -> Result<()> {
        let action = format!("continue {} in a new invocation", jobs[0].source);
        let function_arn = &self.context.invoked_function_arn;
        let request = self.function.invoker.send_continuation(function_arn, chain_index, jobs, failures, &action);
        run_request_until(self.get_request_deadline(), &action, request)
            .await
            .inspect_err(|error| self.record_failure(error))
    }

    /// Returns the deadline for a request to Lambda or Batch. If the function's timeout is below [`STOP_MARGIN`],
    /// `response_deadline` can pass while the jobs stop. The request is then still sent, with a timeout of
    /// `STOP_MARGIN`.
    fn get_request_deadline(&self) -> Instant {
        let now = Instant::now();
        if now < self.response_deadline { self.response_deadline } else { now + STOP_MARGIN }
    }

    /// Logs `error` and counts it in the metrics.
    pub fn record_failure(&self, error: &Error) {
        log_failure(error);
        self.metrics.lock().failure_count += 1;
    }

    pub fn record_failures(&self, failures: &FailureList) {
        failures.iter().for_each(|error| self.record_failure(error));
        self.metrics.lock().failure_count += failures.omitted_count() as u64;
    }

    /// Builds the response for a synchronous caller.
    pub fn build_response(&self, status: &str) -> Value {
        let metrics = self.metrics.lock();
        json!({
            "status": status,
            "archives": metrics.archive_count,
            "skipped_objects": metrics.skipped_object_count,
            "members": metrics.member_count,
            "bytes": metrics.written_bytes,
            "manifests": metrics.manifests,
        })
    }

    pub fn publish_metrics(&self) {
        self.metrics.lock().publish(&self.context.env_config.function_name, self.start_time.elapsed());
    }
}

/// Fails if `request` is unfinished at `deadline`. `action` describes the request in the error.
async fn run_request_until<T>(deadline: Instant, action: &str, request: impl Future<Output = Result<T>>) -> Result<T> {
    let timeout = deadline.saturating_duration_since(Instant::now());
    let result = timeout_at(deadline.into(), request).await;
    result.unwrap_or_else(|_| Err(FrontendError::RequestTimeout { action: action.into(), timeout }.into()))
}

/// Returns how long jobs may run. This is `timeout` minus [`STOP_MARGIN`] and 1% of `timeout`, but at least 40% of
/// `timeout`.
fn compute_job_duration(timeout: Duration) -> Duration {
    timeout.saturating_sub(STOP_MARGIN + timeout / 100).max(timeout * 2 / 5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_stop_before_the_deadline() {
        let compute_millis = |seconds| compute_job_duration(Duration::from_secs(seconds)).as_millis();
        assert_eq!([900, 10, 3, 0].map(compute_millis), [885_500, 4_400, 1_200, 0]);
    }
}
