//! Deletes outputs that are obsolete after the current source version has been completely expanded.

use std::collections::{HashMap, HashSet};

use s3unpack_core::Result;
use s3unpack_store::ObjectInfo;

use super::objects::{IndexedRow, delete_objects, map_head_responses};
use crate::plan::{CompletedWalk, StaleOutputStatus, should_delete_stale_output};
use crate::provenance::{Fingerprint, Provenance};
use crate::report::Outcome;
use crate::run::{ArchiveRun, fetch_etags, resolve_rows};
use crate::state::{ManifestRow, ResolvedRows, RowDetail, RowResolution, RowTable, STRIPPED_KIND, UNSUPPORTED_KIND};

/// The memory for one row in the sets and maps of this module.
const BYTES_PER_INDEXED_ROW: u64 = 64;

/// Deletes the outputs of members whose name a later member repeats. The later member overwrites the keys that both
/// members produce, but may have fewer split files or inner members.
pub(crate) async fn delete_superseded_members(run: &ArchiveRun, _: &CompletedWalk) -> Result<()> {
    let context = &run.context;
    let allows_duplicate_names = run.container.get().is_some_and(|container| container.allows_duplicate_names);
    if !allows_duplicate_names || !context.job.options.transforms_members() {
        return Ok(());
    }
    let log_reservation = context.log.create_log_reservation();
    log_reservation.add_bytes(context.log.read_rows().len() as u64 * BYTES_PER_INDEXED_ROW);
    context.log.reserve_memory()?;
    let superseded_indexes = find_superseded_members(&context.log.read_rows(), context.job.options.read.nested);
    if superseded_indexes.is_empty() {
        return Ok(());
    }
    let resolved_rows = resolve_rows(context).await?;
    let find_deletable_etag = |row: &ManifestRow<'_>, object: Option<ObjectInfo>| {
        let object = object?;
        let provenance = Provenance::from_object(&object)?;
        (provenance.origin.matches(&context.identity.origin) && provenance.rank == row.rank()).then_some(object.etag)
    };
    let mut next_index = 0;
    loop {
        let is_superseded = |row: &ManifestRow<'_>| row.is_present() && superseded_indexes.contains(&row.member_index);
        let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, is_superseded);
        if rows.is_empty() {
            return Ok(());
        }
        let etags = map_head_responses(&context.job.dest, &rows, &find_deletable_etag).await?;
        context.checkpointer.save_progress().await?;
        delete_objects(&context.job.dest, &rows, &etags).await?;
        for (_, row) in rows {
            context.log.push_row(&ManifestRow { outcome: Outcome::Duplicate, etag: "".into(), ..row })?;
        }
    }
}

/// Returns the indexes of the members that have outputs and whose path is repeated by a later member with outputs.
fn find_superseded_members(rows: &RowTable, nested_depth: u8) -> HashSet<u64> {
    let mut members: HashMap<u64, (Fingerprint, bool)> = HashMap::new();
    for row in rows.iter().filter(|row| !row.is_unfinished() && !row.is_earlier_output()) {
        // With `--nested`, only the member's first row, which is `Excluded`, contains the outer member's path.
        // Manifests omit that row, which is safe: the run that wrote the manifest already deleted the superseded
        // outputs.
        if nested_depth == 0 || row.outcome == Outcome::Excluded {
            members.entry(row.member_index).or_insert_with(|| (Fingerprint::from_text(&row.member), false));
        }
        if let Some((_, has_outputs)) = members.get_mut(&row.member_index) {
            *has_outputs |= row.is_present();
        }
    }
    let members_with_outputs = members.into_iter().filter(|(_, (_, has_outputs))| *has_outputs);
    let mut indexes_by_path: Vec<_> =
        members_with_outputs.map(|(member_index, (path, _))| (path, member_index)).collect();
    indexes_by_path.sort_unstable();
    indexes_by_path.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| pair[0].1).collect()
}

/// The properties of the current version's outputs that determine whether a stale output is deleted.
#[derive(Default)]
struct CurrentOutputs {
    split_groups: HashSet<Fingerprint>,
    omitted_members: HashSet<Fingerprint>,
    /// The hashed ETags of the current outputs. Filled only for a local DEST, where an ETag identifies a file.
    file_etags: HashSet<Fingerprint>,
}

impl CurrentOutputs {
    fn new(run: &ArchiveRun, resolved_rows: &ResolvedRows) -> Self {
        let is_local = run.context.job.dest.store.backend().capabilities().is_local;
        let mut outputs = Self::default();
        for row in resolved_rows.iter(&run.context.log.read_rows()) {
            if row.is_current_output() {
                outputs.split_groups.insert(hash_split_group(&row));
                outputs.file_etags.extend(is_local.then(|| Fingerprint::from_text(&row.etag)));
            } else if let Some(RowDetail::Kind(kind)) = &row.detail
                && (kind == UNSUPPORTED_KIND || kind == STRIPPED_KIND)
            {
                outputs.omitted_members.insert(Fingerprint::from_text(&row.member));
            }
        }
        outputs
    }

    fn should_delete(&self, run: &ArchiveRun, stale_row: &ManifestRow<'_>, current_etag: &str) -> bool {
        let options = &run.context.job.options;
        should_delete_stale_output(StaleOutputStatus {
            prunes: options.write.prune,
            is_member_selected: options.filters.is_member_selected(&stale_row.member),
            is_member_omitted: self.omitted_members.contains(&Fingerprint::from_text(&stale_row.member)),
            is_superseded: self.split_groups.contains(&hash_split_group(stale_row)),
            is_current_file: self.file_etags.contains(&Fingerprint::from_text(current_etag)),
        })
    }
}

/// Hashes the member path and unsplit key of `row`. A member's split files and its unsplit output hash equally.
fn hash_split_group(row: &ManifestRow<'_>) -> Fingerprint {
    let unsplit_key = row.split_group.unwrap_or_else(|| Fingerprint::from_text(&row.key));
    Fingerprint::from_text(&format!("{}\0{}", row.member, unsplit_key.0))
}

/// Resolves each stale row: omitted if its object no longer exists, otherwise pruned or kept. A dry run deletes
/// nothing.
pub(crate) async fn resolve_stale_outputs(
    run: &ArchiveRun,
    _: &CompletedWalk,
    resolved_rows: &mut ResolvedRows,
) -> Result<()> {
    let context = &run.context;
    let is_stale = |row: &ManifestRow<'_>| row.outcome == Outcome::Stale;
    let (row_count, may_delete) = {
        let rows = context.log.read_rows();
        if !rows.has_earlier_outputs() {
            return Ok(());
        }
        (rows.len(), context.job.options.write.prune || rows.iter().any(|row| row.split_group.is_some()))
    };
    let log_reservation = context.log.create_log_reservation();
    let mut current_outputs = CurrentOutputs::default();
    if may_delete {
        log_reservation.add_bytes(row_count as u64 * BYTES_PER_INDEXED_ROW);
        context.log.reserve_memory()?;
        current_outputs = CurrentOutputs::new(run, resolved_rows);
    }
    let mut next_index = 0;
    loop {
        let rows = resolved_rows.copy_batch(&context.log.read_rows(), &mut next_index, is_stale);
        if rows.is_empty() {
            return Ok(());
        }
        let etags = fetch_etags(&context.cancellable_dest, &rows).await?;
        let mut candidates = Vec::new();
        for ((index, row), etag) in rows.into_iter().zip(etags) {
            match etag {
                None => resolved_rows.set_resolution(index, RowResolution::Omitted),
                Some(etag) if current_outputs.should_delete(run, &row, &etag) => candidates.push((index, row)),
                Some(_) => context.emit_member_event(&row),
            }
        }
        let deletions = delete_stale_objects(run, &candidates).await?;
        for ((index, row), is_deleted) in candidates.into_iter().zip(deletions) {
            if is_deleted {
                resolved_rows.set_resolution(index, RowResolution::Pruned);
            }
            match (is_deleted, context.job.is_dry_run()) {
                (true, true) => context.emit_planned_deletion(&context.job.dest.join(&row.key).url()),
                (true, false) => context.emit_member_event(&ManifestRow { outcome: Outcome::Pruned, ..row }),
                (false, _) => context.emit_member_event(&row),
            }
        }
    }
}

/// Deletes each object in `rows` whose provenance still names this source. Returns, for each row, whether its object
/// was deleted.
async fn delete_stale_objects(run: &ArchiveRun, rows: &[IndexedRow]) -> Result<Vec<bool>> {
    let context = &run.context;
    let options = &context.job.options;
    let depends_on_filters = options.write.prune && options.filters.has_member_filters();
    let find_deletable_etag = |row: &ManifestRow<'_>, object: Option<ObjectInfo>| {
        let object = object?;
        let provenance = Provenance::from_object(&object)?;
        // The filters cannot be applied to a member of an inner archive, or to a path that the metadata truncated.
        let has_outer_path = provenance.member == Fingerprint::from_text(&row.member);
        let is_deletable =
            provenance.origin.is_same_source(&context.identity.origin) && (has_outer_path || !depends_on_filters);
        is_deletable.then_some(object.etag)
    };
    let etags = map_head_responses(&context.cancellable_dest, rows, find_deletable_etag).await?;
    if context.job.is_dry_run() || etags.iter().all(Option::is_none) {
        return Ok(etags.iter().map(Option::is_some).collect());
    }
    // The source version is verified as current after the HEADs, so no object in `etags` is from a newer version.
    if !run.guard.prepare_changes(context).await? {
        context.checkpointer.save_progress().await?;
        run.guard.require_current_version(context).await?;
    }
    let deletions = delete_objects(&context.job.dest, rows, &etags).await?;
    context.mark_progress();
    Ok(deletions)
}
