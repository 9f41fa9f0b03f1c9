//! Visits the members of a 7z: groups of blocks in parallel, and the members of each block in order.

use s3unpack_core::Result;

use super::context::Walker;
use super::delivery::deliver_unresumable_body;
use super::directory::{Directory, RenameFn};
use super::member::Member;
use super::parallel::run_jobs;
use super::resources::GrowableReservation;
use super::source::{RandomAccessSource, WalkSource};
use super::visitor::{MemberAction, Visitor};
use crate::format::{self, sevenz::Archive};
use crate::io::RandomAccess;

/// The maximum number of simultaneous copies of one name, which is reached while a duplicate is numbered. 7z names have
/// no length limit.
const MAX_NAME_COPY_COUNT: u64 = 3;

pub(super) struct SevenZDirectory<'a> {
    source: RandomAccessSource<'a>,
    archive: Archive,
    /// The name for a member that is unnamed because it was compressed from a pipe.
    default_name: &'a str,
    _header_reservation: Box<dyn GrowableReservation>,
    _name_reservation: Box<dyn GrowableReservation>,
}

impl<'a> SevenZDirectory<'a> {
    pub fn open(walker: &Walker<'_>, source: &'a dyn WalkSource, file_name: &'a str) -> Result<Self> {
        let source = RandomAccessSource(source);
        let mut header_reservation = walker.resources.create_growable_reservation();
        let reserve_memory = &mut |size| header_reservation.grow_to(size);
        let archive = Archive::open(&source, walker.config, &*walker.resources, reserve_memory)?;
        let max_name_len = archive.entries().iter().map(|entry| entry.name.len()).max().unwrap_or(0);
        let mut name_reservation = walker.resources.create_growable_reservation();
        name_reservation.grow_to(MAX_NAME_COPY_COUNT * max_name_len as u64)?;
        Ok(Self {
            source,
            archive,
            default_name: format::get_archive_stem(file_name),
            _header_reservation: header_reservation,
            _name_reservation: name_reservation,
        })
    }
}

impl Directory for SevenZDirectory<'_> {
    fn label(&self) -> &'static str {
        "7z"
    }

    fn member_count(&self) -> usize {
        self.archive.entries().len()
    }

    fn get_member(&self, index: usize) -> Member {
        let entry = &self.archive.entries()[index];
        let name = if entry.name.is_empty() { self.default_name } else { &entry.name };
        Member::new(index as u64, name, entry.kind.clone(), Some(entry.size), entry.crc32)
    }

    fn get_listing_position(&self, index: usize) -> u64 {
        index as u64
    }

    fn warnings(&self) -> &[String] {
        &[]
    }

    fn visit_members(&self, walker: &Walker<'_>, rename: &RenameFn<'_>, visitor: &dyn Visitor) -> Result<()> {
        let get_renamed_member = |index| {
            let mut member = self.get_member(index);
            rename(&mut member);
            member
        };
        let mut is_requested = vec![false; self.member_count()];
        for (index, is_requested) in is_requested.iter_mut().enumerate() {
            match visitor.select_action(&get_renamed_member(index))? {
                MemberAction::Stop => break,
                action => *is_requested = matches!(action, MemberAction::Read(_)),
            }
        }
        let group_count = self.archive.block_group_count();
        let read_group = |walker: &Walker<'_>, group_index| {
            walker.resources.check_cancellation()?;
            self.archive.read_block_group(
                group_index,
                &self.source,
                &*walker.resources,
                &|index| is_requested[index],
                &mut |index, reader| deliver_unresumable_body(walker, visitor, &get_renamed_member(index), reader),
            )?;
            visitor.on_source_consumed(self.source.size() / group_count as u64);
            Ok(())
        };
        run_jobs(walker, |submit_job| (0..group_count).try_for_each(submit_job), read_group)
    }
}
