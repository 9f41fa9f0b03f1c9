//! Fetches the state objects that earlier runs stored for one source.

use s3unpack_core::Result;
use s3unpack_store::{Cancellation, ObjectInfo};

use super::retry_hints::RetryHints;
use crate::job::Shard;
use crate::provenance::{Origin, RunIdentity};
use crate::run::JobContext;
use crate::source::SourceObject;
use crate::state::{LoadedCheckpoint, Manifest, StateKeys};

pub(super) struct PriorState {
    pub keys: StateKeys,
    pub manifest: Option<Manifest>,
    /// The report of this run's shard.
    pub shard_report: Option<Manifest>,
    /// The source's checkpoint, or the shard's checkpoint if this run is a shard.
    pub checkpoint: Option<LoadedCheckpoint>,
}

impl PriorState {
    /// Returns a `PriorState` with no manifest, shard report or checkpoint.
    pub fn create_empty(job: &JobContext, source: &SourceObject) -> Self {
        Self {
            keys: StateKeys::new(&job.state_prefix, &source.url),
            manifest: None,
            shard_report: None,
            checkpoint: None,
        }
    }

    /// Loads the state of `source`. The default state keys belong to the first source that was expanded with this URL.
    /// A source with the same URL and a different qualifier uses qualified keys.
    pub async fn load(
        job: &JobContext,
        source: &SourceObject,
        hints: &RetryHints,
        cancellation: &Cancellation,
    ) -> Result<Self> {
        let origin = job.identify_version(source, &ObjectInfo::default(), hints.noncurrent_version_id());
        let default_keys = StateKeys::new(&job.state_prefix, &source.url);
        if hints.noncurrent_version_id().is_none() {
            let state = Self::load_at(default_keys.clone(), hints.shard, cancellation).await?;
            if state.belongs_to(&origin) {
                return Ok(state);
            }
        }
        let qualified_keys =
            default_keys.with_qualifier(&job.state_prefix, origin.qualifiers.unwrap_or_default().source);
        Self::load_at(qualified_keys, hints.shard, cancellation).await
    }

    async fn load_at(keys: StateKeys, shard: Option<Shard>, cancellation: &Cancellation) -> Result<Self> {
        let source_keys = keys.with_store(|store| store.with_cancellation(cancellation));
        let shard_keys = shard.map(|shard| source_keys.with_shard(shard));
        let load_shard_report = async {
            match &shard_keys {
                Some(shard_keys) => Manifest::load(shard_keys.get_report_ref()).await,
                None => Ok(None),
            }
        };
        let (manifest, shard_report, checkpoint) = tokio::try_join!(
            Manifest::load(source_keys.get_manifest_ref()),
            load_shard_report,
            LoadedCheckpoint::load(shard_keys.as_ref().unwrap_or(&source_keys)),
        )?;
        Ok(Self { keys, manifest, shard_report, checkpoint })
    }

    fn belongs_to(&self, origin: &Origin) -> bool {
        let checkpoint_identity = self.checkpoint.as_ref().map(|checkpoint| checkpoint.content().identity);
        self.iter_record_identities().chain(checkpoint_identity).all(|identity| identity.origin.is_same_source(origin))
    }

    /// Returns the identities of the manifest and of the shard's report.
    pub fn iter_record_identities(&self) -> impl Iterator<Item = RunIdentity> {
        self.manifest.iter().chain(&self.shard_report).map(|record| record.header.identity)
    }

    /// Returns the manifest if its identity matches `identity`.
    pub fn find_current_manifest(&self, identity: &RunIdentity) -> Option<&Manifest> {
        self.manifest.as_ref().filter(|manifest| manifest.header.identity.matches(identity))
    }
}
