//! Implements [`Backend`] for a local directory.

use std::io;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use s3unpack_core::{Error, Result};

use super::blocking::{MAX_INLINE_IO_SIZE, run_blocking};
use super::errors::{classify_io_error, ignore_not_found};
use super::listing::DirectoryLister;
use super::metadata::{build_object_info, encode_user_metadata, read_object_info};
use super::reader::stream_file_range;
use super::staging::{self, FileContent};
use super::tree::DirectoryTree;
use crate::backend::*;
use crate::error::StoreError;
use crate::options::LocationRole;

pub(crate) struct LocalBackend {
    tree: Arc<DirectoryTree>,
    lister: Arc<DirectoryLister>,
}

impl LocalBackend {
    /// Returns a backend and the key of `path` in it. A source file's backend is rooted at its parent directory.
    /// Otherwise the root is `path`, which need not exist for a DEST, and the key is `""`.
    pub async fn open(path: &Path, role: LocationRole) -> Result<(Self, String)> {
        let owned_path = path.to_owned();
        let (root, key) = run_blocking(move || find_root_and_key(&owned_path, role))
            .await
            .map_err(|error| classify_io_error(error, path.display()))?;
        let tree = DirectoryTree { root, follows_symlinks: role == LocationRole::Source };
        Ok((Self { tree: Arc::new(tree), lister: Arc::default() }, key))
    }

    /// Runs `operation` on the calling thread, and adds the URL of `key` to its error.
    fn run_inline<T>(&self, key: &str, operation: impl FnOnce(&DirectoryTree) -> io::Result<T>) -> Result<T> {
        operation(&self.tree).map_err(|error| classify_io_error(error, self.url(key)))
    }

    /// Runs `operation` on a blocking thread, and adds the URL of `key` to its error.
    async fn run_on_blocking_thread<T: Send + 'static>(
        &self,
        key: &str,
        operation: impl FnOnce(&DirectoryTree, &str) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let tree = self.tree.clone();
        let owned_key = key.to_owned();
        run_blocking(move || operation(&tree, &owned_key))
            .await
            .map_err(|error| classify_io_error(error, self.url(key)))
    }
}

#[async_trait]
impl Backend for LocalBackend {
    fn url(&self, key: &str) -> String {
        format!("{}/{key}", self.tree.root.to_string_lossy().trim_end_matches('/'))
    }

    fn resolve_url(&self, key: &str) -> String {
        let url = self.url(key);
        // A path that cannot be resolved cannot be read either, and the read reports the reason.
        let Ok(path) = Path::new(&url).canonicalize().or_else(|_| resolve_symlinks(Path::new(&url))) else {
            return url;
        };
        let resolved_url = path.to_string_lossy();
        if url.ends_with('/') { format!("{}/", resolved_url.trim_end_matches('/')) } else { resolved_url.into_owned() }
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { is_local: true, can_list_after_key: true }
    }

    async fn get(&self, key: &str, range: Range<u64>, version: &ObjectVersion) -> Result<Download> {
        self.run_inline(key, |tree| {
            let (file, metadata) = tree.open_file(key)?;
            if version.version_id.is_some() {
                return Err(StoreError::UnsupportedOperation { operation: "version ids" }.into());
            }
            let info = build_object_info(&metadata);
            StoreError::check_etag(version.etag.as_deref(), &info.etag)?;
            Ok(Download { info, is_ranged: true, body: stream_file_range(file, metadata, range, self.url(key)) })
        })
    }

    async fn head(&self, key: &str) -> Result<Option<ObjectInfo>> {
        self.run_inline(key, |tree| {
            Ok(ignore_not_found(tree.open_file(key))?.map(|(file, metadata)| read_object_info(&file, &metadata)))
        })
    }

    async fn list(&self, prefix: &str, from: &ListFrom, limit: u32) -> Result<ListPage> {
        let lister = self.lister.clone();
        let from = from.clone();
        // The lister's errors already name their path, so they are returned as a value.
        self.run_on_blocking_thread(prefix, move |tree, prefix| {
            Ok(lister.list_page(tree, prefix, &from, limit as usize))
        })
        .await?
    }

    async fn put(
        &self,
        key: &str,
        body: Bytes,
        crc32: u32,
        attributes: &Attributes,
        condition: &Condition,
    ) -> Result<String> {
        let content = FileContent { body, crc32, user_metadata: encode_user_metadata(attributes) };
        let is_new_file = *condition == Condition::Absent;
        let is_small = content.body.len() <= MAX_INLINE_IO_SIZE;
        if is_new_file
            && is_small
            && let Some(etag) = self.run_inline(key, |tree| staging::put_via_tmpfile(tree, key, &content))?
        {
            return Ok(etag);
        }
        let condition = condition.clone();
        let write_file = move |tree: &DirectoryTree, key: &str| {
            if is_new_file
                && !is_small
                && let Some(etag) = staging::put_via_tmpfile(tree, key, &content)?
            {
                return Ok(etag);
            }
            staging::put_via_staged_file(tree, key, &content, &condition)
        };
        self.run_on_blocking_thread(key, write_file).await
    }

    async fn delete(&self, key: &str, version: &ObjectVersion) -> Result<bool> {
        let etag = version.etag.clone();
        self.run_on_blocking_thread(key, move |tree, key| ignore_not_found(tree.remove_file(key, etag.as_deref())))
            .await
            .map(|removal| removal.is_some())
    }

    async fn create_upload(&self, key: &str, attributes: &Attributes) -> Result<Upload> {
        let user_metadata = encode_user_metadata(attributes);
        let id = self.run_on_blocking_thread(key, move |tree, key| staging::create_upload(tree, key, &user_metadata));
        Ok(Upload { key: key.into(), id: id.await? })
    }

    async fn put_part(&self, upload: &Upload, position: PartPosition, body: Bytes, crc32: u32) -> Result<Part> {
        let upload_id = upload.id.clone();
        let size = body.len() as u64;
        let write_part =
            move |tree: &DirectoryTree, key: &str| staging::write_part(tree, key, &upload_id, position.offset, &body);
        Ok(Part { size, crc32, etag: self.run_on_blocking_thread(&upload.key, write_part).await? })
    }

    async fn complete_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        crc32: u32,
        condition: &Condition,
        _progress: &ResponseProgress,
    ) -> Result<String> {
        let upload_id = upload.id.clone();
        let parts = parts.to_vec();
        let condition = condition.clone();
        self.run_on_blocking_thread(&upload.key, move |tree, key| {
            staging::complete_upload(tree, key, &upload_id, &parts, crc32, &condition)
        })
        .await
    }

    async fn abort_upload(&self, upload: &Upload) -> Result<()> {
        let upload_id = upload.id.clone();
        self.run_on_blocking_thread(&upload.key, move |tree, key| staging::abort_upload(tree, key, &upload_id)).await
    }

    async fn list_uploads(&self, key: &str) -> Result<Vec<(Upload, SystemTime)>> {
        self.run_on_blocking_thread(key, staging::list_uploads).await
    }

    async fn sync(&self) -> Result<()> {
        self.run_on_blocking_thread("", |tree, _| ignore_not_found(tree.sync_file_system())).await.map(drop)
    }
}

fn find_root_and_key(path: &Path, role: LocationRole) -> io::Result<(PathBuf, String)> {
    let path = std::path::absolute(path)?;
    if role == LocationRole::Dest && path.metadata().is_ok_and(|metadata| !metadata.is_dir()) {
        return Err(Error::usage("DEST exists and is not a directory").into());
    }
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(file_name)) if role == LocationRole::Source && !path.is_dir() => {
            let key = file_name.to_str().ok_or(StoreError::NonUtf8FileName)?;
            Ok((resolve_symlinks(parent)?, key.into()))
        }
        _ => Ok((resolve_symlinks(&path)?, String::new())),
    }
}

/// Like `canonicalize` for an absolute path, but its trailing components need not exist.
fn resolve_symlinks(path: &Path) -> io::Result<PathBuf> {
    let mut resolved_path = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            resolved_path.pop();
            continue;
        }
        resolved_path.push(component);
        resolved_path = ignore_not_found(resolved_path.canonicalize())?.unwrap_or(resolved_path);
    }
    Ok(resolved_path)
}
