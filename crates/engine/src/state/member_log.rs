//! The progress of one run: the rows of its finished members, the members in progress, and the current pass.
//!
//! One private lock protects all of this state, so another run can resume from any snapshot. A member's rows are added
//! atomically, so a member is either finished or read again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use s3unpack_archive::walker::{Cursor, GrowableReservation, ResumeHandle};
use s3unpack_core::Result;
use s3unpack_store::{Part, Upload};

use super::format_v1::{CheckpointContent, Deferral, ManifestRow, PartialUpload, PassState, WalkPosition};
use super::row_table::RowTable;
use crate::memory::GrowingReservation;

const MAX_WARNINGS: usize = 20;

/// The result of the work on one member of the outermost archive.
#[derive(Debug, PartialEq)]
pub(crate) enum MemberOutcome {
    /// The rows are final. They may include failures.
    Finished(Vec<ManifestRow<'static>>),
    /// A later pass reads the member again. The last row records the deferral, and the preceding rows record the stored
    /// outputs.
    Deferred(Vec<ManifestRow<'static>>),
    /// The run was interrupted, and the next run resumes the member. The rows are the member's stored outputs.
    Interrupted(Vec<ManifestRow<'static>>),
}

/// Counts memory outside the log against the log's reservation, until it is dropped.
pub(crate) struct LogReservation {
    total_bytes: Arc<AtomicU64>,
    added_bytes: AtomicU64,
}

impl LogReservation {
    /// Adds `byte_count` bytes, which the next call of [`MemberLog::reserve_memory`] reserves.
    pub fn add_bytes(&self, byte_count: u64) {
        self.added_bytes.fetch_add(byte_count, Relaxed);
        self.total_bytes.fetch_add(byte_count, Relaxed);
    }
}

impl Drop for LogReservation {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(*self.added_bytes.get_mut(), Relaxed);
    }
}

pub(crate) struct MemberLog {
    state: Mutex<LogState>,
    external_bytes: Arc<AtomicU64>,
}

struct LogState {
    rows: RowTable,
    reservation: GrowingReservation,
    passes: PassState,
    /// The container's only checksum is at its end.
    is_verified_at_end: bool,
    open_members: BTreeMap<u64, OpenMember>,
    partial_uploads: BTreeMap<u64, PartialUpload>,
    /// The cursor at which the current pass started.
    start_cursor: Option<Cursor>,
    /// The last tar member that the walker has processed.
    last_processed_member: Option<ResumeHandle>,
    warnings: Vec<String>,
}

struct OpenMember {
    resume_handle: ResumeHandle,
    stored_len: u64,
}

impl MemberLog {
    pub fn new(reservation: GrowingReservation) -> Self {
        let state = LogState {
            rows: RowTable::default(),
            reservation,
            passes: PassState { pass: 1, ..PassState::default() },
            is_verified_at_end: false,
            open_members: BTreeMap::new(),
            partial_uploads: BTreeMap::new(),
            start_cursor: None,
            last_processed_member: None,
            warnings: Vec::new(),
        };
        Self { state: Mutex::new(state), external_bytes: Arc::default() }
    }

    /// Locks the log and returns its rows. Call no other method of the log while the guard exists.
    pub fn read_rows(&self) -> MappedMutexGuard<'_, RowTable> {
        MutexGuard::map(self.state.lock(), |state| &mut state.rows)
    }

    /// Appends `row`, and reserves memory for it.
    pub fn push_row(&self, row: &ManifestRow<'_>) -> Result<()> {
        self.state.lock().rows.push(row);
        self.reserve_memory()
    }

    pub fn create_log_reservation(&self) -> LogReservation {
        LogReservation { total_bytes: Arc::clone(&self.external_bytes), added_bytes: AtomicU64::new(0) }
    }

    /// Grows the reservation to cover the rows and every [`LogReservation`].
    pub fn reserve_memory(&self) -> Result<()> {
        let state = &mut *self.state.lock();
        state.reservation.grow_to(state.rows.compute_memory_size() + self.external_bytes.load(Relaxed))
    }

    /// Adds `message`, and returns whether it was added. Duplicates and messages beyond `MAX_WARNINGS` are dropped.
    pub fn add_warning(&self, message: &str) -> bool {
        let warnings = &mut self.state.lock().warnings;
        let is_added = warnings.len() < MAX_WARNINGS && !warnings.iter().any(|warning| warning == message);
        if is_added {
            warnings.push(message.into());
        }
        is_added
    }

    pub fn get_warnings(&self) -> Vec<String> {
        self.state.lock().warnings.clone()
    }

    /// Continues from the position of a checkpoint.
    pub fn restore_position(&self, content: &CheckpointContent) {
        let mut state = self.state.lock();
        state.is_verified_at_end = content.is_container_unverified;
        if let Some(position) = content.position.clone() {
            state.passes = position.passes;
            state.start_cursor = position.cursor;
            state.partial_uploads =
                position.partial_uploads.into_iter().map(|partial| (partial.member_index, partial)).collect();
        }
    }

    pub fn get_pass_state(&self) -> PassState {
        self.state.lock().passes
    }

    pub fn get_start_cursor(&self) -> Option<Cursor> {
        self.state.lock().start_cursor.clone()
    }

    /// Returns the index of the member at which the current pass resumed.
    pub fn get_start_index(&self) -> Option<u64> {
        self.state.lock().start_cursor.as_ref().map(|cursor| cursor.index)
    }

    pub fn set_verified_at_end(&self, is_verified_at_end: bool) {
        self.state.lock().is_verified_at_end = is_verified_at_end;
    }

    /// Records that an earlier run has verified this version's checksum.
    pub fn mark_verified(&self) {
        self.state.lock().passes.is_verified = true;
    }

    /// Makes the current pass only verify the checksum, until it is finished.
    pub fn start_verification_pass(&self) {
        self.state.lock().passes.is_verification_pass = true;
    }

    pub fn mark_copy_rejected(&self) {
        self.state.lock().passes.is_copy_rejected = true;
    }

    /// Returns whether the container's only checksum is at its end and has not been verified yet.
    pub fn is_container_unverified(&self) -> bool {
        self.state.lock().is_container_unverified()
    }

    /// Ends a pass that has reached its last required member. The next pass starts from the first member.
    pub fn finish_pass(&self) {
        let mut state = self.state.lock();
        state.start_cursor = None;
        state.last_processed_member = None;
        state.passes.pass += 1;
        state.passes.is_verified = true;
        state.passes.is_walked |= !state.passes.is_verification_pass;
        state.passes.is_verification_pass = false;
    }

    /// Removes the members that are unfinished only because an output is missing. Returns whether there were any.
    pub fn remove_members_with_missing_outputs(&self) -> bool {
        self.state.lock().rows.remove_members_with_missing_outputs()
    }

    pub fn mark_member_processed(&self, resume_handle: ResumeHandle) {
        self.state.lock().last_processed_member = Some(resume_handle);
    }

    /// Marks `member_index` as open, so that the checkpoint's cursor does not advance past it. Returns the member's
    /// deferral from an earlier pass, or the default.
    pub fn open_member(&self, member_index: u64, resume_handle: ResumeHandle) -> Deferral {
        let mut state = self.state.lock();
        let stored_len = state.partial_uploads.get(&member_index).map_or(0, PartialUpload::sum_part_sizes);
        state.open_members.insert(member_index, OpenMember { resume_handle, stored_len });
        state.rows.find_deferral(member_index).cloned().unwrap_or_default()
    }

    /// Adds a member's rows. An interrupted member stays open, so that the next run resumes within that member.
    pub fn commit_member(&self, member_index: u64, outcome: &MemberOutcome) {
        let mut state = self.state.lock();
        let (MemberOutcome::Finished(rows) | MemberOutcome::Deferred(rows) | MemberOutcome::Interrupted(rows)) =
            outcome;
        for row in rows {
            state.rows.push(row);
        }
        if !matches!(outcome, MemberOutcome::Interrupted(_)) {
            state.open_members.remove(&member_index);
            state.partial_uploads.remove(&member_index);
        }
    }

    pub fn count_open_members(&self) -> usize {
        self.state.lock().open_members.len()
    }

    pub fn find_partial_upload(&self, member_index: u64) -> Option<PartialUpload> {
        self.state.lock().partial_uploads.get(&member_index).cloned()
    }

    /// Records that `upload` stores the member's bytes unchanged, so that another run can continue it.
    pub fn add_partial_upload(&self, member_index: u64, upload: &Upload) {
        let partial = PartialUpload { member_index, upload: upload.clone(), parts: Vec::new(), resume_point: None };
        self.state.lock().partial_uploads.insert(member_index, partial);
    }

    /// Records the next part, in order, of a member's partial upload.
    pub fn add_part(&self, member_index: u64, part: &Part) {
        let state = &mut *self.state.lock();
        if let Some(partial) = state.partial_uploads.get_mut(&member_index)
            && let Some(open_member) = state.open_members.get_mut(&member_index)
        {
            partial.parts.push(part.clone());
            open_member.stored_len += part.size;
        }
    }

    pub fn remove_partial_upload(&self, upload: &Upload) {
        self.state.lock().partial_uploads.retain(|_, partial| partial.upload != *upload);
    }

    pub fn is_upload_resumable(&self, upload: &Upload) -> bool {
        self.state.lock().partial_uploads.values().any(|partial| partial.upload == *upload)
    }

    /// Returns the checkpoint fields that the log provides, and the log's row count at the time of the snapshot.
    pub(super) fn take_snapshot(&self) -> (CheckpointContent, usize) {
        let state = self.state.lock();
        let add_resume_point = |partial: &PartialUpload| match state.open_members.get(&partial.member_index) {
            Some(member) => PartialUpload {
                resume_point: member.resume_handle.get_member_point(member.stored_len),
                ..partial.clone()
            },
            None => partial.clone(),
        };
        let position = WalkPosition {
            passes: state.passes,
            cursor: state.compute_cursor(),
            partial_uploads: state.partial_uploads.values().map(add_resume_point).collect(),
        };
        let content = CheckpointContent {
            position: Some(position),
            warnings: state.warnings.clone(),
            is_container_unverified: state.is_container_unverified(),
            ..CheckpointContent::default()
        };
        (content, state.rows.len())
    }
}

impl LogState {
    fn is_container_unverified(&self) -> bool {
        self.is_verified_at_end && !self.passes.is_verified
    }

    /// Returns the earliest position in a tar or a single stream that an unfinished member still needs.
    fn compute_cursor(&self) -> Option<Cursor> {
        let stream_members = self.open_members.values().filter(|member| member.resume_handle.stream_index().is_some());
        let earliest_member =
            stream_members.min_by_key(|member| (member.resume_handle.stream_index(), member.stored_len));
        match (earliest_member, &self.last_processed_member) {
            (Some(member), _) => member.resume_handle.get_cursor(member.stored_len),
            (None, Some(processed_member)) => processed_member.get_cursor(u64::MAX),
            (None, None) => self.start_cursor.clone(),
        }
    }
}
