//! The output side of a decoder during one `read` call: the caller's buffer, and the pending resume point request.

use super::decoder::ResumePoint;

/// The state of the caller's request for a resume point.
#[derive(Default)]
pub(super) enum ResumePointRequest {
    #[default]
    Inactive,
    Pending,
    Fulfilled(ResumePoint),
}

/// A buffer that a decoder fills from the start.
pub(super) struct OutputBuffer<'a> {
    buffer: &'a mut [u8],
    filled_len: usize,
    /// The offset of `buffer[0]` in the uncompressed stream.
    start_offset: u64,
    point_request: ResumePointRequest,
}

impl<'a> OutputBuffer<'a> {
    /// Wraps `buffer`, which receives the uncompressed stream from `start_offset` on.
    pub fn new(buffer: &'a mut [u8], start_offset: u64, point_request: ResumePointRequest) -> Self {
        Self { buffer, filled_len: 0, start_offset, point_request }
    }

    /// Returns the bytes that have been written to the buffer.
    pub fn filled(&self) -> &[u8] {
        &self.buffer[..self.filled_len]
    }

    /// Returns the part of the buffer that follows [`filled`](Self::filled).
    pub fn unfilled_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.filled_len..]
    }

    /// Returns the last `history_len` filled bytes, followed by the unfilled part of the buffer.
    pub fn get_unfilled_with_history(&mut self, history_len: usize) -> &mut [u8] {
        &mut self.buffer[self.filled_len - history_len..]
    }

    pub fn is_full(&self) -> bool {
        self.filled_len == self.buffer.len()
    }

    /// Marks the first `len` unfilled bytes as filled.
    pub fn advance(&mut self, len: usize) {
        self.filled_len += len;
    }

    /// Copies as much of `data` as fits, and returns the number of bytes copied.
    pub fn write_bytes(&mut self, data: &[u8]) -> usize {
        let unfilled = self.unfilled_mut();
        let len = data.len().min(unfilled.len());
        unfilled[..len].copy_from_slice(&data[..len]);
        self.advance(len);
        len
    }

    /// Returns the offset of the next byte in the uncompressed stream.
    pub fn offset(&self) -> u64 {
        self.start_offset + self.filled_len as u64
    }

    /// Returns whether the caller has requested a resume point that has not been found yet.
    pub fn is_resume_point_requested(&self) -> bool {
        matches!(self.point_request, ResumePointRequest::Pending)
    }

    /// Records `point` if a request is pending. `point.output` may exceed [`offset`](Self::offset): the caller receives
    /// the point only after it has read that far.
    pub fn record_point(&mut self, point: ResumePoint) {
        if self.is_resume_point_requested() {
            self.point_request = ResumePointRequest::Fulfilled(point);
        }
    }

    /// Records a resume point with an empty state at `input_offset` and the current output offset.
    pub fn record_stateless_point(&mut self, input_offset: u64) {
        self.record_point(ResumePoint { input: input_offset, output: self.offset(), state: Vec::new() });
    }

    pub fn into_point_request(self) -> ResumePointRequest {
        self.point_request
    }
}
