//! Reads the checkpoint that an earlier or concurrent run has stored.

use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::Result;
use s3unpack_store::{ObjectInfo, ObjectRef};

use super::format_v1::{Checkpoint, CheckpointContent, ManifestRow};
use super::io::{build_corrupt_state_error, fetch_document, fetch_object};
use super::keys::StateKeys;
use super::lease::HEARTBEAT_INTERVAL;

pub(super) const MAX_CONCURRENT_SEGMENTS: usize = 8;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A checkpoint as it was read from the store.
pub(crate) struct LoadedCheckpoint {
    pub(super) document: Checkpoint,
    pub info: ObjectInfo,
    keys: StateKeys,
}

impl LoadedCheckpoint {
    pub async fn load(keys: &StateKeys) -> Result<Option<Self>> {
        let loaded = fetch_document(&keys.get_checkpoint_ref()).await?;
        Ok(loaded.map(|(document, info)| Self { document, info, keys: keys.clone() }))
    }

    pub fn content(&self) -> &CheckpointContent {
        &self.document.content
    }

    /// Returns whether the checkpoint contains a lease, which means that its run is still active or was killed.
    fn has_lease(&self) -> bool {
        self.document.lease.is_some()
    }

    pub fn may_have_unlisted_uploads(&self) -> bool {
        self.has_lease() || self.content().may_have_unlisted_uploads
    }

    pub fn may_have_unlisted_outputs(&self) -> bool {
        self.has_lease() || self.content().may_have_unlisted_outputs
    }

    pub fn may_list_deleted_outputs(&self) -> bool {
        self.content().may_list_deleted_outputs.unwrap_or(self.content().position.is_none())
    }

    /// Returns whether the run may have open uploads, unverified outputs or unlisted outputs.
    pub fn needs_cleanup(&self) -> bool {
        self.may_have_unlisted_uploads()
            || self.may_have_unlisted_outputs()
            || !self.content().uploads.is_empty()
            || !self.content().unverified_job_ids.is_empty()
    }

    /// Returns when the first of the runs that share this checkpoint started, by that run's clock.
    pub fn get_start_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(self.document.start_seconds.min(u32::MAX.into()))
    }

    /// Returns whether a live run holds the lease. `unchanged_duration` is the time since this process last observed a
    /// save.
    pub fn is_leased(&self, unchanged_duration: Duration) -> bool {
        self.document.lease.as_ref().is_some_and(|lease| !lease.is_expired(self.info.modified, unchanged_duration))
    }

    /// Waits until no live run holds the lease. Returns the checkpoint's ETag if it still exists.
    pub async fn wait_until_released(mut self) -> Result<Option<String>> {
        let start_time = Instant::now();
        let mut change_time = start_time;
        while self.is_leased(change_time.elapsed()) {
            tokio::time::sleep((start_time.elapsed() / 4).clamp(MIN_POLL_INTERVAL, HEARTBEAT_INTERVAL / 2)).await;
            let Some(reloaded) = Self::load(&self.keys).await? else { return Ok(None) };
            if reloaded.info.etag != self.info.etag {
                change_time = Instant::now();
            }
            self = reloaded;
        }
        Ok(Some(self.info.etag))
    }

    /// Passes each row to `consume_row`, in order. Returns the number of rows that were in the journal.
    pub async fn read_rows(&self, mut consume_row: impl FnMut(ManifestRow<'_>) -> Result<()> + Send) -> Result<usize> {
        let identity = &self.content().identity;
        let checkpoint_ref = self.keys.get_checkpoint_ref();
        let journal_prefix = self.keys.get_journal_prefix();
        let segment_refs: Vec<_> = self.document.segment_names.iter().map(|name| journal_prefix.join(name)).collect();
        let fetch_segment = |segment: ObjectRef| async move {
            fetch_object(&segment, u64::MAX).await.map(|response| (segment.url(), response))
        };
        let mut segments = stream::iter(segment_refs).map(fetch_segment).buffered(MAX_CONCURRENT_SEGMENTS);
        let mut journal_row_count = 0;
        while let Some((segment_url, segment)) = segments.try_next().await? {
            let (lines, _) = segment.ok_or_else(|| {
                build_corrupt_state_error(&checkpoint_ref, format!("journal segment {segment_url} is missing"))
            })?;
            for row in serde_json::Deserializer::from_slice(&lines).into_iter::<ManifestRow<'_>>() {
                consume_row(row.map_err(|error| build_corrupt_state_error(&checkpoint_ref, error))?.migrate(identity))?;
                journal_row_count += 1;
            }
        }
        for row in &self.document.rows {
            consume_row(row.clone().migrate(identity))?;
        }
        Ok(journal_row_count)
    }

    /// Returns whether the stored checkpoint was deleted, or its ETag differs from `self.info.etag`.
    pub async fn has_changed(&self) -> Result<bool> {
        let checkpoint_ref = self.keys.get_checkpoint_ref();
        Ok(checkpoint_ref.store.head(&checkpoint_ref.key).await?.is_none_or(|info| info.etag != self.info.etag))
    }
}
