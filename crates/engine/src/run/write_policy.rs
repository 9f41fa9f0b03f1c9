//! Applies the ownership rules to one output of a member.
//!
//! Unverified data never replaces an object: such an output is deferred until its checksum has been verified. A
//! provisional output is written only under the lease, so that a later run can find it through the checkpoint and roll
//! it back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use s3unpack_archive::walker::is_member_scoped;
use s3unpack_core::{ErrorKind, Result};
use s3unpack_store::{Condition, ObjectInfo, ObjectRef, Part, Upload};

use super::archive_run::ArchiveRun;
use super::key_queue::{KeyWaitOutcome, KeyWritePermit};
use crate::error::EngineError;
use crate::output::{ContentSummary, PublishedObject, WriteDecision, WriteOutcome, WritePolicy};
use crate::ownership::{Ownership, classify_existing_object};
use crate::provenance::{Provenance, SOURCE_FIELD, decode_metadata_value};
use crate::report::Outcome;
use crate::state::StateKeys;

/// How an output relates to the member of the outermost archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutputKind {
    /// The member's bytes.
    Verbatim,
    /// The member's bytes, copied by the store.
    Copied,
    /// The bytes of a member of an inner archive. It is finished before the outer member's checksum is verified.
    InnerVerbatim,
    /// A conversion of the entire member. It is finished after the member's checksum is verified.
    Converted,
    /// A conversion of a part of the member. It is finished before the member's checksum is verified.
    ConvertedPart,
}

impl OutputKind {
    pub fn is_verbatim(self) -> bool {
        matches!(self, Self::Verbatim | Self::Copied | Self::InnerVerbatim)
    }

    /// Returns whether another run can continue the output's multipart upload.
    pub fn is_resumable(self) -> bool {
        matches!(self, Self::Verbatim | Self::Copied)
    }

    pub fn precedes_member_checksum(self) -> bool {
        matches!(self, Self::InnerVerbatim | Self::ConvertedPart)
    }
}

pub(super) struct MemberWritePolicy {
    pub run: Arc<ArchiveRun>,
    /// The output's key, relative to DEST.
    pub key: String,
    pub kind: OutputKind,
    pub provenance: Provenance,
    pub declared_crc32: Option<u32>,
    pub write_permit: KeyWritePermit,
    /// The object that an earlier run stored for this output, if the job must not restore it after a loader has
    /// consumed it.
    pub recorded_object: Option<PublishedObject>,
    /// The bytes of stored parts, which the job's progress already counts.
    pub counted_bytes: AtomicU64,
}

impl MemberWritePolicy {
    fn get_probed_object(&self) -> Option<&Option<ObjectInfo>> {
        self.run.output_probe.as_ref().filter(|probe| probe.key == self.key).map(|probe| &probe.object)
    }

    /// Returns the existing output of a single stream, which makes further reading unnecessary.
    fn find_finished_single_output(&self) -> Option<PublishedObject> {
        let existing = self.get_probed_object()?.as_ref()?;
        let ownership = classify_existing_object(Provenance::from_object(existing).as_ref(), &self.provenance);
        let is_finished = ownership == Ownership::SameOutput
            && self.run.is_single_member()
            && !self.run.context.job.options.write.delete_source;
        is_finished.then_some(describe_existing_object(existing, Outcome::Unchanged, existing.crc32?))
    }

    async fn decide_creation(&self, content: ContentSummary) -> Result<WriteDecision> {
        if let Some(recorded) = &self.recorded_object {
            match content.crc32 {
                None => return Ok(WriteDecision::RequireChecksum),
                Some(crc32) if crc32 == recorded.crc32 && content.size == Some(recorded.size) => {
                    return Ok(WriteDecision::Keep(recorded.clone()));
                }
                Some(_) => {}
            }
        }
        self.prepare_creation().await?;
        Ok(WriteDecision::Write(Condition::Absent))
    }

    async fn prepare_creation(&self) -> Result<()> {
        let context = &self.run.context;
        if self.provenance.is_provisional || (context.job.options.write.prune && self.run.writes_manifest()) {
            Box::pin(context.checkpointer.acquire_lease()).await?;
        }
        self.run.guard.prepare_creation(context).await
    }

    async fn decide_replacement(&self, existing: ObjectInfo, provenance: Option<&Provenance>) -> Result<WriteDecision> {
        if self.provenance.is_provisional {
            return Ok(WriteDecision::Defer);
        }
        let origin = provenance.map(|provenance| &provenance.origin);
        let origin = origin.filter(|origin| origin.is_same_source(&self.provenance.origin));
        self.run.guard.prepare_replacement(&self.run.context, origin).await?;
        Ok(WriteDecision::Write(Condition::Matches(existing.etag)))
    }

    async fn decide_existing_object_write(
        &self,
        object: &ObjectRef,
        existing: ObjectInfo,
        content: ContentSummary,
    ) -> Result<WriteDecision> {
        let write_options = &self.run.context.job.options.write;
        let provenance = Provenance::from_object(&existing);
        let is_from_this_job = provenance.is_some_and(|provenance| provenance.job_id == self.provenance.job_id);
        if !is_from_this_job {
            self.run.record_existing_object();
        }
        let ownership = match classify_existing_object(provenance.as_ref(), &self.provenance) {
            // A copy of an object keeps its metadata, even if its bytes were changed.
            Ownership::SameOutput if self.kind.is_verbatim() && has_different_content(&existing, content) => {
                Ownership::Foreign
            }
            Ownership::SameOutput if provenance.is_some_and(|provenance| self.must_rewrite_output(&provenance)) => {
                Ownership::Outdated
            }
            Ownership::Foreign if write_options.overwrite && self.is_from_sibling_source(&existing).await? => {
                Ownership::Collision
            }
            ownership => ownership,
        };
        match ownership {
            Ownership::SameOutput => {
                let source_crc32 = content.crc32.or(self.declared_crc32);
                // The source is deleted only if the checksum of its own data matches the object's.
                let crc32 = if write_options.delete_source && self.kind.is_verbatim() {
                    source_crc32
                } else {
                    existing.crc32.or(source_crc32)
                };
                let outcome = if is_from_this_job { Outcome::Created } else { Outcome::Unchanged };
                Ok(crc32.map_or(WriteDecision::RequireChecksum, |crc32| {
                    WriteDecision::Keep(describe_existing_object(&existing, outcome, crc32))
                }))
            }
            Ownership::LaterMember => Ok(WriteDecision::Keep(describe_duplicate(content))),
            Ownership::EarlierMember => {
                self.prepare_creation().await?;
                Ok(WriteDecision::Write(Condition::Matches(existing.etag)))
            }
            Ownership::Outdated => self.decide_replacement(existing, provenance.as_ref()).await,
            Ownership::Foreign | Ownership::Collision => {
                self.decide_foreign_object_write(object, existing, provenance, ownership, content).await
            }
        }
    }

    /// Returns whether this source's output with provenance `existing` must be rewritten before the source is deleted.
    /// That is the case if a run with another `--state` wrote the output, because that run's rollback could delete the
    /// only copy.
    fn must_rewrite_output(&self, existing: &Provenance) -> bool {
        let context = &self.run.context;
        let guard = &self.run.guard;
        let has_current_manifest = guard.loaded_manifest_etag().is_some() && !guard.is_manifest_outdated();
        context.job.options.write.delete_source
            && existing.is_provisional
            && !has_current_manifest
            && !context.checkpointer.get_cleanup_record().unverified_job_ids.contains(&existing.job_id)
    }

    async fn decide_foreign_object_write(
        &self,
        object: &ObjectRef,
        existing: ObjectInfo,
        provenance: Option<Provenance>,
        ownership: Ownership,
        content: ContentSummary,
    ) -> Result<WriteDecision> {
        let run = &self.run;
        let overwrites = ownership == Ownership::Foreign && run.context.job.options.write.overwrite;
        // If member names can repeat, an equal object is also replaced: with its foreign metadata, an earlier member of
        // the same name could overwrite it. A multipart upload (`content.crc32` is `None`) is not compared either,
        // because comparing consumes the buffers that the upload needs.
        let allows_duplicate_names = run.container.get().is_some_and(|container| container.allows_duplicate_names);
        if overwrites && (allows_duplicate_names || run.context.job.options.read.nested > 0 || content.crc32.is_none())
        {
            return self.decide_replacement(existing, provenance.as_ref()).await;
        }
        // Equal CRC-32s do not imply equal bytes: all files of one size that end with their own CRC-32 have the same
        // CRC-32.
        let is_equal = match content.is_equal {
            _ if has_different_content(&existing, content) => false,
            Some(is_equal) => is_equal,
            None if content.size == Some(0) || run.is_known_equal_object(&self.key, &existing.etag) => true,
            None => return Ok(WriteDecision::RequireComparison),
        };
        if is_equal && self.may_be_rolled_back(&existing, provenance.as_ref()).await? {
            // Rewrite the object with this source's provenance, so that the other source's rollback does not delete it.
            let source_url = decode_metadata_value(&existing, SOURCE_FIELD).unwrap_or_default();
            run.record_adopted_object(&self.key, &existing.etag, source_url);
            return self.decide_replacement(existing, provenance.as_ref()).await;
        }
        if is_equal {
            let crc32 = existing.crc32.or(content.crc32).or(self.declared_crc32).unwrap_or(0);
            return Ok(WriteDecision::Keep(describe_existing_object(&existing, Outcome::Unchanged, crc32)));
        }
        if overwrites {
            return self.decide_replacement(existing, provenance.as_ref()).await;
        }
        Err(match ownership {
            Ownership::Collision => EngineError::KeyCollision { key: self.key.clone() },
            _ => {
                EngineError::ForeignObject { url: object.url(), size: existing.size.unwrap_or(0), etag: existing.etag }
            }
        }
        .into())
    }

    /// Returns whether `existing` is a provisional output of another source, whose version has no manifest yet.
    async fn may_be_rolled_back(&self, existing: &ObjectInfo, provenance: Option<&Provenance>) -> Result<bool> {
        let is_other_provisional = |provenance: &&Provenance| {
            provenance.is_provisional && !provenance.origin.is_same_source(&self.provenance.origin)
        };
        let Some(provenance) = provenance.filter(is_other_provisional) else { return Ok(false) };
        let source_url = decode_metadata_value(existing, SOURCE_FIELD).unwrap_or_default();
        let manifest_ref = StateKeys::new(&self.run.context.job.state_prefix, &source_url).get_manifest_ref();
        let manifest_info = manifest_ref.store.head(&manifest_ref.key).await?;
        let manifest_provenance = manifest_info.as_ref().and_then(Provenance::from_object);
        Ok(!manifest_provenance.is_some_and(|manifest| manifest.origin.matches(&provenance.origin)))
    }

    /// Returns whether another existing source under the job's prefix wrote `existing`. With `--overwrite`, the two
    /// sources would otherwise replace each other's output.
    async fn is_from_sibling_source(&self, existing: &ObjectInfo) -> Result<bool> {
        let context = &self.run.context;
        let source_url = decode_metadata_value(existing, SOURCE_FIELD).filter(|url| *url != context.source.url);
        let (Some(prefix), Some(source_url)) = (context.job.sibling_prefix.get(), source_url) else { return Ok(false) };
        match source_url.strip_prefix(&prefix.url()) {
            Some(path) => Ok(prefix.store.head(&prefix.join(path).key).await?.is_some()),
            None => Ok(false),
        }
    }
}

#[async_trait]
impl WritePolicy for MemberWritePolicy {
    async fn wait_for_earlier_writes(&self, content: ContentSummary) -> Option<WriteOutcome> {
        match self.write_permit.wait_for_earlier_writes(content.crc32.is_some()).await {
            KeyWaitOutcome::Write => self.find_finished_single_output().map(WriteOutcome::Published),
            KeyWaitOutcome::Superseded => Some(WriteOutcome::Published(describe_duplicate(content))),
            KeyWaitOutcome::KeyBusy => Some(WriteOutcome::Deferred),
        }
    }

    async fn head_if_likely_present(&self, object: &ObjectRef) -> Result<Option<ObjectInfo>> {
        if let Some(probed_object) = self.get_probed_object() {
            return Ok(probed_object.clone());
        }
        if !self.run.should_head_before_put() && !self.write_permit.has_predecessor() && self.recorded_object.is_none()
        {
            return Ok(None);
        }
        let existing = object.store.head(&object.key).await?;
        if existing.is_none() {
            self.run.record_absent_object();
        }
        Ok(existing)
    }

    async fn decide_write(
        &self,
        object: &ObjectRef,
        existing: Option<ObjectInfo>,
        content: ContentSummary,
    ) -> Result<WriteDecision> {
        match existing {
            None => self.decide_creation(content).await,
            // The future is boxed, because it is large and most keys have no existing object.
            Some(existing) => Box::pin(self.decide_existing_object_write(object, existing, content)).await,
        }
    }

    /// Acquires the lease before an upload starts, so a run that later acquires the lease can treat every existing
    /// upload as abandoned.
    async fn prepare_upload(&self) -> Result<()> {
        self.run.context.uploads.add_multipart_key(&self.key);
        self.run.context.checkpointer.acquire_lease().await
    }

    fn unlisted_upload_flag(&self) -> &AtomicBool {
        &self.run.context.uploads.may_have_unlisted_uploads
    }

    fn on_upload_created(&self, upload: &Upload) {
        let context = &self.run.context;
        context.uploads.add_upload(upload);
        if self.kind.is_resumable() {
            context.log.add_partial_upload(self.provenance.rank.member_index, upload);
        }
        context.checkpointer.request_save();
    }

    fn on_part_stored(&self, part: &Part) {
        let context = &self.run.context;
        self.counted_bytes.fetch_add(part.size, Relaxed);
        context.job.control.progress.bytes_written.fetch_add(part.size, Relaxed);
        if self.kind.is_resumable() {
            context.log.add_part(self.provenance.rank.member_index, part);
            context.mark_progress();
        }
    }

    fn on_upload_closed(&self, upload: &Upload) {
        self.run.context.log.remove_partial_upload(upload);
        self.run.context.uploads.remove_upload(upload);
    }

    fn keeps_unfinished_upload(&self) -> bool {
        self.run.context.cancellation().check().is_err()
    }

    fn on_finished(&self, result: Result<WriteOutcome>) -> Result<WriteOutcome> {
        let context = &self.run.context;
        let is_copy = self.kind == OutputKind::Copied;
        match result {
            Ok(WriteOutcome::Published(object)) if matches!(object.outcome, Outcome::Created | Outcome::Replaced) => {
                context.mark_progress();
                if self.counted_bytes.load(Relaxed) == 0 {
                    context.job.control.progress.bytes_written.fetch_add(object.size, Relaxed);
                }
                Ok(WriteOutcome::Published(object))
            }
            Err(error) if is_copy && matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Denied) => {
                context.log.mark_copy_rejected();
                Ok(WriteOutcome::Deferred)
            }
            Err(error) if !is_member_scoped(&error) => {
                // A write whose response never arrived may still have succeeded.
                context.checkpointer.update_cleanup_record(|record| record.may_have_unlisted_outputs = true);
                context.interrupt.fail_run(match error.kind() {
                    ErrorKind::Precondition if is_copy => self.run.guard.build_replaced_error(),
                    ErrorKind::NotFound if is_copy => self.run.guard.build_deleted_error(),
                    _ => error,
                });
                Ok(WriteOutcome::Abandoned)
            }
            result => result,
        }
    }
}

fn has_different_content(existing: &ObjectInfo, content: ContentSummary) -> bool {
    content.size.is_some_and(|size| Some(size) != existing.size)
        || content.crc32.zip(existing.crc32).is_some_and(|(expected, actual)| expected != actual)
}

fn describe_existing_object(existing: &ObjectInfo, outcome: Outcome, crc32: u32) -> PublishedObject {
    PublishedObject { outcome, size: existing.size.unwrap_or(0), crc32, etag: existing.etag.clone() }
}

fn describe_duplicate(content: ContentSummary) -> PublishedObject {
    let size = content.size.unwrap_or(0);
    PublishedObject { outcome: Outcome::Duplicate, size, crc32: content.crc32.unwrap_or(0), etag: String::new() }
}
