//! Enforces preconditions with a HEAD request, for stores that may ignore conditional headers.
//!
//! Another writer can modify the key between the HEAD and the write, so the conditional header is still sent where it
//! is allowed.

use std::sync::Arc;

use s3unpack_core::{Error, ErrorKind, Result};

use super::client::BucketClient;
use super::path_locks::{PathLock, PathUsage};
use crate::backend::{Condition, ListFrom};
use crate::error::StoreError;

/// A store can reject a larger body by closing the connection, which makes the probe inconclusive.
const MAX_PROBE_BODY_SIZE: usize = 256 << 10;

impl BucketClient {
    pub fn needs_precheck(&self) -> bool {
        !self.capabilities().is_amazon_s3() || !self.settings.sends_conditions
    }

    /// Checks `condition` and calls `send_put`. The first small new object is also the probe for `If-None-Match`: its
    /// PUT is repeated, which does not change the content whether the store rejects the repetition or not.
    pub async fn put_with_precheck<F: Future<Output = Result<String>>>(
        &self,
        key: &str,
        body_size: usize,
        condition: &Condition,
        send_put: impl Fn() -> F,
    ) -> Result<String> {
        let capabilities = self.capabilities();
        let is_new_object = *condition == Condition::Absent;
        // A replacement always needs the HEAD, because MinIO ignores If-Match if the key does not exist.
        let needs_head = !is_new_object || capabilities.supports_if_none_match() != Some(true);
        let etag = self.write_with_precheck(key, needs_head.then_some(condition), send_put()).await?;
        let can_probe = is_new_object && body_size <= MAX_PROBE_BODY_SIZE && self.settings.sends_conditions;
        if can_probe && capabilities.try_start_probe() {
            capabilities.finish_probe(match send_put().await {
                Ok(_) => Some(false),
                Err(error) if error.kind() == ErrorKind::Precondition => Some(true),
                Err(_) => None,
            });
            self.require_conditional_writes(key)?;
        }
        Ok(etag)
    }

    /// Awaits `write`, after verifying `condition_to_check`, if it is `Some`, with a HEAD.
    pub async fn write_with_precheck(
        &self,
        key: &str,
        condition_to_check: Option<&Condition>,
        write: impl Future<Output = Result<String>>,
    ) -> Result<String> {
        self.require_conditional_writes(key)?;
        if let Some(condition) = condition_to_check {
            let result = match (condition, self.head_object(key, None).await?) {
                (Condition::Absent, None) => Ok(()),
                (Condition::Absent, Some(info)) => Err(StoreError::ObjectExists { etag: Some(info.etag) }),
                (Condition::Matches(etag), None) => Err(StoreError::ObjectMissing { expected: etag.clone() }),
                (Condition::Matches(etag), Some(info)) => StoreError::check_etag(Some(etag), &info.etag),
            };
            result.map_err(|error| error.with_url(self.format_url(key)))?;
        }
        if !self.capabilities().has_hierarchical_keys() {
            return write.await;
        }
        let _locks = self.lock_path(key).await?;
        match write.await {
            Err(error) if error.kind() == ErrorKind::Precondition && self.is_prefix(key).await? => {
                Err(self.build_prefix_conflict(key, key))
            }
            result => result,
        }
    }

    fn require_conditional_writes(&self, key: &str) -> Result<()> {
        match self.capabilities().supports_if_none_match() {
            Some(false) => Err(StoreError::ConditionsIgnored.with_url(self.format_url(key))),
            _ => Ok(()),
        }
    }

    /// Locks `key` as an object and its ancestors as prefixes. Returns a `Conflict` if an ancestor is an object.
    async fn lock_path(&self, key: &str) -> Result<Vec<Arc<PathLock>>> {
        let acquire_lock =
            |path, usage| self.path_locks.try_lock(path, usage).ok_or_else(|| self.build_prefix_conflict(key, path));
        let mut locks = Vec::new();
        for ancestor in key.match_indices('/').map(|(index, _)| &key[..index]).filter(|path| !path.is_empty()) {
            let lock = acquire_lock(ancestor, PathUsage::Prefix)?;
            let check_existence = async || self.head_object(ancestor, None).await.map(|info| info.is_some());
            if *lock.object_exists.get_or_try_init(check_existence).await? {
                return Err(self.build_prefix_conflict(key, ancestor));
            }
            locks.push(lock);
        }
        locks.push(acquire_lock(key, PathUsage::Object)?);
        Ok(locks)
    }

    async fn is_prefix(&self, key: &str) -> Result<bool> {
        Ok(!self.list_objects(&format!("{key}/"), &ListFrom::Start, 1).await?.objects.is_empty())
    }

    fn build_prefix_conflict(&self, key: &str, conflicting_path: &str) -> Error {
        StoreError::PrefixConflict { name: conflicting_path.into() }.with_url(self.format_url(key))
    }
}
