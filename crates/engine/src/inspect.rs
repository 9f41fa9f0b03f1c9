//! Reads members and writes nothing. `ls`, `cat`, `verify` and `query` are built on it.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use s3unpack_archive::codec::Resources;
use s3unpack_archive::format::{Format, MemberKind, ReadConfig, detect_format};
use s3unpack_archive::walker::{
    ContainerInfo, Member, MemberAction, MemberBody, NestedVisitor, OutputLimiter, Visitor, Walker, is_member_scoped,
};
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Cancellation, Location, LocationRole};
use tokio::runtime::Handle;

use crate::blocking::run_blocking;
use crate::config::ValidatedOptions;
use crate::job::Control;
use crate::report::{ArchiveReport, ArchiveStatus, Event, MemberReport, Outcome, Report, SkipReason};
use crate::resources::{EngineResources, ParallelReadLimits};
use crate::shutdown::ShutdownTimer;
use crate::source::{
    FirstReadSize, SourceContent, SourceLister, SourceObject, add_archive_report, find_implicit_prefix, is_prefix,
    process_sources, warn_of_empty_prefix,
};

/// Receives members on blocking threads. In each method, `source` is the archive's URL.
pub trait Inspector: Send + Sync + 'static {
    /// Returns whether to read `member`. It is called in archive order for every entry that the filters select,
    /// including links and directories.
    fn should_read(&self, source: &str, member: &Member) -> bool;

    /// Reads a member, possibly concurrently with others. Its checksum is verified only once `bytes` returns `Ok(0)`.
    ///
    /// Returning [`ErrorKind::Stopped`] stops the walk of the archive without reporting a failure.
    fn read(&self, source: &str, member: &Member, bytes: &mut dyn Read, resources: &dyn Resources) -> Result<()>;

    /// Returns whether a non-archive object is passed as a single member. If false, a non-archive SOURCE is an error.
    fn accepts_non_archives(&self) -> bool {
        false
    }

    /// Returns whether the members of an archive must be read one at a time, in archive order.
    fn requires_archive_order(&self) -> bool {
        false
    }

    /// Returns the version of a single source object to read, instead of the current one.
    fn version_id(&self) -> Option<String> {
        None
    }
}

struct InspectionContext {
    resources: Arc<EngineResources>,
    options: Arc<ValidatedOptions>,
    read_config: ReadConfig,
    control: Control,
    cancellation: Cancellation,
    inspector: Arc<dyn Inspector>,
}

pub(crate) async fn inspect_source(
    resources: &Arc<EngineResources>,
    location: &Location,
    options: &Arc<ValidatedOptions>,
    control: &Control,
    inspector: Arc<dyn Inspector>,
) -> Result<Report> {
    let shutdown = ShutdownTimer::new(control);
    let cancellation = &shutdown.cancellation;
    let prepare = async {
        tokio::try_join!(
            options.load_read_config(&resources.connector),
            resources.open_location(location, LocationRole::Source)
        )
    };
    let Ok(prepared) = cancellation.run_unless_stopped(prepare).await else {
        return Ok(Report { stopped: true, ..Report::default() });
    };
    let (read_config, mut object) = prepared?;
    let context = Arc::new(InspectionContext {
        resources: Arc::clone(resources),
        options: Arc::clone(options),
        read_config: read_config.clone(),
        control: control.clone(),
        cancellation: cancellation.clone(),
        inspector,
    });
    if !is_prefix(location, &object) {
        let archive =
            inspect_archive(Arc::clone(&context), SourceObject::from_location(object.clone(), location)).await;
        let Some(prefix) = find_implicit_prefix(location, &object, &archive, cancellation).await else {
            let mut report = Report::default();
            add_archive_report(&mut report, archive, control);
            return Ok(report);
        };
        object = prefix;
    }
    let mut lister = SourceLister::new(&object, &object.key, &options.filters, cancellation);
    let inspect_listed = |source| inspect_archive(Arc::clone(&context), source);
    let report =
        process_sources(&mut lister, control, resources.budget.max_connections, |_| true, inspect_listed).await?;
    warn_of_empty_prefix(&lister, &report, control);
    Ok(report)
}

async fn inspect_archive(context: Arc<InspectionContext>, source: SourceObject) -> ArchiveReport {
    let report = Mutex::new(source.create_report(ArchiveStatus::Unchanged));
    let archive = Arc::new(InspectedArchive { context, source, report });
    let result = Arc::clone(&archive).walk_members().await;
    let report = archive.report.lock().clone();
    match (result, report.error.is_some()) {
        (Ok(()), false) => report,
        (Err(error), has_member_error) if error.kind() != ErrorKind::Stopped || !has_member_error => {
            report.with_error(error)
        }
        _ => ArchiveReport { status: ArchiveStatus::Failed, is_member_error: true, ..report },
    }
}

struct InspectedArchive {
    context: Arc<InspectionContext>,
    source: SourceObject,
    report: Mutex<ArchiveReport>,
}

impl InspectedArchive {
    async fn walk_members(self: Arc<Self>) -> Result<()> {
        let context = Arc::clone(&self.context);
        let source = &self.source;
        let content = Arc::new(self.open_content().await?);
        let format = detect_format(&source.file_name, content.detection_bytes(), source.is_named)?;
        if format.is_none() && !context.inspector.accepts_non_archives() {
            if source.is_named {
                return Err(content.build_non_archive_error());
            }
            *self.report.lock() = source.create_skip_report(SkipReason::NotAnArchive);
            return Ok(());
        }
        // An inspection cannot be retried, because a member must not be passed to `inspector` twice. A walk that may
        // need most of the memory budget therefore runs exclusively from the start.
        let is_exclusive = context.options.read.nested > 0 || (format == Some(Format::SevenZ) && !source.is_named);
        let _permit =
            context.cancellation.run_unless_stopped(context.resources.acquire_decoder_permit(is_exclusive)).await?;
        let runtime = Handle::current();
        run_blocking(move || {
            let InspectionContext { resources, options, read_config, cancellation, inspector, .. } = &*self.context;
            let limiter = OutputLimiter::new(content.clone(), read_config, 0);
            let parallel_reads = ParallelReadLimits { resources, runtime: &runtime, cancellation };
            let mut walker = Walker::new(
                read_config,
                &limiter,
                Box::new(resources.create_memory_handle(is_exclusive, cancellation)),
            );
            if !is_exclusive && !inspector.requires_archive_order() {
                walker.parallel_reads = Some(&parallel_reads);
            }
            let visitor = InspectionVisitor { archive: &self, nesting_depth: options.read.nested };
            walker.walk_source(&*content, &self.source.file_name, format, None, &visitor)
        })
        .await
    }

    async fn open_content(&self) -> Result<SourceContent> {
        let Self { context, source, report } = self;
        let version_id = context.inspector.version_id().filter(|_| source.is_named);
        // A zip is read from its end, and often only its directory is needed.
        let is_zip_name = source.file_name.to_ascii_lowercase().ends_with(".zip");
        let first_read_size = if is_zip_name { FirstReadSize::DetectionOnly } else { source.select_first_read_size() };
        let scheduler = &context.resources.read_scheduler;
        let content = SourceContent::open(
            &source.object,
            version_id,
            source.listed_size(),
            first_read_size,
            scheduler,
            &context.cancellation,
        )
        .await?;
        report.lock().source_size = content.info.size;
        if source.listed_info.is_none() {
            context.control.progress.source_bytes.fetch_add(content.info.size.unwrap_or(0), Relaxed);
        }
        Ok(content)
    }

    /// Records the `result` for one member, or returns an error that must end the walk.
    fn record_member(&self, member: &Member, result: Result<()>) -> Result<()> {
        let error = match result {
            Err(error) if !is_member_scoped(&error) => return Err(error),
            result => result.err(),
        };
        let outcome = if error.is_some() { Outcome::Failed } else { Outcome::Unchanged };
        let size = member.size.unwrap_or(0);
        let control = &self.context.control;
        control.progress.members.fetch_add(1, Relaxed);
        let source = &self.source.url;
        control.emit(Event::Member(MemberReport {
            source,
            member: &member.path,
            key: "",
            size,
            outcome,
            error: error.as_ref(),
        }));
        let mut report = self.report.lock();
        report.totals.count(outcome, size);
        report.error = report.error.take().or(error.map(|error| error.with_context(&member.path)));
        Ok(())
    }
}

struct InspectionVisitor<'a> {
    archive: &'a InspectedArchive,
    /// The number of levels of inner archives to open. At 0, members are passed to the inspector.
    nesting_depth: u8,
}

impl Visitor for InspectionVisitor<'_> {
    fn on_container(&self, container: &ContainerInfo) -> Result<()> {
        self.archive.report.lock().format = Some(container.label.clone());
        Ok(())
    }

    fn is_selected(&self, member: &Member) -> bool {
        self.archive.context.options.filters.is_member_selected(&member.path)
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        if self.nesting_depth > 0 && member.is_readable() && (self.is_selected(member) || self.may_open(member)) {
            return Ok(MemberAction::Read(None));
        }
        if !self.is_selected(member) || !self.archive.context.inspector.should_read(&self.archive.source.url, member) {
            return Ok(MemberAction::Skip);
        }
        if let Some(error) = member.name_error.clone().filter(|_| member.kind == MemberKind::File) {
            self.archive.record_member(member, Err(error))?;
        }
        Ok(if member.is_readable() { MemberAction::Read(None) } else { MemberAction::Skip })
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        if self.nesting_depth > 0 {
            let leaf_visitor = Self { nesting_depth: 0, ..*self };
            return body.walker.open_member(member, body.reader, self.nesting_depth, &leaf_visitor);
        }
        let resources = body.walker.resources.fork_for_nested_decoder();
        let result = self.archive.context.inspector.read(&self.archive.source.url, member, body.reader, &*resources);
        // An inspection is not retried with exclusive memory, so `MemoryContention` is reported as `Limit`.
        let result = result.map_err(|error| match error.kind() {
            ErrorKind::MemoryContention => Error::from_source(ErrorKind::Limit, error).with_hint("raise --memory"),
            _ => error,
        });
        self.archive.record_member(member, result)
    }

    fn on_source_consumed(&self, byte_count: u64) {
        self.archive.context.control.progress.source_bytes_done.fetch_add(byte_count, Relaxed);
    }

    fn warn(&self, message: &str) {
        self.archive.context.control.emit(Event::Warning { source: &self.archive.source.url, message });
    }
}

impl NestedVisitor for InspectionVisitor<'_> {
    fn may_open(&self, member: &Member) -> bool {
        self.archive.context.options.filters.may_contain_selected_members(&member.path)
    }

    fn on_inner_archive_failed(&self, archive: &Member, _: &str, error: Error) -> Result<()> {
        self.archive.record_member(archive, Err(error))
    }
}
