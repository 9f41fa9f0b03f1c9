//! References to objects, and range reads from one version of an object.

use std::ops::Range;

use bytes::Bytes;
use s3unpack_core::{Error, Result};

use crate::backend::{ObjectInfo, ObjectVersion};
use crate::store::Store;

/// A key or a prefix in a store.
#[derive(Clone)]
pub struct ObjectRef {
    /// The bucket, directory or HTTP server.
    pub store: Store,
    /// The key or prefix in `store`.
    pub key: String,
}

impl ObjectRef {
    /// See [`Backend::url`](crate::Backend::url).
    pub fn url(&self) -> String {
        self.store.backend().url(&self.key)
    }

    /// Appends `/` to the key unless it is empty or already ends in `/`.
    pub fn into_prefix(mut self) -> Self {
        if !self.key.is_empty() && !self.key.ends_with('/') {
            self.key.push('/');
        }
        self
    }

    /// Returns a reference to this key with `suffix` appended. No separator is inserted.
    pub fn join(&self, suffix: &str) -> Self {
        Self { store: self.store.clone(), key: format!("{}{suffix}", self.key) }
    }
}

/// Reads byte ranges of one version of an object into memory.
#[derive(Clone)]
pub struct ObjectReader {
    object: ObjectRef,
    version: ObjectVersion,
    /// The object's size in bytes.
    pub size: u64,
}

impl ObjectReader {
    /// Creates a reader for the version of `object` that has the ETag in `info`.
    pub fn new(object: ObjectRef, info: ObjectInfo) -> Self {
        let version = ObjectVersion { etag: Some(info.etag), version_id: None };
        Self { object, version, size: info.size.unwrap_or(0) }
    }

    /// Reads `range`. Callers derive ranges from the object's own index, so an out-of-bounds `range` is a `Corrupt`
    /// error.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.start > range.end || range.end > self.size {
            let message = format!("byte range {range:?} is out of bounds for an object of {} bytes", self.size);
            return Err(Error::corrupt(message).with_context(self.object.url()));
        }
        let mut buffer = Vec::with_capacity((range.end - range.start) as usize);
        let mut append_chunk = |chunk: &[u8]| {
            buffer.extend_from_slice(chunk);
            Ok(())
        };
        if !range.is_empty() {
            self.object.store.read(&self.object.key, range, &self.version, &mut append_chunk).await?;
        }
        Ok(buffer.into())
    }
}
