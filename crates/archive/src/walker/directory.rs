//! The interface that zip and 7z share: a directory lists every member before any member is read.

use s3unpack_core::Result;

use super::context::Walker;
use super::member::Member;
use super::visitor::Visitor;

/// Changes the path or the kind of a member whose path is a duplicate.
pub(super) type RenameFn<'a> = dyn Fn(&mut Member) + Sync + 'a;

/// The members of a zip or 7z, indexed in the order of their data.
pub(super) trait Directory {
    /// Returns the format's name in reports.
    fn label(&self) -> &'static str;

    fn member_count(&self) -> usize;

    /// Returns the member at `index`, before any renaming.
    fn get_member(&self, index: usize) -> Member;

    /// Returns the position in the archive's own listing of the member at `index`. Duplicates are numbered in that
    /// order.
    fn get_listing_position(&self, index: usize) -> u64;

    fn warnings(&self) -> &[String];

    /// Passes each member to `visitor`, after applying `rename` to it.
    fn visit_members(&self, walker: &Walker<'_>, rename: &RenameFn<'_>, visitor: &dyn Visitor) -> Result<()>;
}
