//! Sends the result of each archive to an SNS topic or an SQS queue.
//!
//! Delivery is at least once. The notification is sent before `--delete-source` deletes the source. A failed send fails
//! the archive and keeps its source, and the retry sends the notification with the status `unchanged`.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use clap::Args;
use s3unpack_core::{Error, ErrorKind, Result, truncate_text};
use s3unpack_engine::{ArchiveListener, ArchiveReport, ArchiveStatus, Control, Job, Report};
use s3unpack_store::aws::classify_sdk_error;
use serde::Serialize;
use tokio::sync::{OnceCell, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::engine::Engine;
use crate::error::FrontendError;
use crate::queue::QueueUrl;
use crate::stop::wait_after_stop;
use crate::text::{MAX_NAME_LEN, to_escaped_json, truncate_hint};

const FORMAT_VERSION: u32 = 1;
/// The maximum number of notification requests in flight, across all jobs of a process.
const MAX_CONCURRENT_SENDS: usize = 32;
/// How long a job's sends may continue after the job is stopped. The job must return within five seconds.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(3);
const FIFO_MESSAGE_GROUP_ID: &str = "s3unpack";
const SEND_FAILURE_HINT: &str = "check --notify and the permission to send to it; a rerun sends the notification";

#[derive(Args, Clone, Debug, Default)]
pub(crate) struct NotificationOptions {
    /// Send a message for each finished or failed archive to this SNS topic or SQS queue
    #[arg(long = "notify", value_name = "ARN_OR_URL")]
    pub target: Option<NotificationTarget>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum NotificationTarget {
    Topic { arn: String },
    Queue(QueueUrl),
}

impl NotificationTarget {
    fn is_fifo(&self) -> bool {
        match self {
            Self::Topic { arn } => arn.ends_with(".fifo"),
            Self::Queue(url) => url.as_str().ends_with(".fifo"),
        }
    }
}

impl FromStr for NotificationTarget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let ["arn", _, "sns", _, _, _] = text.split(':').collect::<Vec<_>>()[..] {
            return Ok(Self::Topic { arn: text.into() });
        }
        text.parse().map(Self::Queue).map_err(|_| Error::usage("expected an SNS topic ARN or an SQS queue URL"))
    }
}

/// An engine that sends a notification for each archive of its jobs.
pub(crate) struct NotifyingEngine {
    engine: Engine,
    sender: Option<Arc<NotificationSender>>,
}

impl NotifyingEngine {
    /// Wraps `engine`, and does no I/O. Without `options.target`, and in a dry run, no notification is sent.
    pub fn new(engine: Engine, options: &NotificationOptions) -> Self {
        let target = options.target.clone().filter(|_| !engine.options().write.dry_run);
        let sender = target.map(|target| Arc::new(NotificationSender::new(engine.clone(), target)));
        Self { engine, sender }
    }

    /// Runs [`Engine::expand`]. A notification is also sent for a job that cannot start.
    pub async fn expand(&self, job: &Job, control: &Control) -> Result<Report> {
        let Some(sender) = &self.sender else { return self.engine.expand(job, control).await };
        let listener = Arc::new(JobListener { sender: Arc::clone(sender), cancellation: CancellationToken::new() });
        let control = Control { listener: Some(listener.clone()), ..control.clone() };
        let cancel_sends = async {
            wait_after_stop(&control, STOP_GRACE_PERIOD).await;
            listener.cancellation.cancel();
            std::future::pending().await
        };
        let expand = async {
            match self.engine.expand(job, &control).await {
                Err(error) if error.kind() != ErrorKind::Stopped => Err(listener.notify_job_failure(job, error).await),
                result => result,
            }
        };
        tokio::select! {
            result = expand => result,
            never = cancel_sends => never,
        }
    }
}

/// Sends the notifications of one job, until `cancellation` is cancelled.
struct JobListener {
    sender: Arc<NotificationSender>,
    cancellation: CancellationToken,
}

impl JobListener {
    /// Sends the notification for a job that failed with `error`. Returns `error`, with the send error appended if the
    /// send fails.
    async fn notify_job_failure(&self, job: &Job, error: Error) -> Error {
        let report = ArchiveReport::new(job.source.to_string(), ArchiveStatus::Failed).with_error(error.clone());
        let Err(send_error) = self.on_archive_finished(job, &report).await else { return error };
        Error::new(error.kind(), format!("{error}; {send_error}"))
            .with_hint(error.hint().unwrap_or(SEND_FAILURE_HINT))
            .with_source(error)
    }
}

#[async_trait]
impl ArchiveListener for JobListener {
    async fn on_archive_finished(&self, job: &Job, report: &ArchiveReport) -> Result<()> {
        let action = format!("send the notification for {}", report.source);
        match self.cancellation.run_until_cancelled(self.sender.send(job, report, &action)).await {
            Some(result) => result.map_err(|error| error.with_hint(SEND_FAILURE_HINT)),
            None => Err(FrontendError::RequestCancelled { action }.into()),
        }
    }
}

struct NotificationSender {
    engine: Engine,
    target: NotificationTarget,
    send_permits: Semaphore,
    sns_client: OnceCell<aws_sdk_sns::Client>,
    sqs_client: OnceCell<aws_sdk_sqs::Client>,
}

impl NotificationSender {
    fn new(engine: Engine, target: NotificationTarget) -> Self {
        let send_permits = Semaphore::new(MAX_CONCURRENT_SENDS);
        Self { engine, target, send_permits, sns_client: OnceCell::new(), sqs_client: OnceCell::new() }
    }

    /// Sends the notification for `report`. `action` describes the request in an error message.
    async fn send(&self, job: &Job, report: &ArchiveReport, action: &str) -> Result<()> {
        let _permit = self.send_permits.acquire().await.expect("the semaphore is never closed");
        // Boxed, so that a send that waits for a permit does not use the memory of the SDK's future.
        Box::pin(self.send_body(format_notification(job, report), action)).await
    }

    async fn send_body(&self, body: String, action: &str) -> Result<()> {
        // A FIFO target requires both IDs. The SDK's retries reuse the deduplication ID, so they deliver one message.
        let group_id = self.target.is_fifo().then(|| FIFO_MESSAGE_GROUP_ID.to_owned());
        let deduplication_id = self.target.is_fifo().then(|| format!("{:x}", fastrand::u128(..)));
        match &self.target {
            NotificationTarget::Topic { arn } => {
                let region = arn.split(':').nth(3);
                let create_client =
                    || async { aws_sdk_sns::Client::new(&self.engine.build_service_config(region).await) };
                let client = self.sns_client.get_or_init(create_client).await;
                let request = client.publish().topic_arn(arn).message(body);
                let request = request.set_message_group_id(group_id).set_message_deduplication_id(deduplication_id);
                request.send().await.map_err(|error| classify_sdk_error(action, error))?;
            }
            NotificationTarget::Queue(url) => {
                let client = self.sqs_client.get_or_init(|| url.create_client(&self.engine)).await;
                let request = client.send_message().queue_url(url.as_str()).message_body(body);
                let request = request.set_message_group_id(group_id).set_message_deduplication_id(deduplication_id);
                request.send().await.map_err(|error| classify_sdk_error(action, error))?;
            }
        }
        Ok(())
    }
}

/// Formats the message body. Long values are truncated, so that it is below the 256 KiB limit of SNS.
fn format_notification(job: &Job, report: &ArchiveReport) -> String {
    #[derive(Serialize)]
    struct Notification {
        version: u32,
        dest: String,
        #[serde(flatten)]
        report: ArchiveReport,
    }
    let mut report = report.clone();
    report.source = truncate_text(&report.source, MAX_NAME_LEN).into_owned();
    report.error = report.error.map(truncate_hint);
    let dest = truncate_text(&job.dest.to_string(), MAX_NAME_LEN).into_owned();
    to_escaped_json(&Notification { version: FORMAT_VERSION, dest, report })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn build_job() -> Job {
        Job::new("s3://b/in/a.zip".parse().unwrap(), "s3://b/out/".parse().unwrap())
    }

    #[test]
    fn notification_keeps_its_released_fields() {
        let mut report = ArchiveReport::new("s3://b/in/a.zip".into(), ArchiveStatus::Expanded);
        report.source_size = Some(410);
        report.format = Some("zip".into());
        report.manifest = Some("s3://b/out/_s3unpack/b/in/a.zip.manifest.jsonl".into());
        report.totals.written = 4;
        report.totals.bytes = 2790;
        let mut expected = json!({
            "version": 1, "status": "expanded", "source": "s3://b/in/a.zip", "dest": "s3://b/out/",
            "manifest": "s3://b/out/_s3unpack/b/in/a.zip.manifest.jsonl", "format": "zip", "source_size": 410,
            "written": 4, "bytes": 2790, "unchanged": 0, "skipped": 0, "failed": 0, "stale": 0, "pruned": 0,
        });
        assert_eq!(serde_json::from_str::<Value>(&format_notification(&build_job(), &report)).unwrap(), expected);

        let report = report.with_error(Error::corrupt("cause").with_hint("next step"));
        expected["status"] = json!("failed");
        expected["error"] = json!({"kind": "corrupt", "message": "cause", "hint": "next step"});
        assert_eq!(serde_json::from_str::<Value>(&format_notification(&build_job(), &report)).unwrap(), expected);
    }

    #[test]
    fn notification_with_long_names_is_below_the_sns_limit() {
        let long_name = "\u{1}".repeat(1 << 20);
        let error = Error::corrupt(&long_name).with_hint(&long_name);
        let report = ArchiveReport::new(long_name, ArchiveStatus::Failed).with_error(error);
        assert!(format_notification(&build_job(), &report).len() < 256 << 10);
    }
}
