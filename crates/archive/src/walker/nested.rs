//! Walks members that are themselves archives, on the thread that reads them.
//!
//! An inner archive cannot be resumed or read twice. Its members have paths below the archive's own path, and the index
//! of the outermost member that contains them.

use std::io::{BufReader, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use s3unpack_core::Result;

use super::buffer::buffer_archive;
use super::context::Walker;
use super::member::{ContainerInfo, Member};
use super::readers::UnseekableReader;
use super::resume::ResumeHandle;
use super::sequential::{walk_compressed_stream, walk_uncompressed_tar};
use super::visitor::{MemberAction, MemberBody, NestedVisitor, Visitor, is_member_scoped};
use crate::error::truncate_name;
use crate::format::{self, DETECTION_LEN, Format};
use crate::io::discard_bytes;

const DECODER_INPUT_BUFFER_LEN: usize = 256 << 10;
/// The copies of an inner archive's path and lineage that exist while it is open: in its own [`Member`], in the prefix,
/// and in the member that is being visited.
const PATH_COPY_COUNT: u64 = 3;

impl Walker<'_> {
    /// Passes `member` to `visitor` or, if it is an archive and `max_depth` is not 0, passes its members instead.
    ///
    /// A member-scoped error is passed to [`NestedVisitor::on_inner_archive_failed`].
    pub fn open_member(
        &self,
        member: &Member,
        reader: &mut dyn Read,
        max_depth: u8,
        visitor: &dyn NestedVisitor,
    ) -> Result<()> {
        let name_start = member.path.rfind('/').map_or(0, |slash_index| slash_index + 1);
        let (parent_prefix, file_name) = member.path.split_at(name_start);
        let inner_visitor = InnerArchiveVisitor {
            visitor,
            remaining_depth: max_depth.saturating_sub(1),
            archive: member,
            parent_prefix,
            member_prefix: format!("{parent_prefix}{}/", format::get_archive_stem(file_name)),
            is_single_member: false.into(),
        };
        match self.detect_and_walk(reader, file_name, max_depth, &inner_visitor) {
            Err(error) if is_member_scoped(&error) => {
                // An exceeded limit applies to the entire source, not only to `member`.
                self.limiter.check_counts()?;
                visitor.on_inner_archive_failed(member, &inner_visitor.member_prefix, error)
            }
            result => result,
        }
    }

    fn detect_and_walk(
        &self,
        reader: &mut dyn Read,
        file_name: &str,
        max_depth: u8,
        inner_visitor: &InnerArchiveVisitor<'_>,
    ) -> Result<()> {
        let InnerArchiveVisitor { archive: member, visitor, .. } = *inner_visitor;
        let mut path_reservation = self.resources.create_growable_reservation();
        path_reservation.grow_to(PATH_COPY_COUNT * (member.path.len() + member.identity().len()) as u64)?;

        let mut head = Vec::new();
        let mut format = None;
        if max_depth > 0 {
            reader.take(DETECTION_LEN as u64).read_to_end(&mut head)?;
            format = format::detect_format(file_name, &head, false)?;
        }
        let mut input = head.as_slice().chain(reader);
        let Some(format) = format else {
            if let MemberAction::Read(_) = visitor.select_action(member)? {
                let resume_handle = ResumeHandle::default();
                let body = MemberBody { reader: &mut input, start_offset: 0, resume_handle, walker: self };
                visitor.read_member(member, body)?;
            }
            return Ok(());
        };

        let walker = self.fork_for_inner_archive();
        match format {
            Format::Zip | Format::SevenZ => {
                let source = buffer_archive(&walker, &mut input, member.exact_size())?;
                walker.walk_source(&source, file_name, Some(format), None, inner_visitor)?;
            }
            Format::Tar => walk_uncompressed_tar(&walker, UnseekableReader(&mut input), None, None, inner_visitor)?,
            Format::Stream(codec) => {
                let mut input = BufReader::with_capacity(DECODER_INPUT_BUFFER_LEN, &mut input);
                walk_compressed_stream(&walker, codec, &mut input, file_name, None, inner_visitor)?;
            }
        }
        // The outer archive verifies the member's checksum only at the member's end.
        discard_bytes(&mut input, u64::MAX)?;
        Ok(())
    }
}

/// Forwards the members of an inner archive to `visitor`, with their paths in the outermost archive.
struct InnerArchiveVisitor<'a> {
    visitor: &'a dyn NestedVisitor,
    remaining_depth: u8,
    archive: &'a Member,
    /// The prefix for the member of a compressed stream: `d/` for `d/a.csv.gz`.
    parent_prefix: &'a str,
    /// The prefix for the members of a container: `d/a/` for `d/a.zip`.
    member_prefix: String,
    is_single_member: AtomicBool,
}

impl InnerArchiveVisitor<'_> {
    fn to_outer_member(&self, member: &Member) -> Member {
        let prefix = if self.is_single_member.load(Relaxed) { self.parent_prefix } else { &self.member_prefix };
        Member {
            path: [prefix, &member.path].concat(),
            lineage: Some([self.archive.identity(), "\0", &member.path].concat()),
            index: self.archive.index,
            is_stored: false,
            kind: member.kind.clone(),
            name_error: member.name_error.clone(),
            ..*member
        }
    }
}

impl Visitor for InnerArchiveVisitor<'_> {
    fn on_container(&self, info: &ContainerInfo) -> Result<()> {
        self.is_single_member.store(info.is_single_member, Relaxed);
        Ok(())
    }

    fn is_selected(&self, member: &Member) -> bool {
        self.visitor.is_selected(&self.to_outer_member(member))
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        let member = self.to_outer_member(member);
        let may_open = self.remaining_depth > 0 && self.visitor.may_open(&member);
        if member.is_readable() && (may_open || self.visitor.is_selected(&member)) {
            // `open_member` calls the visitor's `select_action` once detection shows that the member is not an archive.
            return Ok(MemberAction::Read(None));
        }
        self.visitor.select_action(&member).map(|_| MemberAction::Skip)
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        body.walker.open_member(&self.to_outer_member(member), body.reader, self.remaining_depth, self.visitor)
    }

    fn warn(&self, message: &str) {
        self.visitor.warn(&format!("{}: {message}", truncate_name(&self.archive.path)));
    }
}
