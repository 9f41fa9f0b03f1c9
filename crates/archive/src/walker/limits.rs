//! Enforces the limits on the output size and the member count of one source, including its inner archives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use s3unpack_core::Result;

use super::source::WalkSource;
use crate::error::ArchiveError;
use crate::format::ReadConfig;

/// The default output limit is this many bytes plus [`DEFAULT_MAX_RATIO`] times the size of the source.
const DEFAULT_BASE_OUTPUT: u64 = 16 << 30;
/// The ratio of the default output limit. It exceeds deflate's maximum ratio of 1032, so that the default limit never
/// rejects a single deflate layer.
const DEFAULT_MAX_RATIO: u64 = 1100;

/// Counts the output bytes and the members of one source. All threads of a walk share it.
pub struct OutputLimiter {
    source: Arc<dyn WalkSource>,
    max_output: Option<u64>,
    max_members: u64,
    output_bytes: AtomicU64,
    member_count: AtomicU64,
}

impl OutputLimiter {
    /// Creates a limiter whose count starts at `prior_output_bytes`, the output of earlier runs and passes.
    pub fn new(source: Arc<dyn WalkSource>, config: &ReadConfig, prior_output_bytes: u64) -> Self {
        Self {
            source,
            max_output: config.max_output,
            max_members: config.max_members,
            output_bytes: prior_output_bytes.into(),
            member_count: 0.into(),
        }
    }

    /// Counts `byte_count` more bytes of output, and fails if the total exceeds the limit.
    pub fn add_bytes(&self, byte_count: u64) -> Result<()> {
        self.check_output_size(self.output_bytes.fetch_add(byte_count, Relaxed).saturating_add(byte_count))
    }

    /// Fails if `total_bytes` exceeds the output limit. It neither reads nor modifies `output_bytes`.
    pub fn check_output_size(&self, total_bytes: u64) -> Result<()> {
        let limit = self.max_output.unwrap_or_else(|| self.get_default_limit());
        if total_bytes > limit {
            return Err(ArchiveError::OutputTooLarge { limit, output_bytes: total_bytes }.into());
        }
        Ok(())
    }

    /// Returns a limiter with the same limits and zero counts, for decoding that produces no output.
    pub(super) fn with_zero_counts(&self) -> Self {
        Self { source: Arc::clone(&self.source), output_bytes: 0.into(), member_count: 0.into(), ..*self }
    }

    pub(super) fn add_members(&self, member_count: u64) -> Result<()> {
        self.member_count.fetch_add(member_count, Relaxed);
        self.check_counts()
    }

    /// Fails if `byte_count` more bytes would exceed the output limit.
    pub(super) fn check_additional_bytes(&self, byte_count: u64) -> Result<()> {
        self.check_output_size(self.output_bytes.load(Relaxed).saturating_add(byte_count))
    }

    /// Bounds decoding that produces no output: headers, padding and members that a filter excludes.
    /// A stream may decode to twice the default limit or twice `max_output`, whichever is larger.
    pub(super) fn check_decoded_size(&self, decoded_bytes: u64) -> Result<()> {
        if decoded_bytes / 2 > self.get_default_limit() { self.check_output_size(decoded_bytes / 2) } else { Ok(()) }
    }

    /// Fails if the member count or the output size has exceeded its limit.
    pub(super) fn check_counts(&self) -> Result<()> {
        let member_count = self.member_count.load(Relaxed);
        if member_count > self.max_members {
            return Err(ArchiveError::TooManyMembers { limit: self.max_members, member_count }.into());
        }
        self.check_additional_bytes(0)
    }

    fn get_default_limit(&self) -> u64 {
        let source_size = self.source.size().unwrap_or_else(|| self.source.furthest_offset());
        DEFAULT_BASE_OUTPUT.saturating_add(source_size.saturating_mul(DEFAULT_MAX_RATIO))
    }
}
