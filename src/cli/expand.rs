//! `s3unpack expand`.

use std::time::Duration;

use clap::Args;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_engine::{Job, Report, Shard, SourcePrefix, Trigger};
use s3unpack_store::Location;

use super::console::{Console, ConsoleOptions};
use super::shutdown::Shutdown;
use super::status::ExitStatus;
use crate::engine::Engine;
use crate::notification::{NotificationOptions, NotifyingEngine};
use crate::options::Options;

const EXAMPLES: &str = "\
Examples:
  s3unpack expand s3://drop/in/orders.zip s3://lake/orders/
  s3unpack expand s3://drop/in/ s3://lake/raw/ --include '*.csv' --prune
  s3unpack expand s3://drop/in/huge.csv.gz s3://lake/raw/ --time-limit 10m   (exit 75: run it again)
  s3unpack expand orders.tar.gz out --strip-components 1";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct ExpandArgs {
    /// s3://bucket/key, s3://bucket/prefix/, a file, a directory or an http(s):// URL
    source: Location,
    /// An S3 prefix or a local directory
    dest: Location,
    /// Print each member, each archive and the summary as JSON Lines
    #[arg(long)]
    pub json: bool,
    /// Stop at a checkpoint after this duration, such as 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    time_limit: Option<Duration>,
    /// Read this version of the source object
    #[arg(long, value_name = "ID")]
    version_id: Option<String>,
    /// Process shard I of N of a prefix's objects, or of a zip's members (I counts from 0 or from 1)
    #[arg(long, value_name = "I/N")]
    shard: Option<Shard>,
    /// Process shard AWS_BATCH_JOB_ARRAY_INDEX of N
    #[arg(long = "shards", value_name = "N", conflicts_with = "shard")]
    shard_count: Option<u32>,
    /// Process SOURCE as its events would: name outputs by their source's path below this prefix, skip sources outside
    /// it, and do not restore missing outputs
    #[arg(long, value_name = "PREFIX")]
    source_prefix: Option<SourcePrefix>,
    /// With --source-prefix: the ETag in the event. SOURCE is skipped if it has changed
    #[arg(long, requires = "source_prefix")]
    etag: Option<String>,
    /// With --source-prefix: the version ID in the event
    #[arg(long, value_name = "ID", requires = "source_prefix", hide_short_help = true)]
    event_version_id: Option<String>,
    /// Do not restore outputs that an earlier run wrote and that were deleted since
    #[arg(long)]
    no_restore: bool,
    #[command(flatten)]
    notification: NotificationOptions,
    #[command(flatten)]
    options: Options,
}

impl ExpandArgs {
    pub async fn run(self) -> Result<ExitStatus> {
        let job = self.build_job()?;
        let is_dry_run = self.options.write.dry_run;
        let engine = NotifyingEngine::new(Engine::new(self.options)?, &self.notification);
        let shutdown = Shutdown::install(self.time_limit)?;
        let mut console = Console::new(ConsoleOptions {
            is_json: self.json,
            is_dry_run,
            shows_progress: !is_dry_run,
            logs_archives: false,
        });
        console.control.stop = shutdown.stop.clone();
        console.control.deadline = shutdown.deadline;
        let report = match shutdown.run_until_expired(engine.expand(&job, &console.control)).await {
            Err(error) if error.kind() == ErrorKind::Stopped => Report { stopped: true, ..Report::default() },
            result => result?,
        };
        console.print_write_summary(&report)?;
        Ok(ExitStatus::from(&report))
    }

    fn build_job(&self) -> Result<Job> {
        let source = &self.source;
        if self.source_prefix.is_some() && !matches!(source, Location::S3 { .. }) {
            return Err(Error::usage(format!(
                "--source-prefix requires an S3 object or prefix as SOURCE, got {source}"
            )));
        }
        let has_event_fields = self.etag.is_some() || self.event_version_id.is_some();
        let is_s3_object = matches!(source, Location::S3 { key, .. } if !key.is_empty() && !key.ends_with('/'));
        for (option, value) in
            [("--version-id", &self.version_id), ("--etag", &self.etag), ("--event-version-id", &self.event_version_id)]
        {
            if !is_s3_object && let Some(value) = value {
                return Err(Error::usage(format!("{option} {value:?} requires one S3 object as SOURCE, got {source}")));
            }
        }
        let trigger = if self.source_prefix.is_some() && (has_event_fields || !self.no_restore) {
            Trigger::Event { etag: self.etag.clone(), version_id: self.event_version_id.clone() }
        } else if self.no_restore {
            Trigger::Continuation
        } else {
            Trigger::Request
        };
        Ok(Job {
            version_id: self.version_id.clone(),
            source_prefix: self.source_prefix.clone(),
            trigger,
            shard: self.shard_count.map(get_array_job_shard).transpose()?.or(self.shard),
            ..Job::new(source.clone(), self.dest.clone())
        })
    }
}

fn get_array_job_shard(shard_count: u32) -> Result<Shard> {
    let value = std::env::var("AWS_BATCH_JOB_ARRAY_INDEX").unwrap_or_default();
    let Ok(index) = value.parse() else {
        let error = Error::usage(format!("--shards requires an integer in AWS_BATCH_JOB_ARRAY_INDEX, got {value:?}"));
        return Err(error.with_hint("outside an array job, use --shard I/N"));
    };
    Shard::new(index, shard_count)
}

/// Parses `text` as a duration. A number with no unit is in seconds.
fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text))
}
