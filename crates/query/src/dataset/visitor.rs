//! Reads the files of a dataset through the engine, which decompresses objects and walks archives.
//!
//! A visit succeeds only if every selected file was read to its end, or the callback ended the visit early.

use std::collections::HashSet;
use std::io::Read;
use std::ops::ControlFlow;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use s3unpack_archive::codec::{Reservation, Resources};
use s3unpack_archive::format::{self, MemberKind};
use s3unpack_core::{ErrorKind, Result};
use s3unpack_engine::{Control, Event, Inspector, Member};

use crate::dataset::discovery::{Dataset, MAX_CONCURRENT_READS};
use crate::dataset::file::{DataFile, FileFormat};
use crate::dataset::selection::DatasetObject;
use crate::error::QueryError;

/// The throughput of one decoder cannot saturate more than this number of parser threads.
const MAX_PARSER_THREAD_COUNT: usize = 8;

impl Dataset {
    /// Calls `read_file` with `state` for each file in `object`, in order, on a blocking thread. Returns the final
    /// state. Dropping the future cancels the visit.
    pub async fn visit_object<S, F>(self: &Arc<Self>, object: &DatasetObject, state: S, read_file: F) -> Result<S>
    where
        S: Send + 'static,
        F: Fn(&mut S, &Self, DataFile<'_>) -> Result<ControlFlow<()>> + Send + Sync + 'static,
    {
        let stop = self.control.stop.child_token();
        let _cancel_on_drop = stop.clone().drop_guard();
        let dataset = Arc::clone(self);
        let forward_warning = move |event: Event<'_>| {
            if let Event::Warning { message, .. } = event {
                dataset.emit_warning(message);
            }
        };
        let control = Control { stop, observer: Some(Arc::new(forward_warning)), ..Control::default() };
        let visitor = Arc::new(FileVisitor {
            dataset: Arc::clone(self),
            object: object.clone(),
            visited_paths: Mutex::default(),
            state: Mutex::new(Some(state)),
            early_result: Mutex::default(),
            read_file,
        });
        let report = self.engine.inspect(&object.location, &self.job_config, &control, Arc::clone(&visitor) as _).await;
        let early_result = visitor.early_result.lock().take();
        if let Some(result) = early_result {
            result?;
        } else {
            let report = report?.into_result()?;
            if !report.is_success() {
                return Err(QueryError::IncompleteRead { location: object.location.to_string() }.into());
            }
            if report.skipped_objects > 0 {
                let location = object.location.to_string();
                return Err(QueryError::SkippedObjects { location, skipped_count: report.skipped_objects }.into());
            }
        }
        Ok(visitor.state.lock().take().expect("only this function takes the state"))
    }

    /// Visits every object with its own default state, and returns the final states in the order of the objects.
    pub async fn visit_all_objects<S, F>(self: &Arc<Self>, read_file: F) -> Result<Vec<S>>
    where
        S: Default + Send + 'static,
        F: Fn(&mut S, &Self, DataFile<'_>) -> Result<ControlFlow<()>> + Copy + Send + Sync + 'static,
    {
        let mut states = Vec::new();
        for objects in self.group_objects() {
            let visits: Vec<_> = (objects.iter())
                .map(|object| self.visit_object(object, S::default(), read_file).map(ignore_memory_contention))
                .collect();
            let concurrent_states: Vec<_> = stream::iter(visits).buffered(MAX_CONCURRENT_READS).try_collect().await?;
            for (object, state) in objects.iter().zip(concurrent_states) {
                states.push(match state {
                    Some(state) => state,
                    // Retry after `MemoryContention`: the concurrent visits have released their reservations.
                    None => self.visit_object(object, S::default(), read_file).await?,
                });
            }
        }
        Ok(states)
    }
}

fn ignore_memory_contention<S>(result: Result<S>) -> Result<Option<S>> {
    match result {
        Err(error) if error.kind() == ErrorKind::MemoryContention => Ok(None),
        result => result.map(Some),
    }
}

struct FileVisitor<S, F> {
    dataset: Arc<Dataset>,
    object: DatasetObject,
    visited_paths: Mutex<HashSet<String>>,
    /// `None` after the visit has returned.
    state: Mutex<Option<S>>,
    /// Set if `read_file` fails or ends the visit before the last member.
    early_result: Mutex<Option<Result<()>>>,
    read_file: F,
}

impl<S, F> FileVisitor<S, F>
where
    F: Fn(&mut S, &Dataset, DataFile<'_>) -> Result<ControlFlow<()>>,
{
    /// Returns whether `member` is the object's entire content. The engine names such a member after the object.
    fn is_entire_object(&self, member: &Member) -> bool {
        let file_name = self.object.path.rsplit('/').next().unwrap_or_default();
        member.index == 0 && (member.path == file_name || member.path == format::get_stream_name(file_name))
    }

    fn visit_member(
        &self,
        member: &Member,
        input: &mut dyn Read,
        resources: &dyn Resources,
    ) -> Result<ControlFlow<()>> {
        let location = &self.object.location;
        let name =
            if self.is_entire_object(member) { location.to_string() } else { format!("{location}!{}", member.path) };
        // `accepts_file` ignores compression suffixes, so a selected member without a format is a compressed file.
        let Some(format) = FileFormat::from_path(&member.path, &self.dataset.options) else {
            return Err(QueryError::NestedArchive { file: name }.into());
        };
        self.dataset.check_file_format(format, &name)?;
        // In a tar the last member with a path replaces the earlier ones, but their rows have already been used.
        if !self.visited_paths.lock().insert(member.path.clone()) {
            return Err(QueryError::DuplicateMember { file: name }.into());
        }
        let mut state = self.state.lock();
        let Some(state) = state.as_mut() else { return Ok(ControlFlow::Break(())) };
        let file = DataFile { name: &name, format, input, resources: &ParserResources(resources) };
        (self.read_file)(state, &self.dataset, file).map_err(|error| error.with_context(&name))
    }
}

impl<S: Send + 'static, F> Inspector for FileVisitor<S, F>
where
    F: Fn(&mut S, &Dataset, DataFile<'_>) -> Result<ControlFlow<()>> + Send + Sync + 'static,
{
    fn requires_archive_order(&self) -> bool {
        true
    }

    fn accepts_non_archives(&self) -> bool {
        true
    }

    fn should_read(&self, _: &str, member: &Member) -> bool {
        if member.kind != MemberKind::File {
            return false;
        }
        let is_selected_object =
            self.is_entire_object(member) && self.dataset.get_object_format(&self.object).is_some();
        is_selected_object || self.dataset.accepts_file(&member.path)
    }

    fn read(&self, _: &str, member: &Member, input: &mut dyn Read, resources: &dyn Resources) -> Result<()> {
        let result = self.visit_member(member, input, resources);
        if result == Ok(ControlFlow::Continue(())) {
            return Ok(());
        }
        // The engine continues with the next member after most errors, but `ErrorKind::Stopped` ends the archive.
        self.early_result.lock().get_or_insert(result.map(drop));
        Err(QueryError::Interrupted.into())
    }
}

/// The engine's memory budget, with at most `MAX_PARSER_THREAD_COUNT` threads.
struct ParserResources<'a>(&'a dyn Resources);

impl Resources for ParserResources<'_> {
    fn thread_count(&self) -> usize {
        self.0.thread_count().min(MAX_PARSER_THREAD_COUNT)
    }

    fn reserve(&self, bytes: u64, purpose: &str) -> Result<Reservation> {
        self.0.reserve(bytes, purpose)
    }

    fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        self.0.try_reserve(bytes)
    }
}
