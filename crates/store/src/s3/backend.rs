//! Implements [`Backend`] for one bucket.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};

use super::client::{BucketClient, ConnectionConfig};
use super::settings::RequestSettings;
use crate::backend::*;
use crate::error::StoreError;

pub(crate) struct S3Backend {
    client: BucketClient,
    /// The source buckets from which a copy was rejected. No further copy from these buckets is attempted.
    rejected_copy_sources: Mutex<HashSet<String>>,
}

impl S3Backend {
    pub fn new(bucket: &str, connection: ConnectionConfig, settings: Arc<RequestSettings>) -> Self {
        Self { client: BucketClient::new(bucket, connection, settings), rejected_copy_sources: Mutex::default() }
    }
}

#[async_trait]
impl Backend for S3Backend {
    fn url(&self, key: &str) -> String {
        self.client.format_url(key)
    }

    fn capabilities(&self) -> Capabilities {
        // A directory bucket returns unsorted listings and rejects `start-after`.
        Capabilities { is_local: false, can_list_after_key: !self.client.is_directory_bucket() }
    }

    fn endpoint(&self) -> Option<&str> {
        self.client.connection.endpoint.as_deref()
    }

    async fn get(&self, key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download> {
        self.client.get_object(key, range, version).await
    }

    async fn head(&self, key: &str) -> Result<Option<ObjectInfo>> {
        self.client.head_object(key, None).await
    }

    async fn list(&self, prefix: &str, from: &ListFrom, limit: u32) -> Result<ListPage> {
        self.client.list_objects(prefix, from, limit).await
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        crc32: u32,
        attributes: &Attributes,
        condition: &Condition,
    ) -> Result<String> {
        let send_put = || self.client.put_object(key, &body, crc32, attributes, condition);
        if self.client.needs_precheck() {
            // Boxed, so that the uncommon path does not enlarge the future of every PUT.
            Box::pin(self.client.put_with_precheck(key, body.len(), condition, send_put)).await
        } else {
            send_put().await
        }
    }

    async fn delete(&self, key: &str, version: &ObjectVersion) -> Result<bool> {
        // MinIO ignores If-Match on DELETE, and SeaweedFS responds with 412 if the key does not exist.
        if version.etag.is_some() && version.version_id.is_none() && self.client.needs_precheck() {
            let Some(info) = self.head(key).await? else { return Ok(false) };
            StoreError::check_etag(version.etag.as_deref(), &info.etag)
                .map_err(|error| error.with_url(self.url(key)))?;
        }
        match self.client.delete_object(key, version).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn create_upload(&self, key: &str, attributes: &Attributes) -> Result<Upload> {
        self.client.create_multipart_upload(key, attributes).await
    }

    async fn put_part(&self, upload: &Upload, position: PartPosition, body: Bytes, crc32: u32) -> Result<Part> {
        self.client.upload_part(upload, position, body, crc32).await
    }

    fn get_copy_origin(&self, key: &str) -> Option<CopyOrigin> {
        let endpoint = self.endpoint().map(str::to_owned);
        Some(CopyOrigin { endpoint, bucket: self.client.bucket.clone(), key: key.into() })
    }

    fn can_copy_from(&self, origin: &CopyOrigin) -> bool {
        self.client.settings.sends_crc32
            && origin.endpoint.as_deref() == self.endpoint()
            && !self.rejected_copy_sources.lock().contains(&origin.bucket)
    }

    async fn copy_part(&self, upload: &Upload, position: PartPosition, source: &CopySource) -> Result<Part> {
        use ErrorKind::*;
        self.client.upload_part_copy(upload, position, source).await.map_err(|error| {
            if matches!(error.kind(), Transient | Throttled | Precondition | UploadLost | Archived) {
                return error;
            }
            self.rejected_copy_sources.lock().insert(source.origin.bucket.clone());
            Error::from_source(Unsupported, error)
        })
    }

    async fn complete_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        crc32: u32,
        condition: &Condition,
        progress: &ResponseProgress,
    ) -> Result<String> {
        let request = self.client.complete_multipart_upload(upload, parts, crc32, condition, progress);
        if self.client.needs_precheck() {
            Box::pin(self.client.write_with_precheck(&upload.key, Some(condition), request)).await
        } else {
            request.await
        }
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        ignore_error_kind(ErrorKind::UploadLost, self.client.abort_multipart_upload(upload).await)
    }

    async fn list_uploads(&self, key: &str) -> Result<Vec<(Upload, SystemTime)>> {
        self.client.list_multipart_uploads(key).await
    }
}

fn ignore_error_kind(kind: ErrorKind, result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
