//! Serializes and parses the state of a deflate resume point. The parent module documents the stored layout.

use crate::codec::decoder::ResumePoint;

/// The maximum match distance.
pub(super) const WINDOW_LEN: usize = 32 << 10;
const STATE_VERSION: u8 = 1;

/// A verified resume point, a few bytes after the decoder's current position.
pub(in crate::codec) struct DeflateResumePoint {
    pub(super) input_offset: u64,
    /// The [`WINDOW_LEN`] bytes of output that precede the point.
    pub(super) window: Vec<u8>,
    /// The number of bytes at the end of `window` that the decoder has not produced yet.
    pub(super) pending_output_len: usize,
    pub(super) preamble: Vec<u8>,
    /// The bit offset in `preamble` at which the current block's header starts.
    pub(super) header_bit_offset: u8,
}

impl DeflateResumePoint {
    /// Returns the output between the decoder's current position and the point.
    pub fn get_pending_output(&self) -> &[u8] {
        &self.window[WINDOW_LEN - self.pending_output_len..]
    }

    /// Serializes the point for a decoder that is at `output_offset`. `state_prefix` is the state of the enclosing
    /// format, such as gzip's checksum.
    pub fn to_resume_point(&self, output_offset: u64, state_prefix: &[u8]) -> ResumePoint {
        let state = [state_prefix, &[STATE_VERSION, self.header_bit_offset], &self.window, &self.preamble].concat();
        ResumePoint { input: self.input_offset, output: output_offset + self.pending_output_len as u64, state }
    }
}

/// The fields of a serialized [`DeflateResumePoint`].
pub(super) struct StoredState<'a> {
    pub header_bit_offset: u8,
    pub window: &'a [u8],
    pub preamble: &'a [u8],
}

impl<'a> StoredState<'a> {
    /// Parses `state`. Returns `None` if its version is not [`STATE_VERSION`] or if it is too short.
    pub fn parse(state: &'a [u8]) -> Option<Self> {
        let [STATE_VERSION, header_bit_offset, remaining @ ..] = state else { return None };
        let (window, preamble) = remaining.split_at_checked(WINDOW_LEN)?;
        Some(Self { header_bit_offset: *header_bit_offset, window, preamble })
    }
}
