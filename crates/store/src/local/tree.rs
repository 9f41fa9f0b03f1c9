//! Opens, locks and removes the files below a root directory, without following symlinks in a DEST.
//!
//! No directory stays open between requests. The kernel resolves a path in about a microsecond, and a cached handle
//! would follow a directory that the user had moved out of DEST.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use s3unpack_core::Error;

use super::metadata::format_etag;
use crate::error::StoreError;

const DIRECTORY_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// Without `NONBLOCK`, opening a named pipe would wait for a writer.
const READ_FLAGS: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub(super) struct DirectoryTree {
    /// An absolute path that contains no symlink.
    pub root: PathBuf,
    /// Whether symlinks below `root` are followed: true for a source, false for DEST.
    pub follows_symlinks: bool,
}

/// The behavior of `open_directory` if the directory does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfMissing {
    Fail,
    Create,
}

/// Splits `key` into its directory and file name. Rejects a key that is not a normalized relative path.
pub(super) fn split_key(key: &str) -> io::Result<(&str, &str)> {
    if let Some(segment) = key.split('/').find(|&segment| segment.contains('\0') || matches!(segment, "" | "." | ".."))
    {
        return Err(StoreError::InvalidPath { segment: segment.into() }.into());
    }
    Ok(key.rsplit_once('/').unwrap_or(("", key)))
}

impl DirectoryTree {
    /// Opens the directory at `relative_path`, which is `""` for the root.
    pub fn open_directory(&self, relative_path: &str, if_missing: IfMissing) -> io::Result<File> {
        let path = self.root.join(relative_path);
        if self.follows_symlinks {
            return Ok(rustix::fs::open(&path, DIRECTORY_FLAGS, Mode::empty())?.into());
        }
        // One system call handles the common case. The loop below creates directories and identifies a conflict.
        #[cfg(target_os = "linux")]
        match rustix::fs::openat2(
            rustix::fs::CWD,
            &path,
            DIRECTORY_FLAGS,
            Mode::empty(),
            rustix::fs::ResolveFlags::NO_SYMLINKS,
        ) {
            Ok(directory) => return Ok(directory.into()),
            Err(Errno::NOENT) if if_missing == IfMissing::Fail => return Err(Errno::NOENT.into()),
            Err(_) => {}
        }
        let mut root = rustix::fs::open(&self.root, DIRECTORY_FLAGS, Mode::empty());
        if root.is_err() && if_missing == IfMissing::Create {
            std::fs::create_dir_all(&self.root)?;
            root = rustix::fs::open(&self.root, DIRECTORY_FLAGS, Mode::empty());
        }
        let mut directory = File::from(root?);
        for name in relative_path.split_terminator('/') {
            directory = open_subdirectory(&directory, name, if_missing)?;
        }
        Ok(directory)
    }

    /// Opens a regular file for reading. A directory at `key` is `NotFound` in a source and a `Conflict` in a DEST.
    pub fn open_file(&self, key: &str) -> io::Result<(File, Metadata)> {
        if key.is_empty() {
            return Err(Errno::NOENT.into());
        }
        let (directory_path, name) = split_key(key)?;
        let result = if self.follows_symlinks {
            rustix::fs::open(self.root.join(key), READ_FLAGS, Mode::empty())
        } else {
            let directory = self.open_directory(directory_path, IfMissing::Fail)?;
            let result = rustix::fs::openat(&directory, name, READ_FLAGS | OFlags::NOFOLLOW, Mode::empty());
            if result.as_ref().is_err_and(|errno| *errno != Errno::NOENT) {
                require_regular_file_or_none(&directory, name)?;
            }
            result
        };
        let file = File::from(result?);
        let metadata = file.metadata()?;
        match FileType::from_raw_mode(metadata.mode() as _) {
            FileType::RegularFile => Ok((file, metadata)),
            file_type if !self.follows_symlinks => Err(build_type_error(name, FileType::RegularFile, file_type)),
            FileType::Directory => Err(Errno::NOENT.into()),
            file_type => {
                Err(Error::unsupported(format!("the source is {}, expected a regular file", describe_type(file_type)))
                    .with_hint("copy the data to a regular file first")
                    .into())
            }
        }
    }

    /// Locks the directory of `key` and checks the file's ETag under the lock. Returns the directory, which holds the
    /// lock until it is closed, and the file's metadata. Every replacement and removal, in any process, acquires this
    /// lock.
    pub fn lock_file(&self, key: &str, expected_etag: Option<&str>) -> io::Result<(File, Metadata)> {
        let directory = self.open_directory(split_key(key)?.0, IfMissing::Fail)?;
        directory.lock()?;
        let (_, metadata) = self.open_file(key)?;
        StoreError::check_etag(expected_etag, &format_etag(&metadata))?;
        Ok((directory, metadata))
    }

    /// Removes the file at `key` and, in a DEST, the ancestor directories that become empty.
    pub fn remove_file(&self, key: &str, expected_etag: Option<&str>) -> io::Result<()> {
        let (directory_path, name) = split_key(key)?;
        let (directory, _) = self.lock_file(key, expected_etag)?;
        rustix::fs::unlinkat(directory, name, AtFlags::empty())?;
        if !self.follows_symlinks {
            self.remove_empty_directories(directory_path);
        }
        Ok(())
    }

    /// Removes `relative_path` and then its ancestors, up to the first that is not empty. Never removes the root.
    pub fn remove_empty_directories(&self, mut relative_path: &str) {
        while let Ok((parent_path, name)) = split_key(relative_path)
            && let Ok(parent) = self.open_directory(parent_path, IfMissing::Fail)
            && rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR).is_ok()
        {
            relative_path = parent_path;
        }
    }

    pub fn sync_file_system(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(self.open_directory("", IfMissing::Fail)?)?;
        #[cfg(not(target_os = "linux"))]
        rustix::fs::sync();
        Ok(())
    }
}

fn open_subdirectory(parent: &File, name: &str, if_missing: IfMissing) -> io::Result<File> {
    let open_child = || rustix::fs::openat(parent, name, DIRECTORY_FLAGS | OFlags::NOFOLLOW, Mode::empty());
    let mut result = open_child();
    if matches!(result, Err(Errno::NOENT)) && if_missing == IfMissing::Create {
        match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => result = open_child(),
            Err(errno) => return Err(errno.into()),
        }
    }
    match result {
        Err(Errno::NOTDIR | Errno::LOOP) => {
            let actual_type = get_file_type(parent, name)?.unwrap_or(FileType::RegularFile);
            Err(build_type_error(name, FileType::Directory, actual_type))
        }
        result => Ok(result?.into()),
    }
}

/// Returns a `Conflict` if `name` exists in `directory` and is not a regular file.
pub(super) fn require_regular_file_or_none(directory: &File, name: &str) -> io::Result<()> {
    match get_file_type(directory, name)? {
        None | Some(FileType::RegularFile) => Ok(()),
        Some(file_type) => Err(build_type_error(name, FileType::RegularFile, file_type)),
    }
}

fn get_file_type(directory: &File, name: &str) -> io::Result<Option<FileType>> {
    match rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) => Ok(Some(FileType::from_raw_mode(stat.st_mode))),
        Err(Errno::NOENT) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn describe_type(file_type: FileType) -> &'static str {
    match file_type {
        FileType::RegularFile => "a regular file",
        FileType::Directory => "a directory",
        FileType::Symlink => "a symlink (never followed below DEST)",
        FileType::Fifo => "a pipe",
        FileType::CharacterDevice | FileType::BlockDevice => "a device",
        _ => "a special file",
    }
}

fn build_type_error(name: &str, expected: FileType, actual: FileType) -> io::Error {
    StoreError::FileTypeMismatch { name: name.into(), expected: describe_type(expected), actual: describe_type(actual) }
        .into()
}
