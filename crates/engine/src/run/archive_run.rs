//! A run together with its opened source.

use std::collections::HashSet;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use s3unpack_archive::format::{Format, has_container_suffix};
use s3unpack_archive::walker::ContainerInfo;
use s3unpack_core::Result;
use s3unpack_store::ObjectInfo;
use tokio_util::task::TaskTracker;

use super::context::RunContext;
use super::key_queue::KeyQueue;
use super::source_guard::SourceGuard;
use crate::naming::KeyNamer;
use crate::output::WriteContext;
use crate::provenance::{Fingerprint, MEMBER_FIELD, Provenance, SOURCE_FIELD, VERSION_FIELD, encode_metadata_value};
use crate::source::SourceContent;
use crate::state::Manifest;

/// After an existing object is detected, each PUT is preceded by a HEAD until this many HEADs have found no object.
const HEAD_BEFORE_PUT_COUNT: i32 = 64;

/// One version of a source, after the first request.
pub(crate) struct OpenedSource {
    pub info: ObjectInfo,
    /// `Err` if the version exists but is unreadable, as in Glacier. The error is reported only if a walk is needed.
    pub content: Result<Arc<SourceContent>>,
    /// `None` for an object that is not an archive, or cannot be read.
    pub format: Option<Format>,
    /// The run reads a specific version ID or a URL.
    pub is_version_fixed: bool,
}

impl OpenedSource {
    /// Returns whether the source may be a single stream or file. Only the walk detects whether a stream contains a
    /// tar.
    pub fn may_be_single_member(&self, file_name: &str) -> bool {
        matches!(self.format, None | Some(Format::Stream(_))) && !has_container_suffix(file_name)
    }
}

/// The result of a HEAD of the key that a source would have as a single stream.
#[derive(Clone, Debug)]
pub(crate) struct OutputProbe {
    /// The probed key, relative to DEST.
    pub key: String,
    pub object: Option<ObjectInfo>,
}

impl OutputProbe {
    pub fn get_provenance(&self) -> Option<Provenance> {
        Provenance::from_object(self.object.as_ref()?)
    }
}

pub(crate) struct ArchiveRun {
    pub context: RunContext,
    pub opened: OpenedSource,
    pub namer: KeyNamer,
    pub guard: SourceGuard,
    pub output_probe: Option<OutputProbe>,
    /// Set when the first walk starts.
    pub container: OnceLock<ContainerInfo>,
    pub write_context: WriteContext,
    /// The tasks that wait for a member's outputs and then commit it.
    pub member_tasks: TaskTracker,
    pub key_queue: KeyQueue,
    /// The source bytes that walks have consumed, over all attempts for this source.
    pub consumed_bytes: Arc<AtomicU64>,
    head_before_put_count: AtomicI32,
    /// The hashed keys and ETags of other sources' objects whose bytes compared equal to an output.
    equal_objects: Mutex<HashSet<Fingerprint>>,
    /// The URLs of the sources that wrote the `equal_objects`, since the last call of `take_adopted_source_urls`.
    adopted_source_urls: Mutex<HashSet<String>>,
    source_metadata: Vec<(&'static str, String)>,
}

impl ArchiveRun {
    pub fn new(
        context: RunContext,
        opened: OpenedSource,
        namer: KeyNamer,
        manifest: Option<&Manifest>,
        output_probe: Option<OutputProbe>,
        consumed_bytes: Arc<AtomicU64>,
    ) -> Self {
        let mut source_metadata = vec![(SOURCE_FIELD, encode_metadata_value(&context.source.url))];
        if !opened.info.etag.is_empty() {
            source_metadata.push((VERSION_FIELD, encode_metadata_value(&opened.info.etag)));
        }
        let may_have_outputs = manifest.is_some() || context.has_prior_checkpoint;
        Self {
            guard: SourceGuard::new(&context, opened.info.clone(), opened.is_version_fixed, manifest),
            write_context: context.job.resources.create_write_context(&context.job.dest),
            context,
            opened,
            namer,
            output_probe,
            container: OnceLock::new(),
            member_tasks: TaskTracker::new(),
            key_queue: KeyQueue::default(),
            consumed_bytes,
            head_before_put_count: AtomicI32::new(if may_have_outputs { HEAD_BEFORE_PUT_COUNT } else { 0 }),
            equal_objects: Mutex::default(),
            adopted_source_urls: Mutex::default(),
            source_metadata,
        }
    }

    /// Returns whether the walk has detected that the source is a single stream or file.
    pub fn is_single_member(&self) -> bool {
        self.container.get().is_some_and(|container| container.is_single_member)
    }

    /// Returns whether the run writes a manifest. If false, the single output's metadata records completion.
    pub fn writes_manifest(&self) -> bool {
        self.container.get().is_some_and(|container| !container.is_single_member)
            || self.context.job.requires_manifest()
            || self.guard.loaded_manifest_etag().is_some()
    }

    /// Returns a prefix, relative to DEST, that contains every output.
    pub fn get_output_prefix(&self, is_single_member: bool) -> String {
        match self.context.job.options.sink_properties.relocates_members {
            true => String::new(),
            false => self.namer.get_common_prefix(is_single_member),
        }
    }

    /// Returns whether the store can copy stored members from the source.
    pub fn can_copy_members(&self) -> bool {
        let copy_origin = self.opened.content.as_ref().ok().and_then(|content| content.get_copy_origin());
        copy_origin.is_some_and(|(origin, _)| self.context.job.dest.store.backend().can_copy_from(&origin))
            && !self.context.log.get_pass_state().is_copy_rejected
    }

    pub fn build_metadata(&self, member_path: Option<&str>, provenance: &Provenance) -> Vec<(&'static str, String)> {
        let member_field = member_path.map(|path| (MEMBER_FIELD, encode_metadata_value(path)));
        self.source_metadata.iter().cloned().chain(member_field).chain(provenance.to_metadata()).collect()
    }

    /// Returns whether an existing object was detected recently, so that a HEAD is likely to avoid a rejected PUT.
    pub fn should_head_before_put(&self) -> bool {
        self.head_before_put_count.load(Relaxed) > 0
    }

    pub fn record_existing_object(&self) {
        self.head_before_put_count.store(HEAD_BEFORE_PUT_COUNT, Relaxed);
    }

    pub fn record_absent_object(&self) {
        self.head_before_put_count.fetch_sub(1, Relaxed);
    }

    pub fn take_adopted_source_urls(&self) -> HashSet<String> {
        std::mem::take(&mut self.adopted_source_urls.lock())
    }

    /// Records that the run rewrites an equal, unverified object of the source at `source_url`.
    pub fn record_adopted_object(&self, key: &str, etag: &str, source_url: String) {
        self.adopted_source_urls.lock().insert(source_url);
        self.equal_objects.lock().insert(Fingerprint::from_text(&format!("{key}\0{etag}")));
    }

    pub fn is_known_equal_object(&self, key: &str, etag: &str) -> bool {
        self.equal_objects.lock().contains(&Fingerprint::from_text(&format!("{key}\0{etag}")))
    }
}
