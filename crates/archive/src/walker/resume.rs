//! Maps the number of bytes of a member that are durably stored to the state from which decoding can resume.
//!
//! The offsets of a decoder's resume points differ from the boundaries of upload parts. A checkpoint therefore stores
//! the last point at or before the stored length, and the next run decodes and discards the bytes between that point
//! and the stored length. [`SavedResumePoint`] and [`Cursor`] are stored in checkpoints, so their serialized layout is
//! fixed.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::context::Walker;
use crate::codec::{Decoder, ResumePoint};
use crate::format::tar;

/// The time between resume point requests, which bounds the decoding that a resumed run repeats. Creating a point takes
/// about a millisecond.
const POINT_INTERVAL: Duration = Duration::from_millis(250);
/// Within one [`POINT_INTERVAL`], a decoder can produce much more output than a slow upload stores. A point is
/// therefore also requested after this many bytes or a quarter of the output offset, whichever is larger.
const MIN_POINT_DISTANCE: u64 = 4 << 20;
const MAX_POINT_COUNT: usize = 32;

/// The serialized form of a [`ResumePoint`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedResumePoint {
    #[serde(rename = "input")]
    input_offset: u64,
    /// The offset in the decoded output at which decoding resumes.
    #[serde(rename = "output")]
    pub output_offset: u64,
    #[serde(rename = "state")]
    base64_state: String,
}

impl SavedResumePoint {
    /// Decodes the point. Returns `None` if its state is not valid Base64.
    pub fn to_resume_point(&self) -> Option<ResumePoint> {
        let state = BASE64_STANDARD.decode(&self.base64_state).ok()?;
        Some(ResumePoint { input: self.input_offset, output: self.output_offset, state })
    }
}

impl From<&ResumePoint> for SavedResumePoint {
    fn from(point: &ResumePoint) -> Self {
        let base64_state = BASE64_STANDARD.encode(&point.state);
        Self { input_offset: point.input, output_offset: point.output, base64_state }
    }
}

/// The position at which the walk of a tar or of a single-member source resumes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cursor {
    /// The index of the first unfinished member, or of the last finished member if all are finished.
    pub index: u64,
    /// The tar entry of the member at `index`, if the source is a tar.
    pub entry: Option<tar::TarEntry>,
    /// The number of bytes of the member at `index` that need not be read again.
    pub offset: u64,
    /// The decoder's last resume point at or before `offset`, if the source is compressed.
    pub point: Option<SavedResumePoint>,
}

impl Cursor {
    pub(super) fn get_resume_point(&self) -> Option<ResumePoint> {
        self.point.as_ref()?.to_resume_point()
    }

    /// Returns the offset in the decoded stream that corresponds to `offset` in the member.
    pub(super) fn get_stream_offset(&self) -> u64 {
        self.entry.as_ref().map_or(self.offset, |entry| entry.get_stream_offset(self.offset))
    }
}

/// The recent resume points of one decoder, in ascending order. Clones share the points.
#[derive(Clone, Default)]
pub(super) struct ResumePointHistory(Arc<Mutex<VecDeque<ResumePoint>>>);

impl ResumePointHistory {
    fn push(&self, point: ResumePoint) {
        let mut points = self.0.lock();
        points.push_back(point);
        // Resuming from an earlier point is slower but correct, so a point can be dropped to bound the memory.
        if points.len() > MAX_POINT_COUNT {
            points.remove(MAX_POINT_COUNT / 2);
        }
    }

    /// Returns the last point at or before `output_offset`. Earlier points are dropped, as stored lengths only grow.
    fn advance_to(&self, output_offset: u64) -> Option<SavedResumePoint> {
        let mut points = self.0.lock();
        while points.get(1).is_some_and(|next_point| next_point.output <= output_offset) {
            points.pop_front();
        }
        points.front().filter(|point| point.output <= output_offset).map(SavedResumePoint::from)
    }
}

/// Provides the state from which a later run can resume one member. The default restarts the member at offset 0.
#[derive(Clone, Default)]
pub struct ResumeHandle(ResumeStrategy);

#[derive(Clone, Default)]
enum ResumeStrategy {
    #[default]
    Restart,
    /// A zip member has its own decoder.
    MemberDecoder(ResumePointHistory),
    /// A tar member, or the member of a single-member source, is a range of the source's only stream.
    SourceStream { index: u64, entry: Option<Arc<tar::TarEntry>>, history: ResumePointHistory },
}

impl ResumeHandle {
    pub(super) fn for_zip_member(history: ResumePointHistory) -> Self {
        Self(ResumeStrategy::MemberDecoder(history))
    }

    pub(super) fn for_single_member(history: ResumePointHistory) -> Self {
        Self(ResumeStrategy::SourceStream { index: 0, entry: None, history })
    }

    pub(super) fn for_tar_member(index: u64, entry: Arc<tar::TarEntry>, history: ResumePointHistory) -> Self {
        Self(ResumeStrategy::SourceStream { index, entry: Some(entry), history })
    }

    /// For a zip member whose first `stored_len` bytes are stored, returns the point from which it resumes.
    pub fn get_member_point(&self, stored_len: u64) -> Option<SavedResumePoint> {
        match &self.0 {
            ResumeStrategy::MemberDecoder(history) => history.advance_to(stored_len),
            _ => None,
        }
    }

    /// For a member of a tar or of a single-member source, returns its index.
    pub fn stream_index(&self) -> Option<u64> {
        match &self.0 {
            ResumeStrategy::SourceStream { index, .. } => Some(*index),
            _ => None,
        }
    }

    /// For a member of a tar or of a single-member source whose first `stored_len` bytes are stored, returns the
    /// cursor.
    ///
    /// Call it only for the earliest member that is still needed, because it drops the stream's earlier resume points.
    pub fn get_cursor(&self, stored_len: u64) -> Option<Cursor> {
        let ResumeStrategy::SourceStream { index, entry, history } = &self.0 else { return None };
        let offset = entry.as_ref().map_or(stored_len, |entry| stored_len.min(entry.size));
        let mut cursor = Cursor { index: *index, entry: entry.as_deref().cloned(), offset, point: None };
        cursor.point = history.advance_to(cursor.get_stream_offset());
        Some(cursor)
    }

    /// Returns the number of bytes that the handle retains for a tar entry's name, link target and sparse map.
    pub fn memory_size(&self) -> u64 {
        match &self.0 {
            ResumeStrategy::SourceStream { entry: Some(entry), .. } => entry.memory_size(),
            _ => 0,
        }
    }
}

/// Wraps a decoder to record its resume points, and to check cancellation and the limit on decoded bytes.
pub(super) struct RecordingDecoder<'a> {
    decoder: &'a mut dyn Decoder,
    walker: &'a Walker<'a>,
    history: ResumePointHistory,
    output_offset: u64,
    next_point_time: Instant,
    next_point_offset: u64,
}

impl<'a> RecordingDecoder<'a> {
    /// `start_point` is the point from which `decoder` was resumed, if any.
    pub fn new(decoder: &'a mut dyn Decoder, start_point: Option<ResumePoint>, walker: &'a Walker<'a>) -> Self {
        let output_offset = start_point.as_ref().map_or(0, |point| point.output);
        Self {
            decoder,
            walker,
            history: ResumePointHistory(Arc::new(Mutex::new(start_point.into_iter().collect()))),
            output_offset,
            next_point_time: Instant::now() + POINT_INTERVAL,
            next_point_offset: get_next_point_offset(output_offset),
        }
    }

    pub fn history(&self) -> &ResumePointHistory {
        &self.history
    }

    pub fn output_offset(&self) -> u64 {
        self.output_offset
    }

    fn is_resume_point_due(&self) -> bool {
        self.output_offset >= self.next_point_offset || Instant::now() >= self.next_point_time
    }
}

fn get_next_point_offset(output_offset: u64) -> u64 {
    output_offset + MIN_POINT_DISTANCE.max(output_offset / 4)
}

impl Read for RecordingDecoder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.walker.resources.check_cancellation()?;
        if self.walker.is_resumable && self.is_resume_point_due() {
            self.decoder.request_resume_point();
            self.next_point_time = Instant::now() + POINT_INTERVAL;
            self.next_point_offset = get_next_point_offset(self.output_offset);
        }
        let len = self.decoder.read(buffer)?;
        if let Some(point) = self.decoder.take_resume_point() {
            self.history.push(point);
        }
        self.output_offset += len as u64;
        self.walker.limiter.check_decoded_size(self.output_offset)?;
        Ok(len)
    }
}
