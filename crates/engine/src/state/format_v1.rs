//! Every struct that the engine serializes into a state object. The JSON field names are a released contract.
//!
//! A field that was added after the first release has a default, which is its meaning in a document that lacks it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use s3unpack_archive::walker::{Cursor, SavedResumePoint};
use s3unpack_core::Error;
use s3unpack_store::{Part, Upload};
use serde::{Deserialize, Serialize};

use crate::provenance::{Fingerprint, OutputRank, RunIdentity};
use crate::report::Outcome;

pub(crate) const FORMAT_VERSION: u32 = 1;

/// The [`RowDetail::Kind`] of a member that the sink cannot represent.
pub(crate) const UNSUPPORTED_KIND: &str = "not a table";
/// The [`RowDetail::Kind`] of a member whose path is empty after `--strip-components`.
pub(crate) const STRIPPED_KIND: &str = "stripped";
/// The [`RowDetail::Kind`] of a converted member that has no records.
pub(crate) const EMPTY_TABLE_KIND: &str = "empty";

/// The first line of a manifest or of a shard's report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ManifestHeader {
    pub format: u32,
    pub source: String,
    #[serde(rename = "version")]
    pub source_etag: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
    pub source_size: Option<u64>,
    pub source_format: String,
    pub dest: String,
    /// The options that differ from their defaults.
    pub options: BTreeMap<String, serde_json::Value>,
    pub identity: RunIdentity,
    #[serde(rename = "finished")]
    pub finish_time: String,
    /// The number of objects that this version has at DEST.
    #[serde(rename = "objects")]
    pub object_count: u64,
    /// The total size of those objects.
    #[serde(rename = "bytes")]
    pub byte_count: u64,
    /// The number of lines after the header.
    #[serde(rename = "rows")]
    pub row_count: u64,
    pub warnings: Vec<String>,
}

/// The result for a member, or for one of its outputs. It is one line of a manifest or of a checkpoint's journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ManifestRow<'a> {
    /// The output's key, relative to DEST. Empty if there is no output.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub key: Cow<'a, str>,
    pub member: Cow<'a, str>,
    pub outcome: Outcome,
    pub size: u64,
    #[serde(with = "hex_crc")]
    pub crc32: u32,
    /// The object's ETag. Empty if the row has no object.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub etag: Cow<'a, str>,
    #[serde(rename = "index")]
    pub member_index: u64,
    #[serde(rename = "part", default, skip_serializing_if = "is_default")]
    pub output_index: u64,
    /// For a split file, the key that its member would have without splitting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split_group: Option<Fingerprint>,
    /// Only on a stale row in a checkpoint: the object is from this version, and its member is unfinished.
    #[serde(rename = "unverified", default, skip_serializing_if = "is_default")]
    pub is_unverified: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<RowDetail>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RowDetail {
    /// The kind of a skipped member.
    Kind(String),
    Error(Error),
    /// The member is unfinished, and a later pass reads it.
    #[serde(rename = "again")]
    Deferred(Deferral),
    /// The member is an unfinished hard link to the last member with `path` whose index is less than `before_index`.
    #[serde(rename = "link_to")]
    HardLink {
        path: String,
        #[serde(rename = "before")]
        before_index: u64,
    },
}

/// The state that a pass records for a deferred member.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Deferral {
    /// The pass that deferred the member, or 0 if the member is repeated because an output is missing.
    pub pass: u32,
    /// The member was read to its end, and its checksum was verified.
    #[serde(rename = "is_checked")]
    pub is_verified: bool,
    /// The states of deferred conversions, as the text of a JSON object whose keys are member paths.
    #[serde(rename = "note")]
    pub conversion_states: String,
}

impl<'a> ManifestRow<'a> {
    pub fn new(member_index: u64, member: impl Into<Cow<'a, str>>, outcome: Outcome) -> Self {
        Self {
            key: Cow::default(),
            member: member.into(),
            outcome,
            size: 0,
            crc32: 0,
            etag: Cow::default(),
            member_index,
            output_index: 0,
            split_group: None,
            is_unverified: false,
            detail: None,
        }
    }

    pub fn with_detail(self, detail: RowDetail) -> Self {
        Self { detail: Some(detail), ..self }
    }

    pub fn with_error(self, error: Error) -> Self {
        Self { outcome: Outcome::Failed, ..self.with_detail(RowDetail::Error(error)) }
    }

    pub fn rank(&self) -> OutputRank {
        OutputRank { member_index: self.member_index, output_index: self.output_index }
    }

    pub fn error(&self) -> Option<&Error> {
        match &self.detail {
            Some(RowDetail::Error(error)) => Some(error),
            _ => None,
        }
    }

    /// Returns whether this version's output is stored at the row's key.
    pub fn is_present(&self) -> bool {
        matches!(self.outcome, Outcome::Created | Outcome::Replaced | Outcome::Unchanged)
    }

    /// Returns whether this version's output is stored at the row's key, or is planned there by a dry run.
    pub fn is_current_output(&self) -> bool {
        self.is_present() || (self.outcome == Outcome::Planned && !self.key.is_empty())
    }

    /// Returns whether the row is an object that was written for a member which then failed.
    pub fn is_rejected_output(&self) -> bool {
        self.outcome == Outcome::Failed && self.has_object()
    }

    /// Returns whether the row is `Stale` or `Pruned`: no finished member of this run produced its output.
    pub fn is_earlier_output(&self) -> bool {
        matches!(self.outcome, Outcome::Stale | Outcome::Pruned)
    }

    pub fn is_unfinished(&self) -> bool {
        matches!(self.detail, Some(RowDetail::Deferred(_) | RowDetail::HardLink { .. }))
    }

    pub fn has_object(&self) -> bool {
        !self.etag.is_empty() && self.outcome != Outcome::Pruned
    }

    /// Converts the row into an earlier run's output. Returns `None` if it has no object.
    pub fn into_stale(self) -> Option<Self> {
        self.has_object().then_some(Self { outcome: Outcome::Stale, is_unverified: false, detail: None, ..self })
    }

    pub fn into_owned(self) -> ManifestRow<'static> {
        ManifestRow {
            key: self.key.into_owned().into(),
            member: self.member.into_owned().into(),
            etag: self.etag.into_owned().into(),
            ..self
        }
    }

    /// Returns the approximate number of bytes that an owned copy of the row occupies.
    pub fn estimate_size(&self) -> usize {
        let detail_len = match &self.detail {
            None => 0,
            Some(RowDetail::Kind(text) | RowDetail::HardLink { path: text, .. }) => text.len(),
            Some(RowDetail::Deferred(deferral)) => deferral.conversion_states.len(),
            Some(RowDetail::Error(error)) => error.to_single_line().len(),
        };
        size_of::<Self>() + self.key.len() + self.member.len() + self.etag.len() + detail_len
    }

    /// Migrates a row of a document with this `identity`. The first release recorded neither qualifiers nor split
    /// groups, and named split files `STEM-NNNNN.SUFFIX` with a number of at most `output_index + 1`.
    pub fn migrate(mut self, identity: &RunIdentity) -> Self {
        let file_name = self.member.rsplit('/').next().unwrap_or_default();
        if identity.origin.qualifiers.is_some() || self.key.ends_with(file_name) {
            return self;
        }
        if let Some((stem, remainder)) = self.key.rsplit_once('-') {
            let (number, suffix) = remainder.split_at(remainder.find('.').unwrap_or(remainder.len()));
            if number.len() >= 5 && number.parse::<u64>().is_ok_and(|number| number <= self.output_index + 1) {
                self.split_group = Some(Fingerprint::from_text(&format!("{stem}{suffix}")));
            }
        }
        self
    }
}

/// The checkpoint object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub format: u32,
    #[serde(flatten)]
    pub content: CheckpointContent,
    /// Present while a run is active, and after it was killed.
    pub lease: Option<Lease>,
    /// When the first of the runs that share this checkpoint started, in seconds since the Unix epoch.
    #[serde(rename = "since")]
    pub start_seconds: u64,
    /// The names of the objects that contain the older rows, in order.
    #[serde(rename = "journal")]
    pub segment_names: Vec<String>,
    /// The newest rows.
    pub rows: Vec<ManifestRow<'static>>,
}

/// The part of a checkpoint that describes the run's progress, apart from its rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CheckpointContent {
    pub identity: RunIdentity,
    /// A run may have started multipart uploads that `uploads` does not list.
    #[serde(rename = "may_have_leaked")]
    pub may_have_unlisted_uploads: bool,
    /// `None` after a failure, when only the rows are used.
    pub position: Option<WalkPosition>,
    pub uploads: Vec<Upload>,
    pub warnings: Vec<String>,
    /// The jobs that may have written outputs which are still unverified.
    #[serde(default)]
    pub unverified_job_ids: Vec<Fingerprint>,
    /// The container's only checksum is at its end and has not been verified, so every output is unverified.
    #[serde(default)]
    pub is_container_unverified: bool,
    /// A killed run may have written outputs that the rows do not list.
    #[serde(default)]
    pub may_have_unlisted_outputs: bool,
    /// The prefix, relative to DEST, in which to search for unlisted outputs. `None` if there is only one output.
    #[serde(default)]
    pub output_prefix: Option<String>,
    /// Whether a rollback may have deleted listed outputs. `None` is treated as `true` after a failed run.
    #[serde(default)]
    pub may_list_deleted_outputs: Option<bool>,
    /// The run that holds the lease has started a rollback.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_rolling_back: bool,
}

/// The position from which the next run resumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct WalkPosition {
    #[serde(flatten)]
    pub passes: PassState,
    pub cursor: Option<Cursor>,
    #[serde(rename = "partials")]
    pub partial_uploads: Vec<PartialUpload>,
}

/// The progress of the passes over an archive.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PassState {
    /// The current pass, from 1.
    pub pass: u32,
    /// The archive was read to its end, and its checksum was verified.
    pub is_verified: bool,
    /// Every member was visited, so later passes read only the unfinished members.
    pub is_walked: bool,
    /// The current pass only verifies the checksum, so its cursor does not mean that earlier members are written.
    #[serde(default)]
    pub is_verification_pass: bool,
    /// The store rejected a server-side copy. Retrying the copy would discard the parts that were uploaded after the
    /// rejection.
    #[serde(rename = "is_copy_refused", default)]
    pub is_copy_rejected: bool,
}

/// The unfinished multipart upload of a large member, with its stored parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PartialUpload {
    #[serde(rename = "index")]
    pub member_index: u64,
    pub upload: Upload,
    pub parts: Vec<Part>,
    /// The point from which the decoder of a zip member resumes.
    #[serde(rename = "point")]
    pub resume_point: Option<SavedResumePoint>,
}

impl PartialUpload {
    pub fn sum_part_sizes(&self) -> u64 {
        self.parts.iter().map(|part| part.size).sum()
    }
}

/// Identifies the run that may change a checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lease {
    #[serde(rename = "holder")]
    pub owner: Fingerprint,
    /// Increases with each save, so that each save has a new ETag.
    #[serde(rename = "beat")]
    pub sequence_number: u64,
    /// A hash of the boot ID and PID namespace, which identifies the scope of `process_id`.
    pub machine: Option<Fingerprint>,
    #[serde(rename = "process")]
    pub process_id: u32,
}

/// The sources that a stopped prefix job has finished.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ListingRecord {
    pub format: u32,
    /// A hash of the options with which the sources were finished.
    pub options: Fingerprint,
    /// The base64 of one little-endian 64-bit value for each source.
    pub finished: String,
}

/// The milliseconds that `{time}` uses for the recent versions of one source.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VersionTimestampRecord {
    pub format: u32,
    pub slots: Vec<VersionTimestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct VersionTimestamp {
    /// The version's modification time, in seconds since the Unix epoch.
    pub second: u64,
    /// The version's ETag.
    pub version: Fingerprint,
    pub millisecond: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

mod hex_crc {
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(crc: &u32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{crc:08x}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
        u32::from_str_radix(&String::deserialize(deserializer)?, 16).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Asserts that `actual` has every field of `expected`, with the same value.
    fn assert_contains_fields(actual: &Value, expected: &Value) {
        match expected {
            Value::Object(fields) => fields.iter().for_each(|(name, value)| {
                assert!(actual.get(name).is_some(), "field {name} is missing from {actual}");
                assert_contains_fields(&actual[name], value);
            }),
            _ => assert_eq!(actual, expected),
        }
    }

    #[test]
    fn released_checkpoint_round_trips_with_every_field() {
        let upload = json!({"key": "out/a", "id": "u1"});
        let build_row = |outcome, detail| {
            json!({
                "member": "a", "outcome": outcome, "size": 0, "crc32": "00000000", "index": 1, "detail": detail,
            })
        };
        let released = json!({
            "format": 1,
            "identity": {
                "source": "00000000000000a1",
                "version": "00000000000000b2",
                "options": "00000000000000c3",
                "filters": "00000000000000d4",
            },
            "lease": {"holder": "00000000000000e5", "beat": 2, "machine": "00000000000000f6", "process": 7},
            "since": 1_700_000_000,
            "may_have_leaked": true,
            "position": {
                "pass": 2, "is_verified": true, "is_walked": true, "is_copy_refused": true, "cursor": null,
                "partials": [
                    {"index": 3, "upload": upload, "parts": [{"size": 5, "crc32": 6, "etag": "p"}], "point": null},
                ],
            },
            "uploads": [upload],
            "warnings": ["w"],
            "journal": ["segment-1"],
            "rows": [
                {
                    "key": "k", "member": "a", "outcome": "created", "size": 1, "crc32": "0000abcd", "etag": "e",
                    "index": 0, "part": 2,
                },
                build_row("skipped", json!({"kind": "symlink"})),
                build_row("failed", json!({"error": {"kind": "crowded", "message": "m", "hint": null}})),
                build_row("planned", json!({"again": {"pass": 1, "is_checked": true, "note": "{}"}})),
                build_row("planned", json!({"link_to": {"path": "b", "before": 1}})),
            ],
        });
        let checkpoint: Checkpoint = serde_json::from_str(&released.to_string()).unwrap();
        assert_contains_fields(&json!(checkpoint), &released);
    }

    #[test]
    fn released_split_file_gets_its_split_group() {
        let get_split_group = |member: &'static str, key: &'static str, output_index| {
            let row = ManifestRow { key: key.into(), output_index, ..ManifestRow::new(0, member, Outcome::Created) };
            row.migrate(&RunIdentity::default()).split_group
        };
        assert_eq!(get_split_group("a.csv", "x/a-00002.csv.gz", 1), Some(Fingerprint::from_text("x/a.csv.gz")));
        assert_eq!(get_split_group("a.csv", "x/a-20260.csv", 0), None);
        assert_eq!(get_split_group("a-00001.csv", "x/a-00001.csv", 0), None);
    }
}
