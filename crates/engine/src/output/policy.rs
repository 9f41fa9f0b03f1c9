//! The interface between the requests that store an output and the rules that decide whether it may be stored.

use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use bytes::Bytes;
use s3unpack_core::Result;
use s3unpack_store::{Attributes, Condition, CopySource, ObjectInfo, ObjectRef, Part, Upload, UploadPermit};

use crate::report::Outcome;

/// The size and CRC-32 of an output, where known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ContentSummary {
    pub size: Option<u64>,
    pub crc32: Option<u32>,
    /// Whether the existing object has the same bytes. Set after [`WriteDecision::RequireComparison`].
    pub is_equal: Option<bool>,
}

impl ContentSummary {
    pub fn new(size: u64, crc32: u32) -> Self {
        Self { size: Some(size), crc32: Some(crc32), is_equal: None }
    }
}

/// The action for an output, given the existing object at its key.
pub(crate) enum WriteDecision {
    Write(Condition),
    /// The existing object represents the output.
    Keep(PublishedObject),
    /// Write nothing now. A later pass writes the output.
    Defer,
    /// Call `decide_write` again with the output's CRC-32.
    RequireChecksum,
    /// Call `decide_write` again after comparing the existing object's bytes with the output's.
    RequireComparison,
}

/// The object that represents an output.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PublishedObject {
    pub outcome: Outcome,
    pub size: u64,
    pub crc32: u32,
    pub etag: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum WriteOutcome {
    Published(PublishedObject),
    /// The output was not stored, and its bytes must be read again.
    Deferred,
    /// The writer was dropped before it finished.
    Abandoned,
}

/// Decides whether one output may be written, and observes its requests.
#[async_trait]
pub(crate) trait WritePolicy: Send + Sync + 'static {
    /// Called before any request. `content.crc32` is `Some` if all bytes are buffered. Returning `Some` finishes the
    /// output with that outcome, without a write.
    async fn wait_for_earlier_writes(&self, _content: ContentSummary) -> Option<WriteOutcome> {
        None
    }

    /// Returns the metadata of `object` if it is known or likely to exist. After `None`, the conditional PUT detects an
    /// existing object.
    async fn head_if_likely_present(&self, _object: &ObjectRef) -> Result<Option<ObjectInfo>> {
        Ok(None)
    }

    async fn decide_write(
        &self,
        object: &ObjectRef,
        existing: Option<ObjectInfo>,
        content: ContentSummary,
    ) -> Result<WriteDecision>;

    /// Called before a multipart upload starts or continues.
    async fn prepare_upload(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the flag that is set if an upload may have started without its ID being received.
    fn unlisted_upload_flag(&self) -> &AtomicBool;

    fn on_upload_created(&self, _upload: &Upload) {}

    /// Called for each stored part, in order.
    fn on_part_stored(&self, _part: &Part) {}

    /// Called after the upload was completed or aborted.
    fn on_upload_closed(&self, _upload: &Upload) {}

    /// Returns whether an unfinished upload stays open, so that the run's cleanup can checkpoint or abort it.
    fn keeps_unfinished_upload(&self) -> bool {
        false
    }

    /// Called once, after the last request. Returns the result that the output's owner receives.
    fn on_finished(&self, result: Result<WriteOutcome>) -> Result<WriteOutcome> {
        result
    }
}

/// An object to write.
pub(crate) struct OutputSpec {
    pub object: ObjectRef,
    pub attributes: Attributes,
    /// The size and CRC-32 that the archive declares.
    pub declared: ContentSummary,
    /// A lower bound on the size, which is usually exact. It is 0 if the size is unknown.
    pub min_size: u64,
    /// The multipart upload of an earlier run to resume, and its stored parts.
    pub resumed_upload: Option<(Upload, Vec<Part>)>,
    pub policy: Box<dyn WritePolicy>,
}

impl OutputSpec {
    /// Passes `result` through the policy, and releases the policy before the output's owner receives the result.
    pub(super) fn into_result(self, result: Result<WriteOutcome>) -> Result<WriteOutcome> {
        self.policy.on_finished(result)
    }
}

/// A message from the writing thread to the task of a multipart upload.
pub(super) enum PartMessage {
    Data {
        body: Bytes,
        crc32: u32,
        permit: UploadPermit,
    },
    Copy(CopySource),
    /// The output is complete. A channel that closes without this message abandons the output.
    End,
}
