//! Lists a directory tree in pages, in key order. Only the directories on the current path are buffered.
//!
//! In a source, an entry that cannot be listed does not prevent the others from being returned: its error is returned
//! by the request that follows the last page. In a DEST such an entry is ignored, because it can only affect a write to
//! its own key.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::io;
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::errors::classify_io_error;
use super::metadata::build_object_info;
use super::staging::UPLOADS_DIRECTORY;
use super::tree::{DirectoryTree, IfMissing, split_key};
use crate::backend::{ListFrom, ListPage, ObjectInfo};
use crate::error::StoreError;

const MAX_CACHED_ITERATORS: usize = 4;

type EntryIterator = Peekable<Box<dyn Iterator<Item = walkdir::Result<DirEntry>> + Send>>;

#[derive(Default)]
pub(super) struct DirectoryLister {
    /// The iterators of unfinished listings, by continuation token. A token alone suffices to resume, but reading a
    /// large directory again for each page would require quadratic time.
    cached_iterators: Mutex<VecDeque<(String, EntryIterator)>>,
}

/// The content of a continuation token.
#[derive(Default, Serialize, Deserialize)]
struct ListingPosition {
    prefix: String,
    last_key: String,
    /// Set if no entries remain, and only the errors are still to be reported.
    is_finished: bool,
    first_error: Option<Error>,
    error_count: u64,
}

impl DirectoryLister {
    pub fn list_page(&self, tree: &DirectoryTree, prefix: &str, from: &ListFrom, limit: usize) -> Result<ListPage> {
        let mut position = ListingPosition { prefix: prefix.into(), ..ListingPosition::default() };
        let mut cached_iterator = None;
        match from {
            ListFrom::Start => {}
            ListFrom::After(key) => position.last_key.clone_from(key),
            ListFrom::Token(token) => {
                position = serde_json::from_str(token).map_err(|error| {
                    Error::from_source(ErrorKind::Usage, error)
                        .with_context(format!("invalid continuation token {token:?}"))
                })?;
                cached_iterator = self.take_cached_iterator(token);
            }
        }
        let mut entries = match cached_iterator {
            Some(entries) => entries,
            None => create_entry_iterator(tree, &position)
                .map_err(|error| classify_io_error(error, tree.root.join(prefix).display()))?,
        };

        let mut objects = Vec::new();
        while objects.len() < limit.max(1)
            && let Some(entry) = entries.next()
        {
            match read_entry(tree, entry) {
                Ok(object) => objects.extend(object),
                Err(error) if tree.follows_symlinks => position.record_error(error),
                Err(_) => {}
            }
        }
        position.is_finished = entries.peek().is_none();
        match (objects.last(), &position.first_error) {
            (_, None) if position.is_finished => return Ok(ListPage { objects, token: None }),
            (Some((key, _)), _) => position.last_key.clone_from(key),
            (None, Some(error)) if position.error_count > 1 => {
                let context = format!("{} entries cannot be listed; first error", position.error_count);
                return Err(error.clone().with_context(context));
            }
            (None, Some(error)) => return Err(error.clone()),
            (None, None) => unreachable!("a page is empty only at the end of the listing"),
        }

        let token = serde_json::to_string(&position).map_err(|error| Error::from_source(ErrorKind::Internal, error))?;
        let mut cached_iterators = self.cached_iterators.lock();
        cached_iterators.push_front((token.clone(), entries));
        cached_iterators.truncate(MAX_CACHED_ITERATORS);
        Ok(ListPage { objects, token: Some(token) })
    }

    fn take_cached_iterator(&self, token: &str) -> Option<EntryIterator> {
        let mut cached_iterators = self.cached_iterators.lock();
        let index = cached_iterators.iter().position(|(cached_token, _)| cached_token == token)?;
        cached_iterators.remove(index).map(|(_, entries)| entries)
    }
}

impl ListingPosition {
    /// Stores the first error in `first_error`, and logs later errors.
    fn record_error(&mut self, error: Error) {
        if self.first_error.is_some() {
            tracing::warn!("{}", error.to_string().escape_debug());
        }
        self.first_error.get_or_insert(error);
        self.error_count += 1;
    }
}

/// Returns the entries and errors after `position`, in key order.
fn create_entry_iterator(tree: &DirectoryTree, position: &ListingPosition) -> io::Result<EntryIterator> {
    let directory_path = position.prefix.trim_end_matches('/');
    if !position.prefix.is_empty() {
        split_key(directory_path)?;
    }
    let is_listable = match tree.open_directory(directory_path, IfMissing::Fail).map_err(Error::from) {
        Ok(_) => true,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Conflict) => false,
        Err(error) => return Err(error.into()),
    };
    if !is_listable || position.is_finished {
        let no_entries: Box<dyn Iterator<Item = _> + Send> = Box::new(std::iter::empty());
        return Ok(no_entries.peekable());
    }

    let follows_symlinks = tree.follows_symlinks;
    let last_path = [tree.root.join("").as_os_str().as_bytes(), position.last_key.as_bytes()].concat();
    // A directory that contains `last_key` can also contain keys that sort after it.
    let is_after_position = move |path: &Path, is_directory: bool| {
        let sort_key = [path.as_os_str().as_bytes(), if is_directory { b"/" } else { b"" }].concat();
        sort_key > last_path || (is_directory && last_path.starts_with(&sort_key))
    };
    let is_error_after_position = is_after_position.clone();
    let entries = WalkDir::new(tree.root.join(directory_path))
        .min_depth(1)
        .follow_links(follows_symlinks)
        .sort_by(move |left, right| compare_in_key_order(left, right, follows_symlinks))
        .into_iter()
        .filter_entry(move |entry| {
            let is_directory = entry.file_type().is_dir();
            let is_staging_directory = is_directory && entry.path().ends_with(UPLOADS_DIRECTORY);
            !is_staging_directory && is_after_position(entry.path(), is_directory)
        })
        // `filter_entry` does not apply to errors.
        .filter(move |result| match result {
            Ok(_) => true,
            Err(error) => error.path().is_none_or(|path| is_error_after_position(path, path.is_dir())),
        });
    let entries: Box<dyn Iterator<Item = _> + Send> = Box::new(entries);
    Ok(entries.peekable())
}

/// Orders the entries of one directory as if each subdirectory's name ended in `/`, as the keys inside it do.
fn compare_in_key_order(left: &DirEntry, right: &DirEntry, follows_symlinks: bool) -> Ordering {
    let left_path = left.path().as_os_str().as_bytes();
    let right_path = right.path().as_os_str().as_bytes();
    let common_len = left_path.len().min(right_path.len());
    let get_next_byte = |entry: &DirEntry| {
        entry.path().as_os_str().as_bytes().get(common_len).copied().or_else(|| {
            // Entries are sorted before symlinks are followed.
            let is_linked_directory = follows_symlinks && entry.path_is_symlink() && entry.path().is_dir();
            (entry.file_type().is_dir() || is_linked_directory).then_some(b'/')
        })
    };
    left_path[..common_len].cmp(&right_path[..common_len]).then_with(|| get_next_byte(left).cmp(&get_next_byte(right)))
}

/// Returns the key and metadata of a regular file, and `None` for an entry that is not listed.
fn read_entry(tree: &DirectoryTree, entry: walkdir::Result<DirEntry>) -> Result<Option<(String, ObjectInfo)>> {
    let (entry, metadata) = match entry.and_then(|entry| entry.metadata().map(|metadata| (entry, metadata))) {
        Ok(entry_and_metadata) => entry_and_metadata,
        Err(error) => return classify_walk_error(error, &tree.root).map_or(Ok(None), Err),
    };
    let path = entry.path();
    if !metadata.is_file() {
        if !metadata.is_dir() && tree.follows_symlinks {
            tracing::warn!("skipped {path:?}: not a regular file");
        }
        return Ok(None);
    }
    let key = path.strip_prefix(&tree.root).ok().and_then(Path::to_str);
    let key = key.ok_or_else(|| StoreError::NonUtf8FileName.with_url(path.display()))?;
    Ok(Some((key.into(), build_object_info(&metadata))))
}

/// Returns `None` for an entry that was deleted during the listing, and for a symlink to one of its own ancestors.
fn classify_walk_error(error: walkdir::Error, root: &Path) -> Option<Error> {
    let path = error.path().unwrap_or(root).to_owned();
    let cause = error.into_io_error()?;
    if cause.kind() != io::ErrorKind::NotFound {
        return Some(classify_io_error(cause, path.display()));
    }
    let target = path.read_link().ok()?;
    let error = Error::new(ErrorKind::Store, format!("the symlink's target {target:?} does not exist"));
    Some(error.with_source(cause).with_context(path.display()))
}
