//! Fills upload buffers on a blocking thread, and passes them to the task that stores the output.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use crc32fast::Hasher;
use s3unpack_core::Result;
use s3unpack_store::{CopyOrigin, CopySource, ObjectVersion, UploadLimiter};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::part_sizer::{PartSizer, requires_multipart};
use super::policy::{OutputSpec, PartMessage, WriteOutcome};
use super::publish::{put_object, upload_object};
use crate::memory::{BufferPool, PooledBuffer};
use crate::source::SourceContent;

/// The maximum length of one read, chosen so that the bytes are still in the CPU cache when their CRC-32 is computed.
const MAX_READ_LEN: usize = 512 << 10;

/// The resources that writers share.
#[derive(Clone)]
pub(crate) struct WriteContext {
    pub pool: Arc<BufferPool>,
    pub upload_limiter: Arc<UploadLimiter>,
    pub runtime: Handle,
}

/// The result of an output whose requests may still be in flight.
pub(crate) struct PendingOutput(oneshot::Receiver<Result<WriteOutcome>>);

impl PendingOutput {
    pub async fn wait_for_outcome(self) -> Result<WriteOutcome> {
        self.0.await.unwrap_or(Ok(WriteOutcome::Abandoned))
    }
}

/// Writes one object. Dropping it without [`Self::finish`] abandons the output.
pub(crate) struct ObjectWriter<'a> {
    context: &'a WriteContext,
    /// The output and its result sender, until a multipart upload starts.
    unstarted: Option<(OutputSpec, oneshot::Sender<Result<WriteOutcome>>)>,
    part_sender: Option<UnboundedSender<PartMessage>>,
    sizer: PartSizer<'a>,
    buffer: Option<PooledBuffer>,
    /// The CRC-32 of `buffer`.
    hasher: Hasher,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(context: &'a WriteContext, output: OutputSpec) -> (Self, PendingOutput) {
        let stored_parts = output.resumed_upload.as_ref().map_or(&[][..], |(_, parts)| parts);
        let sizer = PartSizer::new(&context.pool, output.declared.size, output.min_size, stored_parts);
        let is_multipart = output.resumed_upload.is_some() || requires_multipart(output.min_size);
        let (result_sender, result_receiver) = oneshot::channel();
        let unstarted = Some((output, result_sender));
        let mut writer = Self { context, unstarted, part_sender: None, sizer, buffer: None, hasher: Hasher::new() };
        if is_multipart {
            writer.start_upload();
        }
        (writer, PendingOutput(result_receiver))
    }

    /// Declares that the output is the entire content of `source`, whose read position then predicts its size.
    pub fn set_source(&mut self, source: &'a SourceContent) {
        self.sizer.source = Some(source);
        // Starting the upload now overlaps its first round trips with the decoding of the first part.
        if source.info.size.is_some_and(requires_multipart) {
            self.start_upload();
        }
    }

    /// Returns the offset of the next byte. It starts above 0 for a resumed upload.
    pub fn position(&self) -> u64 {
        self.sizer.sent_len() + self.buffer.as_ref().map_or(0, |buffer| buffer.len() as u64)
    }

    /// Reads directly into upload buffers, until `reader` ends or the output needs no more bytes.
    pub fn fill_from(&mut self, reader: &mut dyn Read) -> Result<()> {
        while !self.has_outcome() && self.fill_buffer(|spare| reader.read(spare))? > 0 {}
        Ok(())
    }

    /// Writes the remainder of the output by a server-side copy of `range` from `origin`.
    pub fn copy_from(&mut self, origin: &CopyOrigin, version: &ObjectVersion, range: Range<u64>) {
        self.start_upload();
        while range.start + self.sizer.sent_len() < range.end {
            let start = range.start + self.sizer.sent_len();
            let len = self.sizer.compute_copy_size().min(range.end - start);
            let source = CopySource { origin: origin.clone(), version: version.clone(), range: start..start + len };
            self.send_part(PartMessage::Copy(source), len);
        }
    }

    /// Publishes the object. The result is sent to the writer's [`PendingOutput`].
    pub fn finish(mut self) {
        if let Some((output, result_sender)) = self.unstarted.take() {
            let body = self.buffer.take().map(PooledBuffer::freeze).unwrap_or_default();
            let permit = self.context.upload_limiter.acquire(body.len() as u64);
            let crc32 = self.hasher.finalize();
            self.context.runtime.spawn(async move {
                let result = put_object(&output, body, crc32).await;
                drop(permit);
                let _ = result_sender.send(output.into_result(result));
            });
            return;
        }
        // An upload needs at least one part, which may be empty.
        if self.buffer.as_ref().is_some_and(|buffer| buffer.len() > 0 || self.sizer.sent_len() == 0) {
            self.send_buffer();
        }
        if let Some(part_sender) = &self.part_sender {
            let _ = part_sender.send(PartMessage::End);
        }
    }

    /// Returns whether the upload's task has ended, so that further bytes are discarded.
    fn has_outcome(&self) -> bool {
        self.part_sender.as_ref().is_some_and(UnboundedSender::is_closed)
    }

    fn fill_buffer(&mut self, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> Result<usize> {
        if self.buffer.as_ref().is_some_and(PooledBuffer::is_full) {
            self.send_buffer();
        }
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            None => self.buffer.insert(self.context.pool.acquire_buffer(self.sizer.compute_buffer_size()?)?),
        };
        let spare = buffer.spare_capacity_mut();
        let max_len = spare.len().min(MAX_READ_LEN);
        let read_len = read(&mut spare[..max_len])?;
        self.hasher.update(&spare[..read_len]);
        buffer.advance(read_len);
        Ok(read_len)
    }

    fn start_upload(&mut self) {
        let Some((mut output, result_sender)) = self.unstarted.take() else { return };
        let (part_sender, part_receiver) = unbounded_channel();
        let permit = self.context.upload_limiter.acquire(0);
        self.context.runtime.spawn(async move {
            let result = upload_object(&mut output, part_receiver).await;
            drop(permit);
            let _ = result_sender.send(output.into_result(result));
        });
        self.part_sender = Some(part_sender);
    }

    fn send_buffer(&mut self) {
        self.start_upload();
        if let Some(buffer) = self.buffer.take() {
            let len = buffer.len() as u64;
            let crc32 = std::mem::take(&mut self.hasher).finalize();
            let body = buffer.freeze();
            let permit = self.context.upload_limiter.acquire(len);
            self.send_part(PartMessage::Data { body, crc32, permit }, len);
        }
    }

    fn send_part(&mut self, message: PartMessage, len: u64) {
        self.sizer.add_part(len);
        if let Some(part_sender) = &self.part_sender {
            // The channel is closed if the output already has its outcome.
            let _ = part_sender.send(message);
        }
    }
}

impl Write for ObjectWriter<'_> {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() || self.has_outcome() {
            return Ok(bytes.len());
        }
        Ok(self.fill_buffer(|spare| bytes.read(spare))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
