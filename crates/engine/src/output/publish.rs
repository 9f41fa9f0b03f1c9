//! The requests that store one output. Each write is conditional on the object that the policy examined.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Condition, ObjectInfo, Part, PartPosition, Upload};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;

use super::compare::{combine_parts, compare_range, summarize_parts};
use super::policy::{ContentSummary, OutputSpec, PartMessage, PublishedObject, WriteDecision, WriteOutcome};
use crate::blocking::convert_join_error;
use crate::error::EngineError;
use crate::report::Outcome;

/// Each failed precondition means that another writer succeeded, so this limit is reached only under contention.
const MAX_WRITE_ATTEMPTS: usize = 64;
/// Bounds the tasks of a server-side copy. Parts with a body are bounded by the memory budget.
const MAX_PARTS_IN_FLIGHT: usize = 256;

/// Stores `body` with one PUT.
pub(super) async fn put_object(output: &OutputSpec, body: Bytes, crc32: u32) -> Result<WriteOutcome> {
    let OutputSpec { object, attributes, policy, .. } = output;
    let size = body.len() as u64;
    let content = ContentSummary::new(size, crc32);
    if let Some(outcome) = policy.wait_for_earlier_writes(content).await {
        return Ok(outcome);
    }
    let mut existing = policy.head_if_likely_present(object).await?;
    let mut attempted_outcome = Outcome::Created;
    let mut is_equal = None;
    for _ in 0..MAX_WRITE_ATTEMPTS {
        let content = ContentSummary { is_equal: is_equal.take(), ..content };
        let condition = match (policy.decide_write(object, existing.clone(), content).await?, &existing) {
            (WriteDecision::Write(condition), _) => condition,
            (WriteDecision::Keep(kept), _) => return Ok(resolve_write_outcome(kept, attempted_outcome)),
            (WriteDecision::RequireComparison, Some(compared)) => {
                let is_match =
                    compare_range(object, compared, 0, &body).await?.unwrap_or(compared.crc32 == Some(crc32));
                // A comparison also fails if the object was deleted or replaced after its HEAD.
                let current = if is_match { Some(compared.clone()) } else { object.store.head(&object.key).await? };
                is_equal = current.as_ref().is_some_and(|current| current.etag == compared.etag).then_some(is_match);
                existing = current;
                continue;
            }
            _ => return Ok(WriteOutcome::Deferred),
        };
        attempted_outcome = get_write_outcome(&condition);
        match object.store.put(&object.key, body.clone(), crc32, attributes, &condition).await {
            Ok(etag) => {
                return Ok(WriteOutcome::Published(PublishedObject { outcome: attempted_outcome, size, crc32, etag }));
            }
            Err(error) if error.kind() == ErrorKind::Precondition => existing = object.store.head(&object.key).await?,
            Err(error) => return Err(error),
        }
    }
    Err(build_contention_error(output))
}

/// Stores the parts in `messages` as a multipart upload, and aborts the upload unless it completes or is kept.
pub(super) async fn upload_object(
    output: &mut OutputSpec,
    mut messages: UnboundedReceiver<PartMessage>,
) -> Result<WriteOutcome> {
    let (open_upload, parts) = output.resumed_upload.take().unzip();
    let mut upload = MultipartUpload { output, open_upload, parts: parts.unwrap_or_default() };
    let result = upload.store_parts(&mut messages).await;
    drop(messages);
    // If the abort fails, the upload stays registered, and the abort error is dropped so that `result` is reported.
    if let Some(open_upload) = upload.open_upload.filter(|_| !output.policy.keeps_unfinished_upload())
        && output.object.store.abort_upload(&open_upload).await.is_ok()
    {
        output.policy.on_upload_closed(&open_upload);
    }
    match result {
        Err(error) if error.kind() == ErrorKind::UploadLost => Ok(WriteOutcome::Deferred),
        result => result,
    }
}

struct MultipartUpload<'a> {
    output: &'a OutputSpec,
    /// The upload that is neither completed nor aborted.
    open_upload: Option<Upload>,
    /// The stored parts, numbered from 1 without a gap.
    parts: Vec<Part>,
}

impl MultipartUpload<'_> {
    async fn store_parts(&mut self, messages: &mut UnboundedReceiver<PartMessage>) -> Result<WriteOutcome> {
        let OutputSpec { object, attributes, policy, declared, .. } = self.output;
        if let Some(outcome) = policy.wait_for_earlier_writes(ContentSummary::default()).await {
            return Ok(outcome);
        }
        // The store evaluates the condition only when the upload completes, so a HEAD detects a conflict first.
        let (prepared, existing) = tokio::join!(policy.prepare_upload(), object.store.head(&object.key));
        let existing = prepared.and(existing)?;
        let content = ContentSummary { crc32: None, ..*declared };
        let condition = match policy.decide_write(object, existing.clone(), content).await? {
            WriteDecision::Write(condition) => condition,
            WriteDecision::Keep(kept) => {
                return Ok(WriteOutcome::Published(PublishedObject {
                    crc32: declared.crc32.unwrap_or(kept.crc32),
                    ..kept
                }));
            }
            WriteDecision::RequireChecksum => return self.decide_without_upload(existing, None, messages).await,
            // The bytes of a resumed upload's first parts are not available for a comparison.
            WriteDecision::RequireComparison if self.parts.is_empty() => {
                return self.decide_without_upload(existing.clone(), existing.as_ref(), messages).await;
            }
            WriteDecision::RequireComparison | WriteDecision::Defer => return Ok(WriteOutcome::Deferred),
        };
        let upload = match self.open_upload.clone() {
            Some(upload) => upload,
            None => {
                let upload = object.store.create_upload(&object.key, attributes, policy.unlisted_upload_flag()).await?;
                policy.on_upload_created(&upload);
                self.open_upload.insert(upload).clone()
            }
        };
        if !self.send_parts(&upload, messages).await? {
            return Ok(WriteOutcome::Abandoned);
        }
        self.complete_upload(&upload, condition).await
    }

    /// Consumes `messages` to compute the checksum or comparison that the policy requires. Returns `Deferred` if the
    /// output must then be written, because its bytes must be read again.
    async fn decide_without_upload(
        &mut self,
        existing: Option<ObjectInfo>,
        compared_object: Option<&ObjectInfo>,
        messages: &mut UnboundedReceiver<PartMessage>,
    ) -> Result<WriteOutcome> {
        let OutputSpec { object, policy, .. } = self.output;
        let Some(content) = summarize_parts(object, compared_object, std::mem::take(&mut self.parts), messages).await?
        else {
            return Ok(WriteOutcome::Abandoned);
        };
        Ok(match policy.decide_write(object, existing, content).await? {
            WriteDecision::Keep(kept) => WriteOutcome::Published(kept),
            _ => WriteOutcome::Deferred,
        })
    }

    /// Uploads the parts in `messages`, and returns whether the writer finished the output. Parts in flight are always
    /// awaited: after a stop the checkpoint records them, and after a failure they could otherwise be stored after the
    /// abort.
    async fn send_parts(&mut self, upload: &Upload, messages: &mut UnboundedReceiver<PartMessage>) -> Result<bool> {
        let upload = Arc::new(upload.clone());
        let mut next_slot = PartPosition { number: self.parts.len() as u32 + 1, offset: combine_parts(&self.parts).0 };
        let mut requests = JoinSet::new();
        let mut out_of_order_parts = BTreeMap::new();
        let mut result: Option<Result<bool>> = None;
        loop {
            tokio::select! {
                message = messages.recv(), if result.is_none() && requests.len() < MAX_PARTS_IN_FLIGHT => {
                    let store = self.output.object.store.clone();
                    let upload = Arc::clone(&upload);
                    let slot = next_slot;
                    next_slot.number += 1;
                    match message {
                        Some(PartMessage::Data { body, crc32, permit }) => {
                            next_slot.offset += body.len() as u64;
                            requests.spawn(async move {
                                let _permit = permit;
                                Ok((slot.number, store.put_part(&upload, slot, body, crc32).await?))
                            });
                        }
                        Some(PartMessage::Copy(source)) => {
                            next_slot.offset += source.range.end - source.range.start;
                            requests.spawn(async move {
                                Ok((slot.number, store.copy_part(&upload, slot, &source).await?))
                            });
                        }
                        Some(PartMessage::End) => result = Some(Ok(true)),
                        None => result = Some(Ok(false)),
                    }
                }
                Some(response) = requests.join_next() => match response.map_err(convert_join_error).flatten() {
                    Ok((number, part)) => {
                        out_of_order_parts.insert(number, part);
                        while let Some(part) = out_of_order_parts.remove(&(self.parts.len() as u32 + 1)) {
                            self.output.policy.on_part_stored(&part);
                            self.parts.push(part);
                        }
                    }
                    Err(error) => {
                        messages.close();
                        while messages.try_recv().is_ok() {}
                        result = result.filter(Result::is_err).or(Some(Err(error)));
                    }
                },
                else => return result.unwrap_or(Ok(false)),
            }
        }
    }

    async fn complete_upload(&mut self, upload: &Upload, mut condition: Condition) -> Result<WriteOutcome> {
        let OutputSpec { object, policy, declared, .. } = self.output;
        let (size, crc32) = combine_parts(&self.parts);
        // This is the only check of copied parts, whose CRC-32s the store has computed.
        if let Some(expected) = declared.crc32.filter(|expected| *expected != crc32) {
            return Err(EngineError::ChecksumMismatch { expected, actual: crc32 }.into());
        }
        for _ in 0..MAX_WRITE_ATTEMPTS {
            let outcome = get_write_outcome(&condition);
            let error_kind = match object.store.complete_upload(upload, &self.parts, crc32, &condition).await {
                Ok(etag) => {
                    policy.on_upload_closed(upload);
                    self.open_upload = None;
                    return Ok(WriteOutcome::Published(PublishedObject { outcome, size, crc32, etag }));
                }
                Err(error) if matches!(error.kind(), ErrorKind::Precondition | ErrorKind::UploadLost) => error.kind(),
                Err(error) => return Err(error),
            };
            // If the response to an earlier completion request was lost, the existing object is this upload's result.
            let existing = object.store.head(&object.key).await?;
            match policy.decide_write(object, existing, ContentSummary::new(size, crc32)).await? {
                WriteDecision::Keep(kept) => return Ok(resolve_write_outcome(kept, outcome)),
                WriteDecision::Write(new_condition) if error_kind == ErrorKind::Precondition => {
                    condition = new_condition
                }
                _ => return Ok(WriteOutcome::Deferred),
            }
        }
        Err(build_contention_error(self.output))
    }
}

fn get_write_outcome(condition: &Condition) -> Outcome {
    if *condition == Condition::Absent { Outcome::Created } else { Outcome::Replaced }
}

/// Replaces a `Created` outcome in `kept` with `attempted_outcome`. The policy reports every object of its job as
/// `Created`, because it cannot determine whether the write replaced an object.
fn resolve_write_outcome(kept: PublishedObject, attempted_outcome: Outcome) -> WriteOutcome {
    let outcome = if kept.outcome == Outcome::Created { attempted_outcome } else { kept.outcome };
    WriteOutcome::Published(PublishedObject { outcome, ..kept })
}

fn build_contention_error(output: &OutputSpec) -> Error {
    EngineError::ContendedKey { url: output.object.url(), attempt_count: MAX_WRITE_ATTEMPTS }.into()
}
