//! The results of a job. Text and JSON output are both formatted from these values.

use std::fmt;
use std::ops::AddAssign;

use s3unpack_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// The result for one member or output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A new object was written.
    Created,
    /// An existing object was overwritten.
    Replaced,
    /// The object already existed with the expected content.
    Unchanged,
    /// The member was not written, because a later member has the same name or an earlier member is identical.
    Duplicate,
    /// A link, a device or another entry that yields no object.
    Skipped,
    /// A filter excluded the member.
    Excluded,
    /// A dry run would write the object.
    Planned,
    /// The member could not be stored at DEST.
    Failed,
    /// An earlier run wrote the object, the current run does not produce it, and it was kept.
    Stale,
    /// An earlier run wrote the object, the current run does not produce it, and it was deleted.
    Pruned,
}

/// The result for one member, or for one of the objects made from it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemberReport<'a> {
    /// The archive's URL.
    pub source: &'a str,
    /// The member's path in the archive.
    pub member: &'a str,
    /// The object's key, relative to DEST. Empty if there is no object.
    pub key: &'a str,
    /// The object's size.
    pub size: u64,
    /// The result for the member or object.
    pub outcome: Outcome,
    /// The cause of a failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a Error>,
}

/// The result for one source object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ArchiveStatus {
    /// Every selected member is at DEST, and this run read the archive.
    Expanded,
    /// Every selected member was already at DEST.
    Unchanged,
    /// This shard's members are at DEST, and other shards are unfinished.
    ShardDone,
    /// The object was not expanded, for the reason in [`ArchiveReport::skip_reason`].
    Skipped,
    /// At least one member is not at DEST.
    Failed,
    /// The run stopped at a checkpoint.
    Stopped,
}

/// Why an object under a prefix or from an event was not expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SkipReason {
    /// The content is not an archive.
    NotAnArchive,
    /// The object has 0 bytes.
    Empty,
    /// The name marks an upload in progress, or the object is under `_temporary/`.
    Temporary,
    /// The key is outside the source prefix, or `--source-glob` does not match it.
    NotSelected,
    /// The object is under DEST or the state prefix.
    Output,
    /// The object was replaced after the event.
    Replaced,
    /// The object was deleted after the event or the listing.
    Deleted,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAnArchive => "the object is not an archive",
            Self::Empty => "the object has 0 bytes",
            Self::Temporary => "the key indicates a temporary file or an upload in progress",
            Self::NotSelected => "the key is outside the source prefix or does not match --source-glob",
            Self::Output => "the object is under DEST or the state prefix",
            Self::Replaced => "the object was replaced after the event",
            Self::Deleted => "the object no longer exists",
        })
    }
}

/// Counts of members by outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Totals {
    /// Objects that were created or replaced, or that a dry run would write.
    pub written: u64,
    /// The total size of the `written` objects.
    pub bytes: u64,
    /// Objects that already existed.
    pub unchanged: u64,
    /// Links, devices and duplicates.
    pub skipped: u64,
    /// Members that are not at DEST.
    pub failed: u64,
    /// Outputs of earlier runs that were kept.
    pub stale: u64,
    /// Outputs of earlier runs that were deleted, or that a dry run would delete.
    pub pruned: u64,
}

impl Totals {
    pub(crate) fn count(&mut self, outcome: Outcome, size: u64) {
        match outcome {
            Outcome::Created | Outcome::Replaced | Outcome::Planned => {
                self.written += 1;
                self.bytes = self.bytes.saturating_add(size);
            }
            Outcome::Unchanged => self.unchanged += 1,
            Outcome::Duplicate | Outcome::Skipped => self.skipped += 1,
            Outcome::Failed => self.failed += 1,
            Outcome::Stale => self.stale += 1,
            Outcome::Pruned => self.pruned += 1,
            Outcome::Excluded => {}
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.written += other.written;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.unchanged += other.unchanged;
        self.skipped += other.skipped;
        self.failed += other.failed;
        self.stale += other.stale;
        self.pruned += other.pruned;
    }
}

/// The report for one source object.
#[derive(Clone, Debug, Serialize)]
pub struct ArchiveReport {
    /// The object's URL.
    pub source: String,
    /// The object's size, if known.
    pub source_size: Option<u64>,
    /// The detected format, such as `zip`, `tar.gz` or `gz`.
    pub format: Option<String>,
    /// The result for the source object.
    pub status: ArchiveStatus,
    /// The members, counted over this run and the stopped runs that it continues.
    #[serde(flatten)]
    pub totals: Totals,
    /// The manifest's URL, after a success that has a manifest.
    pub manifest: Option<String>,
    /// The archive-level error, or else the error of the first failed member.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// Set if `status` is [`ArchiveStatus::Skipped`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skip_reason: Option<SkipReason>,
    /// True if `error` was already reported in an [`Event::Member`].
    #[serde(skip)]
    pub is_member_error: bool,
}

impl ArchiveReport {
    /// Creates a report with no members.
    pub fn new(source: String, status: ArchiveStatus) -> Self {
        Self {
            source,
            source_size: None,
            format: None,
            status,
            totals: Totals::default(),
            manifest: None,
            error: None,
            skip_reason: None,
            is_member_error: false,
        }
    }

    /// Sets the status to `Stopped` if `error` is a cancellation, and to `Failed` otherwise.
    pub fn with_error(self, error: Error) -> Self {
        match error.kind() {
            ErrorKind::Stopped => Self { status: ArchiveStatus::Stopped, ..self },
            _ => Self { status: ArchiveStatus::Failed, error: Some(error), ..self },
        }
    }
}

/// A progress event of a job.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event<'a> {
    /// A member is finished.
    Member(MemberReport<'a>),
    /// A condition that the user should review, and that loses no data.
    Warning {
        /// The archive's URL.
        source: &'a str,
        /// The description of the condition.
        message: &'a str,
    },
    /// A dry run found an output or a source that a real run would delete.
    PlannedDeletion {
        /// The archive's URL.
        source: &'a str,
        /// The URL of the object that would be deleted.
        url: &'a str,
    },
    /// A source object is finished.
    Archive(&'a ArchiveReport),
}

/// The report for a job.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// The number of archives whose members are all at DEST.
    pub archives: u64,
    /// The number of source objects that were skipped.
    pub skipped_objects: u64,
    /// The number of archives that failed.
    pub failed_archives: u64,
    /// True if the job stopped at a checkpoint. The same job continues from there.
    pub stopped: bool,
    /// The members of all archives.
    #[serde(flatten)]
    pub totals: Totals,
    /// The first archive that failed.
    #[serde(skip)]
    pub first_failure: Option<ArchiveReport>,
}

impl Report {
    /// Returns whether every selected member is complete at DEST.
    pub fn is_success(&self) -> bool {
        !self.stopped && self.failed_archives == 0
    }

    /// Returns the first failure as an error that names its archive, or the report if no archive failed.
    pub fn into_result(self) -> Result<Self> {
        let Some(ArchiveReport { source, error: Some(error), .. }) = &self.first_failure else { return Ok(self) };
        Err(match self.failed_archives {
            1 => error.clone().with_context(source),
            count => error.clone().with_context(format_args!("{count} archives failed, among them {source}")),
        })
    }

    /// Adds one archive to the counts.
    pub fn add_archive(&mut self, archive: ArchiveReport) {
        self.totals += archive.totals;
        match archive.status {
            ArchiveStatus::Expanded | ArchiveStatus::Unchanged | ArchiveStatus::ShardDone => self.archives += 1,
            ArchiveStatus::Skipped => self.skipped_objects += 1,
            ArchiveStatus::Stopped => self.stopped = true,
            ArchiveStatus::Failed => {
                self.failed_archives += 1;
                self.first_failure.get_or_insert(archive);
            }
        }
    }
}
