//! Writes one run's checkpoint, only by compare-and-swap.
//!
//! The checkpoint contains the lease, the position and the newest rows. Older rows move to a journal of immutable
//! segments, so the cost of a save is proportional to the rows that are new.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{ListFrom, ObjectVersion, Store};

use super::checkpoint::{LoadedCheckpoint, MAX_CONCURRENT_SEGMENTS};
use super::format_v1::{Checkpoint, CheckpointContent, FORMAT_VERSION, Lease};
use super::io::{fetch_object, parse_document, put_if_unchanged, serialize_document, write_json_line};
use super::keys::StateKeys;
use super::member_log::MemberLog;
use crate::provenance::Fingerprint;

/// The maximum number of inline rows. Each heartbeat uploads them again, and this many rows are about 250 kB.
const MAX_INLINE_ROWS: usize = 1500;
/// The maximum total size of the inline rows, which limits rows with long names.
const MAX_INLINE_BYTES: usize = 1 << 20;
const MAX_SEGMENT_LEN: usize = 1 << 20;
const MAX_CONCURRENT_DELETES: usize = 32;

/// The result of a compare-and-swap of the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum SaveOutcome {
    Saved,
    /// Another run has written the checkpoint, and continues the work.
    LeaseLost,
}

pub(crate) struct CheckpointWriter {
    keys: StateKeys,
    owner: Fingerprint,
    /// The stored checkpoint, or the one that is about to be stored.
    document: Checkpoint,
    /// The ETag of the stored checkpoint, or `None` while no checkpoint is stored.
    etag: Option<String>,
    is_lease_held: bool,
    write_count: u64,
    /// The segments that contain the first `journal_row_count` rows of the log. They replace those of `document` at
    /// the next save.
    segment_names: Vec<String>,
    journal_row_count: usize,
    may_have_segments: bool,
}

impl CheckpointWriter {
    /// `start_time` is when the first of the runs that share the checkpoint started.
    pub fn new(keys: &StateKeys, existing: Option<&LoadedCheckpoint>, start_time: SystemTime) -> Self {
        let document = match existing {
            Some(existing) => existing.document.clone(),
            None => Checkpoint {
                format: FORMAT_VERSION,
                content: CheckpointContent::default(),
                lease: None,
                start_seconds: start_time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_secs(),
                segment_names: Vec::new(),
                rows: Vec::new(),
            },
        };
        Self {
            keys: keys.with_store(Store::with_priority),
            owner: Fingerprint(fastrand::u64(..)),
            // A killed run may have written segments that its checkpoint does not name.
            may_have_segments: !document.segment_names.is_empty()
                || existing.is_some_and(LoadedCheckpoint::may_have_unlisted_uploads),
            document,
            etag: existing.map(|existing| existing.info.etag.clone()),
            is_lease_held: false,
            write_count: 0,
            segment_names: Vec::new(),
            journal_row_count: 0,
        }
    }

    /// Records that the log starts with the `row_count` rows of the existing checkpoint's journal.
    pub fn continue_journal(&mut self, row_count: usize) {
        // Rows of the first release were migrated when they were read, so their segments are written again.
        if self.document.content.identity.origin.qualifiers.is_some() {
            self.segment_names = self.document.segment_names.clone();
            self.journal_row_count = row_count;
        }
    }

    pub fn may_have_segments(&self) -> bool {
        self.may_have_segments
    }

    /// Saves a snapshot of `log`. `complete_content` receives the fields that the log provides, and sets the remaining
    /// fields.
    pub async fn save(
        &mut self,
        log: &MemberLog,
        keeps_lease: bool,
        complete_content: impl Fn(CheckpointContent) -> CheckpointContent,
    ) -> Result<SaveOutcome> {
        // Rows are only appended, so the first `row_count` stay consistent with `content` while segments are written.
        let (content, row_count) = log.take_snapshot();
        if !self.fits_inline(log, row_count) {
            // Only the lease owner may write segments, because an owner deletes every segment that its checkpoint does
            // not list.
            if !self.is_lease_held {
                if self.etag.is_none() {
                    self.document.content = complete_content(CheckpointContent::default());
                }
                if self.swap_document(true).await? == SaveOutcome::LeaseLost {
                    return Ok(SaveOutcome::LeaseLost);
                }
            }
            self.write_segments(log, row_count).await?;
        }
        self.document.content = complete_content(content);
        self.document.rows = {
            let rows = log.read_rows();
            (self.journal_row_count..row_count).map(|position| rows.get_row(position).into_owned()).collect()
        };
        self.document.segment_names.clone_from(&self.segment_names);
        // Each failed run writes a new journal, so the segments of earlier journals would accumulate.
        let is_final_after_failure = !keeps_lease && self.document.content.position.is_none();
        if is_final_after_failure
            && self.may_have_segments
            && self.delete_unused_segments().await? == SaveOutcome::LeaseLost
        {
            return Ok(SaveOutcome::LeaseLost);
        }
        self.swap_document(keeps_lease).await
    }

    /// Returns whether the stored checkpoint differs from this run's last save. This HEAD costs less than another save.
    pub async fn has_changed(&self) -> Result<bool> {
        let checkpoint_ref = self.keys.get_checkpoint_ref();
        Ok(checkpoint_ref.store.head(&checkpoint_ref.key).await?.map(|info| info.etag) != self.etag)
    }

    /// Deletes the checkpoint and its journal, unless another run has acquired the lease.
    pub async fn delete(&mut self) -> Result<SaveOutcome> {
        if self.may_have_segments && self.etag.is_some() {
            // Remove the segment names from the checkpoint first, so that it never references a deleted segment, even
            // after a kill.
            self.document.segment_names.clear();
            self.document.rows.clear();
            self.document.content.position = None;
            self.segment_names.clear();
            self.journal_row_count = 0;
            if self.delete_unused_segments().await? == SaveOutcome::LeaseLost {
                return Ok(SaveOutcome::LeaseLost);
            }
        }
        self.is_lease_held = false;
        let Some(etag) = self.etag.clone() else { return Ok(SaveOutcome::Saved) };
        let checkpoint_ref = self.keys.get_checkpoint_ref();
        let version = ObjectVersion { etag: Some(etag), version_id: None };
        let is_deleted = match checkpoint_ref.store.delete(&checkpoint_ref.key, &version).await {
            Err(error) if error.kind() == ErrorKind::Precondition => false,
            result => result?,
        };
        self.etag = None;
        Ok(if is_deleted { SaveOutcome::Saved } else { SaveOutcome::LeaseLost })
    }

    /// Returns whether the rows from the end of the journal to `end_position` are small enough for the checkpoint.
    fn fits_inline(&self, log: &MemberLog, end_position: usize) -> bool {
        let positions = self.journal_row_count..end_position;
        let rows = log.read_rows();
        positions.len() <= MAX_INLINE_ROWS
            && positions.map(|position| rows.get_row(position).estimate_size()).sum::<usize>() <= MAX_INLINE_BYTES
    }

    /// Moves the rows before `end_position` into new segments.
    async fn write_segments(&mut self, log: &MemberLog, end_position: usize) -> Result<()> {
        self.may_have_segments = true;
        let journal_prefix = self.keys.get_journal_prefix();
        while self.journal_row_count < end_position {
            let mut segments = Vec::new();
            let mut position = self.journal_row_count;
            while position < end_position && segments.len() < MAX_CONCURRENT_SEGMENTS {
                let mut lines = Vec::new();
                let rows = log.read_rows();
                while position < end_position && lines.len() < MAX_SEGMENT_LEN {
                    write_json_line(&mut lines, &rows.get_row(position))?;
                    position += 1;
                }
                self.write_count += 1;
                segments.push((format!("{}-{}", String::from(self.owner), self.write_count), Bytes::from(lines)));
            }
            // Each name is unique to this run, so a failed precondition means that a response was lost.
            let write_segment =
                async |(name, lines): &(String, Bytes)| put_if_unchanged(&journal_prefix.join(name), lines, None).await;
            futures_util::future::try_join_all(segments.iter().map(write_segment)).await?;
            self.segment_names.extend(segments.into_iter().map(|(name, _)| name));
            self.journal_row_count = position;
        }
        Ok(())
    }

    async fn swap_document(&mut self, keeps_lease: bool) -> Result<SaveOutcome> {
        self.write_count += 1;
        self.document.lease = keeps_lease.then(|| Lease::new(self.owner, self.write_count));
        let json = serialize_document(&self.document)?;
        let checkpoint_ref = self.keys.get_checkpoint_ref();
        self.is_lease_held = false;
        loop {
            if let Some(etag) = put_if_unchanged(&checkpoint_ref, &json, self.etag.as_deref()).await? {
                self.etag = Some(etag);
                break;
            }
            // The current write, or an earlier write of this run that timed out, may have succeeded without a response.
            let Some((stored_json, info)) = fetch_object(&checkpoint_ref, u64::MAX).await? else {
                return Ok(SaveOutcome::LeaseLost);
            };
            if stored_json == json {
                self.etag = Some(info.etag);
                break;
            }
            let stored_lease = parse_document::<Checkpoint>(&checkpoint_ref, &stored_json)?.lease;
            if stored_lease.is_none_or(|lease| lease.owner != self.owner) || self.etag.as_ref() == Some(&info.etag) {
                return Ok(SaveOutcome::LeaseLost);
            }
            self.etag = Some(info.etag);
        }
        self.is_lease_held = keeps_lease;
        Ok(SaveOutcome::Saved)
    }

    /// Stores the document under the lease, then deletes the segments that are not in `document.segment_names`.
    async fn delete_unused_segments(&mut self) -> Result<SaveOutcome> {
        if self.swap_document(true).await? == SaveOutcome::LeaseLost {
            return Ok(SaveOutcome::LeaseLost);
        }
        let journal_prefix = self.keys.get_journal_prefix();
        let store = &journal_prefix.store;
        let is_used = |key: &str| {
            self.document.segment_names.iter().any(|name| key.strip_prefix(&journal_prefix.key) == Some(name))
        };
        let mut list_from = ListFrom::Start;
        loop {
            let page = store.list(&journal_prefix.key, &list_from, 1000).await?;
            let unused_keys: Vec<_> =
                page.objects.into_iter().map(|(key, _)| key).filter(|key| !is_used(key)).collect();
            let delete_segment =
                |key: String| async move { store.delete(&key, &ObjectVersion::default()).await.map(drop) };
            stream::iter(unused_keys)
                .map(delete_segment)
                .buffer_unordered(MAX_CONCURRENT_DELETES)
                .try_collect::<()>()
                .await?;
            let Some(token) = page.token else { return Ok(SaveOutcome::Saved) };
            list_from = ListFrom::Token(token);
        }
    }
}
