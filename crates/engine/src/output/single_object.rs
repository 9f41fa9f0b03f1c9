//! Writes an object that belongs to no member, such as a manifest or a query result, and waits for the result.

use std::io::Write;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Attributes, ObjectInfo, ObjectRef};

use super::policy::{ContentSummary, OutputSpec, PublishedObject, WriteDecision, WriteOutcome, WritePolicy};
use super::writer::{ObjectWriter, WriteContext};
use crate::blocking::run_blocking;

/// Atomically writes what `fill` produces on a blocking thread. If `fill` fails, the object is unchanged.
/// `decide_write` receives the object that exists at the key, if any.
pub(crate) async fn write_single_object<F: Future<Output = Result<WriteDecision>> + Send>(
    context: WriteContext,
    object: ObjectRef,
    attributes: Attributes,
    decide_write: impl Fn(Option<ObjectInfo>) -> F + Send + Sync + 'static,
    fill: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
) -> Result<PublishedObject> {
    let url = object.url();
    let policy = Box::new(SingleObjectPolicy { decide_write, unlisted_upload_flag: AtomicBool::new(false) });
    let declared = ContentSummary::default();
    let output = OutputSpec { object, attributes, declared, min_size: 0, resumed_upload: None, policy };
    let (fill_result, pending_output) = run_blocking(move || {
        let (mut writer, pending_output) = ObjectWriter::new(&context, output);
        Ok((fill(&mut writer).map(|()| writer.finish()), pending_output))
    })
    .await?;
    // Wait before checking `fill_result`, so that an abandoned upload is aborted before the caller exits.
    let outcome = pending_output.wait_for_outcome().await;
    match fill_result.and(outcome)? {
        WriteOutcome::Published(published) => Ok(published),
        _ => Err(Error::new(ErrorKind::UploadLost, format!("the multipart upload of {url} no longer exists"))),
    }
}

struct SingleObjectPolicy<D> {
    decide_write: D,
    unlisted_upload_flag: AtomicBool,
}

#[async_trait]
impl<D, F> WritePolicy for SingleObjectPolicy<D>
where
    D: Fn(Option<ObjectInfo>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<WriteDecision>> + Send,
{
    async fn decide_write(
        &self,
        _: &ObjectRef,
        existing: Option<ObjectInfo>,
        _: ContentSummary,
    ) -> Result<WriteDecision> {
        (self.decide_write)(existing).await
    }

    fn unlisted_upload_flag(&self) -> &AtomicBool {
        &self.unlisted_upload_flag
    }
}
