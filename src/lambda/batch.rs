//! Submits long jobs to AWS Batch, where `s3unpack expand` continues from the checkpoint.

use std::any::TypeId;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aws_sdk_batch::types::{ArrayProperties, ContainerOverrides, KeyValuePair};
use clap::{Arg, Args, Command};
use s3unpack_core::{Result, Secret};
use s3unpack_engine::{Job, Progress, Trigger};
use s3unpack_store::Location;
use s3unpack_store::aws::classify_sdk_error;
use tokio::sync::OnceCell;
use tokio::time::sleep;

use crate::engine::Engine;
use crate::environment::add_environment_variables;
use crate::notification::NotificationOptions;
use crate::options::Options;

/// A job's rate is measured over at least this interval, after a warm-up of the same length.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
/// The host-specific options, which a Batch job takes from its job definition instead of inheriting them.
const HOST_OPTIONS: [&str; 5] = ["memory", "password-file", "profile", "source-profile", "dest-profile"];

#[derive(Args)]
pub(super) struct BatchOptions {
    #[arg(long, requires = "batch_job_definition")]
    batch_job_queue: Option<String>,
    #[arg(long, requires = "batch_job_queue")]
    batch_job_definition: Option<String>,
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    batch_max_shards: u32,
}

impl BatchOptions {
    pub fn is_enabled(&self) -> bool {
        self.batch_job_queue.is_some()
    }

    pub fn job_queue(&self) -> Option<&str> {
        self.batch_job_queue.as_deref()
    }
}

pub(super) struct BatchSubmitter {
    engine: Engine,
    options: BatchOptions,
    client: OnceCell<aws_sdk_batch::Client>,
}

impl BatchSubmitter {
    /// Returns `None` if no job queue is configured.
    pub fn new(engine: Engine, options: BatchOptions) -> Option<Self> {
        options.is_enabled().then(|| Self { engine, options, client: OnceCell::new() })
    }

    /// Returns whether `job.source` is in S3. A URL is never submitted: it may contain a secret, and anyone who can
    /// list jobs can read their commands.
    pub fn accepts_job(&self, job: &Job) -> bool {
        matches!(job.source, Location::S3 { .. })
    }

    /// Submits one Batch job, or an array job if `shard_count` exceeds 1. `action` describes the request in an error.
    pub async fn submit_job(&self, job: &Job, shard_count: u32, action: &str) -> Result<()> {
        let shard_count = shard_count.clamp(1, self.options.batch_max_shards);
        let array_properties = (shard_count > 1).then(|| ArrayProperties::builder().size(shard_count as i32).build());
        let overrides = ContainerOverrides::builder()
            .set_command(Some(build_command(job, shard_count)))
            .set_environment(Some(collect_inherited_variables()))
            .build();
        let source = job.source.to_string();
        let create_client = || async { aws_sdk_batch::Client::new(&self.engine.build_service_config(None).await) };
        let request = (self.client.get_or_init(create_client).await.submit_job())
            .job_name(build_job_name(&source))
            .set_job_queue(self.options.batch_job_queue.clone())
            .set_job_definition(self.options.batch_job_definition.clone())
            .set_array_properties(array_properties)
            .container_overrides(overrides);
        let response = Box::pin(request.send()).await.map_err(|error| classify_sdk_error(action, error))?;
        tracing::info!(source, shards = shard_count, job_id = response.job_id(), "submitted to Batch");
        Ok(())
    }
}

/// Returns at `stop_time`, or as soon as the job's rate shows that it will not finish by then.
///
/// The result is the number of invocations that the remaining bytes would need, or `None` if there was no progress.
pub(super) async fn wait_for_predicted_timeout(
    progress: &Progress,
    start_time: Instant,
    stop_time: Instant,
) -> Option<u32> {
    let invocation_duration = stop_time - start_time;
    let interval = SAMPLE_INTERVAL.min(invocation_duration / 4);
    let get_available_time = || stop_time.saturating_duration_since(Instant::now());
    // The warm-up also excludes the bytes that a resumed job counts as done when it starts.
    sleep(interval.min(get_available_time())).await;
    let sample_start_time = Instant::now();
    let sample_start_bytes = progress.source_bytes_done.load(Relaxed);
    loop {
        sleep(interval.min(get_available_time())).await;
        let done_bytes = progress.source_bytes_done.load(Relaxed);
        let remaining_bytes = progress.source_bytes.load(Relaxed).saturating_sub(done_bytes);
        let sampled_bytes = done_bytes.saturating_sub(sample_start_bytes);
        let required_seconds = (sampled_bytes > 0)
            .then(|| sample_start_time.elapsed().as_secs_f64() * remaining_bytes as f64 / sampled_bytes as f64);
        let available_time = get_available_time();
        if available_time.is_zero() || required_seconds.is_some_and(|seconds| seconds > available_time.as_secs_f64()) {
            return required_seconds.map(|seconds| (seconds / invocation_duration.as_secs_f64()).ceil() as u32);
        }
    }
}

/// Builds the container arguments for an `expand` command that writes the same keys as `job`.
fn build_command(job: &Job, shard_count: u32) -> Vec<String> {
    let mut command = vec!["expand".into(), job.source.to_string(), job.dest.to_string()];
    command.extend(job.source_prefix.iter().map(|prefix| format!("--source-prefix={}", prefix.as_str())));
    match &job.trigger {
        Trigger::Event { etag, version_id } => {
            command.extend(etag.iter().map(|etag| format!("--etag={etag}")));
            command.extend(version_id.iter().map(|version_id| format!("--event-version-id={version_id}")));
        }
        Trigger::Request | Trigger::Continuation => command.push("--no-restore".into()),
    }
    command.extend((shard_count > 1).then(|| format!("--shards={shard_count}")));
    command
}

/// Collects the function's option variables, so that the container writes the same outputs. Secrets are omitted.
fn collect_inherited_variables() -> Vec<KeyValuePair> {
    let command = NotificationOptions::augment_args(Options::augment_args(Command::new("expand")));
    let read_variable = |arg: &Arg| {
        let name = arg.get_env()?.to_str()?;
        Some(KeyValuePair::builder().name(name).value(std::env::var(name).ok()?).build())
    };
    add_environment_variables(command)
        .get_arguments()
        .filter(|arg| is_inherited(arg))
        .filter_map(read_variable)
        .collect()
}

fn is_inherited(arg: &Arg) -> bool {
    let is_secret = arg.get_value_parser().type_id() == TypeId::of::<Secret>();
    !is_secret && !HOST_OPTIONS.contains(&arg.get_long().unwrap_or_default())
}

/// Builds a Batch job name from `source`. The name may have at most 128 letters, digits, hyphens and underscores.
fn build_job_name(source: &str) -> String {
    let file_name = source.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let replace_invalid = |character: char| if character.is_ascii_alphanumeric() { character } else { '_' };
    "s3unpack-".chars().chain(file_name.chars().take(100).map(replace_invalid)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_keeps_the_source_prefix_and_the_trigger() {
        let event_trigger = Trigger::Event { etag: Some("e".into()), version_id: Some("v".into()) };
        for (source_prefix, trigger, expected_options) in [
            (Some("in"), event_trigger, "--source-prefix=in/ --etag=e --event-version-id=v"),
            (Some("in"), Trigger::Request, "--source-prefix=in/ --no-restore"),
            (None, Trigger::Continuation, "--no-restore"),
        ] {
            let job = Job {
                source_prefix: source_prefix.map(|prefix| prefix.parse().unwrap()),
                trigger,
                ..Job::new("s3://b/in/a.zip".parse().unwrap(), "s3://b/out/".parse().unwrap())
            };
            assert_eq!(
                build_command(&job, 1).join(" "),
                format!("expand s3://b/in/a.zip s3://b/out/ {expected_options}")
            );
        }
    }
}
