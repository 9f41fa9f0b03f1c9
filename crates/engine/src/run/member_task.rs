//! The task that writes one member of the outermost archive, which may have any number of outputs.
//!
//! [`MemberTask::commit`] consumes the task, waits for its outputs, and adds all of its rows to the log atomically. If
//! a task is dropped without a commit, its member stays open in the log and is read again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use s3unpack_archive::walker::{Member, MemberBody, ResumeHandle, discard_bytes, is_member_scoped};
use s3unpack_core::{Error, Result, split_extension, truncate_text};
use s3unpack_store::Attributes;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use super::archive_run::ArchiveRun;
use super::member_results::MemberResults;
use super::write_policy::{MemberWritePolicy, OutputKind};
use crate::error::EngineError;
use crate::output::{ContentSummary, ObjectWriter, OutputSpec, PendingOutput, PublishedObject};
use crate::provenance::{Fingerprint, OutputRank, Provenance};
use crate::report::Outcome;
use crate::state::{Deferral, LogReservation, ManifestRow, MemberOutcome};

/// The memory for an output's result channel, in addition to the output's row.
const PENDING_OUTPUT_SIZE: u64 = 256;
/// Up to this size, the names of a member in flight are part of the process's fixed overhead.
const MAX_UNCOUNTED_METADATA_SIZE: u64 = 1024;
/// The path of a failed member is truncated to this length.
const MAX_FAILED_PATH_LEN: usize = 2048;

pub(super) fn create_failed_row(member_index: u64, path: &str, error: Error) -> ManifestRow<'static> {
    ManifestRow::new(member_index, truncate_text(path, MAX_FAILED_PATH_LEN).into_owned(), Outcome::Failed)
        .with_error(error)
}

pub(super) struct MemberTask {
    pub run: Arc<ArchiveRun>,
    member_index: u64,
    path: String,
    pass: u32,
    /// The deferral that an earlier pass recorded for the member.
    earlier_deferral: Deferral,
    state: Mutex<TaskState>,
    log_reservation: LogReservation,
    _metadata_permit: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct TaskState {
    results: MemberResults,
    pending_outputs: Vec<(ManifestRow<'static>, PendingOutput)>,
    /// The states of deferred conversions by member path, parsed lazily from `earlier_deferral`.
    conversion_states: Option<BTreeMap<String, Value>>,
}

impl MemberTask {
    /// Opens `member` in the log. For a member with large metadata, blocks until `member_metadata_quota` has capacity.
    pub fn new(run: &Arc<ArchiveRun>, member: &Member, resume_handle: ResumeHandle, pass: u32) -> Result<Self> {
        let context = &run.context;
        let metadata_size = resume_handle.memory_size() + member.path.len() as u64;
        let mut metadata_permit = None;
        if metadata_size > MAX_UNCOUNTED_METADATA_SIZE {
            let permit = context.job.resources.budget.member_metadata_quota.acquire_bytes(metadata_size);
            metadata_permit =
                Some(run.write_context.runtime.block_on(context.cancellation().run_unless_stopped(permit))?);
        }
        Ok(Self {
            run: Arc::clone(run),
            member_index: member.index,
            path: member.path.clone(),
            pass,
            earlier_deferral: context.log.open_member(member.index, resume_handle),
            state: Mutex::default(),
            log_reservation: context.log.create_log_reservation(),
            _metadata_permit: metadata_permit,
        })
    }

    /// Returns whether `member` is the task's outer member, rather than a member of an inner archive.
    pub fn is_outer_member(&self, member: &Member) -> bool {
        member.index == self.member_index && member.lineage.is_none()
    }

    /// Writes the bytes of `member` to `key`.
    pub fn write_verbatim(&self, member: &Member, key: String, body: MemberBody<'_>) -> Result<()> {
        let kind = if self.is_outer_member(member) { OutputKind::Verbatim } else { OutputKind::InnerVerbatim };
        let mut writer = self.create_output(member, key, kind, None);
        if let (OutputKind::Verbatim, true, Ok(content)) = (kind, self.run.is_single_member(), &self.run.opened.content)
        {
            writer.set_source(content);
        }
        // The walk resumed at `body.start_offset`, but the upload that stored the preceding bytes no longer exists.
        let Some(stored_len) = writer.position().checked_sub(body.start_offset) else {
            self.defer_member();
            return Ok(());
        };
        let discarded_len = discard_bytes(body.reader, stored_len)?;
        if discarded_len < stored_len {
            let actual_len = body.start_offset + discarded_len;
            return Err(EngineError::ShorterThanStored { expected_len: writer.position(), actual_len }.into());
        }
        writer.fill_from(body.reader)?;
        writer.finish();
        Ok(())
    }

    /// Writes `range` of the source to `key` by a server-side copy.
    pub fn copy_range(&self, member: &Member, key: String, range: Range<u64>) {
        let copy_origin = self.run.opened.content.as_ref().ok().and_then(|content| content.get_copy_origin());
        let Some((origin, version)) = copy_origin else { return self.defer_member() };
        let mut writer = self.create_output(member, key, OutputKind::Copied, None);
        writer.copy_from(&origin, version, range);
        writer.finish();
    }

    /// Starts an output. Every run must start a member's outputs in the same order, which determines their ranks.
    pub fn create_output(
        &self,
        member: &Member,
        key: String,
        kind: OutputKind,
        split_group: Option<Fingerprint>,
    ) -> ObjectWriter<'_> {
        let run = &self.run;
        let context = &run.context;
        let output_index = self.state.lock().pending_outputs.len() as u64;
        let rank = OutputRank { member_index: self.member_index, output_index };
        let is_member_unverified = kind.precedes_member_checksum() && !self.earlier_deferral.is_verified;
        let provenance = Provenance {
            origin: context.identity.origin,
            member: Fingerprint::from_text(member.identity()),
            rank,
            job_id: context.job.id,
            is_provisional: is_member_unverified || context.log.is_container_unverified(),
            is_entire_source: kind.is_resumable() && run.is_single_member(),
            split_group,
        };
        let mut declared = ContentSummary::default();
        let mut min_size = 0;
        if kind.is_verbatim() {
            declared = ContentSummary { size: member.exact_size(), crc32: member.crc32, is_equal: None };
            min_size = member.size.unwrap_or(0);
        }
        let object = context.cancellable_dest.join(&key);
        let partial_upload = kind.is_resumable().then(|| context.log.find_partial_upload(self.member_index)).flatten();
        let resumed_upload = partial_upload
            .filter(|partial| partial.upload.key == object.key)
            .map(|partial| (partial.upload, partial.parts));
        let metadata = run.build_metadata(Some(&member.path), &provenance);
        let attributes = Attributes { content_type: guess_content_type(&key).into(), metadata, is_state: false };
        let policy = Box::new(MemberWritePolicy {
            run: Arc::clone(run),
            write_permit: run.key_queue.enqueue_output(&key, provenance.member, rank),
            recorded_object: self.find_recorded_object(&key, rank),
            key: key.clone(),
            kind,
            provenance,
            declared_crc32: declared.crc32,
            counted_bytes: AtomicU64::new(0),
        });
        let output = OutputSpec { object, attributes, declared, min_size, resumed_upload, policy };
        let (writer, pending_output) = ObjectWriter::new(&run.write_context, output);
        let row = ManifestRow {
            key: key.into(),
            output_index,
            split_group,
            ..ManifestRow::new(self.member_index, member.path.clone(), Outcome::Planned)
        };
        // The first output is part of the fixed overhead. Split files and the members of inner archives are not.
        if output_index > 0 {
            self.log_reservation.add_bytes(2 * row.estimate_size() as u64 + PENDING_OUTPUT_SIZE);
        }
        self.state.lock().pending_outputs.push((row, pending_output));
        writer
    }

    /// Returns the object that an interrupted run recorded for `key` and `rank`. Returns `None` if the job restores
    /// missing outputs, or if a rollback may have deleted the object.
    fn find_recorded_object(&self, key: &str, rank: OutputRank) -> Option<PublishedObject> {
        let context = &self.run.context;
        if context.job.request.trigger.restores_missing_outputs() {
            return None;
        }
        let recorded = context.log.read_rows().find_unverified_output(rank).filter(|row| row.key == key).map(|row| {
            PublishedObject {
                outcome: Outcome::Unchanged,
                size: row.size,
                crc32: row.crc32,
                etag: row.etag.into_owned(),
            }
        });
        recorded.filter(|_| !context.checkpointer.get_cleanup_record().may_list_deleted_outputs)
    }

    /// Adds the row of a member that has no output.
    pub fn add_row(&self, row: ManifestRow<'_>) {
        self.log_reservation.add_bytes(2 * row.estimate_size() as u64);
        self.state.lock().results.add_row(row.into_owned());
    }

    /// Records the failure of `member`, or returns an error that must end the walk.
    pub fn fail_member(&self, member: &Member, error: Error) -> Result<()> {
        if !is_member_scoped(&error) {
            return Err(error);
        }
        self.add_row(create_failed_row(self.member_index, &member.path, error));
        Ok(())
    }

    /// Records the failure of an inner archive, whose members' paths start with `member_prefix`.
    pub fn fail_inner_archive(&self, archive: &Member, member_prefix: &str, error: Error) -> Result<()> {
        self.state.lock().results.add_failed_archive(member_prefix, &error);
        self.fail_member(archive, error)
    }

    /// Defers the member to a later pass.
    pub fn defer_member(&self) {
        self.state.lock().results.deferral.get_or_insert_with(|| self.earlier_deferral.clone());
    }

    /// Returns the state with which an earlier pass deferred the conversion of the member at `path`.
    pub fn find_conversion_state(&self, path: &str) -> Option<Value> {
        if self.earlier_deferral.conversion_states.is_empty() {
            return None;
        }
        self.parse_conversion_states(&mut self.state.lock()).get(path).cloned()
    }

    /// Defers a completely read member to a later pass, which converts `path` with `conversion_state`.
    pub fn defer_conversion(&self, path: &str, conversion_state: Value) {
        self.log_reservation.add_bytes(8 * (path.len() + conversion_state.to_string().len()) as u64);
        let mut state = self.state.lock();
        self.parse_conversion_states(&mut state).insert(path.into(), conversion_state);
        state.results.deferral.get_or_insert_with(|| self.earlier_deferral.clone()).is_verified = true;
    }

    fn parse_conversion_states<'a>(&self, state: &'a mut TaskState) -> &'a mut BTreeMap<String, Value> {
        let parse_earlier_states =
            || serde_json::from_str(&self.earlier_deferral.conversion_states).unwrap_or_default();
        state.conversion_states.get_or_insert_with(parse_earlier_states)
    }

    /// Spawns [`Self::commit`] on the runtime, so that the calling thread can read the next member.
    pub fn spawn_commit(self, is_read: bool) {
        let run = Arc::clone(&self.run);
        run.member_tasks.spawn_on(self.commit(is_read), &run.write_context.runtime);
    }

    /// Waits for the outputs, and adds the member's outcome to the log. `is_read` is false if the read was interrupted.
    async fn commit(self, is_read: bool) {
        let TaskState { mut results, pending_outputs, conversion_states } = self.state.into_inner();
        for (row, pending_output) in pending_outputs {
            results.add_output(row, pending_output.wait_for_outcome().await, &self.earlier_deferral);
        }
        if let (Some(deferral), Some(states)) = (&mut results.deferral, conversion_states) {
            deferral.conversion_states = serde_json::json!(states).to_string();
        }
        let context = &self.run.context;
        let member_row = ManifestRow::new(self.member_index, self.path, Outcome::Planned);
        let outcome = results.into_outcome(member_row, self.pass, is_read, context.cancellation().check().is_err());
        context.log.commit_member(self.member_index, &outcome);
        match &outcome {
            MemberOutcome::Finished(rows) => {
                context.mark_progress();
                rows.iter().for_each(|row| context.emit_member_event(row));
            }
            MemberOutcome::Deferred(_) => context.mark_progress(),
            MemberOutcome::Interrupted(_) => {}
        }
    }
}

fn guess_content_type(key: &str) -> &'static str {
    match split_extension(key).1.trim_start_matches('.').to_ascii_lowercase().as_str() {
        "jsonl" | "ndjson" => "application/x-ndjson",
        "parquet" => "application/vnd.apache.parquet",
        "zst" => "application/zstd",
        extension => mime_guess::from_ext(extension).first_raw().unwrap_or("application/octet-stream"),
    }
}
