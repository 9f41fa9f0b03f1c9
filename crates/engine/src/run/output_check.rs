//! Determines which of a source's outputs exist at DEST.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, stream};
use s3unpack_core::Result;
use s3unpack_store::{ListFrom, ObjectInfo, ObjectRef};

use super::context::RunContext;
use crate::blocking::run_blocking;
use crate::provenance::{Fingerprint, MEMBER_FIELD, Origin, Provenance, decode_metadata_value};
use crate::report::Outcome;
use crate::state::{MAX_CLOCK_SKEW, ManifestRow, ResolvedRows, STATE_DIRECTORY};

pub(crate) const MAX_CONCURRENT_REQUESTS: usize = 128;
/// Fewer keys than this are checked with one HEAD each.
const MIN_KEYS_PER_LISTING: usize = 16;
/// The number of output keys checked per listing. The remainder of `MAX_PAGE_SIZE` allows for unrelated objects.
const KEYS_PER_LISTING: usize = 900;
const MAX_PAGE_SIZE: usize = 1000;
const MAX_CONCURRENT_LISTINGS: usize = 16;
/// From this row count, rows are sorted on a blocking thread, because sorting millions of rows takes seconds.
const MIN_ROWS_FOR_BLOCKING_SORT: usize = 2000;
/// The search for unlisted outputs ends after this many pages, so that a large DEST cannot block a run.
const MAX_SEARCH_PAGES: usize = 500;
const KEY_SET_ENTRY_SIZE: u64 = 20;

pub(crate) async fn resolve_rows(context: &RunContext) -> Result<ResolvedRows> {
    let log = Arc::clone(&context.log);
    let row_count = log.read_rows().len();
    let resolve = move || Ok(ResolvedRows::new(&log.read_rows()));
    if row_count < MIN_ROWS_FOR_BLOCKING_SORT { resolve() } else { run_blocking(resolve).await }
}

/// Returns the current ETag at each row's key. `rows` must be in key order. The cost does not depend on how many
/// unrelated objects DEST contains.
pub(crate) async fn fetch_etags(
    dest: &ObjectRef,
    rows: &[(usize, ManifestRow<'static>)],
) -> Result<Vec<Option<String>>> {
    let keys: Vec<String> = rows.iter().map(|(_, row)| dest.join(&row.key).key).collect();
    let listings: Vec<_> = keys.chunks(KEYS_PER_LISTING).map(|keys| list_etags(dest, keys)).collect();
    let pages: Vec<_> = stream::iter(listings).buffered(MAX_CONCURRENT_LISTINGS).collect().await;
    let mut listed_etags: HashMap<_, _> = pages.into_iter().flatten().collect();
    // A key that no listing returned is checked with a HEAD, so a listing may be unsorted, incomplete or denied.
    let lookups: Vec<_> = keys.into_iter().map(|key| (listed_etags.remove(&key), key)).collect();
    let fetch_etag = |(listed_etag, key): (Option<String>, String)| async move {
        match listed_etag {
            Some(etag) => Ok(Some(etag)),
            None => Ok(dest.store.head(&key).await?.map(|object| object.etag)),
        }
    };
    stream::iter(lookups).map(fetch_etag).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await
}

/// Lists one page that starts at the first of `keys`.
async fn list_etags(dest: &ObjectRef, keys: &[String]) -> Vec<(String, String)> {
    if keys.len() < MIN_KEYS_PER_LISTING || !dest.store.backend().capabilities().can_list_after_key {
        return Vec::new();
    }
    let mut preceding_key = keys[0].clone();
    preceding_key.pop();
    let page_size = (keys.len() + keys.len() / 9 + 1).min(MAX_PAGE_SIZE) as u32;
    let page = dest.store.list(&dest.key, &ListFrom::After(preceding_key), page_size).await.unwrap_or_default();
    page.objects.into_iter().map(|(key, info)| (key, info.etag)).collect()
}

/// The objects that a run may have written without recording them.
#[derive(Clone, Debug)]
pub(crate) struct OutputRange {
    pub origin: Origin,
    /// The prefix to search, relative to DEST.
    pub prefix: String,
    pub start_time: SystemTime,
}

/// Adds a stale row for each object in `range` that the log does not list. Returns whether any row was added.
pub(crate) async fn add_unlisted_outputs(context: &RunContext, range: &OutputRange) -> Result<bool> {
    let dest = &context.job.dest;
    let search_prefix = dest.join(&range.prefix);
    let state_prefix = format!("{STATE_DIRECTORY}/");
    // A killed run may have written an unverified object to a key that its checkpoint lists as stale.
    let is_own_range = range.origin.matches(&context.identity.origin);
    let listed_keys: HashSet<Fingerprint> = context
        .log
        .read_rows()
        .iter()
        .filter(|row| row.has_object() && !(is_own_range && row.is_earlier_output()))
        .map(|row| Fingerprint::from_text(&row.key))
        .collect();
    let log_reservation = context.log.create_log_reservation();
    log_reservation.add_bytes(listed_keys.len() as u64 * KEY_SET_ENTRY_SIZE);
    let is_candidate = |key: &str, info: &ObjectInfo| {
        !key.starts_with(&state_prefix)
            && info.modified.is_none_or(|modified| modified + MAX_CLOCK_SKEW >= range.start_time)
            && !listed_keys.contains(&Fingerprint::from_text(key))
    };
    let mut has_added_row = false;
    let mut list_from = ListFrom::Start;
    for _ in 0..MAX_SEARCH_PAGES {
        let page = dest.store.list(&search_prefix.key, &list_from, MAX_PAGE_SIZE as u32).await?;
        let relative_objects = page.objects.iter().filter_map(|(key, info)| Some((key.strip_prefix(&dest.key)?, info)));
        let keys: Vec<String> =
            relative_objects.filter(|(key, info)| is_candidate(key, info)).map(|(key, _)| key.into()).collect();
        let fetch_row = |key: String| async move {
            let object = dest.store.head(&dest.join(&key).key).await?;
            Result::<_>::Ok(object.and_then(|object| build_unlisted_row(context, key, object, &range.origin)))
        };
        let mut rows = stream::iter(keys).map(fetch_row).buffer_unordered(MAX_CONCURRENT_REQUESTS);
        while let Some(row) = rows.try_next().await? {
            if let Some(row) = row {
                context.log.push_row(&row)?;
                has_added_row = true;
            }
        }
        let Some(token) = page.token else { return Ok(has_added_row) };
        list_from = ListFrom::Token(token);
    }
    let message = format!(
        "outputs of an interrupted run may remain under {}: the search for them ended after {} objects",
        search_prefix.url(),
        MAX_SEARCH_PAGES * MAX_PAGE_SIZE
    );
    context.job.emit_warning(&context.source.url, &message);
    Ok(has_added_row)
}

fn build_unlisted_row(
    context: &RunContext,
    key: String,
    object: ObjectInfo,
    origin: &Origin,
) -> Option<ManifestRow<'static>> {
    let provenance = Provenance::from_object(&object).filter(|provenance| provenance.origin.matches(origin))?;
    let member = decode_metadata_value(&object, MEMBER_FIELD)?;
    Some(ManifestRow {
        key: key.into(),
        size: object.size.unwrap_or(0),
        crc32: object.crc32.unwrap_or(0),
        etag: object.etag.into(),
        output_index: provenance.rank.output_index,
        split_group: provenance.split_group,
        is_unverified: provenance.is_provisional && origin.matches(&context.identity.origin),
        ..ManifestRow::new(provenance.rank.member_index, member, Outcome::Stale)
    })
}
