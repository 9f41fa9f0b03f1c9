//! The checks that precede every change to the outputs or manifest of an earlier run.
//!
//! A run replaces or deletes an existing output only while it holds the lease, and after it has verified that its
//! source version is current. The run of a newer version therefore waits for the lease, and then observes every such
//! change.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use s3unpack_core::{Error, Result};
use s3unpack_store::ObjectInfo;
use tokio::sync::{Mutex, OnceCell};

use super::context::RunContext;
use crate::error::EngineError;
use crate::provenance::{Fingerprint, Origin, OriginQualifiers};
use crate::state::Manifest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SourceStatus {
    Current,
    Replaced,
    Missing,
}

pub(crate) struct SourceGuard {
    /// The version that the run reads.
    info: ObjectInfo,
    /// The run reads a specific version ID or a URL, so the source always counts as current.
    is_version_fixed: bool,
    /// The ETag of the manifest that existed when the run started.
    loaded_manifest_etag: Option<String>,
    /// The loaded manifest has another source version or other options, and must be deleted before the first change.
    is_manifest_outdated: bool,
    is_prepared_for_changes: OnceCell<()>,
    /// The versions whose outputs were observed at DEST before the source was verified as current, and which are
    /// therefore older than `info`.
    older_versions: Mutex<HashSet<(Fingerprint, Option<OriginQualifiers>)>>,
    may_have_deleted_manifest: AtomicBool,
    has_written: AtomicBool,
    has_replaced: AtomicBool,
}

impl SourceGuard {
    pub fn new(context: &RunContext, info: ObjectInfo, is_version_fixed: bool, manifest: Option<&Manifest>) -> Self {
        Self {
            info,
            is_version_fixed,
            loaded_manifest_etag: manifest.map(|manifest| manifest.info.etag.clone()),
            is_manifest_outdated: manifest.is_some_and(|manifest| !manifest.header.identity.matches(&context.identity)),
            is_prepared_for_changes: OnceCell::new(),
            older_versions: Mutex::default(),
            may_have_deleted_manifest: AtomicBool::new(false),
            has_written: AtomicBool::new(false),
            has_replaced: AtomicBool::new(false),
        }
    }

    pub fn info(&self) -> &ObjectInfo {
        &self.info
    }

    pub fn loaded_manifest_etag(&self) -> Option<&str> {
        self.loaded_manifest_etag.as_deref()
    }

    pub fn is_manifest_outdated(&self) -> bool {
        self.is_manifest_outdated
    }

    /// Returns whether the run has sent the request that deletes the manifest of an earlier version.
    pub fn may_have_deleted_manifest(&self) -> bool {
        self.may_have_deleted_manifest.load(Relaxed)
    }

    /// Returns whether the run has sent a write for any output.
    pub fn has_written(&self) -> bool {
        self.has_written.load(Relaxed)
    }

    /// Returns whether the run has sent a write that replaces another run's object.
    pub fn has_replaced(&self) -> bool {
        self.has_replaced.load(Relaxed)
    }

    pub async fn fetch_status(&self, context: &RunContext) -> Result<SourceStatus> {
        if self.is_version_fixed {
            return Ok(SourceStatus::Current);
        }
        let object = &context.source.object;
        Ok(match object.store.with_priority().head(&object.key).await? {
            Some(current) if current.etag == self.info.etag && current.revision == self.info.revision => {
                SourceStatus::Current
            }
            Some(_) => SourceStatus::Replaced,
            None => SourceStatus::Missing,
        })
    }

    pub async fn require_current_version(&self, context: &RunContext) -> Result<()> {
        match self.fetch_status(context).await? {
            SourceStatus::Current => Ok(()),
            SourceStatus::Replaced => Err(self.build_replaced_error()),
            SourceStatus::Missing => Err(self.build_deleted_error()),
        }
    }

    pub fn build_replaced_error(&self) -> Error {
        EngineError::SourceReplaced { etag: self.info.etag.clone() }.into()
    }

    pub fn build_deleted_error(&self) -> Error {
        EngineError::SourceDeleted { etag: self.info.etag.clone() }.into()
    }

    /// Called before an output is written to a key that has no object, or has an object with this run's origin.
    pub async fn prepare_creation(&self, context: &RunContext) -> Result<()> {
        if self.is_manifest_outdated {
            Box::pin(self.prepare_changes(context)).await?;
        }
        self.has_written.store(true, Relaxed);
        Ok(())
    }

    /// Called before an output replaces another run's object. `origin` is the existing object's origin, if that object
    /// is from this source.
    pub async fn prepare_replacement(&self, context: &RunContext, origin: Option<&Origin>) -> Result<()> {
        let version = origin.filter(|origin| !origin.is_same_version(&context.identity.origin));
        let version = version.map(|origin| (origin.version, origin.qualifiers));
        let mut older_versions = self.older_versions.lock().await;
        // The source version must be verified after the existing object was read. The first call does that in
        // `prepare_changes`, and later calls do it for each version that is not in `older_versions`.
        let is_first_change = self.prepare_changes(context).await?;
        if let Some(version) = version.filter(|version| !older_versions.contains(version)) {
            if !is_first_change {
                self.require_current_version(context).await?;
            }
            older_versions.insert(version);
        }
        self.has_written.store(true, Relaxed);
        self.has_replaced.store(true, Relaxed);
        Ok(())
    }

    /// Acquires the lease, verifies the source version and the manifest's ETag, and deletes an outdated manifest, whose
    /// rows the checkpoint then contains. These steps run once per run. Returns whether this call ran them.
    pub async fn prepare_changes(&self, context: &RunContext) -> Result<bool> {
        let mut is_first_call = false;
        let prepare = async || {
            is_first_call = true;
            context.checkpointer.acquire_lease().await?;
            let manifest_ref = context.state_keys.get_manifest_ref();
            let state_store = manifest_ref.store.with_priority();
            let ((), manifest) =
                tokio::try_join!(self.require_current_version(context), state_store.head(&manifest_ref.key))?;
            self.may_have_deleted_manifest.store(self.is_manifest_outdated, Relaxed);
            match manifest {
                // Another run wrote a manifest after this run started and before it acquired the lease.
                Some(manifest) if Some(&manifest.etag) != self.loaded_manifest_etag.as_ref() => {
                    Err(context.interrupt.mark_state_outdated())
                }
                Some(manifest) if self.is_manifest_outdated => {
                    state_store.delete_if_match(&manifest_ref.key, &manifest.etag).await.map(drop)
                }
                _ => Ok(()),
            }
        };
        self.is_prepared_for_changes.get_or_try_init(prepare).await?;
        Ok(is_first_call)
    }
}
