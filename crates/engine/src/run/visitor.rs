//! Selects the action of one pass for each member: skip it, record a row for it, or write it with a [`MemberTask`].

use std::collections::HashSet;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use s3unpack_archive::format::{MemberKind, clean_path};
use s3unpack_archive::walker::{ContainerInfo, Member, MemberAction, MemberBody, NestedVisitor, ResumeHandle, Visitor};
use s3unpack_core::{Error, Result};

use super::archive_run::ArchiveRun;
use super::conversion::convert_member;
use super::hard_links::{HardLinkTable, LinksByTarget, PendingLink};
use super::member_task::{MemberTask, create_failed_row};
use super::routing::{MemberPlacement, MemberTarget, PassRouter};
use super::write_policy::OutputKind;
use crate::output::requires_multipart;
use crate::report::Outcome;
use crate::state::{ManifestRow, RowDetail};

/// A target of hard links up to this size is buffered without a reservation.
const MAX_UNRESERVED_TARGET_SIZE: u64 = 1 << 20;

pub(super) struct PassVisitor<'a> {
    run: &'a Arc<ArchiveRun>,
    router: PassRouter<'a>,
    pass: u32,
    link_table: &'a HardLinkTable,
    links_by_target: LinksByTarget,
    resolved_link_indexes: HashSet<u64>,
    /// In a pass for unfinished members, the index of the last member that is needed.
    last_required_index: Option<u64>,
    converted_bytes: AtomicU64,
    /// The pass only verifies the container's checksum.
    is_verification_pass: AtomicBool,
}

impl<'a> PassVisitor<'a> {
    pub fn new(run: &'a Arc<ArchiveRun>, link_table: &'a HardLinkTable) -> Result<Self> {
        let log = &run.context.log;
        let passes = log.get_pass_state();
        let links_by_target =
            if passes.is_walked { link_table.resolve_links(&run.context)? } else { LinksByTarget::new() };
        let resolved_link_indexes: HashSet<u64> =
            links_by_target.values().flatten().map(|link| link.member_index).collect();
        let rows = log.read_rows();
        let last_unfinished_index =
            rows.unfinished_members().keys().rfind(|index| !resolved_link_indexes.contains(index));
        let last_required_index = last_unfinished_index.max(links_by_target.keys().last()).copied().unwrap_or(0);
        let converted_bytes = AtomicU64::new(rows.sum_finished_output_bytes());
        drop(rows);
        Ok(Self {
            run,
            router: PassRouter::new(run),
            pass: passes.pass,
            link_table,
            links_by_target,
            resolved_link_indexes,
            last_required_index: passes.is_walked.then_some(last_required_index),
            converted_bytes,
            is_verification_pass: AtomicBool::new(passes.is_verification_pass),
        })
    }

    fn is_verification_pass(&self) -> bool {
        self.is_verification_pass.load(Relaxed)
    }

    /// Returns whether this pass must process the member at `member_index`.
    fn needs_work(&self, member_index: u64) -> bool {
        let rows = self.run.context.log.read_rows();
        (self.last_required_index.is_none() || rows.unfinished_members().contains_key(&member_index))
            && !rows.is_finished(member_index)
            && rows.find_deferral(member_index).is_none_or(|deferral| deferral.pass < self.pass)
    }

    /// Returns whether `--nested` examines the member for an inner archive.
    fn may_be_inner_archive(&self, member: &Member) -> bool {
        let options = &self.run.context.job.options;
        options.read.nested > 0
            && member.is_readable()
            && (self.is_selected(member) || options.filters.may_contain_selected_members(&member.path))
    }

    /// Returns whether the walker rewraps the deflate stream of `member` as the gzip file that `target` requires.
    fn is_rewrapped(&self, member: &Member, target: &MemberTarget) -> bool {
        member.is_deflated
            && self.run.context.job.options.read.nested == 0
            && target.conversion.as_ref().is_some_and(|conversion| conversion.is_gzip_of_member())
    }

    /// Returns the pending hard links to `target` that this pass can write, each as a member with the target's data.
    fn iter_links(&self, target: &Member) -> impl Iterator<Item = Member> {
        let links = self.links_by_target.get(&target.index).into_iter().flatten();
        links.filter(|link| self.needs_work(link.member_index)).map(
            move |&PendingLink { member_index, row_position }| {
                let path = self.run.context.log.read_rows().get_row(row_position).member.into_owned();
                Member { index: member_index, path, name_error: None, ..target.clone() }
            },
        )
    }

    /// Returns the members that receive the bytes of `member`: `member` itself if it must be written, and its hard
    /// links.
    fn iter_recipients(&self, member: &Member) -> impl Iterator<Item = Member> {
        let needs_bytes = self.links_by_target.is_empty()
            || (self.needs_work(member.index)
                && (self.may_be_inner_archive(member)
                    || matches!(self.router.resolve_member_placement(member), MemberPlacement::Outputs(_))));
        needs_bytes.then(|| member.clone()).into_iter().chain(self.iter_links(member))
    }

    /// Defers `link`, whose target is the last member named `target_name` with an index below `before_index`.
    fn defer_link(&self, link: &Member, target_name: &str, before_index: u64) -> Result<()> {
        self.run.context.record_row(&match clean_path(target_name) {
            Ok(path) => ManifestRow::new(link.index, link.path.as_str(), Outcome::Planned)
                .with_detail(RowDetail::HardLink { path, before_index }),
            Err(error) => create_failed_row(link.index, &link.path, error.with_context("the hard link's target")),
        })
    }

    /// Records a row for each hard link to `target`, which is not a regular file and so has no data.
    fn record_links_without_data(&self, target: &Member) -> Result<()> {
        for link in self.iter_links(target) {
            match (&target.kind, self.router.resolve_member_placement(&link)) {
                (MemberKind::HardLink { target: target_name }, _) => {
                    self.defer_link(&link, target_name, target.index)?
                }
                (_, MemberPlacement::RowOnly(row)) => self.run.context.record_row(&row)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn select_read_action(&self, member: &Member, target: Option<&MemberTarget>) -> MemberAction {
        let context = &self.run.context;
        if member.is_stored
            && !context.job.options.transforms_members()
            && member.size.is_some_and(requires_multipart)
            && self.run.can_copy_members()
        {
            return MemberAction::Locate;
        }
        if target.is_some_and(|target| self.is_rewrapped(member, target)) {
            return MemberAction::RewrapAsGzip;
        }
        let partial_upload = context.log.find_partial_upload(member.index);
        MemberAction::Read(partial_upload.and_then(|partial| partial.resume_point?.to_resume_point()))
    }

    fn expand_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        let context = &self.run.context;
        let task = MemberTask::new(self.run, member, body.resume_handle.clone(), self.pass)?;
        let leaf_visitor = LeafVisitor { pass: self, task: &task };
        let may_be_inner_archive = self.may_be_inner_archive(member);
        if may_be_inner_archive {
            // This row records the outer member's path, which is used to resolve hard links and duplicate names.
            task.add_row(ManifestRow::new(member.index, member.path.as_str(), Outcome::Excluded));
        }
        // If the member has a partial upload, an earlier read already determined that it is not an archive.
        let result = if !may_be_inner_archive || context.log.find_partial_upload(member.index).is_some() {
            leaf_visitor.read_member(member, body)
        } else if body.start_offset > 0 {
            task.defer_member();
            Ok(())
        } else {
            body.walker.open_member(member, body.reader, context.job.options.read.nested, &leaf_visitor)
        };
        task.spawn_commit(result.is_ok());
        result
    }
}

impl Visitor for PassVisitor<'_> {
    fn on_container(&self, container: &ContainerInfo) -> Result<()> {
        let run = self.run;
        let context = &run.context;
        let options = &context.job.options;
        run.container.get_or_init(|| container.clone());
        context.log.set_verified_at_end(container.is_verified_at_end);
        if context.job.is_dry_run() {
            return Ok(());
        }
        if !container.is_single_member || options.can_split_members() {
            let output_prefix = run.get_output_prefix(container.is_single_member);
            context.checkpointer.update_cleanup_record(|record| record.output_prefix = Some(output_prefix));
            context.checkpointer.request_lease();
        }
        // Verify a new version's checksum first, so that a corrupt version does not cause the old manifest's deletion.
        let is_new_version = run.guard.is_manifest_outdated() && !options.write.keep_partial;
        if is_new_version && context.log.is_container_unverified() {
            context.log.start_verification_pass();
            self.is_verification_pass.store(true, Relaxed);
        }
        Ok(())
    }

    fn is_selected(&self, member: &Member) -> bool {
        self.run.context.job.options.filters.is_member_selected(&member.path)
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        let context = &self.run.context;
        if self.is_verification_pass() {
            return Ok(MemberAction::Skip);
        }
        if self.last_required_index.is_some_and(|last_index| member.index > last_index) {
            return Ok(MemberAction::Stop);
        }
        context.log.reserve_memory()?;
        context.memory.wait_for_capacity();
        if let MemberKind::HardLink { target } = &member.kind
            && let Ok(target_path) = clean_path(target)
        {
            self.link_table.add_link(member.index, &target_path);
        }
        if self.needs_work(member.index) {
            if self.may_be_inner_archive(member) {
                return Ok(self.select_read_action(member, None));
            }
            match (&member.kind, self.router.resolve_member_placement(member)) {
                (_, MemberPlacement::RowOnly(row)) => context.record_row(&row)?,
                (_, MemberPlacement::Ignored) => {}
                (MemberKind::HardLink { .. }, _) if self.resolved_link_indexes.contains(&member.index) => {}
                (MemberKind::HardLink { target }, _) => self.defer_link(member, target, member.index)?,
                (_, MemberPlacement::Outputs(target)) => return Ok(self.select_read_action(member, Some(&target))),
            }
        }
        if member.kind != MemberKind::File {
            self.record_links_without_data(member)?;
        } else if self.iter_links(member).next().is_some() {
            return Ok(self.select_read_action(member, None));
        }
        Ok(MemberAction::Skip)
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        if self.links_by_target.is_empty() {
            return self.expand_member(member, body);
        }
        let size = member.size.unwrap_or(u64::MAX);
        let is_shared = body.start_offset == 0 && self.iter_recipients(member).nth(1).is_some();
        let needs_reservation = size > MAX_UNRESERVED_TARGET_SIZE;
        let reservation = (is_shared && needs_reservation).then(|| body.walker.resources.try_reserve(size)).flatten();
        if !is_shared || (needs_reservation && reservation.is_none()) {
            // Write only the first recipient. Each remaining recipient is written in a separate pass.
            return self
                .iter_recipients(member)
                .next()
                .map_or(Ok(()), |recipient| self.expand_member(&recipient, body));
        }
        let mut bytes = Vec::with_capacity(size as usize);
        body.reader.read_to_end(&mut bytes)?;
        body.walker.limiter.add_bytes(size.saturating_mul(self.iter_recipients(member).count() as u64 - 1))?;
        for recipient in self.iter_recipients(member) {
            self.run.context.cancellation().check()?;
            let reader: &mut dyn Read = &mut bytes.as_slice();
            let resume_handle = body.resume_handle.clone();
            self.expand_member(&recipient, MemberBody { reader, start_offset: 0, resume_handle, walker: body.walker })?;
        }
        Ok(())
    }

    fn on_member_located(&self, member: &Member, range: Range<u64>, resume_handle: ResumeHandle) -> Result<()> {
        for recipient in self.iter_recipients(member) {
            let task = MemberTask::new(self.run, &recipient, resume_handle.clone(), self.pass)?;
            match self.router.resolve_member_placement(&recipient) {
                MemberPlacement::Outputs(target) => task.copy_range(&recipient, target.first_key, range.clone()),
                MemberPlacement::RowOnly(row) => task.add_row(row),
                MemberPlacement::Ignored => {}
            }
            task.spawn_commit(true);
        }
        Ok(())
    }

    fn on_member_processed(&self, resume_handle: ResumeHandle) {
        let context = &self.run.context;
        if self.is_verification_pass() && resume_handle.stream_index() > context.log.get_start_index() {
            context.mark_progress();
        }
        context.log.mark_member_processed(resume_handle);
    }

    fn on_source_consumed(&self, byte_count: u64) {
        let source_size = self.run.opened.info.size.unwrap_or(u64::MAX);
        // Later passes read the same bytes again, which are not counted twice.
        let consumed_before = self.run.consumed_bytes.fetch_add(byte_count, Relaxed);
        let new_byte_count = byte_count.min(source_size.saturating_sub(consumed_before));
        self.run.context.job.control.progress.source_bytes_done.fetch_add(new_byte_count, Relaxed);
    }

    fn warn(&self, message: &str) {
        self.run.context.record_warning(message);
    }
}

/// Writes leaf members: the task's outer member, or the members of its inner archives.
struct LeafVisitor<'a> {
    pass: &'a PassVisitor<'a>,
    task: &'a MemberTask,
}

impl LeafVisitor<'_> {
    fn write_outputs(&self, member: &Member, target: MemberTarget, body: MemberBody<'_>) -> Result<()> {
        if self.pass.is_rewrapped(member, &target) {
            let mut writer = self.task.create_output(member, target.first_key, OutputKind::Converted, None);
            writer.fill_from(body.reader)?;
            writer.finish();
            return Ok(());
        }
        match target.conversion {
            Some(conversion) => convert_member(self.task, member, &*conversion, body, &self.pass.converted_bytes),
            None => self.task.write_verbatim(member, target.first_key, body),
        }
    }
}

impl Visitor for LeafVisitor<'_> {
    fn is_selected(&self, member: &Member) -> bool {
        self.pass.is_selected(member)
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        self.pass.run.context.log.reserve_memory()?;
        match self.pass.router.resolve_member_placement(member) {
            MemberPlacement::Outputs(_) if member.kind == MemberKind::File => return Ok(MemberAction::Read(None)),
            MemberPlacement::Outputs(_) => {
                let error =
                    Error::unsupported("the member is a hard link in an inner tar, which can be read only once");
                self.task.fail_member(member, error.with_hint("expand the inner tar as a separate source"))?;
            }
            MemberPlacement::RowOnly(row) => self.task.add_row(row),
            MemberPlacement::Ignored => {}
        }
        Ok(MemberAction::Skip)
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        match self.pass.router.resolve_member_placement(member) {
            MemberPlacement::Outputs(target) => {
                self.write_outputs(member, target, body).or_else(|error| self.task.fail_member(member, error))?;
            }
            MemberPlacement::RowOnly(row) => self.task.add_row(row),
            MemberPlacement::Ignored => {}
        }
        Ok(())
    }

    fn warn(&self, message: &str) {
        self.pass.warn(message);
    }
}

impl NestedVisitor for LeafVisitor<'_> {
    fn may_open(&self, member: &Member) -> bool {
        self.pass.run.context.job.options.filters.may_contain_selected_members(&member.path)
    }

    fn on_inner_archive_failed(&self, archive: &Member, member_prefix: &str, error: Error) -> Result<()> {
        self.task.fail_inner_archive(archive, member_prefix, error)
    }
}
