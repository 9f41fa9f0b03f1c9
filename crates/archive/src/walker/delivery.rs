//! Passes one member's bytes, or their range, to the visitor, and counts them against the output limit.

use std::io::{self, Read};
use std::ops::Range;

use s3unpack_core::{Error, Result};

use super::context::Walker;
use super::member::Member;
use super::resume::ResumeHandle;
use super::visitor::{MemberBody, Visitor};

/// Calls [`Visitor::read_member`] with `body`.
///
/// Returns the error that `body.reader` returned to `visitor`, if any, so that the caller can determine whether later
/// members are still readable. An `Err` ends the walk.
pub(super) fn deliver_body(visitor: &dyn Visitor, member: &Member, body: MemberBody<'_>) -> Result<Option<Error>> {
    let MemberBody { reader, start_offset, resume_handle, walker } = body;
    walker.limiter.add_bytes(start_offset)?;
    let mut reader = CountingReader { inner: reader, walker, error: None };
    visitor.read_member(member, MemberBody { reader: &mut reader, start_offset, resume_handle, walker })?;
    walker.limiter.check_counts()?;
    Ok(reader.error)
}

/// Calls [`deliver_body`] for a member that cannot be resumed, and whose failure does not affect later members.
pub(super) fn deliver_unresumable_body(
    walker: &Walker<'_>,
    visitor: &dyn Visitor,
    member: &Member,
    reader: &mut dyn Read,
) -> Result<()> {
    let body = MemberBody { reader, start_offset: 0, resume_handle: ResumeHandle::default(), walker };
    deliver_body(visitor, member, body).map(drop)
}

/// Calls [`Visitor::on_member_located`] with `range`.
pub(super) fn deliver_range(
    walker: &Walker<'_>,
    visitor: &dyn Visitor,
    member: &Member,
    range: Range<u64>,
    resume_handle: ResumeHandle,
) -> Result<()> {
    walker.limiter.add_bytes(range.end - range.start)?;
    visitor.on_member_located(member, range, resume_handle)
}

/// Counts bytes against the output limit, checks cancellation, and repeats its first error.
struct CountingReader<'a> {
    inner: &'a mut dyn Read,
    walker: &'a Walker<'a>,
    error: Option<Error>,
}

impl CountingReader<'_> {
    fn read_and_count(&mut self, buffer: &mut [u8]) -> Result<usize> {
        self.walker.resources.check_cancellation()?;
        let len = self.inner.read(buffer)?;
        self.walker.limiter.add_bytes(len as u64)?;
        Ok(len)
    }
}

impl Read for CountingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(error) = &self.error {
            return Err(error.clone().into());
        }
        Ok(self.read_and_count(buffer).inspect_err(|error| self.error = Some(error.clone()))?)
    }
}
