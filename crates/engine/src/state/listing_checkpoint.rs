//! Records which listed sources a stopped prefix job has finished, so that its continuation makes no request for them.
//!
//! The record is a set of hashes of key, ETag and modification time, rather than the last finished key. A source that
//! is added or replaced before that key is therefore still expanded, and the order of the listing does not matter.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::Mutex;
use s3unpack_archive::walker::GrowableReservation;
use s3unpack_core::Result;
use s3unpack_store::{ObjectInfo, ObjectRef};

use super::format_v1::{FORMAT_VERSION, ListingRecord};
use super::io::{build_corrupt_state_error, fetch_document, put_if_unchanged, serialize_document};
use crate::memory::GrowingReservation;
use crate::provenance::Fingerprint;

/// The memory for one entry: 8 bytes in a vector that may be half full, and its copies while it is serialized.
const BYTES_PER_ENTRY: u64 = 48;
/// The entries may use the memory budget divided by this value. A continuation checks the unrecorded sources again.
const BUDGET_DIVISOR: u64 = 6;
/// The lowest bit of an entry is set if the source was skipped.
const SKIPPED_BIT: u64 = 1;

/// How an earlier run of the job finished a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SourceOutcome {
    Expanded,
    Skipped,
}

pub(crate) struct ListingCheckpoint {
    object: ObjectRef,
    etag: Option<String>,
    options_fingerprint: Fingerprint,
    /// The entries of the stored record, sorted for binary search.
    loaded_entries: Vec<u64>,
    new_entries: Mutex<(Vec<u64>, GrowingReservation)>,
    max_entry_count: usize,
}

impl ListingCheckpoint {
    /// `scope_fingerprint` covers the sources and DEST, and `options_fingerprint` covers every option that affects the
    /// result for a source. Jobs with the same scope share a record, so a job with different options can detect and
    /// discard it.
    pub fn new(
        state_prefix: &ObjectRef,
        scope_fingerprint: Fingerprint,
        options_fingerprint: Fingerprint,
        memory_budget: u64,
        reservation: GrowingReservation,
    ) -> Self {
        Self {
            object: state_prefix.join(&format!("_listing/{}.listing", String::from(scope_fingerprint))),
            etag: None,
            options_fingerprint,
            loaded_entries: Vec::new(),
            new_entries: Mutex::new((Vec::new(), reservation)),
            max_entry_count: (memory_budget / BUDGET_DIVISOR / BYTES_PER_ENTRY) as usize,
        }
    }

    /// Deletes any record of earlier runs, so that this job and its continuations check every source.
    pub async fn discard_record(&self) -> Result<()> {
        if let Some(info) = self.object.store.head(&self.object.key).await? {
            self.object.store.delete_if_match(&self.object.key, &info.etag).await?;
        }
        Ok(())
    }

    /// Loads the record of earlier runs. The record is discarded if its `options` differ from `options_fingerprint`.
    pub async fn load_entries(&mut self) -> Result<()> {
        let Some((record, info)) = fetch_document::<ListingRecord>(&self.object).await? else { return Ok(()) };
        if record.options != self.options_fingerprint {
            return self.discard_record().await;
        }
        let bytes =
            BASE64_STANDARD.decode(record.finished).map_err(|error| build_corrupt_state_error(&self.object, error))?;
        self.etag = Some(info.etag);
        self.loaded_entries = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        self.loaded_entries.sort_unstable();
        self.new_entries.get_mut().1.grow_to(self.loaded_entries.len() as u64 * BYTES_PER_ENTRY)
    }

    /// Hashes one version of a listed source.
    pub fn compute_entry(key: &str, info: &ObjectInfo) -> u64 {
        let modified =
            info.modified.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default();
        let revision = info.revision.as_deref().unwrap_or_default();
        Fingerprint::from_text(&format!("{key}\0{}\0{}\0{revision}", info.etag, modified.as_nanos())).0 & !SKIPPED_BIT
    }

    pub fn find_finished_source(&self, entry: u64) -> Option<SourceOutcome> {
        let index = self.loaded_entries.binary_search_by_key(&entry, |loaded| loaded & !SKIPPED_BIT).ok()?;
        Some(if self.loaded_entries[index] == entry { SourceOutcome::Expanded } else { SourceOutcome::Skipped })
    }

    /// Records a finished source, if the memory budget allows.
    pub fn add_finished_source(&self, entry: u64, result: SourceOutcome) {
        let (entries, reservation) = &mut *self.new_entries.lock();
        let entry_count = self.loaded_entries.len() + entries.len() + 1;
        if entry_count <= self.max_entry_count && reservation.grow_to(entry_count as u64 * BYTES_PER_ENTRY).is_ok() {
            entries.push(if result == SourceOutcome::Skipped { entry | SKIPPED_BIT } else { entry });
        }
    }

    /// Stores the record. Returns whether new entries were stored, which is false if a concurrent job replaced the
    /// record.
    pub async fn save(&self) -> Result<bool> {
        let new_entries = std::mem::take(&mut self.new_entries.lock().0);
        if new_entries.is_empty() {
            return Ok(false);
        }
        let bytes: Vec<u8> =
            self.loaded_entries.iter().chain(&new_entries).flat_map(|entry| entry.to_le_bytes()).collect();
        let finished = BASE64_STANDARD.encode(bytes);
        let json =
            serialize_document(&ListingRecord { format: FORMAT_VERSION, options: self.options_fingerprint, finished })?;
        Ok(put_if_unchanged(&self.object, &json, self.etag.as_deref()).await?.is_some())
    }

    /// Deletes the record that was loaded, so that the next job checks every source.
    pub async fn delete(&self) -> Result<()> {
        if let Some(etag) = &self.etag {
            self.object.store.delete_if_match(&self.object.key, etag).await?;
        }
        Ok(())
    }
}
