//! Resolves each hard link of a tar to the member that contains its data.
//!
//! A link refers to the last earlier member with its target path, which may itself be a link. Chains are followed in
//! memory, so their length does not add passes.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use s3unpack_core::Result;

use super::context::RunContext;
use super::member_task::create_failed_row;
use crate::error::EngineError;
use crate::provenance::Fingerprint;
use crate::state::{LogReservation, RowDetail, UnfinishedMember};

/// The memory for one link in the table, and in the maps that resolve it.
const BYTES_PER_LINK: u64 = 200;

/// A hard link whose target's bytes have not been written to the link's key yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PendingLink {
    pub member_index: u64,
    /// The log position of the row that contains the link's path.
    pub row_position: usize,
}

/// The pending links of each target, by the target's index. Each list is in archive order.
pub(super) type LinksByTarget = BTreeMap<u64, Vec<PendingLink>>;

/// The target path of every hard link that the run's passes have visited, including links that the filters exclude.
pub(super) struct HardLinkTable {
    target_paths: Mutex<BTreeMap<u64, Fingerprint>>,
    log_reservation: LogReservation,
}

impl HardLinkTable {
    pub fn new(context: &RunContext) -> Self {
        Self { target_paths: Mutex::default(), log_reservation: context.log.create_log_reservation() }
    }

    pub fn add_link(&self, member_index: u64, target_path: &str) {
        if self.target_paths.lock().insert(member_index, Fingerprint::from_text(target_path)).is_none() {
            self.log_reservation.add_bytes(BYTES_PER_LINK);
        }
    }

    /// Resolves the log's pending links, and records a failure for each link that has no target.
    pub fn resolve_links(&self, context: &RunContext) -> Result<LinksByTarget> {
        let pending_links = list_pending_links(context);
        let mut links_by_target = LinksByTarget::new();
        if pending_links.is_empty() {
            return Ok(links_by_target);
        }
        let target_paths = self.target_paths.lock();
        let all_paths = target_paths.values().chain(pending_links.iter().map(|(_, path, _)| path));
        let mut indexes_by_path: HashMap<Fingerprint, Vec<u64>> = all_paths.map(|path| (*path, Vec::new())).collect();
        for row in context.log.read_rows().iter().filter(|row| !row.is_earlier_output()) {
            if let Some(indexes) = indexes_by_path.get_mut(&Fingerprint::from_text(&row.member)) {
                indexes.push(row.member_index);
            }
        }
        indexes_by_path.values_mut().for_each(|indexes| indexes.sort_unstable());

        // A target precedes its links, so in archive order each chain is already resolved up to the previous link.
        let mut final_targets: HashMap<u64, Option<u64>> = HashMap::new();
        let find_final_target = |final_targets: &HashMap<u64, Option<u64>>, path: &Fingerprint, before_index: u64| {
            let indexes = &indexes_by_path[path];
            let target_index = *indexes[..indexes.partition_point(|index| *index < before_index)].last()?;
            final_targets.get(&target_index).copied().unwrap_or(Some(target_index))
        };
        for (link_index, path) in target_paths.iter() {
            final_targets.insert(*link_index, find_final_target(&final_targets, path, *link_index));
        }
        for (link, path, before_index) in pending_links {
            match find_final_target(&final_targets, &path, before_index) {
                Some(target_index) => links_by_target.entry(target_index).or_default().push(link),
                None => record_missing_target(context, link)?,
            }
        }
        Ok(links_by_target)
    }
}

/// Returns each pending link in archive order, with its target path and the index that the target must precede.
fn list_pending_links(context: &RunContext) -> Vec<(PendingLink, Fingerprint, u64)> {
    let rows = context.log.read_rows();
    let links = rows.unfinished_members().iter().filter_map(|(&member_index, reason)| {
        let &UnfinishedMember::HardLink { row_position, .. } = reason else { return None };
        let Some(RowDetail::HardLink { path, before_index }) = rows.get_row(row_position).detail else { return None };
        Some((PendingLink { member_index, row_position }, Fingerprint::from_text(&path), before_index))
    });
    links.collect()
}

fn record_missing_target(context: &RunContext, link: PendingLink) -> Result<()> {
    let row = context.log.read_rows().get_row(link.row_position).into_owned();
    let Some(RowDetail::HardLink { path: target, .. }) = row.detail else { return Ok(()) };
    let target = s3unpack_core::truncate_text(&target, 1024).into_owned();
    context.record_row(&create_failed_row(
        link.member_index,
        &row.member,
        EngineError::MissingLinkTarget { target }.into(),
    ))
}
