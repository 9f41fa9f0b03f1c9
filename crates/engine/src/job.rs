//! The description of a job, and the handle that observes and stops it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Instant, SystemTime};

use async_trait::async_trait;
use s3unpack_core::{Error, Result};
use s3unpack_store::Location;
use tokio_util::sync::CancellationToken;

use crate::report::{ArchiveReport, Event};

/// One SOURCE to expand into one DEST.
#[derive(Clone, Debug)]
pub struct Job {
    /// An object, a prefix, a file, a directory or a URL.
    pub source: Location,
    /// An S3 prefix or a local directory.
    pub dest: Location,
    /// The version of the source object to read, instead of the current one.
    pub version_id: Option<String>,
    /// If set, outputs are named by each source key's path below this prefix, sources outside it are skipped, and every
    /// source gets a manifest.
    pub source_prefix: Option<SourcePrefix>,
    /// The trigger that started the job.
    pub trigger: Trigger,
    /// The partition of the sources or zip members that this job processes.
    pub shard: Option<Shard>,
    /// The time that `--key-template` uses for a source that has no modification time, such as a URL.
    pub time: SystemTime,
}

impl Job {
    /// Creates the job that `s3unpack expand SOURCE DEST` runs.
    pub fn new(source: Location, dest: Location) -> Self {
        Self {
            source,
            dest,
            version_id: None,
            source_prefix: None,
            trigger: Trigger::Request,
            shard: None,
            time: SystemTime::now(),
        }
    }
}

/// A key prefix that consists of complete path segments: `in` contains `in/a.zip`, and not `internal/a.zip`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourcePrefix(String);

impl SourcePrefix {
    /// Returns the prefix, which is empty or ends in `/`.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the path of `key` below the prefix, or `None` if `key` is outside the prefix.
    pub fn strip_from<'a>(&self, key: &'a str) -> Option<&'a str> {
        key.strip_prefix(&self.0)
    }
}

impl FromStr for SourcePrefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // Such a prefix matches no key, so every event would be skipped.
        if text.contains("://") || text.starts_with('/') {
            let error = Error::usage(format!(
                r#"invalid source prefix {text:?}: expected a key prefix without "://" or a leading "/""#
            ));
            return Err(error.with_hint("omit the bucket and the leading slash, as in incoming/"));
        }
        let separator = if text.is_empty() || text.ends_with('/') { "" } else { "/" };
        Ok(Self(format!("{text}{separator}")))
    }
}

/// The cause of a job, which determines whether missing outputs are restored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Trigger {
    /// A command or a request. Missing outputs are restored. A source that is missing or is not an archive is an error.
    #[default]
    Request,
    /// The continuation of a request that reached its time limit. It does not restore outputs that an earlier run
    /// recorded, because a loader may have consumed them.
    Continuation,
    /// A bucket event, or its continuation. It does not restore recorded outputs either. A source that is deleted,
    /// has changed since the event, or is not an archive is skipped.
    Event {
        /// The ETag in the event, with or without quotes. Without it, the job expands the current version.
        etag: Option<String>,
        /// The version ID in a creation event. If that version is no longer current, it is expanded only if
        /// `--key-template` maps it to different keys than newer versions.
        version_id: Option<String>,
    },
}

impl Trigger {
    /// Returns whether outputs that a manifest or checkpoint lists are written again if they are missing.
    pub fn restores_missing_outputs(&self) -> bool {
        *self == Self::Request
    }

    /// Returns whether this is [`Trigger::Event`].
    pub fn is_event(&self) -> bool {
        matches!(self, Self::Event { .. })
    }
}

/// One of `count` partitions of a prefix's objects, or of one zip's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// An `index` equal to `count` means shard 0, so that numbering from 0 and from 1 both cover every shard.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if count == 0 || index > count {
            return Err(Error::usage(format!("shard index {index} is out of range for {count} shards")));
        }
        Ok(Self { index: index % count, count })
    }

    /// Returns the shard's index, from 0.
    pub fn index(self) -> u32 {
        self.index
    }

    /// Returns the number of shards.
    pub fn count(self) -> u32 {
        self.count
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('/').and_then(|(index, count)| Some((index.parse().ok()?, count.parse().ok()?)));
        let (index, count) =
            numbers.ok_or_else(|| Error::usage(format!("expected a shard as I/N, such as 0/4, got {text:?}")))?;
        Self::new(index, count)
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// Counters that a running job increments.
#[derive(Debug, Default)]
pub struct Progress {
    /// The total size of the sources listed so far.
    pub source_bytes: AtomicU64,
    /// The number of source bytes processed, including those that earlier runs processed.
    pub source_bytes_done: AtomicU64,
    /// The bytes that this run has stored.
    pub bytes_written: AtomicU64,
    /// The members that this run has finished.
    pub members: AtomicU64,
}

/// Sends the notification for an archive.
#[async_trait]
pub trait ArchiveListener: Send + Sync {
    /// Called when an archive of `job` is expanded, unchanged or failed, and before `--delete-source` deletes it. If
    /// that deletion fails, it is called again with the failure.
    ///
    /// Returning an error fails the archive and prevents the source's deletion, so a retry calls this method again.
    async fn on_archive_finished(&self, job: &Job, report: &ArchiveReport) -> Result<()>;
}

type EventObserver = dyn Fn(Event<'_>) + Send + Sync;

/// Observes and stops a job.
#[derive(Clone, Default)]
pub struct Control {
    /// Cancelling this token makes the job save a checkpoint and return within five seconds.
    pub stop: CancellationToken,
    /// The job stops at this time as it does on `stop`, but fails if it has stored no new work.
    pub deadline: Option<Instant>,
    /// The counters that the job updates while it runs.
    pub progress: Arc<Progress>,
    /// Called for each member, warning and archive, from any thread, including the runtime's. A blocked observer
    /// prevents the job from stopping, so it must return promptly after `stop` is cancelled or `deadline` passes.
    pub observer: Option<Arc<EventObserver>>,
    /// Notified of each finished archive. The job awaits the notification.
    pub listener: Option<Arc<dyn ArchiveListener>>,
}

impl Control {
    /// Passes `event` to the observer.
    pub fn emit(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer(event);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn source_prefix_matches_complete_segments() {
        let prefix: SourcePrefix = "in".parse().unwrap();
        assert_eq!(prefix.strip_from("in/a.zip"), Some("a.zip"));
        assert_eq!(prefix.strip_from("internal/a.zip"), None);
        assert_eq!(SourcePrefix::default().strip_from("a.zip"), Some("a.zip"));
    }

    #[test]
    fn source_prefix_that_matches_no_key_is_rejected() {
        assert!("s3://bucket/in/".parse::<SourcePrefix>().is_err());
        assert!("/in/".parse::<SourcePrefix>().is_err());
    }
}
