//! Lists the sources under a prefix, and processes a bounded number of them while the listing continues.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::FutureExt;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Cancellation, ListFrom, ListPage, Location, ObjectRef};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::object::{SourceObject, is_candidate_path};
use crate::blocking::convert_join_error;
use crate::filter::GlobFilters;
use crate::job::Control;
use crate::report::{ArchiveReport, ArchiveStatus, Event, Report, SkipReason};

const PAGE_SIZE: u32 = 1000;

pub(crate) fn is_prefix(location: &Location, object: &ObjectRef) -> bool {
    !matches!(location, Location::Http(_)) && (object.key.is_empty() || object.key.ends_with('/'))
}

/// Returns SOURCE as a prefix, if `report` indicates that no S3 object has that key, and objects exist under the
/// prefix.
pub(crate) async fn find_implicit_prefix(
    location: &Location,
    object: &ObjectRef,
    report: &ArchiveReport,
    cancellation: &Cancellation,
) -> Option<ObjectRef> {
    let is_absent = report.source_size.is_none() && report.error.as_ref()?.kind() == ErrorKind::NotFound;
    if !is_absent || !matches!(location, Location::S3 { .. }) {
        return None;
    }
    let prefix = object.clone().into_prefix();
    let page = prefix.store.with_cancellation(cancellation).list(&prefix.key, &ListFrom::Start, 1).await.ok()?;
    (!page.objects.is_empty()).then_some(prefix)
}

/// Lists the candidate sources under a prefix, one page ahead of its caller.
pub(crate) struct SourceLister<'a> {
    prefix: &'a ObjectRef,
    /// Paths are relative to this key, and objects outside it are not candidates.
    base_key: &'a str,
    filters: &'a GlobFilters,
    cancellation: &'a Cancellation,
    next_page: Option<AbortOnDropHandle<Result<ListPage>>>,
    has_candidates: bool,
}

impl<'a> SourceLister<'a> {
    /// Starts the request for the first page.
    pub fn new(
        prefix: &'a ObjectRef,
        base_key: &'a str,
        filters: &'a GlobFilters,
        cancellation: &'a Cancellation,
    ) -> Self {
        let mut lister = Self { prefix, base_key, filters, cancellation, next_page: None, has_candidates: false };
        lister.request_page(ListFrom::Start);
        lister
    }

    fn request_page(&mut self, list_from: ListFrom) {
        let store = self.prefix.store.with_cancellation(self.cancellation);
        let key = self.prefix.key.clone();
        let request = tokio::spawn(async move { store.list(&key, &list_from, PAGE_SIZE).await });
        self.next_page = Some(AbortOnDropHandle::new(request));
    }

    async fn wait_for_page(&mut self) -> Result<Option<Vec<SourceObject>>> {
        let Some(request) = self.next_page.take() else { return Ok(None) };
        let page = request.await.map_err(convert_join_error)??;
        if let Some(token) = page.token {
            self.request_page(ListFrom::Token(token));
        }
        let sources = page.objects.into_iter().filter_map(|(key, info)| {
            let path = key.strip_prefix(self.base_key).filter(|path| is_candidate_path(path, self.filters))?;
            let object = ObjectRef { store: self.prefix.store.clone(), key: key.clone() };
            Some(SourceObject::from_path(object, path, Some(info)))
        });
        let sources: Vec<_> = sources.collect();
        self.has_candidates |= !sources.is_empty();
        Ok(Some(sources))
    }
}

/// Runs `process_source` on each listed source that `is_selected` accepts, with at most 1.5 x `max_connections`
/// concurrent tasks.
pub(crate) async fn process_sources<F: Future<Output = ArchiveReport> + Send + 'static>(
    lister: &mut SourceLister<'_>,
    control: &Control,
    max_connections: usize,
    mut is_selected: impl FnMut(&SourceObject) -> bool,
    process_source: impl Fn(SourceObject) -> F,
) -> Result<Report> {
    // An archive task alternates between reading and writing, so saturating the connections requires more tasks than
    // connections.
    let max_task_count = max_connections * 3 / 2;
    let mut report = Report::default();
    let mut tasks = JoinSet::new();
    let listing_result: Result<()> = async {
        while let Some(mut sources) = lister.wait_for_page().await? {
            sources.retain(&mut is_selected);
            control
                .progress
                .source_bytes
                .fetch_add(sources.iter().filter_map(SourceObject::listed_size).sum(), Relaxed);
            for source in sources {
                if tasks.len() >= max_task_count
                    && let Some(task_result) = tasks.join_next().await
                {
                    add_archive_report(&mut report, task_result.map_err(convert_join_error)?, control);
                }
                lister.cancellation.check()?;
                if let Some(reason) = source.find_skip_reason() {
                    control.progress.source_bytes_done.fetch_add(source.listed_size().unwrap_or(0), Relaxed);
                    add_archive_report(&mut report, source.create_skip_report(reason), control);
                    continue;
                }
                let url = source.url.clone();
                let task = AssertUnwindSafe(process_source(source)).catch_unwind();
                tasks.spawn(task.map(|result| result.unwrap_or_else(|_| create_panic_report(url))));
                while let Some(task_result) = tasks.try_join_next() {
                    add_archive_report(&mut report, task_result.map_err(convert_join_error)?, control);
                }
            }
        }
        Ok(())
    }
    .await;
    while let Some(task_result) = tasks.join_next().await {
        add_archive_report(&mut report, task_result.map_err(convert_join_error)?, control);
    }
    match listing_result {
        Err(error) if error.kind() == ErrorKind::Stopped => report.stopped = true,
        result => result?,
    }
    Ok(report)
}

fn create_panic_report(url: String) -> ArchiveReport {
    let error = Error::new(ErrorKind::Internal, format!("internal error: a task panicked while processing {url}"));
    ArchiveReport::new(url, ArchiveStatus::Failed).with_error(error)
}

pub(crate) fn warn_of_empty_prefix(lister: &SourceLister<'_>, report: &Report, control: &Control) {
    if !lister.has_candidates && !report.stopped {
        let message = "the prefix contains no object, or none that --source-glob matches";
        control.emit(Event::Warning { source: &lister.prefix.url(), message });
    }
}

/// Emits the events for a finished source, and adds it to the job's `report`.
pub(crate) fn add_archive_report(report: &mut Report, archive: ArchiveReport, control: &Control) {
    if let Some(reason @ (SkipReason::Empty | SkipReason::Temporary)) = archive.skip_reason {
        control.emit(Event::Warning { source: &archive.source, message: &format!("skipped: {reason}") });
    }
    control.emit(Event::Archive(&archive));
    report.add_archive(archive);
}
