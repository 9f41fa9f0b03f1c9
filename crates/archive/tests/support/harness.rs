//! Runs the walker on bytes in memory, and collects the members. The fuzz targets include this file too.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use s3unpack_archive::codec::{Reservation, Resources};
use s3unpack_archive::format::{self, Format, MemberKind, ReadConfig};
use s3unpack_archive::walker::{
    ContainerInfo, GrowableReservation, Member, MemberAction, MemberBody, NestedVisitor, NoopParallelReadLimiter,
    OutputLimiter, SkipRead, SourceReader, Visitor, WalkResources, WalkSource, Walker,
};
use s3unpack_core::{Error, ErrorKind, Result};

pub const PASSWORD: &str = "it's $ecret";
const DEFAULT_MEMORY_LIMIT: u64 = 128 << 20;

/// The parameters of one walk.
#[derive(Clone)]
pub struct WalkOptions {
    pub config: ReadConfig,
    /// The source returns at most this many bytes per read, and members are read with a buffer of this length.
    pub chunk_len: usize,
    pub has_random_access: bool,
    pub max_depth: u8,
    /// If 0, members are read on the calling thread.
    pub worker_count: usize,
    pub resources: BoundedResources,
}

impl Default for WalkOptions {
    fn default() -> Self {
        let password = Some(PASSWORD.to_owned().into());
        Self {
            config: ReadConfig { password, max_output: Some(64 << 20), ..ReadConfig::default() },
            chunk_len: 8192,
            has_random_access: true,
            max_depth: 0,
            worker_count: 0,
            resources: BoundedResources::new(DEFAULT_MEMORY_LIMIT),
        }
    }
}

impl WalkOptions {
    /// Returns the default options, with `configure` applied to their `config`.
    pub fn with_config(configure: impl FnOnce(&mut ReadConfig)) -> Self {
        let mut options = Self::default();
        configure(&mut options.config);
        options
    }
}

/// A member, with its bytes or the error that reading it returned. Only a file has bytes.
#[derive(Debug, PartialEq)]
pub struct CollectedMember {
    pub index: u64,
    pub path: String,
    pub lineage: Option<String>,
    pub kind: MemberKind,
    pub data: Result<Vec<u8>>,
}

/// The container info, members and warnings that the visitor received in one walk.
#[derive(Debug, Default)]
pub struct WalkOutput {
    pub container: Option<ContainerInfo>,
    /// The members, in ascending order of their indexes.
    pub members: Vec<CollectedMember>,
    pub warnings: Vec<String>,
}

/// Detects the format of `bytes`, and collects their members.
pub fn walk_archive(file_name: &str, bytes: &[u8], options: &WalkOptions) -> Result<WalkOutput> {
    let head = &bytes[..bytes.len().min(format::DETECTION_LEN)];
    let format = format::detect_format(file_name, head, true)?
        .ok_or_else(|| Error::corrupt(format!("no archive format was detected for {file_name:?}")))?;
    walk_as_format(format, file_name, bytes, options)
}

/// Collects the members of `bytes`, which are in `format`.
pub fn walk_as_format(format: Format, file_name: &str, bytes: &[u8], options: &WalkOptions) -> Result<WalkOutput> {
    let collector = MemberCollector { buffer_len: options.chunk_len.min(64 << 10), output: Mutex::default() };
    let source = ChunkedSource::new(bytes.into(), options);
    walk_with_visitor(format, file_name, source, options, &collector)?;
    let mut output = collector.output.into_inner().unwrap();
    output.members.sort_by_key(|member| member.index);
    Ok(output)
}

/// Passes the members of `source`, and of its inner archives up to `options.max_depth`, to `visitor`.
pub fn walk_with_visitor(
    format: Format,
    file_name: &str,
    source: ChunkedSource,
    options: &WalkOptions,
    visitor: &dyn NestedVisitor,
) -> Result<()> {
    let source = Arc::new(source);
    let limiter = OutputLimiter::new(source.clone(), &options.config, 0);
    let parallel_reads = NoopParallelReadLimiter::new(options.worker_count);
    let mut walker = Walker::new(&options.config, &limiter, Box::new(options.resources.clone()));
    if options.worker_count > 0 {
        walker.parallel_reads = Some(&parallel_reads);
    }
    let visitor = OpeningVisitor { inner: visitor, max_depth: options.max_depth };
    walker.walk_source(&*source, file_name, Some(format), None, &visitor)
}

/// Opens each top-level member that is an archive, as the engine does for `--nested`.
struct OpeningVisitor<'a> {
    inner: &'a dyn NestedVisitor,
    max_depth: u8,
}

impl Visitor for OpeningVisitor<'_> {
    fn on_container(&self, info: &ContainerInfo) -> Result<()> {
        self.inner.on_container(info)
    }

    fn is_selected(&self, member: &Member) -> bool {
        self.inner.is_selected(member)
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        if self.max_depth > 0 && member.is_readable() {
            return Ok(MemberAction::Read(None));
        }
        self.inner.select_action(member)
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        match self.max_depth {
            0 => self.inner.read_member(member, body),
            max_depth => body.walker.open_member(member, body.reader, max_depth, self.inner),
        }
    }

    fn warn(&self, message: &str) {
        self.inner.warn(message);
    }
}

struct MemberCollector {
    buffer_len: usize,
    output: Mutex<WalkOutput>,
}

impl MemberCollector {
    fn add_member(&self, member: &Member, data: Result<Vec<u8>>) {
        let Member { index, path, lineage, kind, .. } = member.clone();
        self.output.lock().unwrap().members.push(CollectedMember { index, path, lineage, kind, data });
    }

    fn read_data(&self, reader: &mut dyn Read) -> Result<Vec<u8>> {
        let mut buffer = vec![0; self.buffer_len];
        let mut data = Vec::new();
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(data),
                Ok(len) => data.extend_from_slice(&buffer[..len]),
                Err(error) => {
                    assert!(reader.read(&mut [0]).is_err(), "the reader succeeded after the error {error}");
                    return Err(error.into());
                }
            }
        }
    }
}

impl Visitor for MemberCollector {
    fn on_container(&self, info: &ContainerInfo) -> Result<()> {
        self.output.lock().unwrap().container = Some(info.clone());
        Ok(())
    }

    fn is_selected(&self, _member: &Member) -> bool {
        true
    }

    fn select_action(&self, member: &Member) -> Result<MemberAction> {
        if member.is_readable() {
            return Ok(MemberAction::Read(None));
        }
        self.add_member(member, member.name_error.clone().map_or(Ok(Vec::new()), Err));
        Ok(MemberAction::Skip)
    }

    fn read_member(&self, member: &Member, body: MemberBody<'_>) -> Result<()> {
        self.add_member(member, self.read_data(body.reader));
        Ok(())
    }

    fn warn(&self, message: &str) {
        self.output.lock().unwrap().warnings.push(message.into());
    }
}

impl NestedVisitor for MemberCollector {
    fn may_open(&self, _member: &Member) -> bool {
        true
    }

    fn on_inner_archive_failed(&self, archive: &Member, _member_prefix: &str, error: Error) -> Result<()> {
        self.add_member(archive, Err(error));
        Ok(())
    }
}

/// A source whose readers return at most `chunk_len` bytes at a time.
pub struct ChunkedSource {
    bytes: Vec<u8>,
    chunk_len: usize,
    has_random_access: bool,
}

impl ChunkedSource {
    pub fn new(bytes: Vec<u8>, options: &WalkOptions) -> Self {
        Self { bytes, chunk_len: options.chunk_len, has_random_access: options.has_random_access }
    }
}

impl WalkSource for ChunkedSource {
    fn size(&self) -> Option<u64> {
        self.has_random_access.then_some(self.bytes.len() as u64)
    }

    fn has_random_access(&self) -> bool {
        self.has_random_access
    }

    fn furthest_offset(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Panics if a bounded `range` is outside `self.bytes`, which indicates that a parser did not validate an offset.
    fn open_range(&self, range: Range<u64>) -> Result<Box<dyn SourceReader + '_>> {
        let end = if range.end == u64::MAX { self.bytes.len() } else { range.end as usize };
        Ok(Box::new(ChunkedReader { bytes: &self.bytes[range.start as usize..end], chunk_len: self.chunk_len }))
    }
}

struct ChunkedReader<'a> {
    bytes: &'a [u8],
    chunk_len: usize,
}

impl Read for ChunkedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}

impl BufRead for ChunkedReader<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(&self.bytes[..self.chunk_len.min(self.bytes.len())])
    }

    fn consume(&mut self, len: usize) {
        self.bytes = &self.bytes[len..];
    }
}

impl SkipRead for ChunkedReader<'_> {
    fn skip(&mut self, len: u64) -> io::Result<u64> {
        self.bytes.skip(len)
    }
}

/// One decoder thread and a memory budget. Clones share the budget.
#[derive(Clone)]
pub struct BoundedResources {
    budget: Arc<MemoryBudget>,
    /// The time at which the walk is cancelled.
    pub deadline: Option<Instant>,
}

struct MemoryBudget {
    limit: u64,
    reserved_bytes: AtomicU64,
    peak_reserved_bytes: AtomicU64,
}

impl BoundedResources {
    pub fn new(limit: u64) -> Self {
        let budget = MemoryBudget { limit, reserved_bytes: 0.into(), peak_reserved_bytes: 0.into() };
        Self { budget: Arc::new(budget), deadline: None }
    }

    pub fn peak_reserved_bytes(&self) -> u64 {
        self.budget.peak_reserved_bytes.load(Relaxed)
    }

    fn create_reservation(&self) -> BudgetReservation {
        BudgetReservation { budget: Arc::clone(&self.budget), size: 0 }
    }
}

impl Resources for BoundedResources {
    fn thread_count(&self) -> usize {
        1
    }

    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
        let mut reservation = self.create_reservation();
        reservation.grow_to(bytes).map_err(|error| error.with_context(purpose))?;
        Ok(Box::new(reservation))
    }

    fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        self.reserve(bytes, "optional memory").ok()
    }
}

impl WalkResources for BoundedResources {
    fn fork_for_thread(&self) -> Box<dyn WalkResources> {
        Box::new(self.clone())
    }

    fn fork_for_nested_decoder(&self) -> Box<dyn WalkResources> {
        Box::new(self.clone())
    }

    fn max_reservation_size(&self) -> u64 {
        self.budget.limit
    }

    fn create_growable_reservation(&self) -> Box<dyn GrowableReservation> {
        Box::new(self.create_reservation())
    }

    fn check_cancellation(&self) -> Result<()> {
        if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Error::new(ErrorKind::Stopped, "the walk's deadline has passed"));
        }
        Ok(())
    }
}

struct BudgetReservation {
    budget: Arc<MemoryBudget>,
    size: u64,
}

impl GrowableReservation for BudgetReservation {
    fn grow_to(&mut self, total_bytes: u64) -> Result<()> {
        let MemoryBudget { limit, reserved_bytes, peak_reserved_bytes } = &*self.budget;
        let added_bytes = total_bytes.saturating_sub(self.size);
        let add_within_limit = |reserved: u64| reserved.checked_add(added_bytes).filter(|total| total <= limit);
        let Ok(previous_bytes) = reserved_bytes.fetch_update(Relaxed, Relaxed, add_within_limit) else {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("{total_bytes} bytes exceed the budget of {limit} bytes"),
            ));
        };
        peak_reserved_bytes.fetch_max(previous_bytes + added_bytes, Relaxed);
        self.size += added_bytes;
        Ok(())
    }
}

impl Drop for BudgetReservation {
    fn drop(&mut self) {
        self.budget.reserved_bytes.fetch_sub(self.size, Relaxed);
    }
}
