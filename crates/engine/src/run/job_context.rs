//! The state that all archives of one job share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use s3unpack_archive::format::ReadConfig;
use s3unpack_core::{Error, Result};
use s3unpack_store::{Cancellation, Location, LocationRole, ObjectInfo, ObjectRef};
use serde_json::json;
use tokio::runtime::Handle;

use crate::config::ValidatedOptions;
use crate::job::{Control, Job};
use crate::naming::KeyNamer;
use crate::provenance::{Fingerprint, Origin, OriginQualifiers, RunIdentity};
use crate::report::Event;
use crate::resources::EngineResources;
use crate::shutdown::ShutdownTimer;
use crate::sink::{MemberRouter, SinkContext};
use crate::source::SourceObject;
use crate::state::STATE_DIRECTORY;

/// The job's locations, opened in their stores.
pub(crate) struct JobLocations {
    pub source: ObjectRef,
    /// The DEST prefix.
    pub dest: ObjectRef,
    /// The prefix of the state objects.
    pub state: ObjectRef,
}

impl JobLocations {
    pub async fn open(resources: &EngineResources, job: &Job, options: &ValidatedOptions) -> Result<Self> {
        for (name, location) in [("DEST", Some(&job.dest)), ("--state", options.write.state.as_ref())] {
            if let Some(url @ Location::Http(_)) = location {
                return Err(Error::usage(format!("invalid {name} {url}: expected an S3 prefix or a local directory")));
            }
        }
        if options.write.delete_source && matches!(job.source, Location::Http(_)) {
            return Err(Error::usage(format!("--delete-source cannot delete URL {}", job.source)));
        }
        let (source, dest) = tokio::try_join!(
            resources.open_location(&job.source, LocationRole::Source),
            resources.open_location(&job.dest, LocationRole::Dest)
        )?;
        let dest = dest.into_prefix();
        let state = match &options.write.state {
            Some(state) => resources.open_location(state, LocationRole::Dest).await?.into_prefix(),
            None => dest.join(&format!("{STATE_DIRECTORY}/")),
        };
        if get_relative_key(&state, &dest).is_some() {
            let message = format!("--state {} must not be DEST {} or a prefix of DEST", state.url(), dest.url());
            return Err(Error::usage(message));
        }
        Ok(Self { source, dest, state })
    }
}

pub(crate) struct JobContext {
    pub resources: Arc<EngineResources>,
    pub options: Arc<ValidatedOptions>,
    pub read_config: ReadConfig,
    pub request: Job,
    pub control: Control,
    pub shutdown: ShutdownTimer,
    pub router: Box<dyn MemberRouter>,
    pub dest: ObjectRef,
    pub state_prefix: ObjectRef,
    /// A random job ID, which is stored in the provenance of each object that this job writes.
    pub id: Fingerprint,
    /// The prefix that contains the job's other sources, once it is known.
    pub sibling_prefix: OnceLock<ObjectRef>,
    /// The endpoint or URL query identity that distinguishes this job's sources from other sources with the same URL.
    /// Empty if neither applies.
    pub source_qualifier: String,
    /// DEST contained no object when the job started, so the requests that check for existing outputs can be omitted.
    was_dest_empty: AtomicBool,
    /// The number of runs that have stored work which the next job will not repeat, or that wait for another run.
    progress_count: AtomicU64,
}

impl JobContext {
    pub fn new(
        resources: &Arc<EngineResources>,
        options: &Arc<ValidatedOptions>,
        read_config: &ReadConfig,
        request: &Job,
        control: &Control,
        shutdown: ShutdownTimer,
        locations: &JobLocations,
    ) -> Result<Self> {
        let router = options.sink.create_router(SinkContext {
            source: request.source.clone(),
            dest: request.dest.clone(),
            dest_prefix: locations.dest.clone(),
            connector: Arc::clone(&resources.connector),
            runtime: Handle::current(),
        })?;
        let source_endpoint = locations.source.store.backend().endpoint();
        let source_qualifier = match &request.source {
            Location::S3 { .. } if source_endpoint != locations.dest.store.backend().endpoint() => {
                source_endpoint.unwrap_or("aws").to_owned()
            }
            location => location.query_identity().unwrap_or_default(),
        };
        Ok(Self {
            resources: Arc::clone(resources),
            options: Arc::clone(options),
            read_config: read_config.clone(),
            request: request.clone(),
            control: control.clone(),
            shutdown,
            router,
            dest: locations.dest.clone(),
            state_prefix: locations.state.clone(),
            id: Fingerprint(fastrand::u64(..)),
            sibling_prefix: OnceLock::new(),
            source_qualifier,
            was_dest_empty: AtomicBool::new(false),
            progress_count: AtomicU64::new(0),
        })
    }

    pub fn cancellation(&self) -> &Cancellation {
        &self.shutdown.cancellation
    }

    pub fn is_dry_run(&self) -> bool {
        self.options.write.dry_run
    }

    pub fn is_url_source(&self) -> bool {
        matches!(self.request.source, Location::Http(_))
    }

    /// Returns whether the source is a URL and the key template has a time field. Each poll then writes separate keys,
    /// and the outputs of earlier polls are never stale.
    pub fn is_poll(&self) -> bool {
        self.is_url_source() && self.options.uses_time
    }

    /// Returns whether a single stream gets a manifest, although it has only one output.
    pub fn requires_manifest(&self) -> bool {
        self.options.transforms_members() || self.request.source_prefix.is_some()
    }

    /// Returns whether `object` is under DEST or the state prefix.
    pub fn is_output(&self, object: &ObjectRef) -> bool {
        get_relative_key(&self.dest, object).is_some() || get_relative_key(&self.state_prefix, object).is_some()
    }

    pub fn was_dest_empty(&self) -> bool {
        self.was_dest_empty.load(Relaxed)
    }

    /// Returns whether no state object existed when the job started.
    pub fn is_state_known_empty(&self) -> bool {
        self.was_dest_empty() && self.options.write.state.is_none()
    }

    pub fn set_dest_empty(&self, is_empty: bool) {
        self.was_dest_empty.store(is_empty, Relaxed);
    }

    pub fn add_progress(&self) {
        self.progress_count.fetch_add(1, Relaxed);
    }

    pub fn remove_progress(&self) {
        self.progress_count.fetch_sub(1, Relaxed);
    }

    pub fn has_made_progress(&self) -> bool {
        self.progress_count.load(Relaxed) > 0
    }

    pub fn emit_warning(&self, source_url: &str, message: &str) {
        self.control.emit(Event::Warning { source: source_url, message });
    }

    /// Returns the origin of the source version in `info`, with `options` set to 0. `noncurrent_version_id` is added to
    /// the source qualifier, so that a noncurrent version never replaces the current version's outputs.
    pub fn identify_version(
        &self,
        source: &SourceObject,
        info: &ObjectInfo,
        noncurrent_version_id: Option<&str>,
    ) -> Origin {
        let hash_unless_empty =
            |text: &str| if text.is_empty() { Fingerprint(0) } else { Fingerprint::from_text(text) };
        let qualifiers = OriginQualifiers {
            source: hash_unless_empty(&format!(
                "{}{}",
                self.source_qualifier,
                noncurrent_version_id.unwrap_or_default()
            )),
            version: hash_unless_empty(info.revision.as_deref().unwrap_or_default()),
        };
        Origin {
            source: Fingerprint::from_text(&source.url),
            // A web server that sends no validator may send new content each time.
            version: if info.etag.is_empty() { self.id } else { Fingerprint::from_text(&info.etag) },
            options: Fingerprint(0),
            qualifiers: Some(qualifiers),
        }
    }

    pub fn create_namer(&self, source: &SourceObject, time: SystemTime) -> KeyNamer {
        let options = &self.options;
        let template = options.key_template.as_ref();
        KeyNamer::new(source.directory.as_deref(), &source.file_name, time, options.write.strip_components, template)
    }

    /// Adds the job's options to `version`. The hashed text is stored in every output, so it must not change.
    pub fn identify_run(&self, version: Origin, namer: &KeyNamer) -> RunIdentity {
        let options = &self.options;
        let mut filter_values = vec![json!(options.read.include), json!(options.read.exclude)];
        let mut option_values = vec![json!(namer.describe_layout()), json!(options.output_options)];
        // The outputs of an inner archive are ranked among the selected ones, so the filters affect their provenance.
        if options.read.nested > 0 {
            option_values.extend(filter_values.clone());
        }
        // Several DESTs may share one `--state`, and must not accept each other's manifests.
        filter_values.extend(options.write.state.as_ref().map(|_| json!(self.dest.url())));
        let hash_values = |values: Vec<_>| Fingerprint::from_text(&json!(values).to_string());
        RunIdentity {
            origin: Origin { options: hash_values(option_values), ..version },
            filters: hash_values(filter_values),
        }
    }
}

/// Returns the key of `object` relative to `prefix`, if `object` is under `prefix` directly or through a symbolic link.
/// `prefix` and `object` may have been opened with different credentials.
pub(crate) fn get_relative_key(prefix: &ObjectRef, object: &ObjectRef) -> Option<String> {
    let prefix_backend = prefix.store.backend();
    let object_backend = object.store.backend();
    if prefix_backend.endpoint() != object_backend.endpoint()
        || prefix_backend.capabilities().is_local != object_backend.capabilities().is_local
    {
        return None;
    }
    // The URL of a root directory may lack the final slash.
    let terminate_root = |url: String, key: &str| if key.is_empty() && !url.ends_with('/') { url + "/" } else { url };
    let prefix_url = terminate_root(prefix.url(), &prefix.key);
    let strip_prefix = |url| terminate_root(url, &object.key).strip_prefix(&prefix_url).map(str::to_owned);
    strip_prefix(object_backend.resolve_url(&object.key)).or_else(|| strip_prefix(object.url()))
}
