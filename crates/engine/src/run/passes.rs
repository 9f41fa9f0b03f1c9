//! Walks an archive until every member is finished, which nearly always requires one pass.
//!
//! Later passes process the deferred members: hard links, replacements that require a verified checksum, uploads that
//! failed with `UploadLost`, rejected server-side copies, and conversions that must restart.

use std::sync::Arc;

use s3unpack_archive::walker::{self, OutputLimiter, WalkResources, Walker};
use s3unpack_core::{Error, ErrorKind, Result};

use super::archive_run::ArchiveRun;
use super::hard_links::HardLinkTable;
use super::visitor::PassVisitor;
use crate::blocking::run_blocking;
use crate::error::EngineError;
use crate::memory::MIB;
use crate::resources::ParallelReadLimits;

/// The run fails after this many consecutive passes that finish no member.
const MAX_PASSES_WITHOUT_PROGRESS: u32 = 4;
/// Up to this source size, worker threads cost more time than they save.
const MAX_SINGLE_THREADED_SIZE: u64 = 64 << 10;
/// A source of this size probably needs the lease, so the lease is acquired while the first ranges arrive.
const MIN_SIZE_FOR_EARLY_LEASE: u64 = 8 * MIB;

/// Runs passes until every member is finished. Returns whether outputs are missing that only another shard can restore.
pub(crate) async fn run_passes(run: &Arc<ArchiveRun>) -> Result<bool> {
    let context = &run.context;
    let link_table = Arc::new(HardLinkTable::new(context));
    let count_unfinished = || context.log.read_rows().unfinished_members().len();
    let mut lacks_other_shards = false;
    let mut passes_without_progress = 0;
    loop {
        let unfinished_before = count_unfinished();
        let was_walked = context.log.get_pass_state().is_walked;
        run_pass(run, &link_table).await?;
        context.log.finish_pass();
        // A run that was stopped during its commit resumes with an empty pass, which does not count as progress.
        if !was_walked || unfinished_before > 0 {
            context.mark_progress();
        }
        if context.shard.is_some() {
            lacks_other_shards |= context.log.remove_members_with_missing_outputs();
        }
        let member_count = count_unfinished();
        if context.log.get_pass_state().is_walked && member_count == 0 {
            return Ok(lacks_other_shards);
        }
        passes_without_progress =
            if was_walked && member_count >= unfinished_before { passes_without_progress + 1 } else { 0 };
        if passes_without_progress == MAX_PASSES_WITHOUT_PROGRESS {
            return Err(EngineError::NoPassProgress { member_count, pass_count: MAX_PASSES_WITHOUT_PROGRESS }.into());
        }
    }
}

async fn run_pass(run: &Arc<ArchiveRun>, link_table: &Arc<HardLinkTable>) -> Result<()> {
    let context = &run.context;
    let mut decoder_permit = None;
    // An exclusive run already holds every decoder permit.
    if !context.is_exclusive {
        let permit = context.job.resources.acquire_decoder_permit(false);
        decoder_permit = Some(context.cancellation().run_unless_stopped(permit).await?);
    }
    request_early_lease(run);
    let walk_result = run_blocking({
        let run = Arc::clone(run);
        let link_table = Arc::clone(link_table);
        move || walk_archive(&run, &link_table)
    })
    .await;
    drop(decoder_permit);
    // Even after a failure, the members that were read to their end are stored.
    run.member_tasks.close();
    run.member_tasks.wait().await;
    run.member_tasks.reopen();
    walk_result?;
    let open_member_count = context.log.count_open_members();
    if open_member_count > 0 {
        context.cancellation().check()?;
        let message = format!("internal error: the uploads of {open_member_count} members ended without a result");
        return Err(Error::new(ErrorKind::Internal, message));
    }
    Ok(())
}

fn request_early_lease(run: &ArchiveRun) {
    let context = &run.context;
    let existing_output = run.output_probe.as_ref().and_then(|probe| probe.get_provenance());
    let is_probably_unchanged = existing_output.is_some_and(|output| output.origin.matches(&context.identity.origin));
    let is_large = run.opened.info.size.is_none_or(|size| size >= MIN_SIZE_FOR_EARLY_LEASE);
    if context.job.is_dry_run() || !(context.has_prior_checkpoint || (is_large && !is_probably_unchanged)) {
        return;
    }
    // The container is not known yet, so the prefix must cover the outputs of both a stream and an archive.
    let options = &context.job.options;
    let may_be_single_member = run.opened.may_be_single_member(&context.source.file_name);
    if !may_be_single_member || options.can_split_members() {
        let output_prefix = run.get_output_prefix(may_be_single_member);
        context.checkpointer.update_cleanup_record(|record| record.output_prefix = Some(output_prefix));
    }
    context.checkpointer.request_lease();
}

fn walk_archive(run: &Arc<ArchiveRun>, link_table: &HardLinkTable) -> Result<()> {
    let context = &run.context;
    let job = &context.job;
    let content = run.opened.content.clone()?;
    let visitor = PassVisitor::new(run, link_table)?;
    let finished_output_bytes = context.log.read_rows().sum_finished_output_bytes();
    let limiter = OutputLimiter::new(content.clone(), &job.read_config, finished_output_bytes);
    let is_single_threaded =
        context.is_exclusive || content.info.size.is_some_and(|size| size <= MAX_SINGLE_THREADED_SIZE);
    let parallel_reads = ParallelReadLimits {
        resources: &job.resources,
        runtime: &run.write_context.runtime,
        cancellation: context.cancellation(),
    };
    let walker = Walker {
        config: &job.read_config,
        limiter: &limiter,
        resources: context.memory.fork_for_thread(),
        parallel_reads: if is_single_threaded { None } else { Some(&parallel_reads) },
        is_resumable: !job.is_dry_run(),
        shard: context.shard.map(|shard| walker::Shard { index: shard.index(), count: shard.count() }),
    };
    let cursor = context.log.get_start_cursor();
    walker.walk_source(&*content, &context.source.file_name, run.opened.format, cursor.as_ref(), &visitor)
}
