//! The callbacks through which a walk passes members to its caller.

use std::io::Read;
use std::ops::Range;

use s3unpack_core::{Error, ErrorKind, Result};

use super::context::Walker;
use super::member::{ContainerInfo, Member};
use super::resume::ResumeHandle;
use crate::codec::ResumePoint;

/// The action that the walker applies to a member.
#[derive(Debug)]
pub enum MemberAction {
    /// Continue with the next member.
    Skip,
    /// Pass the decoded bytes to [`Visitor::read_member`]. A zip member resumes at the given point, if any.
    Read(Option<ResumePoint>),
    /// Pass the range of the data in the source to [`Visitor::on_member_located`]. Requires [`Member::is_stored`].
    Locate,
    /// Pass the deflate stream, as a gzip file, to [`Visitor::read_member`]. Requires [`Member::is_deflated`].
    RewrapAsGzip,
    /// Skip this member and all later ones.
    Stop,
}

/// The bytes of a member.
pub struct MemberBody<'a> {
    /// The member's data. It returns `Ok(0)` only after the member's checksum, if any, has been verified.
    pub reader: &'a mut dyn Read,
    /// The offset in the member of the reader's first byte. It is nonzero only in a resumed walk.
    pub start_offset: u64,
    /// Provides the state from which a later run can resume this member.
    pub resume_handle: ResumeHandle,
    /// The context of the thread that reads the member.
    pub walker: &'a Walker<'a>,
}

/// Receives the members of a walk.
///
/// An error from any method ends the walk. To continue after one member has failed, record the error and return `Ok`.
pub trait Visitor: Sync {
    /// Called once, before the first member.
    fn on_container(&self, _info: &ContainerInfo) -> Result<()> {
        Ok(())
    }

    /// Returns whether the filters select `member`, so that its declared size counts against the output limit.
    /// It must have no side effects.
    fn is_selected(&self, member: &Member) -> bool;

    /// Called once for each member, in archive order, on one thread.
    fn select_action(&self, member: &Member) -> Result<MemberAction>;

    /// Called after [`MemberAction::Read`] or [`MemberAction::RewrapAsGzip`], possibly on several threads at once.
    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()>;

    /// Called after [`MemberAction::Locate`], with the range of the member's data in the source.
    fn on_member_located(&self, _member: &Member, _range: Range<u64>, _resume_handle: ResumeHandle) -> Result<()> {
        Ok(())
    }

    /// Called when a tar member, and therefore every member before it, has been read, located or skipped.
    fn on_member_processed(&self, _resume_handle: ResumeHandle) {}

    /// Reports that `byte_count` more bytes of the source have been read or skipped.
    fn on_source_consumed(&self, _byte_count: u64) {}

    /// Reports a warning `message`, which does not fail the walk.
    fn warn(&self, message: &str);
}

/// A visitor that also receives the members of inner archives, through [`Walker::open_member`].
pub trait NestedVisitor: Visitor {
    /// Returns whether `member`, which is not selected itself, may be an archive that contains selected members.
    fn may_open(&self, member: &Member) -> bool;

    /// Called when the inner archive `archive` fails. `member_prefix` is the path prefix of its members.
    fn on_inner_archive_failed(&self, archive: &Member, member_prefix: &str, error: Error) -> Result<()>;
}

/// Returns whether `error` fails only one member, so that the walk can continue with the next.
pub fn is_member_scoped(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        Corrupt | TrailingData | Unsupported | Password | BadName | Limit | Conflict | Denied | Store | InvalidRequest
    )
}
