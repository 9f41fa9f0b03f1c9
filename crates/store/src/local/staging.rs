//! Writes files atomically: the content is staged without its final name, and then linked or renamed.
//!
//! A multipart upload is one file in [`UPLOADS_DIRECTORY`]. Its name is the upload id: a hash of the key, the start
//! time and a random number. Parts are written at their offsets under a shared lock. Completion acquires the exclusive
//! lock, so no part is written to a published file.
//!
//! A replaced file keeps its permissions, and its staged replacement grants other users no additional access.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use s3unpack_core::{Error, ErrorKind};
use sha2::{Digest, Sha256};

use super::errors::ignore_not_found;
use super::metadata::{finalize_metadata, read_user_metadata, write_xattr};
use super::tree::{DirectoryTree, IfMissing, require_regular_file_or_none, split_key};
use crate::backend::{Condition, Part, Upload};
use crate::error::StoreError;

pub(super) const UPLOADS_DIRECTORY: &str = "_s3unpack/uploads";
/// The mode of a new file, before the umask is applied.
const DEFAULT_MODE: u32 = 0o666;
/// The permissions needed to reopen a staged file and to set its extended attribute.
const OWNER_READ_WRITE: u32 = 0o600;
/// Excludes the setuid, setgid and sticky bits, which a replacement file must not inherit.
const PERMISSION_MASK: u32 = 0o777;
const STAGED_FILE_FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const MAX_DIRECTORY_ATTEMPTS: usize = 100;

/// Identifies the current boot. A reboot can discard parts that were written but not synced.
static BOOT_ID: LazyLock<String> = LazyLock::new(|| match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
    Ok(boot_id) => boot_id.chars().take(8).collect(),
    Err(_) => format!("{:x}", fastrand::u32(..)),
});

/// The data and metadata of a single-request write.
pub(super) struct FileContent {
    pub body: Bytes,
    pub crc32: u32,
    /// The result of `encode_user_metadata`.
    pub user_metadata: String,
}

impl FileContent {
    /// Writes the data and metadata to an empty file, and returns its ETag.
    fn write_to(&self, mut file: &File) -> io::Result<String> {
        file.write_all(&self.body)?;
        finalize_metadata(file, self.crc32, &self.user_metadata)
    }
}

/// Creates a new file with `O_TMPFILE`, so that no temporary file remains if the process is killed, and returns its
/// ETag. Returns `None` if the system does not support `O_TMPFILE`.
///
/// On ext4 this takes 54 µs of CPU for a 2 kB file. A staged file takes 73 µs, or 250 µs if the staging directory is
/// created and removed for it.
#[cfg(target_os = "linux")]
pub(super) fn put_via_tmpfile(tree: &DirectoryTree, key: &str, content: &FileContent) -> io::Result<Option<String>> {
    use std::os::fd::AsRawFd;

    let (directory_path, name) = split_key(key)?;
    let Some(directory) = ignore_not_found(tree.open_directory(directory_path, IfMissing::Create))? else {
        return Ok(None);
    };
    let flags = OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC;
    let Ok(file) = rustix::fs::openat(&directory, ".", flags, Mode::from_raw_mode(DEFAULT_MODE)).map(File::from) else {
        return Ok(None);
    };
    let etag = content.write_to(&file)?;
    // Linking the descriptor itself, with `AT_EMPTY_PATH`, requires a capability before Linux 6.10.
    let descriptor_path = format!("/proc/self/fd/{}", file.as_raw_fd());
    match rustix::fs::linkat(rustix::fs::CWD, descriptor_path, &directory, name, AtFlags::SYMLINK_FOLLOW) {
        Ok(()) => Ok(Some(etag)),
        Err(Errno::EXIST) => Err(classify_existing_entry(&directory, name)),
        Err(_) => Ok(None),
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn put_via_tmpfile(_: &DirectoryTree, _: &str, _: &FileContent) -> io::Result<Option<String>> {
    Ok(None)
}

/// Creates or replaces a file by a rename from [`UPLOADS_DIRECTORY`], and returns its ETag.
pub(super) fn put_via_staged_file(
    tree: &DirectoryTree,
    key: &str,
    content: &FileContent,
    condition: &Condition,
) -> io::Result<String> {
    let staged = StagedFile::create_for_put(tree, key)?;
    let result = content.write_to(&staged.file).and_then(|etag| staged.publish(tree, key, condition).map(|()| etag));
    if result.is_err() {
        _ = remove_staged_file(tree, &staged.name);
    }
    result
}

/// Starts a multipart upload and returns its id.
pub(super) fn create_upload(tree: &DirectoryTree, key: &str, user_metadata: &str) -> io::Result<String> {
    let staged = StagedFile::create_for_upload(tree, key)?;
    write_xattr(&staged.file, user_metadata).inspect_err(|_| _ = remove_staged_file(tree, &staged.name))?;
    Ok(staged.name)
}

/// Writes a part at `offset` and returns its ETag.
pub(super) fn write_part(
    tree: &DirectoryTree,
    key: &str,
    upload_id: &str,
    offset: u64,
    body: &[u8],
) -> io::Result<String> {
    StagedFile::open_upload(tree, key, upload_id, File::lock_shared)?.file.write_all_at(body, offset)?;
    Ok(format_part_etag(offset))
}

/// A part whose ETag has another boot id is verified against its CRC-32 when the upload is completed.
fn format_part_etag(offset: u64) -> String {
    format!("{}-{offset:x}", *BOOT_ID)
}

/// Verifies `parts` and their combined CRC-32, publishes the file and returns its ETag.
pub(super) fn complete_upload(
    tree: &DirectoryTree,
    key: &str,
    upload_id: &str,
    parts: &[Part],
    expected_crc32: u32,
    condition: &Condition,
) -> io::Result<String> {
    let staged = StagedFile::open_upload(tree, key, upload_id, File::lock)?;
    let staged_size = staged.file.metadata()?.len();
    let mut offset = 0;
    let mut hasher = crc32fast::Hasher::new();
    for (part, part_number) in parts.iter().zip(1..) {
        if offset + part.size > staged_size {
            let actual_size = staged_size.saturating_sub(offset);
            return Err(StoreError::PartMissing { part_number, expected_size: part.size, actual_size }.into());
        }
        if part.etag != format_part_etag(offset) {
            let actual = compute_crc32(&staged.file, offset, part.size)?;
            if actual != part.crc32 {
                return Err(StoreError::PartCorrupt { part_number, expected: part.crc32, actual }.into());
            }
        }
        hasher.combine(&crc32fast::Hasher::new_with_initial_len(part.crc32, part.size));
        offset += part.size;
    }
    let actual_crc32 = hasher.finalize();
    if actual_crc32 != expected_crc32 {
        return Err(StoreError::ChecksumMismatch { expected: expected_crc32, actual: actual_crc32 }.into());
    }
    if staged_size > offset {
        staged.file.set_len(offset)?;
    }
    let etag = finalize_metadata(&staged.file, expected_crc32, &read_user_metadata(&staged.file))?;
    staged.publish(tree, key, condition)?;
    Ok(etag)
}

pub(super) fn abort_upload(tree: &DirectoryTree, key: &str, upload_id: &str) -> io::Result<()> {
    match parse_start_time(&format_name_prefix(key), upload_id) {
        Some(_) => remove_staged_file(tree, upload_id),
        None => Ok(()),
    }
}

pub(super) fn list_uploads(tree: &DirectoryTree, key: &str) -> io::Result<Vec<(Upload, SystemTime)>> {
    let Some(directory) = ignore_not_found(tree.open_directory(UPLOADS_DIRECTORY, IfMissing::Fail))? else {
        return Ok(Vec::new());
    };
    let name_prefix = format_name_prefix(key);
    let mut uploads = Vec::new();
    for entry in Dir::new(directory)? {
        let id = entry?.file_name().to_string_lossy().into_owned();
        if let Some(start_time) = parse_start_time(&name_prefix, &id) {
            uploads.push((Upload { key: key.into(), id }, start_time));
        }
    }
    Ok(uploads)
}

fn remove_staged_file(tree: &DirectoryTree, name: &str) -> io::Result<()> {
    let unlink_file = |directory| Ok(rustix::fs::unlinkat(directory, name, AtFlags::empty())?);
    ignore_not_found(tree.open_directory(UPLOADS_DIRECTORY, IfMissing::Fail).and_then(unlink_file))?;
    tree.remove_empty_directories(UPLOADS_DIRECTORY);
    Ok(())
}

/// An open file in [`UPLOADS_DIRECTORY`].
struct StagedFile {
    directory: File,
    file: File,
    name: String,
}

impl StagedFile {
    fn create_for_upload(tree: &DirectoryTree, key: &str) -> io::Result<Self> {
        let unix_millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let name = format!("{}{unix_millis}-{:x}", format_name_prefix(key), fastrand::u64(..));
        Self::create_with(tree, key, name, |directory, name, mode| {
            Ok(rustix::fs::openat(directory, name, STAGED_FILE_FLAGS | OFlags::CREATE | OFlags::EXCL, mode)?.into())
        })
    }

    /// Creates and locks the file for one `put`. Its name depends only on `key`, so the next write to that key removes
    /// a stale file from a killed process.
    fn create_for_put(tree: &DirectoryTree, key: &str) -> io::Result<Self> {
        Self::create_with(tree, key, format!("{}whole", format_name_prefix(key)), |directory, name, mode| {
            let file = File::from(rustix::fs::openat(directory, name, STAGED_FILE_FLAGS | OFlags::CREATE, mode)?);
            file.lock()?;
            let opened_stat = rustix::fs::fstat(&file)?;
            let named_stat = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
            // The inodes differ if the previous holder of the lock published or removed the file.
            if opened_stat.st_ino == named_stat.st_ino {
                if opened_stat.st_size == 0 && opened_stat.st_nlink == 1 {
                    return Ok(file);
                }
                rustix::fs::unlinkat(directory, name, AtFlags::empty())?;
            }
            // `ENOENT` makes `retry_in_directory` retry.
            Err(Errno::NOENT.into())
        })
    }

    /// Creates the file with `open_file`, and copies the permissions of the file at `key` if that exists.
    fn create_with(
        tree: &DirectoryTree,
        key: &str,
        name: String,
        open_file: impl Fn(&File, &str, Mode) -> io::Result<File>,
    ) -> io::Result<Self> {
        let (directory_path, file_name) = split_key(key)?;
        // Any other error, such as a symlink in the path, is reported when the file is published.
        let replaced_metadata = tree
            .open_directory(directory_path, IfMissing::Fail)
            .and_then(|_| tree.root.join(directory_path).join(file_name).symlink_metadata())
            .ok()
            .filter(Metadata::is_file);
        let mode = if replaced_metadata.is_some() { OWNER_READ_WRITE } else { DEFAULT_MODE };
        let staged = retry_in_directory(tree, UPLOADS_DIRECTORY, |directory| {
            let file = open_file(&directory, &name, Mode::from_raw_mode(mode as _))?;
            Ok(Self { directory, file, name: name.clone() })
        })?;
        if let Some(metadata) = replaced_metadata {
            staged.copy_permissions(&metadata).inspect_err(|_| _ = remove_staged_file(tree, &name))?;
        }
        Ok(staged)
    }

    fn open_upload(
        tree: &DirectoryTree,
        key: &str,
        upload_id: &str,
        lock_file: fn(&File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let open_and_lock = || {
            // The id can come from a checkpoint, so it must not be used as a path without validation.
            parse_start_time(&format_name_prefix(key), upload_id).ok_or(Errno::NOENT)?;
            let directory = tree.open_directory(UPLOADS_DIRECTORY, IfMissing::Fail)?;
            let file = rustix::fs::openat(&directory, upload_id, STAGED_FILE_FLAGS, Mode::empty())?.into();
            let staged = Self { directory, file, name: upload_id.into() };
            lock_file(&staged.file)?;
            staged.require_staged_file()?;
            Ok(staged)
        };
        ignore_not_found(open_and_lock())?.ok_or_else(|| build_missing_upload_error(upload_id))
    }

    /// Returns `UploadLost` if another writer has published or removed this file.
    fn require_staged_file(&self) -> io::Result<()> {
        match rustix::fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => Ok(()),
            Err(Errno::NOENT) => Err(build_missing_upload_error(&self.name)),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Copies the group and permissions of the file to be replaced, but keeps the owner's read and write access.
    fn copy_permissions(&self, replaced: &Metadata) -> io::Result<()> {
        let mut mode = replaced.mode() | OWNER_READ_WRITE;
        let is_same_group = self.file.metadata()?.gid() == replaced.gid()
            || std::os::unix::fs::fchown(&self.file, None, Some(replaced.gid())).is_ok();
        if !is_same_group {
            // The members of the new group previously had only the permissions of "others".
            mode &= !0o070 | ((mode & 0o007) << 3);
        }
        self.set_mode(mode)
    }

    /// Skips an unnecessary `chmod`, because file systems without permissions, such as FAT, reject it.
    fn set_mode(&self, mode: u32) -> io::Result<()> {
        if self.file.metadata()?.mode() & PERMISSION_MASK == mode & PERMISSION_MASK {
            return Ok(());
        }
        self.file.set_permissions(Permissions::from_mode(mode & PERMISSION_MASK))
    }

    /// Renames the file to `key` if `condition` holds.
    fn publish(&self, tree: &DirectoryTree, key: &str, condition: &Condition) -> io::Result<()> {
        let (directory_path, name) = split_key(key)?;
        let result = match condition {
            Condition::Absent => {
                retry_in_directory(tree, directory_path, |directory| match self.rename_no_replace(&directory, name) {
                    Err(Errno::EXIST) => Err(classify_existing_entry(&directory, name)),
                    // Either this file or the target directory was removed. Only the latter is retried.
                    Err(Errno::NOENT) => self.require_staged_file().and(Err(Errno::NOENT.into())),
                    result => Ok(result?),
                })
            }
            Condition::Matches(etag) => {
                let (directory, replaced) = ignore_not_found(tree.lock_file(key, Some(etag)))?
                    .ok_or_else(|| StoreError::ObjectMissing { expected: etag.clone() })?;
                self.replace_file(&directory, name, &replaced)
            }
        };
        ignore_not_found(result)?.ok_or_else(|| build_missing_upload_error(&self.name))?;
        tree.remove_empty_directories(UPLOADS_DIRECTORY);
        Ok(())
    }

    fn replace_file(&self, directory: &File, name: &str, replaced: &Metadata) -> io::Result<()> {
        self.copy_permissions(replaced)?;
        rustix::fs::renameat(&self.directory, &self.name, directory, name)?;
        // The owner's extra access is removed last, so that the file can be reopened if the process is killed before
        // this step.
        let extra_owner_bits = OWNER_READ_WRITE & !replaced.mode();
        self.set_mode(self.file.metadata()?.mode() & !extra_owner_bits)
    }

    fn rename_no_replace(&self, directory: &File, name: &str) -> rustix::io::Result<()> {
        match rustix::fs::renameat_with(&self.directory, &self.name, directory, name, RenameFlags::NOREPLACE) {
            // NFS lacks `RENAME_NOREPLACE`, but `link` also fails if `name` exists. FAT supports `RENAME_NOREPLACE` but
            // not `link`.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                rustix::fs::linkat(&self.directory, &self.name, directory, name, AtFlags::empty())?;
                rustix::fs::unlinkat(&self.directory, &self.name, AtFlags::empty())
            }
            result => result,
        }
    }
}

/// Creates the directory and calls `add_entry` with it. Retries on `NotFound`, because another writer can remove the
/// entry, or the directory while it is still empty.
fn retry_in_directory<T>(
    tree: &DirectoryTree,
    relative_path: &str,
    add_entry: impl Fn(File) -> io::Result<T>,
) -> io::Result<T> {
    for _ in 0..MAX_DIRECTORY_ATTEMPTS {
        if let Some(value) =
            ignore_not_found(tree.open_directory(relative_path, IfMissing::Create).and_then(&add_entry))?
        {
            return Ok(value);
        }
    }
    let message = format!("cannot create the directory {relative_path:?} after {MAX_DIRECTORY_ATTEMPTS} attempts");
    Err(Error::new(ErrorKind::Store, message).into())
}

/// Returns the prefix of the names of all staged files for `key`.
fn format_name_prefix(key: &str) -> String {
    Sha256::digest(key)[..12].iter().map(|byte| format!("{byte:02x}")).chain(["-".into()]).collect()
}

/// Returns an upload's start time, or `None` if `upload_id` is not a valid id with `name_prefix`.
fn parse_start_time(name_prefix: &str, upload_id: &str) -> Option<SystemTime> {
    let (unix_millis, random_suffix) = upload_id.strip_prefix(name_prefix)?.split_once('-')?;
    u64::from_str_radix(random_suffix, 16).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(unix_millis.parse().ok()?))
}

fn compute_crc32(file: &File, offset: u64, size: u64) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; 256 << 10];
    for relative_offset in (0..size).step_by(buffer.len()) {
        let chunk_size = (size - relative_offset).min(buffer.len() as u64) as usize;
        file.read_exact_at(&mut buffer[..chunk_size], offset + relative_offset)?;
        hasher.update(&buffer[..chunk_size]);
    }
    Ok(hasher.finalize())
}

/// Converts `EEXIST` into `Precondition` for a regular file, and into `Conflict` for any other entry.
fn classify_existing_entry(directory: &File, name: &str) -> io::Error {
    require_regular_file_or_none(directory, name)
        .err()
        .unwrap_or_else(|| StoreError::ObjectExists { etag: None }.into())
}

fn build_missing_upload_error(upload_id: &str) -> io::Error {
    StoreError::UploadMissing { upload_id: upload_id.into() }.into()
}
